//! Held calls as HTTP shows them, and `/holds/<id>`.

use serde_json::Value;

use super::column;
use super::raw::{Raw, RawServer, proxied};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Setup, Upstream, eventually, problem};

fn holding() -> Setup {
    Gate::new().policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE)
}

/// The id and `Location` of the hold that a request opens.
async fn held(request: reqwest::RequestBuilder) -> (String, String) {
    let response = request.send().await.unwrap();
    assert_eq!(response.headers()["retry-after"], "10");
    let location = response.headers()["location"].to_str().unwrap().to_owned();
    (problem(response, 428).await["hold"].as_str().unwrap().to_owned(), location)
}

async fn status(agent: &reqwest::Client, url: &str) -> Value {
    agent.get(url).send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
}

async fn only_hold(gate: &Gate) -> String {
    let hold = eventually("a hold", async || gate.pending().await.pop()).await;
    hold["id"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn an_actor_waits_on_its_hold_and_resumes_it_by_proxy() {
    let api = Upstream::tls("api.test").await;
    let gate = holding().upstream(&api).start().await;
    let (agent, other) = (gate.agent("coder").await, gate.agent("other").await);
    let (id, url) = held(agent.post(api.url("/refunds")).body("140")).await;
    assert_eq!(url, format!("https://tollhouse.internal/holds/{id}"));
    let resume =
        async |agent: &reqwest::Client| agent.post(format!("{url}/resume")).send().await.unwrap();
    assert_eq!(status(&agent, &format!("{url}?wait=10ms")).await["state"], "pending");
    problem(resume(&agent).await, 428).await;
    problem(agent.get(format!("{url}?wait=soon")).send().await.unwrap(), 400).await;

    let waiting = format!("{url}?wait=80s");
    let (waited, ()) = tokio::join!(status(&agent, &waiting), gate.approve(&id));
    assert_eq!(waited["state"], "approved");
    problem(other.get(&url).send().await.unwrap(), 404).await;
    problem(resume(&other).await, 404).await;
    api.assert_untouched();

    assert_eq!(resume(&agent).await.text().await.unwrap(), "ok POST /refunds\n140");
    problem(resume(&agent).await, 409).await;
    assert_eq!(api.seen().len(), 1);
}

#[tokio::test]
async fn a_rejections_reason_reaches_the_client_of_a_route() {
    let api = Upstream::tls("api.test").await;
    let gate = holding().upstream(&api).config("route.api.url = 'https://api.test'").start().await;
    let agent = gate.direct(&gate.token("coder", "coder-1").await);
    let (id, location) = held(agent.delete(gate.url("/route/api/a"))).await;
    assert_eq!(location, format!("/holds/{id}"));
    gate.cli(&["approvals", "reject", &id, "--reason", "Not today."]).await.ok();
    let hold = status(&agent, &gate.url(&location)).await;
    assert_eq!([&hold["state"], &hold["reason"]], ["rejected", "Not today."]);
    let resumed = agent.post(gate.url(&format!("{location}/resume?wait=5"))).send().await.unwrap();
    assert_eq!(problem(resumed, 403).await["reason"], "Not today.");
    api.assert_untouched();
}

#[tokio::test]
async fn an_approved_call_outlives_its_caller_who_collects_the_result() {
    let api = RawServer::new().await;
    let gate =
        holding().host("api.test", api.address()).config("approval.wait = '80s'").start().await;
    let token = gate.token("coder", "coder-1").await;
    let request = proxied("DELETE http://api.test/a", &token, "\r\n");
    let mut agent = Raw::to(&gate).await;
    agent.send(&request).await;
    let id = only_hold(&gate).await;
    gate.approve(&id).await;
    let mut upstream = api.accept().await;
    upstream.read().await.says("delete /a");
    agent.hang_up().await;

    let asker = gate.direct(&token);
    let url = gate.url(&format!("/holds/{id}"));
    assert_eq!(status(&asker, &url).await["state"], "running");
    upstream
        .send("HTTP/1.1 202 Accepted\r\nContent-Type: image/png\r\nContent-Length: 3\r\n\r\n\0ok")
        .await;
    assert_eq!(column(&gate.outcomes(1).await, "ending"), ["completed"]);
    assert!(status(&asker, &url).await["detail"].as_str().unwrap().contains("collect"));
    assert_eq!(Raw::to(&gate).await.ask(&request).await.is(202).says("image/png").body, "\0ok");
    api.assert_no_more();
}

#[tokio::test]
async fn a_caller_that_hangs_up_while_held_spends_nothing() {
    let api = Upstream::plain("api.test").await;
    let gate = holding().upstream(&api).config("approval.wait = '80s'").start().await;
    let token = gate.token("coder", "coder-1").await;
    let request = proxied("DELETE http://api.test/a", &token, "\r\n");
    let mut agent = Raw::to(&gate).await;
    agent.send(&request).await;
    let id = only_hold(&gate).await;
    tokio::io::AsyncWriteExt::shutdown(&mut agent.0).await.unwrap();
    // Only its sending side is closed, so it can still read that the call is held.
    assert!(agent.rest().await.starts_with("HTTP/1.1 428"));
    gate.approve(&id).await;
    assert_eq!(
        status(&gate.direct(&token), &gate.url(&format!("/holds/{id}"))).await["state"],
        "approved"
    );
    api.assert_untouched();
    Raw::to(&gate).await.ask(&request).await.is(200);
}

#[tokio::test]
async fn a_request_is_not_resent_when_a_reused_connection_drops() {
    let api = RawServer::new().await;
    let gate = holding().host("api.test", api.address()).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut agent = Raw::to(&gate).await;
    for method in ["POST", "DELETE", "GET"] {
        let request = proxied(&format!("{method} http://api.test/act"), &token, "\r\n");
        if method != "GET" {
            agent.ask(&request).await.is(428);
            gate.approve(&only_hold(&gate).await).await;
        }
        agent.send(proxied("GET http://api.test/warm", &token, "\r\n") + &request).await;
        let mut upstream = api.accept().await;
        upstream.read().await.says("/warm");
        upstream.send("HTTP/1.1 204 No Content\r\n\r\n").await;
        agent.read().await.is(204);
        // A very busy machine may outlast the pool's patience.
        if tokio::io::AsyncBufReadExt::fill_buf(&mut upstream.0).await.unwrap().is_empty() {
            upstream = api.accept().await;
        }
        upstream.read().await.says("/act");
        drop(upstream);
        agent.read().await.is(502).says("It may have taken effect");
    }
    api.assert_no_more();
    let endings = column(&gate.outcomes(6).await, "ending");
    assert_eq!(endings.iter().filter(|ending| *ending == "unknown").count(), 3);
}
