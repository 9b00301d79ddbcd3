//! What a record says. Events are kept for good; content can be erased.

use std::sync::Arc;
use std::{fmt, str::FromStr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::evidence::{Evidence, HeldCall};
use super::run::{FileChange, Run, RunAccount, RunEnding};
use super::{
    Call, Code, Door, Effect, Ending, GrantTerms, History, HoldState, Outcome, Principal, Shadow,
    Tokens, Verdict, Voiding,
};

/// A log's id and a position in it, written `<log>-<seq>`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RecordId {
    pub log: String,
    pub seq: u64,
}

/// A record before the writer has given it an id.
#[derive(Debug, Clone)]
pub struct Entry {
    /// For a decision, the `context.time` that policy saw. Whole milliseconds.
    pub time: Timestamp,
    pub subject: Option<Subject>,
    pub event: Event,
    pub content: Option<Content>,
}

/// A record as it is stored. Its JSON is a leaf of the tree.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: RecordId,
    pub time: Timestamp,
    #[serde(flatten)]
    pub subject: Option<Subject>,
    #[serde(flatten)]
    pub event: Event,
    /// The salted hash of the record's content, if it has or had any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commitment: Option<String>,
}

/// A log's size and root hash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub log: String,
    pub size: u64,
    #[serde(with = "hex")]
    pub root: [u8; 32],
}

/// Whose timeline a record is on.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub actor: String,
    pub agent: String,
    /// The person for whom the agent acts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub person: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, IntoStaticStr)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    /// Policy decided a call. The content is [`Content::Call`].
    Decision(Decided),
    /// Requests were refused before policy could decide. A flood is one record with a count.
    Refused { door: Door, code: Code, resource: Option<String>, count: u64 },
    /// What became of the call that the record `call` let through.
    Outcome {
        call: RecordId,
        ending: Ending,
        status: Option<u16>,
        bytes: u64,
        /// What the reply to a prompt says that it took.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tokens: Option<Tokens>,
        /// For an approved call: from its agent's retry to its release.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        resume_micros: Option<u32>,
    },
    /// A hold entered `state`.
    Hold {
        hold: String,
        state: HoldState,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        voided_by: Option<Voiding>,
    },
    /// A person voted on the call in the record `call`. The content is their reason or note.
    Vote {
        hold: String,
        call: RecordId,
        approver: String,
        approve: bool,
        rules: Vec<String>,
        /// What they would also grant.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        offer: Option<GrantTerms>,
    },
    /// The votes on a hold gave a grant.
    Grant { grant: String, hold: String, rules: Vec<String>, calls: i64, expires: Timestamp },
    /// The content is [`Content::Evidence`].
    Evidence { hold: String },
    /// A person or the gateway did something other than a call, such as `freeze` or `sign_in`.
    Admin { action: String, by: Option<String>, target: Option<String> },
    /// An MCP server's tools no longer match their pins. The content names them.
    Drift { server: String },
    /// A `tollhouse run` began. The content is [`Content::Run`].
    RunStart,
    /// A run changed this many files. The content is [`Content::Files`].
    Files { count: u64 },
    /// The content is [`Content::Account`].
    RunEnd(RunEnding),
    /// These rules took effect.
    Rules { snapshot: String },
    /// Content or whole records were removed: of the actor `target`, or by retention.
    Erased {
        what: Erasable,
        count: u64,
        by: Option<String>,
        target: Option<String>,
        before: Option<Timestamp>,
    },
    /// The gateway was running, and saw these checkpoints of other logs.
    Heartbeat { witnessed: Vec<Checkpoint> },
    /// The last record of a log that was closed in good order.
    Sealed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Erasable {
    Content,
    Records,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Decided {
    pub door: Door,
    pub action: String,
    pub resource: String,
    pub effect: Effect,
    /// What policy said, which replay computes again.
    pub verdict: Verdict,
    pub rules: Vec<String>,
    /// The hash of the rules that decided.
    pub snapshot: String,
    #[serde(default, skip_serializing_if = "Engine::is_first")]
    pub engine: Engine,
    pub disposition: Disposition,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<String>,
    /// What a candidate policy said, if it differed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shadow: Option<Shadow>,
    /// The grants that lifted a rule's hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<String>,
    /// The gateway made the call for an approver, with no agent present.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unattended: bool,
    /// The permits of a held call, whose `rules` are those that hold it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub permits: Vec<String>,
    /// It is addressed to a model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prompt: bool,
}

/// The version of the code that decided a call. A record that names none is of the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Engine(pub u32);

impl Default for Engine {
    fn default() -> Self {
        Self(1)
    }
}

impl Engine {
    fn is_first(&self) -> bool {
        *self == Self::default()
    }
}

/// What the gateway did about a verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Disposition {
    Forwarded,
    Refused,
    /// It was denied by a `@quiet` rule, and answered as if all were well. It is not blocked egress.
    Quiet,
    /// The call opened or joined a pending hold.
    Pending,
    /// The call met a standing rejection.
    Rejected,
    /// The call had already run, and the caller got the result that it had missed.
    StoredResult,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// Everything that policy could read. It is never cut, since holds run from it.
    Call {
        actor: Arc<Principal>,
        call: Arc<Call>,
        #[serde(default, skip_serializing_if = "History::is_empty")]
        history: History,
        /// The labels that it gives its actor if it goes ahead, and that the actor lacked.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        gains: Vec<String>,
    },
    Outcome(Arc<Outcome>),
    Text(String),
    Held(Box<HeldCall>),
    Evidence(Arc<Evidence>),
    Run(Box<Run>),
    Files(Vec<FileChange>),
    Account(Box<RunAccount>),
}

/// The time as the log keeps it, so that a replay sees the same instant.
pub fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

impl Event {
    /// The `kind` in its JSON.
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    pub fn decided(&self) -> Option<&Decided> {
        match self {
            Self::Decision(decided) => Some(decided),
            _ => None,
        }
    }

    /// The host or MCP server that it is about.
    pub fn resource(&self) -> Option<&str> {
        match self {
            Self::Decision(decided) => Some(&decided.resource),
            Self::Refused { resource, .. } => resource.as_deref(),
            _ => None,
        }
    }

    pub fn hold(&self) -> Option<&str> {
        match self {
            Self::Decision(decided) => decided.hold.as_deref(),
            Self::Hold { hold, .. }
            | Self::Vote { hold, .. }
            | Self::Grant { hold, .. }
            | Self::Evidence { hold } => Some(hold),
            _ => None,
        }
    }
}

impl Entry {
    pub fn new(subject: Option<Subject>, event: Event) -> Self {
        Self { time: now(), subject, event, content: None }
    }

    pub fn admin(action: &str, by: Option<&str>, target: Option<&str>) -> Self {
        let by = by.map(Into::into);
        let target = target.map(Into::into);
        Self::new(None, Event::Admin { action: action.into(), by, target })
    }

    /// The same on an actor's timeline.
    pub fn about(self, subject: &Subject) -> Self {
        Self { subject: Some(subject.clone()), ..self }
    }

    pub fn with(self, content: Content) -> Self {
        Self { content: Some(content), ..self }
    }
}

impl From<&Principal> for Subject {
    fn from(actor: &Principal) -> Self {
        Self { actor: actor.id.clone(), agent: actor.agent.clone(), person: actor.person.clone() }
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.log, self.seq)
    }
}

impl FromStr for RecordId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.rsplit_once('-')
            .and_then(|(log, seq)| Some(Self { log: log.into(), seq: seq.parse().ok()? }))
            .ok_or_else(|| format!("{text:?} is not a record's id"))
    }
}

impl TryFrom<String> for RecordId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RecordId> for String {
    fn from(id: RecordId) -> Self {
        id.to_string()
    }
}
