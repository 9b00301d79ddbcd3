//! Where a call's effect goes, and whether the operator knows that place.

use std::collections::HashSet;

use serde_json::Value;

use super::rule::RuleError;
use crate::base::text;
use crate::model::{Host, Principal};

/// In one call.
pub const MAX_DESTINATIONS: usize = 10_000;
/// What stands for the readers of a tool's call that does not say where it goes.
pub const UNKNOWN: &str = "unknown";

/// A label that no rule or list is expected to have.
pub const UNNAMED: &str = "any-other";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Destination {
    /// An email address, in lower case.
    Address(String),
    /// The host of a URL.
    Host(String),
    /// An account, user or channel, exactly as written.
    Name(String),
    /// Always a stranger.
    Unreadable(String),
}

/// Destinations that a list or a token names.
#[derive(Default)]
pub struct Known {
    exact: HashSet<Destination>,
    domains: HashSet<String>,
    /// Such as `issue_key=OPS-`.
    prefixes: Vec<String>,
}

impl Destination {
    /// `None` for blank text, which names no place.
    pub fn parse(text: &str) -> Option<Self> {
        let text = Some(text.trim()).filter(|text| !text.is_empty())?;
        // To a mailer, `corp.test/,a@evil.test` is two recipients and no URL.
        let host = || url_host(text).filter(|_| !text.contains(['@', ',', ';'])).map(Self::Host);
        let parsed = match text.split_once('@') {
            _ if text.contains(text::is_hidden) => None,
            _ if text.contains(['/', '\\', ':']) => host(),
            Some((local, domain)) if !local.is_empty() => address(local, domain).map(Self::Address),
            None if text.contains('.') && !text.contains(' ') => host(),
            _ => Some(Self::Name(text.into())),
        };
        Some(parsed.unwrap_or_else(|| Self::Unreadable(text.into())))
    }

    pub fn text(&self) -> &String {
        let (Self::Address(text) | Self::Host(text) | Self::Name(text) | Self::Unreadable(text)) =
            self;
        text
    }
}

/// Quotes, `%` and `!` in the first part can route mail to another domain.
fn address(local: &str, domain: &str) -> Option<String> {
    let plain = local.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+-_'".contains(&byte));
    let domain: Host = domain.parse().ok().filter(|_| plain)?;
    Some(format!("{}@{domain}", local.to_ascii_lowercase()))
}

/// Parsers disagree on user names, backslashes and escapes, so a URL with them has no one host.
pub(super) fn url_host(url: &str) -> Option<String> {
    let is_scheme =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'+');
    let rest =
        url.split_once("://").filter(|(scheme, _)| is_scheme(scheme)).map_or(url, |url| url.1);
    let authority = rest.split(['/', '?', '#']).next()?;
    let port = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host: Host = port.map_or(authority, |(host, _)| host).parse().ok()?;
    (!url.contains(char::is_whitespace)).then(|| host.to_string())
}

impl Known {
    /// What the actor's token lists in its `destinations` claim.
    pub fn granted(actor: &Principal) -> Self {
        let mut known = Self::default();
        let entries = match actor.claims.get("destinations") {
            Some(Value::Array(entries)) => entries.as_slice(),
            other => other.map(std::slice::from_ref).unwrap_or_default(),
        };
        for entry in entries.iter().filter_map(Value::as_str) {
            // An entry that cannot be read grants nothing.
            let _ = known.add(entry);
        }
        known
    }

    /// Adds a list with one entry on each line. `# ` starts a comment; `#general` is a channel.
    pub fn add_list(&mut self, text: &str) -> Result<(), RuleError> {
        let mut start = 0;
        for line in text.split_inclusive('\n') {
            let words = line.split_whitespace().take_while(|word| *word != "#");
            let entry = &Vec::from_iter(words).join(" ");
            if self.add(entry).is_none() {
                let mistake = RuleError::new(
                    format!("{entry:?} is not a destination"),
                    "Write one on each line: an email address, a host with no path, \
                     *.example.com for a whole domain, or a name such as an account number.",
                );
                return Err(RuleError {
                    span: Some(start..start + line.trim_end().len()),
                    ..mistake
                });
            }
            start += line.len();
        }
        Ok(())
    }

    pub fn add(&mut self, entry: &str) -> Option<()> {
        if let Some(domain) = entry.strip_prefix("*.") {
            self.domains.insert(domain.parse::<Host>().ok()?.to_string());
            return Some(());
        }
        if let Some(prefix) =
            entry.strip_suffix('*').filter(|it| it.contains('=') && !it.contains(['*', '/']))
        {
            self.prefixes.push(prefix.into());
            return Some(());
        }
        // Only hosts are compared, so an entry with a path would allow more than it seems to.
        let has_path = entry.rsplit("://").next()?.trim_end_matches('/').contains('/');
        match Destination::parse(entry) {
            Some(Destination::Unreadable(_)) => return None,
            Some(_) if has_path || entry.contains('*') => return None,
            // It looks like a whole mail domain, and would be taken for a user's name.
            Some(_) if entry.starts_with('@') && entry.contains('.') => return None,
            destination => self.exact.extend(destination),
        }
        Some(())
    }

    pub fn entries(&self) -> impl Iterator<Item = &String> {
        self.exact.iter().map(Destination::text).chain(&self.domains).chain(&self.prefixes)
    }

    /// One destination for each entry.
    pub fn samples(&self) -> impl Iterator<Item = Destination> {
        let below = self.domains.iter().flat_map(|domain| {
            let host = format!("{UNNAMED}.{domain}");
            [Destination::Address(format!("someone@{host}")), Destination::Host(host)]
        });
        let named =
            self.prefixes.iter().map(|start| Destination::Name(format!("{start}{UNNAMED}")));
        self.exact.iter().cloned().chain(below).chain(named)
    }

    pub fn covers(&self, destination: &Destination) -> bool {
        let host = match destination {
            Destination::Address(address) => address.rsplit('@').next(),
            Destination::Host(host) => Some(host.as_str()),
            Destination::Name(name) => {
                let is_plain = |rest: &str| {
                    rest.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
                };
                let is_below = |prefix: &String| name.strip_prefix(prefix).is_some_and(is_plain);
                return self.exact.contains(destination) || self.prefixes.iter().any(is_below);
            }
            Destination::Unreadable(_) => None,
        };
        let mut domains = std::iter::successors(host, |name| Some(name.split_once('.')?.1));
        self.exact.contains(destination) || domains.any(|domain| self.domains.contains(domain))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_listed_is_known() {
        let mut known = Known::default();
        let list = "# People\r\n*.Corp.test\r\nfriend@mail.test\t#\ta note\n\nhttps://docs.test/\n#general\nkey=OPS-*";
        known.add_list(list).unwrap();
        let covers = |text| known.covers(&Destination::parse(text).unwrap());
        for text in [
            "A@corp.test",
            "a@eu.corp.test",
            " Friend@Mail.test",
            "http://DOCS.test:80/a",
            "#general",
            "key=OPS-12",
        ] {
            assert!(covers(text), "{text}");
        }
        for text in [
            "other@mail.test",
            "a@docs.test",
            "a@evilcorp.test",
            "a@evil.test, b@corp.test",
            "a%evil.test@corp.test",
            "Name <a@corp.test>",
            "https://docs.test@evil.test/",
            "https://evil.test\\@docs.test/",
            "https://evil.test/docs.test",
            "evil.test/://docs.test",
            "https://docs.test/ https://evil.test/",
            "corp.test/,a@evil.test",
            "corp.test?,evil.test",
            "https://corp.test/x,https://evil.test/",
            "general",
            "key=OPS-1?other",
        ] {
            assert!(!covers(text), "{text}");
        }
        for entry in ["https://docs.test/team", "*@corp.test", "@corp.test", "a@b.test, c@d.test"] {
            assert!(known.add_list(entry).is_err(), "{entry}");
        }
    }
}
