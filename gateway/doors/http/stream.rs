//! Carries bytes both ways, for a tunnel or a WebSocket.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tokio::io::AsyncWriteExt;

use super::HttpDoor;
use crate::model::Refusal;
use crate::net::activity::{Activity, stalled};
use crate::net::pingora::Downstream;
use crate::net::wire::Wire;
use crate::pipeline::Permit;
use crate::secrets::websocket::Frames;

/// Nothing says when such a stream is between calls, so a shutdown takes this much quiet for it.
const IDLE_AT_SHUTDOWN: Duration = Duration::from_secs(1);

/// One end of a stream, with the filter for what it sends.
pub(super) struct End<F> {
    pub wire: Wire,
    pub filter: F,
}

#[derive(Clone, Copy)]
enum Direction {
    ToUpstream,
    ToAgent,
}

impl HttpDoor {
    /// Passes on the upstream's 101, and then the frames.
    pub(super) async fn carry_websocket(
        &self,
        agent: &mut Downstream,
        permit: &Permit,
        headers: HeaderMap,
        upstream: Wire,
    ) -> Result<(), Refusal> {
        let status = StatusCode::SWITCHING_PROTOCOLS;
        let is_for_prompts = agent.model_api.is_some();
        match is_for_prompts {
            true => permit.begin_conversation(status, headers.clone()),
            false => permit.begin_opaque_stream(status, headers.clone()),
        }
        let started = agent.start_empty_response(status, headers).await;
        let (Ok(_), Some(agent)) = (started, agent.wire()) else {
            return Err(Refusal::upstream_failed("The caller hung up."));
        };
        if is_for_prompts {
            return Box::pin(self.converse(agent.clone(), permit, upstream)).await;
        }
        let mut outgoing = Frames::new(|| Ok(self.upstreams.outgoing_frame_filter(permit)));
        let mut incoming = Frames::new(|| self.upstreams.incoming_frame_filter());
        let agent = End { wire: agent.clone(), filter: |bytes| outgoing.feed(bytes) };
        let upstream = End { wire: upstream, filter: |bytes| incoming.feed(bytes) };
        self.carry_both_ways(permit, agent, upstream).await
    }

    pub(super) async fn carry_both_ways(
        &self,
        permit: &Permit,
        agent: End<impl FnMut(Bytes) -> Result<Bytes, Refusal>>,
        upstream: End<impl FnMut(Bytes) -> Result<Bytes, Refusal>>,
    ) -> Result<(), Refusal> {
        let activity = Activity::default();
        let to_agent = agent.wire.clone();
        let to_upstream = upstream.wire.clone();
        let carried = futures::future::try_join(
            carry(permit, agent, to_upstream, Direction::ToUpstream, &activity),
            carry(permit, upstream, to_agent, Direction::ToAgent, &activity),
        );
        let idle_at_shutdown = async {
            self.gateway.shutdown().draining().cancelled().await;
            activity.quiet_for(IDLE_AT_SHUTDOWN).await;
        };
        let limit = self.gateway.limits().idle_stream;
        tokio::select! {
            biased;
            carried = carried => carried?,
            () = activity.quiet_for(limit.0) => return Err(stalled(limit)),
            () = idle_at_shutdown => return Err(Refusal::upstream_failed("The gateway stopped.")),
        };
        permit.complete();
        // There is nothing here that a caller could come back for.
        permit.mark_delivered();
        Ok(())
    }
}

async fn carry(
    permit: &Permit,
    mut from: End<impl FnMut(Bytes) -> Result<Bytes, Refusal>>,
    mut to: Wire,
    direction: Direction,
    activity: &Activity,
) -> Result<(), Refusal> {
    loop {
        to.send()
            .await
            .map_err(|_| Refusal::upstream_failed("One side broke off the connection."))?;
        let bytes = from.wire.receive().await;
        if bytes.is_empty() {
            let _ = to.shutdown().await;
            return Ok(());
        }
        activity.note();
        let bytes = (from.filter)(bytes)?;
        match direction {
            Direction::ToUpstream => {
                permit.check_labels().await?;
                // Nothing tells a request from a reply here, so a budget counts both ways.
                if permit.call().is_tcp() {
                    permit.charge(bytes.len()).await?;
                }
                permit.record_request(&bytes);
            }
            Direction::ToAgent => permit.release(&bytes).await?,
        }
        to.queue_owned(bytes);
    }
}
