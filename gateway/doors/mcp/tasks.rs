//! Tasks: a hold as a task for clients that take one, and a server's own tasks bound to their actor.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Context;
use super::Rejection;
use super::housekeeping::only_meta;
use super::request::{McpRequest, refusal_result};
use super::rounds::governed_inputs;
use crate::base::config::Size;
use crate::base::json::{Json, Object, raw};
use crate::model::Delivery;
use crate::model::{Code, Door, Hold, HoldState, McpAction, Refusal, Voiding};
use crate::net::mcp::protocol::Era;
use crate::net::mcp::protocol::{INVALID_PARAMS, Violation};
use crate::pipeline::Admitted;

const POLL_MS: u32 = 1000;
const RELATED: &str = "io.modelcontextprotocol/related-task";

/// What this process knows of holds' tasks beyond the store, which hands a result out only once.
pub struct Tasks(moka::sync::Cache<String, Progress>);

#[derive(Clone)]
enum Progress {
    Working,
    Cancelled,
    /// The `result` or the `error` of the call.
    Answered(Arc<Result<Json, Json>>),
}

/// What a task's id says.
#[derive(Serialize, Deserialize)]
enum Ticket {
    Hold(String),
    Server(String),
}

impl Tasks {
    pub fn new(capacity: Size, lifetime: Duration) -> Self {
        let weight = |_: &String, progress: &Progress| match progress {
            Progress::Answered(body) => {
                let (Ok(body) | Err(body)) = &**body;
                u32::try_from(body.get().len() + 256).unwrap_or(u32::MAX)
            }
            Progress::Working | Progress::Cancelled => 256,
        };
        let cache = moka::sync::Cache::builder().weigher(weight).max_capacity(capacity.0 as u64);
        Self(cache.time_to_live(lifetime).build())
    }
}

pub fn unknown_task() -> Rejection {
    let violation = Violation::new(INVALID_PARAMS, "This actor has no task with that id.");
    Rejection { status: http::StatusCode::OK, ..violation.into() }
}

impl McpRequest<'_, '_> {
    /// Binds the ids of the server's tasks to this actor, wherever a message has them.
    pub fn sign_task_ids(&self, message: &mut Object) {
        let claim = |task: &mut Object| {
            if let Some(id) = task.read("taskId") {
                task.set("taskId", &self.context.sign("task", &Ticket::Server(id)));
            }
        };
        claim(message);
        message.amend("task", claim);
        message.amend("_meta", |meta| meta.amend(RELATED, claim));
    }

    pub async fn begin_task(&mut self, hold: &str) {
        match self.context.gateway.own_hold(Door::Mcp, self.context.actor, hold).await {
            Ok(hold) => {
                self.send_result(self.view(&hold, &Progress::Working, "task")).await;
            }
            Err(refusal) => self.refuse(&refusal).await,
        }
    }

    pub async fn task(&mut self, params: &Object<'_>) -> Result<(), Rejection> {
        let ticket = params.text("taskId").and_then(|id| self.context.verify("task", &id));
        let ticket = ticket.ok_or_else(unknown_task)?;
        if let Err(refusal) = self.check_inputs(params).await {
            self.refuse(&refusal).await;
            return Ok(());
        }
        match ticket {
            Ticket::Server(id) => {
                let mut clean = only_meta(params);
                clean.set("taskId", &id);
                if let Some(inputs) =
                    governed_inputs(params).filter(|_| self.method == "tasks/update")
                {
                    clean.set("inputResponses", &inputs);
                }
                let admitted = self.admit(McpAction::Housekeeping, raw(&clean)).await;
                self.respond(admitted).await;
            }
            Ticket::Hold(id) => {
                if let Err(refusal) = self.hold_task(&id, params).await {
                    self.refuse(&refusal).await;
                }
            }
        }
        Ok(())
    }

    async fn hold_task(&mut self, id: &str, params: &Object<'_>) -> Result<(), Refusal> {
        let Context { gateway, actor, tasks: Tasks(tasks), .. } = self.context;
        gateway.check_not_frozen(Door::Mcp, actor).await?;
        let hold = gateway.own_hold(Door::Mcp, actor, id).await?;
        let is_withdrawn = hold.voiding() == Some(Voiding::Withdrawal);
        let known = if is_withdrawn { Some(Progress::Cancelled) } else { tasks.get(id) };
        let unstarted = matches!(hold.state, HoldState::Pending | HoldState::Approved);
        let round = self.open_round(known.as_ref());
        let admitted = match (self.method, known, round) {
            ("tasks/get", None, _)
                if !matches!(hold.state, HoldState::Pending | HoldState::Running) =>
            {
                self.resume(id).await
            }
            ("tasks/get", known, _) => {
                self.send_result(self.view(&hold, &known.unwrap_or(Progress::Working), "complete"))
                    .await;
                return Ok(());
            }
            ("tasks/update", _, Some(round)) => self.next_round(round, None, params).await,
            (method, _, round) => {
                if method == "tasks/cancel" && unstarted {
                    gateway.withdraw(&hold).await?;
                } else if method == "tasks/cancel" && round.is_some() {
                    tasks.insert(hold.id, Progress::Cancelled);
                }
                self.send_result(raw(&Object::default())).await;
                return Ok(());
            }
        };
        self.advance(&hold, admitted).await
    }

    /// The round that a task's last result left open.
    fn open_round(&self, known: Option<&Progress>) -> Option<super::rounds::RoundTicket> {
        let Progress::Answered(body) = known? else { return None };
        let result = Object::of(body.as_ref().as_ref().ok()?)?;
        self.context.verify("round", &result.text("requestState")?)
    }

    /// Runs the call within the poll that finds it approved, or the update that continues it.
    async fn advance(
        &mut self,
        hold: &Hold,
        admitted: Result<Admitted, Refusal>,
    ) -> Result<(), Refusal> {
        let Context { gateway, tasks: Tasks(tasks), .. } = self.context;
        let mut sent = matches!(admitted, Ok(Admitted::Forward(_)));
        if sent {
            tasks.insert(hold.id.clone(), Progress::Working);
        }
        let (progress, answered) = match self.execute(admitted).await {
            Ok(answered) => {
                (Progress::Answered(answered.response.body.clone().into()), Some(answered))
            }
            Err(refusal)
                if !sent && matches!(refusal.code, Code::Unavailable | Code::Throttled) =>
            {
                return Err(refusal);
            }
            Err(refusal) => {
                if refusal.delivery == Some(Delivery::NotSent) {
                    // Its approval stands, so the same task can be asked for again.
                    tasks.invalidate(&hold.id);
                    sent = false;
                }
                // Another poll may have claimed it, or a new rule may ask for more votes.
                let now = gateway.own_hold(Door::Mcp, self.context.actor, &hold.id).await?.state;
                let progress = if !sent && matches!(now, HoldState::Pending | HoldState::Running) {
                    Progress::Working
                } else {
                    Progress::Answered(Ok(refusal_result(&refusal, Era::Modern)).into())
                };
                (progress, None)
            }
        };
        if sent || answered.is_some() {
            tasks.insert(hold.id.clone(), progress.clone());
        }
        let result = match self.method {
            "tasks/get" => self.view(hold, &progress, "complete"),
            _ => raw(&serde_json::json!({"resultType": "complete"})),
        };
        match answered {
            Some(answered) => self.send_response(answered, Some(result)).await,
            None => self.send_result(result).await,
        }
        Ok(())
    }

    fn view(&self, hold: &Hold, progress: &Progress, result_type: &str) -> Json {
        let time = |time: Timestamp| format!("{time:.3}");
        let mut task = Object::default();
        task.set("resultType", result_type);
        task.set("taskId", &self.context.sign("task", &Ticket::Hold(hold.id.clone())));
        task.set("createdAt", &time(hold.created));
        task.set("lastUpdatedAt", &time(hold.changed));
        task.set("ttlMs", &());
        task.set("pollIntervalMs", &POLL_MS);
        let status = match progress {
            Progress::Cancelled => "cancelled",
            Progress::Working => {
                let message = format!("Tollhouse: hold {} is {}.", hold.id, hold.state.as_str());
                task.set("statusMessage", &message);
                "working"
            }
            Progress::Answered(body) => match &**body {
                Err(error) => {
                    task.set("error", error);
                    "failed"
                }
                Ok(result) => {
                    let read = Object::of(result).unwrap_or_default();
                    if read.text("resultType").as_deref() == Some("input_required") {
                        task.set(
                            "inputRequests",
                            &read.object("inputRequests").unwrap_or_default(),
                        );
                        "input_required"
                    } else {
                        task.set("result", result);
                        "completed"
                    }
                }
            },
        };
        task.set("status", status);
        raw(&task)
    }
}
