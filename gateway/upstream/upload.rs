//! Carries a request's body upstream.

use crate::model::{Body, HttpCall, Refusal};
use crate::net::activity::Activity;
use crate::net::body_writer::BodyWriter;
use crate::net::pingora::Downstream;
use crate::pipeline::Permit;
use crate::secrets::{Filter, Secrets};



pub struct Upload<'a> {
    permit: &'a Permit,
writer: BodyWriter,
/// Only for a body that the decision did not see whole.
    streamed: Option<Box<Filter>>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Reading,
    /// The agent has sent it all, and the filter may still hold some.
    Read,
    Queued,
    Sent,
    /// The upstream stopped reading, perhaps because it has answered.
    Unwanted,
}

impl<'a> Upload<'a> {
    pub(super) fn new(secrets: &Secrets,
        permit: &'a Permit,
        call: &HttpCall,
        mut writer: BodyWriter,
    ) -> Self {
        let watch = OverrideWatch::for_call(call);
        permit.call().release_reading();
        match &call.body {
            Body::Whole(body) => {
                writer.push(body.0.clone());
                writer.end(None);
                Self { permit, writer, streamed: None, stage: Stage::Queued }
            }
            Body::Streamed(start) => {
                let mut filter = secrets.request_filter(permit.actor(), permit.call());
                filter.push(start.0.clone());
                permit.begin_request_body(&call.headers);
                Self { permit, writer, streamed: Some(Box::new(filter)), stage: Stage::Reading }
            }
        }
    }

    /// Runs until the body is sent or the upstream takes no more. Safe to cancel.
    pub async fn run(
        &mut self,
        agent: &mut Downstream,
        activity: &Activity,
    ) -> Result<(), Refusal> {
        while !matches!(self.stage, Stage::Sent | Stage::Unwanted) {
            if self.writer.flush().await.is_err() {
                self.stage = Stage::Unwanted;
                break;
            }
            activity.note();
            let (Some(filter), Stage::Reading | Stage::Read) = (&mut self.streamed, self.stage)
            else {
                self.stage = Stage::Sent;
                break;
            };
            
            if let Some(chunk) = filter.pull()? {
                self.permit.record_request(&chunk);
                self.writer.push(chunk);
            } else if self.stage == Stage::Read {
                self.writer.end(None);
                self.stage = Stage::Queued;
            } else if let Some(chunk) =
                agent.chunk().await?
            {
                filter.push(chunk);
            } else {
                filter.finish();
                self.stage = Stage::Read;
            }
        }
        Ok(())
    }

    pub fn is_sent(&self) -> bool {
        self.stage == Stage::Sent
    }

}

impl Drop for Upload<'_> {
fn drop(&mut self) {
// The upstream must not take an unfinished body for a whole one.
if !self.is_sent() {
self.writer.abort();
}
}
}
