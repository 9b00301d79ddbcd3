//! Trying other rules on the past gives what a real gateway with those rules does.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{assert_has, id, permitting};
use crate::console::{Account, held};
use crate::harness::{Gate, PERMIT_ALL, Upstream};

fn approval(group: &str, above: u32) -> String {
    let condition = format!("context.args has amount && context.args.amount > {above}");
    format!(
        r#"@id("{group}") @approval("{group}") forbid (principal, action, resource) when {{ {condition} }};"#
    )
}

fn budget(limit: u32) -> String {
    format!(
        r#"@id("total") @budget("{limit}") @sum("args.amount") @window("1h") forbid (principal, action, resource);"#
    )
}

/// The verdict that each call first meets. A held one is retried, and then approved if it is to be.
async fn verdicts(gate: &Gate, api: &Upstream, calls: &[(u32, bool)]) -> Vec<&'static str> {
    let agent = gate.agent("coder").await;
    let mut verdicts = Vec::new();
    for (number, (amount, is_approved)) in calls.iter().enumerate() {
        let call =
            || agent.post(api.url(&format!("/pay/{number}"))).json(&json!({"amount": amount}));
        let answer = call().send().await.unwrap();
        let status = answer.status().as_u16();
        answer.bytes().await.unwrap();
        if status == 428 {
            let hold = held(call()).await;
            if *is_approved {
                gate.approve(&hold).await;
                call().send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
            }
        }
        verdicts.push(match status {
            200 => "allow",
            428 => "hold",
            _ => "deny",
        });
    }
    verdicts
}

#[tokio::test]
async fn seeded_runs_under_other_rules_match_a_real_gateway() {
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let api = Upstream::plain("api.test").await;
        let calls = Vec::from_iter((0..16).map(|_| (random.random_range(1..300), random.random())));
        // The log knows what people decided only of calls that were held, so the new rules hold fewer.
        let above = random.random_range(60..150);
        let limit = random.random_range(600..1200);
        let old_budget = if seed % 2 == 0 { budget(limit) } else { String::new() };
        let old = format!("{}\n{old_budget}", approval("approvers", above));
        let new = format!(
            "{}\n{}",
            approval("approvers", if seed % 2 == 0 { 300 } else { above + 100 }),
            budget(limit)
        );
        let (past, other) = (
            permitting(&api).policy(&old).start().await,
            permitting(&api).policy(&new).start().await,
        );
        let was = verdicts(&past, &api, &calls).await;
        let real = verdicts(&other, &api, &calls).await;
        assert_ne!(was, real, "seed {seed}");

        past.write("new/rules.cedar", format!("{PERMIT_ALL}\n{new}"));
        let said = past.cli(&["replay", "--all", "--json", "--policies", "new"]).await;
        assert_has(&said.stderr, &["Replayed 16 decisions"]);
        let mut tried = Vec::from_iter(was.iter().map(ToString::to_string));
        for line in said.stdout.lines() {
            let finding: serde_json::Value = serde_json::from_str(line).unwrap();
            let number: usize =
                finding["call"].as_str().unwrap().rsplit('/').next().unwrap().parse().unwrap();
            tried[number] = finding["now"].as_str().unwrap().into();
        }
        assert_eq!(tried, real, "seed {seed}: {calls:?}");
    }
}

#[tokio::test]
async fn a_budget_that_runs_out_while_calls_wait_stops_their_release() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).policy(&approval("approvers", 100)).start().await;
    let agent = gate.agent("coder").await;
    let pay = |path| agent.post(api.url(path)).json(&json!({"amount": 600}));
    let paths = ["/a", "/b", "/c"];
    for path in paths {
        gate.approve(&held(pay(path)).await).await;
    }
    for path in paths {
        pay(path).send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
    }
    gate.write(
        "new/rules.cedar",
        [PERMIT_ALL, &approval("approvers", 100), &budget(1000)].join("\n"),
    );
    let said = gate.cli(&["replay", "--all", "--policies", "new"]).await.failed();
    assert_has(&said, &["1 the same, 2 changed"]);
}

#[tokio::test]
async fn a_change_of_approvers_is_listed_and_a_rule_can_be_replaced() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).policy(&approval("approvers", 100)).start().await;
    verdicts(&gate, &api, &[(200, false), (50, false)]).await;
    let first = id(&gate.records("decision").await[0]).to_owned();
    gate.write(
        "new/rules.cedar",
        format!("{PERMIT_ALL}\n{}\n{}", approval("approvers", 100), approval("legal", 100)),
    );
    let said = gate.cli(&["replay", "--all", "--policies", "new"]).await.failed();
    let line = format!("{first}  coder-1  hold -> hold for 1 of approvers, 1 of legal");
    assert_has(&said, &[&line, "1 the same, 1 changed"]);

    let web = Account::add(&gate, "auditor", &["auditor"], &[]).await.session(&gate).await;
    for (actor, told) in [("coder-1", "1 the same, 1 changed"), ("codr-1", "No call matches")] {
        let form = [
            ("actor", actor),
            ("rules", "now"),
            ("added", &format!(r#"@reason("a/b") {}"#, approval("approvers", 10))),
        ];
        assert_has(&web.post("/audit/replay", &form).await.text().await.unwrap(), &[told]);
    }
}
