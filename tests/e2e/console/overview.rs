//! The overview's figures, against what was really sent.

use serde_json::json;

use super::{Account, held, holding};
use crate::harness::{Upstream, client, eventually};
use crate::mcp::{Era, Mock, Rpc, pinned};

#[tokio::test]
async fn figures_leave_out_shadow_verdicts_handshakes_and_retries_and_survive_erasure() {
    let (api, mock) = (Upstream::tls("api.test").await, Mock::named("bank", Era::Legacy).await);
    let setup = mock
        .behind(holding(&api))
        .policy(r#"forbid (principal, action == Action::"PUT", resource);"#);
    let shadow = r#"permit (principal, action == Action::"PUT", resource);"#;
    let gate = pinned(setup.file("policies/shadow/other.cedar", shadow)).await;
    Rpc::merged(&gate, "reader-1").await.call("bank__read", json!({})).await;
    let nameless = client(&[]).build().unwrap().post(gate.url("/mcp")).json(&json!({}));
    assert_eq!(nameless.send().await.unwrap().status(), 401);
    let agent = gate.agent("coder").await;
    assert_eq!(agent.get(api.url("/")).send().await.unwrap().status(), 200);
    assert_eq!(agent.put(api.url("/")).send().await.unwrap().status(), 403);
    let (approved, rejected) =
        (held(agent.delete(api.url("/a"))).await, held(agent.delete(api.url("/b"))).await);
    held(agent.delete(api.url("/a"))).await;
    gate.approve(&approved).await;
    gate.cli(&["approvals", "reject", &rejected]).await.ok();
    agent
        .delete(api.url("/a"))
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
        .bytes()
        .await
        .unwrap();
    gate.cli(&["freeze", "coder-1"]).await.ok();
    assert!(!agent.get(api.url("/")).send().await.unwrap().status().is_success());
    assert!(gate.records("decision").await.iter().any(|it| it["shadow"]["verdict"] == "allow"));

    let web = Account::add(&gate, "admin", &["admin"], &[]).await.session(&gate).await;
    eventually("the refusal's record", async || {
        gate.records("refused").await.into_iter().find(|it| it["code"] == "frozen")
    })
    .await;
    for _ in 0..2 {
        let page = web.page("/overview").await;
        for figure in ["2 allowed", "2 held", "2 denied", "2 of 6 calls", "1 of 2 decisions"] {
            assert!(page.contains(figure), "{figure}: {page}");
        }
        gate.cli(&["audit", "erase", "--actor", "coder-1", "--yes"]).await.ok();
    }
}
