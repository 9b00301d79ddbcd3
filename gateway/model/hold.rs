//! A hold, and when its votes suffice.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{ApprovalRequirement, Entry, Event, RecordId, Subject};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HoldState {
    Pending,
    Approved,
    Rejected,
    Expired,
    Running,
    Done,
    /// It was claimed, and nobody knows whether the upstream acted.
    Unknown,
}

#[derive(Debug, Clone, Serialize)]
pub struct Hold {
    pub id: String,
    #[serde(flatten)]
    pub subject: Subject,
    pub digest: String,
    /// What a repeat of its call finds it by. It is the digest, unless an upgrade has changed it.
    #[serde(skip)]
    pub call_key: String,
    /// As of the moment that it was read: a hold past its time reads as expired or unknown.
    pub state: HoldState,
    pub needs: Vec<ApprovalRequirement>,
    pub votes: Vec<Vote>,
    /// Why it was rejected or voided. A person's reason is here only after `with_reason`.
    pub reason: Option<String>,
    pub rejected_by: Option<String>,
    /// The record of the vote that rejected it, whose content is the reason.
    #[serde(skip)]
    pub rejection: Option<RecordId>,
    pub created: Timestamp,
    pub changed: Timestamp,
    /// The end of the present state: expiry, lapse or lease.
    pub expires: Timestamp,
    /// The record whose content is the call.
    pub call: RecordId,
    /// The record whose content is the summary.
    #[serde(skip)]
    pub summary: RecordId,
    /// The record of a result that the caller missed and has yet to collect.
    #[serde(skip)]
    pub result: Option<RecordId>,
}

/// One person's approval under one rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub approver: String,
    pub rule: String,
    pub group: String,
}

impl HoldState {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// What this state becomes when its time is up. A lapsed lease never reopens an approval.
    pub fn lapsed(self) -> Self {
        match self {
            Self::Pending | Self::Approved | Self::Rejected => Self::Expired,
            Self::Running => Self::Unknown,
            Self::Expired | Self::Done | Self::Unknown => self,
        }
    }
}

impl Hold {
    /// Who has approved under this rule. A vote for another rule or group does not count.
    pub fn approvers<'a>(&'a self, need: &'a ApprovalRequirement) -> impl Iterator<Item = &'a str> {
        let counts = |vote: &&Vote| vote.rule == need.rule && vote.group == need.group;
        self.votes.iter().filter(counts).map(|vote| vote.approver.as_str())
    }

    pub fn meets(&self, need: &ApprovalRequirement) -> bool {
        self.approvers(need).count() >= need.quorum as usize
    }

    pub fn is_met(&self) -> bool {
        self.needs.iter().all(|need| self.meets(need))
    }

    /// The record of entering its present state.
    pub fn entry(&self) -> Entry {
        let event = Event::Hold { hold: self.id.clone(), state: self.state };
        Entry::new(Some(self.subject.clone()), event)
    }
}

/// What receivers can be told about a hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HoldEvent {
    Pending,
    Reminder,
    Approved,
    Rejected,
    Expired,
}

impl HoldEvent {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
