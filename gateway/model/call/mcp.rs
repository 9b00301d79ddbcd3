//! A request to or from an MCP server.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::ScanPart;
use super::identity::{self, Hasher, Identity};
use crate::base::json::{Document, Kind, Value};
use crate::model::encoding;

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
    /// Handshakes, pings and lists. Recorded, and allowed on any server that the actor could use.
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

impl McpAction {
    pub fn tool(&self) -> Option<&str> {
        if let Self::Tool { name } = self { Some(name) } else { None }
    }

    /// What policy reads as `context.uri`.
    pub fn uri(&self) -> Option<&str> {
        match self {
            Self::ReadResource { uri } | Self::SubscribeResource { uri } => Some(uri),
            _ => None,
        }
    }

    /// What policy reads as `context.name`.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::GetPrompt { name } | Self::Complete { name } => Some(name),
            _ => None,
        }
    }
}

impl McpCall {
    /// The JSON that policy reads as `context.args`.
    pub fn arguments(&self) -> Option<Value<'_>> {
        let params = Value::of(&self.params);
        match self.action {
            McpAction::Tool { .. } | McpAction::GetPrompt { .. } => {
                params.get("arguments").filter(|arguments| !arguments.is_null())
            }
            _ => Some(params),
        }
    }

    pub(super) fn action_id(&self) -> String {
        let name = match &self.action {
            McpAction::Tool { name } => return [&self.server, "/", name].concat(),
            McpAction::Housekeeping => &self.method,
            McpAction::ReadResource { .. } => "read_resource",
            McpAction::SubscribeResource { .. } => "subscribe_resource",
            McpAction::GetPrompt { .. } => "get_prompt",
            McpAction::Complete { .. } => "complete",
            McpAction::Sample => "sample",
            McpAction::Elicit => "elicit",
            McpAction::ListRoots => "list_roots",
        };
        name.to_owned()
    }

    pub(super) fn trace_parent(&self) -> Option<Cow<'_, str>> {
        Value::of(&self.params).get("_meta")?.get("traceparent")?.as_str()
    }

    pub(super) fn headline(&self) -> String {
        match self.action {
            McpAction::Tool { .. } => self.action_id(),
            _ => format!("{} {}", self.server, self.method),
        }
    }

    pub(super) fn transcript(&self) -> String {
        format!("{} {}\n\n{}", self.server, self.method, self.params.get())
    }

    pub(super) fn identity(&self) -> Identity {
        let mut content = Hasher::default();
        match Document::from(Value::of(&self.params)).shallow_root() {
            Some(params) => {
                content
                    .add_members(params.members().filter(|(key, value)| self.counts(*key, *value)));
            }
            None => content.add(self.params.get()),
        }
        Identity {
            target: identity::hash_all([&self.action_id(), &self.server]),
            headers: Default::default(),
            content: Some(content.finish()),
        }
    }

    /// Whether a member of `params` is part of the call's identity.
    fn counts(&self, key: Value, value: Value) -> bool {
        let is_empty = match value.kind() {
            Kind::Object => value.members().next().is_none(),
            kind => kind == Kind::Null,
        };
        match &*key.to_text() {
            // Of a handshake or a list, only the page that is asked for matters.
            key if self.action == McpAction::Housekeeping => key == "cursor" && !is_empty,
            // A client sends new `_meta`, such as a progress token, with each attempt.
            "_meta" => false,
            "arguments" => !is_empty,
            _ => true,
        }
    }

    pub(super) fn scan<E>(&self, scan: impl FnMut(ScanPart) -> Result<(), E>) -> Result<(), E> {
        let parts = [self.method.as_str(), self.params.get()].into_iter();
        parts.map(|text| ScanPart { place: "message", bytes: text.as_bytes() }).try_for_each(scan)
    }
}
