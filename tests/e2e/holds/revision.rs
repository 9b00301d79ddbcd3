//! An approved call is decided again, under the rules of the moment that it runs.

use super::{guarding, held, pay, refused};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Upstream};

async fn approved(bank: &Upstream) -> (Gate, reqwest::Client, String) {
    let gate = guarding(bank).start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 10)).await;
    gate.approve(&hold).await;
    (gate, agent, hold)
}

#[tokio::test]
async fn a_new_forbid_beats_an_earlier_approval() {
    let bank = Upstream::tls("bank.test").await;
    let (gate, agent, _) = approved(&bank).await;
    gate.reload("policies/more.cedar", r#"@id("closed") forbid (principal, action, resource);"#)
        .await;
    assert_eq!(refused(pay(&agent, 10), 403).await["rule"], "closed");
    bank.assert_untouched();
}

#[tokio::test]
async fn a_raised_quorum_needs_another_person() {
    let bank = Upstream::tls("bank.test").await;
    let (gate, agent, hold) = approved(&bank).await;
    gate.reload("policies/test.cedar", &format!("{PERMIT_ALL} @quorum(\"2\") {HOLD_IRREVERSIBLE}"))
        .await;

    assert_eq!(held(pay(&agent, 10)).await, hold);
    assert!(gate.cli(&["approvals", "approve", &hold]).await.failed().contains("already approved"));
    assert_eq!(held(pay(&agent, 10)).await, hold);
    bank.assert_untouched();
}

#[tokio::test]
async fn a_new_approval_rule_needs_new_votes() {
    let bank = Upstream::tls("bank.test").await;
    let (gate, agent, hold) = approved(&bank).await;
    let rule = r#"@id("second-look") @approval("approvers") forbid (principal, action, resource);"#;
    gate.reload("policies/more.cedar", rule).await;
    assert_eq!(held(pay(&agent, 10)).await, hold);
    bank.assert_untouched();

    gate.approve(&hold).await;
    assert_eq!(pay(&agent, 10).send().await.unwrap().status(), 200);
    assert_eq!(bank.seen().len(), 1);
}

#[tokio::test]
async fn every_group_must_approve() {
    let bank = Upstream::tls("bank.test").await;
    let rule = r#"@id("large") @approval("finance") forbid (principal, action in Action::"http", resource)
        when { context.args has amount && context.args.amount > 100 };"#;
    let gate = guarding(&bank).policy(rule).start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 500)).await;
    gate.approve(&hold).await;
    assert_eq!(held(pay(&agent, 500)).await, hold);
    bank.assert_untouched();
}
