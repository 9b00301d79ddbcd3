//! A connection that is not read: TLS to a host in `egress.tunnel`, or anything to one in `egress.tcp`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tokio::time::timeout;

use super::context::HttpCaller;
use super::stream::End;
use super::{HttpDoor, RequestContext, answer_not_kept};
use crate::base::config::Period;
use crate::identity::Actor;
use crate::model::{Call, Code, Door, Refusal, TunnelCall};
use crate::net::address::Origin;
use crate::net::hello::server_name;
use crate::net::wire::Wire;
use crate::pipeline::{Admitted, Caller, Permit, Presence, Waiting};

pub const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";
/// How long a shutdown waits for a ClientHello that may be on its way.
const HELLO_AT_SHUTDOWN: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tunnelled {
    /// The CONNECT was answered with a refusal, after which the connection may go on.
    Refused,
    Established,
}

/// A connection that can be told nothing, since its protocol is unknown.
struct Captured<'a>(&'a Wire, Waiting);

impl Caller for Captured<'_> {
    fn waiting(&self) -> Waiting {
        self.1
    }

    async fn stay(&mut self, _: &str, over: impl Future<Output = ()> + Send) -> Presence {
        tokio::select! {
            biased;
            () = self.0.closed() => Presence::Gone,
            () = over => Presence::Listening,
        }
    }
}

impl HttpDoor {
    pub async fn tunnel(
        &self,
        mut context: RequestContext<'_>,
        wire: &Wire,
        actor: &Arc<Actor>,
        call: TunnelCall,
    ) -> Tunnelled {
        let call = Call::Tunnel(call);
        if let Err(refusal) = self.upstreams.check_address(&call) {
            context
                .record_refusal(&self.gateway, Some(actor), Some(call.resource()), refusal)
                .await;
            return Tunnelled::Refused;
        }
        let mut caller = HttpCaller::new(context.agent, self.gateway.reserve_memory(actor));
        let mut state = Tunnelled::Refused;
        let refusal = match self.gateway.admit(actor, call, &mut caller).await {
            Ok(Admitted::Forward(permit)) => {
                let carried = permit
                    .unless_revoked(pin!(self.carry_tunnel(
                        &permit,
                        wire.clone(),
                        ESTABLISHED,
                        &mut state
                    )))
                    .await;
                let Err(cause) = carried else { return state };
                permit.fail(cause).await
            }
            Ok(Admitted::Stored(_)) => answer_not_kept(),
            Err(refusal) => refusal,
        };
        if state == Tunnelled::Refused {
            context.refuse(&refusal).await;
        }
        state
    }

    /// The same for a captured connection, which sent no CONNECT. After an error it is untouched.
    pub async fn captured_tunnel(
        &self,
        wire: &Wire,
        actor: &Arc<Actor>,
        call: TunnelCall,
    ) -> Result<(), Refusal> {
        let call = Call::Tunnel(call);
        if let Err(refusal) = self.upstreams.check_address(&call) {
            return Err(self
                .gateway
                .refuse(Door::Proxy, Some(actor), Some(call.resource()), refusal)
                .await);
        }
        // A client's TLS would time out, where one of another protocol waits for its server.
        let waiting = if call.is_tcp() { Waiting::WithProgress } else { Waiting::Never };
        let Admitted::Forward(permit) =
            self.gateway.admit(actor, call, &mut Captured(wire, waiting)).await?
        else {
            return Err(answer_not_kept());
        };
        let mut state = Tunnelled::Refused;
        let carried = permit
            .unless_revoked(pin!(self.carry_tunnel(&permit, wire.clone(), b"", &mut state)))
            .await;
        let Err(cause) = carried else { return Ok(()) };
        let refusal = permit.fail(cause).await;
        if state == Tunnelled::Refused { Err(refusal) } else { Ok(()) }
    }

    async fn carry_tunnel(
        &self,
        permit: &Permit,
        mut agent: Wire,
        answer: &[u8],
        state: &mut Tunnelled,
    ) -> Result<(), Refusal> {
        let tunnel = self.upstreams.tunnel(permit).await?;
        let mut establish = async || {
            agent.queue(&[answer]);
            *state = Tunnelled::Established;
            // If that fails, so does the next read.
            let _ = agent.send().await;
        };
        let upstream = if permit.call().is_tcp() {
            let upstream = tunnel.connect().await?;
            establish().await;
            upstream
        } else {
            establish().await;
            self.check_hello(&agent, tunnel.origin()).await?;
            tunnel.connect().await?
        };
        permit.begin_opaque_stream(StatusCode::OK, HeaderMap::new());
        let [agent, upstream] = [agent, upstream].map(|wire| End { wire, filter: Ok });
        self.carry_both_ways(permit, agent, upstream).await
    }

    /// The agent's TLS must name the host that policy permitted.
    async fn check_hello(&self, agent: &Wire, origin: &Origin) -> Result<(), Refusal> {
        let limit = self.gateway.limits().tls;
        let hello = timeout(limit.0, server_name(agent));
        let hello = self.gateway.shutdown().unless_draining(HELLO_AT_SHUTDOWN, hello).await;
        let hello = hello.ok_or_else(|| Refusal::new(Code::Unavailable, "The gateway stopped."))?;
        let named = hello.map_err(|_| slow_handshake(limit))??;
        if named.as_ref() != Some(&origin.host).filter(|host| host.ip().is_none()) {
            let reason =
                format!("The tunnel leads to {origin}, and its TLS names another host or none.");
            return Err(Refusal::new(Code::Misdirected, reason));
        }
        Ok(())
    }
}

pub fn slow_handshake(limit: Period) -> Refusal {
    Refusal::new(Code::RequestTimeout, format!("The agent's TLS took over {limit} (limits.tls)."))
}
