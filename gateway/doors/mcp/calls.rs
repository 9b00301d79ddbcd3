//! Calls that need a permit: admitted, perhaps held, then carried to the server and back.

use std::pin::pin;
use std::time::Duration;

use http::StatusCode;
use serde_json::json;
use serde_json::value::RawValue;

use super::outlet::Stir;
use super::relay::release;
use super::turn::{Answered, Turn, input_schema};
use crate::base::json::{Json, Object, raw};
use crate::model::{Call, Code, Ending, McpAction, McpCall, Refusal};
use crate::net::mcp::envelope::{Message, Response, request_line};
use crate::net::mcp::protocol::{self, CANCELLED, CAPABILITIES, PROGRESS, TASKS};
use crate::pipeline::{Admission, Held, Permit};
use crate::upstream::mcp::{self, Connection, Link, Role};
use crate::upstream::{Failure, Warrant};

/// The members of a result that the gateway acts on.
const READ: [&str; 5] = ["resultType", "inputRequests", "requestState", "task", "taskId"];

impl Turn<'_, '_> {
    pub async fn admit(&mut self, action: McpAction, params: Json) -> Admission {
        // Nobody is asked to approve a call that is already known to be impossible.
        if let McpAction::Tool { name } = &action
            && let Some(over) = self.link.live()
            && self.link.is_sound(&over, &self.rules, name) == Some(false)
            && self.rules.could_permit(self.caller.actor, &self.caller.server.name, &action)
        {
            return Admission::Refused(self.caller.refuse(Link::drifted()).await);
        }
        let call = protocol::call(&self.caller.server.name, self.method, action, params);
        self.caller.gateway.admit(self.caller.actor, call).await
    }

    /// Acts on the pipeline's answer, and responds.
    pub async fn see_through(&mut self, admission: Admission) {
        let admission = match admission {
            Admission::Held(held) if self.takes_tasks && self.method == "tools/call" => {
                return Box::pin(self.begin_task(&held)).await;
            }
            Admission::Held(held) => Box::pin(self.wait(held)).await,
            other => other,
        };
        match self.carry_out(admission).await {
            Ok(answered) => self.conclude(answered, None).await,
            Err(refusal) => Box::pin(self.refuse(&refusal)).await,
        }
    }

    /// Waits for an approver, showing the client that the call is alive.
    pub async fn wait(&mut self, mut held: Held) -> Admission {
        let gateway = self.caller.gateway;
        let patience = match self.progress_token {
            Some(_) => gateway.config.approval.wait_with_progress(),
            None => gateway.config.approval.wait(),
        };
        let deadline = tokio::time::Instant::now() + patience;
        let (mut beats, mut stir) = (0, Stir::Heartbeat);
        while !patience.is_zero() {
            if matches!(stir, Stir::Heartbeat) {
                beats += 1;
                self.report_wait(held.id(), beats).await;
            }
            self.outlet.heed(stir).await;
            if self.outlet.is_abandoned() {
                break;
            }
            stir = tokio::select! {
                () = held.settled(deadline - tokio::time::Instant::now()) => break,
                stir = self.outlet.stirred() => stir,
            };
        }
        // An approval is left unspent for a caller who would not hear the result.
        if self.outlet.is_heard() {
            gateway.after_wait(held).await
        } else {
            Admission::Refused(held.refusal().clone())
        }
    }

    async fn report_wait(&mut self, hold: &str, beats: u32) {
        let Some(token) = &self.progress_token else { return };
        // Progress must rise, and the server's own will follow this.
        let (progress, message) = (f64::from(beats) / 1e4, format!("Awaiting approval ({hold})"));
        let params = json!({"progressToken": token, "progress": progress, "message": message});
        self.outlet.send(None, request_line(None, PROGRESS, &raw(&params)).as_bytes()).await;
    }

    pub async fn carry_out(&mut self, admission: Admission) -> Result<Answered, Refusal> {
        match admission {
            Admission::Forward(permit) => {
                self.approval = permit.hold().map(str::to_owned).or(self.approval.take());
                match self.forward(&permit).await {
                    Ok(answered) => Ok(Answered { permit: Some(permit), ..answered }),
                    Err(failure) => Err(Self::fail(permit, failure)),
                }
            }
            Admission::Stored(reply) => {
                let mut response = mcp::recorded(&reply).map_err(|failure| failure.refusal)?;
                let status = self.fit(&mut response, None);
                Ok(Answered { status, response, failed: false, permit: None })
            }
            Admission::Held(held) => Err(held.refusal().clone()),
            Admission::Refused(refusal) => Err(refusal),
            Admission::NeedsBody => Err(Refusal::new(Code::Denied, "The call cannot be decided.")),
        }
    }

    async fn forward(&mut self, permit: &Permit) -> Result<Answered, Failure> {
        let Call::Mcp(call) = &**permit.call() else {
            return Err(mcp::unusable("The stored call is not an MCP call."));
        };
        let tool = if let McpAction::Tool { name } = &call.action { Some(&**name) } else { None };
        let (link, asker, approved) = (self.link, self.caller.asker(), permit.hold().is_some());
        // The rules may have changed while the call was held.
        let rules = if approved { self.caller.gateway.rules.current() } else { self.rules.clone() };
        let over = match link.ready(&rules, tool).filter(|_| !approved) {
            Some(over) => over,
            None => {
                let prepared = Box::pin(link.prepare(asker, &rules, tool, (self.modern, approved)));
                let prepared = self.attend(Some(permit), prepared).await;
                prepared.map_err(|failure| match failure.ending {
                    Ending::Unknown | Ending::Aborted => {
                        Failure { ending: Ending::Blocked, ..failure }
                    }
                    _ => failure,
                })?
            }
        };
        let fitted = self.fitted(call, &over);
        let id = link.server.next_id();
        let request = (id, &*call.method, fitted.as_deref().unwrap_or(&call.params));
        let schema = tool.and_then(|tool| input_schema(&rules, &call.server, tool));
        let exchanged = async {
            // Pinned here, or `attend` would hold each future twice.
            let mut exchange = {
                let sent =
                    pin!(link.send(Warrant::Permit(permit), &over, request, schema, Role::Call));
                self.attend(Some(permit), sent).await?
            };
            loop {
                let message = self.attend(Some(permit), pin!(exchange.next())).await?;
                match message {
                    Message::Response(response) => return Ok((response, exchange.status())),
                    Message::Request(request) => {
                        Box::pin(self.relay(permit, Some(&over), request, None)).await?;
                    }
                }
            }
        };
        match exchanged.await {
            Ok((response, status)) => self.review(permit, call, response, status).await,
            Err(failure) => {
                Box::pin(self.give_up(&over, id, &failure)).await;
                Err(failure)
            }
        }
    }

    /// The call's parameters, if they must differ for this server. Only `_meta` ever does.
    fn fitted(&self, call: &McpCall, over: &Connection) -> Option<Json> {
        if self.approval.is_none() {
            return (over.modern != self.modern)
                .then(|| protocol::in_era(&call.params, over.modern));
        }
        // A stored call may come from a client of the other era. And its result must be the
        // tool's own, not a task of the server's inside the gateway's.
        let params = protocol::in_era(&call.params, over.modern);
        let mut params = Object::of(&params)?;
        params.amend("_meta", |meta| {
            meta.amend(CAPABILITIES, |declared| {
                declared.amend("extensions", |all| all.remove(TASKS))
            });
        });
        Some(raw(&params))
    }

    /// Tells the server that nobody waits any more. Over modern HTTP, hanging up has done that.
    pub async fn give_up(&mut self, over: &Connection, id: u64, failure: &Failure) {
        let stdio = self.link.server.is_stdio();
        if !over.is_alive() {
            self.session_lost = !stdio && self.session.is_some();
        } else if matches!(failure.ending, Ending::Unknown | Ending::Aborted)
            && (stdio || !over.modern)
        {
            let params = raw(&json!({"requestId": id}));
            let told = self.link.notify(self.caller.asker(), over, CANCELLED, params);
            let _ = tokio::time::timeout(Duration::from_secs(5), told).await;
        }
    }

    /// Looks at a response before the agent does. A finished result passes untouched.
    async fn review(
        &mut self,
        permit: &Permit,
        call: &McpCall,
        mut response: Response,
        upstream: Option<StatusCode>,
    ) -> Result<Answered, Failure> {
        let (mut failed, mut fits) = (true, false);
        if let Ok(body) = &mut response.body {
            let unreadable = |why| mcp::unusable(format!("The result cannot be read: {why}."));
            let mut result =
                Object::of(body).ok_or_else(|| unreadable("it is no object".into()))?;
            result.spells(&READ).map_err(unreadable)?;
            failed = result.get("isError").is_some_and(|flag| flag.get() == "true");
            let kind = result.get("resultType").map(RawValue::get);
            fits = kind.is_some() && call.method == "tools/call";
            let finished = matches!(kind, None | Some("\"complete\""))
                && result.get("task").or(result.get("inputRequests")).is_none();
            if !finished || call.action == McpAction::Housekeeping {
                Box::pin(self.continue_round(permit, &mut result)).await?;
                self.claim_tasks(&mut result);
                *body = raw(&result);
            }
        } else {
            Box::pin(self.govern_error(&response)).await?;
        }
        let (Ok(body) | Err(body)) = &response.body;
        release(permit, body.get().len()).await?;
        let status = if fits { StatusCode::OK } else { self.fit(&mut response, upstream) };
        Ok(Answered { status, response, failed, permit: None })
    }
}
