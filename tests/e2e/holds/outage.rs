//! No record, no service.

use sqlx::{AnyConnection, Connection};

use super::{guarding, held, pay, refused};
use crate::harness::{Gate, Upstream, eventually};

/// Takes the lock that every commit needs, until the connection closes.
async fn stall(gate: &Gate) -> AnyConnection {
    let lock = match gate.database().is_postgres() {
        true => "BEGIN; LOCK TABLE segments IN EXCLUSIVE MODE",
        false => "BEGIN IMMEDIATE",
    };
    let mut connection = gate.database().connect().await;
    sqlx::raw_sql(lock).execute(&mut connection).await.unwrap();
    connection
}

async fn readiness(gate: &Gate) -> u16 {
    let client = crate::harness::client(&[]).build().unwrap();
    client.get(format!("http://{}/readyz", gate.console())).send().await.unwrap().status().into()
}

/// Every kind of call gets 503 while `outage` lasts, and all is well again after `repair`.
async fn fails_closed<T>(outage: impl AsyncFnOnce(&Gate) -> T, repair: impl AsyncFnOnce(&Gate, T)) {
    let bank = Upstream::tls("bank.test").await;
    let gate = guarding(&bank).config("limits.commit = '6s'").start().await;
    let agent = gate.agent("payer").await;
    gate.approve(&held(pay(&agent, 10)).await).await;

    let broken = outage(&gate).await;
    let calls = [agent.get(bank.url("/balance")), pay(&agent, 10), pay(&agent, 20)];
    for refusal in futures::future::join_all(calls.map(|call| refused(call, 503))).await {
        assert_eq!(refusal["code"], "unavailable");
    }
    eventually("readiness to fail", async || (readiness(&gate).await == 503).then_some(())).await;
    bank.assert_untouched();

    repair(&gate, broken).await;
    eventually("recovery", async || (readiness(&gate).await == 200).then_some(())).await;
    assert_eq!(agent.get(bank.url("/balance")).send().await.unwrap().status(), 200);
    assert_eq!(pay(&agent, 10).send().await.unwrap().status(), 200);
    assert_eq!(bank.seen().len(), 2);
}

#[tokio::test]
async fn a_stalled_store_stops_every_call_until_it_is_back() {
    fails_closed(stall, async |_, lock| lock.close().await.unwrap()).await;
}

#[tokio::test]
async fn a_store_that_refuses_writes_stops_every_call_until_it_is_back() {
    fails_closed(
        async |gate| gate.database().rename_table("logs", "elsewhere").await,
        async |gate, ()| gate.database().rename_table("elsewhere", "logs").await,
    )
    .await;
}

#[tokio::test]
async fn a_stalled_store_does_not_hold_up_the_same_actor_in_another_schema() {
    let bank = Upstream::tls("bank.test").await;
    let (stalled, other) = (guarding(&bank).start().await, guarding(&bank).start().await);
    if !stalled.database().is_postgres() {
        return;
    }
    let (waits, goes_on) = (stalled.agent("payer").await, other.agent("payer").await);
    let lock = stall(&stalled).await;
    let meanwhile = async {
        let actor_locks = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'advisory' AND application_name = current_schema()";
        let is_locked = async || (stalled.database().count(actor_locks).await > 0).then_some(());
        eventually("the actor's lock", is_locked).await;
        held(pay(&goes_on, 10)).await;
        lock.close().await.unwrap();
    };
    tokio::join!(held(pay(&waits, 10)), meanwhile);
    bank.assert_untouched();
}
