//! One request of an agent's and its response, in HTTP/1 or HTTP/2.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{
    CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, RETRY_AFTER, TRANSFER_ENCODING,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::v1::server::HttpSession;
use pingora_http::ResponseHeader;
use tokio::time::timeout;

use crate::base::config::Period;
use crate::model::ErrorShape;
use crate::model::call::ModelApi;
use crate::model::call::aws::ErrorFormat;
use crate::model::memory::Reservation;
use crate::model::{Code, Refusal};
use crate::net::body_writer::{BodyWriter, Gone};
use crate::net::headers::{content_length, has_odd_transfer_coding, lists};
use crate::net::wire::Wire;

const INTERIM_TIMEOUT: Duration = Duration::from_secs(10);
/// The SDKs of OpenAI and Anthropic repeat a call after any 5xx, unless this says not to.
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

pub struct Downstream {
    session: ServerSession,
    /// The connection under an HTTP/1 request.
    wire: Option<Wire>,
    /// `limits.idle_stream`.
    idle: Period,
    /// Set by the door if this is a prompt, whose refusal then takes that API's shape.
    pub model_api: Option<ModelApi>,
    /// How its client expects a refusal, if that is known from where it is addressed.
    pub error_shape: Option<ErrorShape>,
    /// Added to whichever response is sent.
    pub more_headers: Option<Box<HeaderMap>>,
    reason_phrase: Option<String>,
}

impl Downstream {
    /// Reads an HTTP/1 request whose whole `head` has been taken from `wire`.
    pub async fn parse(wire: &Wire, head: BytesMut, idle: Period) -> Result<Self, Refusal> {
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
        session.set_write_timeout(Some(idle.0));

        let request = session.req_header();
        // Pingora has dropped a length that stood beside a transfer coding.
        let had_length = || {
            let mut head = session.get_headers_raw_bytes().to_vec();
            head.make_ascii_lowercase();
            memchr::memmem::find(&head, b"\ncontent-length:").is_some()
        };
        let headers = &request.headers;
        if has_odd_transfer_coding(headers)
            || (headers.contains_key(TRANSFER_ENCODING) && had_length())
            || (headers.contains_key(CONTENT_LENGTH) && content_length(headers).is_none())
        {
            return Err(malformed("The body must have one Content-Length, or be only chunked."));
        }
        if request.version == Version::HTTP_10 && request.method == Method::CONNECT {
            // Such a client still answers a challenge on the same connection.
            session.set_server_keepalive(Some(0));
        }
        Ok(Self {
            session: ServerSession::H1(session),
            wire: Some(wire.clone()),
            idle,
            model_api: None,
            error_shape: None,
            more_headers: None,
            reason_phrase: None,
        })
    }

    pub(super) fn http2(mut session: ServerSession, idle: Period) -> Self {
        session.set_write_timeout(Some(idle.0));
        Self {
            session,
            wire: None,
            idle,
            model_api: None,
            error_shape: None,
            more_headers: None,
            reason_phrase: None,
        }
    }

    pub fn request(&self) -> &Parts {
        self.session.req_header()
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.request().headers
    }

    /// The request's target as it was sent.
    pub fn raw_target(&self) -> &[u8] {
        self.session.req_header().raw_path()
    }

    pub fn remove_header(&mut self, name: &HeaderName) {
        self.session.req_header_mut().remove_header(name);
    }

    /// `None` over HTTP/2.
    pub fn wire(&self) -> Option<&Wire> {
        self.wire.as_ref()
    }

    /// How long the agent may stall a read or a write.
    pub fn idle_limit(&self) -> Duration {
        self.idle.0
    }

    /// Tells an HTTP/1 client, in the coming response, not to send another request here.
    pub fn close_after_response(&mut self) {
        self.session.set_keepalive(None);
    }

    /// Says whether the HTTP/1 connection can take another request.
    pub async fn finish(self) -> bool {
        let answered =
            self.session.response_written().is_some_and(|head| head.status.as_u16() >= 200);
        let (ServerSession::H1(mut session), Some(wire)) = (self.session, self.wire) else {
            return false;
        };
        if !answered || !session.will_keepalive() || !session.is_body_done() {
            return false;
        }
        let Ok(Some(stream)) = session.reuse().await else { return false };
        if let (_, Some(read_ahead)) = stream.into_parts() {
            wire.unread(read_ahead.freeze());
        }
        true
    }

    pub fn is_body_done(&mut self) -> bool {
        self.session.is_body_done()
    }

    /// Answers `Expect: 100-continue`, once.
    pub async fn invite_body(&mut self) {
        if self.session.response_written().is_none()
            && lists(self.headers(), EXPECT, "100-continue")
        {
            Box::pin(self.inform(StatusCode::CONTINUE, HeaderMap::new())).await;
        }
    }

    /// The next piece of the request's body, or `None` at its end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        self.session.read_request_body().await.map_err(|_| {
            // Nothing that follows a broken body can be trusted to be a request.
            self.session.set_keepalive(None);
            Refusal::new(Code::BadRequest, "The request's body is misframed or was cut short.")
        })
    }

    /// Adds the next piece of the request's body to `body`. Gives false at its end.
    pub async fn read_more(
        &mut self,
        memory: &mut Reservation,
        body: &mut Vec<u8>,
    ) -> Result<bool, Refusal> {
        self.invite_body().await;
        let idle = self.idle;
        let chunk = timeout(idle.0, self.chunk()).await.map_err(|_| {
            let reason = format!("The body stalled for {idle} (limits.idle_stream).");
            Refusal::new(Code::RequestTimeout, reason)
        })?;
        let Some(chunk) = chunk? else { return Ok(false) };
        memory.grow(chunk.len())?;
        body.extend_from_slice(&chunk);
        Ok(true)
    }

    /// Reads the rest of the request's body, within the reservation's limits.
    pub async fn read_body(&mut self, memory: &mut Reservation) -> Result<Bytes, Refusal> {
        let mut body = Vec::new();
        while self.read_more(memory, &mut body).await? {}
        Ok(body.into())
    }

    pub async fn discard_body(&mut self) {
        let _ = timeout(self.idle.0, self.session.drain_request_body()).await;
    }

    /// Resolves when the caller hangs up. The request's body must have been read. Safe to cancel.
    ///
    /// Once an HTTP/2 response has begun, that shows only on its [`BodyWriter`].
    pub async fn hung_up(&mut self) {
        match &self.wire {
            Some(wire) => wire.closed().await,
            None => drop(self.session.read_body_or_idle(true).await),
        }
    }

    /// Sends a 1xx response. Pingora can do so only over HTTP/1.1.
    pub async fn inform(&mut self, status: StatusCode, headers: HeaderMap) {
        if self.request().version == Version::HTTP_11 {
            self.session.set_close_on_response_before_downstream_finish(false);
            let sent = self.session.write_response_header(head(status, headers));
            let _ = timeout(INTERIM_TIMEOUT, sent).await;
            self.session.set_close_on_response_before_downstream_finish(true);
        }
    }

    /// Queues the head of a response that has a body, and gives the place for that.
    pub async fn start_response(
        &mut self,
        status: StatusCode,
        mut headers: HeaderMap,
    ) -> Result<BodyWriter, Gone> {
        headers.extend(self.more_headers.take().into_iter().flat_map(|more| *more));
        let chunked =
            self.request().version == Version::HTTP_11 && !headers.contains_key(CONTENT_LENGTH);
        if chunked {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if let ServerSession::H2(session) = &mut self.session {
            session.write_response_header(head(status, headers), false).map_err(|_| Gone)?;
            return Ok(session
                .take_response_body_writer()
                .map_or_else(BodyWriter::closed, BodyWriter::h2));
        }
        let wire = self.queue_h1_head(status, headers).await?;
        Ok(if chunked { BodyWriter::h1_chunked(wire) } else { BodyWriter::h1(wire) })
    }

    /// The same for a response that is only a head. Flushing the writer sends it.
    pub async fn start_empty_response(
        &mut self,
        status: StatusCode,
        mut headers: HeaderMap,
    ) -> Result<BodyWriter, Gone> {
        headers.extend(self.more_headers.take().into_iter().flat_map(|more| *more));
        if self.request().method != Method::HEAD && !matches!(status.as_u16(), 101 | 204 | 304) {
            headers.insert(CONTENT_LENGTH, 0.into());
        }
        if let ServerSession::H2(session) = &mut self.session {
            session.write_response_header(head(status, headers), true).map_err(|_| Gone)?;
            return Ok(BodyWriter::closed());
        }
        self.queue_h1_head(status, headers).await.map(BodyWriter::h1)
    }

    async fn queue_h1_head(
        &mut self,
        status: StatusCode,
        headers: HeaderMap,
    ) -> Result<Wire, Gone> {
        let wire = self.wire.clone().ok_or(Gone)?;
        wire.cork();
        let mut head = head(status, headers);
        head.set_reason_phrase(self.reason_phrase.take().as_deref()).map_err(|_| Gone)?;
        self.session.write_response_header(head).await.map_err(|_| Gone)?;
        Ok(wire)
    }

    /// Writes a whole response, and says whether that worked.
    pub async fn reply(&mut self, status: StatusCode, mut headers: HeaderMap, body: Bytes) -> bool {
        if !body.is_empty() {
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        let idle = self.idle.0;
        let written = async {
            let mut writer;
            if body.is_empty() || self.request().method == Method::HEAD {
                writer = self.start_empty_response(status, headers).await?;
            } else {
                writer = self.start_response(status, headers).await?;
                writer.push(body);
            }
            writer.end(None);
            writer.flush_within(idle).await
        };
        let written = written.await.is_ok();
        if !written {
            self.close_after_response();
        }
        written
    }

    /// Answers with `application/problem+json`, or as the API that was asked would.
    pub async fn refuse(&mut self, refusal: &Refusal, status: StatusCode, mut headers: HeaderMap) {
        let client = self.headers().get(http::header::USER_AGENT).and_then(|it| it.to_str().ok());
        let shape = match self.error_shape.or(self.model_api.map(ErrorShape::Model)) {
            Some(shape) => shape,
            // Yarn and pnpm name npm too.
            None if client.is_some_and(|it| it.contains("npm/")) => ErrorShape::Text,
            None => ErrorShape::Object,
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(shape.media_type()));
        // Of a refused discovery, kubectl prints only warnings.
        if shape == ErrorShape::Kubernetes
            && ["/api", "/apis"].iter().any(|end| self.request().uri.path().ends_with(end))
        {
            let warning =
                HeaderValue::try_from(format!("299 - {:?}", reason_phrase(status, refusal)));
            headers.extend(warning.map(|it| (http::header::WARNING, it)));
        }
        if shape == ErrorShape::Aws(ErrorFormat::Cbor) {
            headers.insert("smithy-protocol", HeaderValue::from_static("rpc-v2-cbor"));
        }
        self.reason_phrase = Some(reason_phrase(status, refusal));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        if let Some(seconds) = refusal.retry_after() {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if refusal.may_have_been_sent() {
            headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
        }
        Box::pin(self.reply(status, headers, refusal.problem(status, shape).into())).await;
    }
}

fn head(status: StatusCode, headers: HeaderMap) -> Box<ResponseHeader> {
    let (mut head, ()) = http::Response::new(()).into_parts();
    head.status = status;
    head.headers = headers;
    Box::new(head.into())
}

/// twine, pip and apt show the status line, and nothing of the body.
fn reason_phrase(status: StatusCode, refusal: &Refusal) -> String {
    const MAX_LENGTH: usize = 600;
    let phrase =
        format!("{} - {}", status.canonical_reason().unwrap_or_default(), refusal.message());
    phrase.chars().take(MAX_LENGTH).map(|c| if c.is_ascii_graphic() { c } else { ' ' }).collect()
}
