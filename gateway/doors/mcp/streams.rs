//! Long-lived streams: a legacy session's GET, and the modern `subscriptions/listen`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::json;
use serde_json::value::RawValue;

use super::backlog::Position;
use super::lists::{PROMPTS_CHANGED, RESOURCES_CHANGED};
use super::turn::{Answered, Turn, abandoned, refusal_error};
use super::{Caller, Outlet, Rejection, Session};
use crate::base::json::{Object, raw};
use crate::model::{Code, Ending, McpAction, Refusal};
use crate::net::mcp::envelope::{Message, Request, Response};
use crate::net::mcp::headers::LAST_EVENT;
use crate::net::mcp::protocol::{
    ACKNOWLEDGED, INVALID_PARAMS, SUBSCRIPTION, TOOLS_CHANGED, Violation,
};
use crate::pipeline::{Admission, Permit};
use crate::policy::Rules;
use crate::policy::pins::ToolPin;
use crate::upstream::mcp::{self, Connection, Exchange, Role};
use crate::upstream::{Failure, Warrant};

/// The filters of `subscriptions/listen` that the gateway serves itself, on a reload.
const LISTS: [(&str, &str); 3] = [
    ("toolsListChanged", TOOLS_CHANGED),
    ("promptsListChanged", PROMPTS_CHANGED),
    ("resourcesListChanged", RESOURCES_CHANGED),
];
const MOST_SUBSCRIPTIONS: usize = 256;

pub async fn get(
    caller: Caller<'_>,
    session: &Session,
    outlet: &mut Outlet<'_>,
) -> Result<(), Rejection> {
    if !outlet.streams {
        let refusal = Refusal::new(Code::BadRequest, "A GET must accept text/event-stream.");
        return Err(Rejection { status: StatusCode::NOT_ACCEPTABLE, ..refusal.into() });
    }
    let last = outlet.headers().get(LAST_EVENT).and_then(|id| id.to_str().ok()).map(str::to_owned);
    if let Some(position) = last.as_deref().and_then(Position::read) {
        caller.gateway.freezes.check(caller.actor)?;
        follow(caller, session, outlet, position).await;
        return Ok(());
    }
    let after = last.as_deref().and_then(|last| last.strip_prefix("server."));
    let rules = caller.gateway.rules.current();
    let mut turn = Turn::new(caller, outlet, Some(session), rules, (RawValue::NULL, "listen"));
    let permit = match turn.admit(McpAction::Housekeeping, raw(&json!({"after": after}))).await {
        Admission::Forward(permit) => permit,
        other => {
            let status = match other {
                Admission::Refused(refusal) => refusal.status(),
                _ => StatusCode::METHOD_NOT_ALLOWED,
            };
            outlet.end(status).await;
            return Ok(());
        }
    };
    let (link, asker) = (&*session.link, caller.asker());
    // Listening alone starts no process.
    let opened = async {
        if caller.server.is_stdio() { Ok(Arc::default()) } else { link.connect(asker, false).await }
    };
    let listened = async {
        let over = turn.attend(Some(&permit), opened).await?;
        let exchange = match over.modern {
            true => None,
            false => match turn.attend(Some(&permit), link.listen(&permit, &over, after)).await {
                Ok(exchange) => Some(exchange),
                // The server offers no stream, and the gateway still has its own news.
                Err(failure) if failure.ending == Ending::Failed => None,
                Err(failure) => {
                    turn.session_lost = !over.is_alive();
                    return Err(failure);
                }
            },
        };
        turn.outlet.heartbeat().await;
        turn.listen(&permit, exchange, &[]).await
    };
    match caller.gateway.stopping.run_until_cancelled(listened).await {
        Some(Err(failure)) => {
            let refusal = Turn::fail(permit, failure);
            let status = if turn.session_lost { StatusCode::NOT_FOUND } else { refusal.status() };
            outlet.end(status).await;
        }
        _ => {
            permit.finish(mcp::outcome(StatusCode::OK, b"", false, 0));
            outlet.close().await;
        }
    }
    Ok(())
}

/// Sends the rest of a request's stream. A client whose request is lost is told, or it would hang.
async fn follow(caller: Caller<'_>, session: &Session, outlet: &mut Outlet<'_>, from: Position) {
    outlet.heartbeat().await;
    if let Some(backlog) = session.backlog(from.serial) {
        let (mut kept, mut seen) = (backlog.follow(), from.event);
        while !outlet.is_abandoned() {
            let (next, ended) = {
                let kept = kept.borrow_and_update();
                (kept.after(seen), kept.ends_with(seen))
            };
            match (next, ended) {
                (Some((number, event)), _) => {
                    seen = number;
                    outlet.write(event).await;
                }
                (None, Some(true)) => {
                    backlog.mark_delivered();
                    return outlet.close().await;
                }
                (None, Some(false)) => break,
                (None, None) => tokio::select! {
                    _ = kept.changed() => {}
                    stir = outlet.stirred() => outlet.heed(stir).await,
                },
            }
        }
    }
    if !outlet.is_abandoned() {
        let lost = Refusal::new(Code::UpstreamFailed, "The rest of this request's stream is lost.");
        let response = Response::new(&from.request, Err(refusal_error(&caller.refuse(lost).await)));
        outlet.finish(StatusCode::OK, response.line().into()).await;
    }
}

impl Turn<'_, '_> {
    pub async fn subscribe(&mut self, params: &Object<'_>) -> Result<(), Rejection> {
        let invalid = |reason: &str| Rejection::from(Violation::new(INVALID_PARAMS, reason));
        let mut filter =
            params.object("notifications").ok_or_else(|| invalid("It needs `notifications`."))?;
        // What is not understood is not subscribed to, as the acknowledgement will show.
        filter.retain(|key| {
            key == "resourceSubscriptions" || LISTS.iter().any(|(list, _)| key == *list)
        });
        let uris = filter.read::<Vec<String>>("resourceSubscriptions");
        let readable = uris.is_some() || filter.get("resourceSubscriptions").is_none();
        let uris = uris.unwrap_or_default();
        if !readable || uris.len() > MOST_SUBSCRIPTIONS || !self.outlet.streams {
            return Err(invalid(&format!(
                "It must accept text/event-stream, and may list up to {MOST_SUBSCRIPTIONS} URIs."
            )));
        }
        for uri in uris {
            if let Err(refusal) = self.admit_subscription(uri).await {
                self.refuse(&refusal).await;
                return Ok(());
            }
        }
        let asked = |(list, _): &(&str, &str)| filter.read(list) == Some(true);
        let lists: Vec<_> = LISTS.into_iter().filter(asked).collect();
        let sent = raw(&json!({"_meta": params.get("_meta"), "notifications": filter}));
        let ended = match self.admit(McpAction::Housekeeping, sent.clone()).await {
            Admission::Forward(permit) => match self.subscription(&permit, &sent, &lists).await {
                Ok(()) => {
                    let result =
                        json!({"resultType": "complete", "_meta": {SUBSCRIPTION: self.id}});
                    let response = Response::new(self.id, Ok(raw(&result)));
                    Ok(Answered {
                        status: StatusCode::OK,
                        response,
                        failed: false,
                        permit: Some(permit),
                    })
                }
                Err(failure) => Err(Self::fail(permit, failure)),
            },
            other => self.carry_out(other).await,
        };
        match ended {
            Ok(answered) => self.conclude(answered, None).await,
            Err(refusal) => self.refuse(&refusal).await,
        }
        Ok(())
    }

    async fn admit_subscription(&mut self, uri: String) -> Result<(), Refusal> {
        let params = raw(&json!({"uri": uri}));
        match self.admit(McpAction::SubscribeResource { uri }, params).await {
            Admission::Forward(permit) => {
                permit.finish(mcp::outcome(StatusCode::ACCEPTED, b"", false, 0));
                Ok(())
            }
            Admission::Stored(_) => Ok(()),
            other => self.carry_out(other).await.map(drop),
        }
    }

    async fn subscription(
        &mut self,
        permit: &Permit,
        params: &RawValue,
        lists: &[(&str, &'static str)],
    ) -> Result<(), Failure> {
        let (link, asker) = (self.link, self.caller.asker());
        let over = self.attend(Some(permit), link.connect(asker, true)).await?;
        let id = link.server.next_id();
        let agreed = self.attend(Some(permit), async {
            if !over.modern {
                return Ok(None);
            }
            let request = (id, "subscriptions/listen", params);
            let warrant = Warrant::Permit(permit);
            let mut exchange = link.send(warrant, &over, request, None, Role::Subscription).await?;
            Ok(match exchange.next().await? {
                Message::Request(first) if first.method == ACKNOWLEDGED => {
                    Some((exchange, first.params))
                }
                _ => None,
            })
        });
        let (exchange, agreed) = agreed.await?.unzip();
        let mut agreed = agreed.as_deref().and_then(Object::of).unwrap_or_default();
        agreed.edit("notifications", |all| lists.iter().for_each(|(list, _)| all.set(list, &true)));
        let first = Request { id: None, method: ACKNOWLEDGED.into(), params: raw(&agreed) };
        self.relay(permit, None, first, None).await?;
        let lists: Vec<_> = lists.iter().map(|(_, changed)| *changed).collect();
        let subscribed = exchange.is_some();
        let listened = self.listen(permit, exchange, &lists).await;
        if subscribed {
            self.give_up(&over, id, &abandoned()).await;
        }
        listened
    }

    /// Relays the server's messages and announces reloads, until either side or the gateway stops.
    async fn listen(
        &mut self,
        permit: &Permit,
        mut exchange: Option<Exchange<'_>>,
        lists: &[&'static str],
    ) -> Result<(), Failure> {
        let (Caller { gateway, actor, .. }, session) = (self.caller, self.session);
        let mut reloads = gateway.rules.subscribe();
        reloads.mark_changed();
        let valid = Duration::try_from(actor.expires.duration_since(Timestamp::now()));
        let mut over = pin!(tokio::time::timeout(valid.unwrap_or_default(), async {
            let ended = session.map(|session| &session.ended).unwrap_or(&gateway.stopping);
            gateway.stopping.run_until_cancelled(ended.cancelled()).await
        }));
        loop {
            let heard = {
                let mut next = pin!(async {
                    match &mut exchange {
                        Some(exchange) => exchange.next().await,
                        None => std::future::pending().await,
                    }
                });
                loop {
                    let event = async {
                        Ok(tokio::select! {
                            biased;
                            _ = &mut over => Some(Err(abandoned())),
                            Ok(()) = reloads.changed() => None,
                            heard = &mut next => Some(heard),
                        })
                    };
                    match self.attend(Some(permit), event).await {
                        Ok(Some(heard)) => break heard,
                        Ok(None) => self.announce(permit, lists).await?,
                        Err(_) if self.outlet.is_abandoned() => return Ok(()),
                        Err(failure) => return Err(failure),
                    }
                }
            };
            // The client opens another stream if it still wants one.
            let Ok(Message::Request(request)) = heard else { return Ok(()) };
            let event =
                exchange.as_ref().and_then(Exchange::last_event).filter(|_| session.is_some());
            let event = event.map(|id| format!("server.{id}"));
            let asking: Option<Arc<Connection>> =
                if request.id.is_some() { self.link.settled().await } else { None };
            self.relay(permit, asking.as_deref(), request, event.as_deref()).await?;
        }
    }

    /// Tells the client of the lists that new rules may have changed.
    async fn announce(&mut self, permit: &Permit, lists: &[&'static str]) -> Result<(), Failure> {
        let before = std::mem::replace(&mut self.rules, self.caller.gateway.rules.current());
        if before.hash() == self.rules.hash() {
            return Ok(());
        }
        let mut lists = lists.to_vec();
        if let Some(session) = self.session {
            lists.extend(session.lists.lock().iter().chain([&TOOLS_CHANGED]));
        }
        if self.visible(&before) == self.visible(&self.rules) {
            lists.retain(|changed| *changed != TOOLS_CHANGED);
        }
        for changed in lists {
            let changed =
                Request { id: None, method: changed.into(), params: raw(&Object::default()) };
            self.relay(permit, None, changed, None).await?;
        }
        Ok(())
    }

    fn visible<'r>(&self, rules: &'r Rules) -> Vec<&'r serde_json::Value> {
        let (actor, server) = (self.caller.actor, &self.caller.server.name);
        let permitted = |(name, _): &(&String, &ToolPin)| {
            rules.could_permit(actor, server, &McpAction::Tool { name: name.to_string() })
        };
        let pinned = rules.pins(server).into_iter().flat_map(|pins| &pins.tools);
        pinned.filter(permitted).map(|(_, pin)| &pin.definition).collect()
    }
}
