//! `/mcp`: every server behind one address.
//!
//! The gateway answers the handshake and the lists from the pins. Any other request is given its
//! server's own names, and then goes the way of one to `/mcp/<name>`.

mod lists;
mod resources;
mod route;
mod search;
mod session;
mod streams;

use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use http::header::ORIGIN;
use http::{HeaderMap, StatusCode};
use serde_json::value::RawValue;

use super::incoming::{Head, Incoming};
use super::request::{McpRequest, Params, adapt_to_client, input_schema, refusal_reply};
use super::session::ServerActors;
use super::{ActorState, Context, McpDoor, Rejection, ResponseWriter, Session, origins, relay};
use crate::base::heavy::{self, Turn};
use crate::base::json::{Json, raw};
use crate::identity::Actor;
use crate::model::{Door, McpAction, Refusal};
use crate::net::mcp::envelope::{Message, Request, Response};
use crate::net::mcp::headers::{self, Mirrors};
use crate::net::pingora::Downstream;
use crate::policy::Rules;
pub use resources::Listed;
use route::Route;
use session::MergedSession;
pub use session::Sessions;

/// One request to `/mcp`.
struct Merged<'a> {
    door: &'a McpDoor,
    actor: &'a Arc<Actor>,
    rules: Arc<Rules>,
    session: Option<Arc<MergedSession>>,
    /// The `Origin` headers of a web page, which sees only the servers that allow it.
    page: Option<HeaderMap>,
    /// Whether the client is offered search in place of the tools.
    searches: bool,
}

/// One server, as this request's actor and session have it.
struct Part<'a> {
    actors: &'a ServerActors,
    state: Arc<ActorState>,
    session: Option<Arc<Session>>,
}

pub async fn serve(door: &McpDoor, actor: &Arc<Actor>, agent: &mut Downstream) {
    let gateway = &door.gateway;
    let mode = search::is_asked_for(agent.request().uri.query());
    let origins = agent.headers().get_all(ORIGIN).iter().map(|origin| (ORIGIN, origin.clone()));
    let page = agent.headers().contains_key(ORIGIN).then(|| origins.collect());
    let incoming = match &mode {
        _ if !origins::allowed(&door.origins, agent.headers()) => Err(origins::refusal().into()),
        Ok(_) => Incoming::read(gateway, actor, agent).await,
        Err(refusal) => Err(refusal.clone().into()),
    };
    let searches = mode == Ok(true);
    let merged = &mut Merged { door, actor, rules: gateway.rules(), session: None, page, searches };
    let writer = &mut ResponseWriter::new(agent);
    let served = match incoming {
        Ok(Incoming::Post(message, _memory, outgoing)) => {
            writer.outgoing = outgoing;
            match message {
                Message::Request(Request { id: Some(id), method, params }) => {
                    merged.request(writer, &id, &method, params).await.map_err(|it| it.of(id))
                }
                message => Box::pin(merged.one_way(writer, message)).await,
            }
        }
        Ok(verb) => Box::pin(merged.without_body(writer, &verb)).await,
        Err(rejection) => Err(rejection),
    };
    if let Err(rejection) = served {
        Box::pin(rejection.send(gateway, actor, None, writer)).await;
    }
}

impl<'a> Merged<'a> {
    fn is_visible(&self, actors: &ServerActors) -> bool {
        self.page.as_ref().is_none_or(|page| origins::allows(&actors.server, page))
    }

    fn server(&self, name: &str) -> Option<&'a ServerActors> {
        self.door.servers.get(name).filter(|actors| self.is_visible(actors))
    }

    fn servers(&self) -> impl Iterator<Item = &'a ServerActors> {
        self.door.servers.values().filter(|actors| self.is_visible(actors))
    }

    fn could_permit(&self, server: &str, action: &McpAction) -> bool {
        self.server(server).is_some() && self.rules.could_permit(self.actor, server, action)
    }

    /// Makes the server a part of the session, if there is one.
    fn part(&self, actors: &'a ServerActors) -> Part<'a> {
        let mut part = Part { actors, state: actors.of(self.actor), session: None };
        part.session = self.session.as_ref().map(|session| session.join(self.context(&part)));
        part
    }

    /// The servers that the session has used in this process.
    fn used_parts(&self) -> impl Iterator<Item = Part<'a>> {
        self.servers().filter_map(|actors| {
            let (state, session) = actors.part_of(self.actor, self.session.as_ref()?.name())?;
            Some(Part { actors, state, session: Some(session) })
        })
    }

    fn context<'c>(&'c self, part: &'c Part) -> Context<'c> {
        Context {
            is_merged: true,
            least_log_level: self.session.as_ref().map(|session| &session.least_log_level),
            ..self.door.context(self.actor, &part.actors.server, &part.state)
        }
    }

    async fn request(
        &mut self,
        writer: &mut ResponseWriter<'_>,
        id: &RawValue,
        method: &str,
        raw_params: Json,
    ) -> Result<(), Rejection> {
        let size = raw_params.get().len();
        let turn = Turn::take(&self.actor.id, size).await;
        let (head, mut params) = Head::read(&turn, writer, id, method, &raw_params)?;
        if head.era.is_modern() {
            let tool = params.text("name").filter(|_| method == "tools/call");
            let tool = tool.and_then(|name| self.rules.directory().tools.get(&name));
            let schema = tool.and_then(|tool| input_schema(&self.rules, &tool.server, &tool.name));
            turn.run(|| Mirrors::of(method, &params, schema)).check(writer.headers())?;
        }
        drop(turn);
        let asked = head.action(&params)?;
        if head.is_in_session() {
            self.take_up_session(writer.headers())?;
        }
        let (actors, action) = match self.route(&head, asked, &mut params).await? {
            Route::Server(actors, action) => (actors, action),
            Route::Gateway => return Box::pin(self.answer(writer, &head, &params)).await,
            Route::Refused(refusal) => {
                Box::pin(refuse(writer, &head, &refusal)).await;
                return Ok(());
            }
        };
        let params = if Params::are_read(&action, &params) {
            Params::Read(params)
        } else {
            let renamed = heavy::off_worker(size, || raw(&params));
            drop(raw_params);
            Params::Whole(renamed)
        };
        let part = self.part(actors);
        let context = self.context(&part);
        let _running = part.session.as_ref().map(|session| session.begin(context, id, writer));
        McpRequest::new(context, writer, part.session.as_deref(), head).serve(action, params).await
    }

    async fn without_body(
        &mut self,
        writer: &mut ResponseWriter<'_>,
        verb: &Incoming,
    ) -> Result<(), Rejection> {
        self.take_up_session(writer.headers())?;
        let session = self.session.as_ref().ok_or_else(Rejection::wrong_verb)?;
        if matches!(verb, Incoming::Get) {
            return self.get(session, writer).await;
        }
        session.ended.cancel();
        let end = async |part: Part<'_>| {
            if let Some(session) = &part.session {
                self.context(&part).end_session(session).await;
            }
        };
        join_all(self.used_parts().map(end).collect::<Vec<_>>()).await;
        writer.finish(StatusCode::OK, Bytes::new()).await;
        Ok(())
    }

    /// A response goes to the server that asked, and a notification to each that it concerns.
    async fn one_way(
        &mut self,
        writer: &mut ResponseWriter<'_>,
        message: Message,
    ) -> Result<(), Rejection> {
        if !headers::is_modern(writer.headers()) {
            self.take_up_session(writer.headers())?;
        }
        let parts = Vec::from_iter(self.used_parts());
        let sent = match message {
            Message::Response(response) => {
                let has_asked =
                    |part: &&Part| relay::was_asked(self.context(part), part.client(), &response);
                let part = parts.iter().find(has_asked).ok_or_else(relay::unasked)?;
                relay::answer(self.context(part), part.client(), response).await?
            }
            Message::Request(notification) => {
                relay::check_notification(&notification)?;
                let mut told = Vec::new();
                for part in &parts {
                    let session = part.session.as_deref();
                    told.push(relay::notify(
                        self.context(part),
                        session,
                        part.client(),
                        &notification,
                    ));
                }
                // One server that cannot be told is no fault of the others.
                join_all(told).await;
                Ok(())
            }
        };
        writer.acknowledge(sent).await;
        Ok(())
    }

    /// Records a refusal that concerns no one server.
    async fn recorded(&self, refusal: Refusal) -> Refusal {
        self.door.gateway.refuse(Door::Mcp, Some(self.actor), None, refusal).await
    }
}

impl Part<'_> {
    fn client(&self) -> &crate::upstream::mcp::Client {
        self.session.as_ref().map_or(&self.state.client, |session| &session.client)
    }
}

/// Tells the client of a refusal that is already in the log.
async fn refuse(writer: &mut ResponseWriter<'_>, head: &Head<'_>, refusal: &Refusal) {
    let (status, body) = refusal_reply(refusal, head.method, head.era, false);
    writer.finish(status, Response::new(head.id, body).line().into()).await;
}

async fn send_result(writer: &mut ResponseWriter<'_>, head: &Head<'_>, result: Json) {
    let size = result.get().len();
    let mut response = Response::new(head.id, Ok(result));
    let line = heavy::off_worker(size, || {
        adapt_to_client(head.era, head.method, &mut response, None);
        response.line()
    });
    writer.finish(StatusCode::OK, line.into()).await;
}
