//! Housekeeping needs no permit, so it must be no way to say anything to a server.
//!
//! Its parameters are built anew from words that the protocol fixes and values that the server
//! itself gave. An actor that could be allowed nothing on a server is answered by the gateway alone.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::request::McpRequest;
use super::{Context, Rejection};
use crate::base::json::{Json, Object, raw};
use crate::model::{Code, McpAction, Refusal};
use crate::net::mcp::protocol::{
    self, APP_TYPE, APPS, CAPABILITIES, CLIENT_INFO, INVALID_PARAMS, LAST_LEGACY, LEGACY,
    LOG_LEVEL, MODERN, SERVER_INFO, TASKS, VERSION, Violation,
};

const LOG_LEVELS: [&str; 8] =
    ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"];

/// All that a client can declare to a server.
static KNOWN_CAPABILITIES: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "roots": {"listChanged": true},
        "sampling": {"context": {}, "tools": {}},
        "elicitation": {"form": {"applyDefaults": true}, "url": {}},
        "tasks": {
            "list": {},
            "cancel": {},
            "requests": {"sampling": {"createMessage": {}}, "elicitation": {"create": {}}},
        },
        "extensions": {
            TASKS: {},
            APPS: {"mimeTypes": [APP_TYPE]},
        },
    })
});

/// The part of `known` that `declared` has too.
fn intersect(declared: &Object, known: &Value) -> Value {
    let members = known.as_object().into_iter().flatten();
    let shared = members.filter_map(|(name, known)| {
        let value = match known {
            Value::Object(_) => intersect(&declared.object(name)?, known),
            Value::Array(known) => {
                let declared: Vec<String> = declared.read(name)?;
                known
                    .iter()
                    .filter(|item| declared.iter().any(|one| *item == one))
                    .cloned()
                    .collect()
            }
            _ => declared.read::<bool>(name)?.into(),
        };
        Some((name.clone(), value))
    });
    Value::Object(shared.collect())
}

fn capabilities(of: &Object, member: &str) -> Value {
    intersect(&of.object(member).unwrap_or_default(), &KNOWN_CAPABILITIES)
}

fn one_of(known: &[&'static str], of: &Object, member: &str) -> Option<&'static str> {
    let said = of.text(member)?;
    known.iter().copied().find(|word| *word == said)
}

/// The place of a message's `level` among the log levels.
pub fn log_level(params: &Object) -> Option<usize> {
    let level = params.text("level")?;
    LOG_LEVELS.iter().position(|known| *known == level)
}

/// A legacy client's `initialize`, as servers hear it.
pub fn hello(params: &Object) -> Object<'static> {
    let mut clean = only_meta(params);
    clean.set("protocolVersion", one_of(&LEGACY, params, "protocolVersion").unwrap_or(LAST_LEGACY));
    clean.set("capabilities", &capabilities(params, "capabilities"));
    clean.set("clientInfo", &protocol::own_info());
    clean
}

/// Parameters with nothing in them but a modern client's description of itself.
pub fn only_meta(params: &Object) -> Object<'static> {
    let mut clean = Object::default();
    if let Some(meta) = params.object("_meta").filter(|meta| meta.get(VERSION).is_some()) {
        clean.edit("_meta", |clean| {
            clean.set(VERSION, MODERN);
            clean.set(CAPABILITIES, &capabilities(&meta, CAPABILITIES));
            clean.set(CLIENT_INFO, &protocol::own_info());
            one_of(&LOG_LEVELS, &meta, LOG_LEVEL).inspect(|level| clean.set(LOG_LEVEL, level));
        });
    }
    clean
}

/// A client's progress on a server's request, without its message. `None` if no such request was made.
pub fn progress(context: Context, params: &Object) -> Option<Json> {
    let token: Json = context.verify("progress", &params.text("progressToken")?)?;
    let mut clean = Object::default();
    clean.set("progressToken", &token);
    clean.set("progress", &params.read::<f64>("progress")?);
    params.read::<f64>("total").inspect(|total| clean.set("total", total));
    Some(raw(&clean))
}

impl McpRequest<'_, '_> {
    pub async fn housekeeping(&mut self, params: &Object<'_>) -> Result<(), Rejection> {
        if self.method.starts_with("tasks/") {
            return self.task(params).await;
        } else if self.method == "subscriptions/listen" {
            return self.subscribe(params).await;
        }
        let invalid = |reason| Rejection::in_band(Violation::new(INVALID_PARAMS, reason), self.era);
        let params = self.without_free_text(params).map_err(invalid)?;
        if !self.has_access() {
            self.answer_without_server(&params).await;
            return Ok(());
        }
        match self.method {
            "initialize" => self.initialize(&params).await,
            "server/discover" => self.discover(&params).await,
            "tools/list" => self.list_tools(&params).await,
            "resources/unsubscribe" if params.get("uri").is_none() => {
                self.send_result(raw(&Object::default())).await;
            }
            _ => self.pass_on(&params).await,
        }
        Ok(())
    }

    fn without_free_text(&self, params: &Object) -> Result<Object<'static>, &'static str> {
        let mut clean = only_meta(params);
        match self.method {
            "initialize" => return Ok(hello(params)),
            "logging/setLevel" => {
                clean.set(
                    "level",
                    one_of(&LOG_LEVELS, params, "level").ok_or("`level` is not a log level.")?,
                );
            }
            "resources/unsubscribe" => {
                let was_subscribed =
                    |uri: &str| self.session.is_some_and(|session| session.unsubscribe(uri));
                params
                    .text("uri")
                    .filter(|uri| was_subscribed(uri))
                    .inspect(|uri| clean.set("uri", uri));
            }
            list if list.ends_with("/list") && params.get("cursor").is_some() => {
                let cursor =
                    params.text("cursor").and_then(|cursor| self.context.verify_cursor(&cursor));
                clean.set(
                    "cursor",
                    &cursor.ok_or("The `cursor` is not one that this server gave.")?,
                );
            }
            _ => {}
        }
        Ok(clean)
    }

    /// Whether the actor could be allowed anything on this server.
    pub fn has_access(&self) -> bool {
        self.rules.could_use(self.context.actor, &self.context.server.name)
    }

    /// Has the pipeline record the denial. Any other refusal, such as a freeze, is an error.
    pub async fn record_no_access(&mut self, params: Json) -> Result<(), Refusal> {
        match self.admit(McpAction::Housekeeping, params).await {
            Err(refusal) if refusal.code != Code::Denied => Err(refusal),
            _ => Ok(()),
        }
    }

    /// Presents a server with nothing to offer, which a client takes better than an error.
    async fn answer_without_server(&mut self, params: &Object<'_>) {
        if let Err(refusal) = self.record_no_access(raw(params)).await {
            return self.refuse(&refusal).await;
        }
        let may_change = json!({"listChanged": true});
        let offered = json!({"tools": may_change, "prompts": may_change, "resources": may_change});
        let info = protocol::own_info();
        let result = match self.method {
            "initialize" => {
                let version = params.text("protocolVersion").unwrap_or_default();
                let client = self.context.new_client();
                client.restore(raw(params), None);
                self.writer.new_session =
                    Some(self.context.open_session(client, None, raw(params), &version));
                json!({"protocolVersion": version, "capabilities": offered, "serverInfo": info})
            }
            "server/discover" => {
                json!({"supportedVersions": [MODERN], "capabilities": offered, "_meta": {SERVER_INFO: info}})
            }
            "tools/list" => json!({"tools": []}),
            "prompts/list" => json!({"prompts": []}),
            "resources/list" => json!({"resources": []}),
            "resources/templates/list" => json!({"resourceTemplates": []}),
            _ => json!({}),
        };
        self.send_result(raw(&result)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_capabilities_with_fixed_values_are_declared() {
        let declared = raw(&json!({"capabilities": {
            "roots": {"listChanged": false, "note": "text"},
            "sampling": {"tools": {"note": "text"}},
            "elicitation": "text",
            "experimental": {"text": {}},
            "extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text", "text/html;profile=mcp-app"]}},
        }}));
        let passed = json!({
            "roots": {"listChanged": false},
            "sampling": {"tools": {}},
            "extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}},
        });
        assert_eq!(capabilities(&Object::of(&declared).unwrap(), "capabilities"), passed);
    }
}
