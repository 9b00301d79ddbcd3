//! Calls that need a permit: admitted, perhaps held, then carried to the server and back.

use std::pin::pin;
use std::time::Duration;

use http::StatusCode;
use serde_json::json;
use serde_json::value::RawValue;

use super::request::{Answered, McpRequest, adapt_to_client, input_schema};
use super::response::ClientEvent;
use crate::base::heavy;
use crate::base::json::{Json, Object, raw};
use crate::model::{Code, Delivery, Ending, McpAction, McpCall, Refusal};
use crate::net::mcp::envelope::{Message, Response, request_line};
use crate::net::mcp::protocol::{self, CANCELLED, PROGRESS};
use crate::pipeline::{self, Admitted, Authority, Permit, Presence, Waiting};
use crate::upstream::mcp::{self, Client, Connection, Role, SendOptions};

/// The members of a result that the gateway acts on.
const READ: [&str; 5] = ["resultType", "inputRequests", "requestState", "task", "taskId"];
const CANCEL_WITHIN: Duration = Duration::from_secs(5);

/// What the gateway reads in a server's result.
pub struct Reading<'a> {
    pub result: Object<'a>,
    pub ending: Ending,
    /// It is no task, and asks for no input.
    pub is_finished: bool,
}

impl<'a> Reading<'a> {
    pub fn of(body: &'a RawValue) -> Result<Self, Refusal> {
        let unreadable = |why| mcp::unusable(format!("The result cannot be read: {why}."));
        let result = heavy::off_worker(body.get().len(), || Object::of(body))
            .ok_or_else(|| unreadable("it is no object".into()))?;
        result.spells(&READ).map_err(unreadable)?;
        let is_error = result.get("isError").is_some_and(|flag| flag.get() == "true");
        let kind = result.get("resultType").map(RawValue::get);
        let is_finished = matches!(kind, None | Some("\"complete\""))
            && result.get("task").or(result.get("inputRequests")).is_none();
        Ok(Self {
            result,
            ending: if is_error { Ending::Failed } else { Ending::Completed },
            is_finished,
        })
    }
}

/// Adds what a tool call's approvers wrote to its content, which is what a model reads.
pub fn add_note(permit: &Permit, body: &mut Json) {
    let Some((note, mut result)) = permit.note().and_then(|note| Some((note, Object::of(body)?)))
    else {
        return;
    };
    if let Some(mut content) = result.read::<Vec<Json>>("content") {
        content
            .push(raw(&json!({"type": "text", "text": format!("Note from the approver: {note}")})));
        result.set("content", &content);
        *body = raw(&result);
    }
}

/// A request as the pipeline's caller.
pub struct McpCaller<'r, 'a, 'h> {
    request: &'r mut McpRequest<'a, 'h>,
    waiting: Waiting,
}

impl pipeline::Caller for McpCaller<'_, '_, '_> {
    fn waiting(&self) -> Waiting {
        self.waiting
    }

    async fn stay(&mut self, hold: &str, until: impl Future<Output = ()> + Send) -> Presence {
        let request = &mut *self.request;
        let mut until = pin!(until);
        let mut event = ClientEvent::Heartbeat;
        for count in 1.. {
            if matches!(event, ClientEvent::Heartbeat) {
                request.report_wait(hold, count).await;
            }
            request.writer.handle(event).await;
            if request.writer.is_abandoned() {
                break;
            }
            event = tokio::select! {
                () = &mut until => break,
                event = request.writer.next_event() => event,
            };
        }
        if request.writer.is_heard() { Presence::Listening } else { Presence::Gone }
    }
}

impl<'a, 'h> McpRequest<'a, 'h> {
    /// For the request's own call. A client that takes a task is given one, and does not wait.
    pub fn as_caller(&mut self) -> McpCaller<'_, 'a, 'h> {
        if self.takes_task() || self.method.starts_with("tasks/") {
            return McpCaller { request: self, waiting: Waiting::Never };
        }
        self.as_waiting_caller()
    }

    pub fn as_waiting_caller(&mut self) -> McpCaller<'_, 'a, 'h> {
        let waiting =
            if self.progress_token.is_some() { Waiting::WithProgress } else { Waiting::Plain };
        McpCaller { request: self, waiting }
    }

    fn takes_task(&self) -> bool {
        self.takes_tasks && self.method == "tools/call"
    }

    pub async fn admit(&mut self, action: McpAction, params: Json) -> Result<Admitted, Refusal> {
        let context = self.context;
        // Nobody is asked to approve a call that is already known to be impossible.
        if let McpAction::Tool { name } = &action
            && let Some(connection) = self.client.live()
            && self.client.matches_pin(&connection, &self.rules, name) == Some(false)
            && self.rules.could_permit(context.actor, &context.server.name, &action)
        {
            return Err(context.refuse(Client::drifted()).await);
        }
        if let Some(oauth) = context.server.personal_sign_in()
            && !context.gateway.is_playback()
            && self.rules.could_permit(context.actor, &context.server.name, &action)
            && let Err(refusal) = Box::pin(oauth.check_connected(context.actor)).await
        {
            return Err(context.refuse(refusal).await);
        }
        let call = protocol::call(&context.server.name, self.method, action, params);
        context.gateway.admit(context.actor, call, &mut self.as_caller()).await
    }

    /// Acts on the pipeline's answer, and responds.
    pub async fn respond(&mut self, admitted: Result<Admitted, Refusal>) {
        if let Err(refusal) = &admitted
            && let (Code::Pending, Some(hold)) = (refusal.code, &refusal.hold)
            && self.takes_task()
        {
            return Box::pin(self.begin_task(hold)).await;
        }
        match self.execute(admitted).await {
            Ok(answered) => self.send_response(answered, None).await,
            Err(refusal) => Box::pin(self.refuse(&refusal)).await,
        }
    }

    async fn report_wait(&mut self, hold: &str, count: u32) {
        let Some(token) = &self.progress_token else { return };
        // Progress must rise, and the server's own will follow this.
        let progress = f64::from(count) / 1e4;
        let message = format!("Awaiting approval ({hold})");
        let params = json!({"progressToken": token, "progress": progress, "message": message});
        self.writer.send(None, request_line(None, PROGRESS, &raw(&params)).as_bytes()).await;
    }

    pub async fn execute(
        &mut self,
        admitted: Result<Admitted, Refusal>,
    ) -> Result<Answered, Refusal> {
        let permit = match admitted? {
            Admitted::Forward(permit) => permit,
            Admitted::Stored(reply) => {
                let mut response = mcp::recorded(&reply)?;
                let status = adapt_to_client(self.era, self.method, &mut response, None);
                return Ok(Answered { status, response, ending: Ending::Completed, permit: None });
            }
        };
        let forwarded = permit.unless_revoked(pin!(self.forward(&permit))).await;
        match forwarded {
            Ok(answered) => Ok(Answered { permit: Some(permit), ..answered }),
            Err(cause) => Err(Box::pin(permit.fail(cause)).await),
        }
    }

    async fn forward(&mut self, permit: &Permit) -> Result<Answered, Refusal> {
        let call = permit.call().as_mcp().ok_or_else(|| mcp::unusable("It is not an MCP call."))?;
        let tool = call.action.tool();
        let client = self.client;
        let is_approved = permit.hold().is_some();
        // The rules may have changed while the call was held.
        let rules = if is_approved { self.context.gateway.rules() } else { self.rules.clone() };
        let connection = match client.ready(&rules, tool).filter(|_| !is_approved) {
            Some(connection) => connection,
            None => {
                let prepared =
                    client.prepare(self.context.requester(), &rules, permit, tool, self.era);
                self.with_heartbeat(Some(permit), Box::pin(prepared)).await?
            }
        };
        let id = client.server.next_id();
        let schema = tool.and_then(|tool| input_schema(&rules, &call.server, tool));
        let options = SendOptions { id, era: self.era, schema, role: Role::Call };
        let exchanged = async {
            // Pinned here, or `with_heartbeat` would hold each future twice.
            let mut exchange = {
                let sent = pin!(client.send(Authority::Permit(permit), &connection, options));
                self.with_heartbeat(Some(permit), sent).await?
            };
            self.writer.outgoing = None;
            loop {
                let message = self.with_heartbeat(Some(permit), pin!(exchange.next())).await?;
                match message {
                    Message::Response(response) => {
                        return Ok::<_, Refusal>((response, exchange.status()));
                    }
                    Message::Request(request) => {
                        Box::pin(self.relay(permit, Some(&connection), request, None)).await?;
                    }
                }
            }
        };
        match exchanged.await {
            Ok((response, status)) => {
                permit.mark_answering();
                self.check_response(permit, call, response, status).await
            }
            Err(refusal) => {
                if !connection.is_alive() {
                    self.session_lost = !client.server.is_stdio() && self.session.is_some();
                } else if permit.may_have_been_sent() && refusal.delivery != Some(Delivery::Sent) {
                    Box::pin(self.cancel_upstream(&connection, id)).await;
                }
                Err(refusal)
            }
        }
    }

    /// Tells the server that nobody waits any more. Over modern HTTP, hanging up has done that.
    pub async fn cancel_upstream(&mut self, connection: &Connection, id: u64) {
        if connection.is_alive() && (self.client.server.is_stdio() || !connection.era.is_modern()) {
            let params = raw(&json!({"requestId": id}));
            let told = self.client.notify(self.context.requester(), connection, CANCELLED, params);
            let _ = tokio::time::timeout(CANCEL_WITHIN, told).await;
        }
    }

    /// Looks at a response before the agent does. A finished result passes untouched.
    async fn check_response(
        &mut self,
        permit: &Permit,
        call: &McpCall,
        mut response: Response,
        upstream: Option<StatusCode>,
    ) -> Result<Answered, Refusal> {
        let mut ending = Ending::Failed;
        let mut fits = false;
        if let Ok(body) = &mut response.body {
            let reading = Reading::of(body)?;
            let mut result = reading.result;
            ending = reading.ending;
            fits = result.get("resultType").is_some() && call.method == "tools/call";
            if !reading.is_finished || call.action == McpAction::Housekeeping {
                Box::pin(self.continue_round(permit, &mut result)).await?;
                self.sign_task_ids(&mut result);
                *body = raw(&result);
            }
            add_note(permit, body);
        } else {
            Box::pin(self.admit_elicitations_in_error(&response)).await?;
        }
        let (Ok(body) | Err(body)) = &response.body;
        permit.charge(body.get().len()).await?;
        let status = if fits {
            StatusCode::OK
        } else {
            adapt_to_client(self.era, self.method, &mut response, upstream)
        };
        Ok(Answered { status, response, ending, permit: None })
    }
}
