//! `/mcp/<name>`: from an HTTP request to the handler of its method.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::value::RawValue;

use super::incoming::{Head, Incoming};
use super::request::{self, McpRequest, Params};
use super::{Context, Rejection, ResponseWriter, Session, origins, relay, streams};
use crate::base::heavy::Turn;
use crate::base::json::Json;
use crate::net::mcp::envelope::{Message, Request};
use crate::net::mcp::headers::{self, Mirrors, SESSION};
use crate::net::pingora::Downstream;

pub async fn serve(context: Context<'_>, agent: &mut Downstream) {
    let Context { gateway, actor, server, .. } = context;
    let incoming = match origins::allows(server, agent.headers()) {
        true => Incoming::read(gateway, actor, agent).await,
        false => Err(origins::refusal().into()),
    };
    let writer = &mut ResponseWriter::new(agent);
    let served = match incoming {
        Ok(Incoming::Post(message, _memory, outgoing)) => {
            writer.outgoing = outgoing;
            match message {
                Message::Request(Request { id: Some(id), method, params }) => {
                    request(context, writer, &id, &method, params).await.map_err(|it| it.of(id))
                }
                message => Box::pin(one_way(context, writer, message)).await,
            }
        }
        Ok(verb) => Box::pin(without_body(context, writer, &verb)).await,
        Err(rejection) => Err(rejection),
    };
    if let Err(rejection) = served {
        Box::pin(rejection.send(gateway, actor, Some(&server.name), writer)).await;
    }
}

/// The session that the request names, if it names one.
fn named_session(context: Context, headers: &HeaderMap) -> Result<Option<Arc<Session>>, Rejection> {
    let Some(id) = headers.get(SESSION) else { return Ok(None) };
    id.to_str().ok().and_then(|id| context.session(id)).map(Some).ok_or_else(Rejection::no_session)
}

async fn without_body(
    context: Context<'_>,
    writer: &mut ResponseWriter<'_>,
    verb: &Incoming,
) -> Result<(), Rejection> {
    let session = named_session(context, writer.headers())?.ok_or_else(Rejection::wrong_verb)?;
    if matches!(verb, Incoming::Get) {
        return streams::get(context, &session, writer).await;
    }
    context.end_session(&session).await;
    writer.finish(StatusCode::OK, Bytes::new()).await;
    Ok(())
}

async fn request(
    context: Context<'_>,
    writer: &mut ResponseWriter<'_>,
    id: &RawValue,
    method: &str,
    raw_params: Json,
) -> Result<(), Rejection> {
    let turn = Turn::take(&context.actor.id, raw_params.get().len()).await;
    let (head, params) = Head::read(&turn, writer, id, method, &raw_params)?;
    if head.era.is_modern() {
        let rules = context.gateway.rules();
        let tool = params.text("name").filter(|_| method == "tools/call");
        let schema =
            tool.and_then(|tool| request::input_schema(&rules, &context.server.name, &tool));
        turn.run(|| Mirrors::of(method, &params, schema)).check(writer.headers())?;
    }
    drop(turn);
    let action = head.action(&params)?;
    let session =
        if head.is_in_session() { named_session(context, writer.headers())? } else { None };
    let params = match Params::are_read(&action, &params) {
        true => Params::Read(params),
        false => Params::Whole(raw_params),
    };
    let _running = session.as_ref().map(|session| session.begin(context, id, writer));
    McpRequest::new(context, writer, session.as_deref(), head).serve(action, params).await
}

/// A notification, or the response to a server's request.
async fn one_way(
    context: Context<'_>,
    writer: &mut ResponseWriter<'_>,
    message: Message,
) -> Result<(), Rejection> {
    let is_modern = headers::is_modern(writer.headers());
    let session = if is_modern { None } else { named_session(context, writer.headers())? };
    let client = session.as_ref().map_or(&context.state.client, |session| &session.client);
    let sent = match message {
        Message::Response(response) => relay::answer(context, client, response).await?,
        Message::Request(notification) => {
            relay::check_notification(&notification)?;
            relay::notify(context, session.as_deref(), client, &notification).await
        }
    };
    writer.acknowledge(sent).await;
    Ok(())
}
