//! The right to forward one call, and the duty to record what became of it.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::decide::DecidedCall;
use super::ending::{Approval, Ended};
use super::meter::Meter;
use super::progress::{Progress, ReplyBody, ReplySoFar, Stage, tokens};
use super::recorder::{BodyRecorder, Keep};
use super::{Gateway, ServerOutput};
use crate::audit::Committed;
use crate::base::heavy;
use crate::identity::Actor;
use crate::model::memory::Reservation;
use crate::model::{
    Call, Captured, Code, Delivery, Disposition, Ending, HoldState, HttpCall, RecordId, Refusal,
    now,
};

use super::flow::LabelWatch;
use crate::telemetry::CallSpan;

/// Only a committed record makes one, and nothing is forwarded without one.
///
/// Whoever carries the call reports its progress here. The one outcome is recorded by
/// [`Self::fail`], or else when the permit is dropped, with the reply so far.
pub struct Permit {
    gateway: Arc<Gateway>,
    record: RecordId,
    actor: Arc<Actor>,
    call: Arc<Call>,
    approval: Option<Box<Approval>>,
    meter: Option<Box<tokio::sync::Mutex<Meter>>>,
    label_watch: Option<Box<LabelWatch>>,
    progress: Box<Mutex<Progress>>,
    /// The calls that travel inside this one, and so get as far as it does.
    carried: Mutex<Vec<Permit>>,
    /// `None` once the outcome is on its way to the log.
    span: Option<CallSpan>,
    /// For a call that was read from the log, and so is not counted by a door.
    pub(super) memory: Option<Reservation>,
}

impl Permit {
    pub(super) fn new(
        gateway: &Arc<Gateway>,
        committed: Committed,
        decided: &DecidedCall,
        approval: Option<Approval>,
    ) -> Self {
        let record = committed.into_record();
        let hold = approval.as_ref().map(|approval| &approval.hold);
        Self {
            span: Some(gateway.observe(decided, &record, Disposition::Forwarded, hold)),
            gateway: gateway.clone(),
            record,
            actor: decided.actor.clone(),
            call: decided.call.clone(),
            approval: approval.map(Box::new),
            meter: Meter::of(decided, gateway).map(|meter| Box::new(meter.into())),
            label_watch: LabelWatch::of(decided).map(Box::new),
            progress: Box::new(Mutex::new(Progress {
                reply_end: decided.is_prompt.then(Vec::new),
                ..Progress::default()
            })),
            carried: Mutex::default(),
            memory: None,
        }
    }

    pub fn call(&self) -> &Call {
        &self.call
    }

    pub fn actor(&self) -> &Arc<Actor> {
        &self.actor
    }

    pub fn record(&self) -> &RecordId {
        &self.record
    }

    /// Where a process that this call starts has its output recorded.
    pub(super) fn server_output(&self) -> ServerOutput {
        ServerOutput { gateway: self.gateway.clone(), actor: self.actor.clone() }
    }

    /// The hold whose approval covers this call.
    pub fn hold(&self) -> Option<&str> {
        self.approval.as_ref().map(|approval| approval.hold.id.as_str())
    }

    /// What its approvers wrote for the agent.
    pub fn note(&self) -> Option<&str> {
        self.approval.as_ref()?.note.as_deref()
    }

    /// Runs `work` until the actor is frozen, the store is lost or a shutdown cuts the call.
    ///
    /// It takes a reference, since an `async fn` would keep room for the future twice.
    pub async fn unless_revoked<T>(
        &self,
        work: std::pin::Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> Result<T, Refusal> {
        let parts = &self.gateway.parts;
        tokio::select! {
            biased;
            refusal = parts.freezes.revoked(&self.actor) => Err(refusal),
            () = parts.shutdown.cutting().cancelled() => {
                Err(Refusal::new(Code::Unavailable, "The gateway stopped (limits.drain)."))
            }
            done = work => done,
        }
    }

    /// Notes that the caller has gone. Only an approved call carries on without it.
    pub fn caller_left(&self) -> Result<(), Refusal> {
        self.progress.lock().caller_left = true;
        match self.approval {
            Some(_) => Ok(()),
            None => Err(Refusal::new(Code::BadRequest, "The caller hung up.")),
        }
    }

    /// Notes that all of the reply was written to the caller. An approved call's is otherwise kept.
    pub fn mark_delivered(&self) {
        self.progress.lock().delivered = true;
    }

    pub fn has_caller(&self) -> bool {
        !self.progress.lock().caller_left
    }

    pub fn may_have_been_sent(&self) -> bool {
        self.progress.lock().stage != Stage::NotSent
    }

    pub(super) fn mark_sent(&self) {
        self.advance(Stage::Sent);
    }

    /// Notes that an answer has come, which has yet to be passed on.
    pub fn mark_answering(&self) {
        self.advance(Stage::Answering);
    }

    fn advance(&self, to: Stage) {
        let stage = &mut self.progress.lock().stage;
        if matches!(stage, Stage::NotSent | Stage::Sent) {
            *stage = to;
        }
        self.carried.lock().iter().for_each(|carried| carried.advance(to));
    }

    /// Takes on calls that are sent as part of this one. If this fails, so do they.
    pub fn carry(&self, others: Vec<Self>) {
        self.carried.lock().extend(others);
    }

    /// Gives the carried calls back, to be ended on their own.
    pub fn take_carried(&self) -> Vec<Self> {
        std::mem::take(&mut self.carried.lock())
    }

    /// Starts recording a request body that the decision did not see whole.
    pub fn begin_request_body(&self, headers: &HeaderMap) {
        // Each part of a huge object would fit the limit. Its start is in the decision.
        let is_part = self
            .call
            .as_http()
            .and_then(HttpCall::aws)
            .is_some_and(|it| it.operation == "UploadPart");
        let keep =
            Keep::if_text(headers, if is_part { 0 } else { self.gateway.limits().content.0 });
        self.progress.lock().request = Some(self.recorder(keep));
    }

    /// For a tunnel or a WebSocket. It must come before each piece is sent upstream.
    pub async fn check_labels(&self) -> Result<(), Refusal> {
        let Some(watch) = &self.label_watch else { return Ok(()) };
        Box::pin(watch.check(&self.gateway, &self.actor, &self.call)).await
    }

    pub fn record_request(&self, chunk: &[u8]) {
        if let Some(request) = &mut self.progress.lock().request {
            request.push(chunk);
        }
    }

    /// Starts recording a reply whose body follows through [`Self::release`].
    pub fn begin_reply(&self, status: StatusCode, headers: HeaderMap) {
        let limits = self.gateway.limits();
        let keep = match self.approval {
            // Its caller may come back for it.
            Some(_) => Keep::UpTo(limits.body.0),
            None => Keep::if_text(&headers, limits.content.0),
        };
        self.mark_answering();
        self.progress.lock().reply = Some(self.streaming(status, headers, keep));
    }

    /// The same for a tunnel or a WebSocket, of which the log keeps only lengths and hashes.
    pub fn begin_opaque_stream(&self, status: StatusCode, headers: HeaderMap) {
        self.mark_answering();
        let mut progress = self.progress.lock();
        progress.request = Some(self.recorder(Keep::UpTo(0)));
        progress.reply = Some(self.streaming(status, headers, Keep::UpTo(0)));
    }

    /// The same for a WebSocket to a model. The log keeps the events that answer no prompt.
    pub fn begin_conversation(&self, status: StatusCode, headers: HeaderMap) {
        self.mark_answering();
        let keep = Keep::UpTo(self.gateway.limits().content.0);
        self.progress.lock().reply = Some(self.streaming(status, headers, keep));
    }

    fn streaming(&self, status: StatusCode, headers: HeaderMap, keep: Keep) -> ReplySoFar {
        let (mut recorder, limits) = (self.recorder(keep), self.gateway.limits());
        if let Some(kept) = self.actor.kept_downloads() {
            recorder =
                recorder.for_run(limits.download.0, kept.clone(), limits.downloads_per_run.0);
        }
        ReplySoFar { status: status.as_u16(), headers, body: ReplyBody::Streaming(recorder) }
    }

    pub fn has_begun_reply(&self) -> bool {
        self.progress.lock().reply.is_some()
    }

    fn recorder(&self, keep: Keep) -> BodyRecorder {
        BodyRecorder::new(keep, self.gateway.reserve_memory(&self.actor))
    }

    /// Charges a piece of the reply to its budgets, and records it. It must come before the piece
    /// is written to the agent. An error cuts the reply.
    pub async fn release(&self, chunk: &[u8]) -> Result<(), Refusal> {
        self.charge(chunk.len()).await?;
        // An MCP server's messages come ahead of its response, and get a record of their own.
        let ahead = || {
            self.streaming(
                StatusCode::OK,
                HeaderMap::new(),
                Keep::UpTo(self.gateway.limits().content.0),
            )
        };
        let mut progress = self.progress.lock();
        progress.note_reply(chunk);
        if let ReplyBody::Streaming(body) = &mut progress.reply.get_or_insert_with(ahead).body {
            body.push(chunk);
        }
        Ok(())
    }

    /// Charges bytes that are about to reach the agent, without recording them.
    pub async fn charge(&self, bytes: usize) -> Result<(), Refusal> {
        let Some(meter) = &self.meter else { return Ok(()) };
        Box::pin(async { meter.lock().await.release(bytes).await }).await
    }

    /// Notes that the reply which went through [`Self::release`] has ended cleanly.
    pub fn complete(&self) {
        self.progress.lock().mark_answered(Ending::Completed);
    }

    /// Sets a reply that is all at hand. `ending` is `Completed` or `Failed`.
    pub fn complete_with(&self, status: StatusCode, body: &[u8], ending: Ending) {
        let keep =
            if self.approval.is_some() { usize::MAX } else { self.gateway.limits().content.0 };
        let mut captured = heavy::off_worker(body.len(), || Captured::of(body, keep));
        if captured.kept.0.len() >= heavy::LARGE {
            let mut memory = self.gateway.reserve_memory(&self.actor);
            memory.add(captured.kept.0.len());
            captured.kept.0 = memory.attach(captured.kept.0.into());
        }
        let (whole, body) = (body, ReplyBody::Whole(captured));
        let reply = ReplySoFar { status: status.as_u16(), headers: HeaderMap::new(), body };
        let ahead = {
            let mut progress = self.progress.lock();
            progress.mark_answered(ending);
            progress.note_reply(whole);
            progress.reply.replace(reply)
        };
        if let Some(ReplySoFar { body: ReplyBody::Streaming(messages), .. }) = ahead {
            let messages = messages.finish().kept.0;
            self.server_output().record(
                self.call().resource(),
                "messages",
                &String::from_utf8_lossy(&messages),
            );
        }
    }

    /// Ends a call that `cause` stopped, and gives what to tell the agent.
    pub async fn fail(mut self, cause: Refusal) -> Refusal {
        for carried in self.take_carried() {
            Box::pin(carried.fail(cause.clone())).await;
        }
        let ending = self.progress.lock().stage.ending(&cause);
        let mut refusal = cause.clone().with_delivery(ending.delivery());
        if refusal.record.is_none() {
            refusal = refusal.recorded(&self.record);
        }
        let hold = self.hold().map(str::to_owned);
        let (Some(stored), Some(hold)) = (self.end(Some(&cause)), hold) else { return refusal };
        // Whatever the agent does next, it should find the hold as the call left it.
        let stored = tokio::time::timeout(self.gateway.limits().commit.0, stored);
        let state = tokio::select! {
            state = stored => state.ok().and_then(Result::ok),
            () = self.gateway.shutdown().last_chance_to_answer() => None,
        };
        if ending.delivery() == Delivery::NotSent && state == Some(HoldState::Approved) {
            refusal = refusal.noting("Its approval still stands.");
        }
        if refusal.hold.is_none() { refusal.on_hold(hold) } else { refusal }
    }

    /// Does nothing the second time. For an approved call, it gives word of the hold's new state.
    fn end(
        &mut self,
        cause: Option<&Refusal>,
    ) -> Option<tokio::sync::oneshot::Receiver<HoldState>> {
        let mut span = self.span.take()?;
        let time = self.progress.get_mut().answered.unwrap_or_else(now);
        let reply_end = self.progress.get_mut().reply_end.take();
        let outcome = std::mem::take(self.progress.get_mut()).into_outcome(cause);
        let tokens = outcome.reply.as_ref().zip(reply_end).and_then(|(it, end)| tokens(it, &end));
        span.finish(&self.call, &outcome);
        self.gateway.record_ending(Ended {
            decision: self.record.clone(),
            subject: self.actor.subject().clone(),
            outcome: Arc::new(outcome),
            time,
            tokens,
            resume_micros: span.resume_micros,
            approval: self.approval.take(),
            meter: self.meter.take().map(|meter| meter.into_inner()),
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.end(None);
    }
}
