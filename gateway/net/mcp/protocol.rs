//! The protocol's versions and methods, and what each request asks for.

use std::borrow::Cow;

use http::StatusCode;
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::base::json::{Json, Object, raw};
use crate::model::{Call, McpAction, McpCall};

/// The revision without sessions, in which each request describes its client.
pub const MODERN: &str = "2026-07-28";
/// The revisions that begin with `initialize`. Versions are dates, so they sort as text.
pub const LEGACY: [&str; 4] = ["2024-11-05", "2025-03-26", "2025-06-18", LAST_LEGACY];
pub const LAST_LEGACY: &str = "2025-11-25";

pub const VERSION: &str = "io.modelcontextprotocol/protocolVersion";
pub const CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
pub const CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
pub const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
pub const SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";
pub const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
pub const TASKS: &str = "io.modelcontextprotocol/tasks";

pub const APPS: &str = "io.modelcontextprotocol/ui";
pub const APP_TYPE: &str = "text/html;profile=mcp-app";

pub const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
pub const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";
pub const CANCELLED: &str = "notifications/cancelled";
pub const PROGRESS: &str = "notifications/progress";

/// The gateway's own tool.
pub const RESUME: &str = "tollhouse_resume";

pub const INVALID_REQUEST: i32 = -32600;
pub const NO_SUCH_METHOD: i32 = -32601;
/// A legacy error that sends the user to web pages.
pub const URL_ELICITATION: i64 = -32042;
pub const INVALID_PARAMS: i32 = -32602;
pub const INTERNAL_ERROR: i32 = -32603;
pub const HEADER_MISMATCH: i32 = -32020;
pub const UNSUPPORTED_VERSION: i32 = -32022;

/// The members of `params` that the gateway reads.
const READ: [&str; 10] = [
    "_meta",
    "name",
    "arguments",
    "uri",
    "ref",
    "taskId",
    "requestId",
    "requestState",
    "inputResponses",
    "notifications",
];

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Era {
    /// One of [`LEGACY`].
    #[default]
    Legacy,
    /// [`MODERN`].
    Modern,
}

impl Era {
    pub fn is_modern(self) -> bool {
        self == Self::Modern
    }
}

/// A message that breaks the protocol.
#[derive(Debug)]
pub struct Violation {
    pub code: i32,
    pub reason: String,
    pub data: Option<Json>,
}

impl Violation {
    pub fn new(code: i32, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), data: None }
    }
}

pub fn error(code: i32, message: &str, data: Option<&RawValue>) -> Json {
    #[derive(Serialize)]
    struct Error<'a> {
        code: i32,
        message: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        data: Option<&'a RawValue>,
    }
    raw(&Error { code, message, data })
}

/// The HTTP status that the modern revision gives an error, if it names one.
pub fn modern_status(code: i64) -> Option<StatusCode> {
    match code {
        -32022..=-32020 => Some(StatusCode::BAD_REQUEST),
        -32601 => Some(StatusCode::NOT_FOUND),
        _ => None,
    }
}

pub fn call(server: &str, method: &str, action: McpAction, params: Json) -> Call {
    let server = server.to_owned();
    let method = method.to_owned();
    Call::Mcp(McpCall { server, method, action, params, findings: Default::default() })
}

/// What a client's request asks for. A method that is not listed here is refused.
pub fn action(method: &str, params: &Object, era: Era) -> Result<McpAction, Violation> {
    let invalid = |reason| Violation::new(INVALID_PARAMS, reason);
    let text = |of: &Object, name| {
        let text = of.text(name).map(Cow::into_owned);
        text.ok_or_else(|| invalid(format!("{method} needs `{name}`, as text.")))
    };
    let ambiguous = |why| Violation::new(INVALID_REQUEST, format!("It is ambiguous: {why}."));
    params.spells(&READ).map_err(ambiguous)?;
    if params.get("arguments").is_some_and(|arguments| !arguments.get().starts_with('{')) {
        return Err(invalid("`arguments` is not an object.".into()));
    }
    Ok(match (method, era) {
        ("tools/call", _) => McpAction::Tool { name: text(params, "name")? },
        ("prompts/get", _) => McpAction::GetPrompt { name: text(params, "name")? },
        ("resources/read", _) => McpAction::ReadResource { uri: text(params, "uri")? },
        ("resources/subscribe", Era::Legacy) => McpAction::SubscribeResource { uri: text(params, "uri")? },
        ("completion/complete", _) => {
            let of = params.object("ref").unwrap_or_default();
            of.spells(&["type", "name", "uri"]).map_err(ambiguous)?;
            let name = match of.text("type").as_deref() {
                Some("ref/prompt") => text(&of, "name")?,
                Some("ref/resource") => text(&of, "uri")?,
                _ => return Err(invalid("`ref` is neither a prompt nor a resource.".into())),
            };
            McpAction::Complete { name }
        }
        ("tools/list" | "prompts/list" | "resources/list" | "resources/templates/list", _)
        | ("initialize" | "ping" | "logging/setLevel" | "resources/unsubscribe", Era::Legacy)
        | ("server/discover" | "subscriptions/listen", Era::Modern)
        // These take an id that only a permitted call can have got.
        | ("tasks/get" | "tasks/cancel", _)
        | ("tasks/result", Era::Legacy)
        | ("tasks/update", Era::Modern) => McpAction::Housekeeping,
        _ => return Err(unknown(method)),
    })
}

pub fn unknown(method: &str) -> Violation {
    let method = crate::base::text::shorten(method, 100);
    Violation::new(NO_SUCH_METHOD, format!("The gateway carries no such message as {method:?}."))
}

/// What a server's request asks of the agent.
pub fn server_action(method: &str) -> Option<McpAction> {
    match method {
        "sampling/createMessage" => Some(McpAction::Sample),
        "elicitation/create" => Some(McpAction::Elicit),
        "roots/list" => Some(McpAction::ListRoots),
        "ping" => Some(McpAction::Housekeeping),
        _ => None,
    }
}

/// Where the gateway serves all servers at once.
pub fn merged_path(with_search: bool) -> &'static str {
    if with_search { "/mcp?tools=search" } else { "/mcp" }
}

pub fn own_info() -> serde_json::Value {
    json!({"name": "tollhouse", "version": env!("CARGO_PKG_VERSION")})
}

/// `params` as a server of this era takes them, whichever era they were written in.
pub fn in_era(params: &RawValue, era: Era) -> Json {
    let mut params = Object::of(params).unwrap_or_default();
    if era.is_modern() {
        params.edit("_meta", |meta| {
            if meta.get(VERSION).is_none() {
                meta.set(VERSION, MODERN);
                meta.set(CAPABILITIES, &Object::default());
                meta.set(CLIENT_INFO, &own_info());
            }
        });
    } else {
        let described = [VERSION, CAPABILITIES, CLIENT_INFO, LOG_LEVEL];
        params.amend("_meta", |meta| meta.retain(|key| !described.contains(&key)));
    }
    raw(&params)
}
