//! When `limits.drain` runs out, each open call is recorded and then the log is sealed.

use rustix::process::Signal;

use super::agent::Answer;
use super::scene::{Behaviour, Scene, holding, permitting};
use super::{Door, test_doors};
use crate::harness::{Gate, log_of};

const SHORT_DRAIN: &str = "limits.drain = '1s'";

async fn count_logs(gate: &Gate) -> i64 {
    gate.database().count("SELECT COUNT(*) FROM logs").await
}

/// Waits for the gateway to exit. Its own log must then hold each outcome and end with the seal.
async fn assert_stops_in_order(gate: &mut Gate, logs_before: i64) {
    gate.stop().await;
    assert_eq!(count_logs(gate).await, logs_before, "a log was started during the shutdown");
    let mut records = gate.cli(&["audit", "show", "--json", "--no-content"]).await.json();
    let decision = records.iter().find(|record| record["kind"] == "decision").unwrap().clone();
    records.retain(|record| log_of(record) == log_of(&decision));
    for call in records.iter().filter(|record| record["disposition"] == "forwarded") {
        assert!(records.iter().any(|record| record["call"] == call["id"]), "no outcome: {call}");
    }
    assert!(records.iter().any(|record| record["kind"] == "sealed"), "the log is not sealed");
}

async fn an_open_reply_is_recorded_as_far_as_it_came(door: Door) {
    let mut scene = Scene::start(door, permitting().config(SHORT_DRAIN)).await;
    scene.upstream_will(Behaviour::NeverFinish);
    let agent = scene.agent().await;
    let logs = count_logs(&scene.gate).await;
    let shut_down = async {
        agent.is_halfway().await;
        scene.gate.signal(Signal::TERM);
    };
    tokio::join!(agent.call(), shut_down);
    assert_stops_in_order(&mut scene.gate, logs).await;

    scene.assert_reply_so_far_is_logged().await;
}
test_doors!(an_open_reply_is_recorded_as_far_as_it_came:
    ProxyHttp1, ProxyHttp2, Route, Tunnel, WebSocket, McpHttp, McpStdio);

async fn an_approved_call_with_no_answer_yet_is_unknown(door: Door) {
    let mut scene = Scene::start(door, holding().config(SHORT_DRAIN)).await;
    scene.upstream_will(Behaviour::StaySilent);
    let agent = scene.agent().await;
    let hold = scene.approved(&agent).await;
    let logs = count_logs(&scene.gate).await;
    let shut_down = async {
        scene.call_arrives().await;
        scene.gate.signal(Signal::TERM);
    };
    let (answer, ()) = tokio::join!(agent.retry(&hold), shut_down);
    assert_stops_in_order(&mut scene.gate, logs).await;

    assert_eq!(scene.logged_deliveries().await, ["unknown"]);
    assert_eq!(scene.settled_hold(&hold).await["state"], "unknown");
    // The connection may close before a refusal is written.
    if let Answer::Refused(refusal) = answer {
        refusal.assert_warns("unknown");
    }
}
test_doors!(an_approved_call_with_no_answer_yet_is_unknown:
    ProxyHttp1, ProxyHttp2, RouteResume, WebSocket, McpHttp, McpStdioResume);
