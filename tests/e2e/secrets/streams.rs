//! What a stream holds back when the gateway has a secret to look for.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use futures::StreamExt;
use tokio::sync::mpsc;

use super::stand_ins::serve;
use crate::harness::{Gate, PERMIT_ALL};

const CREDENTIAL: &str = "[[credential]]\nhost = 'api.test'\nvalue = 'key_Zq7madeUPvalue93kd81'";

#[tokio::test]
async fn a_binary_dialogue_with_a_host_that_has_no_credential_does_not_stall() {
    const BINARY: &str = "application/octet-stream";
    let echo = Router::new()
        .fallback(async |request: Request| ([("content-type", BINARY)], request.into_body()));
    let api = serve("other.test", echo).await;
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).config(CREDENTIAL).start().await;
    let client = gate.proxied(&gate.token("coder", "coder-1").await).build().unwrap();
    let (say, mut said) = mpsc::channel::<Result<Bytes, Infallible>>(1);
    let body = reqwest::Body::wrap_stream(futures::stream::poll_fn(move |cx| said.poll_recv(cx)));
    let request = client.post(api.url("/")).header("content-type", BINARY).body(body);
    say.send(Ok("hello".into())).await.unwrap();
    let mut reply = request.send().await.unwrap();
    assert_eq!(reply.chunk().await.unwrap().unwrap(), "hello");
    for message in ["key_Zq", "key_Zp"] {
        say.send(Ok(message.into())).await.unwrap();
        assert_eq!(reply.chunk().await.unwrap().unwrap(), message);
    }
    drop(say);
    assert_eq!(reply.bytes().await.unwrap(), "");
}

#[tokio::test]
async fn a_pause_inside_an_echoed_credential_releases_none_of_it() {
    let echo = Router::new().fallback(async |request: Request| {
        let mut start = Bytes::copy_from_slice(request.headers()["authorization"].as_bytes());
        let end = start.split_off(start.len() - 1);
        let pieces = futures::stream::iter([start, end]).then(async |piece| {
            tokio::time::sleep(Duration::from_millis(300)).await;
            Ok::<_, Infallible>(piece)
        });
        ([("content-type", "application/octet-stream")], Body::from_stream(pieces))
    });
    let api = serve("api.test", echo).await;
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).config(CREDENTIAL).start().await;
    let client = gate.proxied(&gate.token("coder", "coder-1").await).build().unwrap();
    let echoed = client.get(api.url("/")).send().await.unwrap().text().await.unwrap();
    assert_eq!(echoed, "*".repeat(24));
}
