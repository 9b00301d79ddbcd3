//! An agent that makes one kind of call, a payment, through any door.

use futures::StreamExt;
use http::{HeaderMap, Method};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite;

use super::Door;
use super::scene::{HALFWAY, PAID};
use crate::egress::raw::{Raw, connect_request};
use crate::harness::{Gate, PATIENCE, authority_pem};
use crate::mcp::Rpc;
use crate::mcp::client::Messages;

pub struct Agent<'a> {
    gate: &'a Gate,
    door: Door,
    pub token: String,
    http: reqwest::Client,
    halfway: Notify,
}

#[derive(Debug)]
pub enum Answer {
    /// As much of the upstream's reply as came.
    Reply(String),
    Refused(Refusal),
    /// The client's error, if there was neither a reply nor a refusal.
    Broken(String),
}

#[derive(Debug)]
pub struct Refusal {
    /// The HTTP status, or the code of a JSON-RPC error.
    pub status: i64,
    pub has_retry_after: bool,
    /// `code`, `hold`, `delivery` and so on.
    pub facts: Value,
    /// All that the agent can read.
    pub text: String,
}

impl<'a> Agent<'a> {
    pub fn new(gate: &'a Gate, door: Door, token: String) -> Self {
        let http = match door {
            Door::ProxyHttp1 => gate.proxied(&token).http1_only().build().unwrap(),
            Door::ProxyHttp2 => gate.proxied(&token).http2_prior_knowledge().build().unwrap(),
            _ => gate.direct(&token),
        };
        Self { gate, door, token, http, halfway: Notify::new() }
    }

    /// A request for `api.test`, by the proxy or the route.
    pub fn request(&self, method: Method, target: &str) -> reqwest::RequestBuilder {
        let url = match self.door {
            Door::ProxyHttp1 | Door::ProxyHttp2 => format!("https://api.test{target}"),
            _ => self.gate.url(&format!("/route/api{target}")),
        };
        self.http.request(method, url)
    }

    /// A client of the server `bank`, before any handshake.
    pub fn rpc(&self) -> Rpc {
        Rpc::at(self.http.clone(), self.gate.url("/mcp/bank"))
    }

    pub async fn call(&self) -> Answer {
        match self.door {
            Door::Tunnel => timeout(PATIENCE, self.tunnel()).await.unwrap(),
            Door::WebSocket => self.websocket("/pay").await,
            door if door.is_mcp() => self.call_tool("pay", json!({"note": "rent"})).await,
            _ => self.send(self.request(Method::POST, "/pay").body("rent")).await,
        }
    }

    /// Comes back for a held call in this door's way.
    pub async fn retry(&self, hold: &str) -> Answer {
        match self.door {
            Door::RouteResume => {
                self.send(self.http.post(self.gate.url(&format!("/holds/{hold}/resume")))).await
            }
            Door::McpHttpResume | Door::McpStdioResume => {
                self.call_tool("tollhouse_resume", json!({"hold": hold})).await
            }
            _ => self.call().await,
        }
    }

    /// `GET /holds/<id>`.
    pub async fn ask_after(&self, hold: &str) -> reqwest::Response {
        let request = self.gate.direct(&self.token).get(self.gate.url(&format!("/holds/{hold}")));
        request.send().await.unwrap()
    }

    pub async fn hold_status(&self, hold: &str) -> Value {
        self.ask_after(hold).await.error_for_status().unwrap().json().await.unwrap()
    }

    /// Resolves once a call of this agent's has received [`HALFWAY`].
    pub async fn is_halfway(&self) {
        timeout(PATIENCE, self.halfway.notified()).await.expect("no reply began");
    }

    fn receive(&self, reply: &mut String, piece: &[u8]) {
        reply.push_str(&String::from_utf8_lossy(piece));
        if reply.contains(HALFWAY) {
            self.halfway.notify_one();
        }
    }

    pub async fn send(&self, request: reqwest::RequestBuilder) -> Answer {
        let mut response = match request.send().await {
            Ok(response) => response,
            Err(error) => return Answer::Broken(error.to_string()),
        };
        let mut body = String::new();
        while let Ok(Some(piece)) = response.chunk().await {
            self.receive(&mut body, &piece);
        }
        if response.status().is_success() {
            return Answer::Reply(body);
        }
        Answer::problem(response.status().as_u16(), response.headers(), body)
    }

    pub async fn call_tool(&self, name: &str, arguments: Value) -> Answer {
        let params = json!({"name": name, "arguments": arguments, "_meta": {"progressToken": 1}});
        let response = match self.rpc().build("tools/call", params).send().await {
            Ok(response) => response,
            Err(error) => return Answer::Broken(error.to_string()),
        };
        let status = i64::from(response.status().as_u16());
        let has_retry_after = response.headers().contains_key("retry-after");
        let mut messages = Messages::of(response).await;
        let mut reply = String::new();
        while let Some(Ok(message)) = messages.try_next().await {
            let text = message.to_string();
            let facts = message.pointer("/result/_meta/tollhouse~1refusal");
            if let Some(facts) = facts.or(message.pointer("/error/data")).cloned() {
                let status = message["error"]["code"].as_i64().unwrap_or(status);
                return Answer::Refused(Refusal { status, has_retry_after, facts, text });
            }
            self.receive(&mut reply, text.as_bytes());
        }
        Answer::Reply(reply)
    }

    pub async fn websocket(&self, path: &str) -> Answer {
        let mut connection = Raw::inside(self.gate, "api.test", &self.token, "http/1.1").await;
        let url = format!("wss://api.test{path}");
        let handshake = tokio_tungstenite::client_async(url, &mut connection.0);
        let refused = match timeout(PATIENCE, handshake).await.unwrap() {
            Ok((mut socket, _)) => {
                let mut reply = String::new();
                while let Some(Ok(message)) = timeout(PATIENCE, socket.next()).await.unwrap() {
                    self.receive(&mut reply, &message.into_data());
                }
                return Answer::Reply(reply);
            }
            Err(tungstenite::Error::Http(response)) => response,
            Err(error) => return Answer::Broken(error.to_string()),
        };
        // The client keeps only as much of a refusal's body as came with its head.
        let mut body = refused.body().clone().unwrap_or_default();
        let length: usize = refused.headers()["content-length"].to_str().unwrap().parse().unwrap();
        body.extend(connection.take(length - body.len()).await);
        Answer::problem(
            refused.status().as_u16(),
            refused.headers(),
            String::from_utf8(body).unwrap(),
        )
    }

    async fn tunnel(&self) -> Answer {
        let mut connection = Raw::to(self.gate).await;
        let answer = connection.ask(&connect_request("api.test:443", &self.token)).await;
        let status = answer.head.split(' ').nth(1).unwrap().parse().unwrap();
        if status != 200 {
            return Answer::Refused(Refusal {
                status,
                has_retry_after: answer.head.contains("retry-after"),
                facts: serde_json::from_str(&answer.body).unwrap(),
                text: answer.body,
            });
        }
        let mut inside = match connection.secure(&authority_pem(), "api.test", "http/1.1").await {
            Ok(inside) => inside,
            Err(error) => return Answer::Broken(error.to_string()),
        };
        inside.send("POST /pay HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n").await;
        let mut reply = String::new();
        let mut buffer = [0; 1024];
        while let Ok(length @ 1..) = inside.0.read(&mut buffer).await {
            self.receive(&mut reply, &buffer[..length]);
        }
        Answer::Reply(reply)
    }
}

impl Answer {
    fn problem(status: u16, headers: &HeaderMap, body: String) -> Self {
        Self::Refused(Refusal {
            status: status.into(),
            has_retry_after: headers.contains_key("retry-after"),
            facts: serde_json::from_str(&body).expect(&body),
            text: body,
        })
    }

    pub fn is_paid(&self) -> bool {
        matches!(self, Self::Reply(reply) if reply.contains(PAID))
    }

    #[track_caller]
    pub fn assert_paid(&self) {
        assert!(self.is_paid(), "{self:?}");
    }

    #[track_caller]
    pub fn refusal(self) -> Refusal {
        match self {
            Self::Refused(refusal) => refusal,
            Self::Reply(text) | Self::Broken(text) => panic!("the call was not refused: {text:?}"),
        }
    }

    /// The facts of a refusal, which must have this code.
    #[track_caller]
    pub fn refused_as(self, code: &str) -> Value {
        let refusal = self.refusal();
        assert_eq!(refusal.facts["code"], code, "{refusal:?}");
        refusal.facts
    }

    /// The id of the hold that the call is waiting on.
    #[track_caller]
    pub fn hold(self) -> String {
        self.refused_as("pending")["hold"].as_str().unwrap().to_owned()
    }
}

impl Refusal {
    /// It says that the call was or may have been sent, and nothing in it invites a repeat.
    #[track_caller]
    pub fn assert_warns(&self, delivery: &str) {
        assert!(![429, 503].contains(&self.status), "clients repeat this status: {self:?}");
        assert!(!self.has_retry_after, "{self:?}");
        assert!(!self.text.to_lowercase().contains("nothing was sent"), "{self:?}");
        assert_eq!(self.facts["delivery"], delivery, "{self:?}");
    }
}
