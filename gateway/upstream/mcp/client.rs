//! One conversation with a server, over either transport. What it sends is an authority's call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;
use serde_json::value::RawValue;

use super::affinity::Affinity;
use super::catalog::Catalog;
use super::http::Peer;
use super::stdio::{Process, Role, Supervisor, Waiter};
use super::{Endpoint, Server, unreachable};
use crate::base::json::{Json, Object, raw};
use crate::model::{McpCall, Refusal};
use crate::net::mcp::envelope::{Message, Response, request_line};
use crate::net::mcp::headers::Mirrors;
use crate::net::mcp::protocol::{self, CAPABILITIES, Era, MODERN, TASKS};
use crate::pipeline::{Authority, Permit};
use crate::upstream::fetch::McpUrl;
use crate::upstream::forward::other_kind;

/// An actor has one client for each server, and one more for each session with an HTTP server.
pub struct Client {
    pub server: Arc<Server>,
    pub(super) supervisor: Supervisor,
    affinity: Mutex<Affinity>,
    /// The `initialize` parameters of its legacy client, for as often as they are needed.
    pub(super) hello: Mutex<Option<Json>>,
    pub(super) current: ArcSwapOption<Connection>,
    pub(super) opening: tokio::sync::Mutex<()>,
    pub(super) listing: tokio::sync::Mutex<()>,
}

/// What a handshake settled.
#[derive(Default)]
pub struct Connection {
    pub era: Era,
    pub version: Option<HeaderValue>,
    pub session: Option<HeaderValue>,
    /// The result of `initialize` or `server/discover`.
    pub greeting: Json,
    pub(super) process: Option<Arc<Process>>,
    pub(super) catalog: ArcSwapOption<Catalog>,
    pub(super) lost: AtomicBool,
}

pub enum Exchange<'a> {
    Http(super::http::Exchange<'a>),
    Stdio(Waiter),
    /// What a stdio server says of its own accord.
    Unsolicited(super::queue::Receiver<Message>),
}

pub struct SendOptions<'a> {
    /// From [`Server::next_id`].
    pub id: u64,
    /// The era in which the call was made.
    pub era: Era,
    /// The pinned input schema of the tool that it calls.
    pub schema: Option<&'a Value>,
    pub role: Role,
}

/// What a call that gets no response stands for.
#[derive(Clone, Copy)]
pub(super) enum OneWay<'a> {
    Notification,
    /// The call's `result` or `error` answers the server's request with this id.
    Response(&'a RawValue),
    EndOfSession,
}

impl Connection {
    pub(super) fn modern() -> Self {
        Self {
            era: Era::Modern,
            version: Some(HeaderValue::from_static(MODERN)),
            ..Self::default()
        }
    }

    pub fn version(&self) -> &str {
        self.version.as_ref().and_then(|version| version.to_str().ok()).unwrap_or_default()
    }

    /// Tells it from other connections, whose servers may number their requests alike.
    pub fn name(&self) -> &str {
        let session = self.session.as_ref().and_then(|session| session.to_str().ok());
        self.process.as_ref().map(|process| &*process.name).or(session).unwrap_or_default()
    }

    pub(super) fn lose(&self) {
        self.lost.store(true, Ordering::Relaxed);
    }

    pub fn is_alive(&self) -> bool {
        !self.lost.load(Ordering::Relaxed) && self.process.as_ref().is_none_or(|p| p.is_alive())
    }
}

impl Exchange<'_> {
    pub async fn next(&mut self) -> Result<Message, Refusal> {
        match self {
            Self::Http(exchange) => exchange.next().await,
            Self::Stdio(waiter) => waiter.next().await,
            Self::Unsolicited(messages) => {
                messages.recv().await.ok_or_else(|| unreachable("The server has stopped."))
            }
        }
    }

    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Http(exchange) = self { Some(exchange.status) } else { None }
    }

    pub fn last_event(&self) -> Option<&str> {
        if let Self::Http(exchange) = self { exchange.last_event.as_deref() } else { None }
    }
}

impl Client {
    pub fn new(server: &Arc<Server>) -> Self {
        Self {
            server: server.clone(),
            supervisor: Supervisor::default(),
            affinity: Mutex::default(),
            hello: Mutex::default(),
            current: ArcSwapOption::empty(),
            opening: tokio::sync::Mutex::default(),
            listing: tokio::sync::Mutex::default(),
        }
    }

    pub fn stop_if_idle(&self, period: Duration) {
        // Between the steps of a handshake, no request waits on the process.
        if self.opening.try_lock().is_ok() {
            self.supervisor.stop_if_idle(period);
        }
    }

    fn call<'a>(&self, authority: Authority<'a>) -> Result<&'a McpCall, Refusal> {
        authority
            .call()
            .as_mcp()
            .filter(|call| call.server == self.server.name)
            .ok_or_else(other_kind)
    }

    fn peer<'a>(
        &'a self,
        url: &'a McpUrl,
        connection: &'a Connection,
        authority: Authority<'a>,
    ) -> Peer<'a> {
        Peer { server: &self.server, url, affinity: &self.affinity, connection, authority }
    }

    /// Sends the authority's call as a request.
    pub async fn send<'a>(
        &'a self,
        authority: Authority<'a>,
        connection: &'a Connection,
        options: SendOptions<'_>,
    ) -> Result<Exchange<'a>, Refusal> {
        let SendOptions { id, era, schema, role } = options;
        let server = &self.server;
        let call = self.call(authority)?;
        let adapted = match authority {
            Authority::Permit(permit) if permit.hold().is_some() => {
                Some(approved_params(call, connection.era))
            }
            _ => (era != connection.era).then(|| protocol::in_era(&call.params, connection.era)),
        };
        let params = adapted.as_deref().unwrap_or(&call.params);
        match &server.endpoint {
            Endpoint::Http(url) => {
                let mut headers = HeaderMap::with_capacity(8);
                if connection.era.is_modern() {
                    let params = Object::of(params).unwrap_or_default();
                    Mirrors::of(&call.method, &params, schema).write(&mut headers);
                }
                let line = request_line(Some(&raw(&id)), &call.method, params);
                let peer = self.peer(url, connection, authority);
                peer.request(id, headers, line).await.map(Exchange::Http)
            }
            Endpoint::Stdio(launch) => {
                let process = match &connection.process {
                    Some(process) => process.clone(),
                    None => Box::pin(self.supervisor.process(server, launch, authority)).await?,
                };
                let limit = match role {
                    Role::Subscription => server.limits().idle_stream,
                    Role::Call | Role::Quiet => server.limits().first_byte,
                };
                let waiter = process.expect_response(id, role, limit)?;
                waiter.send(authority, &call.method, params).await?;
                Ok(Exchange::Stdio(waiter))
            }
        }
    }

    /// What a legacy server says outside any request, from the event that the call names as `after`.
    pub async fn listen<'a>(
        &'a self,
        permit: &'a Permit,
        connection: &'a Connection,
    ) -> Result<Exchange<'a>, Refusal> {
        let authority = Authority::Permit(permit);
        let params = Object::of(&self.call(authority)?.params).unwrap_or_default();
        let Endpoint::Http(url) = &self.server.endpoint else {
            return Ok(Exchange::Unsolicited(self.supervisor.listen()));
        };
        let peer = self.peer(url, connection, authority);
        peer.listen(params.text("after").as_deref()).await.map(Exchange::Http)
    }

    pub(super) async fn send_one_way(
        &self,
        authority: Authority<'_>,
        connection: &Connection,
        kind: OneWay<'_>,
    ) -> Result<(), Refusal> {
        let call = self.call(authority)?;
        let (method, line) = match kind {
            OneWay::Notification => (Method::POST, request_line(None, &call.method, &call.params)),
            OneWay::Response(id) => {
                let params = Object::of(&call.params).unwrap_or_default();
                let body =
                    params.read("result").ok_or_else(|| params.read("error").unwrap_or_default());
                (Method::POST, Response::new(id, body).line())
            }
            OneWay::EndOfSession => (Method::DELETE, String::new()),
        };
        match (&self.server.endpoint, &connection.process) {
            (Endpoint::Http(url), _) => {
                self.peer(url, connection, authority).deliver(method, line).await
            }
            (Endpoint::Stdio(_), Some(process)) => process.write(authority, line).await,
            (Endpoint::Stdio(_), None) => Err(unreachable("The server is not running.")),
        }
    }
}

/// Only `_meta` changes. A stored call may come from a client of the other era. And its result must
/// be the tool's own, not a task of the server's inside the gateway's.
fn approved_params(call: &McpCall, era: Era) -> Json {
    let params = protocol::in_era(&call.params, era);
    let mut params = Object::of(&params).unwrap_or_default();
    params.amend("_meta", |meta| {
        meta.amend(CAPABILITIES, |declared| declared.amend("extensions", |all| all.remove(TASKS)));
    });
    raw(&params)
}
