//! Long-lived streams: a legacy session's GET, and the modern `subscriptions/listen`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::json;
use serde_json::value::RawValue;

use super::backlog::Position;
use super::housekeeping::only_meta;
use super::lists::{PROMPTS_CHANGED, RESOURCES_CHANGED};
use super::request::{Answered, McpRequest, refusal_error};
use super::{Context, Rejection, ResponseWriter, Session};
use crate::base::json::{Json, Object, raw};
use crate::model::{Code, Door, Ending, McpAction, Refusal};
use crate::net::mcp::envelope::{Message, Request, Response};
use crate::net::mcp::headers::LAST_EVENT;
use crate::net::mcp::protocol::{
    ACKNOWLEDGED, Era, INVALID_PARAMS, SUBSCRIPTION, TOOLS_CHANGED, Violation,
};
use crate::pipeline::{Admitted, Authority, Permit};
use crate::policy::Rules;
use crate::policy::pins::ToolPin;
use crate::upstream::mcp::{Connection, Exchange, Role, SendOptions, is_unusable};

/// The filters of `subscriptions/listen` that the gateway serves itself, on a reload.
const LISTS: [(&str, &str); 3] = [
    ("toolsListChanged", TOOLS_CHANGED),
    ("promptsListChanged", PROMPTS_CHANGED),
    ("resourcesListChanged", RESOURCES_CHANGED),
];
const MOST_SUBSCRIPTIONS: usize = 256;

pub async fn get(
    context: Context<'_>,
    session: &Session,
    writer: &mut ResponseWriter<'_>,
) -> Result<(), Rejection> {
    if !writer.streams {
        let refusal = Refusal::new(Code::BadRequest, "A GET must accept text/event-stream.");
        return Err(Rejection { status: StatusCode::NOT_ACCEPTABLE, ..refusal.into() });
    }
    let last = writer.headers().get(LAST_EVENT).and_then(|id| id.to_str().ok());
    if let Some(position) = last.and_then(Position::read) {
        match context.gateway.check_not_frozen(Door::Mcp, context.actor).await {
            Ok(()) => follow(context, session, writer, position).await,
            Err(refusal) => writer.end(refusal.status()).await,
        }
        return Ok(());
    }
    let after: Option<String> = last.and_then(|last| context.verify("event", last));
    let mut request = McpRequest::new(context, writer, Some(session), RawValue::NULL, "listen");
    match request.session_stream(raw(&json!({"after": after}))).await {
        Ok(()) => writer.close().await,
        Err(status) => writer.end(status).await,
    }
    Ok(())
}

/// Sends the rest of a request's stream. A client whose request is lost is told, or it would hang.
async fn follow(
    context: Context<'_>,
    session: &Session,
    writer: &mut ResponseWriter<'_>,
    from: Position,
) {
    writer.heartbeat().await;
    if let Some(backlog) = session.backlog(from.serial) {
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
        let response =
            Response::new(&from.request, Err(refusal_error(&context.refuse(lost).await)));
        writer.finish(StatusCode::OK, response.line().into()).await;
    }
}

impl McpRequest<'_, '_> {
    /// An error is the status with which to answer the GET.
    async fn session_stream(&mut self, params: Json) -> Result<(), StatusCode> {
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

    pub async fn subscribe(&mut self, params: &Object<'_>) -> Result<(), Rejection> {
        let invalid = |reason: &str| Rejection::from(Violation::new(INVALID_PARAMS, reason));
        let asked =
            params.object("notifications").ok_or_else(|| invalid("It needs `notifications`."))?;
        let uris = asked.read::<Vec<String>>("resourceSubscriptions");
        let is_readable = uris.is_some() || asked.get("resourceSubscriptions").is_none();
        if !is_readable
            || uris.iter().flatten().count() > MOST_SUBSCRIPTIONS
            || !self.writer.streams
        {
            return Err(invalid(&format!(
                "It must accept text/event-stream, and may list up to {MOST_SUBSCRIPTIONS} URIs."
            )));
        }
        // What is not understood is not subscribed to, as the acknowledgement will show.
        let lists: Vec<_> =
            LISTS.into_iter().filter(|(list, _)| asked.read(list) == Some(true)).collect();
        let mut clean = only_meta(params);
        clean.edit("notifications", |filter| {
            lists.iter().for_each(|(list, _)| filter.set(list, &true));
            uris.as_ref().inspect(|uris| filter.set("resourceSubscriptions", uris));
        });
        match self.subscription(raw(&clean), uris.unwrap_or_default(), &lists).await {
            Ok(answered) => self.send_response(answered, None).await,
            Err(refusal) => self.refuse(&refusal).await,
        }
        Ok(())
    }

    async fn subscription(
        &mut self,
        params: Json,
        uris: Vec<String>,
        lists: &[(&str, &'static str)],
    ) -> Result<Answered, Refusal> {
        for uri in uris {
            let params = raw(&json!({"uri": uri}));
            if let Admitted::Forward(permit) =
                self.admit(McpAction::SubscribeResource { uri }, params).await?
            {
                permit.complete_with(StatusCode::ACCEPTED, b"", Ending::Completed);
                permit.mark_delivered();
            }
        }
        let result = json!({"resultType": "complete", "_meta": {SUBSCRIPTION: self.id}});
        let response = Response::new(self.id, Ok(raw(&result)));
        let ended =
            Answered { status: StatusCode::OK, response, ending: Ending::Completed, permit: None };
        if !self.has_access() {
            self.record_no_access(params).await?;
            self.announce(&acknowledgement(None, lists)).await;
            self.await_access(&Vec::from_iter(lists.iter().map(|(_, changed)| *changed))).await;
            return Ok(ended);
        }
        let permit = match self.admit(McpAction::Housekeeping, params).await? {
            Admitted::Forward(permit) => permit,
            stored @ Admitted::Stored(_) => return self.execute(Ok(stored)).await,
        };
        let listened =
            permit.unless_revoked(pin!(self.listen_to_subscription(&permit, lists))).await;
        match listened {
            Ok(()) => Ok(Answered { permit: Some(permit), ..ended }),
            Err(cause) => Err(permit.fail(cause).await),
        }
    }

    async fn listen_to_subscription(
        &mut self,
        permit: &Permit,
        lists: &[(&str, &'static str)],
    ) -> Result<(), Refusal> {
        let client = self.client;
        let connection = self
            .with_heartbeat(Some(permit), client.connect(self.context.requester(), Era::Modern))
            .await?;
        let id = client.server.next_id();
        let agreed = self.with_heartbeat(Some(permit), async {
            if !connection.era.is_modern() {
                return Ok(None);
            }
            let options =
                SendOptions { id, era: Era::Modern, schema: None, role: Role::Subscription };
            let mut exchange = client.send(Authority::Permit(permit), &connection, options).await?;
            Ok(match exchange.next().await? {
                Message::Request(first) if first.method == ACKNOWLEDGED => {
                    Some((exchange, first.params))
                }
                _ => None,
            })
        });
        let (exchange, agreed) = agreed.await?.unzip();
        self.relay(permit, None, acknowledgement(agreed.as_deref(), lists), None).await?;

        let lists: Vec<_> = lists.iter().map(|(_, changed)| *changed).collect();
        let is_subscribed = exchange.is_some();
        let listened = self.listen(permit, exchange, &lists).await;
        if is_subscribed {
            self.cancel_upstream(&connection, id).await;
        }
        listened
    }

    /// Resolves when the session ends, the credential expires or the shutdown begins.
    fn stream_end(&self) -> impl Future<Output = ()> + use<> {
        let left = self.context.actor.expires.duration_since(Timestamp::now());
        let draining = self.context.gateway.shutdown().draining().clone();
        let ended = self.session.map_or(&draining, |session| &session.ended).clone();
        let stopped = draining.run_until_cancelled_owned(ended.cancelled_owned());
        async move {
            drop(tokio::time::timeout(Duration::try_from(left).unwrap_or_default(), stopped).await)
        }
    }

    /// Keeps a stream open with no server behind it. Once new rules give the actor access, it says
    /// that these lists have changed and ends, so that the client opens one that reaches the server.
    async fn await_access(&mut self, lists: &[&str]) {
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
    async fn listen(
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
        if before.hash() == self.rules.hash() {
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
    async fn announce(&mut self, notification: &Request) {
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

fn list_changed(method: &str) -> Request {
    Request { id: None, method: method.into(), params: raw(&Object::default()) }
}

/// What the server `agreed` to, with the lists that the gateway serves itself.
fn acknowledgement(agreed: Option<&RawValue>, lists: &[(&str, &str)]) -> Request {
    let mut agreed = agreed.and_then(Object::of).unwrap_or_default();
    agreed.edit("notifications", |all| lists.iter().for_each(|(list, _)| all.set(list, &true)));
    Request { id: None, method: ACKNOWLEDGED.into(), params: raw(&agreed) }
}
