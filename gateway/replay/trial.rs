//! Decides recorded calls by other rules, as a gateway that had those rules all along would have.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::simulated::SimulatedHistory;
use super::{Recorded, decide};
use crate::audit::Reader;
use crate::model::flow::ResultKind;
use crate::model::{Disposition, History, Verdict};
use crate::policy::{Decision, NeedsBody, Rules};
use crate::provenance;

pub struct Trial {
    pub rules: Arc<Rules>,
    now: SimulatedHistory,
    /// The same calls under the rules of their time.
    then: SimulatedHistory,
    /// By the hold that they met then.
    retried: HashMap<String, Retries>,
}

#[derive(Default, Clone, Copy)]
struct Retries {
    /// These rules allowed or denied it, so the agent would not have asked again.
    is_settled: bool,
    is_reported: bool,
    /// It was reported as held for the same people.
    is_same: bool,
}

pub struct Tried {
    pub decision: Result<Decision, NeedsBody>,
    /// Who would have to approve, unless the same people had to then.
    pub other_approvers: Option<String>,
    /// The call was counted as the same when it was held, and would not pass once approved.
    pub was_counted: bool,
}

/// How many people of each group must approve.
fn approvers(decision: &Decision) -> BTreeMap<&str, u32> {
    let mut groups = BTreeMap::new();
    for need in &decision.needs {
        let quorum: &mut u32 = groups.entry(need.group.as_str()).or_default();
        *quorum = need.quorum.max(*quorum);
    }
    groups
}

impl Trial {
    pub fn new(rules: Arc<Rules>) -> Self {
        let (now, then, retried) = Default::default();
        Self { rules, now, then, retried }
    }

    /// `None` for a retry of a held call, which counts once. It is reported only if it `is_wanted`.
    pub async fn decide(
        &mut self,
        reader: &mut Reader,
        recorded: &Recorded<'_>,
        is_wanted: bool,
    ) -> miette::Result<Option<Tried>> {
        let Recorded { stored, decided, actor, .. } = recorded;
        let retries = decided.hold.as_ref().and_then(|hold| self.retried.get(hold));

        let before = retries.copied().unwrap_or_default();
        let old_rules = reader.rules(&decided.snapshot).await?;
        let history = self.history(recorded, &old_rules);
        let decision = self.decide_with_tracing(reader, history, recorded).await?;
        let is_needed = decided.verdict == Verdict::Hold || self.rules.remembers().is_some();
        let old = match is_needed {
            true => decide(reader, &old_rules, &recorded.history, recorded).await?.ok(),
            false => None,
        };

        let was_sent = decided.disposition == Disposition::Forwarded;
        if let Some(old) = old.as_ref().filter(|_| was_sent) {
            self.then.add(reader, stored, actor, &old.history_update).await?;
        }
        let is_sent = |decision: &&Decision| match decision.verdict {
            Verdict::Allow => was_sent || decided.verdict != Verdict::Allow,
            Verdict::Hold => was_sent,
            Verdict::Deny => false,
        };
        if let Some(decision) =
            decision.as_ref().ok().filter(is_sent).filter(|_| !before.is_settled)
        {
            self.now.add(reader, stored, actor, &decision.history_update).await?;
        }
        let is_held = decision.as_ref().is_ok_and(|it| it.verdict == Verdict::Hold);

        let were = old.as_ref().filter(|_| decided.verdict == Verdict::Hold).map(approvers);
        let are = decision.as_ref().ok().filter(|_| is_held).map(approvers);
        let other_approvers = are.filter(|are| Some(are) != were.as_ref()).map(|new| {
            Vec::from_iter(new.iter().map(|(group, quorum)| format!("{quorum} of {group}")))
                .join(", ")
        });
        // Other calls may have used up a budget while it waited.
        let is_stopped = !decision.as_ref().is_ok_and(|it| it.verdict != Verdict::Deny);
        let was_counted = before.is_same && was_sent && is_stopped;
        if let Some(hold) = &decided.hold {
            let is_first = is_wanted && !before.is_reported;
            let retries = Retries {
                is_settled: before.is_settled || !is_held,
                is_reported: before.is_reported || is_wanted,
                is_same: before.is_same || is_first && is_held && other_approvers.is_none(),
            };
            self.retried.insert(hold.clone(), retries);
        }
        Ok((!before.is_reported || was_counted).then_some(Tried {
            decision,
            other_approvers,
            was_counted,
        }))
    }

    /// A `tollhouse run` has these from its start, whatever the rules are.
    pub fn start_run(&mut self, actor: &str) {
        self.now.add_labels(actor, ResultKind::ALL.map(|kind| kind.label().into()));
    }

    /// Looks up where destinations first appeared, if these rules ask and the old ones did not.
    async fn decide_with_tracing(
        &self,
        reader: &mut Reader,
        mut history: History,
        recorded: &Recorded<'_>,
    ) -> miette::Result<Result<Decision, NeedsBody>> {
        let known = history.first_seen.take().unwrap_or_default();
        let decision = decide(reader, &self.rules, &history, recorded).await?;
        let awaits_tracing =
            |it: &&Decision| it.verdict != Verdict::Allow && !it.history_update.untraced.is_empty();
        let Some(first) = decision.as_ref().ok().filter(awaits_tracing) else {
            return Ok(decision);
        };
        let mut wanted = first.history_update.untraced.clone();
        wanted.retain(|destination| !known.contains_key(destination));
        let mut first_seen = known;
        if !wanted.is_empty() {
            let (state, until) = (reader.state(), Some(&recorded.stored.record.id));
            first_seen.extend(
                provenance::first_seen(state, &self.rules, recorded.actor, until, &wanted).await?,
            );
        }
        history.first_seen = Some(first_seen);
        decide(reader, &self.rules, &history, recorded).await
    }

    fn history(&mut self, recorded: &Recorded, old_rules: &Rules) -> History {
        let Recorded { stored, actor, call, history, .. } = recorded;
        let mut new = History { spent: Default::default(), ..history.clone() };
        // Only a label that no replayed call accounts for is kept, such as one from an erased call.
        new.labels.retain(|label| self.then.labels(actor).all(|given| given != label));
        new.labels.extend(self.now.labels(actor).cloned());
        let then = self.then.spent(old_rules, actor, call, stored.record.time);
        for (rule, now) in self.now.spent(&self.rules, actor, call, stored.record.time) {
            // A recorded total also has the calls that were erased. It holds only for the very rule that counted it.
            let is_same = old_rules.rule_text(&rule) == self.rules.rule_text(&rule);
            let totals = history.spent.get(&rule).zip(then.get(&rule)).filter(|_| is_same);
            let unseen = totals.map_or(0, |(recorded, then)| recorded.saturating_sub(*then));
            new.spent.insert(rule, now.saturating_add(unseen).max(0));
        }
        new
    }
}
