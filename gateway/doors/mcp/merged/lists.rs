//! What the gateway answers at `/mcp` by itself: the handshake, and the lists.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use serde_json::json;
use serde_json::value::RawValue;

use super::{Merged, refuse, search, send_result};
use crate::base::heavy;
use crate::base::json::{Json, Object, raw};
use crate::doors::mcp::housekeeping::{hello, log_level};
use crate::doors::mcp::incoming::Head;
use crate::doors::mcp::lists::resume_tool;
use crate::doors::mcp::{Rejection, ResponseWriter};
use crate::model::{Door, McpAction};
use crate::net::mcp::protocol::{self, INVALID_PARAMS, MODERN, SERVER_INFO, TASKS, Violation};
use crate::policy::directory::Entry;

/// About how many bytes of other work it is worth to ask the rules about one tool.
const WEIGHT_OF_A_TOOL: usize = 1 << 10;

impl Merged<'_> {
    pub async fn answer(
        &self,
        writer: &mut ResponseWriter<'_>,
        head: &Head<'_>,
        params: &Object<'_>,
    ) -> Result<(), Rejection> {
        let gateway = &self.door.gateway;
        if let Err(refusal) = gateway.check_standing(Door::Mcp, self.actor).await {
            refuse(writer, head, &refusal).await;
            return Ok(());
        }
        let invalid = |reason| Rejection::in_band(Violation::new(INVALID_PARAMS, reason), head.era);
        if params.text("cursor").is_some_and(|cursor| !cursor.is_empty()) {
            return Err(invalid("Lists come in one page here, so there is no `cursor`."));
        }
        let (actor, weight) = (&self.actor.id, self.weight());
        let result = match head.method {
            "initialize" => {
                let hello = hello(params);
                let version = hello.text("protocolVersion").unwrap_or_default();
                writer.new_session = Some(self.open_session(raw(&hello), &version));
                let mut greeting = heavy::run(actor, weight, || self.greeting()).await;
                greeting.set("protocolVersion", &version);
                greeting.set("serverInfo", &protocol::own_info());
                let tasks = json!({"cancel": {}, "requests": {"tools": {"call": {}}}});
                greeting.edit("capabilities", |offered| offered.set("tasks", &tasks));
                raw(&greeting)
            }
            "server/discover" => {
                let mut greeting = heavy::run(actor, weight, || self.greeting()).await;
                greeting.set("supportedVersions", &[MODERN]);
                greeting.set("_meta", &json!({SERVER_INFO: protocol::own_info()}));
                greeting
                    .edit("capabilities", |offered| offered.set("extensions", &json!({TASKS: {}})));
                raw(&greeting)
            }
            "tools/list" => heavy::run(actor, weight, || self.list_tools()).await,
            "tools/call" => match heavy::run(actor, weight, || self.search(params)).await {
                Ok(result) => result,
                Err(refusal) => {
                    refuse(writer, head, &self.recorded(refusal).await).await;
                    return Ok(());
                }
            },
            "prompts/list" => list("prompts", self.prompts().map(|it| &*it.listed).collect()),
            "resources/list" | "resources/templates/list" => self.list_resources(head).await,
            "subscriptions/listen" => return self.subscribe(writer, head, params).await,
            "logging/setLevel" => {
                let level =
                    log_level(params).ok_or_else(|| invalid("`level` is not a log level."))?;
                self.session
                    .iter()
                    .for_each(|it| it.least_log_level.store(level, Ordering::Relaxed));
                raw(&Object::default())
            }
            _ => raw(&Object::default()),
        };
        // A client may be slow to take a long list.
        let mut memory = gateway.reserve_memory(self.actor);
        memory.grow(result.get().len())?;
        send_result(writer, head, result).await;
        Ok(())
    }

    /// Of going through every tool. The first time, that makes the directory too.
    pub fn weight(&self) -> usize {
        let pinned = self.door.servers.keys().filter_map(|name| self.rules.pins(name));
        pinned.map(|pins| pins.tools.len() * WEIGHT_OF_A_TOOL).sum()
    }

    /// What both eras' handshakes say. A reload of the rules can fill any list.
    fn greeting(&self) -> Object<'static> {
        let mut greeting = Object::default();
        let may_change = json!({"listChanged": true});
        greeting.set(
            "capabilities",
            &json!({
                "tools": may_change,
                "prompts": may_change,
                "resources": {"listChanged": true, "subscribe": true},
                "completions": {},
                "logging": {},
            }),
        );
        let sections = self.servers().filter_map(|actors| {
            let name = &actors.server.name;
            let said = self.rules.pins(name)?.instructions.as_ref()?;
            let heading = format!("# {name} (its tools' names begin with {name}__)");
            self.rules.could_use(self.actor, name).then(|| format!("{heading}\n\n{said}"))
        });
        let instructions = Vec::from_iter(sections).join("\n\n");
        if !instructions.is_empty() {
            greeting.set("instructions", &instructions);
        }
        greeting
    }

    pub fn could_call(&self, tool: &Entry) -> bool {
        self.could_permit(&tool.server, &McpAction::Tool { name: tool.name.clone() })
    }

    fn prompts(&self) -> impl Iterator<Item = &Entry> {
        self.rules.directory().prompts.all().iter().filter(|prompt| {
            self.could_permit(&prompt.server, &McpAction::GetPrompt { name: prompt.name.clone() })
        })
    }

    pub fn list_tools(&self) -> Json {
        let tools = self.rules.directory().tools.all().iter().filter(|tool| self.could_call(tool));
        let tools = Vec::from_iter(tools);
        let mut own = Vec::new();
        if !tools.is_empty() {
            own.extend(self.searches.then(|| search::tools(&tools)).into_iter().flatten());
            own.push(resume_tool());
        }
        let shown = tools.iter().filter(|_| !self.searches).map(|tool| &tool.listed);
        list("tools", shown.chain(&own).map(|tool| &**tool).collect())
    }
}

pub fn list(member: &str, items: Vec<&RawValue>) -> Json {
    raw(&BTreeMap::from([(member, items)]))
}
