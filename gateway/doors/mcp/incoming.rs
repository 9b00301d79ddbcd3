//! Reads what a client sent, and turns away what policy cannot be asked about.

use std::pin::pin;
use std::sync::Arc;

use http::{Method, StatusCode};
use serde_json::value::RawValue;

use super::ResponseWriter;
use crate::base::heavy::{self, Turn};
use crate::base::json::{Json, Object, raw};
use crate::identity::Actor;
use crate::model::memory::Reservation;
use crate::model::{Code, Door, McpAction, Refusal};
use crate::net::mcp::envelope::{Malformed, Message, Response, salvage_id};
use crate::net::mcp::headers;
use crate::net::mcp::protocol::{
    self, CAPABILITIES, Era, INVALID_REQUEST, NO_SUCH_METHOD, TASKS, Violation,
};
use crate::net::pingora::Downstream;
use crate::pipeline::Gateway;

pub enum Incoming {
    /// With the memory that it takes, and that a large one's copy for the server will.
    Post(Message, Reservation, Option<Reservation>),
    Get,
    Delete,
}

/// What a request says of itself and of its client.
pub struct Head<'a> {
    pub id: &'a RawValue,
    pub method: &'a str,
    pub era: Era,
    pub progress_token: Option<Json>,
    pub takes_tasks: bool,
}

/// A request that is turned away with an HTTP error, before policy has seen it.
pub struct Rejection {
    pub status: StatusCode,
    pub code: i32,
    pub data: Option<Json>,
    pub refusal: Refusal,
    /// The request's, if it could be read.
    pub id: Option<Json>,
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self { status: refusal.status(), code: INVALID_REQUEST, data: None, refusal, id: None }
    }
}

impl From<Violation> for Rejection {
    fn from(Violation { code, reason, data }: Violation) -> Self {
        let kind = if code == NO_SUCH_METHOD { Code::NotFound } else { Code::BadRequest };
        Self { code, data, ..Refusal::new(kind, reason).into() }
    }
}

impl Rejection {
    /// A legacy client takes an HTTP error for the end of its session, so it is told with a 200.
    pub fn in_band(violation: Violation, era: Era) -> Self {
        let rejection = Self::from(violation);
        if era.is_modern() { rejection } else { Self { status: StatusCode::OK, ..rejection } }
    }

    pub fn wrong_verb() -> Self {
        let reason = "Send each message in a POST. GET and DELETE need an Mcp-Session-Id.";
        Self {
            status: StatusCode::METHOD_NOT_ALLOWED,
            ..Refusal::new(Code::BadRequest, reason).into()
        }
    }

    pub fn no_session() -> Self {
        Refusal::new(Code::NotFound, "This actor has no such session. Initialize a new one.").into()
    }

    pub fn unknown_notification(method: &str) -> Self {
        Self { status: StatusCode::BAD_REQUEST, ..protocol::unknown(method).into() }
    }

    pub fn of(self, id: Json) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Records it, and tells the client.
    pub async fn send(
        self,
        gateway: &Gateway,
        actor: &Actor,
        server: Option<&str>,
        writer: &mut ResponseWriter<'_>,
    ) {
        let Self { status, code, data, refusal, id } = self;
        let refusal = gateway.refuse(Door::Mcp, Some(actor), server, refusal).await;
        let status = if refusal.code == Code::Unavailable { refusal.status() } else { status };
        let data = data.unwrap_or_else(|| raw(&*refusal));
        let error = protocol::error(code, &refusal.message(), Some(&data));
        let response = Response::new(id.as_deref().unwrap_or(RawValue::NULL), Err(error));
        writer.finish(status, response.line().into()).await;
    }
}

impl Incoming {
    pub async fn read(
        gateway: &Gateway,
        actor: &Arc<Actor>,
        agent: &mut Downstream,
    ) -> Result<Self, Rejection> {
        match agent.request().method {
            Method::POST => {}
            Method::GET => return Ok(Self::Get),
            Method::DELETE => return Ok(Self::Delete),
            _ => return Err(Rejection::wrong_verb()),
        }
        let coded = agent.headers().get("content-encoding").is_some_and(|it| it != "identity");
        if coded || !headers::has_type(agent.headers(), "application/json") {
            let reason = "Send uncompressed JSON, with Content-Type: application/json.";
            return Err(Refusal::new(Code::UnsupportedMedia, reason).into());
        }
        let mut memory = gateway.reserve_memory(actor);
        let body = gateway.unless_frozen(actor, pin!(agent.read_body(&mut memory))).await?;
        let depth = gateway.limits().json_depth.get();
        let parse = || {
            Message::from_client(&body, depth).map_err(|Malformed { code, reason }| Rejection {
                id: salvage_id(&body),
                ..Violation::new(code, reason).into()
            })
        };
        let message = heavy::run(&actor.id, body.len(), parse).await?;
        let outgoing = (body.len() >= heavy::LARGE).then(|| {
            let mut copy = memory.sibling();
            copy.add(body.len());
            copy
        });
        Ok(Self::Post(message, memory, outgoing))
    }
}

impl<'a> Head<'a> {
    /// Also gives the members of `params`.
    pub fn read<'p>(
        turn: &Turn,
        writer: &ResponseWriter,
        id: &'a RawValue,
        method: &'a str,
        params: &'p RawValue,
    ) -> Result<(Self, Object<'p>), Rejection> {
        let too_wide = || Violation::new(INVALID_REQUEST, "`params` has too many members.");
        let params = turn.run(|| Object::of(params)).ok_or_else(too_wide)?;
        let meta = turn.run(|| params.object("_meta")).unwrap_or_default();
        let era = headers::era(writer.headers(), &meta)?;
        let takes_tasks = era.is_modern()
            && meta.object(CAPABILITIES).is_some_and(|declared| {
                declared.object("extensions").is_some_and(|all| all.get(TASKS).is_some())
            });
        let progress_token = meta.get("progressToken").map(ToOwned::to_owned);
        Ok((Self { id, method, era, progress_token, takes_tasks }, params))
    }

    /// For a legacy session's GET.
    pub fn of_stream() -> Self {
        Self {
            id: RawValue::NULL,
            method: "listen",
            era: Era::Legacy,
            progress_token: None,
            takes_tasks: false,
        }
    }

    pub fn action(&self, params: &Object) -> Result<McpAction, Rejection> {
        protocol::action(self.method, params, self.era).map_err(|violation| match violation.code {
            NO_SUCH_METHOD => Rejection::in_band(violation, self.era),
            _ => violation.into(),
        })
    }

    /// Whether it belongs to the session that its headers name.
    pub fn is_in_session(&self) -> bool {
        !self.era.is_modern() && self.method != "initialize"
    }
}
