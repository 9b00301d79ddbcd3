//! What a server says to the agent besides responses. Its requests are governed like any call.

use http::StatusCode;
use serde_json::value::RawValue;

use super::turn::{Turn, refusal_error};
use super::{Caller, Rejection};
use crate::base::json::{Json, Object, raw};
use crate::model::{Call, Code, Ending, McpAction, Refusal};
use crate::net::mcp::envelope::{Request, Response, request_line};
use crate::net::mcp::protocol::{
    self, ACKNOWLEDGED, CANCELLED, PROGRESS, SUBSCRIPTION, TOOLS_CHANGED,
};
use crate::pipeline::{Admission, Permit};
use crate::upstream::Failure;
use crate::upstream::mcp::{self, Connection, Link};

const NOTIFICATIONS: [&str; 10] = [
    PROGRESS,
    CANCELLED,
    ACKNOWLEDGED,
    TOOLS_CHANGED,
    "notifications/prompts/list_changed",
    "notifications/resources/list_changed",
    "notifications/resources/updated",
    "notifications/message",
    "notifications/elicitation/complete",
    "notifications/tasks/status",
];

/// An id that was given on one connection answers nothing on another.
fn purpose(over: &Connection) -> String {
    format!("request {}", over.name())
}

/// Charges bytes that are about to reach the agent to its budgets.
pub async fn release(permit: &Permit, bytes: usize) -> Result<(), Failure> {
    permit.release(bytes).await.map_err(|refusal| Failure { ending: Ending::Aborted, refusal })
}

impl Turn<'_, '_> {
    /// Passes on a server's notification or request, as the event `event` if that is given.
    pub async fn relay(
        &mut self,
        permit: &Permit,
        over: Option<&Connection>,
        request: Request,
        event: Option<&str>,
    ) -> Result<(), Failure> {
        let line = match (&request.id, over) {
            (None, _) => self.notification(&request),
            (Some(id), Some(over)) => self.request(over, id, &request).await,
            (Some(_), None) => None,
        };
        if let Some(line) = line {
            release(permit, line.len()).await?;
            self.outlet.send(event, line.as_bytes()).await;
        }
        Ok(())
    }

    /// A notification in the client's terms, unless it is unknown or about nothing of the client's.
    fn notification(&self, Request { method, params, .. }: &Request) -> Option<String> {
        let mut params = Object::of(params).filter(|_| NOTIFICATIONS.contains(&method.as_str()))?;
        match method.as_str() {
            PROGRESS => params.set("progressToken", self.progress_token.as_ref()?),
            CANCELLED => {
                let id = params.get("requestId")?.get();
                let (_, given) = self.asked.iter().find(|(own, _)| own.get() == id)?;
                params.set("requestId", given);
            }
            _ => self.claim_tasks(&mut params),
        }
        if self.method == "subscriptions/listen" {
            params.edit("_meta", |meta| meta.set(SUBSCRIPTION, self.id));
        }
        Some(request_line(None, method, &raw(&params)))
    }

    /// A request for the client, if policy permits it. Otherwise the server is told why not.
    async fn request(
        &mut self,
        over: &Connection,
        id: &RawValue,
        request: &Request,
    ) -> Option<String> {
        let (asker, method) = (self.caller.asker(), &request.method);
        if self.session.is_none() || !self.outlet.streams {
            self.link.decline(asker, over, request).await;
            return None;
        }
        let params = match self.govern(method, request.params.clone()).await {
            Ok(params) => params,
            Err(refusal) => {
                let response = Response::new(id, Err(refusal_error(&refusal)));
                let _ = self.link.respond(asker, over, method, &response).await;
                return None;
            }
        };
        let mut params = Object::of(&params)?;
        self.claim_tasks(&mut params);
        let given = self.caller.sign(&purpose(over), &(method, id));
        let line = request_line(Some(&raw(&given)), method, &raw(&params));
        self.asked.truncate(31);
        self.asked.push_front((id.to_owned(), given));
        Some(line)
    }

    /// Decides and records what a server asks of the agent, and gives the parameters to pass on.
    pub async fn govern(&mut self, method: &str, params: Json) -> Result<Json, Refusal> {
        let Caller { gateway, actor, server, .. } = self.caller;
        let Some(action) = protocol::server_action(method) else {
            let refusal = Refusal::new(Code::Denied, protocol::unknown(method).reason);
            return Err(self.caller.refuse(refusal).await);
        };
        // A ping needs no permit, so it may carry nothing.
        let params =
            if action == McpAction::Housekeeping { raw(&Object::default()) } else { params };
        let call = protocol::call(&server.name, method, action, params.clone());
        let admission = match gateway.admit(actor, call).await {
            Admission::Held(held) => self.wait(held).await,
            other => other,
        };
        match admission {
            Admission::Forward(permit) => {
                let stored = if let Call::Mcp(call) = &**permit.call() {
                    Some(call.params.clone())
                } else {
                    None
                };
                // The client's answer comes in a request of its own, with a record of its own.
                permit.finish(mcp::outcome(StatusCode::ACCEPTED, b"", false, 0));
                Ok(stored.unwrap_or(params))
            }
            Admission::Refused(refusal) => Err(refusal),
            _ => Err(Refusal::new(Code::Denied, "The server's request cannot be passed on.")),
        }
    }

    /// A legacy error may send the user to web pages, which is elicitation by another road.
    pub async fn govern_error(&mut self, response: &Response) -> Result<(), Failure> {
        let (Some(-32042), Err(error)) = (response.error_code(), &response.body) else {
            return Ok(());
        };
        let error = Object::of(error).unwrap_or_default();
        let pages: Option<Vec<Json>> =
            error.object("data").and_then(|data| data.read("elicitations"));
        for page in pages.unwrap_or_default() {
            self.govern_embedded("elicitation/create", page).await?;
        }
        Ok(())
    }

    /// Governs a request that came inside a response, which fails if the request is refused.
    pub async fn govern_embedded(&mut self, method: &str, params: Json) -> Result<(), Failure> {
        let depth = self.caller.gateway.config.limits.json_depth.get();
        let strict = crate::base::json::Strict { depth, fold: true };
        strict.check(params.get()).map_err(|why| {
            mcp::unusable(format!("The server's request for input cannot be read: {why}."))
        })?;
        let governed = self.govern(method, params).await;
        governed.map(drop).map_err(|refusal| Failure { ending: Ending::Aborted, refusal })
    }
}

/// Passes on a client's response, if it is to a request that policy let through.
pub async fn answer(
    caller: Caller<'_>,
    link: &Link,
    response: Response,
) -> Result<Result<(), Failure>, Rejection> {
    let asked = link.live().and_then(|over| {
        let given: &str = serde_json::from_str(response.id.get()).ok()?;
        Some((caller.verify::<(String, Json)>(&purpose(&over), given)?, over))
    });
    let Some(((method, id), over)) = asked else {
        return Err(
            Refusal::new(Code::BadRequest, "The server made no request with this id.").into()
        );
    };
    Ok(link.respond(caller.asker(), &over, &method, &Response::new(&id, response.body)).await)
}
