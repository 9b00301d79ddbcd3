//! Policy's verdict on a call, and the history that it is based on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::ActiveGrant;
use super::flow::FirstSeen;

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    Read,
    Write,
    Irreversible,
}

/// In order of strictness.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Allow,
    Hold,
    Deny,
}

/// One approval rule that a held call must meet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalRequirement {
    pub rule: String,
    pub group: String,
    pub quorum: u32,
    /// The rule's `@reason`. It holds nothing that the agent wrote.
    pub reason: Option<String>,
    pub expire: Option<Duration>,
    /// How long a grant under this rule may last, if it allows any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<Duration>,
}

/// What a candidate policy said, where it differs from the live one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shadow {
    pub verdict: Verdict,
    pub rules: Vec<String>,
}

/// The past as one decision saw it. It is recorded with the call, for replay.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub labels: BTreeSet<String>,
    /// What each budget has used within its window, by the id of its rule.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub spent: BTreeMap<String, i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<ActiveGrant>,
    /// By the spelling of each destination that the rules asked about. `None` if none was traced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<BTreeMap<String, FirstSeen>>,
}

#[derive(Debug, Clone, Copy, IntoStaticStr, PartialEq, Eq)]
#[strum(serialize_all = "snake_case")]
pub enum Per {
    Actor,
    Agent,
}

impl Effect {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
            && self.spent.is_empty()
            && self.grants.is_empty()
            && self.first_seen.is_none()
    }
}

impl Per {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// What the name of each account of one actor or agent starts with. Names hold no line break.
    pub fn account_prefix(self, name: &str) -> String {
        format!("{}\n{name}\n", self.as_str())
    }
}
