//! Records for other systems.

use serde_json::Value;

use super::{assert_has, permitting, post};
use crate::harness::{Upstream, problem};

#[tokio::test]
async fn a_cursor_gives_each_record_once_across_logs() {
    let api = Upstream::plain("api.test").await;
    let mut gate = permitting(&api).start().await;
    let export = ["audit", "export", "--format", "jsonl", "--cursor", "at", "--output", "out"];
    for _ in 0..2 {
        post(&gate.agent("coder").await, api.url("/"), "private words").await;
        gate.cli(&export).await.ok();
        gate.stop().await;
        gate.start_again().await;
    }
    gate.stop().await;
    gate.cli(&export).await.ok();
    gate.cli(&export).await.ok();
    let all = gate.cli(&["audit", "show", "--json", "--no-content"]).await.ok();
    let exported = std::fs::read_to_string(gate.path("out")).unwrap();
    let sorted = |text: &str| {
        let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
        lines.sort();
        lines
    };
    assert_eq!(sorted(&exported), sorted(&all));
    assert!(!exported.contains("private words"));
    let with_content = gate.cli(&["audit", "export", "--format", "jsonl", "--content"]).await.ok();
    assert_has(&with_content, &["private words"]);
    gate.cli(&["audit", "export", "--format", "csv", "--output", "out"]).await.failed();
    assert_eq!(std::fs::read_to_string(gate.path("out")).unwrap(), exported);
}

#[tokio::test]
async fn ocsf_keeps_decision_and_outcome_apart_and_csv_holds_no_formula() {
    let api = Upstream::plain("api.test").await;
    let no_put = r#"@id("no-put") forbid (principal, action == Action::"PUT", resource);"#;
    let gate = permitting(&api).policy(no_put).start().await;
    let actor = r#"=SUM(1,"2")"#;
    let agent = gate.proxied(&gate.token("coder", actor).await).build().unwrap();
    problem(agent.put(api.url("/")).send().await.unwrap(), 403).await;
    post(&agent, api.url("/"), "x").await;
    gate.outcomes(1).await;

    let events = gate.cli(&["audit", "export", "--format", "ocsf", "--actor", actor]).await.json();
    let brief = |event: &Value| {
        ["type_uid", "action_id", "disposition_id", "status_id"].map(|name| event[name].as_u64())
    };
    let expected = [
        [Some(400_207), Some(2), Some(2), None],
        [Some(400_206), Some(1), Some(1), None],
        [Some(600_399), None, None, Some(1)],
    ];
    assert_eq!(Vec::from_iter(events.iter().map(brief)), expected);
    assert_eq!(events[0]["policy"]["name"], "no-put");
    assert_eq!(events[2]["metadata"]["correlation_uid"], events[1]["metadata"]["uid"]);

    let sheet = gate.cli(&["audit", "export", "--format", "csv", "--verdict", "deny"]).await.ok();
    let mut sheet = csv::Reader::from_reader(sheet.as_bytes());
    let rows: Vec<std::collections::HashMap<String, String>> =
        sheet.deserialize().map(Result::unwrap).collect();
    assert_eq!(rows.len(), 1);
    assert_eq!([&rows[0]["actor"], &rows[0]["rules"]], [&format!("'{actor}"), "no-put"]);
}

#[tokio::test]
async fn a_cursor_does_not_pass_records_that_are_too_new_for_the_filter() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).start().await;
    post(&gate.agent("coder").await, api.url("/"), "").await;
    let export = ["audit", "export", "--format", "jsonl", "--cursor", "at", "--kind", "decision"];
    assert_eq!(gate.cli(&[&export[..], &["--until", "1h"]].concat()).await.ok(), "");
    assert_eq!(gate.cli(&export).await.json().len(), 1);
}
