//! Carries bytes both ways, for a tunnel or a WebSocket.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use pingora_core::protocols::http::ServerSession;
use tokio::io::AsyncWriteExt;

use super::relay::upgrade;
use crate::doors::listener::router::Doors;
use crate::model::{Capture, Ending, Outcome, Refusal, Reply};
use crate::net::activity::{Activity, stalled};
use crate::net::pingora::server;
use crate::net::wire::Wire;
use crate::pipeline::Permit;
use crate::secrets::websocket::Frames;
use crate::upstream::pool::failed;

/// Nothing says when such a stream is between calls, so a shutdown takes this much quiet for it.
const IDLE_AT_SHUTDOWN: Duration = Duration::from_secs(1);

impl Doors {
    /// Passes on the upstream's 101, and then the frames.
    pub async fn websocket(
        &self,
        session: &mut ServerSession,
        permit: &Permit,
        mut headers: HeaderMap,
        upstream: Wire,
    ) -> Outcome {
        self.upstreams.screen(&mut headers);
        upgrade(&mut headers);
        let status = StatusCode::SWITCHING_PROTOCOLS;
        let started = server::start_response(session, status, headers.clone(), false).await;
        let (Ok(_), Some(agent)) = (started, server::wire(session)) else {
            return Outcome::unanswered(Ending::Aborted, "The caller hung up.");
        };
        let secrets = &self.gateway.secrets;
        let mut up = Frames::new(|| Ok(secrets.request_filter(permit.actor(), permit.call())));
        let mut down = Frames::new(|| secrets.decoding_filter(&mut HeaderMap::new()));
        let (agent, upstream) =
            ((agent, |bytes| up.feed(bytes)), (upstream, |bytes| down.feed(bytes)));
        self.splice(permit, agent, upstream, status, headers).await
    }

    /// Each side comes with the filter for what it sends. The log keeps lengths and hashes.
    pub async fn splice(
        &self,
        permit: &Permit,
        (agent, up): (Wire, impl FnMut(Bytes) -> Result<Bytes, Refusal>),
        (upstream, down): (Wire, impl FnMut(Bytes) -> Result<Bytes, Refusal>),
        status: StatusCode,
        headers: HeaderMap,
    ) -> Outcome {
        let (mut sent, mut received) = (Capture::default(), Capture::default());
        let (activity, limit) = (Activity::new(), self.gateway.config.limits.idle_stream);
        let carried = async {
            tokio::try_join!(
                carry(&agent, up, upstream.clone(), &mut sent, &activity, None),
                carry(&upstream, down, agent.clone(), &mut received, &activity, Some(permit)),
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
            sent: Some(sent.finish(Vec::new())),
            reply: Some(Reply {
                status: status.as_u16(),
                headers,
                body: received.finish(Vec::new()),
            }),
            // There is nothing here that a caller could come back for.
            delivered: true,
        }
    }
}

async fn carry(
    from: &Wire,
    mut filter: impl FnMut(Bytes) -> Result<Bytes, Refusal>,
    mut to: Wire,
    seen: &mut Capture,
    activity: &Activity,
    metered: Option<&Permit>,
) -> Result<(), Refusal> {
    loop {
        to.send().await.map_err(|_| failed("One side broke off the connection."))?;
        let bytes = from.receive().await;
        if bytes.is_empty() {
            let _ = to.shutdown().await;
            return Ok(());
        }
        activity.note();
        let bytes = filter(bytes)?;
        if let Some(permit) = metered {
            permit.release(bytes.len()).await?;
        }
        seen.push(&bytes);
        to.queue_owned(bytes);
    }
}
