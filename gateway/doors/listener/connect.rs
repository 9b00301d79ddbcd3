//! CONNECT: a tunnel that is intercepted, or one to a host in `egress.tunnel` that is not.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use pingora_core::protocols::http::ServerSession;
use tokio::time::{Instant, timeout};

use super::connection::{BEGUN, JUST_USED, Link, Next, Tunnel};
use super::router::{Doors, Visit};
use crate::doors::http::{Ruling, spent};
use crate::identity::Actor;
use crate::model::{Call, Code, Door, Host, Outcome, Refusal, Scheme, TunnelCall};
use crate::net::address::{Authority, Origin};
use crate::net::pingora::server::refuse_with;
use crate::net::wire::Wire;
use crate::pipeline::Permit;
use crate::upstream::Failure;
use crate::upstream::guard::{Checked, Target, Way};

const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;
/// Within the life of the certificate that a tunnel was opened with.
const LONGEST_LIFE: Duration = Duration::from_hours(24);

impl Doors {
    /// Gives `None` if it answered with a refusal, after which the connection may go on.
    pub async fn connect(
        &self,
        session: &mut ServerSession,
        wire: &Wire,
        link: &Link,
    ) -> Option<Next> {
        let mut visit = Visit { session, door: Door::Proxy, proxied: Some(Scheme::Https) };
        let actor = match self.identify(&mut visit, link).await {
            Ok(actor) => actor,
            // A challenge would ask for a token, which cannot mend a certificate.
            Err(refusal) if link.chain.is_some() && refusal.code == Code::Unauthenticated => {
                refuse_with(visit.session, &refusal, StatusCode::FORBIDDEN, HeaderMap::new()).await;
                return None;
            }
            Err(refusal) => {
                visit.refuse(&refusal).await;
                return None;
            }
        };
        let origin = match asked(visit.session) {
            Ok(origin) => origin,
            Err(refusal) => {
                self.turn_away(&mut visit, Some(&actor), None, refusal).await;
                return None;
            }
        };
        let listed = &self.gateway.config.egress.tunnel;
        let redirected = self.gateway.identity.is_redirected(&actor);
        if !redirected && listed.iter().any(|entry| entry.matches(&origin.host, origin.port)) {
            return Box::pin(self.pass_through(visit, wire, &actor, origin)).await;
        }

        let inside = Box::pin(self.intercept(wire.clone(), &actor, origin, redirected));
        Some(match self.unless_stopped(BEGUN, inside).await.flatten() {
            Some((wire, origin)) => {
                let retires = Instant::now() + actor.tunnel_life().min(LONGEST_LIFE);
                let tunnel = Some(Tunnel { origin, redirected, retires });
                Next::Enter(
                    wire,
                    Link { seat: link.seat.clone(), actor: Some(actor), chain: None, tunnel },
                )
            }
            None => Next::Close,
        })
    }

    /// Answers as the host itself. Nothing is resolved or dialled until a request inside passes.
    async fn intercept(
        &self,
        mut wire: Wire,
        actor: &Actor,
        mut origin: Origin,
        redirected: bool,
    ) -> Option<(Wire, Origin)> {
        let limits = &self.gateway.config.limits;
        wire.queue(&[ESTABLISHED]);
        wire.send().await.ok()?;
        let first = timeout(limits.idle_connection.0, wire.peek());
        let first = self.unless_stopped(JUST_USED, first).await?.ok()?;
        if *first.first()? != HANDSHAKE {
            // Some clients tunnel plain HTTP too.
            return Some((wire, Origin { scheme: Scheme::Http, ..origin }));
        }
        if redirected {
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
            Err(_) => self.slow_handshake(),
        };
        self.gateway.refuse(Door::Proxy, Some(actor), Some(origin.host.as_str()), refusal).await;
        None
    }

    async fn pass_through(
        &self,
        mut visit: Visit<'_>,
        wire: &Wire,
        actor: &Arc<Actor>,
        origin: Origin,
    ) -> Option<Next> {
        let (guard, host) = (&self.upstreams.guard, origin.host.clone());
        let target = Target { way: Way::Proxy, origin, path: None };
        if let Err(refusal) = guard.screen(&target) {
            self.turn_away(&mut visit, Some(actor), Some(host.as_str()), refusal).await;
            return None;
        }
        let call = Call::Tunnel(TunnelCall { host, port: target.origin.port });
        let admission = self.gateway.admit(actor, call).await;
        let refusal = match self.wait(visit.session, admission).await {
            Ruling::Forward(permit) => match guard.check(&target).await {
                Ok(checked) => {
                    let outcome = self.carry(&permit, wire.clone(), &checked, &target.origin).await;
                    permit.finish(outcome.unwrap_or_else(|refusal| unsent(&refusal)));
                    return Some(Next::Close);
                }
                Err(refusal) => {
                    let refusal = refusal.recorded(permit.record());
                    permit.finish(unsent(&refusal));
                    refusal
                }
            },
            Ruling::Refused(refusal) => refusal,
            Ruling::Stored(_) => spent(),
            Ruling::Left => return Some(Next::Close),
        };
        visit.refuse(&refusal).await;
        None
    }

    /// Dials only once the agent's TLS has named the host that policy permitted.
    async fn carry(
        &self,
        permit: &Permit,
        mut agent: Wire,
        checked: &Checked,
        origin: &Origin,
    ) -> Result<Outcome, Refusal> {
        agent.queue(&[ESTABLISHED]);
        // If that fails, so does reading the hello.
        let _ = agent.send().await;
        let hello = timeout(self.gateway.config.limits.tls.0, server_name(&agent));
        let hello = self.unless_stopped(JUST_USED, hello).await;
        let hello = hello.ok_or_else(|| Refusal::new(Code::Unavailable, "The gateway stopped."))?;
        let named = hello.map_err(|_| self.slow_handshake())??;
        let expected = Some(&origin.host).filter(|host| host.ip().is_none());
        if named.as_ref() != expected {
            let reason =
                format!("The tunnel leads to {origin}, and its TLS names another host or none.");
            return Err(Refusal::new(Code::Misdirected, reason));
        }
        let upstream = self.upstreams.pool.dialler.connect(checked, origin).await?;
        Ok(self.splice(permit, (agent, Ok), (upstream, Ok), StatusCode::OK, HeaderMap::new()).await)
    }

    fn slow_handshake(&self) -> Refusal {
        let limit = self.gateway.config.limits.tls;
        Refusal::new(
            Code::RequestTimeout,
            format!("The agent's TLS took over {limit} (limits.tls)."),
        )
    }
}

fn asked(session: &mut ServerSession) -> Result<Origin, Refusal> {
    let target = str::from_utf8(session.req_header().raw_path()).unwrap_or_default();
    let authority: Authority = target.parse()?;
    if authority.port.is_none() || !session.is_body_done() {
        return Err(Refusal::new(Code::BadRequest, "CONNECT takes a host and port, and no body."));
    }
    Ok(authority.at(Scheme::Https))
}

/// The name in the ClientHello, which is left unread.
async fn server_name(wire: &Wire) -> Result<Option<Host>, Refusal> {
    let not_tls = || Refusal::new(Code::BadRequest, "The tunnel does not start with TLS.");
    let (mut acceptor, mut seen) = (rustls::server::Acceptor::default(), Vec::new());
    loop {
        let bytes = wire.receive().await;
        seen.extend_from_slice(&bytes);
        let mut rest = &bytes[..];
        loop {
            if acceptor.read_tls(&mut rest).map_err(|_| not_tls())? == 0 {
                return Err(not_tls());
            }
            if let Some(accepted) = acceptor.accept().map_err(|_| not_tls())? {
                wire.unread(Bytes::from(seen));
                let name = accepted.client_hello().server_name().map(str::parse).transpose();
                return name.map_err(|_| not_tls());
            } else if rest.is_empty() {
                break;
            }
        }
    }
}

fn unsent(refusal: &Refusal) -> Outcome {
    Outcome::unanswered(Failure::unsent(refusal.clone()).ending, &refusal.reason)
}
