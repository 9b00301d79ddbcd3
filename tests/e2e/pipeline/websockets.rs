//! An upgrade is a GET too, and an approved one belongs to the connection that is waiting.

use http::Method;

use super::Door;
use super::agent::Agent;
use super::scene::{Scene, holding, permitting};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, Setup, eventually};

async fn start(setup: Setup) -> Scene {
    Scene::start(Door::WebSocket, setup).await
}

/// A client of the same gateway that makes plain requests.
async fn plain_client(scene: &Scene) -> Agent<'_> {
    Agent::new(&scene.gate, Door::ProxyHttp1, scene.agent().await.token)
}

#[track_caller]
fn assert_one_handshake_with_one_key(scene: &Scene) {
    let seen = scene.api().seen();
    assert_eq!(seen.len(), 1);
    assert_eq!(seen[0].headers.get_all("sec-websocket-key").iter().count(), 1, "{seen:?}");
}

// The client draws a new key for each attempt, and fails unless the server's answer fits it.
#[tokio::test]
async fn a_repeated_upgrade_carries_its_own_key() {
    let scene = start(holding()).await;
    let agent = scene.agent().await;
    scene.approved(&agent).await;
    let answer = agent.call().await;
    assert_one_handshake_with_one_key(&scene);
    answer.assert_paid();
}

#[tokio::test]
async fn an_upgrade_approved_while_it_waits_carries_its_own_key() {
    let scene = start(holding().config("approval.wait = '80s'")).await;
    let agent = scene.agent().await;
    let approve = async {
        let hold = eventually("a hold", async || scene.gate.pending().await.pop()).await;
        scene.gate.approve(hold["id"].as_str().unwrap()).await;
    };
    let (answer, ()) = tokio::join!(agent.call(), approve);
    assert_one_handshake_with_one_key(&scene);
    answer.assert_paid();
}

#[tokio::test]
async fn a_permit_for_http_allows_no_upgrade() {
    let rule = r#"@id("web") permit (principal, action in Action::"http", resource);"#;
    let scene = start(Gate::new().policy(rule)).await;
    scene.agent().await.call().await.refused_as("denied");
    scene.api().assert_untouched();
    let client = plain_client(&scene).await;
    client.send(client.request(Method::GET, "/pay")).await.assert_paid();
}

#[tokio::test]
async fn a_permit_for_websockets_allows_an_upgrade_and_no_plain_get() {
    let rule = r#"@id("sockets") permit (principal, action == Action::"websocket", resource);"#;
    let scene = start(Gate::new().policy(rule)).await;
    let client = plain_client(&scene).await;
    client.send(client.request(Method::GET, "/pay")).await.refused_as("denied");
    scene.api().assert_untouched();
    scene.agent().await.call().await.assert_paid();
}

#[tokio::test]
async fn a_forbid_on_the_get_stops_the_upgrade() {
    for action in [r#"action == Action::"GET""#, r#"action in Action::"http""#] {
        let rule = format!(
            r#"@id("no-admin") forbid (principal, {action}, resource)
               when {{ context.path like "/admin*" }};"#
        );
        let scene = start(permitting().policy(&rule)).await;
        let agent = scene.agent().await;
        assert_eq!(agent.websocket("/admin").await.refused_as("denied")["rule"], "no-admin");
        scene.api().assert_untouched();
        agent.websocket("/chat").await.assert_paid();
    }
}

#[tokio::test]
async fn a_forbidden_upgrade_is_not_offered_for_approval() {
    let rule = r#"@id("no-reads") forbid (principal, action == Action::"GET", resource);"#;
    let scene = start(permitting().policy(rule).policy(HOLD_IRREVERSIBLE)).await;
    assert_eq!(scene.agent().await.call().await.refused_as("denied")["rule"], "no-reads");
    assert!(scene.gate.pending().await.is_empty());
    scene.api().assert_untouched();
}

#[tokio::test]
async fn a_hold_on_the_get_holds_the_upgrade() {
    let rule = r#"@id("ask") @approval("approvers")
                  forbid (principal, action == Action::"GET", resource);"#;
    let scene = start(permitting().policy(rule)).await;
    let agent = scene.agent().await;
    scene.approved(&agent).await;
    scene.api().assert_untouched();
    agent.call().await.assert_paid();
}

#[tokio::test]
async fn a_label_on_the_get_marks_the_actor_that_upgrades() {
    let rules = r#"
        @id("staff") @label("private") permit (principal, action == Action::"GET", resource)
        when { context.path == "/staff" };
        @id("keep-in") forbid (principal, action == Action::"POST", resource)
        when { context.history.contains("private") };"#;
    let scene = start(permitting().policy(rules)).await;
    let client = plain_client(&scene).await;
    client.call().await.assert_paid();
    scene.agent().await.websocket("/staff").await.assert_paid();
    assert_eq!(client.call().await.refused_as("denied")["rule"], "keep-in");
    assert_eq!(scene.arrivals(), 2);
}

#[tokio::test]
async fn a_budget_on_the_get_counts_each_upgrade_once() {
    // The first rule matches only the GET. The second matches the upgrade as well.
    for action in [r#"action == Action::"GET""#, "action"] {
        let rule = format!(
            r#"@id("twice") @budget("2") @window("1h") forbid (principal, {action}, resource);"#
        );
        let scene = start(permitting().policy(&rule)).await;
        let agent = scene.agent().await;
        agent.call().await.assert_paid();
        agent.call().await.assert_paid();
        assert_eq!(agent.call().await.refused_as("denied")["rule"], "twice");
        assert_eq!(scene.arrivals(), 2);
    }
}
