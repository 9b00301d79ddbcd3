//! Replicas, and stopping them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use futures::future::join_all;

use super::routing_to;
use crate::harness::{Setup, Upstream, eventually, problem};

#[tokio::test]
async fn a_call_is_held_on_one_replica_approved_on_a_second_and_run_on_a_third() {
    let bank = Upstream::plain("bank.test").await;
    let first = routing_to(&bank).with_database().await;
    let gates = join_all([first.replica(), first.replica(), first].map(Setup::start)).await;
    let agent = gates[0].direct(&gates[0].token("payer", "payer-1").await);
    let pay = async |replica: usize| {
        agent.post(gates[replica].url("/route/bank/pay")).send().await.unwrap()
    };

    let pending = problem(pay(0).await, 428).await;
    gates[1].approve(pending["hold"].as_str().unwrap()).await;
    assert_eq!(pay(2).await.status(), 200);

    gates[0].cli(&["freeze", "payer-1"]).await.ok();
    eventually("the freeze to spread", async || (pay(1).await.status() == 403).then_some(())).await;
    assert_eq!(bank.seen().len(), 1);
}

#[tokio::test]
async fn a_rolling_restart_fails_no_call() {
    let bank = Upstream::plain("bank.test").await;
    let first = routing_to(&bank).config("limits.drain = '60s'").with_database().await;
    let mut gates = join_all([first.replica(), first].map(Setup::start)).await;
    let urls: Vec<_> = gates.iter().map(|gate| gate.url("/route/bank/")).collect();
    let agent = gates[0].direct(&gates[0].token("reader", "reader-1").await);
    let (done, answered) = (AtomicBool::new(false), AtomicUsize::new(0));

    let load = async |worker: usize| {
        for (n, url) in urls.iter().cycle().enumerate().take_while(|_| !done.load(Relaxed)) {
            // Half of the workers keep their connections, and half make a new one each time.
            let connection = if worker.is_multiple_of(2) { "keep-alive" } else { "close" };
            match agent.get(url).header("connection", connection).send().await {
                Ok(reply) => assert_eq!(reply.text().await.unwrap(), "ok GET /"),
                Err(error) if error.is_connect() => continue,
                Err(error) => panic!("call {n} of worker {worker} failed: {error:?}"),
            }
            answered.fetch_add(1, Relaxed);
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    let roll = async {
        for replica in [0, 1, 0, 1] {
            let before = answered.load(Relaxed);
            eventually("traffic", async || (answered.load(Relaxed) > before + 40).then_some(()))
                .await;
            gates[replica].stop().await;
            assert!(!gates[replica].stderr().contains("limits.drain"), "the drain timed out");
            gates[replica].start_again().await;
        }
        done.store(true, Relaxed);
    };
    tokio::join!(join_all((0..6).map(load)), roll);
    assert_eq!(bank.seen().len(), answered.load(Relaxed));
}
