//! One request and its response on a pooled connection. Nothing here ever sends one twice.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::header::{HOST, TRANSFER_ENCODING};
use http::{HeaderMap, Uri};
use pingora_core::connectors::ConnectorOptions;
use pingora_core::connectors::http::v2::{self, H2HandshakeSettings};
use pingora_core::protocols::http::v1::client::HttpSession;
use pingora_core::protocols::http::v2::client::Http2Session;
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_core::upstreams::peer::Peer;

use super::idle::Idle;
use crate::model::{Code, Refusal};
use crate::net::address::Origin;
use crate::net::body_writer::BodyWriter;
use crate::net::wire::Wire;

const IDLE_H2: Duration = Duration::from_secs(30);
const IDLE_CONNECTIONS: usize = 1024;
const STREAMS: u32 = 100;
const STREAM_WINDOW: u32 = 1 << 20;

/// Open connections to upstreams. It opens none itself.
pub struct Connections {
    http2: v2::Connector,
    http1: Arc<Idle>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HttpVersion {
    Http1,
    Http2,
}

/// Names the connections that can stand in for each other.
#[derive(Clone)]
struct Key(u64);

pub struct Exchange {
    pool: Arc<Connections>,
    key: Key,
    session: Option<Session>,
}

enum Session {
    H1(Box<HttpSession>, Wire),
    H2(Box<Http2Session>),
}

impl Connections {
    pub fn new() -> Arc<Self> {
        let mut options = ConnectorOptions::new(IDLE_CONNECTIONS);
        // It would otherwise load the system's roots, which it never needs.
        options.ca_file = Some("/dev/null".into());
        Arc::new(Self { http2: v2::Connector::new(Some(options)), http1: Arc::default() })
    }

    /// An exchange on an open connection. Those with one `key` can stand in for each other.
    pub async fn reuse(self: &Arc<Self>, key: u64) -> Option<Exchange> {
        let session = match self.http1.take(key) {
            Some(wire) => Session::h1(wire),
            None => Session::H2(self.http2.reused_http_session(&Key(key)).await.ok()??.into()),
        };
        Some(Exchange { pool: self.clone(), key: Key(key), session: Some(session) })
    }

    /// An exchange on a new connection. `None` if the server breaks off HTTP/2.
    pub async fn add(
        self: &Arc<Self>,
        key: u64,
        wire: Wire,
        version: HttpVersion,
    ) -> Option<Exchange> {
        let session = match version {
            HttpVersion::Http1 => Session::h1(wire),
            HttpVersion::Http2 => self.start_http2(key, wire).await?,
        };
        Some(Exchange { pool: self.clone(), key: Key(key), session: Some(session) })
    }

    async fn start_http2(&self, key: u64, wire: Wire) -> Option<Session> {
        let mut settings = H2HandshakeSettings::new();
        settings.max_streams = STREAMS as usize;
        settings.stream_window_size = Some(STREAM_WINDOW);
        // Room for every stream, so that one agent's slow reading stalls no other's.
        settings.connection_window_size = Some(STREAM_WINDOW * STREAMS);
        let connection = v2::handshake(Box::new(wire), settings).await.ok()?;
        let session = connection.spawn_stream().await.ok()??;
        self.http2.in_use_pool().insert(key, connection);
        Some(Session::H2(session.into()))
    }
}

impl Session {
    fn h1(wire: Wire) -> Self {
        Self::H1(HttpSession::new(Box::new(wire.clone())).into(), wire)
    }
}

impl Exchange {
    fn session(&mut self) -> Result<&mut Session, Refusal> {
        self.session.as_mut().ok_or_else(|| Refusal::upstream_failed("The exchange has ended."))
    }

    /// Queues the request's head, whose URI is a path, and gives the place for its body.
    /// `length` is `None` if it is not known.
    pub async fn start(
        &mut self,
        origin: &Origin,
        mut head: http::request::Parts,
        length: Option<u64>,
    ) -> Result<BodyWriter, Refusal> {
        let malformed = || Refusal::new(Code::BadRequest, "HTTP cannot carry this URL.");
        match self.session()? {
            Session::H1(session, wire) => {
                let mut headers = HeaderMap::with_capacity(head.headers.len() + 2);
                // Some servers read `Host` only in first place.
                headers.insert(HOST, origin.authority().try_into().map_err(|_| malformed())?);
                headers.extend(head.headers);
                if length.is_none() {
                    headers.insert(TRANSFER_ENCODING, http::HeaderValue::from_static("chunked"));
                }
                head.headers = headers;
                wire.cork();
                session
                    .write_request_header(Box::new(head.into()))
                    .await
                    .map_err(|_| malformed())?;
                let writer = if length.is_none() { BodyWriter::h1_chunked } else { BodyWriter::h1 };
                Ok(writer(wire.clone()))
            }
            Session::H2(session) => {
                let target = head.uri.path_and_query().cloned().ok_or_else(malformed)?;
                let uri =
                    Uri::builder().scheme(origin.scheme.as_str()).authority(origin.authority());
                head.uri = uri.path_and_query(target).build().map_err(|_| malformed())?;
                let is_empty = length == Some(0);
                session.write_request_header(Box::new(head.into()), is_empty).map_err(|_| {
                    Refusal::new(Code::Unreachable, format!("{origin} closed the connection."))
                })?;
                let body = if is_empty { None } else { session.take_request_body_writer() };
                Ok(body.map_or_else(BodyWriter::closed, BodyWriter::h2))
            }
        }
    }

    /// The next head, which may be an interim one. Safe to cancel.
    pub async fn head(&mut self) -> Result<http::response::Parts, Refusal> {
        let head = match self.session()? {
            Session::H1(session, _) => {
                session.read_response().await.map_err(broken)?;
                session.resp_header()
            }
            Session::H2(session) => {
                session.read_response_header().await.map_err(broken)?;
                session.response_header()
            }
        };
        let head =
            head.ok_or_else(|| Refusal::upstream_failed("The upstream sent no response."))?;
        Ok(head.as_owned_parts())
    }

    /// Whether the head was all of the response.
    pub fn is_over(&mut self) -> bool {
        match &mut self.session {
            Some(Session::H1(session, _)) => session.is_body_done(),
            Some(Session::H2(session)) => session.response_finished(),
            None => true,
        }
    }

    pub fn is_h2(&self) -> bool {
        matches!(self.session, Some(Session::H2(_)))
    }

    /// The next piece of the body, or `None` at its clean end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        match self.session()? {
            Session::H1(session, _) => session.read_body_bytes().await.map_err(broken),
            Session::H2(session) => session.read_response_body().await.map_err(broken),
        }
    }

    /// Pingora does not pass on HTTP/1's.
    pub async fn trailers(&mut self) -> Result<Option<HeaderMap>, Refusal> {
        match self.session()? {
            Session::H1(..) => Ok(None),
            Session::H2(session) => session.read_trailers().await.map_err(broken),
        }
    }

    /// The connection itself, after a 101.
    pub fn upgraded(&mut self) -> Option<Wire> {
        let Some(Session::H1(session, wire)) = &mut self.session else { return None };
        // The first read gives whatever came with the head.
        if let Some(Ok(Some(early))) = session.read_body_bytes().now_or_never() {
            wire.unread(early);
        }
        Some(wire.clone())
    }

    /// Keeps an HTTP/1 connection for another request. Both messages must have ended.
    pub fn reuse(&mut self) {
        let is_h1 = |session: &mut Session| matches!(session, Session::H1(..));
        if let Some(Session::H1(mut session, wire)) = self.session.take_if(is_h1) {
            session.respect_keepalive();
            if let Some(Some(_)) = session.reuse().now_or_never() {
                self.pool.http1.keep(self.key.0, wire);
            }
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        // However its stream ended, an HTTP/2 connection goes on.
        if let Some(Session::H2(session)) = self.session.take()
            && tokio::runtime::Handle::try_current().is_ok()
        {
            self.pool.http2.release_http_session(*session, &self.key, Some(IDLE_H2));
        }
    }
}

/// Pingora's own words may quote the response, secrets and all.
#[expect(clippy::boxed_local, reason = "Pingora's errors come boxed")]
fn broken(error: Box<pingora_core::Error>) -> Refusal {
    use pingora_core::ErrorType::{ConnectionClosed, H2Error, ReadError};
    Refusal::upstream_failed(match error.etype() {
        ConnectionClosed | ReadError | H2Error => {
            "The upstream broke off before it had answered in full."
        }
        _ => "The upstream's answer is not valid HTTP.",
    })
}

impl Peer for Key {
    fn address(&self) -> &SocketAddr {
        static NONE: SocketAddr = SocketAddr::Inet(std::net::SocketAddr::V4(
            std::net::SocketAddrV4::new(std::net::Ipv4Addr::UNSPECIFIED, 0),
        ));
        &NONE
    }

    fn tls(&self) -> bool {
        false
    }

    fn sni(&self) -> &str {
        ""
    }

    fn reuse_hash(&self) -> u64 {
        self.0
    }

    /// The key covers the addresses, which saves asking the kernel at each call.
    fn matches_fd<V: AsRawFd>(&self, _: V) -> bool {
        true
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
