//! The way out: the network guard, credentials, connections, and the masking of what comes back.
//!
//! Whatever leaves takes an [`Authority`], and is built from that authority's call.

mod dial;
mod discovered;
mod dns;
mod fetch;
mod forward;
mod guard;
pub mod mcp;
mod messages;
mod response;
mod upload;

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;

use http::header::{AUTHORIZATION, CONTENT_LENGTH, TE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method};

use crate::model::{Call, Code, Door, HttpCall, Path, Refusal};
use crate::net;
use crate::net::address::Origin;
use crate::net::body_writer::BodyWriter;
use crate::net::pingora::{Connections, Exchange};
use crate::pipeline::Authority;
use crate::secrets::{Destination, Secrets};
use dial::{Dialler, Versions};
pub use forward::{Forwarded, Tunnel};
use guard::{Checked, Guard, Target};
pub use messages::ModelSocket;
pub use response::ResponseBody;
pub use upload::Upload;

/// The connection pool, behind the network guard.
pub struct Upstreams {
    network: Arc<net::Settings>,
    secrets: Arc<Secrets>,
    guard: Guard,
    dialler: Dialler,
    connections: Arc<Connections>,
    connection_keys: RandomState,
}

/// A request that is about to leave.
struct Outgoing<'a> {
    authority: Authority<'a>,
    door: Door,
    origin: Origin,
    method: Method,
    path: &'a Path,
    query: Option<&'a str>,
    /// The body's length, if it is known.
    length: Option<u64>,
    versions: Versions,
    to_sign: Option<&'a HttpCall>,
}

impl Upstreams {
    /// `own` lists the gateway's listeners, which are never dialled.
    pub fn new(
        network: Arc<net::Settings>,
        servers: &mcp::ServerConfigs,
        secrets: Arc<Secrets>,
        own: &[SocketAddr],
    ) -> miette::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            guard: Guard::new(&network, servers, own)?,
            dialler: Dialler::new(&network)?,
            connections: Connections::new(),
            connection_keys: RandomState::new(),
            network,
            secrets,
        }))
    }

    /// Refuses what the guard can refuse without DNS, so that nobody is asked to approve it.
    pub fn check_address(&self, call: &Call) -> Result<(), Refusal> {
        Target::of(call).map_or(Ok(()), |target| self.guard.check_without_dns(&target))
    }

    /// Connects and queues the request's head. If this fails, nothing was sent.
    async fn open(
        &self,
        request: &Outgoing<'_>,
        mut headers: HeaderMap,
    ) -> Result<(Exchange, BodyWriter), Refusal> {
        let Outgoing { authority, door, origin, method, path, query, length, versions, to_sign } =
            request;
        let filled = query.and_then(|query| self.secrets.fill_query(&request.destination(), query));
        let uri = match filled.as_deref().or(*query) {
            Some(query) => format!("{}?{query}", path.raw()),
            None => path.raw().to_owned(),
        };
        let uri = PathAndQuery::try_from(uri)
            .map_err(|_| Refusal::new(Code::BadRequest, "HTTP cannot carry this URL."))?;
        let target = Target { door: *door, origin: origin.clone(), path: Some(path) };
        let checked = self.guard.check((*authority).into(), &target).await?;
        // No other credential takes the place of a sign-in to an MCP server.
        let signed_in = headers.get(AUTHORIZATION).filter(|_| *door == Door::Mcp).cloned();
        self.secrets.attach(&request.destination(), &mut headers).await?;
        if let Some(token) = signed_in {
            headers.insert(AUTHORIZATION, token);
        }

        if let Some(call) = to_sign {
            Box::pin(self.secrets.sign(&request.destination(), call, uri.as_str(), &mut headers))
                .await?;
        }

        let expects_body = matches!(*method, Method::POST | Method::PUT | Method::PATCH);
        match length {
            Some(0) if !expects_body && !headers.contains_key(CONTENT_LENGTH) => {}
            Some(length) => drop(headers.insert(CONTENT_LENGTH, (*length).into())),
            None => drop(headers.remove(CONTENT_LENGTH)),
        }
        let mut exchange = self.exchange(&checked, origin, *versions).await?;
        if exchange.is_h2() && *versions == Versions::Grpc {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.method = method.clone();
        head.uri = uri.into();
        head.headers = headers;
        // Queueing the head never waits, so nothing can come between it and the mark.
        let body = exchange.start(origin, head, *length).await?;
        authority.mark_sent();
        Ok((exchange, body))
    }

    /// An idle connection or a new one. Nothing has been sent on it.
    async fn exchange(
        &self,
        checked: &Checked,
        origin: &Origin,
        versions: Versions,
    ) -> Result<Exchange, Refusal> {
        let key = self.connection_keys.hash_one((checked, origin, versions));
        if let Some(exchange) = self.connections.reuse(key).await {
            return Ok(exchange);
        }
        let connected = async {
            let (wire, version) = self.dialler.http(checked, origin, versions).await?;
            let exchange = self.connections.add(key, wire, version).await;
            exchange.ok_or_else(|| {
                Refusal::new(Code::Unreachable, format!("{origin} broke off HTTP/2."))
            })
        };
        Box::pin(connected).await
    }
}

impl Outgoing<'_> {
    fn destination(&self) -> Destination<'_> {
        Destination {
            scheme: self.origin.scheme,
            host: &self.origin.host,
            port: self.origin.port,
            path: self.path,
            configured: self.door != Door::Proxy,
            actor: self.authority.actor(),
        }
    }
}
