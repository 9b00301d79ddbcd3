//! The modern `subscriptions/listen`.

use std::pin::pin;

use http::StatusCode;
use serde_json::json;
use serde_json::value::RawValue;

use super::housekeeping::only_meta;
use super::request::{Answered, McpRequest};
use super::streams::LISTS;
use super::{Rejection, ResponseWriter};
use crate::base::json::{Json, Object, raw};
use crate::model::{Ending, McpAction, Refusal};
use crate::net::mcp::envelope::{Message, Request, Response};
use crate::net::mcp::protocol::{ACKNOWLEDGED, Era, INVALID_PARAMS, SUBSCRIPTION, Violation};
use crate::pipeline::{Admitted, Authority, Permit};
use crate::upstream::mcp::{Role, SendOptions};

const MOST_SUBSCRIPTIONS: usize = 256;

/// What a client asks to hear of.
#[derive(Default)]
pub struct Filter {
    /// Each filter's name, and its notification.
    pub lists: Vec<(&'static str, &'static str)>,
    pub uris: Option<Vec<String>>,
}

impl Filter {
    /// What is not understood is not subscribed to, as the acknowledgement will show.
    pub fn read(params: &Object, writer: &ResponseWriter) -> Result<Self, Rejection> {
        let invalid = |reason: &str| Rejection::from(Violation::new(INVALID_PARAMS, reason));
        let asked =
            params.object("notifications").ok_or_else(|| invalid("It needs `notifications`."))?;
        let uris = asked.read::<Vec<String>>("resourceSubscriptions");
        let is_readable = uris.is_some() || asked.get("resourceSubscriptions").is_none();
        if !is_readable || uris.iter().flatten().count() > MOST_SUBSCRIPTIONS || !writer.streams {
            return Err(invalid(&format!(
                "It must accept text/event-stream, and may list up to {MOST_SUBSCRIPTIONS} URIs."
            )));
        }
        let lists = LISTS.into_iter().filter(|(list, _)| asked.read(list) == Some(true)).collect();
        Ok(Self { lists, uris })
    }

    pub fn write(&self, params: &mut Object) {
        params.edit("notifications", |filter| {
            self.lists.iter().for_each(|(list, _)| filter.set(list, &true));
            self.uris.as_ref().inspect(|uris| filter.set("resourceSubscriptions", uris));
        });
    }
}

/// What ends a subscription that nothing is wrong with.
pub fn last_result(id: &RawValue) -> Response {
    Response::new(id, Ok(raw(&json!({"resultType": "complete", "_meta": {SUBSCRIPTION: id}}))))
}

impl McpRequest<'_, '_> {
    pub async fn subscribe(&mut self, params: &Object<'_>) -> Result<(), Rejection> {
        let filter = Filter::read(params, self.writer)?;
        let mut clean = only_meta(params);
        filter.write(&mut clean);
        match self.subscription(raw(&clean), filter.uris.unwrap_or_default(), &filter.lists).await {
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
        let mut subscribed = Vec::new();
        for uri in uris {
            let params = raw(&json!({"uri": uri}));
            match self.admit(McpAction::SubscribeResource { uri }, params).await {
                Ok(Admitted::Forward(permit)) => subscribed.push(permit),
                Ok(Admitted::Stored(_)) => {}
                Err(refusal) => {
                    fail_all(subscribed, "Another URI of its request was refused.").await;
                    return Err(refusal);
                }
            }
        }
        let response = last_result(self.id);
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
        permit.carry(subscribed);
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
        if exchange.is_none() {
            fail_all(permit.take_carried(), "The server takes no such subscription.").await;
        }
        for subscribed in permit.take_carried() {
            subscribed.complete_with(StatusCode::ACCEPTED, b"", Ending::Completed);
            subscribed.mark_delivered();
        }
        self.relay(permit, None, acknowledgement(agreed.as_deref(), lists), None).await?;

        let lists: Vec<_> = lists.iter().map(|(_, changed)| *changed).collect();
        let is_subscribed = exchange.is_some();
        let listened = self.listen(permit, exchange, &lists).await;
        if is_subscribed {
            self.cancel_upstream(&connection, id).await;
        }
        listened
    }
}

async fn fail_all(permits: Vec<Permit>, reason: &str) {
    for permit in permits {
        permit.fail(Refusal::upstream_failed(reason)).await;
    }
}

/// What the server `agreed` to, with the lists that the gateway serves itself.
fn acknowledgement(agreed: Option<&RawValue>, lists: &[(&str, &str)]) -> Request {
    let mut agreed = agreed.and_then(Object::of).unwrap_or_default();
    agreed.edit("notifications", |all| lists.iter().for_each(|(list, _)| all.set(list, &true)));
    Request { id: None, method: ACKNOWLEDGED.into(), params: raw(&agreed) }
}
