//! The reply to one HTTP request: plain JSON, or an event stream once there is need of one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::header::{
    ACCEPT, ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, TRANSFER_ENCODING,
};
use http::{HeaderMap, StatusCode, Version};
use pingora_core::protocols::http::ServerSession;
use pingora_http::ResponseHeader;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use crate::net::mcp::headers::SESSION;
use crate::net::pingora::server;

/// Clients give up on a minute without headers, and proxies on less without bytes.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// Only a stream that has begun can be resumed.
const PRIMING: Duration = Duration::from_secs(1);

pub struct Outlet<'a> {
    pub http: &'a mut ServerSession,
    /// The id of a session that this reply begins.
    pub new_session: Option<String>,
    /// Whether the client takes an event stream.
    pub streams: bool,
    open: bool,
    gone: bool,
    heartbeat: Instant,
    /// Within a session, a client that hangs up may come back, and only a message cancels.
    session: Option<(Arc<Backlog>, CancellationToken)>,
    cancelled: bool,
}

/// What may happen while the door waits for something else.
pub enum Stir {
    Heartbeat,
    HungUp,
    Cancelled,
}

pub fn frame(id: Option<&str>, line: &[u8]) -> Bytes {
    let id = id.map_or([""; 3], |id| ["id: ", id, "\n"]).map(str::as_bytes);
    let [name, id, end] = id;
    [name, id, end, b"event: message\ndata: ", line, b"\n\n"].concat().into()
}

impl<'a> Outlet<'a> {
    pub fn new(http: &'a mut ServerSession) -> Self {
        let mut accepted = http.req_header().headers.get_all(ACCEPT).iter();
        let streams = accepted.any(|a| a.to_str().is_ok_and(|a| a.contains("text/event-stream")));
        Self {
            http,
            new_session: None,
            streams,
            open: false,
            gone: false,
            heartbeat: Instant::now() + HEARTBEAT,
            session: None,
            cancelled: false,
        }
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.http.req_header().headers
    }

    pub fn in_session(&mut self, backlog: Arc<Backlog>, cancelled: CancellationToken) {
        self.heartbeat -= HEARTBEAT - PRIMING;
        self.session = Some((backlog, cancelled));
    }

    /// Whether the client no longer wants an answer.
    pub fn is_abandoned(&self) -> bool {
        self.cancelled || self.gone && self.session.is_none()
    }

    /// Whether anybody would hear an answer that came now.
    pub fn is_heard(&self) -> bool {
        let followed = || self.session.as_ref().is_some_and(|(backlog, _)| backlog.is_followed());
        !self.cancelled && (!self.gone || followed())
    }

    /// Safe to cancel. Pass what it gives to [`Self::heed`].
    pub async fn stirred(&mut self) -> Stir {
        let cancelled = async {
            match &self.session {
                Some((_, cancelled)) if !self.cancelled => cancelled.cancelled().await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            () = cancelled => Stir::Cancelled,
            () = server::hung_up(self.http), if !self.gone => Stir::HungUp,
            () = tokio::time::sleep_until(self.heartbeat), if self.streams => Stir::Heartbeat,
        }
    }

    pub async fn heed(&mut self, stir: Stir) {
        match stir {
            Stir::Heartbeat => self.heartbeat().await,
            Stir::HungUp => self.gone = true,
            Stir::Cancelled => self.cancelled = true,
        }
    }

    /// Opens the stream, or shows that it lives.
    pub async fn heartbeat(&mut self) {
        if self.streams {
            self.open().await;
            self.write(Bytes::from_static(b": waiting\n\n")).await;
        }
    }

    async fn open(&mut self) {
        if !std::mem::replace(&mut self.open, true) {
            self.write_head(StatusCode::OK, None).await;
            if let Some((backlog, _)) = self.session.as_ref().filter(|(backlog, _)| backlog.primed)
            {
                self.write(backlog.push(b"")).await;
            }
        }
    }

    /// Sends a message ahead of the response, if the client takes a stream.
    pub async fn send(&mut self, id: Option<&str>, line: &[u8]) {
        if self.streams {
            self.open().await;
            let kept = self.session.as_ref().map(|(backlog, _)| backlog.push(line));
            self.write(kept.unwrap_or_else(|| frame(id, line))).await;
        }
    }

    pub async fn write(&mut self, event: Bytes) {
        self.heartbeat = Instant::now() + HEARTBEAT;
        self.gone = self.gone || self.http.write_response_body(event, false).await.is_err();
    }

    /// A write to a client that has just left would seem to succeed.
    pub fn look_for_hang_up(&mut self) {
        self.gone = self.gone || server::hung_up(self.http).now_or_never().is_some();
    }

    /// Sends the response, and says whether the client got it.
    pub async fn finish(&mut self, status: StatusCode, line: Bytes) -> bool {
        if self.open {
            self.send(None, &line).await;
            // Within a session, a client may be listening on another connection.
            let heard = self.is_heard();
            self.close().await;
            if let Some((backlog, _)) = self.session.as_ref().filter(|_| !self.gone) {
                backlog.mark_delivered();
            }
            return heard;
        }
        self.write_head(status, Some(line.len())).await;
        self.gone = self.gone || self.http.write_response_body(line, true).await.is_err();
        !self.gone && !self.cancelled
    }

    /// Ends a stream, or answers with only a status if none has begun.
    pub async fn end(&mut self, status: StatusCode) {
        if self.open {
            self.close().await;
        } else {
            self.finish(status, Bytes::new()).await;
        }
    }

    /// Ends a stream.
    pub async fn close(&mut self) {
        self.open().await;
        if self.gone || self.http.finish_body().await.is_err() {
            self.http.set_keepalive(None);
        }
    }

    async fn write_head(&mut self, status: StatusCode, length: Option<usize>) {
        let head = self.head(status, length);
        self.gone = self.gone
            || async { self.http.write_response_header(Box::new(head?)).await }.await.is_err();
        if self.gone {
            self.http.set_keepalive(None);
        }
    }

    fn head(
        &self,
        status: StatusCode,
        length: Option<usize>,
    ) -> pingora_core::Result<ResponseHeader> {
        let mut head = ResponseHeader::build_no_case(status, Some(4))?;
        if let Some(length) = length {
            head.insert_header(CONTENT_LENGTH, length)?;
            if length > 0 {
                head.insert_header(CONTENT_TYPE, "application/json")?;
            }
        } else {
            head.insert_header(CONTENT_TYPE, "text/event-stream")?;
            head.insert_header(CACHE_CONTROL, "no-store")?;
            head.insert_header("x-accel-buffering", "no")?;
            if self.http.req_header().version == Version::HTTP_11 {
                head.insert_header(TRANSFER_ENCODING, "chunked")?;
            }
        }
        if let Some(id) = &self.new_session {
            head.insert_header(SESSION, id)?;
        }
        match status {
            StatusCode::METHOD_NOT_ALLOWED => head.insert_header(ALLOW, "POST")?,
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                head.insert_header(RETRY_AFTER, 1)?;
            }
            _ => {}
        }
        Ok(head)
    }
}
