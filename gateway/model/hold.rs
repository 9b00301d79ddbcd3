//! A hold, and when its votes suffice.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{ApprovalRequirement, Entry, Event, GrantTerms, RecordId, Subject};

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

/// Why a hold expired before its time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Voiding {
    Freeze,
    Restore,
    Restart,
    Withdrawal,
}

impl Voiding {
    /// The store knows a voided hold by these words, so they must not change.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Freeze => "Voided by a freeze.",
            Self::Restore => "Voided when the store was restored or failed over.",
            Self::Restart => "Voided when the database restarted.",
            Self::Withdrawal => "Its agent withdrew it.",
        }
    }

    pub fn of(state: HoldState, was_rejected: bool, reason: Option<&str>) -> Option<Self> {
        // The reason for a rejection is a person's, who could write anything.
        let reason = reason.filter(|_| state == HoldState::Expired && !was_rejected)?;
        let all = [Self::Freeze, Self::Restore, Self::Restart, Self::Withdrawal];
        all.into_iter().find(|it| it.reason() == reason)
    }
}

#[derive(Debug, Clone)]
pub struct Hold {
    pub id: String,
    pub subject: Subject,
    pub digest: String,
    /// What a repeat of its call finds it by. It is the digest, unless an upgrade has changed it.
    pub call_key: String,
    /// As of the moment that it was read: a hold past its time reads as expired or unknown.
    pub state: HoldState,
    pub needs: Vec<ApprovalRequirement>,
    pub votes: Vec<Vote>,
    /// Why it was rejected or voided. A person's reason is here only after `with_reason`.
    pub reason: Option<String>,
    pub rejected_by: Option<String>,
    /// The record of the vote that rejected it, whose content is the reason.
    pub rejection: Option<RecordId>,
    pub created: Timestamp,
    pub changed: Timestamp,
    /// The end of the present state: expiry, lapse or lease.
    pub expires: Timestamp,
    /// The record whose content is the call.
    pub call: RecordId,
    /// The record whose content is a [`super::evidence::HeldCall`].
    pub summary: RecordId,
    /// The record of a result that the caller missed and has yet to collect.
    pub result: Option<RecordId>,
    /// The record of how its call last ended.
    pub outcome: Option<RecordId>,
    pub evidence: Option<RecordId>,
    pub awaits_evidence: bool,
    pub has_run_ended: bool,
    pub loan: Loan,
    /// The approver who told the gateway to send the call itself.
    pub run_by: Option<String>,
}

/// Whether a call needs a credential that its run lent, which only one gateway's memory has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loan {
    NotNeeded,
    Kept,
    Lost,
}

/// One person's approval under one rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub approver: String,
    pub rule: String,
    pub group: String,
    /// What they would also grant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<GrantTerms>,
    /// The record whose content is their note to the agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<RecordId>,
}

impl Vote {
    /// A vote for another rule or group does not.
    pub fn counts_for(&self, need: &ApprovalRequirement) -> bool {
        self.rule == need.rule && self.group == need.group
    }
}

impl ApprovalRequirement {
    pub fn is_met_by(&self, votes: &[Vote]) -> bool {
        votes.iter().filter(|vote| vote.counts_for(self)).count() >= self.quorum as usize
    }
}

impl HoldState {
    /// For people, who tell a voided hold from one whose time ran out.
    pub fn in_a_word(self, voiding: Option<Voiding>) -> &'static str {
        match voiding {
            Some(Voiding::Withdrawal) => "withdrawn",
            Some(_) => "voided",
            None => self.as_str(),
        }
    }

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
    pub fn voiding(&self) -> Option<Voiding> {
        Voiding::of(self.state, self.rejected_by.is_some(), self.reason.as_deref())
    }

    pub fn state_in_a_word(&self) -> &'static str {
        self.state.in_a_word(self.voiding())
    }

    /// Who has approved under this rule.
    pub fn approvers<'a>(&'a self, need: &'a ApprovalRequirement) -> impl Iterator<Item = &'a str> {
        self.votes.iter().filter(|vote| vote.counts_for(need)).map(|vote| vote.approver.as_str())
    }

    pub fn meets(&self, need: &ApprovalRequirement) -> bool {
        need.is_met_by(&self.votes)
    }

    /// Whether the gateway is sending its call, or is about to.
    pub fn is_being_sent(&self) -> bool {
        self.run_by.is_some() && matches!(self.state, HoldState::Approved | HoldState::Running)
    }

    /// Whether it is approved, and its agent is gone or has failed to have it sent.
    pub fn is_unsent(&self) -> bool {
        self.state == HoldState::Approved
            && (self.has_run_ended || self.reason.is_some() || self.run_by.is_some())
    }

    /// Whether its agent has nothing to do but wait.
    pub fn is_unsettled(&self) -> bool {
        self.state == HoldState::Pending || self.is_being_sent()
    }

    pub fn is_met(&self) -> bool {
        self.needs.iter().all(|need| self.meets(need))
    }

    /// The record that a person did something with it, other than vote.
    pub fn action(&self, action: &str, by: &str) -> Entry {
        Entry::admin(action, Some(by), Some(&self.id)).about(&self.subject)
    }

    /// The record of entering its present state.
    pub fn entry(&self) -> Entry {
        let event =
            Event::Hold { hold: self.id.clone(), state: self.state, voided_by: self.voiding() };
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
