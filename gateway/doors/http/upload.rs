//! Carries a request's body upstream.

use pingora_core::protocols::http::ServerSession;

use crate::model::call::overrides::OverrideWatch;
use crate::model::{Body, Captured, HttpCall, Refusal};
use crate::net::activity::Activity;
use crate::net::body_writer::BodyWriter;
use crate::net::pingora::server::broken_body;
use crate::pipeline::recorder::Kept;
use crate::pipeline::{Gateway, Permit};
use crate::secrets::Filter;

pub struct Upload<'a> {
    sink: BodyWriter,
    /// Only for a body that the decision did not see whole.
    streamed: Option<Box<(Filter, Option<OverrideWatch>, Kept<'a>)>>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Reading,
    Queued,
    Sent,
    /// The upstream stopped reading, perhaps because it has answered.
    Unwanted,
}

impl<'a> Upload<'a> {
    pub fn new(
        gateway: &'a Gateway,
        permit: &'a Permit,
        call: &HttpCall,
        mut sink: BodyWriter,
    ) -> Self {
        let watch = OverrideWatch::for_call(call);
        permit.call().release_reading();
        match &call.body {
            Body::Whole(body) => {
                sink.push(body.0.clone());
                sink.end(None);
                Self { sink, streamed: None, stage: Stage::Queued }
            }
            Body::Streamed(start) => {
                let mut filter = gateway.secrets.request_filter(permit.actor(), permit.call());
                filter.push(start.0.clone());
                let kept = Kept::text(gateway, permit, &call.headers);
                Self {
                    sink,
                    streamed: Some(Box::new((filter, watch, kept))),
                    stage: Stage::Reading,
                }
            }
        }
    }

    /// Runs until the body is sent or the upstream takes no more. Safe to cancel.
    pub async fn run(
        &mut self,
        session: &mut ServerSession,
        activity: &Activity,
    ) -> Result<(), Refusal> {
        while !matches!(self.stage, Stage::Sent | Stage::Unwanted) {
            if self.sink.flush().await.is_err() {
                self.stage = Stage::Unwanted;
                break;
            }
            activity.note();
            let (Some(streamed), Stage::Reading) = (&mut self.streamed, self.stage) else {
                self.stage = Stage::Sent;
                break;
            };
            let (filter, watch, kept) = &mut **streamed;
            if let Some(chunk) = filter.pull()? {
                watch.iter_mut().try_for_each(|watch| watch.check(&chunk))?;
                kept.push(&chunk);
                self.sink.push(chunk);
            } else if filter.is_finished() {
                self.sink.end(None);
                self.stage = Stage::Queued;
            } else {
                let filled = filter.fill(session.read_request_body()).await;
                filled.map_err(|_| broken_body(session))?;
            }
        }
        Ok(())
    }

    pub fn is_sent(&self) -> bool {
        self.stage == Stage::Sent
    }

    /// Breaks off a body that is unfinished, and gives what the log keeps of it.
    pub fn finish(mut self) -> Option<Captured> {
        if !self.is_sent() {
            self.sink.abort();
        }
        self.streamed.map(|streamed| streamed.2.finish())
    }
}
