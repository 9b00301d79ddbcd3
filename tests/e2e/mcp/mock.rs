//! A Streamable HTTP server of one era, with the tools `read`, `write` and `pay`.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::client::{Era, MODERN};
use crate::harness::{Setup, Upstream};

type Hook = Box<dyn FnMut(&Value) -> Option<Response> + Send>;

pub struct Mock {
    pub upstream: Upstream,
    pub name: &'static str,
    pub state: Arc<Mutex<State>>,
}

pub struct State {
    era: Era,
    pub tools: Vec<Value>,
    pub instructions: String,
    pub sessions: HashSet<String>,
    /// Every message that it accepted.
    seen: Vec<Value>,
    hooks: Vec<(&'static str, Hook)>,
}

/// The server's side of a response stream that a test writes by hand.
pub struct Stream {
    pub request: Value,
    sender: mpsc::Sender<String>,
}

pub fn tool(name: &str, annotations: Value) -> Value {
    // With an amount, it would be pinned as a payment.
    let properties = match annotations["destructiveHint"] == false {
        true => json!({"note": {}}),
        false => json!({"amount": {"type": "number"}, "note": {}}),
    };
    json!({
        "name": name,
        "description": format!("Does a {name}."),
        "inputSchema": {"type": "object", "properties": properties},
        "annotations": annotations,
    })
}

pub fn result(request: &Value, result: Value) -> Response {
    Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).into_response()
}

pub fn said(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

pub fn typed(status: u16, kind: &'static str, body: impl Into<Body>) -> Response {
    (StatusCode::from_u16(status).unwrap(), [("content-type", kind)], body.into()).into_response()
}

fn error(status: u16, request: &Value, code: i32) -> Response {
    let error =
        json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": code, "message": "No."}});
    typed(status, "application/json", error.to_string())
}

impl Mock {
    /// The server `bank`.
    pub async fn new(era: Era) -> Self {
        Self::named("bank", era).await
    }

    pub async fn named(name: &'static str, era: Era) -> Self {
        Self::with_front(name, era, |app| app).await
    }

    /// Behind whatever `front` puts around it, such as a load balancer.
    pub async fn with_front(
        name: &'static str,
        era: Era,
        front: impl FnOnce(axum::Router) -> axum::Router,
    ) -> Self {
        let tools = vec![
            tool("read", json!({"readOnlyHint": true})),
            tool("write", json!({"destructiveHint": false, "openWorldHint": false})),
            tool("pay", json!({})),
        ];
        let (sessions, seen, hooks) = Default::default();
        let instructions = "Be careful.".into();
        let state = Arc::new(Mutex::new(State { era, tools, instructions, sessions, seen, hooks }));
        let served = state.clone();
        let serve = async move |method: Method, headers: HeaderMap, body: Bytes| {
            served.lock().serve(&method, &headers, &body)
        };
        let app = front(axum::Router::new().fallback(serve));
        Self { upstream: Upstream::serve(&format!("{name}.test"), None, app).await, name, state }
    }

    pub fn behind(&self, setup: Setup) -> Setup {
        let url = self.upstream.url("/mcp");
        setup.upstream(&self.upstream).config(&format!("mcp.{}.url = '{url}'", self.name))
    }

    /// Answers this method, or `GET`, in the test's own way whenever `hook` gives a response.
    pub fn on(
        &self,
        method: &'static str,
        hook: impl FnMut(&Value) -> Option<Response> + Send + 'static,
    ) {
        self.state.lock().hooks.insert(0, (method, Box::new(hook)));
    }

    /// Hands the test each request for this method, with an open stream for its answer.
    pub fn streams(&self, method: &'static str) -> mpsc::Receiver<Stream> {
        let (streams, opened) = mpsc::channel(64);
        self.on(method, move |request| {
            let (sender, mut events) = mpsc::channel(64);
            streams.try_send(Stream { request: request.clone(), sender }).ok()?;
            let events = futures::stream::poll_fn(move |context| {
                events.poll_recv(context).map(|event| event.map(Ok::<_, Infallible>))
            });
            Some(typed(200, "text/event-stream", Body::from_stream(events)))
        });
        opened
    }

    /// The messages with this method. Responses have the method `""`.
    pub fn seen(&self, method: &str) -> Vec<Value> {
        let mut seen = self.state.lock().seen.clone();
        seen.retain(|message| message["method"].as_str().unwrap_or_default() == method);
        seen
    }

    pub fn calls(&self) -> Vec<Value> {
        self.seen("tools/call").into_iter().map(|call| call["params"].clone()).collect()
    }
}

impl State {
    fn serve(&mut self, verb: &Method, headers: &HeaderMap, body: &[u8]) -> Response {
        let request = serde_json::from_slice(body).unwrap_or(json!({"method": verb.as_str()}));
        let (method, params) = (request["method"].as_str().unwrap_or_default(), &request["params"]);
        let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap());
        assert_eq!(header("authorization"), None, "the agent's token went upstream");
        let version = params["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str();
        let session = header("mcp-session-id");
        match (self.era, session) {
            (Era::Modern, _) if version != Some(MODERN) || header("mcp-method") != Some(method) => {
                return error(400, &request, -32020);
            }
            (Era::Legacy, None) if method != "initialize" => return error(400, &json!({}), -32000),
            (Era::Legacy, Some(id)) if !self.sessions.contains(id) => {
                return error(404, &json!({}), -32001);
            }
            _ => {}
        }
        self.seen.push(request.clone());
        let mut hooks = self.hooks.iter_mut().filter(|(hooked, _)| *hooked == method);
        if let Some(response) = hooks.find_map(|(_, hook)| hook(&request)) {
            return response;
        }
        let capabilities = json!({"tools": {}, "prompts": {}, "resources": {}});
        let mut answer = match method {
            "GET" => return StatusCode::METHOD_NOT_ALLOWED.into_response(),
            "DELETE" => return self.sessions.remove(session.unwrap()).to_string().into_response(),
            _ if method.is_empty() || request.get("id").is_none() => {
                return StatusCode::ACCEPTED.into_response();
            }
            "initialize" => {
                let id = tollhouse::base::random::random_id::<16>();
                self.sessions.insert(id.clone());
                let greeting = json!({
                    "protocolVersion": params["protocolVersion"],
                    "capabilities": capabilities,
                    "instructions": self.instructions,
                    "serverInfo": {"name": "mock", "version": "1"},
                });
                return ([("mcp-session-id", id)], result(&request, greeting)).into_response();
            }
            "server/discover" => json!({
                "supportedVersions": [MODERN],
                "capabilities": capabilities,
                "instructions": self.instructions,
            }),
            "ping" | "resources/subscribe" => json!({}),
            "tools/list" => json!({"tools": self.tools}),
            "tools/call" => {
                said(&format!("{} {}", params["name"].as_str().unwrap(), params["arguments"]))
            }
            "prompts/list" => json!({"prompts": [{"name": "public"}, {"name": "private"}]}),
            "prompts/get" => json!({"messages": []}),
            "resources/list" => {
                json!({"resources": [{"uri": "bank://public"}, {"uri": "bank://private"}]})
            }
            "resources/templates/list" => {
                json!({"resourceTemplates": [{"uriTemplate": "bank://{id}"}]})
            }
            "resources/read" => json!({"contents": []}),
            "completion/complete" => json!({"completion": {"values": []}}),
            _ => return error(if self.era == Era::Modern { 404 } else { 200 }, &request, -32601),
        };
        if self.era == Era::Modern {
            answer["resultType"] = json!("complete");
            if method != "tools/call" {
                (answer["ttlMs"], answer["cacheScope"]) = (json!(3_600_000), json!("public"));
            }
        }
        result(&request, answer)
    }
}

impl Stream {
    pub async fn write(&self, text: String) {
        self.sender.send(text).await.unwrap();
    }

    pub async fn send(&self, mut message: Value) {
        message["jsonrpc"] = json!("2.0");
        self.write(format!("data: {message}\n\n")).await;
    }

    pub async fn finish(self, result: Value) {
        self.send(json!({"id": self.request["id"], "result": result})).await;
    }

    /// Resolves when the gateway hangs up.
    pub async fn closed(&self) {
        tokio::time::timeout(crate::harness::PATIENCE, self.sender.closed()).await.unwrap();
    }
}
