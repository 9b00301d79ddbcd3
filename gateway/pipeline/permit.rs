//! Leave to forward one call, and the duty to record what became of it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio_util::task::TaskTracker;

use super::meter::Meter;
use super::{Gateway, Judged};
use crate::approval::Claim;
use crate::audit::{Committed, Log};
use crate::freeze::Freezes;
use crate::identity::Actor;
use crate::model::{
    Call, Code, Content, Disposition, Ending, Entry, Event, Outcome, RecordId, Refusal,
};
use crate::store;
use crate::telemetry::CallSpan;

/// Only a committed record makes one, and nothing is forwarded without one.
///
/// If it is dropped unfinished, the call's outcome is recorded as unknown.
pub struct Permit {
    record: RecordId,
    actor: Arc<Actor>,
    call: Arc<Call>,
    claim: Option<Box<Claim>>,
    meter: Option<Box<Mutex<Meter>>>,
    outcome: Option<Arc<Outcome>>,
    flight: CallSpan,
    log: Log,
    freezes: Freezes,
    tasks: TaskTracker,
    patience: Duration,
}

impl Permit {
    pub(super) fn new(
        gateway: &Gateway,
        committed: Committed,
        judged: &Judged,
        claim: Option<Claim>,
    ) -> Self {
        let record = committed.into_record();
        let approved = claim.as_ref().map(Claim::claimed);
        let hold = approved.map(|hold| hold.id.as_str());
        Self {
            flight: gateway.observe(judged, &record, Disposition::Forwarded, hold, approved),
            record,
            actor: judged.actor.clone(),
            call: judged.call.clone(),
            meter: Meter::of(judged, &gateway.state.store).map(|meter| Box::new(Mutex::new(meter))),
            claim: claim.map(Box::new),
            outcome: None,
            log: gateway.log.clone(),
            freezes: gateway.freezes.clone(),
            tasks: gateway.tasks.clone(),
            patience: gateway.config.limits.commit.0,
        }
    }

    pub fn call(&self) -> &Arc<Call> {
        &self.call
    }

    pub fn actor(&self) -> &Arc<Actor> {
        &self.actor
    }

    pub fn record(&self) -> &RecordId {
        &self.record
    }

    /// The hold whose approval this call spent. Such a call is finished even if its caller
    /// leaves, and its reply is kept whole, up to `limits.body`.
    pub fn hold(&self) -> Option<&str> {
        self.claim.as_ref().map(|claim| claim.hold())
    }

    /// Resolves when the call must be cut: its actor is frozen, or the store is lost.
    pub async fn revoked(&self) -> Refusal {
        self.freezes.revoked(&self.actor).await
    }

    /// Await this before writing each piece of the reply to the agent. An error cuts the reply.
    pub async fn release(&self, bytes: usize) -> Result<(), Refusal> {
        let Some(meter) = &self.meter else { return Ok(()) };
        let released = async { meter.lock().await.release(bytes).await };
        store::within(self.patience, Box::pin(released)).await.map_err(|refusal| {
            match refusal.code {
                // The usual advice, to try again, would repeat a call that has run.
                Code::Unavailable => Refusal::new(
                    Code::UpstreamFailed,
                    "The reply could not be charged to its budget.",
                ),
                _ => refusal,
            }
        })
    }

    /// What to record in place of "unknown" if it is never finished.
    pub(super) fn if_dropped(&mut self, outcome: Option<Outcome>) {
        self.outcome = outcome.map(Arc::new);
    }

    pub fn finish(mut self, outcome: Outcome) {
        self.outcome = Some(Arc::new(outcome));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(meter) = self.meter.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            // If this fails, the budget stays charged a little too much, which is the safe side.
            self.tasks.spawn_on(store::within(self.patience, meter.into_inner().close()), &runtime);
        }
        let outcome = self.outcome.take().unwrap_or_else(|| {
            Arc::new(Outcome::unanswered(Ending::Unknown, "The call was abandoned."))
        });
        self.flight.finish(&self.call, &outcome);
        let event = Event::Outcome {
            call: self.record.clone(),
            ending: outcome.ending,
            status: outcome.reply.as_ref().map(|reply| reply.status),
            bytes: outcome.reply.as_ref().map_or(0, |reply| reply.body.length),
        };
        let entry = Entry::new(Some(self.actor.subject().clone()), event)
            .with(Content::Outcome(outcome.clone()));
        let Some(claim) = self.claim.take() else { return self.log.enqueue(entry) };
        // The runtime may be gone if the process is exiting. The lease then lapses to unknown.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (log, patience) = (self.log.clone(), self.patience);
        let finish = async move {
            if let Err(error) = store::within(patience, claim.finish(&outcome, entry.clone())).await
            {
                tracing::error!(hold = claim.hold(), "cannot end the hold: {error}");
                log.enqueue(entry);
            }
        };
        self.tasks.spawn_on(finish, &runtime);
    }
}
