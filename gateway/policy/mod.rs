//! Cedar policy: one snapshot of the rules, and the pure function that decides a call.

pub mod pins;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::audit::Log;
use crate::call::{Call, McpAction};
use crate::config::Config;
use crate::identity::Actor;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Read,
    Write,
    Irreversible,
}

/// In order of strictness.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    Hold,
    Deny,
}

/// One approval rule that a held call must meet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    pub rule: String,
    pub group: String,
    pub quorum: u32,
    /// The rule's `@reason`. It holds nothing that the agent wrote.
    pub reason: Option<String>,
    pub expire: Option<Duration>,
}

#[derive(Debug, Clone)]
pub struct Decision {
    pub verdict: Verdict,
    pub effect: Effect,
    /// The ids of the rules that gave the verdict.
    pub rules: Vec<String>,
    /// Why it is denied or held, for the agent. Empty for allow.
    pub reason: String,
    /// Not empty exactly when the verdict is hold.
    pub needs: Vec<Need>,
}

/// The call's body is still streaming, but a rule reads it or the call would be held.
#[derive(Debug, PartialEq, Eq)]
pub struct NeedsBody;

/// `[[effect]]`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EffectEntry {}

/// Every file that deciding depends on, by name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub files: BTreeMap<String, String>,
}

/// A compiled [`Snapshot`].
pub struct Rules {}

/// The rules in force, reloaded when their files change or on SIGHUP.
pub struct LiveRules {}

impl Snapshot {
    /// Reads `folder`, and the config's `[[effect]]` entries and servers.
    pub fn read(_config: &Config, _folder: &std::path::Path) -> miette::Result<Self> {
        todo!()
    }

    /// The stored form.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// The hex SHA-256 of [`Self::to_bytes`].
    pub fn hash(&self) -> String {
        hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.to_bytes()))
    }
}

impl Rules {
    pub fn compile(_snapshot: Snapshot) -> miette::Result<Self> {
        todo!()
    }

    pub fn snapshot(&self) -> &Snapshot {
        todo!()
    }

    pub fn hash(&self) -> &str {
        todo!()
    }

    /// The Cedar text of a rule.
    pub fn rule_text(&self, _id: &str) -> Option<&str> {
        todo!()
    }

    /// Pure. Housekeeping is allowed; an unpinned tool, or arguments outside its pinned schema,
    /// are denied.
    pub fn decide(
        &self,
        _actor: &Actor,
        _call: &Call,
        _time: Timestamp,
    ) -> Result<Decision, NeedsBody> {
        todo!()
    }

    /// The lower-case names of the headers read by the rules that apply to this call.
    pub fn headers_read(&self, _actor: &Actor, _call: &Call) -> Vec<String> {
        todo!()
    }

    /// One line that tells an approver what is asked. It holds the agent's text.
    pub fn summary(&self, call: &Call) -> String {
        call.headline()
    }

    /// Whether some arguments could get this action allowed or held, for filtering lists.
    pub fn could_permit(&self, _actor: &Actor, _server: &str, _action: &McpAction) -> bool {
        todo!()
    }

    pub fn pins(&self, _server: &str) -> Option<&pins::ServerPins> {
        todo!()
    }
}

impl LiveRules {
    /// Loads the rules, records them, and starts watching their files.
    pub async fn start(_config: &Arc<Config>, _log: &Log) -> miette::Result<Self> {
        todo!()
    }

    pub fn current(&self) -> Arc<Rules> {
        todo!()
    }

    pub fn subscribe(&self) -> tokio::sync::watch::Receiver<Arc<Rules>> {
        todo!()
    }

    /// Why the files on disk are not the rules in force, after a bad reload.
    pub fn load_error(&self) -> Option<String> {
        todo!()
    }
}
