//! What arrives is what was sent.

use std::io::Write;

use axum::Router;
use axum::body::Bytes;
use axum::routing::{any, get};
use http::{HeaderMap, StatusCode, Version};

use super::raw::{Raw, RawServer, proxied};
use super::{both_versions, column, h1_server, h2_server, refusal_codes};
use crate::harness::{Gate, PERMIT_ALL, Upstream, problem};

fn blob() -> Bytes {
    (0..5u32 << 20).map(|n| (n % 251) as u8).collect()
}

fn chunked(body: String) -> reqwest::Body {
    reqwest::Body::wrap_stream(futures::stream::iter([Ok::<_, std::io::Error>(body)]))
}

#[tokio::test]
async fn bodies_and_lengths_survive_every_pairing_of_versions() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(b"squeezed").unwrap();
    let (gzip, blob) = (gzip.finish().unwrap(), blob());
    let range = async |headers: HeaderMap| {
        assert_eq!(headers["range"], "bytes=2-4");
        (StatusCode::PARTIAL_CONTENT, [("content-range", "bytes 2-4/9")], "cde")
    };
    let app = Router::new()
        .route("/blob", get(blob.clone()))
        .route("/gzip", get(([("content-encoding", "gzip")], gzip.clone())))
        .route("/range", get(range))
        .route("/none", any(StatusCode::NO_CONTENT))
        .fallback(async |body: Bytes| body);
    let apis = [h1_server("one.test", app.clone()).await, h2_server("two.test", app).await];
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&apis[0]).upstream(&apis[1]).start().await;
    let versions = [Version::HTTP_11, Version::HTTP_2];
    for (agent, version) in both_versions(&gate).await.iter().zip(versions) {
        for (api, upstream_version) in apis.iter().zip(versions) {
            let head = agent.head(api.url("/blob")).send().await.unwrap();
            assert_eq!(head.version(), version);
            assert_eq!(head.headers()["content-length"], "5242880");
            let got = agent.get(api.url("/blob")).send().await.unwrap();
            assert_eq!(got.headers()["content-length"], "5242880");
            assert!(got.bytes().await.unwrap() == blob);

            let sent = blob.slice(..300_000);
            let put = agent.put(api.url("/o/a%2Fb//c?x=%2f&y")).body(sent.clone()).send().await;
            assert!(put.unwrap().bytes().await.unwrap() == sent);
            let seen = api.seen().pop().unwrap();
            assert_eq!((&*seen.target, seen.version), ("/o/a%2Fb//c?x=%2f&y", upstream_version));
            assert_eq!(seen.headers["content-length"], "300000");

            let got = agent.get(api.url("/gzip")).send().await.unwrap();
            assert_eq!(got.headers()["content-encoding"], "gzip");
            assert_eq!(got.bytes().await.unwrap(), gzip);
            let got =
                agent.get(api.url("/range")).header("range", "bytes=2-4").send().await.unwrap();
            assert_eq!(got.status(), 206);
            assert_eq!(got.headers()["content-range"], "bytes 2-4/9");
            assert_eq!(agent.post(api.url("/none")).send().await.unwrap().status(), 204);
        }
    }
    assert_eq!(column(&gate.outcomes(24).await, "ending"), ["completed"; 24]);
    assert!(apis.iter().all(|api| api.connections() < 12), "connections are reused");
}

#[tokio::test]
async fn a_rule_sees_all_of_a_body_or_none_of_it_is_sent() {
    let api = Upstream::tls("api.test").await;
    let rule = r#"@id("no-cancel") forbid (principal, action == Action::"POST", resource)
                  when { context.args has cancel && context.args.cancel };"#;
    let setup = Gate::new().policy(PERMIT_ALL).policy(rule).upstream(&api);
    let gate = setup.config("limits = { body = '1 MiB', content = '128 KiB' }").start().await;
    let agent = gate.agent("coder").await;
    let order = |size: usize, cancel: &str| {
        format!(r#"{{"pad":"{}","cancel":{cancel}}}"#, "x".repeat(size - 25))
    };
    let mut sent = 0;
    for frame in [reqwest::Body::from, chunked] {
        let post = async |body: String| {
            let request = agent.post(api.url("/orders")).header("content-type", "application/json");
            request.body(frame(body)).send().await.unwrap()
        };
        for size in [65_535, 65_536, 65_537, 1 << 20] {
            assert_eq!(problem(post(order(size, " true")).await, 403).await["rule"], "no-cancel");
            assert_eq!(api.seen().len(), sent);
            let body = order(size, "false");
            assert_eq!((body.len(), post(body.clone()).await.status()), (size, StatusCode::OK));
            assert!(api.seen().pop().unwrap().body == body.as_bytes(), "{size}");
            sent += 1;
        }
        let refused = problem(post(order((1 << 20) + 1, "false")).await, 413).await;
        assert!(refused["reason"].as_str().unwrap().contains("limits.body"));
        assert_eq!(post(String::new()).await.status(), 200);
        sent += 1;
    }
    assert_eq!(api.seen().len(), sent);
    assert_eq!(refusal_codes(&gate).await, ["too_large"; 2]);
}

#[tokio::test]
async fn interim_responses_pass_and_hop_headers_do_not() {
    let api = RawServer::new().await;
    let gate = Gate::new().policy(PERMIT_ALL).host("api.test", api.address()).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut agent = Raw::to(&gate).await;
    let rest = "Expect: 100-continue\r\nConnection: x-hop\r\nX-Hop: 1\r\nUpgrade: h2c\r\n\
                X-Kept: 1\r\nX-Kept: 2\r\nContent-Length: 5\r\n\r\n";
    agent.ask(&proxied("PUT http://api.test/a", &token, rest)).await.is(100);
    agent.send("hello").await;

    let mut upstream = api.accept().await;
    let request = upstream.read().await;
    let head = "put /a http/1.1\r\nhost: api.test\r\n";
    assert!(request.head.starts_with(head) && request.body == "hello", "{request:?}");
    let mut fields: Vec<_> = request.head.trim().lines().skip(2).collect();
    fields.sort_unstable();
    assert_eq!(fields, ["content-length: 5", "x-kept: 1", "x-kept: 2"]);
    upstream.send("HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n").await;
    agent.read().await.is(103).says("link: </a.css>");
    // Its body ends with its connection, and the agent's connection goes on.
    upstream.send("HTTP/1.0 200 OK\r\nConnection: x-hop\r\nX-Hop: 1\r\n\r\nbye").await;
    drop(upstream);
    let answer = agent.read().await.is(200).says("transfer-encoding: chunked").says("keep-alive");
    assert!(!answer.head.contains("x-hop"));
    assert_eq!(agent.take(13).await, b"3\r\nbye\r\n0\r\n\r\n");

    // A refusal that needs no body does not ask for one.
    let refused = proxied("PUT http://api.test/a", "wrong", rest);
    agent.ask(&refused).await.is(407);
}

#[tokio::test]
async fn a_refusal_reaches_a_client_that_is_still_sending() {
    let api = Upstream::plain("api.test").await;
    let gate = Gate::new().upstream(&api).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut agent = Raw::to(&gate).await;
    let head = proxied("PUT http://api.test/", &token, "Content-Length: 30000000\r\n\r\n");
    agent.send([head.into_bytes(), vec![0; 30_000_000]].concat()).await;
    agent.read().await.is(403);
    api.assert_untouched();
    assert_eq!(column(&gate.records("decision").await, "verdict"), ["deny"]);
}

#[tokio::test]
async fn data_after_a_bodiless_head_does_not_become_the_next_response() {
    let api = RawServer::new().await;
    let gate = Gate::new().policy(PERMIT_ALL).host("api.test", api.address()).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut agent = Raw::to(&gate).await;
    let grpc = "Content-Type: application/grpc\r\nContent-Length: 0\r\n\r\n";
    agent.send(proxied("POST http://api.test/", &token, grpc)).await;
    let mut server = h2::server::handshake(api.accept().await.0).await.unwrap();
    let (_, mut respond) = server.accept().await.unwrap().unwrap();
    let head = http::Response::builder().status(304).body(()).unwrap();
    let mut body = respond.send_response(head, false).unwrap();
    body.send_data("HTTP/1.1 200 OK\r\n\r\n".into(), true).unwrap();
    tokio::spawn(async move { server.accept().await.map(drop) });
    agent.read().await.is(304);
    agent.ask(&proxied("GET /", &token, "\r\n")).await.is(404);
}

#[tokio::test]
async fn text_is_scanned_before_the_decision_whatever_its_label() {
    let api = Upstream::tls("api.test").await;
    let rule = r#"@id("findings") forbid (principal, action in Action::"http", resource)
                  when { !context.findings.isEmpty() };"#;
    let gate = Gate::new().policy(PERMIT_ALL).policy(rule).upstream(&api).start().await;
    let key = ["ghp_", "4f9Kq2Lm8Zx1Vb7Nc3Rt6Yw0Hs5Dj2Pg9Ae1"].concat();
    let body = format!("{} {key}\n", "x".repeat(200_000));
    for agent in both_versions(&gate).await {
        let request = agent.put(api.url("/")).header("content-type", "image/png");
        let refused = request.body(body.clone()).send().await.unwrap();
        assert_eq!(problem(refused, 403).await["rule"], "findings");
    }
    api.assert_untouched();
}

#[tokio::test]
async fn a_kept_connection_is_dropped_once_its_server_hangs_up_or_speaks() {
    let api = RawServer::new().await;
    let gate = Gate::new().policy(PERMIT_ALL).host("api.test", api.address()).start().await;
    let request = proxied("GET http://api.test/", &gate.token("coder", "coder-1").await, "\r\n");
    let (mut agent, mut kept) = (Raw::to(&gate).await, Vec::new());
    for round in 0..3 {
        agent.send(&request).await;
        let mut upstream = api.accept().await;
        upstream.read().await;
        upstream.send("HTTP/1.1 204 No Content\r\n\r\n").await;
        agent.read().await.is(204);
        if round == 1 {
            upstream.send("HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n").await;
            kept.push(upstream);
        } else {
            upstream.hang_up().await;
        }
    }
}

#[tokio::test]
async fn a_binary_body_is_recorded_by_length_and_hash() {
    let api = h1_server("api.test", Router::new().fallback(blob())).await;
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).start().await;
    gate.agent("coder").await.get(api.url("/")).send().await.unwrap().bytes().await.unwrap();
    let (length, hash) = (blob().len(), blake3::hash(&blob()).to_string());
    assert_eq!(
        gate.outcomes(1).await[0]["content"]["outcome"]["reply"]["body"],
        serde_json::json!({"kept": "", "length": length, "blake3": hash})
    );
}
