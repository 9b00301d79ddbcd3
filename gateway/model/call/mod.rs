//! What an agent asks for, whichever door it came through.
//!
//! A [`Call`] is the one reading of a request: policy decides on it, the log stores it, the
//! approver sees it and the upstream receives it.

pub mod git;
pub mod graphql;
mod host;
pub mod overrides;
mod path;

use std::collections::BTreeSet;

use http::{HeaderMap, Method};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Payload, encoding};

pub use host::{BadHost, Host};
pub use path::{BadPath, Path};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Door {
    Proxy,
    Route,
    Mcp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Call {
    Http(HttpCall),
    Tunnel(TunnelCall),
    Mcp(McpCall),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    Http,
    Https,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HttpCall {
    #[serde(with = "encoding::method")]
    pub method: Method,
    pub scheme: Scheme,
    pub host: Host,
    pub port: u16,
    pub path: Path,
    /// As sent, without the `?`.
    pub query: Option<String>,
    /// End-to-end headers only: no `Host`, no hop-by-hop field and no agent token.
    #[serde(with = "encoding::headers")]
    pub headers: HeaderMap,
    pub body: Body,
    /// The reverse route it came by. The fields above describe the route's target.
    pub route: Option<String>,
    pub websocket: bool,
    /// Kinds of secret seen in the request.
    pub findings: BTreeSet<String>,
}

/// A request body as sent, still in its `Content-Encoding`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Whole(Payload),
    /// Only these first bytes, perhaps none, were read before the decision.
    Streamed(Payload),
}

/// TLS that passes through without interception.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TunnelCall {
    pub host: Host,
    pub port: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct McpCall {
    pub server: String,
    /// The JSON-RPC method.
    pub method: String,
    pub action: McpAction,
    /// The request's `params`, byte for byte.
    #[serde(with = "encoding::json")]
    pub params: Box<RawValue>,
    /// Kinds of secret seen in the request.
    pub findings: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum McpAction {
    /// Handshakes, pings and lists. Recorded, but they need no permit.
    Housekeeping,
    Tool {
        name: String,
    },
    ReadResource {
        uri: String,
    },
    SubscribeResource {
        uri: String,
    },
    GetPrompt {
        name: String,
    },
    /// Completion of an argument of the prompt or resource template `name`.
    Complete {
        name: String,
    },
    Sample,
    Elicit,
    ListRoots,
}

impl Scheme {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }

    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

impl Body {
    pub fn empty() -> Self {
        Self::Whole(Payload::default())
    }

    /// The bytes read so far.
    pub fn bytes(&self) -> &bytes::Bytes {
        match self {
            Self::Whole(payload) | Self::Streamed(payload) => &payload.0,
        }
    }
}

impl HttpCall {
    /// Host and port as a `Host` header spells them.
    pub fn authority(&self) -> String {
        if self.port == self.scheme.default_port() {
            self.host.to_string()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }

    pub fn path_and_query(&self) -> String {
        match &self.query {
            Some(query) => format!("{}?{query}", self.path.raw()),
            None => self.path.raw().to_owned(),
        }
    }

    pub fn url(&self) -> String {
        format!("{}://{}{}", self.scheme.as_str(), self.authority(), self.path_and_query())
    }
}

impl McpCall {
    /// The JSON that policy reads as `context.args`.
    pub fn arguments(&self) -> Option<&RawValue> {
        #[derive(Deserialize)]
        struct Params<'a> {
            #[serde(borrow)]
            arguments: Option<&'a RawValue>,
        }
        match self.action {
            McpAction::Tool { .. } | McpAction::GetPrompt { .. } => {
                serde_json::from_str::<Params>(self.params.get()).ok()?.arguments
            }
            _ => Some(&self.params),
        }
    }
}

impl Call {
    pub fn as_http(&self) -> Option<&HttpCall> {
    if let Self::Http(http) = self { Some(http) } else { None }
}

pub fn as_mcp(&self) -> Option<&McpCall> {
    if let Self::Mcp(mcp) = self { Some(mcp) } else { None }
}

pub fn door(&self) -> Door {
        match self {
            Self::Http(HttpCall { route: Some(_), .. }) => Door::Route,
            Self::Http(_) | Self::Tunnel(_) => Door::Proxy,
            Self::Mcp(_) => Door::Mcp,
        }
    }

    /// The id of the call's Cedar action. Housekeeping has none, and gives its method.
    pub fn action(&self) -> String {
        let name = match self {
            Self::Http(http) if http.websocket => "websocket",
            Self::Http(http) => http.method.as_str(),
            Self::Tunnel(_) => "tunnel",
            Self::Mcp(mcp) => match &mcp.action {
                McpAction::Tool { name } => return [&mcp.server, "/", name].concat(),
                McpAction::Housekeeping => &mcp.method,
                McpAction::ReadResource { .. } => "read_resource",
                McpAction::SubscribeResource { .. } => "subscribe_resource",
                McpAction::GetPrompt { .. } => "get_prompt",
                McpAction::Complete { .. } => "complete",
                McpAction::Sample => "sample",
                McpAction::Elicit => "elicit",
                McpAction::ListRoots => "list_roots",
            },
        };
        name.to_owned()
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

    /// One line for a listing. It holds the agent's text, so show it through [`crate::base::text`].
    pub fn headline(&self) -> String {
        match self {
            Self::Http(http) => format!("{} {}", self.action(), http.url()),
            Self::Tunnel(tunnel) => format!("tunnel {}:{}", tunnel.host, tunnel.port),
            Self::Mcp(McpCall { action: McpAction::Tool { .. }, .. }) => self.action(),
            Self::Mcp(mcp) => format!("{} {}", mcp.server, mcp.method),
        }
    }
}
