//! An approval releases one exact call, for one actor, at most once.

mod once;
mod outage;
mod revision;

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};

use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Setup, Upstream, eventually, problem};

fn guarding(bank: &Upstream) -> Setup {
    Gate::new().policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE).upstream(bank)
}

fn pay(agent: &Client, amount: u32) -> RequestBuilder {
    agent.post("https://bank.test/pay").json(&json!({ "amount": amount }))
}

async fn refused(call: RequestBuilder, status: u16) -> Value {
    problem(call.send().await.unwrap(), status).await
}

/// Makes a call that must be held, and returns the hold's id.
async fn held(call: RequestBuilder) -> String {
    refused(call, 428).await["hold"].as_str().unwrap().to_owned()
}

async fn reaches(gate: &Gate, hold: &str, state: &str) {
    eventually(state, async || {
        let changes = gate.records("hold").await;
        changes
            .iter()
            .any(|change| change["hold"] == hold && change["state"] == state)
            .then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_call_approved_while_it_waits_simply_proceeds() {
    let bank = Upstream::tls("bank.test").await;
    let gate = guarding(&bank).config("approval.wait = '80s'").start().await;
    let call = tokio::spawn(pay(&gate.agent("payer").await, 10).send());
    let hold = eventually("the hold", async || gate.pending().await.pop()).await;
    bank.assert_untouched();

    gate.approve(hold["id"].as_str().unwrap()).await;
    let reply = call.await.unwrap().unwrap().text().await.unwrap();
    assert_eq!(reply, "ok POST /pay\n{\"amount\":10}");
    assert_eq!(bank.seen().len(), 1);
}

#[tokio::test]
async fn a_pending_reply_says_what_to_do_and_an_identical_call_joins_the_hold() {
    let bank = Upstream::tls("bank.test").await;
    let gate = guarding(&bank).start().await;
    let agent = gate.agent("payer").await;

    let response = pay(&agent, 10).send().await.unwrap();
    assert!(response.headers().contains_key("retry-after"));
    let pending = problem(response, 428).await;
    assert_eq!(pending["rule"], "hold-irreversible");
    assert_eq!(pending["reason"], "This cannot be undone.");
    assert!(pending["detail"].as_str().unwrap().contains("Not executed: awaiting approval"));
    assert_eq!(gate.records("decision").await[0]["id"], pending["record"]);

    assert_eq!(held(pay(&agent, 10)).await, pending["hold"]);
    assert_eq!(gate.pending().await.len(), 1);
    bank.assert_untouched();
}

#[tokio::test]
async fn a_rejection_stands_with_its_reason() {
    let bank = Upstream::tls("bank.test").await;
    let gate = guarding(&bank).start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 10)).await;
    gate.cli(&["approvals", "reject", &hold, "--reason", "Wrong account."]).await.ok();

    for _ in 0..2 {
        let rejected = refused(pay(&agent, 10), 403).await;
        assert_eq!(
            (&rejected["code"], &rejected["reason"]),
            (&json!("rejected"), &json!("Wrong account."))
        );
    }
    assert!(gate.cli(&["approvals", "approve", &hold]).await.failed().contains("rejected"));
    bank.assert_untouched();
}

#[tokio::test]
async fn a_late_approval_runs_nothing() {
    let bank = Upstream::tls("bank.test").await;
    let gate = guarding(&bank).config("approval.expire = '1s'").start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 10)).await;
    reaches(&gate, &hold, "expired").await;

    assert!(gate.cli(&["approvals", "approve", &hold]).await.failed().contains("expired"));
    assert!(gate.cli(&["approvals", "approve", "h-none"]).await.failed().contains("no hold"));
    assert_ne!(held(pay(&agent, 10)).await, hold);
    bank.assert_untouched();
}

#[tokio::test]
async fn an_unclaimed_approval_lapses() {
    let bank = Upstream::tls("bank.test").await;
    let mut gate = guarding(&bank).start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 10)).await;
    gate.configure("approval.lapse = '1s'");
    gate.approve(&hold).await;
    reaches(&gate, &hold, "expired").await;

    assert_ne!(held(pay(&agent, 10)).await, hold);
    bank.assert_untouched();
}

#[tokio::test]
async fn pending_holds_are_capped_for_each_actor_and_agent() {
    let bank = Upstream::tls("bank.test").await;
    let limits = "limits = { holds_per_actor = 2, holds_per_agent = 3 }";
    let gate = guarding(&bank).config(limits).start().await;
    let first = gate.agent("payer").await;
    let second = gate.proxied(&gate.token("payer", "payer-2").await).build().unwrap();
    let names = async |call, limit| {
        assert!(refused(call, 429).await["reason"].as_str().unwrap().contains(limit));
    };

    let hold = held(pay(&first, 1)).await;
    held(pay(&first, 2)).await;
    names(pay(&first, 3), "limits.holds_per_actor").await;
    assert_eq!(held(pay(&first, 1)).await, hold);
    held(pay(&second, 1)).await;
    names(pay(&second, 2), "limits.holds_per_agent").await;
    held(pay(&gate.agent("other").await, 1)).await;
    bank.assert_untouched();
}
