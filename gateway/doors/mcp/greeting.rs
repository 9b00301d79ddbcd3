//! `initialize` and `server/discover`: the server as the gateway presents it.

use http::StatusCode;
use serde_json::value::RawValue;

use super::turn::Turn;
use crate::base::json::{Json, Object, raw};
use crate::base::text;
use crate::model::Ending;
use crate::net::mcp::envelope::Response;
use crate::net::mcp::protocol::{
    self, INVALID_REQUEST, LAST_LEGACY, LEGACY, MODERN, SERVER_INFO, TASKS,
};

impl Turn<'_, '_> {
    pub async fn initialize(&mut self, params: &Object<'_>) {
        let (link, hello) = (self.caller.new_link(), raw(params));
        // The session's id goes in a header, so no heartbeat can come before it.
        self.outlet.streams = false;
        let (over, receipt) = match self.attend(None, link.greet(self.caller.asker(), &hello)).await
        {
            Ok(opened) => opened,
            Err(failure) => return self.refuse(&failure.refusal).await,
        };
        let wanted = params.text("protocolVersion");
        let wanted = LEGACY.into_iter().find(|version| Some(*version) == wanted.as_deref());
        let version = wanted.unwrap_or(LAST_LEGACY).min(over.version());
        let greeting = self.presented(&over.greeting);
        let mut result = Object::of(&greeting).unwrap_or_default();
        if over.modern {
            let info: Option<Json> = result.object("_meta").and_then(|meta| meta.read(SERVER_INFO));
            result.retain(|member| matches!(member, "capabilities" | "instructions"));
            result.set("serverInfo", &info.unwrap_or_else(|| raw(&protocol::own_info())));
            result.edit("capabilities", |offered| {
                offered.amend("resources", |r| r.remove("subscribe"))
            });
        }
        result.set("protocolVersion", version);
        self.outlet.new_session = Some(self.caller.open_session(link, &over, hello, version));
        self.tell(Response::new(self.id, Ok(raw(&result))), receipt).await;
    }

    pub async fn discover(&mut self, params: &Object<'_>) {
        let (link, params) = (self.link, raw(params));
        // A client learns from the status that it should fall back.
        self.outlet.streams = false;
        match self.attend(None, link.probe(self.caller.asker(), &params)).await {
            Ok((over, receipt)) => {
                let greeting = self.presented(&over.greeting);
                let mut result = Object::of(&greeting).unwrap_or_default();
                result.set("supportedVersions", &[MODERN]);
                result.edit("capabilities", |offered| {
                    offered.edit("extensions", |all| all.edit(TASKS, |_| {}));
                });
                self.tell(Response::new(self.id, Ok(raw(&result))), receipt).await;
            }
            Err(failure) if failure.ending == Ending::Failed => {
                let message = format!("Begin with `initialize`. {}", failure.refusal.reason);
                let error = protocol::error(INVALID_REQUEST, &message, None);
                let line = Response::new(self.id, Err(error)).line();
                self.outlet.finish(StatusCode::BAD_REQUEST, line.into()).await;
            }
            Err(failure) => self.refuse(&failure.refusal).await,
        }
    }

    /// A server's greeting with only pinned instructions, and the capabilities that the door has.
    fn presented(&self, greeting: &RawValue) -> Json {
        let mut greeting = Object::of(greeting).unwrap_or_default();
        let pins = self.rules.pins(&self.caller.server.name);
        let pinned = pins.and_then(|pins| pins.instructions.as_deref());
        let spelt_once = greeting.spells(&["instructions"]).is_ok();
        let said = greeting.get("instructions").map(|_| greeting.text("instructions"));
        if !spelt_once
            || said.as_ref().is_some_and(|said| said.is_none() || said.as_deref() != pinned)
        {
            let said = text::shorten(greeting.get("instructions").map_or("", RawValue::get), 2000);
            let drift = "The server's instructions differ from their pin.";
            self.link.report(self.caller.asker(), &self.rules, drift, &said);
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
