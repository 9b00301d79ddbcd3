//! What a server says to the agent besides responses. Its requests are governed like any call.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::housekeeping::{self, log_level};
use super::request::{McpRequest, refusal_error};
use super::{Context, Rejection, Session};
use crate::base::json::{Json, Object, raw};
use crate::base::random::random_id;
use crate::model::now;
use crate::model::{Code, Ending, McpAction, Refusal};
use crate::net::mcp::envelope::{Request, Response, request_line};
use crate::net::mcp::protocol::{
    self, ACKNOWLEDGED, CANCELLED, PROGRESS, SUBSCRIPTION, TOOLS_CHANGED,
};
use crate::pipeline::{Admitted, Permit};
use crate::upstream::mcp::{self, Client, Connection};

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

/// How long a client has to answer a server's request.
const TIME_TO_ANSWER: Duration = Duration::from_hours(24);

/// What the id of a server's request stands for, once it is passed on to the client.
#[derive(Serialize, Deserialize)]
struct Asked {
    method: String,
    /// The server's own id.
    id: Json,
    /// Spent by the first answer.
    nonce: String,
    expires: Timestamp,
}

/// An id that was given on one connection answers nothing on another.
fn purpose(connection: &Connection) -> String {
    format!("request {}", connection.name())
}

impl McpRequest<'_, '_> {
    /// Passes on a server's notification or request, as the event `event` if that is given.
    pub async fn relay(
        &mut self,
        permit: &Permit,
        connection: Option<&Connection>,
        request: Request,
        event: Option<&str>,
    ) -> Result<(), Refusal> {
        let line = match (&request.id, connection) {
            (None, _) => self.notification(&request),
            (Some(id), Some(connection)) => self.request(connection, id, &request).await,
            (Some(_), None) => None,
        };
        if let Some(line) = line {
            // The log keeps one message to a line.
            permit.release(format!("{line}\n").as_bytes()).await?;
            self.writer.send(event, line.as_bytes()).await;
        }
        Ok(())
    }

    /// A notification in the client's terms, unless it is unknown or about nothing of the client's.
    pub fn notification(&self, Request { method, params, .. }: &Request) -> Option<String> {
        let mut params = Object::of(params).filter(|_| NOTIFICATIONS.contains(&method.as_str()))?;
        match method.as_str() {
            PROGRESS => params.set("progressToken", self.progress_token.as_ref()?),
            CANCELLED => {
                let id = params.get("requestId")?.get();
                let (_, given) = self.asked.iter().find(|(own, _)| own.get() == id)?;
                params.set("requestId", given);
            }
            "notifications/message" => {
                let least = self.context.least_log_level.map(|it| it.load(Ordering::Relaxed));
                if log_level(&params).zip(least).is_some_and(|(level, least)| level < least) {
                    return None;
                }
                self.sign_task_ids(&mut params);
            }
            _ => self.sign_task_ids(&mut params),
        }
        if self.method == "subscriptions/listen" {
            params.edit("_meta", |meta| meta.set(SUBSCRIPTION, self.id));
        }
        Some(request_line(None, method, &raw(&params)))
    }

    /// A request for the client, if policy permits it. Otherwise the server is told why not.
    async fn request(
        &mut self,
        connection: &Connection,
        id: &RawValue,
        request: &Request,
    ) -> Option<String> {
        let requester = self.context.requester();
        let method = &request.method;
        if self.session.is_none() || !self.writer.streams {
            self.client.decline(requester, connection, request).await;
            return None;
        }
        let params = match self.admit_server_request(method, request.params.clone()).await {
            Ok(params) => params,
            Err(refusal) => {
                let response = Response::new(id, Err(refusal_error(&refusal)));
                let _ = self.client.respond(requester, connection, method, &response).await;
                return None;
            }
        };
        let mut params = Object::of(&params)?;
        self.sign_task_ids(&mut params);
        params.amend("_meta", |meta| {
            if let Some(token) = meta.read::<Json>("progressToken") {
                meta.set("progressToken", &self.context.sign("progress", &token));
            }
        });
        let asked = Asked {
            method: method.clone(),
            id: id.to_owned(),
            nonce: random_id::<16>(),
            expires: now() + TIME_TO_ANSWER,
        };
        let given = self.context.sign(&purpose(connection), &asked);
        let line = request_line(Some(&raw(&given)), method, &raw(&params));
        self.asked.truncate(31);
        self.asked.push_front((id.to_owned(), given));
        Some(line)
    }

    /// Decides and records what a server asks of the agent, and gives the parameters to pass on.
    pub async fn admit_server_request(
        &mut self,
        method: &str,
        params: Json,
    ) -> Result<Json, Refusal> {
        let Context { gateway, actor, server, .. } = self.context;
        let Some(action) = protocol::server_action(method) else {
            let refusal = Refusal::new(Code::Denied, protocol::unknown(method).reason);
            return Err(self.context.refuse(refusal).await);
        };
        // A ping needs no permit, so it may carry nothing.
        let params =
            if action == McpAction::Housekeeping { raw(&Object::default()) } else { params };
        let call = protocol::call(&server.name, method, action, params.clone());
        match Box::pin(gateway.admit(actor, call, &mut self.as_waiting_caller())).await? {
            Admitted::Forward(permit) => {
                // The client's answer comes in a request of its own, with a record of its own.
                permit.complete_with(StatusCode::ACCEPTED, b"", Ending::Completed);
                permit.mark_delivered();
                Ok(permit.call().as_mcp().map_or(params, |call| call.params.clone()))
            }
            Admitted::Stored(_) => {
                Err(Refusal::new(Code::Denied, "The server's request cannot be passed on."))
            }
        }
    }

    /// A legacy error may send the user to web pages, which is elicitation by another road.
    pub async fn admit_elicitations_in_error(
        &mut self,
        response: &Response,
    ) -> Result<(), Refusal> {
        let (Some(protocol::URL_ELICITATION), Err(error)) = (response.error_code(), &response.body)
        else {
            return Ok(());
        };
        let error = Object::of(error).unwrap_or_default();
        let pages: Option<Vec<Json>> =
            error.object("data").and_then(|data| data.read("elicitations"));
        for page in pages.unwrap_or_default() {
            self.admit_embedded_request("elicitation/create", page).await?;
        }
        Ok(())
    }

    /// Governs a request that came inside a response, which fails if the request is refused.
    pub async fn admit_embedded_request(
        &mut self,
        method: &str,
        params: Json,
    ) -> Result<(), Refusal> {
        let depth = self.context.gateway.limits().json_depth.get();
        let strict = crate::base::json::Strict { depth, fold: true };
        strict.check(params.get()).map_err(|why| {
            mcp::unusable(format!("The server's request for input cannot be read: {why}."))
        })?;
        self.admit_server_request(method, params).await.map(drop)
    }
}

/// Passes on a client's one response to a request that policy let through, and still would.
pub async fn answer(
    context: Context<'_>,
    client: &Client,
    response: Response,
) -> Result<Result<(), Refusal>, Rejection> {
    let refuse = |code, reason| Err(Refusal::new(code, reason).into());
    let (Asked { method, id, nonce, expires }, connection) =
        asked(context, client, &response).ok_or_else(unasked)?;
    let Context { gateway, actor, server, .. } = context;
    let could_permit = |action| gateway.rules().could_permit(actor, &server.name, &action);
    if !protocol::server_action(&method).is_some_and(could_permit) {
        return refuse(Code::Denied, "The server may no longer make this request.");
    }
    if !gateway.spend_nonce(&nonce, expires).await? {
        return refuse(
            Code::BadRequest,
            "The server's request was already answered, or is too old.",
        );
    }
    // A ping needs no permit, so its answer may carry nothing either.
    let body = if method == "ping" { Ok(raw(&Object::default())) } else { response.body };
    let response = Response::new(&id, body);
    let sent = client.respond(context.requester(), &connection, &method, &response).await;
    if sent.as_ref().is_err_and(|refusal| !refusal.may_have_been_sent()) {
        gateway.give_back_nonce(&nonce).await;
    }
    Ok(sent)
}

const ROOTS_CHANGED: &str = "notifications/roots/list_changed";

pub fn check_notification(Request { method, .. }: &Request) -> Result<(), Rejection> {
    match method.as_str() {
        CANCELLED | PROGRESS | ROOTS_CHANGED | "notifications/initialized" => Ok(()),
        _ => Err(Rejection::unknown_notification(method)),
    }
}

/// Acts on a client's notification. The gateway ends each handshake with the server itself.
pub async fn notify(
    context: Context<'_>,
    session: Option<&Session>,
    client: &Client,
    Request { method, params, .. }: &Request,
) -> Result<(), Refusal> {
    let params = Object::of(params).unwrap_or_default();
    let clean = match method.as_str() {
        CANCELLED => {
            session.zip(params.get("requestId")).inspect(|(session, id)| session.cancel(id));
            None
        }
        PROGRESS => housekeeping::progress(context, &params),
        ROOTS_CHANGED => Some(raw(&Object::default())),
        _ => None,
    };
    match clean.zip(client.live().filter(|connection| !connection.era.is_modern())) {
        Some((clean, connection)) => {
            client.notify(context.requester(), &connection, method, clean).await
        }
        None => Ok(()),
    }
}

/// The server's request that a response answers, if it came on this client's connection.
fn asked(
    context: Context,
    client: &Client,
    response: &Response,
) -> Option<(Asked, Arc<Connection>)> {
    let connection = client.live()?;
    let given: &str = serde_json::from_str(response.id.get()).ok()?;
    Some((context.verify(&purpose(&connection), given)?, connection))
}

pub fn was_asked(context: Context, client: &Client, response: &Response) -> bool {
    asked(context, client, response).is_some()
}

pub fn unasked() -> Rejection {
    Refusal::new(Code::BadRequest, "The server made no request with this id.").into()
}
