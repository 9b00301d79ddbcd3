//! One running instance of an agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use secrecy::ExposeSecret;
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::Value;

use super::{AgentGroups, unidentified};
use crate::base::text;
use crate::model::{Call, Claims, Code, Principal, Refusal, Subject};
use crate::net::HostGrant;

/// A verified caller. Only this module makes one, and only from a credential that it has checked.
#[derive(Debug, Clone)]
pub struct Actor {
    principal: Arc<Principal>,
    subject: Subject,
    token: Option<SecretString>,
    reach: Option<Reach>,
    /// Set when it ends before its time: its root secret was replaced, or its run is over.
    has_ended: Option<Arc<AtomicBool>>,
    /// For the sandbox of a `tollhouse run`: how many bytes of downloads the log has kept.
    kept_downloads: Option<Arc<AtomicUsize>>,
    /// The gateway acts as it for an approver. It may have stopped long ago.
    is_absent: bool,
    /// Whether its issuer is trusted to say which account in the console its person has.
    has_known_person: bool,
}

/// The only hosts that a confined stdio server may call, as the actor that it serves.
#[derive(Debug, Clone)]
struct Reach {
    server: String,
    hosts: Vec<HostGrant>,
    /// The actor as it last called the server, whose credential this lasts as long as.
    caller: Arc<ArcSwap<Actor>>,
}

/// The claim by which policy can tell a confined server's own requests.
const VIA_SERVER: &str = "via_server";
/// The claim in which a sub-agent's token names the actor that started it.
pub(super) const PARENT: &str = "parent_actor";

impl std::ops::Deref for Actor {
    type Target = Principal;

    fn deref(&self) -> &Principal {
        &self.principal
    }
}

impl Actor {
    pub(super) fn new(principal: Principal, token: Option<&str>) -> Self {
        Self {
            subject: Subject::from(&principal),
            principal: Arc::new(principal),
            token: token.map(Into::into),
            reach: None,
            has_ended: None,
            kept_downloads: None,
            is_absent: false,
            has_known_person: false,
        }
    }

    pub(super) fn with_known_person(self, has_known_person: bool) -> Self {
        Self { has_known_person, ..self }
    }

    /// Its person's name in the console, from an issuer that is trusted to give it.
    pub fn known_person(&self) -> Option<&str> {
        self.person.as_deref().filter(|_| self.has_known_person)
    }

    /// The confined server that makes the calls, if it is one.
    pub fn server(&self) -> Option<&str> {
        self.reach.as_ref().map(|reach| reach.server.as_str())
    }

    pub(super) fn in_groups(mut self, configured: &AgentGroups) -> Self {
        let principal = Arc::make_mut(&mut self.principal);
        configured.add(&principal.agent, &mut principal.groups);
        self
    }

    #[cfg(test)]
    pub fn for_test(principal: Principal, token: Option<&str>) -> Self {
        Self::new(Principal { expires: Timestamp::MAX, ..principal }, token)
    }

    pub(super) fn until(self, has_ended: Arc<AtomicBool>) -> Self {
        Self { has_ended: Some(has_ended), ..self }
    }

    /// The same actor inside a sandbox, where its identity lasts until `has_ended` is set.
    fn in_sandbox(&self, has_ended: Arc<AtomicBool>) -> Self {
        let principal = Principal { expires: Timestamp::MAX, ..Principal::clone(self) };
        Self { principal: Arc::new(principal), kept_downloads: None, ..self.clone() }
            .until(has_ended)
    }

    pub fn in_run(&self, has_ended: Arc<AtomicBool>) -> Self {
        Self { kept_downloads: Some(Arc::default()), ..self.in_sandbox(has_ended) }
    }

    /// The actor of a recorded call. In a run, it may use what that run lent.
    pub(super) fn absent(recorded: &Principal, is_run: bool) -> Self {
        let actor = Self::new(recorded.clone(), None).in_sandbox(Arc::default());
        Self { is_absent: true, kept_downloads: is_run.then(Arc::default), ..actor }
    }

    pub fn is_absent(&self) -> bool {
        self.is_absent
    }

    pub fn is_run(&self) -> bool {
        self.kept_downloads.is_some()
    }

    pub fn kept_downloads(&self) -> Option<&Arc<AtomicUsize>> {
        self.kept_downloads.as_ref()
    }

    /// A confined server that works for `caller`, and may call only `hosts`.
    pub fn of_server(caller: &Arc<ArcSwap<Self>>, server: &str, hosts: &[HostGrant]) -> Self {
        let mut actor = caller.load().in_sandbox(Arc::default());
        Arc::make_mut(&mut actor.principal).claims.insert(VIA_SERVER.into(), server.into());
        actor.reach =
            Some(Reach { server: server.into(), hosts: hosts.to_vec(), caller: caller.clone() });
        actor
    }

    pub fn principal(&self) -> &Arc<Principal> {
        &self.principal
    }

    /// Its actor, agent and person. Two callers share a hold or a server only if all three agree.
    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    /// Kept only so that it can be stopped from going upstream.
    pub fn token(&self) -> Option<&str> {
        self.token.as_ref().map(ExposeSecret::expose_secret)
    }

    /// Keeps a confined server to the hosts that it was granted. Policy then decides as usual.
    pub fn check_reach(&self, call: &Call) -> Result<(), Refusal> {
        let Some(Reach { server, hosts, .. }) = &self.reach else { return Ok(()) };
        if call.address().is_some_and(|(host, port)| hosts.iter().any(|g| g.covers(host, port))) {
            return Ok(());
        }
        let resource = call.resource();
        let reason =
            format!("The server {server} was not granted {resource} (mcp.{server}.sandbox.hosts).");
        Err(Refusal::new(Code::Blocked, reason))
    }

    pub fn check_unexpired(&self) -> Result<(), Refusal> {
        if let Some(Reach { caller, .. }) = &self.reach {
            caller.load().check_unexpired()
        } else if self.has_ended.as_ref().is_some_and(|ended| ended.load(Ordering::Relaxed)) {
            Err(unidentified(
                "The token is no longer valid: its key was replaced, or its run is over.",
            ))
        } else if Timestamp::now() < self.expires {
            Ok(())
        } else {
            let credential = if self.token.is_some() { "token" } else { "credential" };
            Err(unidentified(format!("The {credential} has expired.")))
        }
    }

    /// How long a tunnel that opens now should be kept for further calls. It ends before the
    /// credential does, so that the client comes back with a renewed one and is never refused.
    pub fn tunnel_life(&self) -> Duration {
        let left = self.expires.duration_since(Timestamp::now());
        let left = Duration::try_from(left).unwrap_or_default();
        left - (left / 2).min(Duration::from_secs(30))
    }
}

/// Names end up in logs, terminals and indexes, so they are short and hide nothing.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.trim().is_empty() || name.len() > 512 || name.chars().any(text::is_hidden) {
        return Err(format!(
            "{what} must be 1 to 512 bytes, with no control or invisible character"
        ));
    }
    // People type names, and put them in links.
    if name.trim() != name || [".", ".."].contains(&name) {
        return Err(format!("{what} cannot begin or end with a space, or be `.` or `..`"));
    }
    Ok(())
}

/// A claim by its name, or by a JSON pointer such as `/act/sub`.
pub fn find_claim<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    let Some(pointer) = name.strip_prefix('/') else { return claims.get(name) };
    let (first, rest) = pointer.split_at(pointer.find('/').unwrap_or(pointer.len()));
    claims.get(&first.replace("~1", "/").replace("~0", "~"))?.pointer(rest)
}

pub(super) fn optional_name(claims: &Claims, claim: &str) -> Result<Option<String>, Refusal> {
    let name = match find_claim(claims, claim) {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::String(name)) => name.clone(),
        Some(Value::Number(number)) if !number.is_f64() => number.to_string(),
        Some(_) => return Err(unidentified(format!("The token's `{claim}` claim is not text."))),
    };
    check_name(&format!("The token's `{claim}` claim"), &name).map_err(unidentified)?;
    Ok(Some(name))
}

pub(super) fn name(claims: &Claims, claim: &str) -> Result<String, Refusal> {
    optional_name(claims, claim)?
        .ok_or_else(|| unidentified(format!("The token has no `{claim}` claim.")))
}

/// A forbid may name a group, so a claim that cannot be read is refused rather than skipped.
pub(super) fn names(claims: &Claims, claim: &str) -> Result<Vec<String>, Refusal> {
    match find_claim(claims, claim) {
        None | Some(Value::Null) => Ok(Vec::new()),
        Some(Value::String(name)) => Ok(vec![name.clone()]),
        Some(list) => Vec::deserialize(list).map_err(|_| {
            unidentified(format!("The token's `{claim}` claim is not a list of names."))
        }),
    }
}

pub(super) fn expiry(claims: &Claims) -> Result<Timestamp, Refusal> {
    let seconds = claims.get("exp").and_then(Value::as_f64);
    seconds
        .and_then(|seconds| Timestamp::from_second(seconds as i64).ok())
        .ok_or_else(|| unidentified("The token's `exp` claim is not a time."))
}
