//! Event streams, WebSockets and gRPC.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use futures::{SinkExt, StreamExt};
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio_tungstenite::tungstenite::Message;

use super::raw::{Raw, RawServer, proxied};
use super::{both_versions, column, event_streams, h1_server, h2_server};
use crate::harness::{Gate, PERMIT_ALL, Upstream};

#[tokio::test]
async fn events_pass_as_they_come_and_a_broken_stream_shows_it() {
    let (app, mut feeds) = event_streams();
    let apis = [h1_server("one.test", app.clone()).await, h2_server("two.test", app).await];
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&apis[0]).upstream(&apis[1]).start().await;
    let mut endings = Vec::new();
    for agent in both_versions(&gate).await {
        for (api, end) in
            apis.iter().flat_map(|api| ["clean", "dies", "left"].map(|end| (api, end)))
        {
            let mut response = agent.get(api.url("/")).send().await.unwrap();
            let feed = feeds.recv().await.unwrap();
            for event in ["data: 1\n\n", "data: 2\n\n"] {
                feed.send(Ok(event.into())).await.unwrap();
                assert_eq!(response.chunk().await.unwrap().unwrap(), event);
            }
            match end {
                "clean" => {
                    drop(feed);
                    assert!(response.bytes().await.unwrap().is_empty());
                }
                "dies" => {
                    feed.send(Err(std::io::ErrorKind::Other.into())).await.unwrap();
                    assert!(response.bytes().await.is_err());
                }
                _ => {
                    drop(response);
                    feed.closed().await;
                }
            }
            endings.push(if end == "clean" { "completed" } else { "aborted" });
        }
    }
    let mut recorded = column(&gate.outcomes(endings.len()).await, "ending");
    recorded.sort();
    endings.sort_unstable();
    assert_eq!(recorded, endings);
}

#[tokio::test]
async fn only_the_stream_limit_ends_a_pause() {
    let (app, mut feeds) = event_streams();
    let api = h2_server("api.test", app).await;
    let limits = "limits = { first_byte = '5s', idle_connection = '5s', header_time = '5s' }";
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).config(limits).start().await;
    let mut open = Vec::new();
    for agent in both_versions(&gate).await {
        open.push((agent.get(api.url("/")).send().await.unwrap(), feeds.recv().await.unwrap()));
    }
    // These close one after the other, so the streams outlast every other limit.
    for _ in 0..2 {
        Raw::to(&gate).await.rest().await;
    }
    for (response, feed) in open {
        feed.send(Ok("data: late\n\n".into())).await.unwrap();
        drop(feed);
        assert_eq!(response.text().await.unwrap(), "data: late\n\n");
    }
}

#[tokio::test]
async fn a_websocket_carries_messages_both_ways() {
    let api = RawServer::new().await;
    let credential = "route.ws.url = 'http://ws.test'
        [[credential]]\nhost = 'ws.test'\nheader = 'Authorization'\nvalue = 'Bearer ${KEY}'";
    let setup = Gate::new().policy(PERMIT_ALL).host("ws.test", api.address()).config(credential);
    let gate = setup.env("KEY", "marker-5f3a9c1e7b2d").start().await;
    let token = gate.token("coder", "coder-1").await;
    let tunnel = Raw::inside(&gate, "tollhouse.internal", &token, "http/1.1").await;
    let (agent, mut server) = tokio::join!(
        tokio_tungstenite::client_async("wss://tollhouse.internal/route/ws/chat", tunnel.0),
        async { tokio_tungstenite::accept_async(api.accept().await.0).await.unwrap() },
    );
    let mut agent = agent.unwrap().0;
    for message in [Message::text("hello"), Message::binary(vec![7; 70_000])] {
        agent.send(message.clone()).await.unwrap();
        assert_eq!(server.next().await.unwrap().unwrap(), message);
        server.send(message.clone()).await.unwrap();
        assert_eq!(agent.next().await.unwrap().unwrap(), message);
    }
    server.send(Message::text("key marker-5f3a9c1e7b2d")).await.unwrap();
    assert_eq!(
        agent.next().await.unwrap().unwrap(),
        Message::text(format!("key {}", "*".repeat(19)))
    );

    agent.send(Message::text(format!("token {token}"))).await.unwrap();
    assert!(server.next().await.unwrap().is_err(), "the agent's token went upstream");
    assert_eq!(column(&gate.records("decision").await, "action"), ["websocket"]);
    assert_eq!(column(&gate.outcomes(1).await, "ending"), ["aborted"]);
}

#[tokio::test]
async fn no_frame_is_lost_beside_an_upgrade() {
    let api = RawServer::new().await;
    let gate = Gate::new().policy(PERMIT_ALL).host("ws.test", api.address()).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut agent = Raw::to(&gate).await;
    let head =
        proxied("GET http://ws.test/", &token, "Connection: upgrade\r\nUpgrade: WebSocket\r\n\r\n");
    agent.send([head.as_bytes(), b"\x81\x82\x01\x02\x03\x04ik"].concat()).await;
    let mut server = api.accept().await;
    server.read().await.says("upgrade: websocket");
    server
        .send(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: WebSocket\r\n\r\n\x81\x02yo")
        .await;
    agent.read().await.is(101).says("upgrade: websocket");
    assert_eq!(agent.take(4).await, b"\x81\x02yo");
    assert_eq!(server.take(8).await, b"\x81\x82\x01\x02\x03\x04ik");
    drop(server);
    assert_eq!(agent.rest().await, "");
    assert_eq!(column(&gate.outcomes(1).await, "ending"), ["completed"]);
}

/// Echoes each message at once, and ends with a status in the trailers.
fn grpc_echo() -> Router {
    Router::new().fallback(async |request: Request| {
        let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())]);
        let body = request.into_body().with_trailers(async { Some(Ok(status)) });
        ([("content-type", "application/grpc"), ("trailer", "grpc-status")], Body::new(body))
    })
}

#[tokio::test]
async fn grpc_is_full_duplex_and_keeps_its_trailers() {
    let secure = h2_server("grpc.test", grpc_echo()).await;
    let plain = Upstream::serve("plain.test", None, grpc_echo()).await;
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&secure).upstream(&plain);
    let gate = setup.config("route.plain.url = 'http://plain.test'").start().await;
    let token = gate.token("coder", "coder-1").await;
    for (connection, url, api) in [
        (Raw::inside(&gate, "grpc.test", &token, "h2").await, secure.url("/Echo/Chat"), &secure),
        (Raw::to(&gate).await, gate.url("/route/plain/Echo/Chat"), &plain),
    ] {
        let handshake =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(connection.0));
        let (mut client, driver) = handshake.await.unwrap();
        tokio::spawn(driver);
        let (say, mut said) = tokio::sync::mpsc::channel::<Result<Frame<Bytes>, Infallible>>(1);
        let request = http::Request::post(url)
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("authorization", format!("Bearer {token}"))
            .body(StreamBody::new(futures::stream::poll_fn(move |cx| said.poll_recv(cx))));
        let mut answer = client.send_request(request.unwrap()).await.unwrap().into_body();
        for message in ["\0\0\0\0\x03one", "\0\0\0\0\x03two"] {
            say.send(Ok(Frame::data(message.into()))).await.unwrap();
            assert_eq!(answer.frame().await.unwrap().unwrap().into_data().unwrap(), message);
        }
        drop(say);
        assert_eq!(answer.collect().await.unwrap().trailers().unwrap()["grpc-status"], "5");
        assert_eq!(api.seen()[0].headers["te"], "trailers");
    }

    let mut agent = Raw::inside(&gate, "grpc.test", &token, "http/1.1").await;
    let head = "POST / HTTP/1.1\r\nHost: grpc.test\r\nTransfer-Encoding: chunked\r\n\r\n";
    agent.ask(&format!("{head}2\r\n{{}}\r\n")).await.is(200);
    assert_eq!(agent.take(7).await, b"2\r\n{}\r\n");
    agent.send("0\r\n\r\n").await;
    assert_eq!(agent.rest().await, "0\r\ngrpc-status: 5\r\n\r\n");
    assert_eq!(column(&gate.outcomes(3).await, "ending"), ["completed"; 3]);
}
