//! `policy allow` and `policy unused`.

use serde_json::json;

use super::*;
use crate::harness::HOLD_IRREVERSIBLE;
use crate::mcp::{Era, Mock, Rpc, pinned};

async fn last_decision(gate: &Gate) -> String {
    gate.records("decision").await.pop().unwrap()["id"].as_str().unwrap().into()
}

/// Waits until the gateway has taken up what a command wrote.
async fn reloaded(gate: &Gate) {
    gate.reload("policies/later.cedar", "").await;
}

#[tokio::test]
async fn a_denial_becomes_the_narrowest_permit_and_only_on_confirmation() {
    let (gate, api) = guarding(HOLD_IRREVERSIBLE).await;
    let (coder, other) = (gate.agent("coder").await, gate.agent("other").await);
    assert_eq!(status(coder.get(api.url("/users/7?view=short"))).await, 403);
    let record = last_decision(&gate).await;

    let shown = gate.cli(&["policy", "allow", &record]).await.failed();
    assert_says(&shown, &["/users/7", "also covers", "Newly allowed", "Nothing was written"]);
    assert!(!gate.path("policies/allowed.cedar").exists());

    assert_says(&gate.cli(&["policy", "allow", &record, "--yes"]).await.ok(), &["run at once"]);
    assert_says(&gate.cli(&["policy", "test"]).await.ok(), &["1 passed"]);
    gate.cli(&["policy", "check", "--strict"]).await.ok();
    reloaded(&gate).await;
    for request in [
        other.get(api.url("/users/7?view=short")),
        coder.get(api.url("/users/8?view=short")),
        coder.get(api.url("/users/7?view=keys")),
        coder.get(api.url("/users/7/keys?view=short")),
        coder.delete(api.url("/users/7?view=short")),
    ] {
        assert_eq!(status(request).await, 403);
    }
    api.assert_untouched();
    let deletion = last_decision(&gate).await;
    assert_eq!(status(coder.get(api.url("/users/7?view=short"))).await, 200);
    assert_says(&gate.cli(&["policy", "allow", &record, "--yes"]).await.failed(), &["already"]);

    // A permit gets around no approval.
    assert_says(&gate.cli(&["policy", "allow", &deletion, "--yes"]).await.ok(), &["be held"]);
    assert_says(&gate.cli(&["policy", "test"]).await.ok(), &["2 passed"]);
}

#[tokio::test]
async fn what_an_agent_sent_stays_text_in_its_permit_and_no_forbid_is_lifted() {
    let (gate, api) = guarding(
        r#"@id("no-admin") forbid (principal, action, resource) when { context.path like "/admin*" };"#,
    )
    .await;
    let coder = gate.agent("coder").await;
    status(coder.get(api.url("/admin"))).await;
    let refused = gate.cli(&["policy", "allow", &last_decision(&gate).await, "--yes"]).await;
    assert_says(&refused.failed(), &["forbidden by no-admin"]);

    let breakout = "\" || true }; permit (principal, action, resource); //\n\u{1b}[2J";
    status(coder.post(api.url("/a*")).json(&json!({ breakout: breakout, "b": "*" }))).await;
    let shown = gate.cli(&["policy", "allow", &last_decision(&gate).await, "--yes"]).await.ok();
    assert!(!shown.contains('\u{1b}'));
    assert_says(&gate.cli(&["policy", "check"]).await.ok(), &["2 rules"]);
    reloaded(&gate).await;
    assert_eq!(status(coder.post(api.url("/ab")).json(&json!({ "b": "*" }))).await, 403);
    api.assert_untouched();
}

#[tokio::test]
async fn what_no_call_needed_is_listed_and_left_out_of_the_draft() {
    let (api, bank) = (Upstream::tls("api.test").await, Mock::new(Era::Legacy).await);
    let setup = bank.behind(Gate::new()).upstream(&api).policy(
        r#"@id("reads") permit (principal, action == Action::"GET", resource == Host::"api.test");
        // Nobody does this.
        @id("deletes") permit (principal, action == Action::"DELETE", resource == Host::"api.test");
        @id("tools") permit (principal, action in Action::"mcp", resource);"#,
    );
    let key = |host| {
        format!("[[credential]]\nhost = '{host}'\nheader = 'x-key'\nvalue = 'key-for-{host}'\n")
    };
    let gate = pinned(setup.config(&(key("api.test") + &key("idle.test")))).await;
    assert_says(&gate.cli(&["policy", "unused"]).await.failed(), &["no call was allowed"]);
    status(gate.agent("coder").await.get(api.url("/"))).await;
    Rpc::new(&gate, Era::Legacy).await.call("read", json!({})).await;

    gate.write("policies/tests.toml", "[[case]]\nrequest = 'DELETE https://api.test/'\nexpect = 'allow'\n[[case]]\nrequest = 'GET https://api.test/'\nexpect = 'allow'");
    let unused = gate.cli(&["policy", "unused", "--json", "--out", "tighter"]).await.json();
    let of = |kind: &str| Vec::from_iter(unused.iter().filter(|it| it["kind"] == kind));
    assert_eq!(Vec::from_iter(of("permit").iter().map(|it| &it["id"])), ["deletes"]);
    assert!(of("tool").iter().any(|it| it["id"] == "bank/write"), "{unused:?}");
    assert!(of("tool").iter().all(|it| it["id"] != "bank/read"));
    assert_eq!(Vec::from_iter(of("credential").iter().map(|it| &it["where"])), ["idle.test"]);

    assert_says(&gate.cli(&["policy", "test", "--policies", "tighter"]).await.ok(), &["1 passed"]);
    let diff = gate.cli(&["policy", "diff", "policies", "tighter"]).await.ok();
    assert_says(&diff, &["Newly denied: DELETE on api.test", "bank/write", "Nothing is wider"]);
    assert!(!diff.contains("GET on") && !diff.contains("bank/read"), "{diff}");
    let draft = std::fs::read_to_string(gate.path("tighter/test.cedar")).unwrap();
    assert!(!draft.contains("Nobody"), "{draft}");
}
