//! Labels and budgets.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::Path;
use axum::routing::get;
use futures::StreamExt;
use futures::future::join_all;
use serde_json::json;

use super::*;
use crate::harness::{PERMIT_ALL, eventually, server_tls};
use crate::mcp::{Era, Mock, Rpc, pinned};

const REFUNDS: &str = r#"
    @id("refunds") @budget("100") @sum("args.amount") @window("24h")
    forbid (principal, action == Action::"POST", resource);"#;

fn refund(agent: &reqwest::Client, api: &Upstream, amount: u32) -> RequestBuilder {
    agent.post(api.url("/refunds")).json(&json!({ "amount": amount }))
}

async fn actor(gate: &Gate, agent: &str, id: &str) -> reqwest::Client {
    gate.proxied(&gate.token(agent, id).await).build().unwrap()
}

#[tokio::test]
async fn fifty_parallel_refunds_of_30_against_100_let_three_through() {
    let (mut gate, api) = guarding(&format!("{PERMIT_ALL}{REFUNDS}")).await;
    let replica = gate.replica().start().await;
    let actors = [actor(&gate, "clerk", "first").await, actor(&replica, "clerk", "second").await];
    let statuses = join_all((0..50).map(|n| status(refund(&actors[n % 2], &api, 30)))).await;
    let count = |wanted| statuses.iter().filter(|status| **status == wanted).count();
    assert_eq!((count(200), count(403), api.seen().len()), (3, 47, 3));
    assert_eq!(verdicts(&gate).await.len(), 50);

    gate.kill();
    gate.start_again().await;
    let fresh = actor(&gate, "clerk", "third").await;
    let problem = refusal(refund(&fresh, &api, 11), 403).await;
    assert_says(problem["reason"].as_str().unwrap(), &["budget of 100", "90 used"]);
    assert_eq!(status(refund(&fresh, &api, 10)).await, 200);
    assert_eq!(status(refund(&gate.agent("other").await, &api, 100)).await, 200);
}

#[tokio::test]
async fn approved_calls_count_and_cannot_race_past_a_budget() {
    let hold = r#"@approval("approvers") forbid (principal, action, resource);"#;
    let (gate, api) = guarding(&format!("{PERMIT_ALL}{REFUNDS}{hold}")).await;
    let (agent, amounts) = (gate.agent("clerk").await, [60, 61, 62, 63]);
    for amount in amounts {
        gate.approve(refusal(refund(&agent, &api, amount), 428).await["hold"].as_str().unwrap())
            .await;
    }
    let mut statuses = join_all(amounts.map(|amount| status(refund(&agent, &api, amount)))).await;
    statuses.sort_unstable();
    assert_eq!((statuses, api.seen().len()), (vec![200, 403, 403, 403], 1));
}

#[tokio::test]
async fn a_count_is_kept_for_each_actor_and_leaves_its_window() {
    let (gate, api) = guarding(&format!(
        r#"{PERMIT_ALL}
        @id("daily") @budget("1") @window("24h") @per("actor") @approval("approvers")
        forbid (principal, action == Action::"PUT", resource);
        @id("brief") @budget("1") @window("1s") forbid (principal, action == Action::"GET", resource);"#
    ))
    .await;
    let (first, second) = (actor(&gate, "a", "first").await, actor(&gate, "a", "second").await);
    assert_eq!(status(first.put(api.url("/"))).await, 200);
    assert_eq!(status(second.put(api.url("/"))).await, 200);
    let problem = refusal(first.put(api.url("/")), 428).await;
    assert_eq!(api.seen().len(), 2);
    gate.approve(problem["hold"].as_str().unwrap()).await;
    assert_eq!(status(first.put(api.url("/"))).await, 200);

    for wanted in [403, 200] {
        let turned = async || (status(first.get(api.url("/"))).await == wanted).then_some(());
        eventually("the budget to fill, and then to empty", turned).await;
    }
}

#[tokio::test]
async fn a_label_earned_over_mcp_stops_an_http_call_even_after_a_crash() {
    let (api, bank) = (Upstream::tls("api.test").await, Mock::new(Era::Legacy).await);
    let setup = bank.behind(Gate::new()).upstream(&api).policy(PERMIT_ALL).policy(
        r#"@label("private") permit (principal, action == Action::"bank/read", resource);
           @id("no-leak") forbid (principal, action, resource is Host) when { context.history.contains("private") };"#,
    );
    let mut gate = pinned(setup).await;
    assert_eq!(status(gate.agent("coder").await.get(api.url("/"))).await, 200);
    Rpc::new(&gate, Era::Legacy).await.call("read", json!({})).await;
    assert_eq!(bank.calls().len(), 1);
    gate.kill();
    gate.start_again().await;
    let problem = refusal(gate.agent("coder").await.get(api.url("/")), 403).await;
    assert_eq!((problem["rule"].as_str(), api.seen().len()), (Some("no-leak"), 1));
    assert_eq!(status(actor(&gate, "coder", "coder-2").await.get(api.url("/"))).await, 200);
    let explained =
        gate.cli(&["policy", "explain", problem["record"].as_str().unwrap()]).await.ok();
    assert_says(&explained, &["Labels   private", "deny, by no-leak"]);
}

const BYTES: &str = r#"
    @id("rows") @budget("1 MB") @sum("response_bytes") @window("1h") @per("actor")
    forbid (principal, action in [Action::"GET", Action::"bank/read"], resource);"#;

#[tokio::test]
async fn five_hundred_rows_pass_and_ten_million_are_cut() {
    let rows = async |Path(count): Path<usize>| {
        let hundreds =
            (0..count / 100).map(|_| Ok::<_, Infallible>("1,name,a@b.test,42\r\n".repeat(100)));
        Body::from_stream(futures::stream::iter(hundreds))
    };
    let app = axum::Router::new().route("/{count}", get(rows));
    let db = Upstream::serve("db.test", Some(server_tls("db.test")), app).await;
    let gate = Gate::new().policy(PERMIT_ALL).policy(BYTES).upstream(&db).start().await;
    let agent = gate.agent("analyst").await;
    let small = agent.get(db.url("/500")).send().await.unwrap().text().await.unwrap();
    assert_eq!(small.lines().count(), 500);

    let (mut large, mut received) = (agent.get(db.url("/10000000")).send().await.unwrap(), 0);
    while let Ok(chunk) = large.chunk().await {
        received += chunk.expect("a cut must not look like the end").len();
    }
    assert!(received + small.len() <= 1_000_000, "{received}");
    let outcomes = gate.outcomes(2).await;
    assert_eq!(
        (&outcomes[0]["ending"], &outcomes[1]["ending"]),
        (&json!("completed"), &json!("aborted"))
    );
    assert!(outcomes[1]["bytes"].as_u64().unwrap() > 500_000, "{}", outcomes[1]["bytes"]);
    assert_says(&gate.cli(&["audit", "show"]).await.ok(), &["its reply was cut"]);
    assert_eq!(refusal(agent.get(db.url("/100")), 403).await["rule"], "rows");
    assert_eq!(db.seen().len(), 2);
}

#[tokio::test]
async fn a_tool_result_over_a_byte_budget_is_withheld() {
    let bank = Mock::new(Era::Legacy).await;
    let gate = pinned(bank.behind(Gate::new()).policy(PERMIT_ALL).policy(BYTES)).await;
    let (agent, note) =
        (Rpc::new(&gate, Era::Legacy).await, json!({ "note": "x".repeat(600_000) }));
    assert!(agent.call("read", note.clone()).await.to_string().len() > 600_000);
    let second = agent.call("read", note).await.to_string();
    assert!(second.len() < 2000 && second.contains("its reply was cut"), "{second:.2000}");
}

#[tokio::test]
async fn a_paused_stream_cannot_spend_what_it_was_charged_in_an_earlier_window() {
    let resume = std::sync::Arc::new(tokio::sync::Notify::new());
    let waiting = resume.clone();
    let paused = async move || {
        let pieces = futures::stream::iter([64_000, 100, 0, 10_000]).then(move |length| {
            let waiting = waiting.clone();
            async move {
                match length {
                    0 => waiting.notified().await,
                    _ => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
                }
                Ok::<_, Infallible>("\n".repeat(length))
            }
        });
        Body::from_stream(pieces)
    };
    let app = axum::Router::new().route("/paused", get(paused));
    let app = app.route("/whole", get(async || "\n".repeat(99_000)));
    let db = Upstream::serve("db.test", Some(server_tls("db.test")), app).await;
    let budget = BYTES.replace("1 MB", "100 kB").replace("1h", "8s");
    let gate = Gate::new().policy(PERMIT_ALL).policy(&budget).upstream(&db).start().await;
    let agent = gate.agent("analyst").await;
    let (mut stream, mut received) = (agent.get(db.url("/paused")).send().await.unwrap(), 0);
    while received < 64_100 {
        received += stream.chunk().await.unwrap().unwrap().len();
    }
    tokio::time::sleep(std::time::Duration::from_millis(8500)).await;
    assert_eq!(
        agent.get(db.url("/whole")).send().await.unwrap().text().await.unwrap().len(),
        99_000
    );
    resume.notify_one();
    assert!(stream.bytes().await.is_err());
}
