//! One exchange with a Streamable HTTP server.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use sse_stream::{Sse, SseByteStream};

use super::{Connection, Server, unanswered, unusable};
use crate::base::heavy;
use crate::model::Refusal;
use crate::model::memory::Reservation;
use crate::net::mcp::envelope::Message;
use crate::net::mcp::headers::{LAST_EVENT, PROTOCOL, SESSION, has_type};
use crate::net::mcp::protocol::TOOLS_CHANGED;
use crate::pipeline::Authority;
use crate::upstream::fetch::{Fetched, McpUrl};

/// Where requests go, and by what authority.
#[derive(Clone, Copy)]
pub(super) struct Peer<'a> {
    pub server: &'a Server,
    pub url: &'a McpUrl,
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
        headers.extend(self.server.headers.clone());
        headers.extend(self.connection.version.clone().map(|version| (PROTOCOL, version)));
        headers.extend(self.connection.session.clone().map(|session| (SESSION, session)));
        let upstreams = &self.server.runtime.upstreams;
        let fetched =
            upstreams.fetch(self.authority, self.url, method, headers, Bytes::from(body)).await?;
        if fetched.status == StatusCode::NOT_FOUND && self.connection.session.is_some() {
            self.connection.lose();
            // The server has the call, whatever it says that it did with it.
            return Err(unusable("The server answered that it has ended the session."));
        }
        Ok(fetched)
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
        matches!(message, Message::Response(response) if response.id.get().parse().ok() == self.id)
    }

    async fn document(&mut self, mut fetched: Box<Fetched>) -> Result<Message, Refusal> {
        let mut memory = self.peer.memory();
        let mut body = Vec::new();
        while let Some(chunk) = fetched.chunk().await? {
            memory.grow(chunk.len()).map_err(|refusal| too_large(&refusal))?;
            body.extend_from_slice(&chunk);
        }
        let message = self.parse(&body);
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
            let message = self.parse(data.as_bytes())?;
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
