//! Puts a call to policy, with the labels and spending that the store remembers.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::{Basis, Gateway};
use crate::identity::Actor;
use crate::model::{
    self, Call, Code, Content, Decided, Disposition, Entry, Event, History, Hold, Refusal, Shadow,
    Verdict,
};
use crate::net::headers::content_length;
use crate::policy::{Decision, NeedsBody, Rules};
use crate::store::{self, Connection, history};

/// A call with its verdict, which is not yet in the log.
pub(super) struct DecidedCall {
    pub actor: Arc<Actor>,
    pub call: Arc<Call>,
    pub rules: Arc<Rules>,
    pub decision: Decision,
    /// The hold whose stored call this is.
    pub stored_in: Option<Box<Hold>>,
    pub began: Instant,
    time: Timestamp,
    history: History,
    /// What the shadow policy says, if there is one.
    candidate: Option<Box<Result<Decision, NeedsBody>>>,
}

/// What a call took from one budget.
pub(super) struct Charge {
    account: String,
    slice: i64,
    amount: i64,
}

impl Gateway {
    /// `None` if the rules need more of the body.
    pub(super) async fn decide(
        &self,
        actor: &Arc<Actor>,
        call: &Arc<Call>,
        basis: &Basis,
    ) -> store::Result<Option<DecidedCall>> {
        let Some(mut decided) = self.evaluate(actor, call.clone()).await? else { return Ok(None) };
        if let Basis::Resumed(hold) = basis {
            decided.stored_in = Some(hold.clone());
        } else if decided.decision.verdict == Verdict::Hold && decided.round(basis).is_none() {
            decided = self.in_time(self.prefer_approved(decided)).await?;
        }
        Ok(Some(decided))
    }

    /// Asks the store only if a label or a budget turns out to matter.
    async fn evaluate(
        &self,
        actor: &Arc<Actor>,
        call: Arc<Call>,
    ) -> store::Result<Option<DecidedCall>> {
        let began = Instant::now();
        let rules = self.rules();
        let time = model::now();
        let Ok(decision) = rules.decide(actor, &call, time) else { return Ok(None) };
        let mut decided = DecidedCall {
            candidate: rules.shadow().map(|shadow| shadow.decide(actor, &call, time).into()),
            actor: actor.clone(),
            call,
            rules,
            decision,
            stored_in: None,
            began,
            time,
            history: History::default(),
        };
        if !decided.decision.history_update.is_empty() || decided.candidate_reads_history() {
            decided.call.release_large_reading();
            let again =
                async { decided.again_with_history(&mut *self.store().connection().await?).await };
            let Ok(()) = self.in_time(again).await? else { return Ok(None) };
        }
        Ok((!decided.candidate_needs_body(self.limits().body.0)).then_some(decided))
    }

    /// A retry only claims an approval. What is decided and sent is what the approver saw.
    async fn prefer_approved(&self, retry: DecidedCall) -> store::Result<DecidedCall> {
        let holds = &self.parts.holds;
        let call_key = self.call_key(&retry);
        retry.call.release_large_reading();
        let Some(hold) = holds.approved(&retry.actor.id, &call_key).await? else {
            return Ok(retry);
        };
        let Some(stored) = holds.call(&hold).await? else { return Ok(retry) };
        let decided = self.evaluate(&retry.actor, stored).await?;
        let decided =
            decided.ok_or_else(|| store::Error::Unreadable("a held call has no body".into()))?;
        Ok(DecidedCall { stored_in: Some(hold.into()), began: retry.began, ..decided })
    }

    /// What the call's hold is found by.
    pub(super) fn call_key(&self, decided: &DecidedCall) -> String {
        let DecidedCall { actor, call, rules, stored_in, .. } = decided;
        match stored_in {
            Some(hold) => hold.call_key.clone(),
            None => {
                self.parts.holds.digest(actor.subject(), call, &rules.headers_read(actor, call))
            }
        }
    }
}

impl DecidedCall {
    /// Decides again, after what the store remembers.
    pub async fn again_with_history(
        &mut self,
        db: &mut Connection,
    ) -> store::Result<Result<(), NeedsBody>> {
        self.history.labels = history::labels(db, &self.actor.id).await?;
        self.history = self.history_for(&self.rules, db).await?;
        if let Some(shadow) = self.rules.shadow() {
            let history = self.history_for(shadow, db).await?;
            let decided = shadow.decide_after(&history, &self.actor, &self.call, self.time);
            self.candidate = Some(decided.into());
        }
        let decided = self.rules.decide_after(&self.history, &self.actor, &self.call, self.time);
        Ok(decided.map(|decision| self.decision = decision))
    }

    /// The round of an approved call that this is, if that approval's votes still suffice.
    pub fn round<'a>(&self, basis: &'a Basis) -> Option<&'a super::Round> {
        let Basis::Round(round) = basis else { return None };
        round.covers(&self.decision).then_some(round)
    }

    /// Whether letting the call through adds a label or spends from a budget.
    pub fn updates_history(&self) -> bool {
        let update = &self.decision.history_update;
        !update.labels.is_subset(&self.history.labels)
            || update.charges.iter().any(|charge| charge.amount > 0)
    }

    pub async fn update_history(&self, db: &mut Connection) -> store::Result<Vec<Charge>> {
        let update = &self.decision.history_update;
        for label in update.labels.difference(&self.history.labels) {
            history::add_label(db, &self.actor.id, label).await?;
        }
        let mut charges = Vec::new();
        for charge in update.charges.iter().filter(|charge| charge.amount > 0) {
            // An approved call may be of any size, and no more is needed to use the budget up.
            let amount = charge.amount.min(charge.budget.limit + 1);
            let account = charge.budget.account(&self.actor);
            let slice = history::spend(db, &account, charge.budget.window.0, amount).await?;
            charges.push(Charge { account, slice, amount });
        }
        Ok(charges)
    }

    pub fn event(&self, disposition: Disposition, hold: Option<&str>) -> Decided {
        Decided {
            door: self.call.door(),
            action: self.call.action(),
            resource: self.call.resource().to_owned(),
            effect: self.decision.effect,
            verdict: self.decision.verdict,
            rules: self.decision.rules.clone(),
            snapshot: self.rules.hash().to_owned(),
            disposition,
            hold: hold.map(str::to_owned),
            shadow: None,
            engine: crate::policy::ENGINE,
        }
    }

    pub fn entry(&self, disposition: Disposition, hold: Option<&str>) -> Entry {
        Entry {
            time: self.time,
            subject: Some(self.actor.subject().clone()),
            event: Event::Decision(Decided {
                shadow: self.shadow(),
                ..self.event(disposition, hold)
            }),
            content: Some(Content::Call {
                actor: self.actor.principal().clone(),
                call: self.call.clone(),
                history: self.history.clone(),
            }),
        }
    }

    /// What the candidate policy says, if it differs and can tell without more of the body.
    fn shadow(&self) -> Option<Shadow> {
        let Decision { verdict, rules, .. } = self.candidate.as_deref()?.as_ref().ok()?;
        (*verdict != self.decision.verdict)
            .then(|| Shadow { verdict: *verdict, rules: rules.clone() })
    }

    fn candidate_reads_history(&self) -> bool {
        matches!(self.candidate.as_deref(), Some(Ok(decision)) if decision.history_update.consulted)
    }

    /// A candidate enforces nothing, so it gets only a body that is known to fit in `limit` bytes.
    fn candidate_needs_body(&self, limit: usize) -> bool {
        let length = || content_length(&self.call.as_http()?.headers);
        matches!(self.candidate.as_deref(), Some(Err(NeedsBody)))
            && length().is_some_and(|length| length <= limit as u64)
    }

    /// What the budgets of `rules` have used, beside the labels that were last read.
    async fn history_for(&self, rules: &Rules, db: &mut Connection) -> store::Result<History> {
        let mut history = History { labels: self.history.labels.clone(), ..History::default() };
        for budget in rules.budgets(&self.actor, &self.call) {
            let spent = history::spent(db, &budget.account(&self.actor), budget.window.0).await?;
            history.spent.insert(budget.rule.clone(), spent);
        }
        Ok(history)
    }

    pub fn refusal(&self, code: Code, reason: &str) -> Refusal {
        Refusal::new(code, reason).by_rule(self.decision.rules.first().map(String::as_str))
    }
}

impl Charge {
    pub async fn give_back(&self, db: &mut Connection) -> store::Result<()> {
        history::give_back(db, &self.account, self.slice, self.amount).await
    }
}
