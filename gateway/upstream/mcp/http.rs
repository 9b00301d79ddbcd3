//! One exchange with a Streamable HTTP server.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use http::header::{
    ACCEPT, AUTHORIZATION, CONTENT_TYPE, COOKIE, LOCATION, RETRY_AFTER, USER_AGENT,
    WWW_AUTHENTICATE,
};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use sse_stream::{Sse, SseByteStream};

use super::affinity::Affinity;
use super::{Connection, Server, unanswered, unusable};
use crate::base::{heavy, text};
use crate::model::memory::Reservation;
use crate::model::{Delivery, Refusal};
use crate::net;
use crate::net::mcp::envelope::{Message, number, salvage_id};
use crate::net::mcp::headers::{LAST_EVENT, PROTOCOL, SESSION, has_type};
use crate::net::mcp::protocol::TOOLS_CHANGED;
use crate::pipeline::Authority;
use crate::upstream::fetch::{Fetched, McpUrl};

const MOST_REDIRECTS: usize = 5;

/// Where requests go, and by what authority.
#[derive(Clone, Copy)]
pub(super) struct Peer<'a> {
    pub server: &'a Server,
    pub url: &'a McpUrl,
    pub affinity: &'a Mutex<Affinity>,
    pub connection: &'a Connection,
    pub authority: Authority<'a>,
}

pub struct Exchange<'a> {
    peer: Peer<'a>,
    /// The request whose response is awaited. The server's own stream has none.
    id: Option<u64>,
    pub status: StatusCode,
    pub session: Option<HeaderValue>,
    pub last_event: Option<String>,
    retry: Duration,
    body: Body,
}

enum Body {
    Document(Box<Fetched>),
    Events(Events),
    Read,
}

struct Events {
    blocks: BoxStream<'static, Result<Sse, sse_stream::Error>>,
    buffered: Arc<Mutex<Buffered>>,
}

/// What the decoder has taken in since its last block, and why its input ended.
struct Buffered {
    memory: Reservation,
    refusal: Option<Refusal>,
}

impl<'a> Peer<'a> {
    async fn fetch(
        self,
        method: Method,
        mut headers: HeaderMap,
        body: String,
    ) -> Result<Fetched, Refusal> {
        let accept = if method == Method::POST {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            "application/json, text/event-stream"
        } else {
            "text/event-stream"
        };
        headers.insert(ACCEPT, HeaderValue::from_static(accept));
        headers.insert(USER_AGENT, HeaderValue::from_static(net::USER_AGENT));
        headers.extend(self.connection.version.clone().map(|version| (PROTOCOL, version)));
        headers.extend(self.connection.session.clone().map(|session| (SESSION, session)));
        let fetched = self.fetch_signed_in(&method, headers, body.into()).await?;
        if let Some(refusal) = pause(&fetched) {
            return Err(refusal);
        }
        if fetched.status == StatusCode::NOT_FOUND && self.connection.session.is_some() {
            self.connection.lose();
            // The server has the call, whatever it says that it did with it.
            return Err(unusable("The server answered that it has ended the session."));
        }
        Ok(fetched)
    }

    /// A request that is turned away for its token is sent once more, with a new one.
    async fn fetch_signed_in(
        self,
        method: &Method,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Fetched, Refusal> {
        let upstreams = &self.server.runtime.upstreams;
        let Some(oauth) = &self.server.oauth else {
            return self.follow(method, &headers, &body).await;
        };
        let mut token = match oauth.is_in_use() {
            true => Some(Box::pin(oauth.token(self.authority, None)).await?),
            false => None,
        };
        let mut has_renewed = false;
        loop {
            if let Some(token) = &token {
                headers.insert(AUTHORIZATION, token.header.clone());
            }
            let has_ended = self.affinity.lock().use_sign_in(token.as_ref().map(|it| it.since));
            // A session may stand for an account too.
            if has_ended && self.connection.session.is_some() {
                self.connection.lose();
                if token.is_none() {
                    headers.remove(SESSION);
                }
            }
            let fetched = self.follow(method, &headers, &body).await?;
            let challenge = fetched.headers.get(WWW_AUTHENTICATE).and_then(|it| it.to_str().ok());
            let refusal = match (fetched.status, &token) {
                (StatusCode::UNAUTHORIZED, None)
                    if upstreams.authorizes(self.url, self.authority.actor()) =>
                {
                    return Ok(fetched);
                }
                (StatusCode::UNAUTHORIZED, _) if has_renewed => oauth.rejected(self.authority),
                (StatusCode::UNAUTHORIZED, _) => {
                    match Box::pin(oauth.token(self.authority, token.as_ref())).await {
                        Ok(renewed) => {
                            has_renewed = token.replace(renewed).is_some();
                            continue;
                        }
                        Err(refusal) => refusal,
                    }
                }
                (StatusCode::FORBIDDEN, Some(token)) => {
                    match Box::pin(oauth.step_up(self.authority, token, challenge)).await {
                        Some(refusal) => refusal,
                        None => return Ok(fetched),
                    }
                }
                _ => return Ok(fetched),
            };
            return Err(refusal.with_delivery(Delivery::Sent));
        }
    }

    /// Sends a request, and follows redirects on the server's own origin.
    async fn follow(
        self,
        method: &Method,
        headers: &HeaderMap,
        body: &Bytes,
    ) -> Result<Fetched, Refusal> {
        let upstreams = &self.server.runtime.upstreams;
        for _ in 0..=MOST_REDIRECTS {
            let mut headers = headers.clone();
            let moved = {
                let affinity = self.affinity.lock();
                headers.extend(affinity.cookie_header().map(|cookies| (COOKIE, cookies)));
                affinity.url.clone()
            };
            headers.extend(self.server.headers.clone());
            let url = moved.as_deref().unwrap_or(self.url);
            let fetched =
                upstreams.fetch(self.authority, url, method.clone(), headers, body.clone()).await?;
            self.affinity.lock().keep_cookies(&fetched.headers);
            // Only 307 and 308 say that nothing was done with the request.
            let may_repeat = match fetched.status.as_u16() {
                307 | 308 => true,
                301 | 302 => self.authority.call().is_housekeeping(),
                _ => false,
            };
            let location = fetched.headers.get(LOCATION).and_then(|it| it.to_str().ok());
            let Some(location) = location.filter(|_| may_repeat) else { return Ok(fetched) };
            let is_own = |next: &McpUrl| {
                upstreams.server_at(next).is_none_or(|it| Some(it) == upstreams.server_at(self.url))
            };
            let next = url.redirected(location).filter(is_own).ok_or_else(|| {
                unusable(format!(
                    "The server redirects to {:?}, which is on another origin or is another server. \
                     If it has moved there, change its `url`.",
                    text::shorten(location.split('?').next().unwrap_or_default(), 200)
                ))
            })?;
            self.affinity.lock().url = Some(next.into());
        }
        self.affinity.lock().url = None;
        Err(unusable(format!("The server redirects more than {MOST_REDIRECTS} times.")))
    }

    /// Sends what has no response.
    pub async fn deliver(self, method: Method, body: String) -> Result<(), Refusal> {
        let mut fetched = self.fetch(method, HeaderMap::new(), body).await?;
        // Only a reply that was read to its end leaves the connection fit for another.
        let _ = fetched.chunk().now_or_never();
        if fetched.status.is_success() { Ok(()) } else { Err(refused(fetched.status)) }
    }

    pub async fn request(
        self,
        id: u64,
        headers: HeaderMap,
        body: String,
    ) -> Result<Exchange<'a>, Refusal> {
        Ok(self.exchange(Some(id), self.fetch(Method::POST, headers, body).await?))
    }

    /// Opens the server's own stream, or the one that held the event `after`.
    pub async fn listen(self, after: Option<&str>) -> Result<Exchange<'a>, Refusal> {
        let after = after.and_then(|id| Some((LAST_EVENT, id.try_into().ok()?)));
        let fetched = self.fetch(Method::GET, after.into_iter().collect(), String::new()).await?;
        let exchange = self.exchange(None, fetched);
        match exchange.body {
            Body::Events(_) if exchange.status.is_success() => Ok(exchange),
            _ => Err(refused(exchange.status)),
        }
    }

    fn exchange(self, id: Option<u64>, mut fetched: Fetched) -> Exchange<'a> {
        Exchange {
            peer: self,
            id,
            status: fetched.status,
            session: fetched.headers.remove(SESSION),
            last_event: None,
            retry: Duration::from_secs(1),
            body: if has_type(&fetched.headers, "text/event-stream") {
                Body::Events(Events::new(fetched, self.memory()))
            } else {
                Body::Document(fetched.into())
            },
        }
    }

    fn memory(self) -> Reservation {
        self.server.runtime.memory.reserve(self.authority.actor().map(|actor| actor.principal()))
    }
}

fn refused(status: StatusCode) -> Refusal {
    unusable(format!("The server answered HTTP {status}."))
}

/// The refusal for a server that says when to come back.
fn pause(Fetched { status, headers, .. }: &Fetched) -> Option<Refusal> {
    let said = headers.get(RETRY_AFTER).filter(|_| matches!(status.as_u16(), 429 | 503))?;
    let said = said.to_str().ok()?.trim();
    let until_date = || {
        let date = jiff::fmt::rfc2822::parse(said).ok()?.timestamp();
        date.duration_since(jiff::Timestamp::now()).as_secs().max(0).try_into().ok()
    };
    let seconds: u32 = said.parse().ok().or_else(until_date)?;
    let reason = format!("The server answered HTTP {status}, and asks for a wait of {seconds} s.");
    Some(unusable(reason).after(Some(seconds)))
}

fn too_large(refusal: &Refusal) -> Refusal {
    unusable(&refusal.reason)
}

impl Events {
    fn new(fetched: Fetched, memory: Reservation) -> Self {
        let buffered = Arc::new(Mutex::new(Buffered { memory, refusal: None }));
        let input = (fetched, buffered.clone());
        let chunks = futures::stream::unfold(input, |(mut fetched, buffered)| async move {
            let chunk = fetched.chunk().await.transpose()?.and_then(|chunk| {
                let grown = buffered.lock().memory.grow(chunk.len());
                grown.map(|()| chunk).map_err(|refusal| too_large(&refusal))
            });
            let chunk = chunk.map_err(|refusal| buffered.lock().refusal = Some(refusal)).ok()?;
            Some((Ok::<_, Infallible>(chunk), (fetched, buffered)))
        });
        Self { blocks: SseByteStream::new(chunks).boxed(), buffered }
    }
}

impl Exchange<'_> {
    pub async fn next(&mut self) -> Result<Message, Refusal> {
        let message = match std::mem::replace(&mut self.body, Body::Read) {
            Body::Document(fetched) => self.document(fetched).await?,
            Body::Events(events) => self.event(events).await?,
            Body::Read => return Err(unusable("The server's reply holds no response.")),
        };
        if matches!(&message, Message::Request(request) if request.method == TOOLS_CHANGED) {
            self.peer.server.changes.fetch_add(1, Ordering::Relaxed);
        }
        Ok(message)
    }

    fn parse(&self, bytes: &[u8]) -> Result<Message, Refusal> {
        let depth = self.peer.server.limits().json_depth.get();
        heavy::off_worker(bytes.len(), || Message::from_server(bytes, depth))
            .map_err(|bad| unusable(format!("The server's reply cannot be read. {}", bad.reason)))
    }

    fn is_own(&self, message: &Message) -> bool {
        matches!(message, Message::Response(response) if response.number() == self.id)
    }

    fn is_meant_as_own(&self, data: &str) -> bool {
        self.id.is_some() && salvage_id(data.as_bytes()).and_then(|id| number(&id)) == self.id
    }

    async fn document(&mut self, mut fetched: Box<Fetched>) -> Result<Message, Refusal> {
        let mut memory = self.peer.memory();
        let mut body = Vec::new();
        while let Some(chunk) = fetched.chunk().await? {
            memory.grow(chunk.len()).map_err(|refusal| too_large(&refusal))?;
            body.extend_from_slice(&chunk);
        }
        // The TypeScript SDK takes a batch of one for its response.
        let inner = body.trim_ascii().strip_prefix(b"[").and_then(|it| it.strip_suffix(b"]"));
        let message = self.parse(inner.unwrap_or(&body));
        if self.status.is_success() {
            return message;
        }
        let own = message.as_ref().is_ok_and(|message| self.is_own(message));
        // Many servers say 400 of a session that they do not know.
        if self.status == StatusCode::BAD_REQUEST && !own && self.peer.connection.session.is_some()
        {
            self.peer.connection.lose();
        }
        match message {
            Ok(Message::Response(response)) if response.body.is_err() => {
                Ok(Message::Response(response))
            }
            _ => Err(refused(self.status)),
        }
    }

    async fn event(&mut self, mut events: Events) -> Result<Message, Refusal> {
        let since = Instant::now();
        loop {
            let Some(block) = events.blocks.next().await else {
                let refusal = events.buffered.lock().refusal.take();
                events = Box::pin(self.resume(refusal, since)).await?;
                continue;
            };
            let block = block.map_err(|_| unusable("The server's stream is not UTF-8."))?;
            events.buffered.lock().memory = self.peer.memory();
            self.last_event = block.id.or(self.last_event.take());
            self.retry = block.retry.map_or(self.retry, Duration::from_millis);
            let is_message = matches!(block.event.as_deref(), None | Some("" | "message"));
            let Some(data) = block.data.filter(|data| is_message && !data.trim().is_empty()) else {
                continue;
            };
            let message = match self.parse(data.as_bytes()) {
                Ok(message) => message,
                Err(refusal) if self.is_meant_as_own(&data) => return Err(refusal),
                // Such as a heartbeat.
                Err(_) => continue,
            };
            match &message {
                Message::Request(_) => self.body = Body::Events(events),
                Message::Response(_) if self.id.is_some() && self.is_own(&message) => drain(events),
                // A resumed stream may repeat another request's result, which no filter has seen.
                Message::Response(_) => continue,
            }
            return Ok(message);
        }
    }

    /// A legacy server may close a stream and expect to be asked for the rest of it.
    async fn resume(
        &mut self,
        refusal: Option<Refusal>,
        since: Instant,
    ) -> Result<Events, Refusal> {
        let resumable = self.id.is_some()
            && !self.peer.connection.era.is_modern()
            && self.last_event.is_some()
            && since.elapsed() < self.peer.server.limits().first_byte.0;
        if resumable && refusal.is_none() {
            let pause = self.retry.clamp(Duration::from_millis(100), Duration::from_secs(30));
            tokio::time::sleep(pause).await;
            let resumed = self.peer.listen(self.last_event.as_deref()).await;
            if let Ok(Exchange { body: Body::Events(events), .. }) = resumed {
                return Ok(events);
            }
        }
        Err(refusal.unwrap_or_else(|| unanswered("The server's stream ended with no response.")))
    }
}

/// Reads what follows a response, so that the connection can be used again.
fn drain(mut events: Events) {
    if !matches!(events.blocks.next().now_or_never(), Some(None)) {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), events.blocks.count()));
    }
}
