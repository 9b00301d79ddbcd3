//! An agent's HTTP/2 connection.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::v2::server::{self, H2Accept, HttpSession};
use pingora_core::protocols::{Digest, Stream};

use super::Downstream;
use crate::base::config::Period;
use crate::base::limits::Limits;
use crate::net::wire::Wire;

const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 4 << 20;

pub struct Http2Connection {
    connection: h2::server::Connection<Stream, Bytes>,
    digest: Arc<Digest>,
    idle: Period,
}

pub enum Accepted {
    Request(Box<Http2Request>),
    /// Its target, host or length was malformed, and it has been reset.
    Malformed,
    Closed,
}

pub struct Http2Request {
    session: HttpSession,
    idle: Period,
}

impl Http2Connection {
    pub async fn handshake(wire: Wire, limits: &Limits) -> Option<Self> {
        let mut options = server::default_h2_options();
        options
            .max_concurrent_streams(limits.streams.get())
            .max_header_list_size(u32::try_from(limits.header_bytes.0).unwrap_or(u32::MAX))
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let connection = server::handshake(Box::new(wire), Some(options)).await.ok()?;
        Some(Self { connection, digest: Arc::default(), idle: limits.idle_stream })
    }

    /// Drives the connection until a request comes. Safe to cancel.
    pub async fn accept(&mut self) -> Accepted {
        match HttpSession::from_h2_conn(&mut self.connection, self.digest.clone()).await {
            Ok(Some(H2Accept::Session(session))) => {
                Accepted::Request(Box::new(Http2Request { session, idle: self.idle }))
            }
            Ok(Some(H2Accept::Rejected)) => Accepted::Malformed,
            Ok(None) | Err(_) => Accepted::Closed,
        }
    }

    /// Tells the client to open no more streams.
    pub fn go_away(&mut self) {
        self.connection.graceful_shutdown();
    }

    pub fn poll_closed(&mut self, cx: &mut Context) -> Poll<()> {
        self.connection.poll_closed(cx).map(drop)
    }
}

impl Http2Request {
    pub fn into_downstream(self) -> Downstream {
        Downstream::http2(ServerSession::H2(self.session), self.idle)
    }

    /// Tells the client that the request was not looked at.
    pub fn decline(mut self) {
        self.session.shutdown_with_reason(h2::Reason::REFUSED_STREAM);
    }
}
