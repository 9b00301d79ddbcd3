//! Long-lived streams of notifications, and a legacy session's GET, which opens or resumes one.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::backlog::{Backlog, Position};
use super::incoming::Head;
use super::lists::{PROMPTS_CHANGED, RESOURCES_CHANGED};
use super::request::{McpRequest, refusal_error};
use super::{Context, Rejection, ResponseWriter, Session};
use crate::base::json::{Json, Object, raw};
use crate::identity::Actor;
use crate::model::{Code, Door, Ending, McpAction, Refusal};
use crate::net::mcp::envelope::{Message, Request, Response};
use crate::net::mcp::headers::LAST_EVENT;
use crate::net::mcp::protocol::{Era, TOOLS_CHANGED};
use crate::pipeline::{Admitted, Gateway, Permit};
use crate::policy::Rules;
use crate::policy::pins::ToolPin;
use crate::upstream::mcp::{Connection, Exchange, is_unusable};

/// The filters of `subscriptions/listen` that the gateway serves itself, on a reload.
pub const LISTS: [(&str, &str); 3] = [
    ("toolsListChanged", TOOLS_CHANGED),
    ("promptsListChanged", PROMPTS_CHANGED),
    ("resourcesListChanged", RESOURCES_CHANGED),
];

pub async fn get(
    context: Context<'_>,
    session: &Session,
    writer: &mut ResponseWriter<'_>,
) -> Result<(), Rejection> {
    if let Some(position) = resumed_from(writer)? {
        follow(context.gateway, context.actor, session.backlog(position.serial), writer, position)
            .await;
        return Ok(());
    }
    let last = writer.headers().get(LAST_EVENT).and_then(|id| id.to_str().ok());
    let after: Option<String> = last.and_then(|last| context.verify("event", last));
    let mut request = McpRequest::new(context, writer, Some(session), Head::of_stream());
    match request.session_stream(raw(&json!({"after": after}))).await {
        Ok(()) => writer.close().await,
        Err(status) => writer.end(status).await,
    }
    Ok(())
}

/// Checks a GET, and says where it takes up a request's stream, if it does.
pub fn resumed_from(writer: &ResponseWriter) -> Result<Option<Position>, Rejection> {
    if !writer.streams {
        let refusal = Refusal::new(Code::BadRequest, "A GET must accept text/event-stream.");
        return Err(Rejection { status: StatusCode::NOT_ACCEPTABLE, ..refusal.into() });
    }
    Ok(writer.headers().get(LAST_EVENT).and_then(|id| Position::read(id.to_str().ok()?)))
}

/// Sends the rest of a request's stream. A client whose request is lost is told, or it would hang.
pub async fn follow(
    gateway: &Gateway,
    actor: &Actor,
    backlog: Option<Arc<Backlog>>,
    writer: &mut ResponseWriter<'_>,
    from: Position,
) {
    if let Err(refusal) = gateway.check_not_frozen(Door::Mcp, actor).await {
        return writer.end(refusal.status()).await;
    }
    writer.heartbeat().await;
    if let Some(backlog) = backlog {
        let mut kept = backlog.follow();
        let mut seen = from.event;
        while !writer.is_abandoned() {
            let (next, ended) = {
                let kept = kept.borrow_and_update();
                (kept.after(seen), kept.ends_with(seen))
            };
            match (next, ended) {
                (Some((number, event)), _) => {
                    seen = number;
                    writer.write(event).await;
                }
                (None, Some(true)) => {
                    backlog.mark_delivered();
                    return writer.close().await;
                }
                (None, Some(false)) => break,
                (None, None) => tokio::select! {
                    _ = kept.changed() => {}
                    event = writer.next_event() => writer.handle(event).await,
                },
            }
        }
    }
    if !writer.is_abandoned() {
        let lost = Refusal::new(Code::UpstreamFailed, "The rest of this request's stream is lost.");
        let lost = gateway.refuse(Door::Mcp, Some(actor), None, lost).await;
        let response = Response::new(&from.request, Err(refusal_error(&lost)));
        writer.finish(StatusCode::OK, response.line().into()).await;
    }
}

impl McpRequest<'_, '_> {
    /// An error is the status with which to answer the GET.
    pub async fn session_stream(&mut self, params: Json) -> Result<(), StatusCode> {
        if !self.has_access() {
            self.record_no_access(params).await.map_err(|refusal| refusal.status())?;
            self.writer.heartbeat().await;
            self.await_access(&LISTS.map(|(_, changed)| changed)).await;
            return Ok(());
        }
        let permit = match self.admit(McpAction::Housekeeping, params).await {
            Ok(Admitted::Forward(permit)) => permit,
            Ok(Admitted::Stored(_)) => return Err(StatusCode::METHOD_NOT_ALLOWED),
            Err(refusal) => return Err(refusal.status()),
        };
        let draining = self.context.gateway.shutdown().draining();
        let listened = async {
            draining.run_until_cancelled(self.listen_in_session(&permit)).await.unwrap_or(Ok(()))
        };
        let listened = permit.unless_revoked(pin!(listened)).await;
        if let Err(cause) = listened {
            let refusal = permit.fail(cause).await;
            return Err(if self.session_lost { StatusCode::NOT_FOUND } else { refusal.status() });
        }
        permit.complete_with(StatusCode::OK, b"", Ending::Completed);
        permit.mark_delivered();
        Ok(())
    }

    async fn listen_in_session(&mut self, permit: &Permit) -> Result<(), Refusal> {
        let client = self.client;
        let connection = match client.server.is_stdio() {
            // Listening alone starts no process.
            true => Arc::default(),
            false => {
                self.with_heartbeat(
                    Some(permit),
                    client.connect(self.context.requester(), Era::Legacy),
                )
                .await?
            }
        };
        let mut exchange = None;
        if !connection.era.is_modern() {
            match self.with_heartbeat(Some(permit), client.listen(permit, &connection)).await {
                Ok(opened) => exchange = Some(opened),
                // The server offers no stream, and the gateway still has its own notifications.
                Err(refusal) if is_unusable(&refusal) && connection.is_alive() => {}
                Err(refusal) => {
                    self.session_lost = !connection.is_alive();
                    return Err(refusal);
                }
            }
        }
        self.writer.heartbeat().await;
        self.listen(permit, exchange, &[]).await
    }

    fn stream_end(&self) -> impl Future<Output = ()> + use<> {
        stream_end(self.context.gateway, self.context.actor, self.session.map(|it| &it.ended))
    }

    /// Keeps a stream open with no server behind it. Once new rules give the actor access, it says
    /// that these lists have changed and ends, so that the client opens one that reaches the server.
    pub async fn await_access(&mut self, lists: &[&str]) {
        let Context { gateway, actor, server, .. } = self.context;
        let mut reloads = gateway.watch_rules();
        let stream_end = self.stream_end();
        let granted = async {
            Ok(tokio::select! {
                () = stream_end => false,
                granted = reloads.wait_for(|rules| rules.could_use(actor, &server.name)) => granted.is_ok(),
            })
        };
        if self.with_heartbeat(None, granted).await == Ok(true) {
            for changed in lists {
                self.announce(&list_changed(changed)).await;
            }
        }
    }

    /// Relays the server's messages and announces reloads, until either side or the gateway stops.
    pub async fn listen(
        &mut self,
        permit: &Permit,
        mut exchange: Option<Exchange<'_>>,
        lists: &[&'static str],
    ) -> Result<(), Refusal> {
        let mut reloads = self.context.gateway.watch_rules();
        reloads.mark_changed();
        let mut stream_end = pin!(self.stream_end());
        loop {
            let heard = {
                let mut next = pin!(async {
                    match &mut exchange {
                        Some(exchange) => exchange.next().await.ok(),
                        None => std::future::pending().await,
                    }
                });
                loop {
                    let event = async {
                        Ok(tokio::select! {
                            biased;
                            () = &mut stream_end => StreamEvent::Heard(None),
                            Ok(()) = reloads.changed() => StreamEvent::Reloaded,
                            heard = &mut next => StreamEvent::Heard(heard),
                        })
                    };
                    match self.with_heartbeat(Some(permit), event).await {
                        Ok(StreamEvent::Heard(heard)) => break heard,
                        Ok(StreamEvent::Reloaded) => self.announce_reload(lists).await,
                        // The client has left, which is how such a stream usually ends.
                        Err(_) => return Ok(()),
                    }
                }
            };
            // The client opens another stream if it still wants one.
            let Some(Message::Request(request)) = heard else { return Ok(()) };
            let event =
                exchange.as_ref().and_then(Exchange::last_event).filter(|_| self.session.is_some());
            let event = event.map(|id| self.context.sign("event", &id));
            let asking: Option<Arc<Connection>> =
                if request.id.is_some() { self.client.settled().await } else { None };
            self.relay(permit, asking.as_deref(), request, event.as_deref()).await?;
        }
    }

    /// Tells the client of the lists that new rules may have changed.
    async fn announce_reload(&mut self, lists: &[&'static str]) {
        let before = std::mem::replace(&mut self.rules, self.context.gateway.rules());
        // `/mcp` tells of all its servers at once.
        if before.hash() == self.rules.hash() || self.context.is_merged {
            return;
        }
        let mut lists = lists.to_vec();
        if let Some(session) = self.session {
            lists.extend(session.lists.lock().iter().chain([&TOOLS_CHANGED]));
        }
        if self.visible(&before) == self.visible(&self.rules) {
            lists.retain(|changed| *changed != TOOLS_CHANGED);
        }
        for changed in lists {
            self.announce(&list_changed(changed)).await;
        }
    }

    /// Sends a notification of the gateway's own.
    pub async fn announce(&mut self, notification: &Request) {
        if let Some(line) = self.notification(notification) {
            self.writer.send(None, line.as_bytes()).await;
        }
    }

    fn visible<'r>(&self, rules: &'r Rules) -> Vec<&'r serde_json::Value> {
        let actor = self.context.actor;
        let server = &self.context.server.name;
        let permitted = |(name, _): &(&String, &ToolPin)| {
            rules.could_permit(actor, server, &McpAction::Tool { name: name.to_string() })
        };
        let pinned = rules.pins(server).into_iter().flat_map(|pins| &pins.tools);
        pinned.filter(permitted).map(|(_, pin)| &pin.definition).collect()
    }
}

enum StreamEvent {
    /// `None` at the end of the stream.
    Heard(Option<Message>),
    Reloaded,
}

/// Resolves when the session ends, the credential expires or the shutdown begins.
pub fn stream_end(
    gateway: &Gateway,
    actor: &Actor,
    ended: Option<&CancellationToken>,
) -> impl Future<Output = ()> + use<> {
    let left =
        Duration::try_from(actor.expires.duration_since(Timestamp::now())).unwrap_or_default();
    let draining = gateway.shutdown().draining().clone();
    let ended = ended.unwrap_or(&draining).clone();
    let stopped = draining.run_until_cancelled_owned(ended.cancelled_owned());
    async move { drop(tokio::time::timeout(left, stopped).await) }
}

fn list_changed(method: &str) -> Request {
    Request { id: None, method: method.into(), params: raw(&Object::default()) }
}
