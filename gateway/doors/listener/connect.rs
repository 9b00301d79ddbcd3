//! CONNECT: a tunnel that is intercepted, or one to a host in `egress.tunnel` or `egress.tcp` that is not.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use tokio::time::timeout;

use super::Listener;
use super::connection::{
    ConnectionContext, HEAD_AT_SHUTDOWN, IDLE_AT_SHUTDOWN, Next, Opening, Tunnel, write_error,
};
use crate::doors::http::{ESTABLISHED, OWN_HOST, RequestContext, Tunnelled, slow_handshake};
use crate::identity::Actor;
use crate::model::{Code, Door, Host, Refusal, Scheme, TunnelCall};
use crate::net::address::{Authority, Origin};
use crate::net::hello::{HANDSHAKE, server_name};
use crate::net::pingora::Downstream;
use crate::net::wire::Wire;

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

        let redirected = self.gateway.identity().is_redirected(&actor);
        let tcp = self.network.egress.lists_tcp(&origin.host, origin.port);
        if tcp || (!redirected && self.is_tunnelled(&origin)) {
            let call = TunnelCall { host: origin.host, port: origin.port, tcp };
            let tunnelled = Box::pin(self.http.tunnel(context, wire, &actor, call)).await;
            return (tunnelled == Tunnelled::Established).then_some(Next::Close);
        }

        let inside = Box::pin(self.intercept(wire.clone(), &actor, origin));
        Some(
            match self.gateway.shutdown().unless_draining(HEAD_AT_SHUTDOWN, inside).await.flatten()
            {
                Some((wire, origin)) => {
                    let opening = if redirected { Opening::Redirected } else { Opening::Connect };
                    let tunnel = Some(Tunnel::new(origin, opening, &actor));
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

    fn is_tunnelled(&self, origin: &Origin) -> bool {
        self.network.egress.tunnel.iter().any(|entry| entry.matches(&origin.host, origin.port))
    }

    /// Takes a connection that was captured at `address` as if a CONNECT had opened it. `None` if
    /// nothing is left to serve.
    pub(super) async fn enter_captured(
        &self,
        mut wire: Wire,
        actor: &Arc<Actor>,
        address: SocketAddr,
    ) -> Option<(Wire, Tunnel)> {
        let port = address.port();
        if let Some(listed) =
            self.network.egress.tcp.iter().find(|it| it.in_sandbox() == Some(address))
        {
            let call = TunnelCall { host: listed.host.clone(), port, tcp: true };
            // A refusal is on record, and its client sees the connection close.
            let _ = self.http.captured_tunnel(&wire, actor, call).await;
            return None;
        }
        let shutdown = self.gateway.shutdown();
        // With plain HTTP, each request names the host.
        let mut origin = Origin { scheme: Scheme::Http, host: OWN_HOST.parse().ok()?, port };

        if self.starts_with_tls(&wire).await? {
            let host = shutdown
                .unless_draining(HEAD_AT_SHUTDOWN, self.host_in_hello(&wire, actor))
                .await??;
            origin = Origin { scheme: Scheme::Https, host, port };
            let call = TunnelCall { host: origin.host.clone(), port, tcp: false };
            let refusal = match self.is_tunnelled(&origin) {
                true => Some(self.http.captured_tunnel(&wire, actor, call).await.err()?),
                false => None,
            };
            wire = shutdown
                .unless_draining(HEAD_AT_SHUTDOWN, self.secure(wire, actor, &origin.host))
                .await??;
            if let Some(refusal) = refusal {
                write_error(&wire, &refusal);
                self.linger(wire).await;
                return None;
            }
        }
        Some((wire, Tunnel::new(origin, Opening::Captured, actor)))
    }

    /// Answers as the host itself. Nothing is resolved or dialled until a request inside passes.
    async fn intercept(
        &self,
        mut wire: Wire,
        actor: &Actor,
        mut origin: Origin,
    ) -> Option<(Wire, Origin)> {
        wire.queue(&[ESTABLISHED]);
        wire.send().await.ok()?;
        if !self.starts_with_tls(&wire).await? {
            // Some clients tunnel plain HTTP too.
            return Some((wire, Origin { scheme: Scheme::Http, ..origin }));
        }
        if self.gateway.identity().is_redirected(actor) {
            origin.host = self.host_in_hello(&wire, actor).await?;
        }
        Some((self.secure(wire, actor, &origin.host).await?, origin))
    }

    /// `None` if nothing comes.
    async fn starts_with_tls(&self, wire: &Wire) -> Option<bool> {
        let first = timeout(self.gateway.limits().idle_connection.0, wire.peek());
        let first = self.gateway.shutdown().unless_draining(IDLE_AT_SHUTDOWN, first).await?.ok()?;
        Some(*first.first()? == HANDSHAKE)
    }

    async fn host_in_hello(&self, wire: &Wire, actor: &Actor) -> Option<Host> {
        let Ok(Ok(Some(host))) = timeout(self.gateway.limits().tls.0, server_name(wire)).await
        else {
            let refusal = Refusal::new(Code::BadRequest, "The connection's TLS names no host.");
            self.gateway.refuse(Door::Proxy, Some(actor), None, refusal).await;
            return None;
        };
        Some(host)
    }

    async fn secure(&self, wire: Wire, actor: &Actor, host: &Host) -> Option<Wire> {
        let limits = self.gateway.limits();
        let acceptor = self.ca.acceptor(host);
        let acceptor =
            acceptor.inspect_err(|error| tracing::error!("cannot certify: {error}")).ok()?;
        let refusal = match timeout(limits.tls.0, acceptor.accept(wire)).await {
            Ok(Ok(secured)) => return Some(Wire::new(secured)),
            Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => Refusal::new(
                Code::BadRequest,
                format!("TLS with the agent failed ({error}). It must trust the gateway's ca.pem."),
            ),
            Ok(Err(_)) => return None,
            Err(_) => slow_handshake(limits.tls),
        };
        self.gateway.refuse(Door::Proxy, Some(actor), Some(host.as_str()), refusal).await;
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
