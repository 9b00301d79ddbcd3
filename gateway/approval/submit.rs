//! What a held call finds: no hold, a pending one, a rejection, an approval or its own result.

use jiff::Timestamp;

use super::Holds;
use crate::audit::{self, Batch};
use crate::base::random::random_id;
use crate::model::{
    ApprovalRequirement, Code, Content, Disposition, Entry, Event, Hold, HoldEvent, HoldState,
    RecordId, Refusal, Reply, Subject,
};
use crate::store::{self, holds};

pub struct Submission<'a> {
    pub subject: &'a Subject,
    /// From [`Holds::digest`].
    pub call_key: &'a str,
    pub needs: &'a [ApprovalRequirement],
    /// The hold whose stored call was decided. No other approval may be claimed.
    pub stored: Option<&'a str>,
    /// The summary with which to open a hold if there is none. A call resumed by id opens none.
    pub summary: Option<String>,
}

pub enum Submitted {
    Pending {
        hold: Hold,
        ran_before: Option<Timestamp>,
    },
    Rejected(Hold),
    /// The approval is spent when the batch commits. [`Holds::lease`] then keeps it.
    Claimed(Hold),
    Collected(Reply),
    /// Nothing waits under the resumed id any more.
    Gone,
    /// Too many holds are pending.
    Full(Refusal),
}

impl Holds {
    /// The approved hold for this call, whose stored call is to be decided in the retry's place.
    pub async fn approved(&self, actor: &str, call_key: &str) -> store::Result<Option<Hold>> {
        let mut db = self.state.store.connection().await?;
        let live = holds::live(&mut db, actor, call_key, None).await?;
        Ok(live.filter(|hold| hold.state == HoldState::Approved))
    }

    /// Moves the call's hold on by one step, in a batch from [`Self::begin`]. `decision` makes the
    /// record of that step.
    pub async fn submit(
        &self,
        batch: &mut Batch,
        call: Submission<'_>,
        decision: impl Fn(Disposition, Option<&str>) -> Entry,
    ) -> store::Result<(RecordId, Submitted)> {
        if let Some((hold, reply)) = self.collect(batch, &call).await? {
            let record = batch.push(decision(Disposition::StoredResult, Some(&hold)));
            return Ok((record, Submitted::Collected(reply)));
        }
        let is_stored = |hold: &Hold| call.stored == Some(&hold.id);
        let live = self.live(batch, &call).await?;
        let live = live.filter(|hold| call.summary.is_some() || is_stored(hold));
        let (record, hold) = match (live, &call.summary) {
            (Some(hold), _) if hold.state == HoldState::Rejected => {
                let record = batch.push(decision(Disposition::Rejected, Some(&hold.id)));
                return Ok((record, Submitted::Rejected(hold)));
            }
            (Some(mut hold), _) if hold.state == HoldState::Approved && is_stored(&hold) => {
                let record = batch.push(decision(Disposition::Forwarded, Some(&hold.id)));
                self.claim(batch, &mut hold, &record).await?;
                return Ok((record, Submitted::Claimed(hold)));
            }
            (Some(hold), _) => (batch.push(decision(Disposition::Pending, Some(&hold.id))), hold),
            (None, None) => {
                let record = batch.push(decision(Disposition::Refused, call.stored));
                return Ok((record, Submitted::Gone));
            }
            (None, Some(summary)) => {
                if let Some(full) = self.over_limit(batch, call.subject).await? {
                    let record = batch.push(decision(Disposition::Refused, None));
                    return Ok((record, Submitted::Full(full)));
                }
                let id = format!("h-{}", random_id::<12>());
                let record = batch.push(decision(Disposition::Pending, Some(&id)));
                let hold = self.open(batch, id, &call, summary, &record).await?;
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
        *hold = holds::update(batch.connection(), hold, from, lasts, None).await?;
        self.announce(batch, hold).await
    }

    fn lifetime(&self, needs: &[ApprovalRequirement]) -> std::time::Duration {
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
        if hold.state == HoldState::Expired {
            for lapsed in holds::lapse(batch.connection(), Some(&hold.id)).await? {
                self.announce(batch, &lapsed).await?;
            }
            return Ok(None);
        }
        // What approvers are asked follows the stored call, not a retry that differs in passing.
        let decided_stored = call.stored == Some(&hold.id);
        let asks_more = call.needs.iter().any(|need| !hold.needs.contains(need));
        let revisable = hold.state == HoldState::Pending && asks_more || decided_stored;
        if revisable && hold.state != HoldState::Rejected && hold.needs != call.needs {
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
            super::drop_lapsed_votes(batch.connection(), &mut hold).await?;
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
        summary: &str,
        record: &RecordId,
    ) -> store::Result<Hold> {
        let opened = Event::Hold { hold: id.clone(), state: HoldState::Pending };
        let opened = Entry::new(Some(call.subject.clone()), opened);
        let summary = batch.push(opened.with(Content::Text(summary.into())));
        let new = holds::New {
            id: &id,
            subject: call.subject,
            digest: call.call_key,
            needs: call.needs,
            lasts: self.lifetime(call.needs),
            call: record,
            summary: &summary,
        };
        let hold = holds::insert(batch.connection(), new).await?;
        self.post(batch, HoldEvent::Pending, &hold).await?;
        self.post(batch, HoldEvent::Reminder, &hold).await?;
        Ok(hold)
    }
}
