//! A store that goes back in time: by a restore, by a failover, or by vanishing.

use super::keeping::HOLD_DELETE;
use super::{assert_has, permitting};
use crate::harness::{Gate, Setup, Upstream, eventually, problem, run, tools};
use crate::operations::postgres::Postgres;

const STORE_FILES: [&str; 3] = ["tollhouse.db", "tollhouse.db-wal", "tollhouse.db-shm"];

fn holding(api: &Upstream) -> Setup {
    permitting(api).policy(HOLD_DELETE)
}

async fn delete(gate: &Gate, api: &Upstream) -> reqwest::Response {
    gate.agent("coder").await.delete(api.url("/x")).send().await.unwrap()
}

async fn approve_a_call(gate: &Gate, api: &Upstream) {
    let held = problem(delete(gate, api).await, 428).await;
    gate.approve(held["hold"].as_str().unwrap()).await;
}

async fn postgres_tool(gate: &Gate, program: &str, args: &[&str]) {
    let mut command = tools::clean(program);
    command.current_dir(gate.folder()).args(["--dbname", &gate.database().url]).args(args);
    run(&mut command).await.ok();
}

async fn back_up(gate: &Gate) {
    if gate.database().is_postgres() {
        let schema = gate.database().url.rsplit('=').next().unwrap();
        postgres_tool(gate, "pg_dump", &["-Fc", "--schema", schema, "--file", "backup"]).await;
    } else {
        gate.cli(&["audit", "backup", "backup"]).await.ok();
    }
}

fn remove_embedded_store(gate: &Gate) {
    for name in STORE_FILES {
        let _ = std::fs::remove_file(gate.path(".tollhouse").join(name));
    }
}

/// Puts the backup back with no command of the gateway's.
async fn put_back(gate: &Gate) {
    if gate.database().is_postgres() {
        postgres_tool(gate, "pg_restore", &["--clean", "--single-transaction", "backup"]).await;
    } else {
        remove_embedded_store(gate);
        std::fs::copy(gate.path("backup"), gate.path(".tollhouse/tollhouse.db")).unwrap();
    }
}

/// A stopped gateway, whose one approval was spent after its backup.
async fn spent_after_backup(api: &Upstream) -> Gate {
    let mut gate = holding(api).config("audit.keep_content = '90d'").start().await;
    approve_a_call(&gate, api).await;
    back_up(&gate).await;
    assert_eq!(delete(&gate, api).await.status(), 200);
    gate.stop().await;
    gate
}

async fn admin_actions(gate: &Gate) -> Vec<String> {
    let records = gate.records("admin").await;
    records.iter().map(|record| record["action"].as_str().unwrap().to_owned()).collect()
}

/// Everything waits for the operator, and the approval is gone for good.
async fn assert_recovers_from_loss(gate: &Gate, api: &Upstream, action: &str) {
    let answer = eventually("the store to answer", async || {
        Some(delete(gate, api).await).filter(|answer| answer.status() != 503)
    });
    assert_ne!(answer.await.status(), 200);
    let read = gate.agent("coder").await.get(api.url("/")).send().await.unwrap();
    assert_eq!(problem(read, 403).await["code"], "frozen");
    assert_eq!(admin_actions(gate).await.iter().filter(|done| *done == action).count(), 1);
    assert!(gate.records("hold").await.iter().any(|it| it["voided_by"] == "restore"));
    assert_erasure_waits(gate).await;
    gate.cli(&["thaw", "--all"]).await.ok();
    let thawed = async || Some(delete(gate, api).await).filter(|answer| answer.status() != 403);
    problem(eventually("the thaw to be read", thawed).await, 428).await;
    assert_eq!(api.seen().len(), 1);
}

async fn assert_erasure_waits(gate: &Gate) {
    let erase = ["audit", "erase", "--actor", "coder-1", "--yes"];
    for command in [&erase[..], &["audit", "prune"]] {
        assert_has(&gate.cli(command).await.failed(), &["legal-hold confirm"]);
    }
    gate.cli(&["audit", "legal-hold", "confirm"]).await.ok();
    gate.cli(&["audit", "prune"]).await.ok();
}

#[tokio::test]
async fn the_restore_command_voids_approvals_and_lost_records_are_named() {
    let api = Upstream::plain("api.test").await;
    let mut gate = spent_after_backup(&api).await;
    // The key that signs the last checkpoints is lost too.
    gate.cli(&["audit", "key", "--rotate"]).await.ok();
    gate.write("kept", gate.cli(&["audit", "checkpoint"]).await.ok());
    if gate.database().is_postgres() {
        put_back(&gate).await;
        assert_has(&gate.cli(&["audit", "restore"]).await.ok(), &["voided: 1", "thaw --all"]);
    } else {
        assert_has(&gate.cli(&["audit", "backup", "backup"]).await.failed(), &["already exists"]);
        assert_has(&gate.cli(&["audit", "restore", "backup"]).await.failed(), &["in the way"]);
        remove_embedded_store(&gate);
        gate.write("empty", "");
        assert_has(&gate.cli(&["audit", "restore", "empty"]).await.failed(), &["not a backup"]);
        let restored = gate.cli(&["audit", "restore", "backup"]).await.ok();
        assert_has(&restored, &["voided: 1", "thaw --all"]);
    }
    gate.start_again().await;
    assert_recovers_from_loss(&gate, &api, "restore").await;
    let lost = gate.cli(&["audit", "verify", "--checkpoint", "kept"]).await.failed();
    assert_has(
        &lost,
        &["are missing, says an exported checkpoint", "an exported checkpoint names it"],
    );
}

#[tokio::test]
async fn a_restore_is_noticed_with_nothing_but_the_root_secret() {
    let api = Upstream::plain("api.test").await;
    let mut gate = spent_after_backup(&api).await;
    put_back(&gate).await;
    std::fs::remove_dir_all(gate.path(".tollhouse/last-commit")).unwrap();
    gate.start_again().await;
    assert_recovers_from_loss(&gate, &api, "restore").await;
    assert_has(&gate.stderr(), &["restored from a backup", "thaw --all"]);
}

#[tokio::test]
async fn an_old_copy_of_the_embedded_stores_file_is_noticed() {
    let api = Upstream::plain("api.test").await;
    let setup = holding(&api).config("audit.keep_content = '90d'");
    let mut gate = setup.on_embedded_store().start().await;
    approve_a_call(&gate, &api).await;
    gate.stop().await;
    let read = |name| Some((name, std::fs::read(gate.path(".tollhouse").join(name)).ok()?));
    let copy = Vec::from_iter(STORE_FILES.into_iter().filter_map(read));
    gate.start_again().await;
    assert_eq!(delete(&gate, &api).await.status(), 200);
    gate.stop().await;
    remove_embedded_store(&gate);
    for (name, bytes) in copy {
        gate.write(&format!(".tollhouse/{name}"), bytes);
    }
    gate.start_again().await;
    assert_recovers_from_loss(&gate, &api, "commits_lost").await;
    gate.stop().await;
    gate.start_again().await;
    problem(delete(&gate, &api).await, 428).await;
}

#[tokio::test]
async fn a_store_that_has_vanished_is_not_made_anew() {
    let mut gate = Gate::new().start().await;
    gate.stop().await;
    if gate.database().is_postgres() {
        let schema = gate.database().url.rsplit('=').next().unwrap();
        let wipe = format!("DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}");
        gate.database().execute(&wipe).await;
    } else {
        remove_embedded_store(&gate);
    }
    assert_has(&gate.cli(&["serve"]).await.failed(), &["gone", "last-commit"]);
    std::fs::remove_dir_all(gate.path(".tollhouse/last-commit")).unwrap();
    assert_has(&gate.cli(&["audit", "verify"]).await.failed(), &["no store"]);
    gate.start_again().await;
}

async fn on_postgres(api: &Upstream) -> (Postgres, Gate) {
    let postgres = Postgres::start("").await;
    let setup = holding(api).config("audit.keep_content = '90d'").on_database(&postgres.url);
    (postgres, setup.start().await)
}

#[tokio::test]
async fn a_running_gateway_notices_the_promotion_of_a_standby_that_lagged() {
    let api = Upstream::plain("api.test").await;
    let (mut postgres, mut gate) = on_postgres(&api).await;
    approve_a_call(&gate, &api).await;
    postgres.copy_to_standby().await;
    assert_eq!(delete(&gate, &api).await.status(), 200);
    postgres.fail_over().await;
    assert_recovers_from_loss(&gate, &api, "commits_lost").await;
    gate.stop().await;
}

#[tokio::test]
async fn a_failover_that_shows_no_loss_voids_approvals_and_stops_no_other_call() {
    let api = Upstream::plain("api.test").await;
    let (mut postgres, mut gate) = on_postgres(&api).await;
    approve_a_call(&gate, &api).await;
    postgres.copy_to_standby().await;
    postgres.fail_over().await;
    let answer = eventually("the store to answer", async || {
        Some(delete(&gate, &api).await).filter(|answer| answer.status() != 503)
    });
    problem(answer.await, 428).await;
    api.assert_untouched();
    assert_eq!(gate.agent("coder").await.get(api.url("/")).send().await.unwrap().status(), 200);
    assert!(admin_actions(&gate).await.contains(&"failover".into()));
    assert_erasure_waits(&gate).await;
    gate.stop().await;
}

#[tokio::test]
async fn a_lost_freeze_is_noticed_by_a_gateway_that_takes_no_calls() {
    let api = Upstream::plain("api.test").await;
    let (mut postgres, mut gate) = on_postgres(&api).await;
    postgres.copy_to_standby().await;
    gate.cli(&["freeze", "coder-1"]).await.ok();
    postgres.fail_over().await;
    let frozen = "SELECT count(*) FROM freezes WHERE scope = 'everything'";
    eventually("the freeze", async || (gate.database().count(frozen).await == 1).then_some(()))
        .await;
    gate.stop().await;
}

#[tokio::test]
async fn a_restore_drill_from_the_same_state_folder_does_not_stop_the_gateway() {
    let api = Upstream::plain("api.test").await;
    let (postgres, mut gate) = on_postgres(&api).await;
    postgres_tool(&gate, "pg_dump", &["-Fc", "--file", "backup"]).await;
    gate.database().execute("CREATE DATABASE drill").await;
    let url = format!("{}/drill", postgres.url.rsplit_once('/').unwrap().0);
    run(tools::clean("pg_restore").args(["--dbname", &url]).arg(gate.path("backup"))).await.ok();
    let drill = gate.replica().on_database(&url);
    drill.cli(&["audit", "export", "--format", "jsonl", "--content"]).await.ok();
    assert_eq!(drill.database().count("SELECT count(*) FROM freezes").await, 1);
    approve_a_call(&gate, &api).await;
    assert_eq!(delete(&gate, &api).await.status(), 200);
    gate.stop().await;
}

/// A new pod, after a disk's snapshot was put back from before its approval was spent.
async fn after_snapshot(api: &Upstream, config: &str) -> (Postgres, Gate) {
    let mut postgres = Postgres::start("").await;
    let setup = holding(api).config("audit.keep_content = '90d'").config(config);
    let mut gate = setup.on_database(&postgres.url).start().await;
    approve_a_call(&gate, api).await;
    postgres.copy_to_standby().await;
    // The key that signs the last checkpoints is lost too.
    gate.cli(&["audit", "key", "--rotate"]).await.ok();
    assert_eq!(delete(&gate, api).await.status(), 200);
    gate.stop().await;
    postgres.put_copy_back().await;
    std::fs::remove_dir_all(gate.path(".tollhouse/last-commit")).unwrap();
    // The copy has this gateway as still running.
    gate.expect_damage();
    gate.start_again().await;
    (postgres, gate)
}

#[tokio::test]
async fn a_restart_that_no_gateway_saw_voids_approvals() {
    let api = Upstream::plain("api.test").await;
    let (_postgres, mut gate) = after_snapshot(&api, "").await;
    problem(delete(&gate, &api).await, 428).await;
    assert_eq!(api.seen().len(), 1);
    gate.stop().await;
}

#[tokio::test]
async fn the_checkpoint_file_shows_lost_commits() {
    let api = Upstream::plain("api.test").await;
    let (_postgres, mut gate) = after_snapshot(&api, "audit.checkpoint_file = 'checkpoints'").await;
    assert_recovers_from_loss(&gate, &api, "commits_lost").await;
    gate.stop().await;
    gate.start_again().await;
    problem(delete(&gate, &api).await, 428).await;
    gate.stop().await;
}

#[tokio::test]
async fn a_snapshot_does_not_reopen_an_approval_that_another_replica_spent() {
    let api = Upstream::plain("api.test").await;
    let (mut postgres, mut gate) = on_postgres(&api).await;
    gate.write("other/root.key", std::fs::read(gate.path(".tollhouse/root.key")).unwrap());
    approve_a_call(&gate, &api).await;
    let mut other = gate.replica().config("state = 'other'").start().await;
    postgres.copy_to_standby().await;
    assert_eq!(delete(&other, &api).await.status(), 200);
    other.kill();
    other.expect_damage();
    postgres.put_copy_back().await;
    let answer = eventually("the store to answer", async || {
        Some(delete(&gate, &api).await).filter(|answer| answer.status() != 503)
    });
    assert_ne!(answer.await.status(), 200);
    assert_eq!(api.seen().len(), 1);
    gate.expect_damage();
    gate.stop().await;
}
