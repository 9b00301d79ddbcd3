//! Each limit is refused by its name.

use super::raw::{Raw, RawServer, connect_request, proxied};
use super::{column, refusal_codes};
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually, problem};

#[tokio::test]
async fn headers_are_bounded_in_size_and_number() {
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api);
    let gate = setup.config("limits.header_fields = 20").start().await;
    let token = gate.token("coder", "coder-1").await;
    let ask = async |rest: String| {
        Raw::to(&gate).await.ask(&proxied("GET https://api.test/", &token, &rest)).await
    };
    ask(format!("X-Long: {}", "a".repeat(64 << 10))).await.is(431).says("limits.header_bytes");
    ask("X-Many: 1\r\n".repeat(20) + "\r\n").await.is(431).says("limits.header_fields");
    let h2 = gate.proxied(&token).build().unwrap();
    let many = (0..21).fold(h2.get(api.url("/")), |request, n| request.header("x-many", n));
    problem(many.send().await.unwrap(), 431).await;
    Raw::to(&gate).await.ask("\x16\x03\x01").await.is(400).says("not HTTP");
    api.assert_untouched();
    assert_eq!(refusal_codes(&gate).await.len(), 4);
    ask("X-Many: 1\r\n".repeat(19) + "\r\n").await.is(200);
}

#[tokio::test]
async fn a_slow_agent_is_cut_off() {
    let api = Upstream::plain("api.test").await;
    let limits = "limits = { header_time = '2s', idle_stream = '2s', idle_connection = '5s' }";
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).config(limits).start().await;
    let token = gate.token("coder", "coder-1").await;
    let ask =
        async |rest| Raw::to(&gate).await.ask(&proxied("PUT http://api.test/", &token, rest)).await;
    let (head, body, idle) =
        tokio::join!(ask("X-Slow: "), ask("Content-Length: 9\r\n\r\nslow"), async {
            Raw::inside(&gate, "api.test", &token, "http/1.1").await.rest().await
        });
    head.is(408).says("limits.header_time");
    body.is(408).says("limits.idle_stream");
    assert_eq!(idle, "");
    api.assert_untouched();
    assert_eq!(refusal_codes(&gate).await, ["request_timeout"; 2]);
}

#[tokio::test]
async fn a_slow_upstream_is_given_up() {
    let api = RawServer::new().await;
    let limits = "limits = { tls = '1s', first_byte = '6s', idle_stream = '2s' }";
    let gate =
        Gate::new().policy(PERMIT_ALL).host("api.test", api.address()).config(limits).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut agent = Raw::to(&gate).await;
    let get = |scheme| proxied(&format!("GET {scheme}://api.test/"), &token, "\r\n");

    agent.send(get("http")).await;
    let mut stalling = api.accept().await;
    stalling.read().await;
    stalling.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf").await;
    assert!(agent.rest().await.ends_with("\r\n\r\nhalf"));

    let mut agent = Raw::to(&gate).await;
    agent.ask(&get("https")).await.is(502).says("limits.tls");
    agent.ask(&get("http")).await.is(504).says("limits.first_byte");
    assert_eq!(column(&gate.outcomes(3).await, "ending"), ["aborted", "unreachable", "unknown"]);
}

#[tokio::test]
async fn connections_are_counted_and_strangers_make_room() {
    let limits =
        "limits = { connections = 4, connections_per_actor = 2, connections_unauthenticated = 2 }";
    let gate = Gate::new().config(limits).start().await;
    let (first, second) = (gate.token("coder", "first").await, gate.token("coder", "second").await);
    // An answer shows that a connection has been counted, which fixes their order.
    let stranger = async || {
        let mut raw = Raw::to(&gate).await;
        raw.ask(&connect_request("api.test:443", "wrong")).await.is(407);
        raw
    };
    let (mut oldest, _next) = (stranger().await, stranger().await);
    let mut open = vec![Raw::tunnel(&gate, "api.test:443", &first).await];
    oldest.read().await.is(429).says("limits.connections_unauthenticated");
    open.push(Raw::tunnel(&gate, "api.test:443", &first).await);
    let third = Raw::to(&gate).await.ask(&connect_request("api.test:443", &first)).await;
    third.is(429).says("limits.connections_per_actor");

    for _ in 0..2 {
        open.push(Raw::tunnel(&gate, "api.test:443", &second).await);
    }
    Raw::to(&gate).await.read().await.is(429).says("(limits.connections)");
    drop(open);
    eventually("a place to be given back", async || {
        let again =
            gate.proxied(&first).build().unwrap().get("http://tollhouse.internal/").send().await;
        again.ok().filter(|answer| answer.status() == 404)
    })
    .await;
    eventually("the count of refusals", async || {
        refusal_codes(&gate).await.contains(&"throttled".into()).then_some(())
    })
    .await;
}
