//! The agents' listener, the HTTP doors, and the way out to upstreams.

pub mod downstream;
pub mod secrets;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;

use crate::call::Ending;
use crate::mcp;
use crate::pipeline::{Gateway, Permit};
use crate::refusal::Refusal;

/// `[egress]`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}

/// `[route.<name>]`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RouteConfig {}

/// The connection pool, behind the network guard.
pub struct Upstreams {}

/// On whose word a request goes to an MCP server.
#[derive(Clone, Copy)]
pub enum Warrant<'a> {
    Permit(&'a Permit),
    /// `tollhouse tools`, which the operator runs by hand.
    Operator,
}

/// A response whose body is still to be read: decoded, and with secrets masked.
pub struct Fetched {
    pub status: http::StatusCode,
    pub headers: http::HeaderMap,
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
        _config: &Arc<crate::config::Config>,
        _secrets: Arc<secrets::Secrets>,
        _own: &[SocketAddr],
    ) -> miette::Result<Arc<Self>> {
        todo!()
    }

    /// Sends one request to a configured MCP endpoint, with its credentials. The request's own
    /// URI is ignored.
    pub async fn fetch(
        &self,
        _warrant: Warrant<'_>,
        _endpoint: &url::Url,
        _request: http::Request<Bytes>,
    ) -> Result<Fetched, Failure> {
        todo!()
    }
}

impl Fetched {
    /// The next piece of the body, or `None` at its clean end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        todo!()
    }
}

/// A client for the gateway's own needs (issuers, token endpoints, webhooks). It trusts
/// `egress.ca`, honours `egress.hosts` and the upstream proxy, and follows no redirect.
pub fn own_client(_config: &crate::config::Config) -> miette::Result<reqwest::Client> {
    todo!()
}

/// Writes `<state>/ca.pem` and starts serving agents. Calls run on `gateway.tasks`; once
/// `gateway.stopping` is cancelled the listener and idle connections close.
pub async fn start(
    _listener: tokio::net::TcpListener,
    _gateway: Arc<Gateway>,
    _upstreams: Arc<Upstreams>,
    _mcp: Arc<mcp::Servers>,
) -> miette::Result<()> {
    todo!()
}
