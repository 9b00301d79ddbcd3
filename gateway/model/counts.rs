//! What counts as a call. The console's figures and its search for their calls both ask here.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::{Code, Decided, Disposition, Door, Ending, Event, Record, Verdict};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub allowed: i64,
    pub held: i64,
    pub denied: i64,
    /// Calls that were stopped on their way out. Nearly all are among the denied too.
    pub blocked: i64,
    pub tokens_in: i64,
    pub tokens_out: i64,
}

impl Counts {
    pub fn calls(&self) -> i64 {
        self.allowed + self.held + self.denied
    }

    pub fn tokens(&self) -> i64 {
        self.tokens_in + self.tokens_out
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.allowed += more.allowed;
        self.held += more.held;
        self.denied += more.denied;
        self.blocked += more.blocked;
        self.tokens_in += more.tokens_in;
        self.tokens_out += more.tokens_out;
    }
}

impl Decided {
    /// MCP's handshakes and lists, telemetry, and what the gateway read for an approver.
    pub fn is_routine(&self) -> bool {
        self.verdict == Verdict::Allow && self.rules.is_empty()
            || self.disposition == Disposition::Quiet
            || self.unattended && self.hold.is_none() && self.verdict == Verdict::Allow
    }

    /// `None` if it is routine, or belongs to a hold, which counts once when it opens.
    pub fn counted_as(&self) -> Option<Verdict> {
        match self.disposition {
            _ if self.is_routine() || self.hold.is_some() => None,
            Disposition::Forwarded => Some(Verdict::Allow),
            _ => Some(Verdict::Deny),
        }
    }

    /// Whether it only asked about a hold, and got neither its release nor its result.
    pub fn is_attempt(&self) -> bool {
        self.hold.is_some()
            && !matches!(self.disposition, Disposition::Forwarded | Disposition::StoredResult)
    }
}

impl Record {
    /// How many calls it says were denied, by policy or before it. A request with no identity is no call.
    pub fn denials(&self) -> u64 {
        match &self.event {
            Event::Decision(decided) => (decided.counted_as() == Some(Verdict::Deny)).into(),
            Event::Refused { count, .. } if self.subject.is_some() => *count,
            _ => 0,
        }
    }

    pub fn is_blocked_egress(&self) -> bool {
        match &self.event {
            Event::Decision(it) => {
                self.denials() > 0 && it.verdict == Verdict::Deny && it.door != Door::Mcp
            }
            Event::Refused { code, .. } => matches!(code, Code::Blocked | Code::Leak),
            Event::Outcome { ending, .. } => *ending == Ending::Blocked,
            _ => false,
        }
    }

    /// The hold that it is about, also where a person only read or ran one.
    pub fn hold(&self) -> Option<&str> {
        match &self.event {
            Event::Admin { action, target, .. }
                if ["read_hold", "read_reply", "run_hold"].contains(&action.as_str()) =>
            {
                target.as_deref()
            }
            event => event.hold(),
        }
    }
}
