//! A request that names a second method is judged as both.

use axum::body::Bytes;
use http::Method;
use reqwest::RequestBuilder;
use tokio::sync::mpsc;

use super::agent::{Agent, Answer};
use super::scene::{Scene, holding, permitting};
use super::{Door, FORM, JSON, MULTIPART, gzip, multipart, test_doors};
use crate::harness::{Gate, eventually};

const NO_DELETE: &str = r#"@id("keep") forbid (principal, action == Action::"DELETE", resource);"#;
const HEADERS: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// A body longer than this is streamed, and only its start is read before the decision.
const SMALL_CONTENT: &str = "limits.content = '128 KiB'";
const LARGE: usize = 1 << 20;

fn post(agent: &Agent, kind: &str, body: impl Into<reqwest::Body>) -> RequestBuilder {
    agent.request(Method::POST, "/item").header("content-type", kind).body(body)
}

/// A POST that claims to be `method`, in each way that frameworks accept.
fn overriding(agent: &Agent, method: &str) -> Vec<(String, RequestBuilder)> {
    let mut requests = Vec::new();
    for name in HEADERS {
        requests.push((name.into(), agent.request(Method::POST, "/item").header(name, method)));
    }
    requests
        .push(("query".into(), agent.request(Method::POST, &format!("/item?_method={method}"))));
    for (kind, body) in [
        (FORM, format!("id=1&_method={method}")),
        (MULTIPART, multipart(&[("id", "1"), ("_method", method)])),
        (JSON, format!(r#"{{"id":1,"_method":"{method}"}}"#)),
    ] {
        let zipped = post(agent, kind, gzip(body.as_bytes())).header("content-encoding", "gzip");
        requests.push((format!("{kind} in gzip"), zipped));
        requests.push((kind.into(), post(agent, kind, body)));
    }
    requests
}

async fn a_forbid_on_the_claimed_method_applies(door: Door) {
    let scene = Scene::start(door, permitting().policy(NO_DELETE)).await;
    let agent = scene.agent().await;
    for (way, request) in overriding(&agent, "DELETE") {
        let refusal = agent.send(request).await.refusal();
        assert_eq!(refusal.facts["rule"], "keep", "{way}: {refusal:?}");
    }
    // Frameworks take the method in any case. The gateway may deny this or call it malformed.
    for (way, request) in overriding(&agent, "delete") {
        assert!([400, 403].contains(&agent.send(request).await.refusal().status), "{way}");
    }
    scene.api().assert_untouched();
}
test_doors!(a_forbid_on_the_claimed_method_applies: ProxyHttp1, ProxyHttp2, Route);

async fn both_methods_need_a_permit(door: Door) {
    let rules = r#"
        @id("posts") permit (principal == Agent::"poster", action == Action::"POST", resource);
        @id("puts") permit (principal == Agent::"putter", action == Action::"PUT", resource);
        @id("both")
        permit (principal == Agent::"editor", action in [Action::"POST", Action::"PUT"], resource);"#;
    let scene = Scene::start(door, Gate::new().policy(rules)).await;
    for name in ["poster", "putter"] {
        let agent = scene.agent_with(&["--agent", name]).await;
        for (way, request) in overriding(&agent, "PUT") {
            let refusal = agent.send(request).await.refusal();
            assert_eq!(refusal.facts["code"], "denied", "{name}, {way}: {refusal:?}");
        }
    }
    scene.api().assert_untouched();

    let editor = scene.agent_with(&["--agent", "editor"]).await;
    for (way, request) in overriding(&editor, "PUT") {
        let sent = request.try_clone().unwrap().build().unwrap();
        let answer = editor.send(request).await;
        assert!(answer.is_paid(), "{way}: {answer:?}");
        let seen = scene.api().seen().pop().unwrap();
        assert_eq!(seen.method, Method::POST, "{way}");
        assert_eq!(seen.target.split_once('?').map(|(_, query)| query), sent.url().query());
        assert_eq!(seen.body, sent.body().and_then(reqwest::Body::as_bytes).unwrap_or_default());
        for name in HEADERS {
            assert_eq!(seen.headers.get(name), sent.headers().get(name), "{way}");
        }
    }
}
test_doors!(both_methods_need_a_permit: ProxyHttp1, ProxyHttp2, Route);

async fn the_stricter_effect_counts(door: Door) {
    let harmless = "[[effect]]\nhost = 'api.test'\nmethod = 'POST'\npath = '/item'\nis = 'read'";
    let scene = Scene::start(door, holding().config(harmless)).await;
    let agent = scene.agent().await;
    let mut requests: Vec<_> = overriding(&agent, "DELETE").into_iter().map(|way| way.1).collect();
    requests.push(agent.request(Method::GET, "/item").header(HEADERS[0], "DELETE"));
    requests.push(agent.request(Method::POST, "/other").header(HEADERS[0], "GET"));
    let count = requests.len();
    for request in requests {
        agent.send(request).await.hold();
    }
    scene.api().assert_untouched();

    agent.send(agent.request(Method::POST, "/item").header(HEADERS[0], "GET")).await.assert_paid();
    let decisions = scene.gate.records("decision").await;
    let effects: Vec<_> =
        decisions.iter().map(|record| record["effect"].as_str().unwrap()).collect();
    assert_eq!(effects, [vec!["irreversible"; count], vec!["read"]].concat());
}
test_doors!(the_stricter_effect_counts: ProxyHttp1, ProxyHttp2, Route);

async fn an_approval_covers_one_claimed_method(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let claim = async |method: &str| {
        agent.send(agent.request(Method::POST, "/item").header(HEADERS[0], method)).await
    };
    let hold = claim("PATCH").await.hold();
    scene.gate.approve(&hold).await;
    assert_ne!(claim("DELETE").await.hold(), hold);
    scene.api().assert_untouched();
    match door {
        Door::RouteResume => agent.retry(&hold).await.assert_paid(),
        _ => claim("PATCH").await.assert_paid(),
    }
    assert_eq!(scene.api().seen()[0].headers[HEADERS[0]], "PATCH");
}
test_doors!(an_approval_covers_one_claimed_method: ProxyHttp1, RouteResume);

async fn a_second_override_cannot_hide_behind_the_first(door: Door) {
    let scene = Scene::start(door, permitting().policy(NO_DELETE)).await;
    let agent = scene.agent().await;
    for request in [
        post(&agent, FORM, "_method=DELETE").header(HEADERS[0], "PUT"),
        post(&agent, FORM, "_method=PUT&_method=DELETE"),
        post(&agent, FORM, "_method=DELETE&_method=PUT"),
        post(&agent, FORM, "id=1").header(HEADERS[0], "PUT").header(HEADERS[0], "DELETE"),
        post(&agent, FORM, "id=1").header(HEADERS[0], "PUT, DELETE"),
        post(&agent, FORM, "id=1").header("x_http_method_override", "DELETE"),
    ] {
        let refusal = agent.send(request).await.refusal();
        assert!([400, 403].contains(&refusal.status), "{refusal:?}");
    }
    scene.api().assert_untouched();
}
test_doors!(a_second_override_cannot_hide_behind_the_first: ProxyHttp1, ProxyHttp2, Route);

async fn a_path_cannot_be_overridden(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let agent = scene.agent().await;
    for name in ["x-original-url", "x-rewrite-url"] {
        let request = agent.request(Method::GET, "/item").header(name, "/admin");
        agent.send(request).await.refused_as("bad_request");
    }
    scene.api().assert_untouched();
}
test_doors!(a_path_cannot_be_overridden: ProxyHttp1, ProxyHttp2, Route);

async fn an_override_in_an_oddly_coded_body_is_stopped(door: Door) {
    let only_posts = r#"@id("posts") permit (principal, action == Action::"POST", resource);"#;
    for setup in [permitting().policy(NO_DELETE), Gate::new().policy(only_posts)] {
        assert_odd_bodies_are_stopped(Scene::start(door, setup).await).await;
    }
}

async fn assert_odd_bodies_are_stopped(scene: Scene) {
    let agent = scene.agent().await;
    let form = b"_method=DELETE";
    let mut truncated = gzip(form);
    truncated.truncate(truncated.len() - 4);
    let mut passed = Vec::new();
    for (coding, body) in [
        ("aws-chunked", form.to_vec()),
        ("made-up", form.to_vec()),
        ("gzip", form.to_vec()),
        ("gzip", truncated),
        ("gzip, gzip", gzip(&gzip(form))),
    ] {
        let request = post(&agent, FORM, body).header("content-encoding", coding);
        if !matches!(agent.send(request).await, Answer::Refused(_)) {
            passed.push(coding);
        }
    }
    assert!(passed.is_empty(), "these codings got past the rules: {passed:?}");
    let wide: Vec<u8> = r#"{"_method":"DELETE"}"#.bytes().flat_map(|byte| [byte, 0]).collect();
    for (kind, body) in [
        (format!("{FORM}; charset=utf-16"), form.to_vec()),
        (format!("{FORM}; x=utf-7"), form.to_vec()),
        (format!("{FORM}; charset=ibm037"), b"%6D%94%85%A3%88%96%84=%C4%C5%D3%C5%E3%C5".to_vec()),
        (JSON.to_owned(), wide),
    ] {
        agent.send(post(&agent, &kind, body)).await.refused_as("denied");
    }
    scene.api().assert_untouched();
}
test_doors!(an_override_in_an_oddly_coded_body_is_stopped: ProxyHttp1, ProxyHttp2, Route);

async fn an_override_late_in_a_long_body_is_stopped(door: Door) {
    let scene = Scene::start(door, permitting().policy(NO_DELETE).config(SMALL_CONTENT)).await;
    let agent = scene.agent().await;
    let text = "x".repeat(LARGE);
    let binary = format!("\0{text}");
    let mut passed = Vec::new();
    for (way, kind, body) in [
        ("form", FORM, format!("pad={text}&_method=DELETE")),
        ("form with a NUL", FORM, format!("pad={binary}&_method=DELETE")),
        ("escaped form", FORM, format!("pad={text}&%5Fmethod=DELETE")),
        ("multipart", MULTIPART, multipart(&[("pad", &binary), ("_method", "DELETE")])),
        ("JSON", JSON, format!(r#"{{"pad":"{text}","_method":"DELETE"}}"#)),
    ] {
        let earlier = scene.arrivals();
        let answer = agent.send(post(&agent, kind, body)).await;
        // The start of the body may have left. The override must not have.
        let seen = scene.api().seen().split_off(earlier);
        let arrived = seen.iter().any(|seen| memchr::memmem::find(&seen.body, b"DELETE").is_some());
        if arrived || answer.is_paid() {
            passed.push(way);
        }
    }
    assert!(passed.is_empty(), "these bodies got past the forbid: {passed:?}");
}
test_doors!(an_override_late_in_a_long_body_is_stopped: ProxyHttp1, ProxyHttp2, Route);

async fn a_long_honest_upload_still_streams(door: Door) {
    let scene = Scene::start(door, permitting().policy(NO_DELETE).config(SMALL_CONTENT)).await;
    let agent = scene.agent().await;
    let file = format!("\0{} a file may mention _method=DELETE", "x".repeat(2 * LARGE));
    for (kind, body) in
        [(MULTIPART, multipart(&[("file", &file)])), ("application/octet-stream", file.clone())]
    {
        let body = Bytes::from(body);
        let earlier = scene.arrivals();
        let (feed, mut pieces) = mpsc::channel::<std::io::Result<Bytes>>(1);
        let stream = futures::stream::poll_fn(move |context| pieces.poll_recv(context));
        let upload = async {
            feed.send(Ok(body.slice(..LARGE))).await.unwrap();
            let has_begun =
                || scene.api().seen().get(earlier).is_some_and(|seen| !seen.body.is_empty());
            eventually("the start to arrive before the end", async || has_begun().then_some(()))
                .await;
            feed.send(Ok(body.slice(LARGE..))).await.unwrap();
            drop(feed);
        };
        let request = post(&agent, kind, reqwest::Body::wrap_stream(stream));
        let (answer, ()) = tokio::join!(agent.send(request), upload);
        answer.assert_paid();
        assert!(scene.api().seen()[earlier].body == body, "the {kind} body was changed");
    }
}
test_doors!(a_long_honest_upload_still_streams: ProxyHttp1, ProxyHttp2, Route);
