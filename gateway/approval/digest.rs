//! The key under which a repeated call finds its hold.

use aws_lc_rs::hmac;

use super::Holds;
use crate::model::{Call, Subject};

impl Holds {
    /// Equal for the same call by the same actor, agent and person. Keyed, so that the store does
    /// not let anyone guess at a call.
    pub fn digest(&self, subject: &Subject, call: &Call, headers_read: &[String]) -> String {
        digest(&self.digest_key, subject, call, headers_read)
    }
}

fn digest(key: &hmac::Key, subject: &Subject, call: &Call, headers_read: &[String]) -> String {
    let Subject { actor, agent, person } = subject;
    let mut mac = hmac::Context::with_key(key);
    mac.update(call.identity(headers_read).hash().as_bytes());
    for name in [actor, agent].into_iter().chain(person) {
        mac.update(&(name.len() as u64).to_be_bytes());
        mac.update(name.as_bytes());
    }
    hex::encode(mac.sign())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::model::TunnelCall;

    #[test]
    fn the_actor_the_agent_and_the_person_each_count() {
        let key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
        let call =
            Call::Tunnel(TunnelCall { host: "a.test".parse().unwrap(), port: 443, tcp: false });
        let of = |actor: &str, agent: &str, person: Option<&str>| {
            let person = person.map(Into::into);
            digest(&key, &Subject { actor: actor.into(), agent: agent.into(), person }, &call, &[])
        };
        assert_eq!(of("a", "b", Some("c")), of("a", "b", Some("c")));
        let digests = [
            of("a", "b", None),
            of("x", "b", None),
            of("a", "x", None),
            of("ab", "", None),
            of("a", "b", Some("")),
            of("a", "b", Some("c")),
        ];
        assert_eq!(digests.iter().collect::<HashSet<_>>().len(), digests.len());
    }
}
