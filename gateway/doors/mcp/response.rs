//! The reply to one HTTP request: plain JSON, or an event stream once there is need of one.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::header::{ACCEPT, ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::request::refusal_error;
use crate::model::Refusal;
use crate::model::memory::Reservation;
use crate::net::body_writer::{BodyWriter, Gone};
use crate::net::mcp::envelope::Response;
use crate::net::mcp::headers::SESSION;
use crate::net::pingora::Downstream;

/// Clients give up on a minute without headers, and proxies on less without bytes.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// Only a stream that has begun can be resumed, so within a session one begins this early.
const FIRST_HEARTBEAT_IN_SESSION: Duration = Duration::from_secs(1);

pub struct ResponseWriter<'a> {
    /// Room for the copy of a large request that goes to the server, until it has gone.
    pub outgoing: Option<Reservation>,
    sink: Sink<'a>,
    /// The id of a session that this reply begins.
    pub new_session: Option<String>,
    /// Whether the client takes an event stream.
    pub streams: bool,
    stream: Option<BodyWriter>,
    gone: bool,
    heartbeat: Instant,
    session: Option<Resumption>,
    cancelled: bool,
}

enum Sink<'a> {
    Agent(&'a mut Downstream),
    /// One server's part of a stream at `/mcp`. It takes whole messages.
    Branch(mpsc::Sender<Bytes>),
}

/// Within a session, a client that hangs up may come back, and only a message cancels.
struct Resumption {
    backlog: Arc<Backlog>,
    cancelled: CancellationToken,
}

/// What may happen while the door waits for something else.
pub enum ClientEvent {
    Heartbeat,
    HungUp,
    Cancelled,
}

pub fn frame(id: Option<&str>, line: &[u8]) -> Bytes {
    let id = id.map(|id| format!("id: {id}\n")).unwrap_or_default();
    [id.as_bytes(), b"event: message\ndata: ", line, b"\n\n"].concat().into()
}

impl<'a> ResponseWriter<'a> {
    pub fn new(agent: &'a mut Downstream) -> Self {
        let mut accepted = agent.headers().get_all(ACCEPT).iter();
        let streams = accepted.any(|a| a.to_str().is_ok_and(|a| a.contains("text/event-stream")));
        Self::to(Sink::Agent(agent), streams)
    }

    pub fn branch(messages: mpsc::Sender<Bytes>) -> Self {
        Self::to(Sink::Branch(messages), true)
    }

    fn to(sink: Sink<'a>, streams: bool) -> Self {
        Self {
            sink,
            outgoing: None,
            new_session: None,
            streams,
            stream: None,
            gone: false,
            heartbeat: Instant::now() + HEARTBEAT,
            session: None,
            cancelled: false,
        }
    }

    /// The request's.
    pub fn headers(&self) -> &HeaderMap {
        static NONE: LazyLock<HeaderMap> = LazyLock::new(HeaderMap::new);
        if let Sink::Agent(agent) = &self.sink { agent.headers() } else { &NONE }
    }

    pub fn in_session(&mut self, backlog: Arc<Backlog>, cancelled: CancellationToken) {
        self.heartbeat -= HEARTBEAT - FIRST_HEARTBEAT_IN_SESSION;
        self.session = Some(Resumption { backlog, cancelled });
    }

    fn backlog(&self) -> Option<&Backlog> {
        self.session.as_ref().map(|session| &*session.backlog)
    }

    /// Whether the client no longer wants an answer.
    pub fn is_abandoned(&self) -> bool {
        self.cancelled || self.gone && self.session.is_none()
    }

    /// Whether anybody would hear an answer that came now.
    pub fn is_heard(&self) -> bool {
        !self.cancelled && (!self.gone || self.backlog().is_some_and(Backlog::is_followed))
    }

    /// Safe to cancel. Pass what it gives to [`Self::handle`].
    pub async fn next_event(&mut self) -> ClientEvent {
        let cancelled = async {
            match &self.session {
                Some(session) if !self.cancelled => session.cancelled.cancelled().await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            () = cancelled => ClientEvent::Cancelled,
            () = hung_up(&mut self.sink, &mut self.stream), if !self.gone => ClientEvent::HungUp,
            () = tokio::time::sleep_until(self.heartbeat), if self.streams => ClientEvent::Heartbeat,
        }
    }

    pub async fn handle(&mut self, event: ClientEvent) {
        match event {
            ClientEvent::Heartbeat => self.heartbeat().await,
            ClientEvent::HungUp => self.gone = true,
            ClientEvent::Cancelled => self.cancelled = true,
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
        if self.stream.is_some() {
            return;
        }
        let mut headers = self.response_headers(StatusCode::OK);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        let Sink::Agent(agent) = &mut self.sink else { return };
        let started = agent.start_response(StatusCode::OK, headers).await;
        self.gone |= started.is_err();
        self.stream = Some(started.unwrap_or_else(|Gone| BodyWriter::closed()));
        if let Some(backlog) = self.backlog().filter(|backlog| backlog.primed) {
            self.write(backlog.push(b"")).await;
        }
    }

    /// Sends a message ahead of the response, if the client takes a stream.
    pub async fn send(&mut self, id: Option<&str>, line: &[u8]) {
        if let Sink::Branch(messages) = &self.sink {
            self.gone |= messages.send(Bytes::copy_from_slice(line)).await.is_err();
        } else if self.streams {
            self.open().await;
            let kept = self.backlog().map(|backlog| backlog.push(line));
            self.write(kept.unwrap_or_else(|| frame(id, line))).await;
        }
    }

    /// Adds an event to the open stream.
    pub async fn write(&mut self, event: Bytes) {
        self.heartbeat = Instant::now() + HEARTBEAT;
        if let (Some(stream), Sink::Agent(agent), false) = (&mut self.stream, &self.sink, self.gone)
        {
            stream.push(event);
            self.gone = stream.flush_within(agent.idle_limit()).await.is_err();
        }
    }

    /// A write to a client that has just left or cancelled would seem to succeed.
    pub fn look_for_hang_up(&mut self) {
        self.cancelled |= self.session.as_ref().is_some_and(|it| it.cancelled.is_cancelled());
        self.gone = self.gone || hung_up(&mut self.sink, &mut self.stream).now_or_never().is_some();
    }

    /// Sends the response, and says whether the client got it.
    pub async fn finish(&mut self, status: StatusCode, line: Bytes) -> bool {
        if self.stream.is_some() {
            return Box::pin(self.finish_stream(&line)).await;
        }
        let mut headers = self.response_headers(status);
        if !line.is_empty() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        self.gone = self.gone
            || match &mut self.sink {
                Sink::Agent(agent) => !agent.reply(status, headers, line).await,
                Sink::Branch(messages) => messages.send(line).await.is_err(),
            };
        !self.gone && !self.cancelled
    }

    async fn finish_stream(&mut self, line: &[u8]) -> bool {
        self.send(None, line).await;
        // Within a session, a client may be listening on another connection.
        let heard = self.is_heard();
        self.close().await;
        if let Some(backlog) = self.backlog().filter(|_| !self.gone) {
            backlog.mark_delivered();
        }
        heard
    }

    /// Answers a message that has no response of its own.
    pub async fn acknowledge(&mut self, sent: Result<(), Refusal>) {
        match sent {
            Ok(()) => self.finish(StatusCode::ACCEPTED, Bytes::new()).await,
            Err(refusal) => {
                let response = Response::new(RawValue::NULL, Err(refusal_error(&refusal)));
                self.finish(refusal.status(), response.line().into()).await
            }
        };
    }

    /// Ends a stream, or answers with only a status if none has begun.
    pub async fn end(&mut self, status: StatusCode) {
        if self.stream.is_some() {
            self.close().await;
        } else {
            self.finish(status, Bytes::new()).await;
        }
    }

    /// Ends a stream.
    pub async fn close(&mut self) {
        self.open().await;
        let Sink::Agent(agent) = &mut self.sink else { return };
        let Some(stream) = self.stream.as_mut().filter(|_| !self.gone) else {
            return agent.close_after_response();
        };
        stream.end(None);
        if stream.flush_within(agent.idle_limit()).await.is_err() {
            agent.close_after_response();
        }
    }

    fn response_headers(&self, status: StatusCode) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(4);
        let session = self.new_session.as_ref().and_then(|id| HeaderValue::try_from(id).ok());
        headers.extend(session.map(|id| (SESSION, id)));
        match status {
            StatusCode::METHOD_NOT_ALLOWED => {
                headers.insert(ALLOW, HeaderValue::from_static("POST"))
            }
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                headers.insert(RETRY_AFTER, 1.into())
            }
            _ => None,
        };
        headers
    }
}

async fn hung_up(sink: &mut Sink<'_>, stream: &mut Option<BodyWriter>) {
    match (sink, stream) {
        (Sink::Branch(messages), _) => messages.closed().await,
        (Sink::Agent(agent), Some(stream)) if agent.wire().is_none() => {
            let Gone = stream.cancelled().await;
        }
        (Sink::Agent(agent), _) => agent.hung_up().await,
    }
}
