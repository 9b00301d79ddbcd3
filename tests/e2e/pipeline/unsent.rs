//! A call that provably never left is said not to have, and keeps its approval.

use serde_json::json;

use super::agent::{Agent, Answer};
use super::scene::{Scene, holding, permitting};
use super::{Door, test_doors};
use crate::harness::eventually;
use crate::mcp::Era;

#[track_caller]
fn assert_not_sent(door: Door, answer: Answer) {
    match answer {
        // A tunnel is dialled after its 200, so the agent can only see it close.
        Answer::Broken(_) if door == Door::Tunnel => {}
        answer => {
            let refusal = answer.refusal();
            assert_eq!(refusal.facts["delivery"], "not_sent", "{refusal:?}");
        }
    }
}

/// A stdio server that has exited is restarted only after a pause.
async fn retry_until_sent(agent: &Agent<'_>, hold: &str) -> Answer {
    eventually("the upstream to be reached", async || match agent.retry(hold).await {
        Answer::Refused(refusal) if refusal.facts["delivery"] == "not_sent" => None,
        answer => Some(answer),
    })
    .await
}

async fn a_call_succeeds_once_its_upstream_is_back(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let agent = scene.agent().await;
    scene.take_upstream_down().await;
    assert!(!agent.call().await.is_paid());
    scene.bring_upstream_back();
    eventually("a call to succeed", async || agent.call().await.is_paid().then_some(())).await;
    assert_eq!(scene.arrivals(), 1);
}
test_doors!(a_call_succeeds_once_its_upstream_is_back: Route, Tunnel, WebSocket, McpHttp, McpStdio);

async fn the_agent_and_the_log_are_told_so(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    scene.take_upstream_down().await;
    let answer = scene.agent().await.call().await;
    assert_eq!(scene.arrivals(), 0);
    assert_eq!(scene.logged_deliveries().await, ["not_sent"]);
    assert_not_sent(door, answer);
}
test_doors!(the_agent_and_the_log_are_told_so:
    ProxyHttp1, ProxyHttp2, Route, Tunnel, WebSocket, McpHttp, McpStdio);

async fn the_approval_is_kept_and_the_retry_runs_once(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    let before = agent.hold_status(&hold).await;

    scene.take_upstream_down().await;
    let answer = agent.retry(&hold).await;
    // There is no waiting here: the hold is approved again before the agent is answered.
    let after = agent.hold_status(&hold).await;
    assert_eq!(after["state"], "approved", "{after}");
    assert!(after["reason"].as_str().unwrap().contains("not sent"), "{after}");
    assert_eq!(after["expires"], before["expires"]);
    assert_eq!(scene.settled_hold(&hold).await["state"], "approved");
    assert_not_sent(door, answer);
    assert_eq!(scene.logged_deliveries().await, ["not_sent"]);
    assert_eq!(scene.arrivals(), 0);

    scene.bring_upstream_back();
    retry_until_sent(&agent, &hold).await.assert_paid();
    assert_eq!(scene.settled_hold(&hold).await["state"], "done");
    assert_ne!(agent.call().await.hold(), hold);
    assert_eq!(scene.arrivals(), 1);
}
test_doors!(the_approval_is_kept_and_the_retry_runs_once:
    ProxyHttp1, ProxyHttp2, Route, RouteResume, Tunnel, WebSocket,
    McpHttp, McpHttpResume, McpStdio, McpStdioResume);

async fn an_approved_call_gives_back_what_it_charged(door: Door) {
    let budget = r#"@id("once") @budget("1") @window("1h") forbid (principal, action, resource);"#;
    let scene = Scene::start(door, holding().policy(budget)).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    scene.take_upstream_down().await;
    assert!(!agent.retry(&hold).await.is_paid());

    scene.bring_upstream_back();
    retry_until_sent(&agent, &hold).await.assert_paid();
    scene.settled_hold(&hold).await;
    assert_eq!(agent.call().await.refused_as("denied")["rule"], "once");
    assert_eq!(scene.arrivals(), 1);
}
test_doors!(an_approved_call_gives_back_what_it_charged:
    ProxyHttp1, RouteResume, Tunnel, WebSocket, McpHttp, McpStdioResume);

async fn a_freeze_during_the_attempt_ends_the_approval(door: Door) {
    let scene = Scene::start(door, holding().config("limits.tls = '80s'")).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    scene.stall_handshakes();
    let before = scene.contacts();
    let freeze = async {
        eventually("a handshake", async || (scene.contacts() > before).then_some(())).await;
        scene.gate.cli(&["freeze", "run-1"]).await.ok();
    };
    let (answer, ()) = tokio::join!(agent.retry(&hold), freeze);

    assert_eq!(scene.arrivals(), 0);
    assert_eq!(scene.settled_hold(&hold).await["state"], "expired");
    assert_eq!(scene.logged_deliveries().await, ["not_sent"]);
    assert_eq!(answer.refused_as("frozen")["delivery"], "not_sent");
}
test_doors!(a_freeze_during_the_attempt_ends_the_approval:
    ProxyHttp1, ProxyHttp2, RouteResume, WebSocket, McpHttp, McpStdioResume);

#[tokio::test]
async fn a_subscription_that_never_left_keeps_its_approval() {
    let hold_it = r#"@id("ask") @approval("approvers")
        forbid (principal, action == Action::"subscribe_resource", resource);"#;
    let scene = Scene::start(Door::McpHttp, permitting().policy(hold_it)).await;
    let agent = scene.agent().await;
    let rpc = agent.rpc().speaking(Era::Modern).await;
    let filter = json!({"notifications": {"resourceSubscriptions": ["bank://a"]}});
    let held = rpc.request("subscriptions/listen", filter.clone()).await;
    let hold = held["error"]["data"]["hold"].as_str().unwrap();
    scene.gate.approve(hold).await;
    scene.take_upstream_down().await;
    let failed = rpc.request("subscriptions/listen", filter).await;
    assert_eq!(failed["error"]["data"]["delivery"], "not_sent", "{failed}");
    assert_eq!(agent.hold_status(hold).await["state"], "approved");
    assert!(scene.messages_of("subscriptions/listen").is_empty());
}
