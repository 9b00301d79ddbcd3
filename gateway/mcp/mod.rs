//! The MCP door, `/mcp/<name>`, and the servers behind it.

use std::sync::Arc;

use pingora_core::protocols::http::ServerSession;
use serde::Deserialize;

use crate::egress::Upstreams;
use crate::identity::Actor;
use crate::pipeline::Gateway;

/// `[mcp.<name>]`.
#[derive(Debug, Deserialize)]
pub struct ServerConfig {
    url: Option<url::Url>,
}

pub struct Servers {}

impl ServerConfig {
    /// The URL of a Streamable HTTP server.
    pub fn url(&self) -> Option<&url::Url> {
        self.url.as_ref()
    }

    /// The values configured for a stdio server's environment that must not reach an agent.
    pub fn secrets(&self) -> Vec<secrecy::SecretString> {
        Vec::new()
    }
}

impl Servers {
    pub fn new(_gateway: Arc<Gateway>, _upstreams: Arc<Upstreams>) -> miette::Result<Arc<Self>> {
        Ok(Arc::new(Self {}))
    }

    /// Answers one request to `/mcp/<name>` in full. The listener has identified the caller.
    pub async fn serve(
        self: &Arc<Self>,
        _session: &mut ServerSession,
        _actor: &Arc<Actor>,
        _name: &str,
    ) {
        todo!()
    }

    /// Answers `/.well-known/oauth-protected-resource…`, which needs no token.
    pub async fn serve_metadata(&self, _session: &mut ServerSession) {
        todo!()
    }

    /// The `WWW-Authenticate` value for a 401 from `/mcp/<name>`.
    pub fn challenge(&self, _session: &ServerSession, _name: &str) -> String {
        "Bearer".into()
    }

    /// Stops every stdio server.
    pub async fn stop(&self) {}
}
