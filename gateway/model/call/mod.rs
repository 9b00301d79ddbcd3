//! What an agent asks for, whichever door it came through.
//!
//! A [`Call`] is the one reading of a request: policy decides on it, the log stores it, the
//! approver sees it and the upstream receives it. Each kind answers for itself in a file of its
//! own, and this one only dispatches.

mod aliases;
mod api;
pub mod aws;
mod content_type;
pub mod git;
pub mod github;
pub mod graphql;
mod host;
mod http;
mod identity;
pub mod kubernetes;
mod mcp;
pub mod overrides;
mod path;
mod reading;
#[cfg(test)]
mod tests;
mod tunnel;

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::base::coding::Fault;
use crate::base::heavy;

pub use self::http::{Body, HttpCall, Scheme, basic_credentials};
pub use aliases::{Alias, AliasCause};
pub use api::Api;
pub use content_type::{ContentType, Format};
pub use host::{BadHost, Host};
pub use identity::{Identity, is_routine_header};
pub use mcp::{McpAction, McpCall};
pub use path::{BadPath, Path};
pub use reading::{MAX_DECODED, Reading, ReadingCache};
pub use tunnel::TunnelCall;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Door {
    Proxy,
    Route,
    Mcp,
}

/// Whose format a model's API has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelApi {
    Anthropic,
    OpenAi,
    Gemini,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Call {
    Http(HttpCall),
    Tunnel(TunnelCall),
    Mcp(McpCall),
}

/// A piece of a call to search for secrets.
pub struct ScanPart<'a> {
    /// It completes "the request's …".
    pub place: &'static str,
    pub bytes: &'a [u8],
}

/// Whether the parts that were scanned show all that a call carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    Complete,
    UnreadableBody,
}

impl Call {
    pub fn as_http(&self) -> Option<&HttpCall> {
        if let Self::Http(http) = self { Some(http) } else { None }
    }

    pub fn as_mcp(&self) -> Option<&McpCall> {
        if let Self::Mcp(mcp) = self { Some(mcp) } else { None }
    }

    pub fn api(&self) -> Option<&Api> {
        self.as_http()?.api.as_deref()
    }

    /// Whether it opens a connection that may carry any protocol.
    pub fn is_tcp(&self) -> bool {
        matches!(self, Self::Tunnel(tunnel) if tunnel.tcp)
    }

    pub fn door(&self) -> Door {
        match self {
            Self::Http(http) => http.door(),
            Self::Tunnel(_) => Door::Proxy,
            Self::Mcp(_) => Door::Mcp,
        }
    }

    /// The id of the call's Cedar action. Housekeeping has none, and gives its method.
    pub fn action(&self) -> String {
        match self {
            Self::Http(http) => http.action().to_owned(),
            Self::Tunnel(tunnel) => tunnel.action().to_owned(),
            Self::Mcp(mcp) => mcp.action_id(),
        }
    }

    /// The id of the call's Cedar resource: a host or an MCP server's name.
    pub fn resource(&self) -> &str {
        match self {
            Self::Http(http) => http.host.as_str(),
            Self::Tunnel(tunnel) => tunnel.host.as_str(),
            Self::Mcp(mcp) => &mcp.server,
        }
    }

    /// The host and port that it goes to, unless the config says where.
    pub fn address(&self) -> Option<(&Host, u16)> {
        match self {
            Self::Http(http) => Some((&http.host, http.port)),
            Self::Tunnel(tunnel) => Some((&tunnel.host, tunnel.port)),
            Self::Mcp(_) => None,
        }
    }

    pub fn host(&self) -> Option<&Host> {
        self.address().map(|(host, _)| host)
    }

    /// Whether some of its body was still to come when it was described.
    pub fn is_streamed(&self) -> bool {
        self.as_http().is_some_and(|http| http.body.is_streamed())
    }

    /// Whether it opens a connection whose traffic is neither decided nor recorded.
    pub fn is_opaque(&self) -> bool {
        match self {
            Self::Http(http) => http.websocket,
            Self::Tunnel(_) => true,
            Self::Mcp(_) => false,
        }
    }

    pub fn is_housekeeping(&self) -> bool {
        self.as_mcp().is_some_and(|mcp| mcp.action == McpAction::Housekeeping)
    }

    /// How many bytes of body or parameters it holds.
    pub fn weight(&self) -> usize {
        match self {
            Self::Http(http) => http.body.bytes().len(),
            Self::Tunnel(_) => 0,
            Self::Mcp(mcp) => mcp.params.get().len(),
        }
    }

    /// How many bytes there are to look through. A compressed body may hold any number.
    pub fn decoded_weight(&self) -> usize {
        let compressed =
            self.as_http().filter(|http| http.headers.contains_key("content-encoding"));
        match compressed.map(|http| http.read_body(heavy::LARGE)) {
            Some(reading) if matches!(reading.whole(heavy::LARGE), Err(Fault::TooLong(_))) => {
                heavy::HUGE
            }
            Some(reading) => reading.bytes().len().max(self.weight()),
            None => self.weight(),
        }
    }

    /// Routine headers count only if they are among `headers_read`.
    pub fn identity(&self, headers_read: &[String]) -> Identity {
        match self {
            Self::Http(http) => http.identity(headers_read),
            Self::Tunnel(tunnel) => tunnel.identity(),
            Self::Mcp(mcp) => mcp.identity(),
        }
    }

    /// What else a server could take it for. A body is decoded to at most `limit` bytes.
    pub fn aliases(&self, limit: usize) -> Result<Vec<Alias>, overrides::BadOverride> {
        self.as_http().map_or(Ok(Vec::new()), |http| http.aliases(limit))
    }

    /// Gives `scan` each part that could carry a secret, in each form that a server may read.
    pub fn scan<E>(
        &self,
        limit: usize,
        scan: impl FnMut(ScanPart) -> Result<(), E>,
    ) -> Result<Coverage, E> {
        match self {
            Self::Http(http) => http.scan(limit, scan),
            Self::Tunnel(tunnel) => tunnel.scan(scan).map(|()| Coverage::Complete),
            Self::Mcp(mcp) => mcp.scan(scan).map(|()| Coverage::Complete),
        }
    }

    /// Kinds of secret seen in it.
    pub fn findings(&self) -> &BTreeSet<String> {
        static NONE: BTreeSet<String> = BTreeSet::new();
        match self {
            Self::Http(http) => &http.findings,
            Self::Tunnel(_) => &NONE,
            Self::Mcp(mcp) => &mcp.findings,
        }
    }

    /// Kinds of secret that were taken out of it.
    pub fn redacted(&self) -> impl Iterator<Item = &String> {
        self.as_http().into_iter().flat_map(|http| &http.redacted)
    }

    pub fn add_findings(&mut self, kinds: impl IntoIterator<Item = String>) {
        match self {
            Self::Http(http) => http.findings.extend(kinds),
            Self::Tunnel(_) => {}
            Self::Mcp(mcp) => mcp.findings.extend(kinds),
        }
    }

    /// Frees the decoded body and its index, before a long wait. They are made again if needed.
    pub fn release_reading(&self) {
        if let Some(http) = self.as_http() {
            http.reading.release();
        }
    }

    /// The same before any wait, for a large decompressed body, which no memory limit counts.
    pub fn release_large_reading(&self) {
        if let Some(http) = self.as_http() {
            http.reading.release_if_large();
        }
    }

    /// The W3C `traceparent` that the agent sent.
    pub fn trace_parent(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Http(http) => http.trace_parent(),
            Self::Tunnel(_) => None,
            Self::Mcp(mcp) => mcp.trace_parent(),
        }
    }

    /// One line for a listing. It holds the agent's text, so show it through [`crate::base::text`].
    pub fn headline(&self) -> String {
        match self {
            Self::Http(http) => http.headline(),
            Self::Tunnel(tunnel) => tunnel.headline(),
            Self::Mcp(mcp) => mcp.headline(),
        }
    }

    /// The whole call as it would be sent. It holds the agent's text, hidden characters and all.
    pub fn transcript(&self) -> String {
        match self {
            Self::Http(http) => http.transcript(),
            Self::Tunnel(tunnel) => tunnel.transcript(),
            Self::Mcp(mcp) => mcp.transcript(),
        }
    }
}
