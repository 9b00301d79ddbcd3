//! `tollhouse stdio`: a stdio server that is only a client of a gateway's door.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use miette::{IntoDiagnostic, Result, miette};
use parking_lot::Mutex;
use serde_json::Value;
use serde_json::value::RawValue;
use sse_stream::SseByteStream;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Stdout};
use tokio::task::{AbortHandle, JoinSet};
use url::Url;

use crate::base::json::Object;
use crate::net::mcp::envelope::{Message, Request, Response, salvage_id};
use crate::net::mcp::headers::{Mirrors, PROTOCOL, SESSION, has_type};
use crate::net::mcp::protocol::{self, CANCELLED, INTERNAL_ERROR, VERSION};

/// The gateway applies its own limit. This one is serde_json's.
const DEPTH: u32 = 127;

pub struct Bridge {
    http: reqwest::Client,
    url: Url,
    token: Box<dyn Fn() -> Result<String> + Send + Sync>,
    session: Mutex<Option<HeaderValue>>,
    /// The listed tools' input schemas, which say what arguments are repeated in headers.
    schemas: Mutex<HashMap<String, Value>>,
    stdout: tokio::sync::Mutex<Stdout>,
}

impl Bridge {
    /// `token` is asked before each request, so that it can be renewed.
    pub fn new(
        http: reqwest::Client,
        url: Url,
        token: Box<dyn Fn() -> Result<String> + Send + Sync>,
    ) -> Arc<Self> {
        let (session, schemas) = Default::default();
        Arc::new(Self { http, url, token, session, schemas, stdout: tokio::io::stdout().into() })
    }

    /// Serves standard input until it ends, and then what is still in flight.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        let mut lines = BufReader::new(tokio::io::stdin()).split(b'\n');
        let mut calls = JoinSet::new();
        let mut streams = JoinSet::new();
        let mut running = HashMap::<String, AbortHandle>::new();
        while let Some(line) = lines.next_segment().await.into_diagnostic()? {
            while calls.try_join_next().is_some() {}
            running.retain(|_, call| !call.is_finished());
            let request = match Message::from_client(&line, DEPTH) {
                Ok(Message::Request(request)) => Some(request),
                Ok(Message::Response(_)) => None,
                Err(_) if line.trim_ascii().is_empty() => continue,
                Err(bad) => {
                    self.fail(&salvage_id(&line).unwrap_or_default(), bad.code, &bad.reason).await;
                    continue;
                }
            };
            match request.as_ref().map(|request| (&*request.method, &request.id, &request.params)) {
                Some(("initialize", ..)) => {
                    streams.abort_all();
                    *self.session.lock() = None;
                    self.clone().pass(line, request).await;
                    streams.spawn(self.clone().listen());
                }
                Some((method, Some(id), _)) => {
                    let set =
                        if method == "subscriptions/listen" { &mut streams } else { &mut calls };
                    running
                        .insert(id.get().to_owned(), set.spawn(self.clone().pass(line, request)));
                }
                // Outside a session, it is hanging up that cancels.
                Some((CANCELLED, None, params)) if self.session.lock().is_none() => {
                    let params = Object::of(params).unwrap_or_default();
                    let call = params.get("requestId").and_then(|id| running.get(id.get()));
                    call.inspect(|call| call.abort());
                }
                _ => self.clone().pass(line, request).await,
            }
        }
        while calls.join_next().await.is_some() {}
        streams.abort_all();
        if self.session.lock().is_some() {
            let _ = self.request(Method::DELETE)?.timeout(Duration::from_secs(5)).send().await;
        }
        Ok(())
    }

    fn request(&self, method: Method) -> Result<reqwest::RequestBuilder> {
        let request = self.http.request(method, self.url.clone()).bearer_auth((self.token)()?);
        let session = self.session.lock().clone().map(|id| (SESSION, id));
        let request = request.headers(session.into_iter().collect());
        Ok(request.header(ACCEPT, "application/json, text/event-stream"))
    }

    fn modern_headers(&self, Request { method, params, .. }: &Request) -> Option<HeaderMap> {
        let params = Object::of(params)?;
        let version = params.object("_meta")?.text(VERSION)?.parse().ok()?;
        let mut headers = HeaderMap::from_iter([(PROTOCOL, version)]);
        let schemas = self.schemas.lock();
        let tool = params.text("name").filter(|_| method == "tools/call");
        Mirrors::of(method, &params, tool.and_then(|tool| schemas.get(&*tool))).write(&mut headers);
        Some(headers)
    }

    async fn pass(self: Arc<Self>, line: Vec<u8>, request: Option<Request>) {
        let headers = request.as_ref().and_then(|request| self.modern_headers(request));
        let passed = async {
            let post = self.request(Method::POST)?.header(CONTENT_TYPE, "application/json");
            let sent = post.headers(headers.unwrap_or_default()).body(line).send().await;
            let reply = sent.map_err(|error| match error.is_connect() {
                true => {
                    miette!("No gateway answers at {}. Is `tollhouse serve` running?", self.url)
                }
                false => miette!("The gateway hung up. The call may have taken effect."),
            })?;
            if let Some(session) = reply.headers().get(SESSION) {
                *self.session.lock() = Some(session.clone());
            }
            self.read(reply, request.as_ref()).await
        };
        match (passed.await, request.and_then(|request| request.id)) {
            (Ok(()), _) => {}
            (Err(error), Some(id)) => self.fail(&id, INTERNAL_ERROR, &format!("{error}")).await,
            (Err(error), None) => tracing::warn!("{error}"),
        }
    }

    /// Prints a reply's messages, up to the response to `request`.
    async fn read(&self, reply: reqwest::Response, request: Option<&Request>) -> Result<()> {
        if has_type(reply.headers(), "text/event-stream") {
            let mut blocks = SseByteStream::new(reply.bytes_stream());
            while let Some(Ok(block)) = blocks.next().await {
                if self.print_message(block.data.unwrap_or_default().as_bytes(), request).await {
                    return Ok(());
                }
            }
            return Err(miette!("The gateway's stream was cut. The call may have taken effect."));
        }
        let status = reply.status();
        let body = reply.bytes().await.unwrap_or_default();
        if self.print_message(&body, request).await || status == http::StatusCode::ACCEPTED {
            return Ok(());
        }
        let problem = serde_json::from_slice::<Object>(&body).unwrap_or_default();
        let detail = problem.text("detail").unwrap_or_default();
        Err(miette!("The gateway answered HTTP {status}. {detail}"))
    }

    /// Says whether the message was the response to `request`.
    async fn print_message(&self, message: &[u8], request: Option<&Request>) -> bool {
        match (Message::from_server(message, DEPTH), request) {
            (Ok(Message::Request(_)), _) => {
                self.print(message).await;
                false
            }
            (Ok(Message::Response(mut response)), Some(Request { id: Some(id), method, .. })) => {
                if let ("tools/list", Ok(result)) = (method.as_str(), &response.body) {
                    let tools =
                        Object::of(result).and_then(|result| result.read::<Vec<Value>>("tools"));
                    let schema = |tool: Value| {
                        Some((tool.get("name")?.as_str()?.into(), tool.get("inputSchema")?.clone()))
                    };
                    *self.schemas.lock() = tools.into_iter().flatten().filter_map(schema).collect();
                }
                response.id = id.clone();
                self.print(response.line().as_bytes()).await;
                true
            }
            _ => false,
        }
    }

    /// Keeps the session's own stream open, across restarts of the gateway.
    async fn listen(self: Arc<Self>) {
        while self.session.lock().is_some() {
            if let Ok(get) = self.request(Method::GET)
                && let Ok(reply) = get.send().await
            {
                let _ = self.read(reply, None).await;
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    }

    async fn fail(&self, id: &RawValue, code: i32, message: &str) {
        let response = Response::new(id, Err(protocol::error(code, message, None)));
        self.print(response.line().as_bytes()).await;
    }

    async fn print(&self, line: &[u8]) {
        let mut stdout = self.stdout.lock().await;
        let _ = stdout.write_all(&[line, b"\n"].concat()).await;
        let _ = stdout.flush().await;
    }
}
