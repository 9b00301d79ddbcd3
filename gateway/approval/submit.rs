//! What a held call finds: no hold, a pending one, a rejection, an approval or its own result.

use std::time::Duration;

use jiff::Timestamp;

use super::Holds;
use crate::audit::{self, Batch};
use crate::base::random::random_id;
use crate::model::evidence::HeldCall;
use crate::model::{
    ApprovalRequirement, Code, Content, Disposition, Entry, Event, Hold, HoldEvent, HoldState,
    RecordId, Refusal, Reply, Subject,
};
use crate::store::{self, holds};

/// Time for the replies that led to a call to reach the log.
const EVIDENCE_DELAY: Duration = Duration::from_millis(150);

pub struct Submission<'a> {
    pub subject: &'a Subject,
    /// From [`Holds::digest`].
    pub call_key: &'a str,
    pub needs: &'a [ApprovalRequirement],
    /// The hold whose stored call was decided. No other approval may be claimed.
    pub stored: Option<&'a str>,
    /// What to open a hold with if there is none. A call resumed by id opens none.
    pub opening: Option<Opening<'a>>,
    /// A grant lets it through. It still ends its own hold, so that it does not run twice.
    pub is_granted: bool,
    /// Nobody is there to take a missed result.
    pub is_unattended: bool,
}

#[derive(Clone, Copy)]
pub struct Opening<'a> {
    pub held: &'a HeldCall,
    pub is_push: bool,
    pub needs_loan: bool,
}

pub enum Submitted {
    Pending {
        hold: Hold,
        ran_before: Option<Timestamp>,
    },
    Rejected(Hold),
    /// The approval is spent when the batch commits. [`Holds::lease`] then keeps it.
    Claimed(Hold),
    /// A grant lets it through, and it had no hold.
    Granted,
    Collected(Reply),
    /// Nothing waits under the resumed id any more.
    Gone,
    /// Too many holds are pending.
    Full(Refusal),
}

impl Submission<'_> {
    fn may_claim(&self, hold: &Hold) -> bool {
        match hold.state {
            HoldState::Approved => self.is_granted || self.stored == Some(&hold.id),
            HoldState::Pending => self.is_granted,
            _ => false,
        }
    }
}

impl Holds {
    /// The approved hold for this call, whose stored call is to be decided in the retry's place.
    pub async fn approved(&self, actor: &str, call_key: &str) -> store::Result<Option<Hold>> {
        let mut db = self.state.store.connection().await?;
        let live = holds::live(&mut db, actor, call_key, None).await?;
        Ok(live.filter(|hold| hold.state == HoldState::Approved))
    }

    pub async fn is_in_doubt(&self, actor: &str, call_key: &str) -> store::Result<bool> {
        holds::is_in_doubt(&mut *self.state.store.connection().await?, actor, call_key).await
    }

    /// Moves the call's hold on by one step, in a batch from [`Self::begin`]. `decision` makes the
    /// record of that step.
    pub async fn submit(
        &self,
        batch: &mut Batch,
        call: Submission<'_>,
        decision: impl Fn(Disposition, Option<&str>) -> Entry,
    ) -> store::Result<(RecordId, Submitted)> {
        if !call.is_unattended
            && let Some((hold, reply)) = self.collect(batch, &call).await?
        {
            let record = batch.push(decision(Disposition::StoredResult, Some(&hold)));
            return Ok((record, Submitted::Collected(reply)));
        }
        let is_stored = |hold: &Hold| call.stored == Some(&hold.id);
        let live = self.live(batch, &call).await?;
        let live = live.filter(|hold| call.opening.is_some() || call.is_granted || is_stored(hold));
        let (record, hold) = match (live, call.opening) {
            (Some(hold), _) if hold.state == HoldState::Rejected => {
                let record = batch.push(decision(Disposition::Rejected, Some(&hold.id)));
                return Ok((record, Submitted::Rejected(hold)));
            }
            (Some(mut hold), _) if call.may_claim(&hold) => {
                if hold.state == HoldState::Pending {
                    self.change(batch, &mut hold, HoldState::Approved).await?;
                }
                let record = batch.push(decision(Disposition::Forwarded, Some(&hold.id)));
                self.claim(batch, &mut hold, &record).await?;
                return Ok((record, Submitted::Claimed(hold)));
            }
            (Some(hold), _) => (batch.push(decision(Disposition::Pending, Some(&hold.id))), hold),
            (None, _) if call.is_granted && call.stored.is_none() => {
                return Ok((
                    batch.push(decision(Disposition::Forwarded, None)),
                    Submitted::Granted,
                ));
            }
            (None, None) => {
                let record = batch.push(decision(Disposition::Refused, call.stored));
                return Ok((record, Submitted::Gone));
            }
            (None, Some(opening)) => {
                if let Some(full) = self.over_limit(batch, call.subject).await? {
                    let record = batch.push(decision(Disposition::Refused, None));
                    return Ok((record, Submitted::Full(full)));
                }
                let id = format!("h-{}", random_id::<12>());
                let record = batch.push(decision(Disposition::Pending, Some(&id)));
                let hold = self.open(batch, id, &call, opening, &record).await?;
                (record, hold)
            }
        };
        let ran_before = holds::last_run(batch.connection(), &hold).await?;
        Ok((record, Submitted::Pending { hold, ran_before }))
    }

    /// A batch in which no other replica changes this actor's holds.
    pub async fn begin(&self, actor: &str) -> store::Result<Batch> {
        let mut batch = self.log.begin().await?;
        holds::lock(batch.connection(), self.state.store.dialect(), actor).await?;
        Ok(batch)
    }

    /// Moves `hold` to a state, if it is still as it was read, and records that.
    pub(super) async fn change(
        &self,
        batch: &mut Batch,
        hold: &mut Hold,
        to: HoldState,
    ) -> store::Result<()> {
        let lasts = match to {
            HoldState::Pending => Some(self.lifetime(&hold.needs)),
            HoldState::Approved => Some(self.config.lapse.0),
            _ => None,
        };
        let from = std::mem::replace(&mut hold.state, to);
        // Whoever votes next has not asked for it to be sent.
        if (from, to) == (HoldState::Approved, HoldState::Pending) {
            (hold.run_by, hold.reason) = (None, None);
        }
        *hold = holds::update(batch.connection(), hold, from, lasts, None).await?;
        self.announce(batch, hold).await
    }

    fn lifetime(&self, needs: &[ApprovalRequirement]) -> Duration {
        let expire = self.config.expire.0;
        needs.iter().map(|need| need.expire.unwrap_or(expire)).min().unwrap_or(expire)
    }

    /// Takes the result that this caller missed, if there is one.
    async fn collect(
        &self,
        batch: &mut Batch,
        call: &Submission<'_>,
    ) -> store::Result<Option<(String, Reply)>> {
        let taken =
            holds::take_result(batch.connection(), &call.subject.actor, call.call_key).await?;
        let Some((hold, record)) = taken else { return Ok(None) };
        Ok(match audit::content(&self.state, &record).await? {
            Some(Content::Outcome(outcome)) => outcome.reply.clone().map(|reply| (hold, reply)),
            _ => None,
        })
    }

    /// The call's live hold, brought in line with the clock and with today's rules.
    async fn live(&self, batch: &mut Batch, call: &Submission<'_>) -> store::Result<Option<Hold>> {
        let live = holds::live(batch.connection(), &call.subject.actor, call.call_key, call.stored)
            .await?;
        let Some(mut hold) = live else { return Ok(None) };
        if matches!(hold.state, HoldState::Expired | HoldState::Unknown) {
            for lapsed in holds::lapse(batch.connection(), Some(&hold.id)).await? {
                self.announce(batch, &lapsed).await?;
            }
            return Ok(None);
        }
        if call.is_granted || matches!(hold.state, HoldState::Rejected | HoldState::Running) {
            return Ok(Some(hold));
        }
        // What approvers are asked follows the stored call, not a retry that differs in passing.
        let decided_stored = call.stored == Some(&hold.id);
        let asks_more = call.needs.iter().any(|need| !hold.needs.contains(need));
        let revisable = hold.state == HoldState::Pending && asks_more || decided_stored;
        if revisable && hold.needs != call.needs {
            if !decided_stored {
                hold.needs.retain(|old| call.needs.iter().all(|new| new.rule != old.rule));
                hold.needs.extend_from_slice(call.needs);
            } else {
                hold.needs = call.needs.to_vec();
            }
            let state = if hold.is_met() { HoldState::Approved } else { HoldState::Pending };
            self.change(batch, &mut hold, state).await?;
        }
        if hold.state == HoldState::Approved {
            super::drop_lapsed_votes(batch.connection(), &mut hold.votes).await?;
            if !hold.is_met() {
                self.change(batch, &mut hold, HoldState::Pending).await?;
            }
        }
        Ok(Some(hold))
    }

    async fn over_limit(&self, batch: &mut Batch, of: &Subject) -> store::Result<Option<Refusal>> {
        let (of_actor, of_agent) = holds::pending_counts(batch.connection(), of).await?;
        let limits = [
            (of_actor, self.limits.holds_per_actor, "actor"),
            (of_agent, self.limits.holds_per_agent, "agent"),
        ];
        Ok(limits.into_iter().find(|(count, most, _)| *count >= i64::from(most.get())).map(
            |(_, most, who)| {
                let reason = format!(
                    "This call needs approval, and this {who} already has {most} holds pending \
                     (limits.holds_per_{who})."
                );
                Refusal::new(Code::Throttled, reason)
            },
        ))
    }

    async fn open(
        &self,
        batch: &mut Batch,
        id: String,
        call: &Submission<'_>,
        Opening { held, is_push, needs_loan }: Opening<'_>,
        record: &RecordId,
    ) -> store::Result<Hold> {
        let opened = Event::Hold { hold: id.clone(), state: HoldState::Pending, voided_by: None };

        let opened = Entry::new(Some(call.subject.clone()), opened);
        let summary = batch.push(opened.with(Content::Held(held.clone().into())));
        let new = holds::New {
            id: &id,
            subject: call.subject,
            digest: call.call_key,
            needs: call.needs,
            lasts: self.lifetime(call.needs),
            call: record,
            summary: &summary,
            evidence_in: (is_push || !held.new_destinations.is_empty()).then_some(EVIDENCE_DELAY),
            lent_for: needs_loan.then_some(self.config.lease.0),
        };
        let hold = holds::insert(batch.connection(), new).await?;
        self.post(batch, HoldEvent::Pending, &hold).await?;
        self.post(batch, HoldEvent::Reminder, &hold).await?;
        Ok(hold)
    }
}
