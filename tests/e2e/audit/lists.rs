//! Lists of addresses are content.

use sha2::{Digest, Sha256};

use super::{assert_has, permitting};
use crate::harness::{Gate, Upstream};

const ADDRESS: &str = "marker.person@customer.test";
const LIST: &str = "policies/lists/customers.txt";

async fn stored_rules(gate: &Gate) -> Vec<Vec<u8>> {
    let query = sqlx::query_scalar("SELECT files FROM snapshots");
    query.fetch_all(&mut gate.database().connect().await).await.unwrap()
}

async fn assert_not_in_clear(gate: &Gate) {
    let files = ["tollhouse.db", "tollhouse.db-wal"].map(|name| gate.path(".tollhouse").join(name));
    let files = files.into_iter().filter_map(|file| std::fs::read(file).ok());
    for bytes in stored_rules(gate).await.into_iter().chain(files) {
        assert!(memchr::memmem::find(&bytes, ADDRESS.as_bytes()).is_none());
    }
}

/// All the rules of an actor's decisions, after checking the bundle that has them.
async fn bundle(gate: &Gate, actor: &str) -> String {
    let bundle = gate.cli(&["audit", "export", "--actor", actor, "--all-rules"]).await.ok();
    gate.write("bundle", &bundle);
    let key = gate.cli(&["audit", "key"]).await.ok();
    gate.cli(&["audit", "verify", "bundle", "--key", &key]).await.ok();
    bundle
}

async fn call_as(gate: &Gate, api: &Upstream, agent: &str) {
    assert_eq!(gate.agent(agent).await.get(api.url("/")).send().await.unwrap().status(), 200);
}

async fn erase(gate: &Gate, actor: &str) {
    gate.cli(&["audit", "erase", "--actor", actor, "--yes"]).await.ok();
}

#[tokio::test]
async fn a_list_is_encrypted_and_goes_with_the_last_decision_that_needs_it() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).file(LIST, ADDRESS).start().await;
    call_as(&gate, &api, "a").await;
    call_as(&gate, &api, "b").await;
    gate.outcomes(2).await;
    assert_not_in_clear(&gate).await;
    gate.reload(LIST, "\n").await;

    erase(&gate, "a-1").await;
    assert_has(&bundle(&gate, "b-1").await, &[ADDRESS]);
    erase(&gate, "b-1").await;
    let erased = bundle(&gate, "b-1").await;
    assert!(erased.contains("rules_without_lists") && !erased.contains(ADDRESS), "{erased}");
    assert_has(&gate.cli(&["audit", "show", "--actor", "b-1", "--full"]).await.ok(), &["permit"]);
}

#[tokio::test]
async fn a_list_that_is_in_force_is_stored_again_with_the_next_decision() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).file(LIST, ADDRESS).start().await;
    call_as(&gate, &api, "a").await;
    gate.outcomes(1).await;
    erase(&gate, "a-1").await;
    assert!(!bundle(&gate, "a-1").await.contains(ADDRESS));
    call_as(&gate, &api, "b").await;
    assert_has(&bundle(&gate, "b-1").await, &[ADDRESS]);
}

#[tokio::test]
async fn rules_that_an_older_release_stored_in_clear_are_encrypted() {
    let mut gate = Gate::new().config("audit.keep_content = '90d'").start().await;
    gate.stop().await;
    let settings = r#""settings":{"effects":[],"body":1,"json_depth":1}"#;
    let clear = format!(r#"{{"files":{{"lists/a.txt":"{ADDRESS}"}},{settings}}}"#);
    let hash = hex::encode(Sha256::digest(&clear));
    let insert = sqlx::query("INSERT INTO snapshots VALUES ($1, $2)");
    let mut db = gate.database().connect().await;
    insert.bind(&hash).bind(clear.as_bytes()).execute(&mut db).await.unwrap();
    sqlx::Connection::close(db).await.unwrap();

    gate.start_again().await;
    assert_not_in_clear(&gate).await;
    gate.cli(&["audit", "prune"]).await.ok();
    let admin = gate.records("admin").await;
    assert!(admin.iter().any(|done| done["action"] == "erase_lists" && done["target"] == hash));
}
