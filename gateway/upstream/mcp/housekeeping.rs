//! Messages that the gateway sends by itself. Each passes the pipeline as a call of its own.

use std::pin::pin;
use std::sync::Arc;

use http::{HeaderValue, StatusCode};
use serde_json::value::RawValue;

use super::client::OneWay;
use super::stdio::Process;
use super::{Client, Connection, Exchange, Role, SendOptions, unusable};
use crate::base::json::{Json, Object, raw};
use crate::base::text;
use crate::identity::Actor;
use crate::model::{Call, Ending, McpAction, Refusal, Reply};
use crate::net::mcp::envelope::{Message, Request, Response};
use crate::net::mcp::protocol::{self, NO_SUCH_METHOD};
use crate::pipeline::{Admitted, Authority, Gateway, NoCaller, Operator, Permit};

/// For whom the gateway speaks to a server.
#[derive(Clone, Copy)]
pub enum Requester<'a> {
    Agent(&'a Arc<Gateway>, &'a Arc<Actor>),
    Operator(&'a Operator),
}

/// The response to a housekeeping request.
pub struct Answer {
    pub response: Response,
    /// Records the server's response when it is dropped, unless it is given the agent's first.
    pub permit: Option<Permit>,
    pub(super) session: Option<HeaderValue>,
    pub(super) process: Option<Arc<Process>>,
}

impl Client {
    fn housekeeping_call(&self, method: &str, params: Json) -> Call {
        protocol::call(&self.server.name, method, McpAction::Housekeeping, params)
    }

    /// Sends a request and waits for its response.
    pub async fn ask(
        &self,
        requester: Requester<'_>,
        connection: &Connection,
        method: &str,
        params: &RawValue,
    ) -> Result<Answer, Refusal> {
        let call = self.housekeeping_call(method, protocol::in_era(params, connection.era));
        let admitted = match requester {
            Requester::Agent(gateway, actor) => {
                Box::pin(gateway.admit(actor, call, &mut NoCaller)).await?
            }
            Requester::Operator(operator) => {
                return Box::pin(self.await_response(
                    requester,
                    Authority::Operator(operator, &call),
                    connection,
                ))
                .await;
            }
        };
        let permit = match admitted {
            Admitted::Forward(permit) => permit,
            Admitted::Stored(reply) => {
                return Ok(Answer {
                    response: recorded(&reply)?,
                    permit: None,
                    session: None,
                    process: None,
                });
            }
        };
        let answer = {
            let mut asked =
                Box::pin(self.await_response(requester, Authority::Permit(&permit), connection));
            permit.unless_revoked(asked.as_mut()).await
        };
        match answer {
            Ok(answer) => {
                let response = &answer.response;
                permit.complete_with(
                    StatusCode::OK,
                    response.line().as_bytes(),
                    ending_of(response),
                );
                Ok(Answer { permit: Some(permit), ..answer })
            }
            Err(cause) => Err(permit.fail(cause).await),
        }
    }

    async fn await_response(
        &self,
        requester: Requester<'_>,
        authority: Authority<'_>,
        connection: &Connection,
    ) -> Result<Answer, Refusal> {
        // With no client to hear them, the server's requests are declined here.
        let role =
            if matches!(requester, Requester::Operator(_)) { Role::Call } else { Role::Quiet };
        let options =
            SendOptions { id: self.server.next_id(), era: connection.era, schema: None, role };
        let mut exchange = self.send(authority, connection, options).await?;
        let response = loop {
            match exchange.next().await? {
                Message::Response(response) => break response,
                Message::Request(request) => self.decline(requester, connection, &request).await,
            }
        };
        let mut answer = Answer { response, permit: None, session: None, process: None };
        match &exchange {
            Exchange::Http(exchange) => answer.session = exchange.session.clone(),
            Exchange::Stdio(waiter) => answer.process = Some(waiter.process.clone()),
            Exchange::Unsolicited(_) => {}
        }
        Ok(answer)
    }

    /// Answers a server's request that no client can be given.
    pub async fn decline(
        &self,
        requester: Requester<'_>,
        connection: &Connection,
        request: &Request,
    ) {
        let Some(id) = &request.id else { return };
        let body = match request.method.as_str() {
            "ping" => Ok(raw(&Object::default())),
            _ => Err(protocol::error(NO_SUCH_METHOD, "The client does not take this.", None)),
        };
        let _ =
            self.respond(requester, connection, &request.method, &Response::new(id, body)).await;
    }

    /// Sends the response to a server's request for `method`.
    pub async fn respond(
        &self,
        requester: Requester<'_>,
        connection: &Connection,
        method: &str,
        response: &Response,
    ) -> Result<(), Refusal> {
        let mut params = Object::default();
        params.set("to", &text::shorten(method, 100));
        match &response.body {
            Ok(result) => params.set("result", result),
            Err(error) => params.set("error", error),
        }
        let call = self.housekeeping_call("response", raw(&params));
        Box::pin(self.admit_and_send(requester, connection, call, OneWay::Response(&response.id)))
            .await
    }

    pub async fn notify(
        &self,
        requester: Requester<'_>,
        connection: &Connection,
        method: &str,
        params: Json,
    ) -> Result<(), Refusal> {
        let call = self.housekeeping_call(method, params);
        Box::pin(self.admit_and_send(requester, connection, call, OneWay::Notification)).await
    }

    /// Ends the session with an HTTP server, if it gave one.
    pub async fn end_session(&self, requester: Requester<'_>) {
        if let Some(connection) = self.live().filter(|connection| connection.session.is_some()) {
            let call = self.housekeeping_call("end session", raw(&Object::default()));
            let _ =
                Box::pin(self.admit_and_send(requester, &connection, call, OneWay::EndOfSession))
                    .await;
            connection.lose();
        }
    }

    async fn admit_and_send(
        &self,
        requester: Requester<'_>,
        connection: &Connection,
        call: Call,
        kind: OneWay<'_>,
    ) -> Result<(), Refusal> {
        let admitted = match requester {
            Requester::Agent(gateway, actor) => gateway.admit(actor, call, &mut NoCaller).await?,
            Requester::Operator(operator) => {
                return self
                    .send_one_way(Authority::Operator(operator, &call), connection, kind)
                    .await;
            }
        };
        let Admitted::Forward(permit) = admitted else { return Ok(()) };
        let sent = permit
            .unless_revoked(pin!(self.send_one_way(Authority::Permit(&permit), connection, kind)))
            .await;
        if let Err(cause) = sent {
            return Err(permit.fail(cause).await);
        }
        permit.complete_with(StatusCode::ACCEPTED, b"", Ending::Completed);
        permit.mark_delivered();
        Ok(())
    }
}

pub fn ending_of(response: &Response) -> Ending {
    if response.body.is_ok() { Ending::Completed } else { Ending::Failed }
}

/// The response in a reply that was kept.
pub fn recorded(reply: &Reply) -> Result<Response, Refusal> {
    match Message::from_server(&reply.body.kept.0, 0) {
        Ok(Message::Response(response)) => Ok(response),
        _ => Err(unusable("The stored response is not whole.")),
    }
}
