//! Commits a decision, in one transaction with its approval, its labels and its spending.

use std::sync::Arc;

use super::decide::DecidedCall;
use super::ending::{Approval, ApprovalUse};
use super::group::Job;
use super::holds::{Held, ended};
use super::ledger::{Charge, Ledger, Names, Slices};
use super::{Admitted, Basis, Gateway, Permit, Round};
use crate::approval::{self, Opening, Submission, Submitted};
use crate::audit::Batch;
use crate::audit::{Committed, Prepared};
use crate::model::call::git;
use crate::model::{Code, Disposition, Hold, HoldState, RecordId, Refusal, Reply, Verdict};
use crate::store::{self};
use crate::telemetry::{self, CallSpan};

/// Where a call stands after one decision.
pub(super) enum Step {
    Done(Result<Admitted, Refusal>),
    Held(Held),
    /// Nothing was recorded.
    NeedsBody,
    /// Nothing was recorded, since its labels or budgets have changed. It is to be decided again.
    Outdated,
}

/// What a transaction does with a call.
enum Action {
    Deny,
    Forward,
    Hold(Box<Submitted>),
    ForwardRound(Arc<Round>),
    RoundAlreadySent(Arc<Round>),
}

/// A call on its way through a group commit.
pub(super) struct Recording {
    pub decided: DecidedCall,
    basis: Basis,
    pub prepared: Option<Prepared>,
    staged: Staged,
    proof: Option<Committed>,
    charges: Vec<Charge>,
}

enum Staged {
    Record(RecordId, Action),
    /// Its history has made it a held call, which may already have an approval.
    NewlyHeld,
    NeedsBody,
    Outdated,
}

impl Recording {
    pub fn add_names<'a>(&'a self, names: &mut Names<'a>) {
        match self.decided.needs_ledger() {
            true => names.add(&self.decided),
            false => _ = names.actors.insert(&self.decided.actor.id),
        }
    }

    pub fn touches_a_hold(&self) -> bool {
        self.decided.could_have_hold() || self.decided.may_use_approval(&self.basis)
    }

    /// Takes its own proof from those of the commit, which come in order.
    pub fn finish(&mut self, proofs: &mut impl Iterator<Item = Committed>, slices: &Slices) {
        let Staged::Record(record, action) = &self.staged else { return };
        self.proof = proofs.find(|proof| proof.is_of(record));
        if !matches!(action, Action::Forward) {
            self.charges = Charge::all_of(&self.decided, slices);
        }
    }
}

impl Gateway {
    pub(super) async fn record(
        self: &Arc<Self>,
        decided: DecidedCall,
        basis: &Basis,
    ) -> store::Result<Step> {
        let log = &self.parts.log;
        // Most calls change nothing but the log.
        match decided.decision.verdict {
            _ if decided.needs_ledger() => {}
            Verdict::Deny => {
                let record = log.append(decided.entry(decided.denial(), None)).await?;
                return Ok(self.denied(&decided, record.into_record()));
            }
            Verdict::Allow if !decided.may_use_approval(basis) => {
                let committed = log.append(decided.entry(Disposition::Forwarded, None)).await?;
                return Ok(self.forwarded(committed, &decided, None));
            }
            Verdict::Allow | Verdict::Hold => {}
        }
        Box::pin(self.record_with_changes(decided, basis)).await
    }

    async fn record_with_changes(
        self: &Arc<Self>,
        mut decided: DecidedCall,
        basis: &Basis,
    ) -> store::Result<Step> {
        loop {
            let prepared = self.parts.log.prepare(&decided.actor.id, &decided.content()).await;
            let (basis, staged, proof, charges) =
                (basis.clone(), Staged::Outdated, None, Vec::new());
            let call = Box::new(Recording { decided, basis, prepared, staged, proof, charges });
            let call = *self.commit_in_group(|answer| Job::Call(call, answer)).await?;
            return match (call.staged, call.proof) {
                (Staged::Record(_, action), Some(proof)) => {
                    self.in_time(self.answer(&call.decided, action, proof, call.charges)).await
                }
                (Staged::Record(record, _), None) => {
                    Err(store::Error::Unreadable(format!("record {record} is not in its commit")))
                }
                (Staged::NewlyHeld, _) => {
                    decided = self.with_approval(call.decided, &call.basis).await?;
                    continue;
                }
                (Staged::NeedsBody, _) => Ok(Step::NeedsBody),
                (Staged::Outdated, _) => Ok(Step::Outdated),
            };
        }
    }

    /// Decides a call with its history locked, and adds it to the batch.
    pub(super) async fn stage(
        &self,
        batch: &mut Batch,
        ledger: &mut Ledger,
        call: &mut Recording,
    ) -> store::Result<()> {
        let Recording { decided, basis, staged, .. } = call;
        if decided.needs_ledger() {
            self.read_grants(batch.connection(), ledger, decided).await?;
            if decided.is_slow_after(ledger) {
                *staged = Staged::Outdated;
                return Ok(());
            }
            // Its labels may be what makes a grant matter.
            let mut is_decided = decided.decide_after(ledger).is_ok();
            if is_decided && self.read_grants(batch.connection(), ledger, decided).await? {
                is_decided = decided.decide_after(ledger).is_ok();
            }
            if !is_decided {
                *staged = Staged::NeedsBody;
                return Ok(());
            }
            // A label that it has just gained makes it matter where its destinations came from.
            if decided.awaits_tracing() {
                *staged = Staged::Outdated;
                return Ok(());
            }
        }
        *staged = if decided.awaits_approval(basis) {
            Staged::NewlyHeld
        } else {
            let (record, action) = self.choose(batch, decided, basis).await?;
            if action.forwards() {
                ledger.add(decided);
            }
            Staged::Record(record, action)
        };
        Ok(())
    }

    async fn answer(
        self: &Arc<Self>,
        decided: &DecidedCall,
        action: Action,
        proof: Committed,
        charges: Vec<Charge>,
    ) -> store::Result<Step> {
        let approval = match action {
            Action::Deny => return Ok(self.denied(decided, proof.into_record())),
            Action::Forward => None,
            Action::ForwardRound(round) => {
                let used = ApprovalUse::Round { after: round.after.clone() };
                Some(Approval { hold: round.hold.clone(), used, charges, note: None })
            }
            Action::RoundAlreadySent(round) => {
                let record = proof.into_record();
                self.observe(decided, &record, Disposition::Refused, Some(&round.hold));
                let refusal = decided.refusal(Code::Spent, "This round was already sent.");
                return Ok(Step::Done(Err(refusal.on_hold(&round.hold.id).recorded(record))));
            }
            Action::Hold(submitted) => match *submitted {
                Submitted::Claimed(hold) => {
                    let used = ApprovalUse::Claim { _lease: self.parts.holds.lease(&hold.id) };
                    // The approval is spent, so the call goes on even if its note cannot be read.
                    let note = self.note_for_agent(&hold).await.unwrap_or_default();
                    Some(Approval { hold, used, charges, note })
                }
                Submitted::Granted => None,
                other => return self.not_claimed(decided, proof.into_record(), other).await,
            },
        };
        Ok(self.forwarded(proof, decided, approval))
    }

    /// Adds the decision's record to the batch, with what it does to a hold or a round.
    async fn choose(
        &self,
        batch: &mut Batch,
        decided: &DecidedCall,
        basis: &Basis,
    ) -> store::Result<(RecordId, Action)> {
        let verdict = decided.decision.verdict;
        if verdict == Verdict::Deny {
            return Ok((batch.push(decided.entry(decided.denial(), None)), Action::Deny));
        }
        if let Some(round) = decided.round(basis) {
            let after = round.after.to_string();
            let (disposition, action) =
                match store::rounds::spend(batch.connection(), &after, round.expires).await? {
                    true => (Disposition::Forwarded, Action::ForwardRound(round.clone())),
                    false => (Disposition::Refused, Action::RoundAlreadySent(round.clone())),
                };
            return Ok((batch.push(decided.entry(disposition, Some(&round.hold.id))), action));
        }
        // A stored call claims its hold even if no rule holds it any more, and so runs once.
        if !decided.could_have_hold() && decided.stored_in.is_none() {
            return Ok((batch.push(decided.entry(Disposition::Forwarded, None)), Action::Forward));
        }
        let may_open = verdict == Verdict::Hold
            && matches!(basis, Basis::New | Basis::Round(_) | Basis::PaidRound);
        let (call_key, held) = self.held_as(decided);
        let opening = || Opening {
            held,
            is_push: decided.call.as_http().is_some_and(git::is_push_path),
            needs_loan: self.parts.secrets.needs_loan(&decided.actor, &decided.call),
        };
        let submission = Submission {
            subject: decided.actor.subject(),
            call_key,
            needs: &decided.decision.needs,
            stored: decided.stored_in.as_ref().map(|hold| hold.id.as_str()),
            opening: may_open.then(opening),
            is_granted: verdict == Verdict::Allow && decided.uses_grant(),
            is_unattended: decided.actor.is_absent(),
        };
        let entry = |disposition, hold: Option<&str>| decided.entry(disposition, hold);
        let (record, submitted) = self.parts.holds.submit(batch, submission, entry).await?;
        Ok((record, Action::Hold(submitted.into())))
    }

    fn forwarded(
        self: &Arc<Self>,
        proof: Committed,
        decided: &DecidedCall,
        approval: Option<Approval>,
    ) -> Step {
        self.memories.note_stored(&decided.actor, &decided.decision.history_update.labels);
        Step::Done(Ok(Admitted::Forward(Permit::new(self, proof, decided, approval))))
    }

    fn denied(&self, decided: &DecidedCall, record: RecordId) -> Step {
        self.observe(decided, &record, decided.denial(), None);
        if let Some(status) = decided.decision.quiet {
            return Step::Done(Ok(Admitted::Stored(Reply::quiet(status))));
        }
        let refusal = decided.refusal(decided.decision.denial_code(), &decided.decision.reason);
        Step::Done(Err(refusal.recorded(record)))
    }

    /// The answer to a held call that did not spend an approval.
    async fn not_claimed(
        &self,
        decided: &DecidedCall,
        record: RecordId,
        submitted: Submitted,
    ) -> store::Result<Step> {
        let observe = |disposition, hold| drop(self.observe(decided, &record, disposition, hold));
        let refusal = match submitted {
            Submitted::Collected(reply) => {
                observe(Disposition::StoredResult, None);
                return Ok(Step::Done(Ok(Admitted::Stored(reply))));
            }
            Submitted::Pending { ref hold, ran_before } => {
                observe(Disposition::Pending, Some(hold));
                let mut refusal = decided.refusal(Code::Pending, &decided.decision.reason);
                if hold.state == HoldState::Running {
                    let reason = "The gateway is sending this call, as an approver asked. Repeat it in a moment to collect the result.";
                    refusal = decided.refusal(Code::Spent, reason);
                } else if let Some(time) = ran_before {
                    refusal =
                        refusal.noting(&format!("An identical call already ran, at {time:.0}."));
                }
                return Ok(Step::Held(Held {
                    id: hold.id.clone(),
                    is_decided: hold.state == HoldState::Approved || !hold.is_unsettled(),
                    refusal: refusal.on_hold(&hold.id).recorded(&record),
                }));
            }
            Submitted::Rejected(ref hold) => {
                observe(Disposition::Rejected, Some(hold));
                let hold = approval::with_reason(self.parts.log.state(), hold.clone()).await?;
                let reason = hold.reason.as_deref().unwrap_or("No reason was given.");
                decided.refusal(Code::Rejected, reason).on_hold(&hold.id)
            }
            Submitted::Full(ref refusal) => {
                observe(Disposition::Refused, None);
                refusal.clone()
            }
            Submitted::Gone | Submitted::Granted | Submitted::Claimed(_) => {
                let id = decided.stored_in.as_ref().map_or("", |hold| &hold.id);
                let erased = || Refusal::new(Code::NotFound, "The hold was erased.");
                self.parts.holds.get(id).await?.as_ref().map_or_else(erased, ended)
            }
        };
        Ok(Step::Done(Err(refusal.recorded(&record))))
    }

    /// Counts a committed decision, and starts its span.
    pub(super) fn observe(
        &self,
        decided: &DecidedCall,
        record: &RecordId,
        disposition: Disposition,
        hold: Option<&Hold>,
    ) -> CallSpan {
        let is_claim = disposition == Disposition::Forwarded && decided.stored_in.is_some();
        self.parts.telemetry.decided(&telemetry::Step {
            actor: &decided.actor,
            call: &decided.call,
            decided: &decided.event(disposition, hold.map(|hold| hold.id.as_str())),
            record,
            approved: hold.filter(|_| is_claim),
            opens_hold: hold.is_some_and(|hold| hold.call == *record),
            began: decided.began,
        })
    }
}

impl DecidedCall {
    fn denial(&self) -> Disposition {
        self.decision.quiet.map_or(Disposition::Refused, |_| Disposition::Quiet)
    }

    fn may_use_approval(&self, basis: &Basis) -> bool {
        self.stored_in.is_some() || self.round(basis).is_some()
    }
}

impl Action {
    fn forwards(&self) -> bool {
        match self {
            Self::Forward | Self::ForwardRound(_) => true,
            Self::Hold(submitted) => {
                matches!(**submitted, Submitted::Claimed(_) | Submitted::Granted)
            }
            Self::Deny | Self::RoundAlreadySent(_) => false,
        }
    }
}
