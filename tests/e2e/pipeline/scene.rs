//! A gateway with the upstream that one door leads to, which behaves as the test says.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::{SinkExt, Stream, StreamExt, stream};
use http::StatusCode;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::Door;
use super::agent::Agent;
use super::wire::Wire;
use crate::harness::{
    Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Setup, Upstream, eventually, server_tls, tools,
};
use crate::mcp::mock::{result, said, typed};
use crate::mcp::{Era, Mock, stdio_server};

/// The whole of a reply that finishes.
pub const PAID: &str = "paid";
/// The start of a reply that does not.
pub const HALFWAY: &str = "halfway";

/// What the upstream does once it has the call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Behaviour {
    Answer,
    StaySilent,
    NeverFinish,
}

pub struct Scene {
    pub gate: Gate,
    pub door: Door,
    behaviour: Arc<Mutex<Behaviour>>,
    server: Server,
}

enum Server {
    Api(Upstream, Wire),
    McpHttp(Mock, Wire),
    McpStdio,
}

/// A gateway that lets every call through.
pub fn permitting() -> Setup {
    Gate::new().policy(PERMIT_ALL)
}

/// A gateway that holds each door's call for approval.
pub fn holding() -> Setup {
    permitting().policy(HOLD_IRREVERSIBLE)
}

impl Scene {
    /// The upstream is the host `api.test` or the MCP server `bank`.
    pub async fn start(door: Door, setup: Setup) -> Self {
        let behaviour = Arc::new(Mutex::new(Behaviour::Answer));
        let (server, setup) = if door.is_stdio() {
            (Server::McpStdio, with_stdio_server(setup))
        } else if door.is_mcp() {
            let (mock, wire) = mcp_server(behaviour.clone()).await;
            let setup = setup.host("bank.test", wire.address());
            (Server::McpHttp(mock, wire), setup.config("mcp.bank.url = 'http://bank.test/mcp'"))
        } else {
            let app = api(behaviour.clone());
            let api = Upstream::serve("api.test", Some(server_tls("api.test")), app).await;
            let wire = Wire::to(api.address);
            let setup = setup.host("api.test", wire.address()).config(match door {
                Door::Tunnel => "egress.tunnel = ['api.test']",
                _ => "route.api.url = 'https://api.test'",
            });
            (Server::Api(api, wire), setup)
        };
        if door.is_mcp() {
            setup.cli(&["tools", "pin"]).await.ok();
        }
        let scene = Self { gate: setup.start().await, door, behaviour, server };
        scene.upstream_will(Behaviour::Answer);
        scene
    }

    /// The actor `run-1` of the agent `payer`, which acts for `alice`.
    pub async fn agent(&self) -> Agent<'_> {
        self.agent_with(&["--agent", "payer", "--for", "alice"]).await
    }

    /// The actor `run-1`, with these options of `tollhouse token`.
    pub async fn agent_with(&self, options: &[&str]) -> Agent<'_> {
        let token = self.gate.token_with(&[&["--actor", "run-1"], options].concat()).await;
        Agent::new(&self.gate, self.door, token)
    }

    /// Has the agent's call held and approved, and gives the hold's id.
    pub async fn approved(&self, agent: &Agent<'_>) -> String {
        let hold = agent.call().await.hold();
        self.gate.approve(&hold).await;
        hold
    }

    pub fn api(&self) -> &Upstream {
        let Server::Api(api, _) = &self.server else { panic!("this door leads to no API") };
        api
    }

    pub fn mock(&self) -> &Mock {
        let Server::McpHttp(mock, _) = &self.server else { panic!("this door leads to no mock") };
        mock
    }

    fn wire(&self) -> Option<&Wire> {
        match &self.server {
            Server::Api(_, wire) | Server::McpHttp(_, wire) => Some(wire),
            Server::McpStdio => None,
        }
    }

    pub fn upstream_will(&self, behaviour: Behaviour) {
        *self.behaviour.lock() = behaviour;
        self.gate.write("behaviour", format!("{behaviour:?}"));
    }

    /// Cuts what is open, and makes the upstream unreachable.
    pub async fn take_upstream_down(&self) {
        match self.wire() {
            Some(wire) => wire.close().await,
            None => self.gate.write("down", ""),
        }
    }

    pub fn bring_upstream_back(&self) {
        match self.wire() {
            Some(wire) => wire.open(),
            None => std::fs::remove_file(self.gate.path("down")).unwrap(),
        }
    }

    /// From now on the upstream finishes no handshake, so the gateway cannot send it a call.
    pub fn stall_handshakes(&self) {
        match self.wire() {
            Some(wire) => wire.muted.store(true, Ordering::SeqCst),
            None => self.gate.write("stalled", ""),
        }
    }

    /// A number that grows with any contact: a connection, a process or a message.
    pub fn contacts(&self) -> usize {
        match &self.server {
            Server::Api(api, wire) => wire.accepted() + api.seen().len(),
            Server::McpHttp(mock, wire) => wire.accepted() + mock.upstream.seen().len(),
            Server::McpStdio => self.messages().len(),
        }
    }

    /// Every message that the MCP server was sent. A stdio server adds `{"started": <pid>}`.
    pub fn messages(&self) -> Vec<Value> {
        if let Server::McpHttp(mock, _) = &self.server {
            let requests = mock.upstream.seen();
            return requests.iter().flat_map(|seen| serde_json::from_slice(&seen.body)).collect();
        }
        let heard = std::fs::read_to_string(self.gate.path("heard")).unwrap();
        heard.lines().flat_map(serde_json::from_str).collect()
    }

    pub fn messages_of(&self, method: &str) -> Vec<Value> {
        self.messages().into_iter().filter(|message| message["method"] == method).collect()
    }

    /// How many times a call reached the upstream.
    pub fn arrivals(&self) -> usize {
        match &self.server {
            Server::Api(api, _) => api.seen().len(),
            _ => self.messages_of("tools/call").len(),
        }
    }

    pub async fn call_arrives(&self) {
        eventually("the call to arrive", async || (self.arrivals() > 0).then_some(())).await;
    }

    /// The hold as an approver sees it, once its call is no longer running.
    pub async fn settled_hold(&self, id: &str) -> Value {
        eventually("the hold to settle", async || {
            let hold = self.gate.cli(&["approvals", "show", id, "--json"]).await.json().remove(0);
            (hold["state"] != "running").then_some(hold)
        })
        .await
    }

    /// The outcome records of the agent's calls, without housekeeping, once each has one.
    pub async fn outcomes(&self) -> Vec<Value> {
        eventually("each call's outcome", async || {
            let records = self.gate.cli(&["audit", "show", "--json"]).await.json();
            let is_call = |record: &&Value| {
                let is_housekeeping = self.door.is_mcp() && record["action"] != "bank/pay";
                record["disposition"] == "forwarded" && !is_housekeeping
            };
            let outcome_of = |call: &Value| {
                let mut outcomes = records.iter().filter(|record| record["kind"] == "outcome");
                outcomes.find(|outcome| outcome["call"] == call["id"]).cloned()
            };
            records.iter().filter(is_call).map(outcome_of).collect()
        })
        .await
    }

    /// For the only call, which was cut during a reply of [`Behaviour::NeverFinish`].
    pub async fn assert_reply_so_far_is_logged(&self) {
        let outcome = self.outcomes().await.remove(0);
        // An MCP server's notifications are not yet its answer, so its ending may be `unknown`.
        assert!(self.door.is_mcp() || outcome["ending"] == "aborted", "{outcome}");
        if matches!(self.door, Door::Tunnel | Door::WebSocket) {
            // What these carry is counted, and never kept.
            assert!(outcome["bytes"].as_u64().unwrap() > 0, "{outcome}");
        } else {
            assert!(outcome.to_string().contains(HALFWAY), "{outcome}");
        }
    }

    /// What the log says of each call, in the words of a refusal's `delivery`.
    pub async fn logged_deliveries(&self) -> Vec<&'static str> {
        let delivery = |outcome: &Value| match outcome["ending"].as_str().unwrap() {
            "unreachable" | "blocked" => "not_sent",
            "completed" | "failed" | "aborted" => "sent",
            "unknown" => "unknown",
            other => panic!("{other} is not an ending"),
        };
        self.outcomes().await.iter().map(delivery).collect()
    }
}

fn with_stdio_server(setup: Setup) -> Setup {
    let python = tools::installed("base").join("conda/bin/python3");
    let script = tools::source("tests/e2e/pipeline/stdio_server.py");
    setup.config(&stdio_server("bank", &[python, script].map(|path| path.display().to_string())))
}

/// A legacy server over HTTP that acts as `stdio_server.py` does.
async fn mcp_server(behaviour: Arc<Mutex<Behaviour>>) -> (Mock, Wire) {
    let mock = Mock::new(Era::Legacy).await;
    let wire = Wire::to(mock.upstream.address);
    let muted = wire.muted.clone();
    mock.on("tools/call", move |request| {
        let behaviour = *behaviour.lock();
        muted.store(behaviour == Behaviour::StaySilent, Ordering::SeqCst);
        if behaviour != Behaviour::NeverFinish {
            return Some(result(request, said(PAID)));
        }
        let token = &request["params"]["_meta"]["progressToken"];
        let params = json!({"progressToken": token, "progress": 1, "message": HALFWAY});
        let progress =
            json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params});
        let event = stream::iter([Ok::<_, Infallible>(format!("data: {progress}\n\n"))]);
        Some(typed(200, "text/event-stream", Body::from_stream(event.chain(stream::pending()))))
    });
    mock.on("prompts/list", |request| {
        let page = match request["params"].get("cursor") {
            None => json!({"prompts": [{"name": "first"}], "nextCursor": "page-2"}),
            Some(_) => json!({"prompts": [{"name": "second"}]}),
        };
        Some(result(request, page))
    });
    for method in ["logging/setLevel", "resources/unsubscribe"] {
        mock.on(method, |request| Some(result(request, json!({}))));
    }
    (mock, wire)
}

/// Serves plain requests and WebSockets.
fn api(behaviour: Arc<Mutex<Behaviour>>) -> Router {
    Router::new().fallback(async move |request: Request| {
        let behaviour = *behaviour.lock();
        let pieces = match behaviour {
            Behaviour::Answer => stream::iter([PAID.to_owned()]).boxed(),
            Behaviour::StaySilent => std::future::pending().await,
            Behaviour::NeverFinish => endless_events().boxed(),
        };
        if request.headers().contains_key("upgrade") {
            return upgrade(request, pieces);
        }
        axum::body::to_bytes(request.into_body(), usize::MAX).await.unwrap();
        typed(200, "text/event-stream", Body::from_stream(pieces.map(Ok::<_, Infallible>)))
    })
}

/// It keeps talking, since a shutdown closes a quiet WebSocket or tunnel before the drain is over.
fn endless_events() -> impl Stream<Item = String> {
    let ticks = stream::repeat(()).then(async |()| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        "data: tick\n\n".to_owned()
    });
    stream::iter([format!("data: {HALFWAY}\n\n")]).chain(ticks)
}

fn upgrade(request: Request, messages: impl Stream<Item = String> + Send + 'static) -> Response {
    let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
    tokio::spawn(async move {
        let connection = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        let mut socket = WebSocketStream::from_raw_socket(connection, Role::Server, None).await;
        let mut messages = messages.map(|text| Ok(Message::text(text))).boxed();
        socket.send_all(&mut messages).await.ok()?;
        socket.close(None).await.ok()?;
        socket.next().await
    });
    let headers =
        [("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept)];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}
