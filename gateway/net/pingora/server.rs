//! Reading from and writing to the agent, for every door.

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, RETRY_AFTER, TRANSFER_ENCODING,
    WWW_AUTHENTICATE,
};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use pingora_core::protocols::http::ServerSession;
use pingora_http::ResponseHeader;

use crate::base::config::Period;
use crate::model::memory::Reservation;
use crate::model::{Code, Refusal};
use crate::net::body_writer::{BodyWriter, Gone};
use crate::net::headers::lists;
use crate::net::wire::Wire;

/// Reads the rest of the request body, within the reservation's limits.
pub async fn read_body(
    session: &mut ServerSession,
    room: &mut Reservation,
) -> Result<Bytes, Refusal> {
    let mut body = Vec::new();
    while read_more(session, room, &mut body).await? {}
    Ok(body.into())
}

/// Answers with `application/problem+json`.
pub async fn refuse(session: &mut ServerSession, refusal: &Refusal) {
    let mut headers = HeaderMap::new();
    if refusal.code == Code::Unauthenticated {
        headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    refuse_with(session, refusal, refusal.status(), headers).await;
}

/// Resolves when the caller hangs up. The request body must have been read. Safe to cancel.
pub async fn hung_up(session: &mut ServerSession) {
    match wire(session) {
        Some(wire) => wire.closed().await,
        None => drop(session.read_body_or_idle(true).await),
    }
}

pub async fn refuse_with(
    session: &mut ServerSession,
    refusal: &Refusal,
    status: StatusCode,
    mut headers: HeaderMap,
) {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if let Some(seconds) = refusal.retry_after() {
        headers.insert(RETRY_AFTER, seconds.into());
    }
    reply(session, status, headers, refusal.problem(status).into()).await;
}

/// Writes a whole response.
pub async fn reply(
    session: &mut ServerSession,
    status: StatusCode,
    mut headers: HeaderMap,
    body: Bytes,
) {
    let has_body = !body.is_empty() && session.req_header().method != Method::HEAD;
    if !body.is_empty() {
        headers.insert(CONTENT_LENGTH, body.len().into());
    }
    let patience = patience(session);
    let Ok(mut sink) = start_response(session, status, headers, has_body).await else { return };
    if has_body {
        sink.push(body);
    }
    sink.end(None);
    if !matches!(tokio::time::timeout(patience, sink.flush()).await, Ok(Ok(()))) {
        session.set_keepalive(None);
    }
}

/// Queues a response's head, framed for this client, and gives the place for its body.
pub async fn start_response(
    session: &mut ServerSession,
    status: StatusCode,
    mut headers: HeaderMap,
    has_body: bool,
) -> Result<BodyWriter, Gone> {
    let request = session.req_header();
    let may_have_body =
        request.method != Method::HEAD && !matches!(status.as_u16(), 101 | 204 | 304);
    if may_have_body && !has_body {
        headers.insert(CONTENT_LENGTH, 0.into());
    }
    let chunked =
        has_body && request.version == Version::HTTP_11 && !headers.contains_key(CONTENT_LENGTH);
    if chunked {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    let head = head(status, headers);
    if let ServerSession::H2(session) = session {
        session.write_response_header(head, !has_body).map_err(|_| Gone)?;
        let body = if has_body { session.take_response_body_writer() } else { None };
        return Ok(body.map_or_else(BodyWriter::closed, BodyWriter::h2));
    }
    let wire = wire(session).ok_or(Gone)?;
    wire.cork();
    session.write_response_header(head).await.map_err(|_| Gone)?;
    Ok(BodyWriter::h1(wire, chunked))
}

/// Sends a 1xx response. Pingora can do so only over HTTP/1.1.
pub async fn inform(session: &mut ServerSession, status: StatusCode, headers: HeaderMap) {
    if session.req_header().version == Version::HTTP_11 {
        session.set_close_on_response_before_downstream_finish(false);
        let sent = session.write_response_header(head(status, headers));
        let _ = tokio::time::timeout(Duration::from_secs(10), sent).await;
        session.set_close_on_response_before_downstream_finish(true);
    }
}

/// Adds the next piece of the request body to `body`. Gives false at its end.
pub async fn read_more(
    session: &mut ServerSession,
    room: &mut Reservation,
    body: &mut Vec<u8>,
) -> Result<bool, Refusal> {
    invite_body(session).await;
    let patience = Period(patience(session));
    let chunk =
        tokio::time::timeout(patience.0, session.read_request_body()).await.map_err(|_| {
            let reason = format!("The body stalled for {patience} (limits.idle_stream).");
            Refusal::new(Code::RequestTimeout, reason)
        })?;
    let Some(chunk) = chunk.map_err(|_| broken_body(session))? else { return Ok(false) };
    room.grow(chunk.len())?;
    body.extend_from_slice(&chunk);
    Ok(true)
}

/// Answers `Expect: 100-continue`, once.
pub async fn invite_body(session: &mut ServerSession) {
    if session.response_written().is_none()
        && lists(&session.req_header().headers, EXPECT, "100-continue")
    {
        inform(session, StatusCode::CONTINUE, HeaderMap::new()).await;
    }
}

/// Nothing that follows a broken body can be trusted to be a request.
pub fn broken_body(session: &mut ServerSession) -> Refusal {
    session.set_keepalive(None);
    Refusal::new(Code::BadRequest, "The request's body is misframed or was cut short.")
}

/// The connection under an HTTP/1 session.
pub fn wire(session: &ServerSession) -> Option<Wire> {
    session.stream().and_then(Wire::of)
}

/// Each session is given `limits.idle_stream` as its write timeout.
fn patience(session: &ServerSession) -> Duration {
    session.get_write_timeout().unwrap_or(Duration::MAX)
}

fn head(status: StatusCode, headers: HeaderMap) -> Box<ResponseHeader> {
    let (mut head, ()) = http::Response::new(()).into_parts();
    (head.status, head.headers) = (status, headers);
    Box::new(head.into())
}
