//! One agent's connection, or a tunnel inside it: request after request, in HTTP/1 or HTTP/2.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::BytesMut;
use futures::stream::{FuturesUnordered, StreamExt};
use http::header::TRANSFER_ENCODING;
use http::{Method, Version};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::v1::server::HttpSession;
use pingora_core::protocols::http::v2::server::{self as h2_server, H2Accept};
use rustls::pki_types::CertificateDer;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep_until, timeout};

use super::limiter::ConnectionSlot;
use super::router::Doors;
use crate::identity::Actor;
use crate::model::{Code, Door, Refusal};
use crate::net::address::Origin;
use crate::net::headers::{content_length, has_odd_transfer_coding, read_head};
use crate::net::wire::Wire;

/// Pingora reads no more HTTP/1 header fields than this.
const MOST_FIELDS: usize = 256;
const H2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";
const H2_STREAM_WINDOW: u32 = 512 << 10;
const H2_CONNECTION_WINDOW: u32 = 4 << 20;

/// A shutdown spares a connection that was active this lately, as a request may be on its way.
pub const JUST_USED: Duration = Duration::from_millis(500);
/// How long it spares a head or a handshake that has begun.
pub const BEGUN: Duration = Duration::from_secs(5);

/// What every request on a connection has in common.
#[derive(Clone)]
pub struct Link {
    pub seat: Arc<ConnectionSlot>,
    /// Who opened the tunnel, or who the connection is known to come from.
    pub actor: Option<Arc<Actor>>,
    /// The client's certificates, which stand in for a token.
    pub chain: Option<Arc<[CertificateDer<'static>]>>,
    pub tunnel: Option<Tunnel>,
}

/// An intercepted tunnel.
#[derive(Clone)]
pub struct Tunnel {
    pub origin: Origin,
    /// Whether the agent's platform diverted it here, so that its CONNECT named only an address.
    pub redirected: bool,
    /// When it takes no more requests, so that its client returns with a renewed credential.
    pub retires: Instant,
}

impl Link {
    pub fn host(&self) -> Option<&str> {
        self.tunnel.as_ref().map(|tunnel| tunnel.origin.host.as_str())
    }

    /// How much longer it takes requests.
    fn life(&self) -> Duration {
        let left = |tunnel: &Tunnel| tunnel.retires.saturating_duration_since(Instant::now());
        self.tunnel.as_ref().map_or(Duration::MAX, left)
    }
}

/// What becomes of an HTTP/1 connection after a request.
pub enum Next {
    Request,
    Close,
    /// It goes on inside an intercepted tunnel.
    Enter(Wire, Link),
}

impl Doors {
    /// Runs `work`, unless the gateway is stopping and `grace` has passed since this call.
    pub async fn unless_stopped<T>(
        &self,
        grace: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let spared = Instant::now() + grace;
        let stopped = async {
            self.gateway.stopping.cancelled().await;
            sleep_until(spared).await;
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = stopped => None,
        }
    }

    /// Tells an HTTP/1 client, in the coming response, not to send another request here.
    pub fn close_if_stopping(&self, session: &mut ServerSession) {
        if self.gateway.stopping.is_cancelled() {
            session.set_keepalive(None);
        }
    }

    pub async fn converse(self: &Arc<Self>, mut wire: Wire, mut link: Link) {
        let limits = &self.gateway.config.limits;
        loop {
            let first = timeout(limits.idle_connection.0.min(link.life()), wire.peek());
            match self.unless_stopped(JUST_USED, first).await {
                Some(Ok(first)) if !first.is_empty() => {}
                _ => return drop(timeout(Duration::ZERO, wire.shutdown()).await),
            }
            let head = timeout(limits.header_time.0, read_head(&wire, limits.header_bytes));
            let head = match self.unless_stopped(BEGUN, head).await {
                Some(Ok(Ok(Some(head)))) => Ok(head),
                Some(Ok(Ok(None))) | None => return,
                Some(Ok(Err(refusal))) => Err(refusal),
                Some(Err(_)) => {
                    let limit = limits.header_time;
                    let reason = format!("The headers took over {limit} (limits.header_time).");
                    Err(Refusal::new(Code::RequestTimeout, reason))
                }
            };
            // Boxed, so that an idle connection does not carry the state of a call.
            let next = match head {
                Ok(head) if head == H2_PREFACE => {
                    wire.unread(head.freeze());
                    return Box::pin(self.converse_h2(wire, &link)).await;
                }
                head => Box::pin(self.request_h1(&wire, &link, head)).await,
            };
            match next {
                Next::Request => {}
                Next::Close => return self.linger(wire).await,
                Next::Enter(inner_wire, inner_link) => (wire, link) = (inner_wire, inner_link),
            }
        }
    }

    async fn request_h1(&self, wire: &Wire, link: &Link, head: Result<BytesMut, Refusal>) -> Next {
        let mut session = match async { self.parse(wire, head?).await }.await {
            Ok(session) => session,
            Err(refusal) => {
                farewell(wire, &self.record_unread(link, refusal).await);
                return Next::Close;
            }
        };
        self.close_if_stopping(&mut session);
        if link.life().is_zero() {
            session.set_keepalive(None);
        }
        if session.req_header().method == Method::CONNECT && link.tunnel.is_none() {
            if let Some(next) = self.connect(&mut session, wire, link).await {
                return next;
            }
        } else {
            self.dispatch(&mut session, link).await;
        }
        let answered = session.response_written().is_some_and(|head| head.status.as_u16() >= 200);
        let ServerSession::H1(mut session) = session else { return Next::Close };
        if !answered || !session.will_keepalive() || !session.is_body_done() {
            return Next::Close;
        }
        let Ok(Some(stream)) = session.reuse().await else { return Next::Close };
        if let (_, Some(read_ahead)) = stream.into_parts() {
            wire.unread(read_ahead.freeze());
        }
        Next::Request
    }

    async fn parse(&self, wire: &Wire, head: BytesMut) -> Result<ServerSession, Refusal> {
        self.check_fields(memchr::memchr_iter(b'\n', &head).count().saturating_sub(2))?;
        let mut session = HttpSession::new(Box::new(wire.clone()));
        session.set_pipelining_enabled(true);
        session.set_pipelined_prefix(head);
        // All of the head is there, so there is nothing to wait for.
        session.set_read_timeout(Some(Duration::ZERO));
        let malformed = |reason| Refusal::new(Code::BadRequest, reason);
        if !matches!(session.read_request().await, Ok(Some(_))) {
            return Err(malformed(
                "The request is not valid HTTP, or its lengths or hosts disagree with each other.",
            ));
        }
        session.set_read_timeout(None);
        session.set_write_timeout(Some(self.gateway.config.limits.idle_stream.0));
        let headers = &session.req_header().headers;
        // Pingora has dropped a length that stood beside a transfer coding.
        let had_length = || {
            let mut head = session.get_headers_raw_bytes().to_vec();
            head.make_ascii_lowercase();
            memchr::memmem::find(&head, b"\ncontent-length:").is_some()
        };
        if has_odd_transfer_coding(headers)
            || (headers.contains_key(TRANSFER_ENCODING) && had_length())
            || (headers.contains_key("content-length") && content_length(headers).is_none())
        {
            return Err(malformed("The body must have one Content-Length, or be only chunked."));
        }
        if session.req_header().version == Version::HTTP_10
            && session.req_header().method == Method::CONNECT
        {
            // Such a client still answers a challenge on the same connection.
            session.set_server_keepalive(Some(0));
        }
        Ok(ServerSession::H1(session))
    }

    pub fn check_fields(&self, fields: usize) -> Result<(), Refusal> {
        let most = MOST_FIELDS.min(self.gateway.config.limits.header_fields.get() as usize);
        if fields <= most {
            return Ok(());
        }
        let reason = format!("There are over {most} header fields (limits.header_fields).");
        Err(Refusal::new(Code::HeadersTooLarge, reason))
    }

    /// Records the refusal of a request that could not be read.
    async fn record_unread(&self, link: &Link, refusal: Refusal) -> Refusal {
        self.gateway.refuse(Door::Proxy, link.actor.as_deref(), link.host(), refusal).await
    }

    async fn converse_h2(self: &Arc<Self>, wire: Wire, link: &Link) {
        let (gateway, limits) = (&self.gateway, &self.gateway.config.limits);
        let mut options = h2_server::default_h2_options();
        options
            .max_concurrent_streams(limits.streams.get())
            .max_header_list_size(u32::try_from(limits.header_bytes.0).unwrap_or(u32::MAX))
            .initial_window_size(H2_STREAM_WINDOW)
            .initial_connection_window_size(H2_CONNECTION_WINDOW);
        let handshake = h2_server::handshake(Box::new(wire.clone()), Some(options));
        let handshake = timeout(limits.header_time.0, handshake);
        let Some(Ok(Ok(mut connection))) = self.unless_stopped(BEGUN, handshake).await else {
            return;
        };
        let (digest, mut calls) = (Arc::default(), FuturesUnordered::new());
        let (mut draining, mut retiring) =
            (false, pin!(timeout(link.life(), gateway.stopping.cancelled())));
        let mut used = Instant::now();
        loop {
            let idle = if draining { JUST_USED } else { limits.idle_connection.0 };
            let accept = h2_server::HttpSession::from_h2_conn(&mut connection, Arc::clone(&digest));
            tokio::select! {
                accepted = accept => match accepted {
                    // Streams that were opened and at once cancelled may still be running.
                    Ok(Some(H2Accept::Session(mut session)))
                        if calls.len() >= 2 * limits.streams.get() as usize =>
                    {
                        session.shutdown_with_reason(h2::Reason::REFUSED_STREAM);
                    }
                    Ok(Some(H2Accept::Session(session))) => {
                        calls.push(gateway.tasks.spawn(self.clone().request_h2(session, link.clone())));
                    }
                    Ok(Some(H2Accept::Rejected)) => {
                        let reason = "An HTTP/2 request had a malformed target, host or length.";
                        self.record_unread(link, Refusal::new(Code::BadRequest, reason)).await;
                    }
                    Ok(None) | Err(_) => return,
                },
                Some(_) = calls.next() => used = Instant::now(),
                () = sleep_until(used + idle), if calls.is_empty() => break,
                _ = &mut retiring, if !draining => {
                    connection.graceful_shutdown();
                    draining = true;
                }
            }
        }
        connection.graceful_shutdown();
        // An idle client never acknowledges that, so wait only until all is written.
        let written = poll_fn(|cx| match connection.poll_closed(cx) {
            Poll::Pending if wire.is_stalled() => Poll::Pending,
            _ => Poll::Ready(()),
        });
        let _ = timeout(limits.header_time.0, written).await;
        if draining {
            self.linger(wire).await;
        }
    }

    async fn request_h2(self: Arc<Self>, session: h2_server::HttpSession, link: Link) {
        let mut session = ServerSession::H2(session);
        session.set_write_timeout(Some(self.gateway.config.limits.idle_stream.0));
        self.dispatch(&mut session, &link).await;
    }

    /// Closes gently. Closing with input unread would reset the connection, and the client
    /// would lose the answer.
    pub async fn linger(&self, mut wire: Wire) {
        let drained = async {
            let _ = wire.shutdown().await;
            loop {
                let quiet = if self.gateway.stopping.is_cancelled() { 100 } else { 1000 };
                let more = timeout(Duration::from_millis(quiet), wire.receive()).await;
                if !more.is_ok_and(|more| !more.is_empty()) {
                    return;
                }
            }
        };
        let _ = timeout(self.gateway.config.limits.header_time.0, drained).await;
    }
}

/// Queues a refusal on a connection that has no readable request, and is about to close.
pub fn farewell(wire: &Wire, refusal: &Refusal) {
    let status = refusal.status();
    let body = refusal.problem(status);
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: application/problem+json\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    wire.queue(&[head.as_bytes(), &body]);
}
