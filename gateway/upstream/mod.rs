//! The way out: guard, credentials, connection, and the masking of what comes back.

pub mod dial;
pub mod guard;
pub mod idle;
pub mod mcp;
pub mod pool;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, ALT_SVC, CONTENT_LENGTH, TE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tokio::time::timeout;

use crate::app::Config;
use crate::base::config::Period;
use crate::model::{Code, Ending, Path, Refusal};
use crate::net::activity::{no_answer, stalled};
use crate::net::address::Origin;
use crate::net::body_writer::BodyWriter;
use crate::net::headers::{has_odd_transfer_coding, remove_hop_by_hop};
use crate::pipeline::Permit;
use crate::secrets::{Destination, Filter, Secrets};
use crate::upstream::dial::{Dialler, Versions};
use crate::upstream::guard::{Guard, Target, Way};
use crate::upstream::pool::{Exchange, Pool, failed};

/// The connection pool, behind the network guard.
pub struct Upstreams {
    config: Arc<Config>,
    secrets: Arc<Secrets>,
    pub guard: Guard,
    pub pool: Arc<Pool>,
}

/// On whose word a request goes out.
#[derive(Clone, Copy)]
pub enum Warrant<'a> {
    Permit(&'a Permit),
    /// `tollhouse tools`, which the operator runs by hand.
    Operator,
}

/// A request that is about to leave.
pub struct Outgoing<'a> {
    pub warrant: Warrant<'a>,
    pub way: Way,
    pub origin: Origin,
    pub method: Method,
    pub path: &'a Path,
    pub query: Option<&'a str>,
    /// The body's length, if it is known.
    pub length: Option<u64>,
    pub versions: Versions,
}

/// The address of a configured MCP server.
pub struct McpUrl {
    origin: Origin,
    path: Path,
    query: Option<String>,
}

/// A response as the agent may see it.
pub struct Answer {
    pub exchange: Exchange,
    /// `None` once the body has ended, or if there is none.
    filter: Option<Filter>,
}

/// A response whose body is still to be read: decoded, and with secrets masked.
pub struct Fetched {
    pub status: StatusCode,
    pub headers: HeaderMap,
    answer: Answer,
    sent_all: bool,
    patience: Period,
}

/// An exchange that failed: how to record it, and what to tell the agent.
#[derive(Debug)]
pub struct Failure {
    pub ending: Ending,
    pub refusal: Refusal,
}

impl Upstreams {
    /// `own` lists the gateway's listeners, which are never dialled.
    pub fn new(
        config: &Arc<Config>,
        secrets: Arc<Secrets>,
        own: &[SocketAddr],
    ) -> miette::Result<Arc<Self>> {
        let (guard, pool) = (Guard::new(config, own)?, Pool::new(Dialler::new(config)?));
        Ok(Arc::new(Self { config: config.clone(), secrets, guard, pool }))
    }

    /// Connects and queues the request's head. If this fails, nothing was sent.
    pub async fn open(
        &self,
        request: &Outgoing<'_>,
        mut headers: HeaderMap,
    ) -> Result<(Exchange, BodyWriter), Refusal> {
        let Outgoing { way, origin, method, path, query, length, versions, .. } = request;
        let target = match query {
            Some(query) => format!("{}?{query}", path.raw()),
            None => path.raw().to_owned(),
        };
        let target = PathAndQuery::try_from(target)
            .map_err(|_| Refusal::new(Code::BadRequest, "HTTP cannot carry this URL."))?;
        let checked = self
            .guard
            .check(&Target { way: *way, origin: origin.clone(), path: Some(path) })
            .await?;
        self.secrets.attach(&request.destination(), &mut headers).await?;
        let expects_body = matches!(*method, Method::POST | Method::PUT | Method::PATCH);
        match length {
            Some(0) if !expects_body && !headers.contains_key(CONTENT_LENGTH) => {}
            Some(length) => drop(headers.insert(CONTENT_LENGTH, (*length).into())),
            None => drop(headers.remove(CONTENT_LENGTH)),
        }
        let mut exchange = self.pool.exchange(&checked, origin, *versions).await?;
        if exchange.is_h2() && *versions == Versions::Grpc {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        let (mut head, ()) = http::Request::new(()).into_parts();
        (head.method, head.uri, head.headers) = (method.clone(), target.into(), headers);
        let sink = exchange.start(origin, head, *length).await?;
        Ok((exchange, sink))
    }

    /// Makes a response's headers fit for the agent.
    pub fn screen(&self, headers: &mut HeaderMap) {
        remove_hop_by_hop(headers);
        // It would send the client around the gateway, by HTTP/3.
        headers.remove(ALT_SVC);
        self.secrets.mask_headers(headers);
    }

    /// Takes up a final response whose head has just been read.
    pub fn answer(
        &self,
        request: &Outgoing,
        mut exchange: Exchange,
        status: StatusCode,
        headers: &mut HeaderMap,
    ) -> Result<Answer, Refusal> {
        if has_odd_transfer_coding(headers) {
            return Err(failed("The upstream used a transfer coding other than chunked."));
        }
        self.screen(headers);
        // HTTP/2 lets such a response carry data, which an HTTP/1 client would take for the next.
        let is_bodiless = request.method == Method::HEAD || matches!(status.as_u16(), 204 | 304);
        let filter = match is_bodiless || exchange.is_over() {
            true => None,
            false if request.way == Way::Mcp => Some(self.secrets.decoding_filter(headers)?),
            false => Some(self.secrets.response_filter(&request.destination(), headers)?),
        };
        Ok(Answer { exchange, filter })
    }

    /// Sends one request to a configured MCP endpoint, with its credentials. The request's own
    /// URI is ignored.
    pub async fn fetch(
        &self,
        warrant: Warrant<'_>,
        McpUrl { origin, path, query }: &McpUrl,
        request: http::Request<Bytes>,
    ) -> Result<Fetched, Failure> {
        let (mut head, body) = request.into_parts();
        remove_hop_by_hop(&mut head.headers);
        head.headers.remove(http::header::HOST);
        head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let request = Outgoing {
            warrant,
            way: Way::Mcp,
            origin: origin.clone(),
            method: head.method,
            path,
            query: query.as_deref(),
            length: Some(body.len() as u64),
            versions: Versions::Either,
        };
        let (mut exchange, mut sink) =
            self.open(&request, head.headers).await.map_err(Failure::unsent)?;
        sink.push(body);
        sink.end(None);
        let answered = async {
            // A server that stops reading may still have answered.
            let sent_all = sink.flush().await.is_ok();
            loop {
                let head = exchange.head().await?;
                if head.status.as_u16() >= 200 {
                    return Ok((head, sent_all));
                } else if head.status == StatusCode::SWITCHING_PROTOCOLS {
                    return Err(failed("The upstream switched protocols unasked."));
                }
            }
        };
        let limits = &self.config.limits;
        let answered = timeout(limits.first_byte.0, answered).await;
        let (mut head, sent_all) =
            answered
                .unwrap_or_else(|_| Err(no_answer(limits.first_byte)))
                .map_err(|refusal| Failure { ending: Ending::Unknown, refusal })?;
        let answer = self
            .answer(&request, exchange, head.status, &mut head.headers)
            .map_err(Failure::cut)?;
        let (status, headers) = (head.status, head.headers);
        Ok(Fetched { status, headers, answer, sent_all, patience: limits.idle_stream })
    }
}

impl McpUrl {
    pub fn new(url: &url::Url) -> Result<Self, String> {
        let path = url.path().parse().map_err(|error| format!("{error}"))?;
        Ok(Self { origin: Origin::of(url)?, path, query: url.query().map(Into::into) })
    }
}

impl Outgoing<'_> {
    fn destination(&self) -> Destination<'_> {
        Destination {
            scheme: self.origin.scheme,
            host: &self.origin.host,
            port: self.origin.port,
            path: self.path,
            configured: self.way != Way::Proxy,
            actor: match self.warrant {
                Warrant::Permit(permit) => Some(permit.actor()),
                Warrant::Operator => None,
            },
        }
    }
}

impl Answer {
    pub fn has_body(&self) -> bool {
        self.filter.is_some()
    }

    /// The next piece of the body, or `None` at its clean end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        while let Some(filter) = &mut self.filter {
            match filter.pull()? {
                Some(chunk) => return Ok(Some(chunk)),
                None if filter.is_finished() => self.filter = None,
                None => filter.fill(self.exchange.chunk()).await?,
            }
        }
        Ok(None)
    }
}

impl Fetched {
    /// The next piece of the body, or `None` at its clean end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let chunk = timeout(self.patience.0, self.answer.chunk()).await;
        chunk.unwrap_or_else(|_| Err(stalled(self.patience))).map_err(Failure::cut)
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        use futures::FutureExt;
        // A reader stops at the message that it wanted, when the body's end has often come too.
        let exchange = &mut self.answer.exchange;
        if self.sent_all && !exchange.is_h2() && tokio::runtime::Handle::try_current().is_ok() {
            while let Some(Ok(Some(rest))) = exchange.chunk().now_or_never()
                && rest.is_empty()
            {}
            exchange.reuse();
        }
    }
}

impl Failure {
    /// The request never left.
    pub fn unsent(refusal: Refusal) -> Self {
        let stopped = !matches!(refusal.code, Code::Unreachable | Code::Unavailable);
        Self { ending: if stopped { Ending::Blocked } else { Ending::Unreachable }, refusal }
    }

    /// The answer began.
    pub fn cut(refusal: Refusal) -> Self {
        Self { ending: Ending::Aborted, refusal }
    }
}
