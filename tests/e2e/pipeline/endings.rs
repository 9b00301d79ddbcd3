//! Once a call may have left, the agent, the approver and the log are told the same about it.

use futures::future::join_all;
use serde_json::json;

use super::scene::{Behaviour, Scene, holding, permitting};
use super::{Door, test_doors};
use crate::harness::Database;
use crate::mcp::mock::typed;
use crate::operations::postgres::{Postgres, Wire};

async fn an_answered_call_is_done_and_its_approval_is_spent(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    assert_eq!(scene.arrivals(), 0);
    agent.retry(&hold).await.assert_paid();

    assert_eq!(scene.settled_hold(&hold).await["state"], "done");
    assert_eq!(scene.logged_deliveries().await, ["sent"]);
    assert_ne!(agent.call().await.hold(), hold);
    assert_eq!(scene.arrivals(), 1);
}
test_doors!(an_answered_call_is_done_and_its_approval_is_spent:
    ProxyHttp1, ProxyHttp2, Route, RouteResume, Tunnel, WebSocket,
    McpHttp, McpHttpResume, McpStdio, McpStdioResume);

async fn a_call_whose_upstream_hangs_up_unanswered_is_unknown(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    scene.upstream_will(Behaviour::StaySilent);
    let hang_up = async {
        scene.call_arrives().await;
        scene.take_upstream_down().await;
    };
    let (answer, ()) = tokio::join!(agent.retry(&hold), hang_up);

    assert_eq!(scene.settled_hold(&hold).await["state"], "unknown");
    assert_eq!(scene.logged_deliveries().await, ["unknown"]);
    scene.bring_upstream_back();
    assert!(!agent.retry(&hold).await.is_paid());
    assert_eq!(scene.arrivals(), 1);
    answer.refusal().assert_warns("unknown");
}
test_doors!(a_call_whose_upstream_hangs_up_unanswered_is_unknown:
    ProxyHttp1, ProxyHttp2, Route, RouteResume, WebSocket,
    McpHttp, McpHttpResume, McpStdio, McpStdioResume);

async fn a_call_frozen_before_any_answer_is_unknown(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    scene.upstream_will(Behaviour::StaySilent);
    let freeze = async {
        scene.call_arrives().await;
        scene.gate.cli(&["freeze", "run-1"]).await.ok();
    };
    let (answer, ()) = tokio::join!(agent.retry(&hold), freeze);

    assert_eq!(scene.settled_hold(&hold).await["state"], "unknown");
    assert_eq!(scene.logged_deliveries().await, ["unknown"]);
    let refusal = answer.refusal();
    assert_eq!(refusal.facts["code"], "frozen");
    // A tool's refusal is a result, which has no status of its own.
    assert!(door.is_mcp() || refusal.status == 403, "{refusal:?}");
    refusal.assert_warns("unknown");
}
test_doors!(a_call_frozen_before_any_answer_is_unknown:
    ProxyHttp1, ProxyHttp2, Route, RouteResume, WebSocket,
    McpHttp, McpHttpResume, McpStdio, McpStdioResume);

async fn a_call_frozen_during_its_reply_was_sent(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    scene.upstream_will(Behaviour::NeverFinish);
    let freeze = async {
        agent.is_halfway().await;
        scene.gate.cli(&["freeze", "run-1"]).await.ok();
    };
    tokio::join!(agent.retry(&hold), freeze);

    assert_eq!(scene.settled_hold(&hold).await["state"], "done");
    scene.assert_reply_so_far_is_logged().await;
}
test_doors!(a_call_frozen_during_its_reply_was_sent:
    ProxyHttp1, ProxyHttp2, RouteResume, Tunnel, WebSocket);

async fn a_server_that_has_lost_its_session_was_sent_the_call(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    let error =
        json!({"jsonrpc": "2.0", "id": null, "error": {"code": -32001, "message": "Gone."}});
    scene.mock().on("tools/call", move |_| Some(typed(404, "application/json", error.to_string())));
    let answer = agent.retry(&hold).await;

    assert_eq!(scene.settled_hold(&hold).await["state"], "done");
    assert_eq!(scene.logged_deliveries().await, ["sent"]);
    assert_eq!(scene.arrivals(), 1);
    answer.refusal().assert_warns("sent");
}
test_doors!(a_server_that_has_lost_its_session_was_sent_the_call: McpHttp, McpHttpResume);

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_call_that_is_upstream_when_the_store_is_lost_is_unknown() {
    use Door::{McpHttp, McpStdio, ProxyHttp1, ProxyHttp2, Route, WebSocket};

    let postgres = Postgres::start("").await;
    let mut scenes = Vec::new();
    for door in [ProxyHttp1, ProxyHttp2, Route, WebSocket, McpHttp, McpStdio] {
        Database { url: postgres.url.clone() }.execute(&format!("CREATE SCHEMA {door:?}")).await;
        let url = format!("{}?options=-csearch_path%3D{door:?}", postgres.wired_url);
        let setup = permitting().config("limits.commit = '10s'").on_database(&url);
        let scene = Scene::start(door, setup).await;
        scene.upstream_will(Behaviour::StaySilent);
        scenes.push(scene);
    }
    let calls = join_all(scenes.iter().map(async |scene| scene.agent().await.call().await));
    let lose_the_store = async {
        join_all(scenes.iter().map(Scene::call_arrives)).await;
        postgres.wire.send_replace(Wire::Cut);
    };
    let (answers, ()) = tokio::join!(calls, lose_the_store);

    postgres.wire.send_replace(Wire::Sound);
    for (scene, answer) in scenes.iter().zip(answers) {
        println!("{:?}", scene.door);
        answer.refusal().assert_warns("unknown");
        assert_eq!(scene.logged_deliveries().await, ["unknown"]);
        assert_eq!(scene.arrivals(), 1);
    }
}
