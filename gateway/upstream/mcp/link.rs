//! One conversation with a server, over either transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use super::catalog::Catalog;
use super::http::Peer;
use super::stdio::{Process, Role, Supervisor, Waiter};
use super::{Endpoint, Server, unreachable, unusable};
use crate::base::json::{Json, Object, raw};
use crate::identity::Actor;
use crate::model::{Captured, Code, Ending, McpAction, Outcome, Refusal, Reply};
use crate::net::mcp::envelope::{Message, Request, Response, request_line};
use crate::net::mcp::headers::Mirrors;
use crate::net::mcp::protocol::{self, MODERN, NO_SUCH_METHOD};
use crate::pipeline::{Admission, Gateway, Permit};
use crate::upstream::{Failure, Warrant};

/// For whom the gateway speaks to a server.
#[derive(Clone, Copy)]
pub enum Asker<'a> {
    Agent(&'a Gateway, &'a Arc<Actor>),
    Operator,
}

/// An actor has one link to each server, and one more for each session with an HTTP server.
pub struct Link {
    pub server: Arc<Server>,
    pub(super) supervisor: Supervisor,
    /// The `initialize` parameters of its legacy client, for as often as they are needed.
    pub(super) hello: Mutex<Option<Json>>,
    pub(super) current: ArcSwapOption<Connection>,
    pub(super) opening: tokio::sync::Mutex<()>,
    pub(super) listing: tokio::sync::Mutex<()>,
}

/// What a handshake settled.
#[derive(Default)]
pub struct Connection {
    pub modern: bool,
    pub version: Option<HeaderValue>,
    pub session: Option<HeaderValue>,
    /// The result of `initialize` or `server/discover`.
    pub greeting: Json,
    pub(super) process: Option<Arc<Process>>,
    pub(super) catalog: ArcSwapOption<Catalog>,
    pub(super) lost: AtomicBool,
}

pub enum Exchange<'a> {
    Http(super::http::Exchange<'a>),
    Stdio(Waiter),
    /// What a stdio server says of its own accord.
    Overheard(mpsc::Receiver<Message>),
}

/// The response to housekeeping.
pub struct Answer {
    pub response: Response,
    pub receipt: Receipt,
    pub(super) session: Option<HeaderValue>,
    pub(super) process: Option<Arc<Process>>,
}

/// Records the server's response when dropped, unless the agent was told another.
#[derive(Default)]
pub struct Receipt(Option<(Permit, Outcome)>);

impl Receipt {
    pub fn told(mut self, outcome: Outcome) {
        if let Some((permit, _)) = self.0.take() {
            permit.finish(outcome);
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some((permit, outcome)) = self.0.take() {
            permit.finish(outcome);
        }
    }
}

/// The outcome of a call whose response was `line`, of which the log keeps `keep` bytes.
pub fn outcome(status: StatusCode, line: &[u8], failed: bool, keep: usize) -> Outcome {
    let body = Captured::of(line, keep);
    let reply = Reply { status: status.as_u16(), headers: HeaderMap::new(), body };
    let ending = if failed { Ending::Failed } else { Ending::Completed };
    Outcome { ending, detail: None, sent: None, reply: Some(reply), delivered: true }
}

impl Connection {
    pub(super) fn modern() -> Self {
        Self { modern: true, version: Some(HeaderValue::from_static(MODERN)), ..Self::default() }
    }

    pub fn version(&self) -> &str {
        self.version.as_ref().and_then(|version| version.to_str().ok()).unwrap_or_default()
    }

    /// Tells it from other connections, whose servers may number their requests alike.
    pub fn name(&self) -> &str {
        let session = self.session.as_ref().and_then(|session| session.to_str().ok());
        self.process.as_ref().map(|process| &*process.name).or(session).unwrap_or_default()
    }

    pub(super) fn lose(&self) {
        self.lost.store(true, Ordering::Relaxed);
    }

    pub fn is_alive(&self) -> bool {
        !self.lost.load(Ordering::Relaxed) && self.process.as_ref().is_none_or(|p| p.is_alive())
    }
}

impl Exchange<'_> {
    pub async fn next(&mut self) -> Result<Message, Failure> {
        match self {
            Self::Http(exchange) => exchange.next().await,
            Self::Stdio(waiter) => waiter.next().await,
            Self::Overheard(messages) => {
                messages.recv().await.ok_or_else(|| unreachable("The server has stopped."))
            }
        }
    }

    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Http(exchange) = self { Some(exchange.status) } else { None }
    }

    pub fn last_event(&self) -> Option<&str> {
        if let Self::Http(exchange) = self { exchange.last_event.as_deref() } else { None }
    }
}

/// The pipeline's leave for housekeeping.
enum Leave {
    Send(Option<Permit>),
    /// A recording is being played back.
    Recorded(Reply),
}

impl Link {
    pub fn new(server: &Arc<Server>) -> Self {
        Self {
            server: server.clone(),
            supervisor: Supervisor::default(),
            hello: Mutex::default(),
            current: ArcSwapOption::empty(),
            opening: tokio::sync::Mutex::default(),
            listing: tokio::sync::Mutex::default(),
        }
    }

    pub fn stop_if_idle(&self, period: Duration) {
        self.supervisor.stop_if_idle(period);
    }

    /// Sends a request. `schema` is the pinned input schema of the tool that it calls.
    pub async fn send<'a>(
        &'a self,
        warrant: Warrant<'a>,
        over: &'a Connection,
        (id, method, params): (u64, &str, &RawValue),
        schema: Option<&Value>,
        role: Role,
    ) -> Result<Exchange<'a>, Failure> {
        let server = &self.server;
        match &server.endpoint {
            Endpoint::Http(url) => {
                let mut headers = HeaderMap::with_capacity(8);
                if over.modern {
                    let params = Object::of(params).unwrap_or_default();
                    Mirrors::of(method, &params, schema).write(&mut headers);
                }
                let line = request_line(Some(&raw(&id)), method, params);
                let peer = Peer { server, url, over, warrant };
                peer.request(id, headers, line).await.map(Exchange::Http)
            }
            Endpoint::Stdio(launch) => {
                let process = match &over.process {
                    Some(process) => process.clone(),
                    None => Box::pin(self.supervisor.process(server, launch, warrant)).await?,
                };
                let patience = match role {
                    Role::Subscription => server.limits().idle_stream,
                    Role::Call | Role::Quiet => server.limits().first_byte,
                };
                process.request(id, method, params, role, patience.0).await.map(Exchange::Stdio)
            }
        }
    }

    /// What a legacy server says outside any request, from the event `after` on.
    pub async fn listen<'a>(
        &'a self,
        permit: &'a Permit,
        over: &'a Connection,
        after: Option<&str>,
    ) -> Result<Exchange<'a>, Failure> {
        let Endpoint::Http(url) = &self.server.endpoint else {
            return Ok(Exchange::Overheard(self.supervisor.listen()));
        };
        let peer = Peer { server: &self.server, url, over, warrant: Warrant::Permit(permit) };
        peer.listen(after).await.map(Exchange::Http)
    }

    async fn leave(&self, asker: Asker<'_>, method: &str, params: Json) -> Result<Leave, Failure> {
        let Asker::Agent(gateway, actor) = asker else { return Ok(Leave::Send(None)) };
        let call = protocol::call(&self.server.name, method, McpAction::Housekeeping, params);
        let refusal = match gateway.admit(actor, call).await {
            Admission::Forward(permit) => return Ok(Leave::Send(Some(permit))),
            Admission::Stored(reply) => return Ok(Leave::Recorded(reply)),
            Admission::Refused(refusal) => refusal,
            Admission::Held(_) | Admission::NeedsBody => {
                Refusal::new(Code::Denied, "Housekeeping cannot wait for approval.")
            }
        };
        Err(Failure { ending: Ending::Blocked, refusal })
    }

    /// Sends a housekeeping request and waits for its response.
    pub async fn ask(
        &self,
        asker: Asker<'_>,
        over: &Connection,
        method: &str,
        params: &RawValue,
    ) -> Result<Answer, Failure> {
        let params = protocol::in_era(params, over.modern);
        let permit = match self.leave(asker, method, params.clone()).await? {
            Leave::Send(permit) => permit,
            Leave::Recorded(reply) => {
                let (response, receipt) = (recorded(&reply)?, Receipt::default());
                return Ok(Answer { response, receipt, session: None, process: None });
            }
        };
        let warrant = permit.as_ref().map_or(Warrant::Operator, Warrant::Permit);
        let answer = Box::pin(self.await_response(asker, warrant, over, method, &params)).await;
        let Some(permit) = permit else { return answer };
        match answer {
            Ok(answer) => {
                let (line, failed) = (answer.response.line(), answer.response.body.is_err());
                let keep = self.server.limits().content.0;
                let outcome = outcome(StatusCode::OK, line.as_bytes(), failed, keep);
                Ok(Answer { receipt: Receipt(Some((permit, outcome))), ..answer })
            }
            Err(failure) => {
                permit.finish(Outcome::unanswered(failure.ending, &failure.refusal.reason));
                Err(failure)
            }
        }
    }

    async fn await_response(
        &self,
        asker: Asker<'_>,
        warrant: Warrant<'_>,
        over: &Connection,
        method: &str,
        params: &RawValue,
    ) -> Result<Answer, Failure> {
        // With no client to hear them, the server's requests are declined here.
        let role = if matches!(asker, Asker::Operator) { Role::Call } else { Role::Quiet };
        let request = (self.server.next_id(), method, params);
        let mut exchange = self.send(warrant, over, request, None, role).await?;
        let response = loop {
            match exchange.next().await? {
                Message::Response(response) => break response,
                Message::Request(request) => self.decline(asker, over, &request).await,
            }
        };
        let (session, process) = match &exchange {
            Exchange::Http(exchange) => (exchange.session.clone(), None),
            Exchange::Stdio(waiter) => (None, Some(waiter.process.clone())),
            Exchange::Overheard(_) => (None, None),
        };
        Ok(Answer { response, receipt: Receipt::default(), session, process })
    }

    /// Answers a server's request that no client can be given.
    pub async fn decline(&self, asker: Asker<'_>, over: &Connection, request: &Request) {
        let Some(id) = &request.id else { return };
        let body = match request.method.as_str() {
            "ping" => Ok(raw(&Object::default())),
            _ => Err(protocol::error(NO_SUCH_METHOD, "The client does not take this.", None)),
        };
        let _ = self.respond(asker, over, &request.method, &Response::new(id, body)).await;
    }

    /// Sends the response to a server's request for `method`.
    pub async fn respond(
        &self,
        asker: Asker<'_>,
        over: &Connection,
        method: &str,
        response: &Response,
    ) -> Result<(), Failure> {
        let mut recorded = Object::default();
        recorded.set("to", &crate::base::text::shorten(method, 100));
        match &response.body {
            Ok(result) => recorded.set("result", result),
            Err(error) => recorded.set("error", error),
        }
        self.deliver(asker, over, "response", raw(&recorded), Some(response.line())).await
    }

    pub async fn notify(
        &self,
        asker: Asker<'_>,
        over: &Connection,
        method: &str,
        params: Json,
    ) -> Result<(), Failure> {
        let line = request_line(None, method, &params);
        self.deliver(asker, over, method, params, Some(line)).await
    }

    /// Ends the session with an HTTP server, if it gave one.
    pub async fn hang_up(&self, asker: Asker<'_>) {
        if let Some(over) = self.live().filter(|over| over.session.is_some()) {
            let _ = self.deliver(asker, &over, "end session", raw(&Object::default()), None).await;
            over.lose();
        }
    }

    /// Records `method` and `params`, then sends a line that has no response, or else a DELETE.
    async fn deliver(
        &self,
        asker: Asker<'_>,
        over: &Connection,
        method: &str,
        params: Json,
        line: Option<String>,
    ) -> Result<(), Failure> {
        let Leave::Send(permit) = self.leave(asker, method, params).await? else { return Ok(()) };
        let warrant = permit.as_ref().map_or(Warrant::Operator, Warrant::Permit);
        let sent = match (&self.server.endpoint, &over.process) {
            (Endpoint::Http(url), _) => {
                let method = if line.is_some() { Method::POST } else { Method::DELETE };
                let peer = Peer { server: &self.server, url, over, warrant };
                Box::pin(peer.deliver(method, line.unwrap_or_default())).await
            }
            (Endpoint::Stdio(_), Some(process)) => process.write(line.unwrap_or_default()).await,
            (Endpoint::Stdio(_), None) => Err(unreachable("The server is not running.")),
        };
        if let Some(permit) = permit {
            permit.finish(match &sent {
                Ok(()) => outcome(StatusCode::ACCEPTED, b"", false, 0),
                Err(failure) => Outcome::unanswered(failure.ending, &failure.refusal.reason),
            });
        }
        sent
    }
}

/// The response in a reply that was kept.
pub fn recorded(reply: &Reply) -> Result<Response, Failure> {
    match Message::from_server(&reply.body.kept.0, 0) {
        Ok(Message::Response(response)) => Ok(response),
        _ => Err(unusable("The stored response is not whole.")),
    }
}
