//! Searching and following the log, and the record that reading leaves.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{assert_has, id, permitting, post, show};
use crate::console::Account;
use crate::harness::{PATIENCE, Upstream, problem};

const RULES: &str = r#"
@id("no-put") forbid (principal, action == Action::"PUT", resource);
@id("ask") @approval("approvers") forbid (principal, action == Action::"DELETE", resource);"#;

#[tokio::test]
async fn each_filter_finds_its_records_and_no_others() {
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    zipped.write_all(br#"{"customer": "Zo\u00eb"}"#).unwrap();
    let zipped = zipped.finish().unwrap();
    let headers = [("content-type", "application/json"), ("content-encoding", "gzip")];
    let app = axum::Router::new().fallback(async move || (headers, zipped));
    let (api, crm) =
        (Upstream::plain("api.test").await, Upstream::serve("crm.test", None, app).await);
    let gate = permitting(&api).upstream(&crm).policy(RULES).start().await;
    let token =
        gate.token_with(&["--agent", "clerk", "--actor", "clerk-1", "--for", "Owner"]).await;
    let (clerk, coder) = (gate.proxied(&token).build().unwrap(), gate.agent("coder").await);
    post(&clerk, crm.url("/find?q=blue%20widget"), "x").await;
    gate.outcomes(1).await;
    problem(coder.put(api.url("/x")).send().await.unwrap(), 403).await;
    let held = problem(coder.delete(api.url("/y")).send().await.unwrap(), 428).await;
    gate.approve(held["hold"].as_str().unwrap()).await;

    let denied = show(&gate, &["--rule", "no-put"]).await.remove(0);
    let time = denied["time"].as_str().unwrap();
    for (filter, expected) in [
        (&["--agent", "clerk"][..], "POST outcome"),
        (&["--person", "owner"], "POST outcome"),
        (&["--actor", "coder-1", "--kind", "decision"], "PUT DELETE"),
        (&["--host", "API.test."], "PUT DELETE"),
        (&["--verdict", "Deny"], "PUT"),
        (&["--rule", "ask"], "DELETE vote"),
        (&["--approver", "host"], "vote"),
        (&["--approver", "host", "--verdict", "hold", "--host", "api.test"], "vote"),
        (&["--approver", "host", "--host", "crm.test"], ""),
        (&["--kind", "decision", "--since", time], "PUT DELETE"),
        (&["--kind", "decision", "--until", time], "POST"),
        (&["--kind", "decision", "--since", "2h", "--until", "2999-01-01"], "POST PUT DELETE"),
        (&["--text", "Blue Widget"], "POST"),
        (&["--text", "ZOË", "--host", "crm.test"], "outcome"),
        (&["--text", "zoë", "--host", "api.test"], ""),
    ] {
        let name = |r: &Value| r["action"].as_str().or(r["kind"].as_str()).unwrap().to_owned();
        let found: Vec<_> = show(&gate, filter).await.iter().map(name).collect();
        assert_eq!(found.join(" "), expected, "{filter:?}");
    }
    let said = gate.cli(&["audit", "show", "--since", "yesterday"]).await;
    assert_has(&said.stderr, &["is not a time such as"]);
}

#[tokio::test]
async fn following_prints_each_record_once_and_records_one_reading() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).start().await;
    let agent = gate.agent("coder").await;
    post(&agent, api.url("/0"), "x").await;
    let mut follow = gate.command(&["audit", "show", "--follow", "--kind", "decision"]);
    let mut follow = follow.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follow.stdout.take().unwrap()).lines();
    for call in 0..3 {
        let line = tokio::time::timeout(PATIENCE, lines.next_line()).await.unwrap();
        assert_has(&line.unwrap().unwrap(), &[&format!("POST http://api.test/{call}")]);
        post(&agent, api.url(&format!("/{}", call + 1)), "x").await;
    }
    gate.cli(&["audit", "verify"]).await.ok();
    gate.cli(&["replay", "--all"]).await.ok();
    let readings = show(&gate, &["--kind", "admin", "--no-content"]).await;
    assert_eq!(readings.len(), 1, "{readings:?}");
    assert_eq!([&readings[0]["action"], &readings[0]["by"]], ["read_content", "host"]);
}

#[tokio::test]
async fn only_an_auditor_reads_in_the_console_and_an_agents_text_stays_text() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).start().await;
    let agent = gate.agent("coder").await;
    post(&agent, api.url("/"), "<script>x</script>\u{1b}[2J").await;

    let record = format!("/audit/records/{}", id(&gate.outcomes(1).await[0]));
    let pages = ["/audit?text=script", "/audit/actors/coder-1", &record];
    let approver = Account::add(&gate, "first-approver", &["approver"], &["approvers"]).await;
    let approver = approver.session(&gate).await;
    for page in pages.into_iter().chain(["/audit/replay"]) {
        assert_eq!(approver.get(page).await.status(), 403);
    }
    let auditor =
        Account::add(&gate, "first-auditor", &["auditor"], &[]).await.session(&gate).await;
    for page in pages {
        let html = auditor.page(page).await;
        assert!(html.contains("coder-1") && !html.contains("<script>x"), "{html}");
    }
    let readings = show(&gate, &["--kind", "admin"]).await;
    let readings =
        readings.iter().filter(|r| r["by"] == "first-auditor" && r["action"] == "read_content");
    assert_eq!(Vec::from_iter(readings.map(|r| &r["target"])), ["*", "coder-1", "coder-1"]);

    assert_eq!(auditor.get("/audit?since=soon").await.status(), 400);
    assert_eq!(auditor.get("/audit/actors/nobody").await.status(), 404);
    let printed = gate.cli(&["audit", "show", "--full"]).await.ok();
    assert!(printed.contains("</script><U+001B>[2J") && !printed.contains('\u{1b}'));
}
