//! Finds the server that a request to `/mcp` is for, and puts that server's own names in it.

use serde::de::IgnoredAny;

use super::Merged;
use super::search::{self, CALL, SEARCH};
use crate::base::json::Object;
use crate::base::text;
use crate::doors::mcp::Rejection;
use crate::doors::mcp::incoming::Head;
use crate::doors::mcp::rounds::hold_to_resume;
use crate::doors::mcp::session::ServerActors;
use crate::doors::mcp::signed::Signer;
use crate::doors::mcp::tasks::unknown_task;
use crate::model::{Code, Door, McpAction, Refusal};
use crate::net::mcp::protocol::{INVALID_PARAMS, RESUME, Violation};

pub enum Route<'a> {
    /// With what the request asks of that server.
    Server(&'a ServerActors, McpAction),
    /// The gateway answers it.
    Gateway,
    /// It is in the log.
    Refused(Refusal),
}

impl<'a> Merged<'a> {
    pub async fn route(
        &self,
        head: &Head<'_>,
        asked: McpAction,
        params: &mut Object<'_>,
    ) -> Result<Route<'a>, Rejection> {
        let McpAction::Tool { name } = &asked else {
            return Box::pin(self.route_other(head, asked, params)).await;
        };
        let routed = match name.as_str() {
            SEARCH => return Ok(Route::Gateway),
            RESUME => return Ok(Box::pin(self.route_resume(asked, params)).await),
            CALL => search::unwrap_call(params).and_then(|name| self.route_tool(&name, params)),
            name => self.route_tool(name, params),
        };
        Ok(match routed {
            Ok(route) => route,
            Err(refusal) => Route::Refused(Box::pin(self.recorded(refusal)).await),
        })
    }

    fn route_tool(&self, full_name: &str, params: &mut Object) -> Result<Route<'a>, Refusal> {
        let tool = self.rules.directory().tools.get(full_name);
        let (tool, server) =
            tool.and_then(|tool| Some((tool, self.server(&tool.server)?))).ok_or_else(|| {
                let name = text::shorten(full_name, 100);
                let source = if self.searches { SEARCH } else { "tools/list" };
                Refusal::new(
                    Code::NotFound,
                    format!("No tool is named {name:?}. Use a name that {source} gives."),
                )
            })?;
        params.set("name", &tool.name);
        Ok(Route::Server(server, McpAction::Tool { name: tool.name.clone() }))
    }

    async fn route_resume(&self, asked: McpAction, params: &Object<'_>) -> Route<'a> {
        let found = async {
            let hold = match hold_to_resume(params) {
                Ok(hold) => hold,
                Err(refusal) => return Err(self.recorded(refusal).await),
            };
            let held = self.door.gateway.resumable(Door::Mcp, self.actor, &hold).await?;
            if let Some(server) = held.call().as_mcp().and_then(|call| self.server(&call.server)) {
                return Ok(server);
            }
            let reason =
                "That hold is not for a tool that is served here. Repeat its call instead.";
            Err(self.recorded(Refusal::new(Code::BadRequest, reason)).await)
        };
        found.await.map_or_else(Route::Refused, |server| Route::Server(server, asked))
    }

    async fn route_other(
        &self,
        head: &Head<'_>,
        asked: McpAction,
        params: &mut Object<'_>,
    ) -> Result<Route<'a>, Rejection> {
        let prompt = |full_name: &str| {
            let prompt = self.rules.directory().prompts.get(full_name);
            let found = prompt.and_then(|it| Some((self.server(&it.server)?, it.name.clone())));
            found.ok_or_else(|| {
                let reason = format!("No prompt is named {:?}.", text::shorten(full_name, 100));
                not_found(reason)
            })
        };
        let is_of_prompt =
            params.object("ref").is_some_and(|of| of.text("type").as_deref() == Some("ref/prompt"));
        let uri = match &asked {
            McpAction::GetPrompt { name } => {
                let (server, name) = prompt(name)?;
                params.set("name", &name);
                return Ok(Route::Server(server, McpAction::GetPrompt { name }));
            }
            McpAction::Complete { name } if is_of_prompt => {
                let (server, name) = prompt(name)?;
                params.edit("ref", |of| of.set("name", &name));
                return Ok(Route::Server(server, McpAction::Complete { name }));
            }
            _ if head.method.starts_with("tasks/") => {
                return Ok(Route::Server(
                    self.server_of_task(params).ok_or_else(unknown_task)?,
                    asked,
                ));
            }
            McpAction::Complete { name } => name.as_str().into(),
            _ if head.method == "resources/unsubscribe" => params.text("uri").unwrap_or_default(),
            action => match action.uri() {
                Some(uri) => uri.into(),
                None => return Ok(Route::Gateway),
            },
        };
        let server = self.server_of_resource(&uri, head.era).await.map_err(not_found)?;
        Ok(Route::Server(server, asked))
    }

    /// A task's id is signed for its server alone.
    fn server_of_task(&self, params: &Object) -> Option<&'a ServerActors> {
        let id = params.text("taskId")?;
        self.servers().find(|actors| {
            let signer =
                Signer { keys: &self.door.keys, actor: self.actor, server: &actors.server.name };
            signer.verify::<IgnoredAny>("task", &id).is_some()
        })
    }
}

pub fn not_found(reason: String) -> Rejection {
    let refusal = Refusal::new(Code::NotFound, &reason);
    Rejection {
        status: http::StatusCode::OK,
        refusal,
        ..Violation::new(INVALID_PARAMS, reason).into()
    }
}
