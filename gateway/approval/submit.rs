//! What a held call finds: no hold, a pending one, a rejection, an approval or its own result.

use std::sync::Arc;

use jiff::Timestamp;

use super::Holds;
use crate::audit::{self, Batch, Committed};
use crate::base::random::random_id;
use crate::model::{
    ApprovalRequirement, Code, Content, Disposition, Ending, Entry, Event, Hold, HoldEvent,
    HoldState, Outcome, RecordId, Refusal, Reply, Subject,
};
use crate::store::{self, holds};

pub struct Submission<'a> {
    pub subject: Subject,
    pub digest: &'a str,
    pub needs: &'a [ApprovalRequirement],
    pub summary: String,
    /// The hold whose stored call was decided. No other approval may be claimed.
    pub stored: Option<&'a str>,
    /// Whether to open a hold if there is none. A call resumed by id opens none.
    pub may_open: bool,
}

pub enum Submitted {
    Pending {
        hold: Hold,
        ran_before: Option<Timestamp>,
    },
    Rejected(Hold),
    Claimed(Claim, Committed),
    Collected(Reply),
    /// Nothing waits under the resumed id any more.
    Gone,
    /// Too many holds are pending.
    Full(Refusal),
}

/// The right to run one hold's call. Its lease is renewed until this is dropped.
pub struct Claim {
    holds: Arc<Holds>,
    hold: Hold,
}

impl Holds {
    /// The approved hold with this digest, whose stored call is to be decided in the retry's place.
    pub async fn approved(&self, actor: &str, digest: &str) -> store::Result<Option<Hold>> {
        let live = holds::live(&mut *self.state.store.connection().await?, actor, digest).await?;
        Ok(live.filter(|hold| hold.state == HoldState::Approved))
    }

    /// Moves the call's hold on by one step. `decision` makes the record of that step.
    pub async fn submit(
        self: &Arc<Self>,
        call: Submission<'_>,
        decision: impl Fn(Disposition, Option<&str>) -> Entry,
    ) -> store::Result<(RecordId, Submitted)> {
        let mut batch = self.begin(&call.subject.actor).await?;
        if let Some((hold, reply)) = self.collect(&mut batch, &call).await? {
            let record = batch.push(decision(Disposition::StoredResult, Some(&hold)));
            batch.commit().await?;
            return Ok((record, Submitted::Collected(reply)));
        }
        let live = self.live(&mut batch, &call).await?;
        let (record, submitted) = match live {
            Some(hold) if !call.may_open && call.stored != Some(&hold.id) => {
                (batch.push(decision(Disposition::Refused, call.stored)), Submitted::Gone)
            }
            None if !call.may_open => {
                (batch.push(decision(Disposition::Refused, call.stored)), Submitted::Gone)
            }
            Some(hold) if hold.state == HoldState::Rejected => {
                let record = batch.push(decision(Disposition::Rejected, Some(&hold.id)));
                batch.commit().await?;
                return Ok((
                    record,
                    Submitted::Rejected(super::with_reason(&self.state, hold).await?),
                ));
            }
            Some(mut hold)
                if hold.state == HoldState::Approved && call.stored == Some(&hold.id) =>
            {
                let record = batch.push(decision(Disposition::Forwarded, Some(&hold.id)));
                self.change(&mut batch, &mut hold, HoldState::Running).await?;
                let committed = batch.commit_with_proof(record.clone()).await?;
                self.running.lock().insert(hold.id.clone());
                let claim = Claim { holds: self.clone(), hold };
                return Ok((record, Submitted::Claimed(claim, committed)));
            }
            Some(hold) => {
                let record = batch.push(decision(Disposition::Pending, Some(&hold.id)));
                let ran_before = holds::last_run(batch.connection(), &hold).await?;
                (record, Submitted::Pending { hold, ran_before })
            }
            None => match self.over_limit(&mut batch, &call.subject).await? {
                Some(full) => {
                    (batch.push(decision(Disposition::Refused, None)), Submitted::Full(full))
                }
                None => {
                    let id = format!("h-{}", random_id::<12>());
                    let record = batch.push(decision(Disposition::Pending, Some(&id)));
                    let hold = self.open(&mut batch, id, call, record.clone()).await?;
                    let ran_before = holds::last_run(batch.connection(), &hold).await?;
                    (record, Submitted::Pending { hold, ran_before })
                }
            },
        };
        batch.commit().await?;
        Ok((record, submitted))
    }

    /// A batch in which no other replica changes this actor's holds.
    pub(super) async fn begin(&self, actor: &str) -> store::Result<Batch> {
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
            HoldState::Approved | HoldState::Done => Some(self.config.lapse.0),
            HoldState::Running => Some(self.config.lease.0),
            HoldState::Rejected | HoldState::Expired | HoldState::Unknown => None,
        };
        let from = std::mem::replace(&mut hold.state, to);
        let owner = (to == HoldState::Running).then(|| self.log.id());
        *hold = holds::update(batch.connection(), hold, from, lasts, owner).await?;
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
            holds::take_result(batch.connection(), &call.subject.actor, call.digest).await?;
        let Some((hold, record)) = taken else { return Ok(None) };
        Ok(match audit::content(&self.state, &record).await? {
            Some(Content::Outcome(outcome)) => outcome.reply.clone().map(|reply| (hold, reply)),
            _ => None,
        })
    }

    /// The call's live hold, brought in line with the clock and with today's rules.
    async fn live(&self, batch: &mut Batch, call: &Submission<'_>) -> store::Result<Option<Hold>> {
        let live = holds::live(batch.connection(), &call.subject.actor, call.digest).await?;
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
        call: Submission<'_>,
        record: RecordId,
    ) -> store::Result<Hold> {
        let opened = Event::Hold { hold: id.clone(), state: HoldState::Pending };
        let opened = Entry::new(Some(call.subject.clone()), opened);
        let summary = batch.push(opened.with(Content::Text(call.summary)));
        let new = holds::New {
            id: &id,
            subject: &call.subject,
            digest: call.digest,
            needs: call.needs,
            lasts: self.lifetime(call.needs),
            call: &record,
            summary: &summary,
        };
        let hold = holds::insert(batch.connection(), new).await?;
        self.post(batch, HoldEvent::Pending, &hold).await?;
        self.post(batch, HoldEvent::Reminder, &hold).await?;
        Ok(hold)
    }
}

impl Claim {
    pub fn claimed(&self) -> &Hold {
        &self.hold
    }

    pub fn hold(&self) -> &str {
        &self.hold.id
    }

    /// Records the outcome and ends the hold, keeping a result that the caller missed.
    pub async fn finish(&self, outcome: &Outcome, entry: Entry) -> store::Result<()> {
        let mut batch = self.holds.begin(&self.hold.subject.actor).await?;
        let record = batch.push(entry);
        let hold = holds::get(batch.connection(), &self.hold.id).await?;
        if let Some(mut hold) = hold.filter(|hold| hold.state == HoldState::Running) {
            let answered = matches!(outcome.ending, Ending::Completed | Ending::Failed);
            let whole = outcome.reply.as_ref().is_some_and(|reply| reply.body.is_whole());
            hold.result = (answered && whole && !outcome.delivered).then_some(record);
            hold.reason = matches!(outcome.ending, Ending::Unreachable | Ending::Blocked)
                .then(|| "It was never sent: the upstream could not be reached.".to_owned());
            let unknown = outcome.ending == Ending::Unknown;
            let state = if unknown { HoldState::Unknown } else { HoldState::Done };
            self.holds.change(&mut batch, &mut hold, state).await?;
        }
        batch.commit().await
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.holds.running.lock().remove(&self.hold.id);
    }
}
