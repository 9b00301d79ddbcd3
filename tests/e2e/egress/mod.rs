//! The proxy, routes and tunnels.

mod bulk;
mod clients;
mod doors;
mod faithful;
mod guard;
mod holds;
mod limits;
pub mod raw;
mod shutdown;
mod streams;
mod tls;

use std::io;

use axum::Router;
use axum::body::{Body, Bytes};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::harness::{Gate, PERMIT_ALL, Upstream, server_tls};

/// A gateway that permits everything, in front of `api`.
async fn open_gate(api: &Upstream) -> Gate {
    Gate::new().policy(PERMIT_ALL).upstream(api).start().await
}

/// An HTTPS server that speaks only HTTP/1.1.
async fn h1_server(host: &str, app: Router) -> Upstream {
    let mut tls = server_tls(host);
    tls.alpn_protocols = vec![b"http/1.1".to_vec()];
    Upstream::serve(host, Some(tls), app).await
}

async fn h2_server(host: &str, app: Router) -> Upstream {
    Upstream::serve(host, Some(server_tls(host)), app).await
}

/// A client of the proxy for each version of HTTP.
async fn both_versions(gate: &Gate) -> [reqwest::Client; 2] {
    let token = gate.token("coder", "coder-1").await;
    [gate.proxied(&token).http1_only(), gate.proxied(&token)].map(|client| client.build().unwrap())
}

type Feed = mpsc::Sender<io::Result<Bytes>>;

/// An app that answers each request with an event stream, which the test feeds.
fn event_streams() -> (Router, mpsc::Receiver<Feed>) {
    let (opened, feeds) = mpsc::channel(8);
    let app = Router::new().fallback(async move || {
        let (feed, mut events) = mpsc::channel(1);
        opened.send(feed).await.unwrap();
        let events = futures::stream::poll_fn(move |cx| events.poll_recv(cx));
        ([("content-type", "text/event-stream")], Body::from_stream(events))
    });
    (app, feeds)
}

/// One field of each record.
fn column(records: &[Value], field: &str) -> Vec<String> {
    records.iter().map(|record| record[field].as_str().unwrap_or("").to_owned()).collect()
}

async fn refusal_codes(gate: &Gate) -> Vec<String> {
    column(&gate.records("refused").await, "code")
}
