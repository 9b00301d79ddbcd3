//! A client that sends exactly what a test says.

use std::sync::atomic::{AtomicU64, Ordering};

use futures::StreamExt;
use futures::stream::BoxStream;
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use sse_stream::{Sse, SseByteStream};

use crate::harness::Gate;

pub const MODERN: &str = "2026-07-28";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Era {
    Legacy,
    Modern,
}

pub struct Rpc {
    pub http: reqwest::Client,
    pub url: String,
    pub session: Option<String>,
    /// What a modern client declares.
    pub capabilities: Option<Value>,
    ids: AtomicU64,
}

/// A reply of either form, read one message at a time.
pub struct Messages {
    blocks: BoxStream<'static, Result<Sse, sse_stream::Error>>,
    pub last_event: Option<String>,
}

impl Rpc {
    /// No handshake and no `_meta`, as with curl.
    pub async fn bare(gate: &Gate, server: &str, actor: &str) -> Self {
        Self::at(
            gate.direct(&gate.token("coder", actor).await),
            gate.url(&format!("/mcp/{server}")),
        )
    }

    /// The same at `/mcp`.
    pub async fn merged(gate: &Gate, actor: &str) -> Self {
        Self::at(gate.direct(&gate.token("coder", actor).await), gate.url("/mcp"))
    }

    pub fn at(http: reqwest::Client, url: String) -> Self {
        Self { http, url, session: None, capabilities: None, ids: 1.into() }
    }

    /// Another client with the same token.
    pub fn twin(&self) -> Self {
        Self::at(self.http.clone(), self.url.clone())
    }

    pub async fn speaking(mut self, era: Era) -> Self {
        let capabilities = json!({"sampling": {}, "elicitation": {}, "roots": {}});
        match era {
            Era::Modern => self.capabilities = Some(capabilities),
            Era::Legacy => drop(self.initialize("2025-11-25", capabilities).await),
        }
        self
    }

    /// The actor `coder-1`, at the server `bank`.
    pub async fn new(gate: &Gate, era: Era) -> Self {
        Self::bare(gate, "bank", "coder-1").await.speaking(era).await
    }

    pub async fn initialize(&mut self, version: &str, capabilities: Value) -> Value {
        let info = json!({"name": "test", "version": "1"});
        let hello =
            json!({"protocolVersion": version, "capabilities": capabilities, "clientInfo": info});
        let reply = self.build("initialize", hello).send().await.unwrap();
        let session = reply.headers().get("mcp-session-id").cloned();
        let response = Messages::of(reply).await.response().await;
        self.session =
            Some(session.unwrap_or_else(|| panic!("{response}")).to_str().unwrap().into());
        assert_eq!(self.send(json!({"method": "notifications/initialized"})).await.status(), 202);
        response
    }

    pub fn http(&self, method: Method) -> RequestBuilder {
        let request = self.http.request(method, &self.url);
        let request = request.header("accept", "application/json, text/event-stream");
        self.session.iter().fold(request, |request, id| request.header("mcp-session-id", id))
    }

    pub fn raw(&self, body: impl Into<reqwest::Body>) -> RequestBuilder {
        self.http(Method::POST).header("content-type", "application/json").body(body)
    }

    pub async fn send(&self, mut message: Value) -> Response {
        message["jsonrpc"] = json!("2.0");
        self.raw(message.to_string()).send().await.unwrap()
    }

    pub fn build(&self, method: &str, params: Value) -> RequestBuilder {
        self.build_with_id(json!(self.ids.fetch_add(1, Ordering::Relaxed)), method, params)
    }

    pub fn build_with_id(&self, id: Value, method: &str, mut params: Value) -> RequestBuilder {
        let mut headers = http::HeaderMap::new();
        if let Some(capabilities) = &self.capabilities {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = json!(MODERN);
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = capabilities.clone();
            headers.insert("mcp-protocol-version", MODERN.parse().unwrap());
            headers.insert("mcp-method", method.parse().unwrap());
            if let Some(name) =
                ["name", "uri", "taskId"].iter().find_map(|key| params[key].as_str())
            {
                headers.insert("mcp-name", name.parse().unwrap());
            }
        }
        let message = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.raw(message.to_string()).headers(headers)
    }

    pub async fn open(&self, method: &str, params: Value) -> Messages {
        Messages::from(self.build(method, params)).await
    }

    pub async fn request(&self, method: &str, params: Value) -> Value {
        self.open(method, params).await.response().await
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Value {
        self.request("tools/call", json!({"name": tool, "arguments": arguments})).await
    }

    pub async fn tools(&self) -> Vec<String> {
        let listed = self.request("tools/list", json!({})).await;
        assert!(listed.get("error").is_none(), "{listed}");
        super::each(&listed["result"]["tools"], "name").into_iter().map(Into::into).collect()
    }

    /// The stream on which a client hears that its tools have changed.
    pub async fn listen(&self) -> Messages {
        if self.session.is_some() {
            return Messages::from(self.http(Method::GET)).await;
        }
        let filter = json!({"notifications": {"toolsListChanged": true}});
        let mut stream = self.open("subscriptions/listen", filter).await;
        let first = stream.next().await.unwrap();
        assert_eq!(first["params"]["notifications"]["toolsListChanged"], true, "{first}");
        stream
    }

    pub async fn end(&self) {
        assert_eq!(self.http(Method::DELETE).send().await.unwrap().status(), 200);
    }
}

impl Messages {
    pub async fn from(request: RequestBuilder) -> Self {
        Self::of(request.send().await.unwrap()).await
    }

    pub async fn of(reply: Response) -> Self {
        let blocks = if reply.headers()["content-type"] == "text/event-stream" {
            SseByteStream::new(reply.bytes_stream()).boxed()
        } else {
            let only = Sse::default().event("message").data(reply.text().await.unwrap());
            futures::stream::iter([Ok(only)]).boxed()
        };
        Self { blocks, last_event: None }
    }

    pub async fn next(&mut self) -> Option<Value> {
        self.try_next().await.map(Result::unwrap)
    }

    /// The next message, or the error of a stream that was cut.
    pub async fn try_next(&mut self) -> Option<Result<Value, sse_stream::Error>> {
        loop {
            let block = match self.blocks.next().await? {
                Ok(block) => block,
                Err(error) => return Some(Err(error)),
            };
            self.last_event = block.id.or(self.last_event.take());
            if let Some(data) = block.data.filter(|data| !data.is_empty()) {
                assert_eq!(block.event.as_deref(), Some("message"));
                return Some(Ok(serde_json::from_str(&data).expect(&data)));
            }
        }
    }

    pub async fn response(&mut self) -> Value {
        loop {
            let message = self.next().await.expect("the stream ended with no response");
            if message.get("method").is_none() {
                return message;
            }
        }
    }
}
