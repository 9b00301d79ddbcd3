//! One request of an agent's, from its admission to its response.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::StatusCode;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::incoming::Head;
use super::rounds::is_continuation;
use super::{Context, Rejection, ResponseWriter, Session};
use crate::base::json::{Json, Object, raw};
use crate::model::{Code, Delivery, Ending, McpAction, Refusal};
use crate::net::mcp::envelope::Response;
use crate::net::mcp::protocol::Era;
use crate::net::mcp::protocol::{self, INVALID_PARAMS, RESUME};
use crate::pipeline::Permit;
use crate::policy::Rules;
use crate::upstream::mcp::{Client, ending_of};

/// How long a client may keep a result without policy being asked again.
const LONGEST_TTL_MS: u64 = 60_000;

pub struct McpRequest<'a, 'h> {
    pub context: Context<'a>,
    pub writer: &'a mut ResponseWriter<'h>,
    pub session: Option<&'a Session>,
    pub client: &'a Client,
    pub rules: Arc<Rules>,
    pub id: &'a RawValue,
    pub method: &'a str,
    pub era: Era,
    pub progress_token: Option<Json>,
    pub takes_tasks: bool,
    pub session_lost: bool,

    /// The ids of the server's latest requests, each with the id that the client was given.
    pub asked: VecDeque<(Json, String)>,
}

/// A request's parameters.
pub enum Params<'a> {
    /// The door reads them, and builds those of the call anew.
    Read(Object<'a>),
    /// They are the call's, byte for byte.
    Whole(Json),
}

impl Params<'_> {
    pub fn are_read(action: &McpAction, params: &Object) -> bool {
        *action == McpAction::Housekeeping || is_continuation(action, params)
    }
}

/// A response, and the permit whose outcome it is.
pub struct Answered {
    pub status: StatusCode,
    pub response: Response,
    pub ending: Ending,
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
pub fn refusal_result(refusal: &Refusal, era: Era) -> Json {
    let mut text = refusal.message();
    if let (Code::Pending, Some(hold)) = (refusal.code, &refusal.hold)
        && !refusal.may_have_been_sent()
    {
        text += &format!(" To resume it, call the tool {RESUME} with {{\"hold\": \"{hold}\"}}.");
    }
    let mut result = Object::default();
    result.set("content", &json!([{"type": "text", "text": text}]));
    result.set("isError", &true);
    result.edit("_meta", |meta| meta.set("tollhouse/refusal", &**refusal));
    if era.is_modern() {
        result.set("resultType", "complete");
    }
    raw(&result)
}

impl<'a, 'h> McpRequest<'a, 'h> {
    pub fn new(
        context: Context<'a>,
        writer: &'a mut ResponseWriter<'h>,
        session: Option<&'a Session>,
        Head { id, method, era, progress_token, takes_tasks }: Head<'a>,
    ) -> Self {
        if session.is_none() && !matches!(method, "initialize" | "server/discover") {
            context.state.sessionless.store(true, Ordering::Relaxed);
        }
        Self {
            client: session.map_or(&context.state.client, |session| &session.client),
            context,
            writer,
            session,
            rules: context.gateway.rules(),
            id,
            method,
            era,
            progress_token,
            takes_tasks,
            session_lost: false,

            asked: VecDeque::new(),
        }
    }

    /// Takes the request through the pipeline, and responds.
    pub async fn serve(&mut self, action: McpAction, params: Params<'_>) -> Result<(), Rejection> {
        let subscribed = if let McpAction::SubscribeResource { uri } = &action {
            Some(uri.clone())
        } else {
            None
        };
        let admitted = match params {
            Params::Read(params) if action == McpAction::Housekeeping => {
                return Box::pin(self.housekeeping(&params)).await;
            }
            Params::Read(params) => Box::pin(self.admit_continuation(action, &params)).await?,
            Params::Whole(params) => self.admit(action, params).await,
        };
        if let (Some(uri), Some(session), Ok(_)) = (subscribed, self.session, &admitted) {
            session.subscribe(&uri);
        }
        self.respond(admitted).await;
        Ok(())
    }

    /// Awaits `work` while the client is sent heartbeats. If the client abandons the request, the
    /// permit says whether its call goes on.
    pub async fn with_heartbeat<T>(
        &mut self,
        permit: Option<&Permit>,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let mut work = pin!(work);
        loop {
            if self.writer.is_abandoned() {
                permit
                    .ok_or_else(|| Refusal::new(Code::BadRequest, "The caller hung up."))?
                    .caller_left()?;
            }
            let event = tokio::select! {
                biased;
                done = &mut work => return done,
                event = self.writer.next_event() => event,
            };
            Box::pin(self.writer.handle(event)).await;
        }
    }

    /// Tells the agent of a refusal that is already in the log.
    pub async fn refuse(&mut self, refusal: &Refusal) {
        // This is how a legacy client learns that the server has forgotten it.
        let is_lost = self.session_lost
            && !self.context.is_merged
            && refusal.delivery != Some(Delivery::Unknown);
        let (status, body) = refusal_reply(refusal, self.method, self.era, is_lost);
        self.writer.finish(status, Response::new(self.id, body).line().into()).await;
    }

    /// Sends a response under the request's own id, or `instead` a result that holds it.
    pub async fn send_response(&mut self, answered: Answered, instead: Option<Json>) {
        let Answered { status, mut response, ending, permit } = answered;
        response.id = self.id.to_owned();
        let line = Bytes::from(response.line());
        let (status, sent) = match instead {
            Some(result) => (StatusCode::OK, Response::new(self.id, Ok(result)).line().into()),
            None => (status, line.clone()),
        };
        if let Some(permit) = &permit {
            permit.complete_with(status, &line, ending);
            if permit.hold().is_some() {
                self.writer.look_for_hang_up();
            }
        }

        if self.writer.finish(status, sent).await {
            permit.inspect(Permit::mark_delivered);
        }
    }

    /// Sends the response to housekeeping, and has the log keep it as it was sent.
    pub async fn send_housekeeping_response(
        &mut self,
        mut response: Response,
        permit: Option<Permit>,
    ) {
        let status = adapt_to_client(self.era, self.method, &mut response, None);
        self.send_response(
            Answered { status, ending: ending_of(&response), response, permit },
            None,
        )
        .await;
    }

    /// Sends a result that the gateway made itself.
    pub async fn send_result(&mut self, result: Json) {
        self.send_housekeeping_response(Response::new(self.id, Ok(result)), None).await;
    }
}

pub fn refusal_reply(
    refusal: &Refusal,
    method: &str,
    era: Era,
    is_session_lost: bool,
) -> (StatusCode, Result<Json, Json>) {
    match (refusal.code, method) {
        (Code::Unavailable | Code::Unauthenticated, _) => {
            (refusal.status(), Err(refusal_error(refusal)))
        }
        _ if is_session_lost => (StatusCode::NOT_FOUND, Err(refusal_error(refusal))),
        (_, "tools/call") => (StatusCode::OK, Ok(refusal_result(refusal, era))),
        _ => (StatusCode::OK, Err(refusal_error(refusal))),
    }
}

/// Makes a response of either era fit a modern client, and gives its HTTP status.
pub fn adapt_to_client(
    era: Era,
    method: &str,
    response: &mut Response,
    upstream: Option<StatusCode>,
) -> StatusCode {
    if !era.is_modern() {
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
            let cacheable =
                method.ends_with("/list") || matches!(method, "resources/read" | "server/discover");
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
