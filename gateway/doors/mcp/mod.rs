//! The gateway as a server: from an HTTP request to the handler of its method.

mod backlog;
mod calls;
mod greeting;
mod lists;
mod metadata;
mod outlet;
mod relay;
mod rounds;
mod servers;
mod session;
mod signed;
mod streams;
mod tasks;
mod turn;

use std::sync::Arc;

use aws_lc_rs::hmac;
use bytes::Bytes;
use http::header::ORIGIN;
use http::{HeaderMap, Method, StatusCode};
use pingora_core::protocols::http::ServerSession;
use serde_json::value::RawValue;
use url::{Host, Url};

use crate::base::json::{Json, Object, raw};
use crate::identity::Actor;
use crate::model::{Code, Door, McpAction, Refusal};
use crate::net::mcp::envelope::{Malformed, Message, Request, Response, salvage_id};
use crate::net::mcp::headers::{self, Mirrors, SESSION};
use crate::net::mcp::protocol::{
    self, CANCELLED, INVALID_REQUEST, NO_SUCH_METHOD, PROGRESS, Violation,
};
use crate::net::pingora::server;
use crate::pipeline::Gateway;
use crate::upstream::mcp::{Asker, Server};
pub use outlet::Outlet;
pub use servers::Servers;
pub use session::Tenants;
use session::{Session, Tenant};
pub use tasks::Tasks;
use turn::Turn;

/// One actor at one server's door.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub gateway: &'a Gateway,
    pub actor: &'a Arc<Actor>,
    pub server: &'a Arc<Server>,
    pub tenant: &'a Tenant,
    pub key: &'a hmac::Key,
    pub tasks: &'a Tasks,
}

/// A request that is turned away with an HTTP error, before policy has seen it.
struct Rejection {
    status: StatusCode,
    code: i32,
    data: Option<Json>,
    refusal: Refusal,
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self { status: refusal.status(), code: INVALID_REQUEST, data: None, refusal }
    }
}

impl From<Violation> for Rejection {
    fn from(Violation { code, reason, data }: Violation) -> Self {
        let kind = if code == NO_SUCH_METHOD { Code::NotFound } else { Code::BadRequest };
        Self { code, data, ..Refusal::new(kind, reason).into() }
    }
}

impl<'a> Caller<'a> {
    fn asker(self) -> Asker<'a> {
        Asker::Agent(self.gateway, self.actor)
    }

    /// Records a refusal that the door makes by itself.
    async fn refuse(self, refusal: Refusal) -> Refusal {
        let server = Some(&*self.server.name);
        Box::pin(self.gateway.refuse(Door::Mcp, Some(self.actor), server, refusal)).await
    }

    async fn reject(self, outlet: &mut Outlet<'_>, id: &RawValue, rejection: Rejection) {
        let Rejection { status, code, data, refusal } = rejection;
        let refusal = self.refuse(refusal).await;
        let status = if refusal.code == Code::Unavailable { refusal.status() } else { status };
        let data = data.unwrap_or_else(|| raw(&*refusal));
        let error = protocol::error(code, &refusal.message(), Some(&data));
        outlet.finish(status, Response::new(id, Err(error)).line().into()).await;
    }

    /// A web page may call only from loopback or from an origin that the config lists.
    fn check_origin(self, headers: &HeaderMap) -> Result<(), Rejection> {
        let allowed = |origin: Url| match origin.host() {
            _ if self.server.origins.contains(&origin.origin()) => true,
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            None => false,
        };
        let mut sent = headers.get_all(ORIGIN).iter().map(|sent| sent.to_str().ok()?.parse().ok());
        if sent.all(|origin| origin.is_some_and(allowed)) {
            return Ok(());
        }
        let reason = "The request's Origin is not among the server's `origins`.";
        Err(Refusal::new(Code::Denied, reason).into())
    }

    /// The session that the request names, if it names one.
    fn named_session(self, headers: &HeaderMap) -> Result<Option<Arc<Session>>, Rejection> {
        let Some(id) = headers.get(SESSION) else { return Ok(None) };
        let unknown = || Refusal::new(Code::NotFound, "This actor has no such session.");
        Ok(Some(id.to_str().ok().and_then(|id| self.session(id)).ok_or_else(unknown)?))
    }
}

pub async fn serve(caller: Caller<'_>, http: &mut ServerSession) {
    let mut outlet = Outlet::new(http);
    let served = match caller.check_origin(outlet.headers()) {
        Ok(()) if outlet.http.req_header().method == Method::POST => {
            post(caller, &mut outlet).await
        }
        Ok(()) => Box::pin(without_body(caller, &mut outlet)).await,
        Err(rejection) => Err(rejection),
    };
    if let Err(rejection) = served {
        Box::pin(caller.reject(&mut outlet, RawValue::NULL, rejection)).await;
    }
}

async fn without_body(caller: Caller<'_>, outlet: &mut Outlet<'_>) -> Result<(), Rejection> {
    let method = outlet.http.req_header().method.clone();
    match (method, caller.named_session(outlet.headers())?) {
        (Method::GET, Some(session)) => streams::get(caller, &session, outlet).await,
        (Method::DELETE, Some(session)) => {
            caller.end_session(&session).await;
            outlet.finish(StatusCode::OK, Bytes::new()).await;
            Ok(())
        }
        _ => {
            let reason = "Send each message in a POST. GET and DELETE need an Mcp-Session-Id.";
            let refusal = Refusal::new(Code::BadRequest, reason);
            Err(Rejection { status: StatusCode::METHOD_NOT_ALLOWED, ..refusal.into() })
        }
    }
}

async fn post(caller: Caller<'_>, outlet: &mut Outlet<'_>) -> Result<(), Rejection> {
    let coded = outlet.headers().get("content-encoding").is_some_and(|coding| coding != "identity");
    if coded || !headers::has_type(outlet.headers(), "application/json") {
        let reason = "Send uncompressed JSON, with Content-Type: application/json.";
        return Err(Refusal::new(Code::UnsupportedMedia, reason).into());
    }
    let mut room = caller.gateway.budget.reserve(&caller.actor.agent);
    let body = server::read_body(outlet.http, &mut room).await?;
    let message = Message::from_client(&body, caller.gateway.config.limits.json_depth.get());
    let message = match message {
        Ok(message) => message,
        Err(Malformed { code, reason }) => {
            let id = salvage_id(&body).unwrap_or_default();
            Box::pin(caller.reject(outlet, &id, Violation::new(code, reason).into())).await;
            return Ok(());
        }
    };
    drop(body);
    match message {
        Message::Request(Request { id: Some(id), method, params }) => {
            if let Err(rejection) = request(caller, outlet, (&id, &method, params)).await {
                Box::pin(caller.reject(outlet, &id, rejection)).await;
            }
            Ok(())
        }
        message => Box::pin(one_way(caller, outlet, message)).await,
    }
}

async fn request(
    caller: Caller<'_>,
    outlet: &mut Outlet<'_>,
    (id, method, raw_params): (&RawValue, &str, Json),
) -> Result<(), Rejection> {
    let too_wide = || Violation::new(INVALID_REQUEST, "`params` has too many members.");
    let params = Object::of(&raw_params).ok_or_else(too_wide)?;
    let meta = params.object("_meta").unwrap_or_default();
    let modern = headers::is_modern(outlet.headers(), &meta)?;
    let rules = caller.gateway.rules.current();
    if modern {
        let tool = params.text("name").filter(|_| method == "tools/call");
        let schema = tool.and_then(|tool| turn::input_schema(&rules, &caller.server.name, &tool));
        Mirrors::of(method, &params, schema).check(outlet.headers())?;
    }
    let action = protocol::action(method, &params, modern).map_err(|violation| {
        // To a legacy client, 404 means that its session is over.
        let in_band = !modern && violation.code == NO_SUCH_METHOD;
        let rejection = Rejection::from(violation);
        Rejection { status: if in_band { StatusCode::OK } else { rejection.status }, ..rejection }
    })?;
    let session = match modern || method == "initialize" {
        true => None,
        false => caller.named_session(outlet.headers())?,
    };
    let _running = session.as_ref().map(|session| session.begin(caller, id, outlet));
    let mut turn = Turn::new(caller, outlet, session.as_deref(), rules, (id, method));
    turn.describe(modern, &meta);
    if action == McpAction::Housekeeping {
        return Box::pin(housekeeping(&mut turn, &params)).await;
    }
    let admitted = match rounds::is_special(&action, &params) {
        true => Box::pin(turn.admit_special(action, &params)).await?,
        false => turn.admit(action, raw_params).await,
    };
    turn.see_through(admitted).await;
    Ok(())
}

async fn housekeeping(turn: &mut Turn<'_, '_>, params: &Object<'_>) -> Result<(), Rejection> {
    match turn.method {
        "initialize" => turn.initialize(params).await,
        "server/discover" => turn.discover(params).await,
        "subscriptions/listen" => turn.subscribe(params).await?,
        "tools/list" => turn.list_tools(params).await,
        method if method.starts_with("tasks/") => turn.task(params).await?,
        _ => turn.pass_on(params).await,
    }
    Ok(())
}

/// A notification, or the response to a server's request.
async fn one_way(
    caller: Caller<'_>,
    outlet: &mut Outlet<'_>,
    message: Message,
) -> Result<(), Rejection> {
    let modern =
        outlet.headers().get(headers::PROTOCOL).is_some_and(|sent| sent == protocol::MODERN);
    let session = if modern { None } else { caller.named_session(outlet.headers())? };
    let link = session.as_ref().map_or(&caller.tenant.link, |session| &session.link);
    let sent = match message {
        Message::Response(response) => relay::answer(caller, link, response).await?,
        Message::Request(Request { method, params, .. }) => match (method.as_str(), link.live()) {
            (CANCELLED, _) => {
                let params = Object::of(&params).unwrap_or_default();
                if let (Some(session), Some(id)) = (&session, params.get("requestId")) {
                    session.cancel(id);
                }
                Ok(())
            }
            (PROGRESS | "notifications/roots/list_changed", Some(over)) if !over.modern => {
                link.notify(caller.asker(), &over, &method, params).await
            }
            // The gateway ends each handshake with the server itself.
            (PROGRESS | "notifications/roots/list_changed" | "notifications/initialized", _) => {
                Ok(())
            }
            _ => {
                return Err(Rejection {
                    status: StatusCode::BAD_REQUEST,
                    ..protocol::unknown(&method).into()
                });
            }
        },
    };
    match sent {
        Ok(()) => outlet.finish(StatusCode::ACCEPTED, Bytes::new()).await,
        Err(failure) => {
            let response =
                Response::new(RawValue::NULL, Err(turn::refusal_error(&failure.refusal)));
            outlet.finish(failure.refusal.status(), response.line().into()).await
        }
    };
    Ok(())
}
