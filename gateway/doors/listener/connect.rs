//! CONNECT: a tunnel that is intercepted, or one to a host in `egress.tunnel` that is not.

use std::io;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, timeout};

use super::Listener;
use super::connection::{ConnectionContext, HEAD_AT_SHUTDOWN, IDLE_AT_SHUTDOWN, Next, Tunnel};
use crate::doors::http::{ESTABLISHED, RequestContext, Tunnelled, server_name, slow_handshake};
use crate::identity::Actor;
use crate::model::{Code, Door, Refusal, Scheme};
use crate::net::address::{Authority, Origin};
use crate::net::pingora::Downstream;
use crate::net::wire::Wire;

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;
/// Within the life of the certificate that a tunnel was opened with.
const LONGEST_LIFE: Duration = Duration::from_hours(24);

impl Listener {
    /// Gives `None` if it answered with a refusal, after which the connection may go on.
    pub(super) async fn connect(
        &self,
        agent: &mut Downstream,
        wire: &Wire,
        connection: &ConnectionContext,
    ) -> Option<Next> {
        let mut context = RequestContext { agent, door: Door::Proxy, proxied: Some(Scheme::Https) };
        let actor = match self.identify(&mut context, connection).await {
            Ok(actor) => actor,
            // A challenge would ask for a token, which cannot mend a certificate.
            Err(refusal) if connection.chain.is_some() && refusal.code == Code::Unauthenticated => {
                context.agent.refuse(&refusal, StatusCode::FORBIDDEN, HeaderMap::new()).await;
                return None;
            }
            Err(refusal) => {
                context.refuse(&refusal).await;
                return None;
            }
        };
        let origin = match connect_target(context.agent) {
            Ok(origin) => origin,
            Err(refusal) => {
                context.record_refusal(&self.gateway, Some(&actor), None, refusal).await;
                return None;
            }
        };
        let listed = &self.network.egress.tunnel;
        let redirected = self.gateway.identity().is_redirected(&actor);
        if !redirected && listed.iter().any(|entry| entry.matches(&origin.host, origin.port)) {
            let tunnelled = Box::pin(self.http.tunnel(context, wire, &actor, origin)).await;
            return (tunnelled == Tunnelled::Established).then_some(Next::Close);
        }

        let inside = Box::pin(self.intercept(wire.clone(), &actor, origin));
        Some(
            match self.gateway.shutdown().unless_draining(HEAD_AT_SHUTDOWN, inside).await.flatten()
            {
                Some((wire, origin)) => {
                    let retires = Instant::now() + actor.tunnel_life().min(LONGEST_LIFE);
                    let tunnel = Some(Tunnel { origin, redirected, retires });
                    Next::Enter(
                        wire,
                        ConnectionContext {
                            slot: connection.slot.clone(),
                            actor: Some(actor),
                            chain: None,
                            tunnel,
                        },
                    )
                }
                None => Next::Close,
            },
        )
    }

    /// Answers as the host itself. Nothing is resolved or dialled until a request inside passes.
    async fn intercept(
        &self,
        mut wire: Wire,
        actor: &Actor,
        mut origin: Origin,
    ) -> Option<(Wire, Origin)> {
        let limits = self.gateway.limits();
        wire.queue(&[ESTABLISHED]);
        wire.send().await.ok()?;
        let first = timeout(limits.idle_connection.0, wire.peek());
        let first = self.gateway.shutdown().unless_draining(IDLE_AT_SHUTDOWN, first).await?.ok()?;
        if *first.first()? != HANDSHAKE {
            // Some clients tunnel plain HTTP too.
            return Some((wire, Origin { scheme: Scheme::Http, ..origin }));
        }
        if self.gateway.identity().is_redirected(actor) {
            let Ok(Ok(Some(host))) = timeout(limits.tls.0, server_name(&wire)).await else {
                let refusal = Refusal::new(Code::BadRequest, "The connection's TLS names no host.");
                self.gateway.refuse(Door::Proxy, Some(actor), None, refusal).await;
                return None;
            };
            origin.host = host;
        }
        let acceptor = self.ca.acceptor(&origin.host);
        let acceptor =
            acceptor.inspect_err(|error| tracing::error!("cannot certify: {error}")).ok()?;
        let refusal = match timeout(limits.tls.0, acceptor.accept(wire)).await {
            Ok(Ok(secured)) => return Some((Wire::new(secured), origin)),
            Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => Refusal::new(
                Code::BadRequest,
                format!("TLS with the agent failed ({error}). It must trust the gateway's ca.pem."),
            ),
            Ok(Err(_)) => return None,
            Err(_) => slow_handshake(limits.tls),
        };
        self.gateway.refuse(Door::Proxy, Some(actor), Some(origin.host.as_str()), refusal).await;
        None
    }
}

fn connect_target(agent: &mut Downstream) -> Result<Origin, Refusal> {
    let target = str::from_utf8(agent.raw_target()).unwrap_or_default();
    let authority: Authority = target.parse()?;
    if authority.port.is_none() || !agent.is_body_done() {
        return Err(Refusal::new(Code::BadRequest, "CONNECT takes a host and port, and no body."));
    }
    Ok(authority.at(Scheme::Https))
}
