//! Cedar policy: one snapshot of the rules, and the pure function that decides a call.
//!
//! [`Snapshot`] is the files, `rule` checks and compiles them, `slices` picks the rules for a
//! call, `facts` reads what they ask for, and `decide` gives the verdict.

pub mod author;
mod compile;
mod decide;
mod destinations;
mod effects;
mod facts;
pub mod history;
mod live;
mod pattern;
pub mod pins;
mod reasons;
mod rule;
mod slices;
mod snapshot;
mod starter;
mod summary;
#[cfg(test)]
mod tests;
mod tools;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::Call;
use crate::identity::{Actor, Claims};
pub use effects::EffectEntry;
pub use facts::{decode as decoded_body, decoded};
pub use history::History;
use history::{Budget, Imprint};
pub use live::LiveRules;
use rule::{Rule, Source};
pub use snapshot::{Settings, Snapshot};
pub use starter::starter_files;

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
    pub imprint: Imprint,
}

/// The call's body is still streaming, but a rule reads it or the call would be held.
#[derive(Debug, PartialEq, Eq)]
pub struct NeedsBody;

/// What a candidate policy said, where it differs from the live one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shadow {
    pub verdict: Verdict,
    pub rules: Vec<String>,
}

/// A compiled [`Snapshot`].
pub struct Rules {
    snapshot: Snapshot,
    hash: String,
    rules: Vec<Rule>,
    positions: HashMap<String, usize>,
    slices: slices::Slices,
    effects: effects::Effects,
    tools: tools::Tools,
    known: destinations::Known,
    shadow: Option<Box<Rules>>,
}

impl Effect {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Irreversible => "irreversible",
        }
    }
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Hold => "hold",
            Self::Deny => "deny",
        }
    }
}

impl Decision {
    fn new(verdict: Verdict, effect: Effect) -> Self {
        let (rules, reason, needs, imprint) = Default::default();
        Self { verdict, effect, rules, reason, needs, imprint }
    }
}

impl Actor {
    /// An actor to ask questions about. It has no token, and is already expired.
    pub fn imagined(agent: &str, groups: Vec<String>, claims: Claims) -> Self {
        Self {
            id: agent.into(),
            agent: agent.into(),
            groups,
            person: None,
            claims,
            expires: jiff::Timestamp::UNIX_EPOCH,
            token: None,
        }
    }
}

impl Rules {
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn hash(&self) -> &str {
        &self.hash
    }

    pub fn count(&self) -> usize {
        self.rules.len()
    }

    /// The candidate in the `shadow` folder.
    pub fn shadow(&self) -> Option<&Self> {
        self.shadow.as_deref()
    }

    /// The Cedar text of a rule.
    pub fn rule_text(&self, id: &str) -> Option<&str> {
        let rule = self.rules.get(*self.positions.get(id)?)?;
        self.snapshot.files.get(&*rule.file)?.get(rule.span.clone())
    }

    pub fn pins(&self, server: &str) -> Option<&pins::ServerPins> {
        self.tools.0.get(server).map(|server| &server.pins)
    }

    /// The lower-case names of the headers read by the rules that apply to this call.
    pub fn headers_read(&self, actor: &Actor, call: &Call) -> Vec<String> {
        let conditions = self.effects.candidates(call).into_iter().flat_map(|entry| &entry.when);
        let fields =
            self.applying(actor, call).chain(conditions).flat_map(|rule| rule.fields.keys());
        let headers = fields.filter(|field| field.source == Source::Headers);
        let names: BTreeSet<_> = headers.flat_map(|field| field.steps.first().cloned()).collect();
        names.into_iter().collect()
    }

    /// The budgets that deciding this call may consult.
    pub fn budgets(&self, actor: &Actor, call: &Call) -> Vec<Arc<Budget>> {
        self.applying(actor, call).filter_map(Rule::budget).cloned().collect()
    }

    /// Whose earlier calls can bear on a decision, if anyone's.
    pub fn remembers(&self) -> Option<history::Per> {
        let budgets: Vec<_> = self.rules.iter().filter_map(Rule::budget).collect();
        if budgets.iter().any(|budget| matches!(budget.per, history::Per::Agent)) {
            return Some(history::Per::Agent);
        }
        let tests_labels = self.rules.iter().any(|rule| !rule.labels_tested.is_empty());
        (tests_labels || !budgets.is_empty()).then_some(history::Per::Actor)
    }

    /// The rules whose scope holds the call, in order.
    fn applying<'a>(
        &'a self,
        actor: &Actor,
        call: &Call,
    ) -> impl Iterator<Item = &'a Rule> + use<'a> {
        let slice = self.slices.get(actor, call);
        (0..slice.len()).filter_map(move |at| self.rules.get(*slice.get(at)?))
    }
}
