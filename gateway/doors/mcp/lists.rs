//! Lists, cut down to what the actor could be allowed, and the other plain housekeeping.

use std::sync::Arc;

use serde_json::json;
use serde_json::value::RawValue;

use super::request::McpRequest;
use super::signed::looks_signed;
use crate::base::json::{Json, Object, raw};
use crate::model::McpAction;
use crate::model::Refusal;
use crate::net::mcp::protocol::RESUME;
use crate::upstream::mcp::{Answer, Connection, unusable};

pub const PROMPTS_CHANGED: &str = "notifications/prompts/list_changed";
pub const RESOURCES_CHANGED: &str = "notifications/resources/list_changed";

pub fn resume_tool() -> Json {
    raw(&json!({
        "name": RESUME,
        "description": "Continues a tool call that is awaiting a person's \
            approval. Once it is approved, this runs the call exactly as it was first made and \
            returns its result. Until then it says that approval is still awaited.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "hold": {"type": "string", "description": "The hold's id, from the reply to the call."},
            },
            "required": ["hold"],
            "additionalProperties": false,
        },
    }))
}

impl McpRequest<'_, '_> {
    fn could_permit(&self, action: &McpAction) -> bool {
        self.rules.could_permit(self.context.actor, &self.context.server.name, action)
    }

    /// Does housekeeping, and does it again if it found that the server had lost its session.
    async fn with_reconnect<T, F>(
        &mut self,
        work: impl Fn(Arc<Connection>) -> F,
    ) -> Result<(Arc<Connection>, T), Refusal>
    where
        F: Future<Output = Result<T, Refusal>>,
    {
        let Self { client, era, .. } = *self;
        let requester = self.context.requester();
        self.with_heartbeat(None, async {
            let mut connection = client.connect(requester, era).await?;
            let mut done = work(connection.clone()).await;
            if !connection.is_alive() {
                connection = client.connect(requester, era).await?;
                done = work(connection.clone()).await;
            }
            Ok((connection, done?))
        })
        .await
    }

    /// The server's pages come as one, since any of them might be left empty.
    pub async fn list_tools(&mut self, params: &Object<'_>) {
        let client = self.client;
        let requester = self.context.requester();
        let params = &raw(params);
        let list = |connection: Arc<Connection>| async move {
            client.list_tools(requester, &connection, Some(params)).await
        };
        let (connection, mut listing) = match self.with_reconnect(list).await {
            Ok(listed) => listed,
            Err(refusal) => return self.refuse(&refusal).await,
        };
        if listing.first.body.is_ok() {
            client.check_pins(requester, &connection, &self.rules, &mut listing);
        }
        if let Ok(first) = &mut listing.first.body {
            let permitted = |name: &str| self.could_permit(&McpAction::Tool { name: name.into() });
            let tools = listing.tools.into_iter().filter(|tool| permitted(&tool.name));
            let mut tools: Vec<_> = tools.map(|tool| tool.sent).collect();
            if !tools.is_empty() {
                tools.push(resume_tool());
            }
            let mut result = Object::of(first).unwrap_or_default();
            result.set("tools", &tools);
            result.remove("nextCursor");
            *first = raw(&result);
        }
        self.send_housekeeping_response(listing.first, listing.permit).await;
    }

    pub async fn pass_on(&mut self, params: &Object<'_>) {
        let Self { client, method, .. } = *self;
        let requester = self.context.requester();
        let sent = &raw(params);
        let ask = |connection: Arc<Connection>| async move {
            // A modern server has no session for the others to act on.
            if connection.era.is_modern() && !method.ends_with("/list") {
                return Ok(None);
            }
            client.ask(requester, &connection, method, sent).await.map(Some)
        };
        let answer = self.with_reconnect(ask).await.and_then(|(_, mut answer)| {
            if let Some(Ok(result)) = answer.as_mut().map(|answer| &mut answer.response.body) {
                *result = self.filtered(result, params)?;
            }
            Ok(answer)
        });
        match answer {
            Ok(Some(Answer { response, permit, .. })) => {
                self.send_housekeeping_response(response, permit).await
            }
            Ok(None) => self.send_result(raw(&Object::default())).await,
            Err(refusal) => self.refuse(&refusal).await,
        }
    }

    /// One page of a list of prompts, resources or templates. These may be long, so pages stay.
    fn filtered(&self, result: &RawValue, params: &Object) -> Result<Json, Refusal> {
        let (member, key, changed) = match self.method {
            "prompts/list" => ("prompts", "name", PROMPTS_CHANGED),
            "resources/list" => ("resources", "uri", RESOURCES_CHANGED),
            "resources/templates/list" => ("resourceTemplates", "uriTemplate", RESOURCES_CHANGED),
            _ => return Ok(result.to_owned()),
        };
        let unreadable = || unusable(format!("The server's list of {member} cannot be read."));
        let page = Object::of(result).filter(|page| page.spells(&[member]).is_ok());
        let mut page = page.ok_or_else(unreadable)?;
        if page.text("nextCursor").is_some_and(|next| Some(next) == params.text("cursor")) {
            return Err(unusable(format!(
                "The server's list of {member} never ends: its cursor repeats."
            )));
        }
        let mut items: Vec<&RawValue> = page.read(member).ok_or_else(unreadable)?;
        items.retain(|item| {
            let item = Object::of(item).filter(|item| item.spells(&[key]).is_ok());
            item.and_then(|item| item.read(key)).is_some_and(|named| {
                self.could_permit(&match key {
                    "name" => McpAction::GetPrompt { name: named },
                    "uri" => McpAction::ReadResource { uri: named },
                    _ => McpAction::ReadResource { uri: String::new() },
                })
            })
        });
        let items = raw(&items);
        page.set(member, &items);
        // A recorded page's cursor is signed already.
        if let Some(next) =
            page.read::<String>("nextCursor").filter(|next| !next.is_empty() && !looks_signed(next))
        {
            page.set("nextCursor", &self.context.sign_cursor(&next));
        }
        if let Some(session) = self.session {
            session.lists.lock().insert(changed);
        }
        Ok(raw(&page))
    }
}
