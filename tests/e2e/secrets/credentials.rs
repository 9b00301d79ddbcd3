//! Credentials that change while the gateway runs, and replies that must stay as they are.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::json;

use super::gzip;
use super::stand_ins::serve;
use crate::harness::{Gate, PERMIT_ALL, Setup, Upstream, eventually, problem};

fn with_credential(api: &Upstream, keys: &str) -> Setup {
    let credential = format!("[[credential]]\nhost = '{}'\n{keys}", api.host);
    Gate::new().policy(PERMIT_ALL).upstream(api).config(&credential)
}

fn last_key(api: &Upstream) -> Option<String> {
    Some(api.seen().pop()?.headers.get("authorization")?.to_str().unwrap().to_owned())
}

#[tokio::test]
async fn a_file_is_read_again_and_its_old_value_stays_masked() {
    let api = serve("api.test", Router::new().fallback("first-value second-value")).await;
    let setup = with_credential(&api, "value = 'Bearer ${file:key}'");
    let gate = setup.file("key", "\u{feff}first-value\r\n").start().await;
    let agent = gate.agent("coder").await;
    let call = async || agent.get(api.url("/")).bearer_auth("own").send().await.unwrap();
    assert_eq!(call().await.text().await.unwrap(), "*********** second-value");
    assert_eq!(last_key(&api).unwrap(), "Bearer first-value");

    gate.write("key", "second-value\n");
    assert_eq!(call().await.text().await.unwrap(), "*********** ************");
    assert_eq!(last_key(&api).unwrap(), "Bearer second-value");

    std::fs::remove_file(gate.path("key")).unwrap();
    problem(call().await, 503).await;
    assert_eq!(api.seen().len(), 2);
    gate.outcomes(3).await;
    assert!(gate.stderr().contains("the credential for api.test is unusable"));
}

#[tokio::test]
async fn an_access_token_is_shared_renewed_and_recovered() {
    let (issued, up) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let (count, working) = (issued.clone(), up.clone());
    let grant = async move |_: Bytes| {
        if !working.load(Ordering::SeqCst) {
            return StatusCode::BAD_GATEWAY.into_response();
        }
        let number = count.fetch_add(1, Ordering::SeqCst);
        let lifetime = if number == 0 { json!(1) } else { json!("3600") };
        Json(json!({ "access_token": format!("access-{number}"), "expires_in": lifetime }))
            .into_response()
    };
    let idp = serve("idp.test", Router::new().route("/token", post(grant))).await;
    let challenge = [("www-authenticate", r#"Bearer error="invalid_token""#)];
    let revoked = get((StatusCode::UNAUTHORIZED, challenge, "revoked"));
    let api = serve("api.test", Router::new().route("/revoked", revoked)).await;
    let oauth = "oauth = { token_url = 'https://idp.test/token', client_id = 'app', \
                 client_secret = 'client secret', scope = 'a b' }";
    let gate = with_credential(&api, oauth).upstream(&idp).start().await;
    let agent = gate.agent("coder").await;
    let call = async || agent.get(api.url("/")).send().await.unwrap();
    problem(call().await, 503).await;
    assert!(api.seen().is_empty());

    up.store(true, Ordering::SeqCst);
    eventually("the second token", async || {
        call().await;
        last_key(&api).filter(|key| key == "Bearer access-1")
    })
    .await;
    futures::future::join_all((0..10).map(|_| call())).await;
    assert_eq!(issued.load(Ordering::SeqCst), 2);
    assert_eq!(api.seen()[0].headers["authorization"], "Bearer access-0");
    let asked = idp.seen().pop().unwrap();
    assert_eq!(asked.body, b"grant_type=client_credentials&scope=a+b");
    assert_eq!(asked.headers["authorization"], "Basic YXBwOmNsaWVudCtzZWNyZXQ=");

    assert_eq!(agent.get(api.url("/revoked")).send().await.unwrap().status(), 401);
    eventually("the third token", async || {
        call().await;
        last_key(&api).filter(|key| key == "Bearer access-2")
    })
    .await;
}

#[tokio::test]
async fn a_credential_goes_in_clear_only_to_a_route() {
    let api = Upstream::plain("api.test").await;
    let setup = with_credential(&api, "value = 'Bearer only-by-route'");
    let mut gate = setup.start().await;
    gate.agent("coder").await.get(api.url("/")).send().await.unwrap().error_for_status().unwrap();
    assert_eq!((api.seen().len(), last_key(&api)), (1, None));

    gate.stop().await;
    gate.configure("route.api.url = 'http://api.test'");
    gate.start_again().await;
    let client = gate.direct(&gate.token("coder", "coder-1").await);
    client.get(gate.url("/route/api/")).send().await.unwrap();
    assert_eq!(last_key(&api).unwrap(), "Bearer only-by-route");
}

#[tokio::test]
async fn replies_keep_their_length_their_bytes_and_their_pace() {
    let archive = gzip(&[7; 5000]);
    let packed = [("content-type", "application/x-tar"), ("content-encoding", "gzip")];
    let endless = async || {
        use futures::stream::{StreamExt, iter, pending};
        Body::from_stream(iter([std::io::Result::Ok("data: marker\n\n")]).chain(pending()))
    };
    let app = Router::new()
        .route("/echo", get("is marker-value"))
        .route("/archive", get((packed, archive.clone())))
        .route("/events", get(endless));
    let api = serve("api.test", app).await;
    let gate = with_credential(&api, "value = 'marker-value'").start().await;
    let agent = gate.agent("coder").await;
    for (path, wanted) in [("/echo", &b"is ************"[..]), ("/archive", &archive)] {
        let reply = agent.get(api.url(path)).send().await.unwrap();
        assert_eq!(reply.headers()["content-length"], wanted.len().to_string());
        assert_eq!(reply.bytes().await.unwrap(), wanted);
    }
    let mut events = agent.get(api.url("/events")).send().await.unwrap();
    assert_eq!(events.chunk().await.unwrap().unwrap(), "data: marker\n\n");
}

#[tokio::test]
async fn a_missing_secret_stops_the_start_and_shows_its_line() {
    let api = Upstream::tls("api.test").await;
    let said = with_credential(&api, "value = 'Bearer ${NOT_SET}'").refused().await;
    assert!(said.contains("NOT_SET") && said.contains("tollhouse.toml:"), "{said}");
}
