//! Records a forwarded call's one outcome, and ends or restores its approval to match.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::Gateway;
use super::ledger::Charge;
use super::meter::Meter;
use crate::approval::Lease;
use crate::audit::Prepared;
use crate::audit::{Batch, Unacknowledged};
use crate::model::{Content, Delivery, Entry, Event, Hold, HoldState, Outcome, RecordId, Subject};
use crate::model::{Ending, Tokens, now};
use crate::store::{self, Connection, holds};

const RETRY_AFTER: Duration = Duration::from_millis(500);

/// The approval that covers a forwarded call.
pub(super) struct Approval {
    pub hold: Hold,
    pub used: ApprovalUse,
    /// Given back if the call is never sent, or its own retry could find the budget used up.
    pub charges: Vec<Charge>,
    /// What its approvers wrote for the agent.
    pub note: Option<String>,
}

pub(super) enum ApprovalUse {
    Claim { _lease: Lease },
    Round { after: RecordId },
}

/// A call that has ended.
pub(super) struct Ended {
    /// The record that let it through.
    pub decision: RecordId,
    pub subject: Subject,
    pub outcome: Arc<Outcome>,
    pub time: Timestamp,
    pub tokens: Option<Tokens>,
    pub resume_micros: Option<u32>,
    pub approval: Option<Box<Approval>>,
    pub meter: Option<Meter>,
}

impl Gateway {
    /// For an approved call, it gives word of the hold's state once that is stored.
    pub(super) fn record_ending(
        self: &Arc<Self>,
        mut ended: Ended,
    ) -> Option<oneshot::Receiver<HoldState>> {
        // The runtime is gone only if the process is exiting. A lease then lapses to unknown.
        tokio::runtime::Handle::try_current().ok()?;
        if let Some(meter) = ended.meter.take() {
            let closed = meter.close();
            // If this fails, the budget stays charged a little too much, which is the safe side.
            self.shutdown().spawn_loop(async { drop(closed.await) });
        }
        let Some(approval) = ended.approval.take() else {
            self.parts.log.enqueue(ended.into_entry());
            return None;
        };
        let (report, stored) = oneshot::channel();
        let gateway = self.clone();
        self.shutdown().spawn_loop(async move {
            let state = match &approval.used {
                ApprovalUse::Claim { .. } => gateway.end_claim(ended, &approval).await,
                ApprovalUse::Round { after } => gateway.end_round(ended, after, &approval).await,
            };
            state.map(|state| report.send(state));
        });
        Some(stored)
    }

    /// Ends a call whose decision was committed after it had been refused for want of a record.
    pub(super) async fn end_unacknowledged(self: &Arc<Self>, call: Unacknowledged) {
        let Unacknowledged { record, subject, hold } = call;
        let claimed = async {
            let Some(id) = &hold else { return Ok(None) };
            let mut db = self.store().connection().await?;
            match holds::is_claimed_by(&mut db, id, &record).await? {
                true => holds::get(&mut db, id).await,
                false => Ok(None),
            }
        };
        // If the store fails again, the hold's lease lapses, which is the safe side.
        let approval = self.in_time(claimed).await.ok().flatten().map(|hold| {
            let used = ApprovalUse::Claim { _lease: self.parts.holds.lease(&hold.id) };
            Box::new(Approval { hold, used, charges: Vec::new(), note: None })
        });
        let why = "The store confirmed the decision too late, so the call was not sent.";
        let outcome = Arc::new(Outcome::unanswered(Ending::Unreachable, why));
        let ended = Ended {
            decision: record,
            subject,
            outcome,
            time: now(),
            tokens: None,
            resume_micros: None,
            approval,
            meter: None,
        };
        if let Some(stored) = self.record_ending(ended) {
            let _ = tokio::time::timeout(self.limits().commit.0, stored).await;
        }
    }

    /// Tries for as long as the gateway runs, so that the hold and the log come to agree.
    async fn end_claim(&self, ended: Ended, approval: &Approval) -> Option<HoldState> {
        let hold = &approval.hold.id;
        loop {
            // Its steps have time limits of their own.
            let content = Content::Outcome(ended.outcome.clone());
            let prepared = self.parts.log.prepare(&ended.subject.actor, &content).await;
            match self.in_time(self.try_ending_claim(&ended, approval, prepared, Batch::push)).await
            {
                Ok(state) => return state,
                Err(error) => tracing::debug!(hold, "cannot end the hold yet: {error}"),
            }
            if !self.shutdown().pause(RETRY_AFTER).await {
                break;
            }
        }
        // The gateway is stopping. The outcome goes to the log even if the hold cannot be changed.
        let mut is_with_log = false;
        let hand_over = |batch: &mut Batch, entry| {
            is_with_log = true;
            batch.push_or_enqueue(entry)
        };
        let last_try = self.in_time(self.try_ending_claim(&ended, approval, None, hand_over)).await;
        last_try.unwrap_or_else(|error| {
            tracing::error!(hold, "cannot end the hold: {error}");
            if !is_with_log {
                self.parts.log.enqueue(ended.into_entry());
            }
            None
        })
    }

    async fn try_ending_claim(
        &self,
        ended: &Ended,
        approval: &Approval,
        prepared: Option<Prepared>,
        push: impl FnOnce(&mut Batch, Entry) -> RecordId,
    ) -> store::Result<Option<HoldState>> {
        let id = &approval.hold.id;

        let mut batch = self.parts.holds.begin(&ended.subject.actor).await?;
        batch.offer(prepared);
        let Some(hold) = holds::get(batch.connection(), id).await? else {
            // The hold was erased while its call ran.
            self.parts.log.enqueue(ended.entry());
            return Ok(None);
        };
        if !holds::is_claimed_by(batch.connection(), id, &ended.decision).await? {
            // An earlier try did commit, though it seemed to fail.
            return Ok(Some(hold.state));
        }
        let record = push(&mut batch, ended.entry());
        let state = self.parts.holds.end_claim(&mut batch, hold, &ended.outcome, record).await?;
        if ended.outcome.ending.delivery() == Delivery::NotSent {
            approval.give_back_charges(batch.connection()).await?;
        }
        batch.commit().await.map(|()| Some(state))
    }

    /// A round that was never sent may be sent again. If that cannot be stored, it stays spent.
    async fn end_round(
        &self,
        ended: Ended,
        after: &RecordId,
        approval: &Approval,
    ) -> Option<HoldState> {
        let delivery = ended.outcome.ending.delivery();
        self.parts.log.enqueue(ended.into_entry());
        if delivery != Delivery::NotSent {
            return None;
        }
        let restore = async {
            let mut db = self.store().begin().await?;
            store::rounds::give_back(&mut db, &after.to_string()).await?;
            approval.give_back_charges(&mut db).await?;
            Ok(db.commit().await?)
        };
        self.in_time(restore).await.ok().map(|()| HoldState::Approved)
    }
}

impl Approval {
    async fn give_back_charges(&self, db: &mut Connection) -> store::Result<()> {
        for charge in &self.charges {
            charge.give_back(db).await?;
        }
        Ok(())
    }
}

impl Ended {
    fn entry(&self) -> Entry {
        let Self { decision, subject, outcome, time, tokens, resume_micros, .. } = self;
        let (decision, subject, outcome) = (decision.clone(), subject.clone(), outcome.clone());
        let (time, tokens, resume_micros) = (*time, *tokens, *resume_micros);
        Self {
            decision,
            subject,
            outcome,
            time,
            tokens,
            resume_micros,
            approval: None,
            meter: None,
        }
        .into_entry()
    }

    fn into_entry(self) -> Entry {
        let Self { decision, subject, outcome, time, tokens, resume_micros, .. } = self;
        let event = Event::Outcome {
            call: decision,
            ending: outcome.ending,
            status: outcome.reply.as_ref().map(|reply| reply.status),
            bytes: outcome.reply.as_ref().map_or(0, |reply| reply.body.length),
            tokens,
            resume_micros,
        };
        Entry { time, subject: Some(subject), event, content: Some(Content::Outcome(outcome)) }
    }
}
