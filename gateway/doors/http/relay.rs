//! Carries a permitted call upstream and its answer back, and records what became of it.

use std::future::pending;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use http::header::{CONNECTION, SEC_WEBSOCKET_KEY, UPGRADE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use pingora_core::protocols::http::ServerSession;

use super::request;
use super::upload::Upload;
use crate::doors::listener::router::{Doors, Visit};
use crate::model::{Body, Call, Captured, Code, Ending, HttpCall, Outcome, Refusal, Reply};
use crate::net::activity::{Activity, no_answer, stalled};
use crate::net::body_writer::{BodyWriter, Gone};
use crate::net::headers::{content_length, is_grpc};
use crate::net::pingora::server::{self, hung_up};
use crate::pipeline::Permit;
use crate::pipeline::recorder::Kept;
use crate::upstream::dial::Versions;
use crate::upstream::pool::{Exchange, failed};
use crate::upstream::{Answer, Failure, Outgoing, Warrant};

struct Relay<'a> {
    doors: &'a Doors,
    permit: &'a Permit,
    activity: Activity,
    /// Whether the caller has gone. An approved call carries on without it.
    left: AtomicBool,
}

impl Doors {
    pub async fn relay(&self, mut visit: Visit<'_>, permit: Permit) {
        let Call::Http(call) = &**permit.call() else { return };
        let (activity, left) = (Activity::new(), AtomicBool::new(false));
        let relay = Relay { doors: self, permit: &permit, activity, left };
        let mut sent = None;
        match relay.run(visit.session, call, &mut sent).await {
            Ok(outcome) => permit.finish(Outcome { sent, ..outcome }),
            Err(failure) => {
                let Failure { ending, refusal } = failure;
                let refusal = refusal.recorded(permit.record());
                let outcome = Outcome::unanswered(ending, &refusal.reason);
                permit.finish(Outcome { sent, ..outcome });
                visit.refuse(&refusal).await;
            }
        }
    }
}

impl Relay<'_> {
    /// Fails if the agent has yet to be answered.
    async fn run(
        &self,
        session: &mut ServerSession,
        call: &HttpCall,
        sent: &mut Option<Captured>,
    ) -> Result<Outcome, Failure> {
        let (gateway, upstreams) = (&self.doors.gateway, &self.doors.upstreams);
        let mut revoked = pin!(self.permit.revoked());
        let (request, headers) = outgoing(self.permit, call, &session.req_header().headers);
        let (mut exchange, sink) = tokio::select! {
            biased;
            refusal = &mut revoked => Err(refusal),
            opened = upstreams.open(&request, headers) => opened,
        }
        .map_err(Failure::unsent)?;

        let mut upload = Upload::new(gateway, self.permit, call, sink);
        let answered = async {
            let head = tokio::select! {
                biased;
                head = self.head(session, &mut upload, &mut exchange) => head,
                refusal = &mut revoked => Err(refusal),
            };
            let head = head.map_err(|refusal| Failure { ending: Ending::Unknown, refusal })?;
            if head.status == StatusCode::SWITCHING_PROTOCOLS {
                let upgraded = exchange.upgraded().filter(|_| call.websocket);
                let unasked = || Failure::cut(failed("The upstream switched protocols unasked."));
                let upstream = upgraded.ok_or_else(unasked)?;
                let carried = self.doors.websocket(session, self.permit, head.headers, upstream);
                return Ok(Box::pin(carried).await);
            }
            let Parts { status, mut headers, .. } = head;
            let answer =
                upstreams.answer(&request, exchange, status, &mut headers).map_err(Failure::cut)?;
            Ok(self.body(session, &mut upload, status, headers, answer, revoked).await)
        };
        let answered = answered.await;
        *sent = upload.finish();
        answered
    }

    /// Sends the request until the final head comes, passing on interim ones.
    async fn head(
        &self,
        session: &mut ServerSession,
        upload: &mut Upload<'_>,
        exchange: &mut Exchange,
    ) -> Result<Parts, Refusal> {
        let limit = self.doors.gateway.config.limits.first_byte;
        loop {
            let mut head = tokio::select! {
                biased;
                refusal = self.attend(session, upload, true) => return Err(refusal),
                head = exchange.head() => head?,
                () = self.activity.quiet_for(limit.0) => return Err(no_answer(limit)),
            };
            match head.status.as_u16() {
                // The gateway has already invited the body.
                100 => {}
                102..200 => {
                    self.doors.upstreams.screen(&mut head.headers);
                    server::inform(session, head.status, head.headers).await;
                }
                _ => return Ok(head),
            }
        }
    }

    /// Sends the request's body and then watches the caller. Resolves only to stop the call.
    async fn attend(
        &self,
        session: &mut ServerSession,
        upload: &mut Upload<'_>,
        watch: bool,
    ) -> Refusal {
        if let Err(refusal) = upload.run(session, &self.activity).await {
            return refusal;
        }
        if watch {
            hung_up(session).await;
            if let Err(refusal) = self.leave() {
                return refusal;
            }
        }
        pending().await
    }

    fn leave(&self) -> Result<(), Refusal> {
        self.left.store(true, Relaxed);
        match self.permit.hold() {
            Some(_) => Ok(()),
            None => Err(Refusal::new(Code::BadRequest, "The caller hung up.")),
        }
    }

    /// Passes the response on while the request's body, if any is left, still goes the other way.
    async fn body(
        &self,
        session: &mut ServerSession,
        upload: &mut Upload<'_>,
        status: StatusCode,
        headers: HeaderMap,
        mut answer: Answer,
        revoked: impl Future<Output = Refusal>,
    ) -> Outcome {
        self.activity.note();
        let gateway = &self.doors.gateway;
        let kept = Kept::text(gateway, self.permit, &headers);
        let mut kept = if self.permit.hold().is_some() { kept.whole() } else { kept };
        let length = if answer.has_body() { content_length(&headers) } else { Some(0) };
        self.doors.close_if_stopping(session);
        let sink = server::start_response(session, status, headers.clone(), answer.has_body());
        let mut sink = sink.await.unwrap_or_else(|Gone| {
            self.left.store(true, Relaxed);
            BodyWriter::closed()
        });
        // From here on, an HTTP/2 caller's leaving shows on the sink.
        let (watch, limit) = (!session.is_http2(), gateway.config.limits.idle_stream);
        let carried = tokio::select! {
            biased;
            refusal = revoked => Err(refusal),
            carried = self.download(&mut answer, &mut sink, &mut kept, length) => carried,
            refusal = self.attend(session, upload, watch) => Err(refusal),
            () = self.activity.quiet_for(limit.0) => Err(stalled(limit)),
        };
        let delivered = carried.is_ok() && !self.left.load(Relaxed);
        if !delivered {
            sink.abort();
            session.set_keepalive(None);
        }
        if carried.is_ok() && upload.is_sent() {
            answer.exchange.reuse();
        }
        Outcome {
            ending: if carried.is_ok() { Ending::Completed } else { Ending::Aborted },
            detail: carried.err().map(|refusal| refusal.reason.clone()),
            sent: None,
            reply: Some(Reply { status: status.as_u16(), headers, body: kept.finish() }),
            delivered,
        }
    }

    async fn download(
        &self,
        answer: &mut Answer,
        sink: &mut BodyWriter,
        kept: &mut Kept<'_>,
        length: Option<u64>,
    ) -> Result<(), Refusal> {
        let (has_body, mut count) = (answer.has_body(), 0);
        loop {
            // The last bytes wait for the clean end, since the client takes them for it.
            let may_flush = length != Some(count);
            if may_flush && sink.is_full() {
                self.flush(sink).await?;
            }
            let mut next = pin!(answer.chunk());
            // Whatever has already come goes out in one write.
            let chunk = match futures::poll!(&mut next) {
                Poll::Ready(chunk) => chunk,
                Poll::Pending => {
                    if may_flush {
                        self.flush(sink).await?;
                    }
                    tokio::select! {
                        biased;
                        chunk = &mut next => chunk,
                        Gone = sink.cancelled() => {
                            self.abandon(sink)?;
                            continue;
                        }
                    }
                }
            };
            self.activity.note();
            let Some(chunk) = chunk? else { break };
            self.permit.release(chunk.len()).await?;
            count += chunk.len() as u64;
            kept.push(&chunk);
            sink.push(chunk);
            if self.left.load(Relaxed) && count > self.doors.gateway.config.limits.body.0 as u64 {
                return Err(failed("The caller hung up, and the answer is over limits.body."));
            }
        }
        let mut trailers = if has_body { answer.exchange.trailers().await? } else { None };
        if let Some(trailers) = &mut trailers {
            self.doors.upstreams.screen(trailers);
        }
        sink.end(trailers);
        if sink.flush().await.is_err() {
            self.left.store(true, Relaxed);
        }
        Ok(())
    }

    async fn flush(&self, sink: &mut BodyWriter) -> Result<(), Refusal> {
        if self.left.load(Relaxed) || sink.flush().await.is_err() {
            self.abandon(sink)?;
        }
        Ok(())
    }

    fn abandon(&self, sink: &mut BodyWriter) -> Result<(), Refusal> {
        *sink = BodyWriter::closed();
        self.leave()
    }
}

/// The request to send for `call`, which may have been stored before the `live` one came.
fn outgoing<'a>(
    permit: &'a Permit,
    call: &'a HttpCall,
    live: &HeaderMap,
) -> (Outgoing<'a>, HeaderMap) {
    let mut headers = call.headers.clone();
    let versions = if call.websocket {
        upgrade(&mut headers);
        // The answer must fit the key of the client that is listening.
        headers.extend(live.get(SEC_WEBSOCKET_KEY).map(|key| (SEC_WEBSOCKET_KEY, key.clone())));
        Versions::H1
    } else if is_grpc(&headers) {
        Versions::Grpc
    } else {
        Versions::Either
    };
    let length = match &call.body {
        Body::Whole(body) => Some(body.0.len() as u64),
        Body::Streamed(_) => content_length(&headers),
    };
    let target = request::target(call);
    let request = Outgoing {
        warrant: Warrant::Permit(permit),
        way: target.way,
        origin: target.origin,
        method: call.method.clone(),
        path: &call.path,
        query: call.query.as_deref(),
        length,
        versions,
    };
    (request, headers)
}

pub fn upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}
