//! Tokens, routes, and requests that could be read in two ways.

use super::raw::{Raw, RawServer, connect_request, proxied};
use super::{column, open_gate, refusal_codes};
use crate::harness::{Gate, PERMIT_ALL, Upstream, client, problem};

#[tokio::test]
async fn a_route_takes_the_token_from_any_usual_place_and_keeps_it() {
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api);
    let gate = setup.config("route.api.url = 'https://api.test/v1/'").start().await;
    let (token, http) = (gate.token("coder", "coder-1").await, client(&[]).build().unwrap());
    let get = || http.get(gate.url("/route/api/a%2Fb?x=1"));
    for request in [
        get().bearer_auth(&token),
        get().basic_auth("agent", Some(&token)),
        get().basic_auth(&token, None::<&str>),
        get().header("proxy-authorization", format!("bearer {token}")),
        get().header("x-api-key", &token).bearer_auth("dummy"),
        get().header("api-key", &token),
        get().header("x-goog-api-key", &token).bearer_auth(&token),
    ] {
        assert_eq!(request.send().await.unwrap().text().await.unwrap(), "ok GET /v1/a%2Fb?x=1");
    }
    let credentials =
        api.seen().into_iter().flat_map(|seen| seen.headers).filter_map(|(name, value)| {
            (!["accept", "user-agent"].contains(&name?.as_str())).then_some(value)
        });
    assert_eq!(credentials.collect::<Vec<_>>(), ["Bearer dummy"]);

    let refused = get().bearer_auth("wrong").send().await.unwrap();
    assert_eq!(refused.headers()["www-authenticate"], "Bearer");
    problem(refused, 401).await;
    for unknown in ["/route/other/a", "/route/apiary", "/"] {
        problem(gate.direct(&token).get(gate.url(unknown)).send().await.unwrap(), 404).await;
    }
    assert_eq!(api.seen().len(), 7);
    assert_eq!(
        refusal_codes(&gate).await,
        ["unauthenticated", "not_found", "not_found", "not_found"]
    );

    let by_proxy =
        gate.proxied(&token).build().unwrap().get("https://tollhouse.internal/route/api");
    assert_eq!(by_proxy.send().await.unwrap().text().await.unwrap(), "ok GET /v1/");
    let ca = http.get(gate.url("/ca.pem")).send().await.unwrap();
    assert_eq!(ca.text().await.unwrap(), gate.ca());
}

#[tokio::test]
async fn a_denial_is_recorded_at_every_door() {
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().upstream(&api).host("pinned.test", api.address);
    let config = "route.api.url = 'https://api.test'\negress.tunnel = ['pinned.test']";
    let gate = setup.config(config).start().await;
    let token = gate.token("coder", "coder-1").await;

    let mut raw = Raw::to(&gate).await;
    let challenge = raw.ask(&connect_request("api.test:443", "wrong")).await.is(407);
    challenge.says("proxy-authenticate: basic").says("content-length");
    raw.ask(&proxied("GET http://api.test/", &token, "\r\n")).await.is(403);
    raw.ask(&proxied("GET /route/api/", &token, "\r\n")).await.is(403);
    raw.ask(&connect_request("pinned.test:443", &token)).await.is(403);
    let mut inside = Raw::inside(&gate, "api.test", &token, "http/1.1").await;
    inside.ask("GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").await.is(403);

    api.assert_untouched();
    assert_eq!(refusal_codes(&gate).await, ["unauthenticated"]);
    let decisions = gate.records("decision").await;
    assert_eq!(column(&decisions, "action"), ["GET", "GET", "tunnel", "GET"]);
    assert_eq!(column(&decisions, "door"), ["proxy", "route", "proxy", "proxy"]);
    assert_eq!(column(&decisions, "verdict"), ["deny"; 4]);
}

#[tokio::test]
async fn a_host_has_one_spelling() {
    let api = Upstream::tls("ok.test").await;
    let forbid = r#"@id("no") forbid (principal, action, resource == Host::"blocked.test");"#;
    let setup = Gate::new().policy(PERMIT_ALL).policy(forbid).upstream(&api);
    let gate = setup.host("blocked.test", api.address).start().await;
    let token = gate.token("coder", "coder-1").await;
    for (host, status) in [
        ("BLOCKED.test", 403),
        ("blocked.test.:80", 403),
        ("[blocked.test]", 400),
        ("ok.test@blocked.test", 400),
        ("blocked%2etest", 400),
    ] {
        let request = proxied(&format!("GET http://{host}/"), &token, "\r\n");
        Raw::to(&gate).await.ask(&request).await.is(status);
    }
    let request = proxied("GET http://ok.test/", &token, "Host: blocked.test\r\n\r\n");
    Raw::to(&gate).await.ask(&request).await.is(400);
    let mut inside = Raw::inside(&gate, "ok.test", &token, "http/1.1").await;
    inside.ask("GET / HTTP/1.1\r\nHost: blocked.test\r\n\r\n").await.is(421);
    inside.ask("GET https://blocked.test/ HTTP/1.1\r\n\r\n").await.is(421);
    inside.ask("GET / HTTP/1.1\r\nHost: ok.test:8443\r\n\r\n").await.is(421);
    inside.ask("CONNECT blocked.test:443 HTTP/1.1\r\n\r\n").await.is(400);
    api.assert_untouched();
    assert_eq!(column(&gate.records("decision").await, "resource"), ["blocked.test"; 2]);
    assert_eq!(refusal_codes(&gate).await.len(), 8);

    inside.ask("GET / HTTP/1.1\r\nHost: OK.test.:443\r\n\r\n").await.is(200);
}

#[tokio::test]
async fn an_ambiguous_request_is_refused() {
    let api = Upstream::plain("api.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api);
    let gate = setup.config("route.api.url = 'http://api.test/public'").start().await;
    let token = gate.token("coder", "coder-1").await;
    let cases = [
        ("GET http://api.test/public/../private", "\r\n"),
        ("GET http://api.test/public/%2e%2e/private", "\r\n"),
        ("GET http://api.test/public/..;x/private", "\r\n"),
        ("GET http://api.test/public/..%2Fprivate", "\r\n"),
        ("GET /route/api/../private", "\r\n"),
        ("GET ftp://api.test/", "\r\n"),
        ("delete http://api.test/", "\r\n"),
        ("GET http://api.test/", "X_Original_URL: /private\r\n\r\n"),
    ];
    for (line, rest) in cases {
        Raw::to(&gate).await.ask(&proxied(line, &token, rest)).await.is(400);
    }
    let misframed = [
        "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n",
        "Content-Length : 1\r\n\r\na",
    ];
    for rest in misframed {
        let mut raw = Raw::to(&gate).await;
        let follower = proxied("GET http://api.test/", &token, "\r\n");
        raw.ask(&(proxied("POST http://api.test/", &token, rest) + &follower)).await.is(400);
        assert_eq!(raw.rest().await, "", "{rest}");
    }
    api.assert_untouched();
    assert_eq!(refusal_codes(&gate).await, vec!["bad_request"; cases.len() + misframed.len()]);
}

#[tokio::test]
async fn an_override_is_found_in_every_kind_of_body() {
    let api = Upstream::plain("api.test").await;
    let forbid = r#"@id("no") forbid (principal, action == Action::"DELETE", resource);"#;
    let gate = Gate::new().policy(PERMIT_ALL).policy(forbid).upstream(&api).start().await;
    let agent = gate.agent("coder").await;
    let post = async |kind: &str, coding: &str, body: Vec<u8>| {
        let request = agent.post(api.url("/")).header("content-type", kind);
        request.header("content-encoding", coding).body(body).send().await.unwrap().status()
    };
    let part = "--b\r\nContent-Disposition: form-data; name=_method\r\n\r\nDELETE\r\n--b--\r\n";
    for (kind, body) in [
        ("application/x-www-form-urlencoded", "_method=DELETE"),
        ("multipart/form-data; boundary=b", part),
        ("application/json", r#"{"_method":"DELETE"}"#),
        ("application/vnd.api+JSON", r#"{"\u005fmethod":"DELETE"}"#),
    ] {
        assert_eq!(post(kind, "identity", body.into()).await, 403, "{body}");
        let packed = zstd::encode_all(body.as_bytes(), 1).unwrap();
        assert_eq!(post(kind, "zstd", packed).await, 403, "{body}");
    }
    api.assert_untouched();
    let mention = r#"{"payment_method":"card","form":{"_method":"DELETE"}}"#;
    assert_eq!(post("application/json", "identity", mention.into()).await, 200);
}

#[tokio::test]
async fn what_follows_a_declined_upgrade_is_checked_on_its_own() {
    let api = RawServer::new().await;
    let forbid = r#"@id("no") forbid (principal, action == Action::"DELETE", resource);"#;
    let gate =
        Gate::new().policy(PERMIT_ALL).policy(forbid).host("api.test", api.address()).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut raw = Raw::to(&gate).await;
    let upgrade = proxied(
        "GET http://api.test/",
        &token,
        "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
    );
    raw.send(upgrade + &proxied("DELETE http://api.test/", &token, "\r\n")).await;
    let mut upstream = api.accept().await;
    upstream.read().await.says("upgrade: websocket");
    upstream.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nno").await;
    raw.read().await.is(200);
    raw.read().await.is(403);
    assert_eq!(upstream.rest().await, "");
    api.assert_no_more();
}

#[tokio::test]
async fn a_tunnel_does_not_outlive_its_token() {
    let api = Upstream::tls("api.test").await;
    let gate = open_gate(&api).await;
    let token = gate.token_with(&["--agent", "coder", "--ttl", "8s"]).await;
    let mut raw = Raw::to(&gate).await;
    let opened = raw.ask(&connect_request("api.test:443", &token)).await;
    // On a very busy machine the token may be over already.
    if !opened.head.contains(" 407 ") {
        let inside = raw.secure(&gate.ca(), "api.test", "http/1.1").await.unwrap();
        assert_eq!(inside.rest().await, "");
    }
    api.assert_untouched();
}
