//! Puts a call to policy, with the labels, spending and grants that the store remembers.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use jiff::Timestamp;

use super::ledger::{Ledger, Names};
use super::{Basis, Gateway};
use crate::base::heavy::{self, Turn};
use crate::base::text;
use crate::identity::Actor;
use crate::model::call::MAX_DECODED;
use crate::model::evidence::HeldCall;
use crate::model::flow::FirstSeen;
use crate::model::{
    self, Call, Code, Content, Decided, Disposition, Entry, Event, History, Hold, Refusal, Shadow,
    Verdict,
};
use crate::net::headers::content_length;
use crate::policy::{Decision, NeedsBody, Rules};
use crate::store::{self, Connection};

const LONGEST_SUMMARY: usize = 300;
/// How many of a held call's destinations are traced to where they first appeared.
const MAX_TRACED: usize = 1000;
/// A call of up to this many bytes may be decided again while other writers wait for the log.
const QUICK_TO_DECIDE: usize = 4 << 10;

/// A call with its verdict, which is not yet in the log.
pub(super) struct DecidedCall {
    pub actor: Arc<Actor>,
    pub call: Arc<Call>,
    pub rules: Arc<Rules>,
    pub decision: Decision,
    /// The hold whose stored call this is.
    pub stored_in: Option<Box<Hold>>,
    pub began: Instant,
    pub is_prompt: bool,
    /// How many bytes deciding it looks through.
    pub weight: usize,
    /// Whether the verdict is still one for an actor with no history.
    awaits_history: bool,
    /// It repeats a call that may have been sent, so only a person may let it through.
    needs_vote: bool,
    /// By rule, what an earlier round of this call has already been charged.
    pub paid: BTreeMap<String, i64>,
    time: Timestamp,
    history: History,
    /// What the next decision is to know of where its destinations first appeared.
    first_seen: Option<BTreeMap<String, FirstSeen>>,
    /// Its hold's key and description, which take as long as deciding does.
    held_as: OnceLock<(String, HeldCall)>,
    /// What the shadow policy says, if there is one.
    candidate: Option<Box<Result<Decision, NeedsBody>>>,
}

impl Gateway {
    /// `None` if the rules need more of the body.
    pub(super) async fn decide(
        &self,
        actor: &Arc<Actor>,
        call: &Arc<Call>,
        basis: &Basis,
        turn: &Turn,
    ) -> store::Result<Option<DecidedCall>> {
        let Some(mut decided) = self.evaluate(actor, call.clone(), turn.bytes()) else {
            return Ok(None);
        };
        if matches!(basis, Basis::Round(_) | Basis::PaidRound) {
            let charges = decided.decision.history_update.charges.iter();
            decided.paid = charges.map(|it| (it.budget.rule.clone(), it.amount)).collect();
        }
        let reader = decided.awaits_history.then(|| self.history_readers.try_acquire());
        // Its group reads the history anyway, and decides it again.
        if (decided.spends() || matches!(reader, Some(Err(_))))
            && decided.weight <= QUICK_TO_DECIDE
            && decided.decision.history_update.untraced.is_empty()
            && matches!(basis, Basis::New | Basis::Unattended)
        {
            return Ok(Some(decided));
        }
        if let Basis::Resumed(hold) = basis {
            decided.stored_in = Some(hold.clone());
        }
        match self.with_history(decided).await? {
            Some(decided) => self.with_approval(decided, basis).await.map(Some),
            None => Ok(None),
        }
    }

    pub(super) async fn with_approval(
        &self,
        mut decided: DecidedCall,
        basis: &Basis,
    ) -> store::Result<DecidedCall> {
        if decided.could_have_hold() && decided.round(basis).is_none() {
            self.held_as(&decided);
            if decided.stored_in.is_none() {
                decided = self.in_time(self.prefer_approved(decided)).await?;
            }
        }
        Ok(decided)
    }

    fn evaluate(&self, actor: &Arc<Actor>, call: Arc<Call>, weight: usize) -> Option<DecidedCall> {
        let began = Instant::now();
        let rules = self.rules();
        let time = model::now();
        let (mut decision, candidate) = heavy::off_worker(weight, || {
            let decision = rules.decide(actor, &call, time).ok()?;
            Some((decision, rules.shadow().map(|shadow| shadow.decide(actor, &call, time).into())))
        })?;
        self.memories.drop_stored(actor, &mut decision.history_update.labels);
        let mut decided = DecidedCall {
            candidate,
            is_prompt: rules.is_prompt(&call),
            actor: actor.clone(),
            call,
            rules,
            decision,
            stored_in: None,
            began,
            weight,
            awaits_history: false,
            needs_vote: false,
            paid: BTreeMap::new(),
            time,
            history: History::default(),
            first_seen: None,
            held_as: OnceLock::new(),
        };
        decided.awaits_history =
            !decided.decision.history_update.is_empty() || decided.candidate_reads_history();
        (!decided.candidate_needs_body(self.limits().body.0)).then_some(decided)
    }

    /// Asks the store only if a label or a budget turns out to matter.
    async fn with_history(&self, mut decided: DecidedCall) -> store::Result<Option<DecidedCall>> {
        if !decided.awaits_history && !decided.awaits_tracing() {
            return Ok(Some(decided));
        }
        let read = async {
            let mut names = Names::default();
            names.add(&decided);
            Ledger::read(&mut *self.store().connection().await?, self.store().dialect(), &names)
                .await
        };
        let mut ledger = self.in_time(read).await?;
        let mut is_decided = decided.decide_after(&ledger).is_ok();
        if is_decided && decided.awaits_tracing() {
            decided.first_seen = Some(Box::pin(self.first_seen(&decided)).await?);
            is_decided = decided.decide_after(&ledger).is_ok();
        }
        if is_decided && decided.could_use_grant() {
            let (holds, actor) = (&self.parts.holds, &decided.actor.id);
            let read = async {
                ledger.read_grants(&mut *self.store().connection().await?, holds, actor).await
            };
            if self.in_time(read).await? {
                is_decided = decided.decide_after(&ledger).is_ok();
            }
        }
        let is_decided = is_decided && !decided.candidate_needs_body(self.limits().body.0);
        Ok(is_decided.then_some(decided))
    }

    /// Adds the actor's grants to a ledger if they could bear on the call. Says whether any are new.
    pub(super) async fn read_grants(
        &self,
        db: &mut Connection,
        ledger: &mut Ledger,
        decided: &DecidedCall,
    ) -> store::Result<bool> {
        Ok(decided.could_use_grant()
            && ledger.read_grants(db, &self.parts.holds, &decided.actor.id).await?)
    }

    /// A retry only claims an approval. What is decided and sent is what the approver saw.
    async fn prefer_approved(&self, mut retry: DecidedCall) -> store::Result<DecidedCall> {
        let holds = &self.parts.holds;
        let (call_key, _) = self.held_as(&retry);
        retry.call.release_large_reading();
        let Some(hold) = holds.approved(&retry.actor.id, call_key).await? else {
            if retry.could_use_grant() && holds.is_in_doubt(&retry.actor.id, call_key).await? {
                retry.do_without_grants();
            }
            return Ok(retry);
        };
        let Some(stored) = holds.call(&hold).await? else { return Ok(retry) };
        let bodiless = || store::Error::Unreadable("a held call has no body".into());
        let weight = stored.decoded_weight();
        let decided = self.evaluate(&retry.actor, stored, weight).ok_or_else(bodiless)?;
        let decided = DecidedCall { stored_in: Some(hold.into()), began: retry.began, ..decided };
        let decided = self.with_history(decided).await?.ok_or_else(bodiless)?;
        self.held_as(&decided);
        decided.call.release_large_reading();
        Ok(decided)
    }

    /// What the call's hold is found by, and what it is opened with.
    pub(super) fn held_as<'a>(&self, decided: &'a DecidedCall) -> &'a (String, HeldCall) {
        let DecidedCall { actor, call, rules, stored_in, .. } = decided;
        let describe = || {
            // Keeps one reading for both.
            let _reading = call.as_http().map(|http| http.read_body(MAX_DECODED));
            let key = match stored_in {
                Some(hold) => hold.call_key.clone(),
                None => {
                    self.parts.holds.digest(actor.subject(), call, &rules.headers_read(actor, call))
                }
            };
            (key, decided.describe())
        };
        decided.held_as.get_or_init(|| heavy::off_worker(decided.weight, describe))
    }
}

impl DecidedCall {
    /// Whether [`Self::decide_after`] would take too long for other writers to wait.
    pub fn is_slow_after(&self, ledger: &Ledger) -> bool {
        self.weight > QUICK_TO_DECIDE
            && self.decision.verdict == Verdict::Allow
            && self.stored_in.is_none()
            && !self.stands_after(&self.history_in(ledger, &self.rules))
    }

    fn history_in(&self, ledger: &Ledger, rules: &Rules) -> History {
        // The call on whose hold a grant was given has its own approval.
        let own = self.stored_in.as_ref().map(|hold| &hold.id);
        let grants = ledger
            .grants(&self.actor.id)
            .filter(|grant| !self.needs_vote && Some(&grant.hold) != own);
        let mut history = ledger.history(rules, &self.actor, &self.call);
        for (rule, spent) in &mut history.spent {
            *spent = (*spent - self.paid.get(rule).unwrap_or(&0)).max(0);
        }
        History {
            grants: grants.cloned().collect(),
            first_seen: self.first_seen.clone(),
            ..history
        }
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// A destination that has not been traced never lets a call through.
    pub fn awaits_tracing(&self) -> bool {
        self.decision.verdict != Verdict::Allow && !self.decision.history_update.untraced.is_empty()
    }

    fn do_without_grants(&mut self) {
        self.needs_vote = true;
        self.history.grants.clear();
        let Self { actor, call, rules, history, time, weight, .. } = &*self;
        let decided =
            heavy::off_worker(*weight, || rules.decide_after(history, actor, call, *time));
        // A call that a rule can hold has its whole body.
        if let Ok(decision) = decided {
            self.decision = decision;
        }
    }

    fn describe(&self) -> HeldCall {
        let Self { actor, call, rules, decision, history, .. } = self;
        let is_prompt = rules.model_api(call).is_some();
        let mut new_destinations =
            if is_prompt { Vec::new() } else { rules.new_destinations(actor, call) };
        let new_destination_count = new_destinations.len();
        new_destinations.truncate(MAX_TRACED);
        let labels = || &history.labels | &decision.history_update.labels;
        HeldCall {
            summary: text::shorten(&rules.summary(call), LONGEST_SUMMARY).into(),
            new_destinations: new_destinations
                .iter()
                .map(|one| text::shorten(one, LONGEST_SUMMARY).into())
                .collect(),
            new_destination_count,
            scope: self
                .could_use_grant()
                .then(|| rules.grant_scope(actor, call, &labels()))
                .flatten(),
        }
    }

    pub fn uses_grant(&self) -> bool {
        !self.decision.history_update.grants.is_empty()
    }

    fn could_use_grant(&self) -> bool {
        self.uses_grant() || self.decision.needs.iter().any(|need| need.grant.is_some())
    }

    /// A call that a grant lets through may have been held before.
    pub fn could_have_hold(&self) -> bool {
        self.decision.verdict == Verdict::Hold || self.uses_grant()
    }

    /// Rules see spending only as a budget that is exceeded or is not.
    fn stands_after(&self, history: &History) -> bool {
        let Decision { verdict, history_update, .. } = &self.decision;
        *history == self.history
            || (*verdict == Verdict::Allow
                && history.labels == self.history.labels
                && history.first_seen == self.history.first_seen
                && (!self.uses_grant() || history.grants == self.history.grants)
                && history_update.fits(history))
    }

    fn spends(&self) -> bool {
        self.decision.history_update.charges.iter().any(|charge| charge.amount > 0)
    }

    /// Decides again, after what the store remembers.
    pub fn decide_after(&mut self, ledger: &Ledger) -> Result<(), NeedsBody> {
        let Self { actor, call, rules, time, weight, .. } = &*self;
        let decide = |rules: &Rules, history: &History| {
            heavy::off_worker(*weight, || rules.decide_after(history, actor, call, *time))
        };
        let history = self.history_in(ledger, rules);
        let shadow = rules.shadow().filter(|_| self.awaits_history || *weight <= QUICK_TO_DECIDE);
        let candidate = shadow.map(|it| decide(it, &self.history_in(ledger, it)).into());
        if !self.stands_after(&history) {
            self.decision = decide(rules, &history)?;
        }
        self.candidate = candidate.or(self.candidate.take());
        (self.history, self.awaits_history) = (history, false);
        Ok(())
    }

    /// For a call whose group was rolled back, with labels that it may have seen.
    pub fn doubt_history(&mut self) {
        self.awaits_history |= !self.history.labels.is_empty();
    }

    /// The round of an approved call that this is, if that approval's votes still suffice.
    pub fn round<'a>(&self, basis: &'a Basis) -> Option<&'a Arc<super::Round>> {
        let Basis::Round(round) = basis else { return None };
        round.covers(&self.decision).then_some(round)
    }

    /// Whether letting the call through adds a label, or spends from a budget or a grant.
    fn updates_history(&self) -> bool {
        !self.decision.history_update.labels.is_subset(&self.history.labels)
            || self.spends()
            || self.uses_grant()
    }

    /// Whether it must be decided with its history locked.
    pub fn needs_ledger(&self) -> bool {
        self.awaits_history || (self.decision.verdict != Verdict::Deny && self.updates_history())
    }

    /// Whether [`Gateway::with_approval`] has yet to look for an approval of it.
    pub fn awaits_approval(&self, basis: &Basis) -> bool {
        self.could_have_hold() && self.round(basis).is_none() && self.held_as.get().is_none()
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
            grants: self.decision.history_update.grants.iter().cloned().collect(),
            unattended: self.actor.is_absent(),
            permits: self.decision.permits.clone(),
            prompt: self.is_prompt,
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
            content: Some(self.content()),
        }
    }

    pub fn content(&self) -> Content {
        // Grants that did not apply tell nothing about the verdict.
        let mut history = self.history.clone();
        history.grants.retain(|grant| self.decision.history_update.grants.contains(&grant.id));
        let gains =
            self.decision.history_update.labels.difference(&history.labels).cloned().collect();
        let (actor, call) = (self.actor.principal().clone(), self.call.clone());
        Content::Call { actor, call, history, gains }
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

    pub fn refusal(&self, code: Code, reason: &str) -> Refusal {
        Refusal::new(code, reason).by_rule(self.decision.rules.first().map(String::as_str))
    }
}
