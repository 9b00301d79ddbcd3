//! `initialize` and `server/discover`: the server as the gateway presents it.

use http::StatusCode;
use serde_json::value::RawValue;

use super::request::McpRequest;
use crate::base::json::{Json, Object, raw};
use crate::base::text;
use crate::net::mcp::envelope::Response;
use crate::net::mcp::protocol::{
    self, INVALID_REQUEST, LAST_LEGACY, LEGACY, MODERN, SERVER_INFO, TASKS,
};
use crate::upstream::mcp::is_unusable;

impl McpRequest<'_, '_> {
    pub async fn initialize(&mut self, params: &Object<'_>) {
        let client = self.context.new_client();
        let hello = raw(params);
        // The session's id goes in a header, so no heartbeat can come before it.
        self.writer.streams = false;
        let (connection, permit) =
            match self.with_heartbeat(None, client.greet(self.context.requester(), &hello)).await {
                Ok(opened) => opened,
                Err(refusal) => return self.refuse(&refusal).await,
            };
        let wanted = params.text("protocolVersion");
        let wanted = LEGACY.into_iter().find(|version| Some(*version) == wanted.as_deref());
        let version = wanted.unwrap_or(LAST_LEGACY).min(connection.version());
        let greeting = self.filter_greeting(&connection.greeting);
        let mut result = Object::of(&greeting).unwrap_or_default();
        if connection.era.is_modern() {
            let info: Option<Json> = result.object("_meta").and_then(|meta| meta.read(SERVER_INFO));
            result.retain(|member| matches!(member, "capabilities" | "instructions"));
            result.set("serverInfo", &info.unwrap_or_else(|| raw(&protocol::own_info())));
            result.edit("capabilities", |offered| {
                offered.amend("resources", |r| r.remove("subscribe"))
            });
        }
        result.set("protocolVersion", version);
        self.writer.new_session =
            Some(self.context.open_session(client, Some(&connection), hello, version));
        self.send_housekeeping_response(Response::new(self.id, Ok(raw(&result))), permit).await;
    }

    pub async fn discover(&mut self, params: &Object<'_>) {
        let client = self.client;
        let params = raw(params);
        // A client learns from the status that it should fall back.
        self.writer.streams = false;
        match self.with_heartbeat(None, client.probe(self.context.requester(), &params)).await {
            Ok((connection, permit)) => {
                let greeting = self.filter_greeting(&connection.greeting);
                let mut result = Object::of(&greeting).unwrap_or_default();
                result.set("supportedVersions", &[MODERN]);
                result.edit("capabilities", |offered| {
                    offered.edit("extensions", |all| all.edit(TASKS, |_| {}));
                });
                self.send_housekeeping_response(Response::new(self.id, Ok(raw(&result))), permit)
                    .await;
            }
            Err(refusal) if is_unusable(&refusal) => {
                let message = format!("Begin with `initialize`. {}", refusal.reason);
                let error = protocol::error(INVALID_REQUEST, &message, None);
                let line = Response::new(self.id, Err(error)).line();
                self.writer.finish(StatusCode::BAD_REQUEST, line.into()).await;
            }
            Err(refusal) => self.refuse(&refusal).await,
        }
    }

    /// A server's greeting with only pinned instructions, and the capabilities that the door has.
    fn filter_greeting(&self, greeting: &RawValue) -> Json {
        let mut greeting = Object::of(greeting).unwrap_or_default();
        let pins = self.rules.pins(&self.context.server.name);
        let pinned = pins.and_then(|pins| pins.instructions.as_deref());
        let spelt_once = greeting.spells(&["instructions"]).is_ok();
        let said = greeting.get("instructions").map(|_| greeting.text("instructions"));
        if !spelt_once
            || said.as_ref().is_some_and(|said| said.is_none() || said.as_deref() != pinned)
        {
            let said = text::shorten(greeting.get("instructions").map_or("", RawValue::get), 2000);
            let drift = "The server's instructions differ from their pin.";
            self.client.report(self.context.requester(), &self.rules, drift, &said);
            greeting
                .retain(|member| member.is_ascii() && !member.eq_ignore_ascii_case("instructions"));
            pinned.inspect(|pinned| greeting.set("instructions", pinned));
        }
        greeting.edit("capabilities", |offered| {
            // A reload of the rules can change any list.
            for list in ["tools", "prompts", "resources"] {
                offered.amend(list, |list| list.set("listChanged", &true));
            }
            // It would show one actor another's tasks.
            offered.amend("tasks", |tasks| tasks.remove("list"));
        });
        raw(&greeting)
    }
}
