//! One request of an agent's, from its admission to its response.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::StatusCode;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Caller, Outlet, Session};
use crate::base::json::{Json, Object, raw};
use crate::model::{Code, Ending, Outcome, Refusal};
use crate::net::mcp::envelope::Response;
use crate::net::mcp::protocol::{self, CAPABILITIES, INVALID_PARAMS, RESUME, TASKS};
use crate::pipeline::Permit;
use crate::policy::Rules;
use crate::upstream::Failure;
use crate::upstream::mcp::{self, Link, Receipt};

/// How long a client may keep a result without policy being asked again.
const LONGEST_TTL_MS: u64 = 60_000;

pub struct Turn<'a, 'h> {
    pub caller: Caller<'a>,
    pub outlet: &'a mut Outlet<'h>,
    pub session: Option<&'a Session>,
    pub link: &'a Link,
    pub rules: Arc<Rules>,
    pub id: &'a RawValue,
    pub method: &'a str,
    pub modern: bool,
    pub progress_token: Option<Json>,
    pub takes_tasks: bool,
    pub session_lost: bool,
    /// The hold whose approval covers this round of a call.
    pub approval: Option<String>,
    /// The ids of the server's latest requests, each with the id that the client was given.
    pub asked: VecDeque<(Json, String)>,
}

/// A response, and the permit whose outcome it is.
pub struct Answered {
    pub status: StatusCode,
    pub response: Response,
    pub failed: bool,
    pub permit: Option<Permit>,
}

pub fn input_schema<'r>(rules: &'r Rules, server: &str, tool: &str) -> Option<&'r Value> {
    rules.pins(server)?.tools.get(tool)?.definition.get("inputSchema")
}

/// The gateway's error codes are its HTTP statuses, which lie outside JSON-RPC's reserved range.
pub fn refusal_error(refusal: &Refusal) -> Json {
    protocol::error(refusal.status().as_u16().into(), &refusal.message(), Some(&raw(&**refusal)))
}

/// Text alone, since clients check anything structured against the tool's output schema.
pub fn refusal_result(refusal: &Refusal, modern: bool) -> Json {
    let mut text = refusal.message();
    if let (Code::Pending, Some(hold)) = (refusal.code, &refusal.hold) {
        text += &format!(" To resume it, call the tool {RESUME} with {{\"hold\": \"{hold}\"}}.");
    }
    let mut result = Object::default();
    result.set("content", &json!([{"type": "text", "text": text}]));
    result.set("isError", &true);
    result.edit("_meta", |meta| meta.set("tollhouse/refusal", &**refusal));
    if modern {
        result.set("resultType", "complete");
    }
    raw(&result)
}

pub fn abandoned() -> Failure {
    let refusal = Refusal::new(Code::UpstreamFailed, "The caller gave up on the call.");
    Failure { ending: Ending::Unknown, refusal }
}

impl<'a, 'h> Turn<'a, 'h> {
    pub fn new(
        caller: Caller<'a>,
        outlet: &'a mut Outlet<'h>,
        session: Option<&'a Session>,
        rules: Arc<Rules>,
        (id, method): (&'a RawValue, &'a str),
    ) -> Self {
        if session.is_none() && !matches!(method, "initialize" | "server/discover") {
            caller.tenant.sessionless.store(true, Ordering::Relaxed);
        }
        Self {
            link: session.map_or(&caller.tenant.link, |session| &session.link),
            caller,
            outlet,
            session,
            rules,
            id,
            method,
            modern: false,
            progress_token: None,
            takes_tasks: false,
            session_lost: false,
            approval: None,
            asked: VecDeque::new(),
        }
    }

    /// Notes what the request's `_meta` says of its client.
    pub fn describe(&mut self, modern: bool, meta: &Object) {
        self.modern = modern;
        self.progress_token = meta.get("progressToken").map(ToOwned::to_owned);
        let capabilities = meta.object(CAPABILITIES).unwrap_or_default();
        self.takes_tasks =
            modern && capabilities.object("extensions").is_some_and(|all| all.get(TASKS).is_some());
    }

    /// Awaits `work` with heartbeats to the client. It is given up if the permit is revoked, or if
    /// the client abandons a call that spent no approval.
    pub async fn attend<T>(
        &mut self,
        permit: Option<&Permit>,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let mut work = pin!(work);
        let mut revoked = pin!(async {
            match permit {
                Some(permit) => permit.revoked().await,
                None => std::future::pending().await,
            }
        });
        loop {
            if self.outlet.is_abandoned() && self.approval.is_none() {
                return Err(abandoned());
            }
            let stir = tokio::select! {
                biased;
                refusal = &mut revoked => return Err(Failure { ending: Ending::Aborted, refusal }),
                done = &mut work => return done,
                stir = self.outlet.stirred() => stir,
            };
            Box::pin(self.outlet.heed(stir)).await;
        }
    }

    /// Tells the agent of a refusal that is already in the log.
    pub async fn refuse(&mut self, refusal: &Refusal) {
        let status = match refusal.code {
            Code::Unavailable | Code::Unauthenticated => refusal.status(),
            // This is how a legacy client learns that the server has forgotten it.
            Code::Unreachable if self.session_lost => StatusCode::NOT_FOUND,
            _ => StatusCode::OK,
        };
        let body = match self.method {
            "tools/call" if status.is_success() => Ok(refusal_result(refusal, self.modern)),
            _ => Err(refusal_error(refusal)),
        };
        self.outlet.finish(status, Response::new(self.id, body).line().into()).await;
    }

    /// Ends a permit whose call failed, and gives what to tell the agent.
    pub fn fail(permit: Permit, failure: Failure) -> Refusal {
        let record = permit.record().clone();
        permit.finish(Outcome::unanswered(failure.ending, &failure.refusal.reason));
        if failure.refusal.record.is_some() {
            failure.refusal
        } else {
            failure.refusal.recorded(record)
        }
    }

    /// Sends a response under the request's own id, or `instead` a result that holds it.
    pub async fn conclude(&mut self, answered: Answered, instead: Option<Json>) {
        let Answered { status, mut response, failed, permit } = answered;
        response.id = self.id.to_owned();
        let line = Bytes::from(response.line());
        let (status, sent) = match instead {
            Some(result) => (StatusCode::OK, Response::new(self.id, Ok(result)).line().into()),
            None => (status, line.clone()),
        };
        let limits = &self.caller.gateway.config.limits;
        let mut keep = limits.content.0;
        if self.approval.is_some() {
            self.outlet.look_for_hang_up();
            keep = usize::MAX;
        }
        let delivered = self.outlet.finish(status, sent).await;
        if let Some(permit) = permit {
            permit.finish(Outcome { delivered, ..mcp::outcome(status, &line, failed, keep) });
        }
    }

    /// Sends the response to housekeeping, and has the log keep it as it was sent.
    pub async fn tell(&mut self, mut response: Response, receipt: Receipt) {
        response.id = self.id.to_owned();
        let status = self.fit(&mut response, None);
        let line = Bytes::from(response.line());
        let delivered = self.outlet.finish(status, line.clone()).await;
        let (failed, keep) = (response.body.is_err(), self.caller.gateway.config.limits.content.0);
        receipt.told(Outcome { delivered, ..mcp::outcome(status, &line, failed, keep) });
    }

    /// Sends a result that the gateway made itself.
    pub async fn say(&mut self, result: Json) {
        self.tell(Response::new(self.id, Ok(result)), Receipt::default()).await;
    }

    /// Makes a response of either era fit a modern client, and gives its HTTP status.
    pub fn fit(&self, response: &mut Response, upstream: Option<StatusCode>) -> StatusCode {
        if !self.modern {
            return StatusCode::OK;
        }
        let code = response.error_code();
        let (Ok(body) | Err(body)) = &mut response.body;
        let Some(mut object) = Object::of(body) else { return StatusCode::OK };
        match code {
            // An earlier code for a missing resource.
            Some(-32002) => object.set("code", &INVALID_PARAMS),
            Some(code) => {
                let passed = upstream.filter(|status| *status == StatusCode::BAD_REQUEST);
                return protocol::modern_status(code).or(passed).unwrap_or(StatusCode::OK);
            }
            None => {
                if object.get("resultType").is_none() {
                    object.set("resultType", "complete");
                }
                let cacheable = self.method.ends_with("/list")
                    || matches!(self.method, "resources/read" | "server/discover");
                if cacheable && object.text("resultType").as_deref() == Some("complete") {
                    let ttl = object.read::<u64>("ttlMs").unwrap_or_default();
                    object.set("ttlMs", &ttl.min(LONGEST_TTL_MS));
                    object.set("cacheScope", "private");
                }
            }
        }
        *body = raw(&object);
        StatusCode::OK
    }
}
