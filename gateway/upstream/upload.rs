//! Carries a permitted request's body upstream.

use crate::model::call::overrides::OverrideWatch;
use crate::model::{Body, HttpCall, Refusal};
use crate::net::activity::Activity;
use crate::net::body_writer::BodyWriter;
use crate::net::pingora::Downstream;
use crate::pipeline::Permit;
use crate::secrets::{Filter, Secrets};

pub struct Upload<'a> {
    permit: &'a Permit,
    writer: BodyWriter,
    stage: Stage,
}

enum Stage {
    /// The decision saw only the start of the body, and the agent is still sending it.
    Streaming(Box<Checks>),
    Queued,
    Sent,
    /// The upstream stopped reading, perhaps because it has answered.
    Unwanted,
}

/// What the decision would have looked for in the rest of the body. Either cuts the upload.
struct Checks {
    secrets: Filter,
    overrides: Option<OverrideWatch>,
}

impl<'a> Upload<'a> {
    pub(super) fn new(
        secrets: &Secrets,
        permit: &'a Permit,
        call: &HttpCall,
        mut writer: BodyWriter,
    ) -> Self {
        let stage = match &call.body {
            Body::Whole(body) => {
                writer.push(body.0.clone());
                writer.end(None);
                Stage::Queued
            }
            Body::Streamed(start) => {
                let mut secrets = secrets.request_filter(permit.actor(), permit.call());
                secrets.push(start.0.clone());
                permit.begin_request_body(&call.headers);
                Stage::Streaming(Box::new(Checks {
                    secrets,
                    overrides: OverrideWatch::for_call(call),
                }))
            }
        };
        permit.call().release_reading();
        Self { permit, writer, stage }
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
            let Stage::Streaming(checks) = &mut self.stage else {
                self.stage = Stage::Sent;
                break;
            };
            if let Some(chunk) = checks.secrets.pull()? {
                checks.overrides.iter_mut().try_for_each(|watch| watch.check(&chunk))?;
                self.permit.record_request(&chunk);
                self.writer.push(chunk);
            } else if checks.secrets.is_finished() {
                self.writer.end(None);
                self.stage = Stage::Queued;
            } else {
                checks.secrets.fill(agent.chunk()).await?;
            }
        }
        Ok(())
    }

    /// The same for a body that is all at hand.
    pub async fn send_queued(&mut self) {
        if matches!(self.stage, Stage::Queued) && self.writer.flush().await.is_ok() {
            self.stage = Stage::Sent;
        }
    }

    pub fn is_sent(&self) -> bool {
        matches!(self.stage, Stage::Sent)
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
