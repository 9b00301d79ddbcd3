//! Carries bytes both ways, for a tunnel or a WebSocket.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use pingora_core::protocols::http::ServerSession;
use tokio::io::AsyncWriteExt;

use super::doors::Doors;
use super::downstream;
use super::exchange::failed;
use super::relay::upgrade;
use super::watch::{Activity, stalled};
use super::wire::Wire;
use crate::call::{Capture, Ending, Outcome, Reply};
use crate::pipeline::Permit;
use crate::refusal::Refusal;

/// Nothing says when such a stream is between calls, so a shutdown takes this much quiet for it.
const IDLE_AT_SHUTDOWN: Duration = Duration::from_secs(1);

impl Doors {
    /// Passes on the upstream's 101, and then the frames.
    pub(super) async fn websocket(
        &self,
        session: &mut ServerSession,
        permit: &Permit,
        mut headers: HeaderMap,
        upstream: Wire,
    ) -> Outcome {
        self.upstreams.screen(&mut headers);
        upgrade(&mut headers);
        let status = StatusCode::SWITCHING_PROTOCOLS;
        let started = downstream::start_response(session, status, headers.clone(), false).await;
        match (started, downstream::wire(session)) {
            (Ok(_), Some(agent)) => self.splice(permit, agent, upstream, status, headers).await,
            _ => Outcome::unanswered(Ending::Aborted, "The caller hung up."),
        }
    }

    /// The log keeps the length and hash of each direction.
    pub(super) async fn splice(
        &self,
        permit: &Permit,
        agent: Wire,
        upstream: Wire,
        status: StatusCode,
        headers: HeaderMap,
    ) -> Outcome {
        let (mut sent, mut received) = (Capture::new(0), Capture::new(0));
        let (activity, limit) = (Activity::new(), self.gateway.config.limits.idle_stream);
        let carried = async {
            tokio::try_join!(
                carry(&agent, upstream.clone(), &mut sent, &activity),
                carry(&upstream, agent.clone(), &mut received, &activity),
            )
        };
        let shutdown = async {
            self.gateway.stopping.cancelled().await;
            activity.quiet_for(IDLE_AT_SHUTDOWN).await;
        };
        let cut = tokio::select! {
            biased;
            refusal = permit.revoked() => Some(refusal),
            carried = carried => carried.err(),
            () = activity.quiet_for(limit.0) => Some(stalled(limit)),
            () = shutdown => Some(failed("The gateway stopped.")),
        };
        Outcome {
            ending: if cut.is_some() { Ending::Aborted } else { Ending::Completed },
            detail: cut.map(|refusal| refusal.reason.clone()),
            sent: Some(sent.finish()),
            reply: Some(Reply { status: status.as_u16(), headers, body: received.finish() }),
            // There is nothing here that a caller could come back for.
            delivered: true,
        }
    }
}

async fn carry(
    from: &Wire,
    mut to: Wire,
    seen: &mut Capture,
    activity: &Activity,
) -> Result<(), Refusal> {
    loop {
        to.send().await.map_err(|_| failed("One side broke off the connection."))?;
        let bytes = from.receive().await;
        if bytes.is_empty() {
            let _ = to.shutdown().await;
            return Ok(());
        }
        activity.note();
        seen.push(&bytes);
        to.queue(&[&bytes]);
    }
}
