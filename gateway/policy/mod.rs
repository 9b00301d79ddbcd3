//! Cedar policy: one snapshot of the rules, and the pure function that decides a call.
//!
//! [`Snapshot`] is the files, `rule` checks and compiles them, `slices` picks the rules for a
//! call, `facts` reads what they ask for, `tally` gathers what they say, and `decide` gives the
//! verdict.

pub mod author;
mod compile;
pub mod containment;
mod decide;
mod destinations;
pub mod directory;
mod effects;
mod facts;
mod grants;
pub mod history;
mod instance;
mod links;
pub mod openapi;
pub mod packs;
mod pattern;
pub mod pins;
pub mod proof;
pub mod reach;
mod reasons;
mod rule;
pub mod schema;
mod slices;
mod snapshot;

mod summary;
mod tally;
#[cfg(test)]
mod tests;
mod tools;
mod warnings;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use crate::model::call::Alias;
use crate::model::call::ModelApi;
use crate::model::call::overrides::BadOverride;
use crate::model::{ApprovalRequirement, Call, Code, Effect, Per, Principal, Verdict};
pub use effects::EffectEntry;
use history::{Budget, HistoryUpdate};
pub use links::is_named_in;
use rule::{Rule, Source};
pub use snapshot::{Settings, Snapshot, check_effects};

pub use warnings::{Problem, Severity};

/// Raise this with any change that can give a recorded call another verdict under the same rules,
/// and add a row to the table in `docs/audit-format.md`. Replay then reports the difference as
/// due to the upgrade.
pub const ENGINE: crate::model::Engine = crate::model::Engine(5);

const LOCAL_ENDINGS: [&str; 8] =
    ["arpa", "corp", "home", "internal", "lan", "local", "localhost", "svc"];

#[derive(Debug, Clone)]
pub struct Decision {
    pub verdict: Verdict,
    pub effect: Effect,
    /// The ids of the rules that gave the verdict.
    pub rules: Vec<String>,
    /// For a hold, the permits that let it get so far.
    pub permits: Vec<String>,
    /// Why it is denied or held, for the agent. Empty for allow.
    pub reason: String,
    /// Not empty exactly when the verdict is hold.
    pub needs: Vec<ApprovalRequirement>,
    pub history_update: HistoryUpdate,
    /// For a denial by `@quiet` rules alone: the status that answers in place of a refusal.
    pub quiet: Option<u16>,
    /// It is denied for a slip in its arguments, which the agent can correct.
    pub is_slip: bool,
}

/// The call's body is still streaming, but a rule reads it or the call would be held.
#[derive(Debug, PartialEq, Eq)]
pub struct NeedsBody;

/// A compiled [`Snapshot`].
pub struct Rules {
    snapshot: Snapshot,
    hash: String,
    rules: Vec<Rule>,
    positions: HashMap<String, usize>,
    slices: slices::Slices,
    effects: effects::Effects,
    tools: tools::Tools,
    /// Made when it is first asked for.
    directory: OnceLock<directory::Directory>,
    /// What any list has, and what those of the organisation's own have.
    known: destinations::Known,
    own: destinations::Known,
    /// The hosts whose replies are private, besides those.
    private: destinations::Known,
    /// Whether a rule tests a label that results give.
    tracks_results: bool,
    shadow: Option<Box<Rules>>,
}

impl Decision {
    /// What the agent is told of a denial.
    pub fn denial_code(&self) -> Code {
        if self.is_slip { Code::BadRequest } else { Code::Denied }
    }

    fn new(verdict: Verdict, effect: Effect) -> Self {
        Self {
            verdict,
            effect,
            rules: Vec::new(),
            permits: Vec::new(),
            reason: String::new(),
            needs: Vec::new(),
            history_update: HistoryUpdate::default(),
            quiet: None,
            is_slip: false,
        }
    }
}

fn with_aliases<'c>(call: &'c Call, aliases: &'c [Alias]) -> impl Iterator<Item = &'c Call> {
    [call].into_iter().chain(aliases.iter().map(|alias| &alias.call))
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

    /// Whose format it has, if the call is a prompt or opens a WebSocket for prompts.
    pub fn model_api(&self, call: &Call) -> Option<ModelApi> {
        self.effects.model_api(call)
    }

    /// Whether it goes to a model: by its effects, or by its path.
    pub fn is_prompt(&self, call: &Call) -> bool {
        call.as_http().is_some_and(|http| {
            http.method == http::Method::POST
                && (http.has_prompts_path() || self.model_api(call).is_some())
        })
    }

    /// The candidate in the `shadow` folder.
    pub fn shadow(&self) -> Option<&Self> {
        self.shadow.as_deref()
    }

    /// These rules, then any candidate.
    fn with_shadow(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.shadow())
    }

    /// The Cedar text of a rule.
    pub fn rule_text(&self, id: &str) -> Option<&str> {
        let rule = self.rules.get(*self.positions.get(id)?)?;
        self.snapshot.files.get(&*rule.file)?.get(rule.span.clone())
    }

    pub fn pins(&self, server: &str) -> Option<&pins::ServerPins> {
        self.tools.0.get(server).map(|server| &server.pins)
    }

    /// All pinned tools and prompts, under the names that `/mcp` gives them.
    pub fn directory(&self) -> &directory::Directory {
        let pins = self.tools.0.iter().map(|(name, server)| (name.as_str(), &server.pins));
        self.directory.get_or_init(|| directory::Directory::new(pins))
    }

    /// The lower-case names of the headers read by the rules for this call or its aliases.
    pub fn headers_read(&self, actor: &Principal, call: &Call) -> Vec<String> {
        let aliases = self.aliases(call).unwrap_or_default();
        let rules = with_aliases(call, &aliases).flat_map(|call| {
            let entries = self.effects.candidates(call).into_iter();
            self.applying(actor, call).chain(entries.flat_map(|entry| &entry.when))
        });
        let fields = rules.flat_map(|rule| rule.fields.keys());
        let headers = fields.filter(|field| field.source == Source::Headers);
        let names: BTreeSet<_> = headers.flat_map(|field| field.steps.first().cloned()).collect();
        names.into_iter().collect()
    }

    /// Whether a rule for this call asks which of GitHub's repositories it is about.
    pub fn reads_github(&self, actor: &Principal, call: &Call) -> bool {
        let rules = self.with_shadow().flat_map(|rules| rules.applying(actor, call));
        rules.flat_map(|rule| rule.fields.keys()).any(|field| field.source == Source::Github)
    }

    /// The budgets that deciding this call may consult, each once.
    pub fn budgets(&self, actor: &Principal, call: &Call) -> Vec<Arc<Budget>> {
        let aliases = self.aliases(call).unwrap_or_default();
        let rules = with_aliases(call, &aliases).flat_map(|call| self.applying(actor, call));
        let mut budgets: Vec<_> = rules.filter_map(Rule::budget).cloned().collect();
        budgets.sort_by(|one, other| one.rule.cmp(&other.rule));
        budgets.dedup_by(|one, other| one.rule == other.rule);
        budgets
    }

    /// Public sites have names, under endings that the internet has.
    pub fn is_private(&self, host: &str) -> bool {
        let ending = host.rsplit_once('.').map(|(_, ending)| ending);
        let is_local = ending.is_none_or(|it| {
            LOCAL_ENDINGS.contains(&it) || it.ends_with(|c: char| !c.is_alphabetic())
        });
        let host = destinations::Destination::Host(host.into());
        is_local || self.own.covers(&host) || self.private.covers(&host)
    }

    /// Each group that a rule asks for approval.
    pub fn approval_groups(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().filter_map(|rule| match &rule.role {
            rule::Role::Forbid { approval: Some(approval), .. } => Some(approval.group.as_str()),
            _ => None,
        })
    }

    /// Its files, without the rules whose ids the Cedar text `added` uses too.
    pub fn snapshot_without(&self, added: &str) -> Snapshot {
        let ids = rule::with_deep_stack(|| rule::ids(added)).unwrap_or_default();
        let mut snapshot = self.snapshot.clone();
        // The last first, so that the others stay where they are.
        for rule in self.rules.iter().rev().filter(|rule| ids.contains(&rule.id)) {
            let (Some(file), Some(text)) =
                (snapshot.files.get_mut(&*rule.file), self.rule_text(&rule.id))
            else {
                continue;
            };
            // A rule with no id is named by its line.
            file.replace_range(rule.span.clone(), &"\n".repeat(text.matches('\n').count()));
        }
        snapshot
    }

    /// Every label that a rule tests.
    pub fn labels_tested(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().flat_map(|rule| &rule.labels_tested)
    }

    fn aliases(&self, call: &Call) -> Result<Vec<Alias>, BadOverride> {
        call.aliases(self.snapshot.settings.body)
    }

    /// Whose earlier calls can bear on a decision, if anyone's.
    pub fn remembers(&self) -> Option<Per> {
        let budgets: Vec<_> = self.rules.iter().filter_map(Rule::budget).collect();
        if budgets.iter().any(|budget| matches!(budget.per, Per::Agent)) {
            return Some(Per::Agent);
        }
        let tests_labels = self.rules.iter().any(|rule| !rule.labels_tested.is_empty());
        (tests_labels || !budgets.is_empty()).then_some(Per::Actor)
    }

    /// The rules whose scope holds the call, in order.
    fn applying<'a>(
        &'a self,
        actor: &Principal,
        call: &Call,
    ) -> impl Iterator<Item = &'a Rule> + use<'a> {
        let slice = self.slices.get(actor, call, self.effects.operation(call).ok());
        (0..slice.len()).filter_map(move |at| self.rules.get(*slice.get(at)?))
    }
}
