//! What runs is what was approved, and it runs once.

use std::sync::Arc;

use axum::Router;
use futures::future::join_all;
use tokio::sync::Semaphore;

use super::{guarding, held, pay, reaches, refused};
use crate::harness::{Upstream, eventually, server_tls};

/// A bank that answers one payment for each permit that the test adds.
async fn slow_bank() -> (Upstream, Arc<Semaphore>) {
    let answers = Arc::new(Semaphore::new(0));
    let waiting = answers.clone();
    let app = Router::new().fallback(async move || {
        waiting.acquire().await.unwrap().forget();
        "receipt 1"
    });
    (Upstream::serve("bank.test", Some(server_tls("bank.test")), app).await, answers)
}

#[tokio::test]
async fn a_hold_survives_a_kill_and_twenty_retries_on_two_replicas_run_once() {
    let bank = Upstream::tls("bank.test").await;
    let mut gate = guarding(&bank).start().await;
    let hold = held(pay(&gate.agent("payer").await, 10)).await;
    gate.kill();
    gate.start_again().await;
    let replica = gate.replica().start().await;
    let agents = [gate.agent("payer").await, replica.agent("payer").await];
    assert_eq!(held(pay(&agents[1], 10)).await, hold);

    gate.approve(&hold).await;
    assert!(gate.cli(&["approvals", "approve", &hold]).await.failed().contains("approved"));
    assert_ne!(held(pay(&agents[0], 1000)).await, hold);
    let sibling = gate.proxied(&gate.token("payer", "payer-2").await).build().unwrap();
    assert_ne!(held(pay(&sibling, 10)).await, hold);
    bank.assert_untouched();

    let retries = join_all((0..20).map(|n| pay(&agents[n % 2], 10).send())).await;
    let (ran, waiting): (Vec<_>, Vec<_>) =
        retries.into_iter().map(Result::unwrap).partition(|reply| reply.status() == 200);
    assert_eq!((ran.len(), bank.seen().len()), (1, 1));
    assert_eq!(bank.seen()[0].body, br#"{"amount":10}"#);
    let mut new_holds = std::collections::HashSet::new();
    for reply in waiting {
        let pending = crate::harness::problem(reply, 428).await;
        assert!(pending["reason"].as_str().unwrap().contains("An identical call already ran"));
        new_holds.insert(pending["hold"].as_str().unwrap().to_owned());
    }
    assert!(new_holds.len() == 1 && !new_holds.contains(&hold), "{new_holds:?}");
}

#[tokio::test]
async fn the_stored_request_goes_upstream_and_not_the_retry() {
    let bank = Upstream::tls("bank.test").await;
    let gate = guarding(&bank).start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 10).header("x-request-id", "shown")).await;
    let shown = gate.cli(&["approvals", "show", &hold]).await.ok();
    assert!(shown.contains("shown") && shown.contains("amount"), "{shown}");
    gate.approve(&hold).await;

    assert_eq!(
        pay(&agent, 10).header("x-request-id", "swapped").send().await.unwrap().status(),
        200
    );
    assert_eq!(bank.seen()[0].headers["x-request-id"], "shown");
}

#[tokio::test]
async fn every_part_of_the_digest_makes_another_hold() {
    let bank = Upstream::tls("bank.test").await;
    let reads_header = r#"@id("no-root") forbid (principal, action in Action::"http", resource)
        when { context.headers has "x-user" && context.headers["x-user"] == "root" };"#;
    let gate = guarding(&bank).policy(reads_header).start().await;
    let agent = gate.agent("payer").await;
    let post = |path: &str| agent.post(bank.url(path)).body("a");
    gate.approve(&held(post("/pay")).await).await;

    let others = [
        agent.put(bank.url("/pay")).body("a"),
        post("/Pay"),
        post("/pay?x"),
        post("/pay").body("b"),
        post("/pay").header("content-type", "text/plain"),
        post("/pay").header("x-user", "other"),
    ];
    for other in others {
        held(other).await;
    }
    assert_eq!(gate.pending().await.len(), 6);
    bank.assert_untouched();
}

#[tokio::test]
async fn an_upload_is_the_same_call_under_a_new_boundary() {
    let bank = Upstream::tls("bank.test").await;
    let gate = guarding(&bank).start().await;
    let token = gate.token("payer", "payer-1").await;
    let upload = async |field| {
        let mut curl = gate.sandboxed("curl", &token);
        crate::harness::run(curl.args(["-s", "-F", field, "https://bank.test/pay"])).await.ok()
    };
    upload("amount=10").await;
    gate.approve(gate.pending().await[0]["id"].as_str().unwrap()).await;
    assert!(upload("amount=11").await.contains("awaiting approval"));
    bank.assert_untouched();
    assert!(upload("amount=10").await.starts_with("ok POST /pay"));
}

#[tokio::test]
async fn a_caller_that_left_gets_the_stored_result_once() {
    let (bank, answers) = slow_bank().await;
    let gate = guarding(&bank).start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 10)).await;
    gate.approve(&hold).await;

    let token = gate.token("payer", "payer-1").await;
    let mut curl = gate.sandboxed("curl", &token);
    curl.args(["-s", "--json", r#"{"amount":10}"#, "https://bank.test/pay"]);
    let mut curl = curl.spawn().unwrap();
    eventually("the payment", async || bank.seen().pop()).await;
    curl.kill().await.unwrap();
    // By the time that this is answered, the gateway has seen the earlier hang-up.
    held(pay(&agent, 99)).await;
    answers.add_permits(1);
    reaches(&gate, &hold, "done").await;

    assert_eq!(pay(&agent, 10).send().await.unwrap().text().await.unwrap(), "receipt 1");
    assert_ne!(held(pay(&agent, 10)).await, hold);
    assert_eq!(bank.seen().len(), 1);
}

#[tokio::test]
async fn a_call_whose_gateway_died_is_unknown_and_never_sent_again() {
    let (bank, _answers) = slow_bank().await;
    let mut gate = guarding(&bank).config("approval.lease = '2s'").start().await;
    let agent = gate.agent("payer").await;
    let hold = held(pay(&agent, 10)).await;
    gate.approve(&hold).await;
    let running = tokio::spawn(pay(&agent, 10).send());
    eventually("the payment", async || bank.seen().pop()).await;
    gate.kill();
    running.await.unwrap().unwrap_err();

    gate.start_again().await;
    reaches(&gate, &hold, "unknown").await;
    let again = refused(pay(&gate.agent("payer").await, 10), 428).await;
    assert_ne!(again["hold"], hold);
    assert!(again["reason"].as_str().unwrap().contains("already ran"));
    assert_eq!(bank.seen().len(), 1);
}
