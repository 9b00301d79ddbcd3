//! The current binary opens what each release stored, and carries on from there.
//!
//! `tests/released/README.md` says what is in those stores.

use std::collections::HashSet;
use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use http::Method;
use serde::Deserialize;
use tollhouse::store::log::Source;

use crate::harness::{Gate, Setup, Upstream, problem, run, tools};

#[derive(Deserialize)]
struct Facts {
    root: String,
    key: String,
    records: Vec<String>,
}

fn gunzip(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(File::open(path).unwrap()).read_to_end(&mut bytes).unwrap();
    bytes
}

/// Puts a release's store and root secret where a new gateway will look for them.
async fn restore(setup: Setup, stored: &Path, facts: &Facts) -> Setup {
    setup.write(".tollhouse/root.key", &facts.root);
    for (path, mode) in [(".tollhouse", 0o700), (".tollhouse/root.key", 0o600)] {
        std::fs::set_permissions(setup.path(path), Permissions::from_mode(mode)).unwrap();
    }
    let Ok(server) = std::env::var("TOLLHOUSE_TEST_POSTGRES") else {
        for name in ["tollhouse.db", "tollhouse.db-wal"] {
            setup.write(&format!(".tollhouse/{name}"), gunzip(&stored.join(format!("{name}.gz"))));
        }
        return setup;
    };
    // A dump names the schema `public`, so it needs a whole database.
    let name = format!("released_{}", setup.agents().ip().to_string().replace('.', "_"));
    let url = format!("{}/{name}", server.rsplit_once('/').unwrap().0);
    setup.write("store.sql", gunzip(&stored.join("store.sql.gz")));
    run(tools::clean("psql").args([&server, "-c", &format!("CREATE DATABASE {name}")])).await.ok();
    let mut load = tools::clean("psql");
    load.args([&url, "-v", "ON_ERROR_STOP=1", "-f"]).arg(setup.path("store.sql"));
    run(&mut load).await.ok();
    setup.on_database(&url)
}

/// An operator checks and backs up before an upgrade, and must still be able to go back.
async fn commands_do_not_migrate(setup: &Setup) {
    setup.cli(&["policy", "check"]).await.ok();
    setup.cli(&["audit", "verify"]).await.ok();
    setup.cli(&["audit", "show", "--full"]).await.ok();
    setup.cli(&["audit", "export", "--actor", "clerk"]).await.ok();
    setup.cli(&["replay", "--all"]).await.ok();
    setup.cli(&["doctor"]).await;
    let refusal = setup.cli(&["approvals", "list"]).await.failed();
    assert!(refusal.contains("older release"), "{refusal}");
}

async fn the_log_is_whole(gate: &Gate, facts: &Facts) {
    let records = gate.cli(&["audit", "show", "--json", "--no-content"]).await.json();
    let ids: HashSet<_> = records.iter().map(|record| record["id"].as_str().unwrap()).collect();
    for id in &facts.records {
        assert!(ids.contains(id.as_str()), "the record {id} is gone");
    }
    let search = ["audit", "show", "--json", "--actor", "clerk", "--text", "ORD-48213"];
    assert!(!gate.cli(&search).await.json().is_empty(), "old content cannot be read");
    gate.cli(&["replay", "--actor", "clerk"]).await.ok();
    gate.cli(&["audit", "verify", "bundle.jsonl", "--key", &facts.key]).await.ok();
}

async fn old_calls_are_counted(gate: &Gate) {
    let said = gate.stderr();
    for job in ["migrating the log", "counting the log's calls"] {
        let done = regex::Regex::new(&format!(r"{job}: [\d,]+ of [\d,]+ records")).unwrap();
        assert!(done.is_match(&said), "{said}");
    }
    assert!(gate.database().count("SELECT count(*) FROM runs WHERE actor = 'clerk'").await > 0);
    let agent = gate.cli(&["agents", "bar", "--json"]).await.json().remove(0);
    let runs = agent["newest_runs"].as_array().unwrap();
    let clerk = runs.iter().filter(|run| run["actor"] == "clerk");
    let count =
        |name: &str| clerk.clone().map(|run| run["counts"][name].as_u64().unwrap()).sum::<u64>();
    let decisions = gate.records("decision").await;
    let is_allowed = |it: &&serde_json::Value| {
        it["actor"] == "clerk" && it["verdict"] == "allow" && it["rules"][0].is_string()
    };
    assert_eq!(
        [count("allowed"), count("held")],
        [decisions.iter().filter(is_allowed).count() as u64, 3]
    );
    let story = gate.cli(&["runs", "clerk"]).await.ok();
    for label in ["held", "approved", "rejected"] {
        assert_eq!(story.matches(&format!("  {label}  ")).count(), 1, "{label}: {story}");
    }
    assert_eq!(gate.database().count("SELECT count(decided) FROM counted_holds").await, 2);
}

async fn calls_meet_the_old_state(gate: &Gate, api: &Upstream) {
    // The holds were opened by curl, so they are asked for again with its headers.
    let clerk = gate.proxied(&gate.token("bar", "clerk").await).build().unwrap();
    let send = async |method: Method, path: &str| {
        let request = clerk.request(method, api.url(path));
        request.header("content-type", "application/json").body("{}").send().await.unwrap()
    };
    let pay = async |name: &str| send(Method::POST, &format!("/pay/{name}")).await;

    let pending = gate.pending().await;
    assert_eq!(pending.len(), 1, "{pending:?}");
    assert_eq!(problem(pay("pending").await, 428).await["hold"], pending[0]["id"]);
    assert_eq!(problem(pay("rejected").await, 403).await["code"], "rejected");
    let labelled = clerk.get(api.url("/out")).send().await.unwrap();
    assert_eq!(problem(labelled, 403).await["rule"], "inside");
    let frozen = gate.direct(&gate.token("bar", "frozen").await);
    let refused = frozen.get(gate.url("/route/api/")).send().await.unwrap();
    assert_eq!(problem(refused, 403).await["code"], "frozen");
    api.assert_untouched();

    assert_eq!(pay("approved").await.status(), 200);
    problem(pay("approved").await, 428).await;
    gate.approve(pending[0]["id"].as_str().unwrap()).await;
    assert_eq!(pay("pending").await.status(), 200);
    assert_eq!(send(Method::PUT, "/item").await.status(), 200);
    assert_eq!(problem(send(Method::PUT, "/item").await, 403).await["rule"], "twice");
    let arrived: Vec<_> = api.seen().into_iter().map(|seen| seen.target).collect();
    assert_eq!(arrived, ["/pay/approved", "/pay/pending", "/item"]);
}

#[tokio::test]
async fn a_migration_stops_the_older_releases_writers_and_readers() {
    let kind =
        if std::env::var_os("TOLLHOUSE_TEST_POSTGRES").is_some() { "postgres" } else { "sqlite" };
    let stored = tools::source("tests/released/89fddcc").join(kind);
    let facts = serde_json::from_reader(File::open(stored.join("facts.json")).unwrap()).unwrap();
    let setup = restore(Gate::new(), &stored, &facts).await;
    let config = tollhouse::app::Config::load(&setup.path("tollhouse.toml")).unwrap();
    let state = tollhouse::keys::State::existing(&config.store()).await.unwrap();
    let mut source = Source::live(&state.store, state.schema).await.unwrap();
    let log = source.logs().await.unwrap().remove(0).id;
    assert!(!source.records(&log, 0).await.unwrap().0.is_empty());

    let step = tools::source(&format!("migrations/{kind}/0012_segments.sql"));
    let begin = std::fs::read_to_string(step).unwrap()
        + "UPDATE _sqlx_migrations SET version = 12 WHERE version = 1";
    let mut db = state.store.begin().await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(begin)).execute(&mut *db).await.unwrap();
    db.commit().await.unwrap();
    let mut db = state.store.begin().await.unwrap();
    let late = "INSERT INTO records (log, seq, time, leaf, tag) SELECT 'late', 0, time, leaf, tag FROM records LIMIT 1";
    let refusal = sqlx::raw_sql(late).execute(&mut *db).await.unwrap_err().to_string();
    assert!(refusal.contains("migrat"), "{refusal}");
    assert!(source.records(&log, 0).await.is_err());
}

async fn carry_on_from(release: &Path) {
    let on_postgres = std::env::var_os("TOLLHOUSE_TEST_POSTGRES").is_some();
    let stored = release.join(if on_postgres { "postgres" } else { "sqlite" });
    let facts = serde_json::from_reader(File::open(stored.join("facts.json")).unwrap()).unwrap();
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new()
        .policy(&std::fs::read_to_string(release.join("policy.cedar")).unwrap())
        .upstream(&api)
        .config("approval.lapse = '3650d'\nroute.api.url = 'https://api.test'")
        .file("bundle.jsonl", gunzip(&stored.join("bundle.jsonl.gz")))
        .file("checkpoints.jsonl", gunzip(&stored.join("checkpoints.jsonl.gz")));
    let setup = restore(setup, &stored, &facts).await;
    commands_do_not_migrate(&setup).await;
    let mut gate = setup.start().await;

    old_calls_are_counted(&gate).await;
    the_log_is_whole(&gate, &facts).await;
    calls_meet_the_old_state(&gate, &api).await;
    let erasure = gate.cli(&["audit", "erase", "--actor", "evidence", "--yes"]).await.failed();
    assert!(erasure.contains("legal hold"), "{erasure}");
    assert!(gate.cli(&["users", "list"]).await.ok().contains("finance-1"));
    gate.stop().await;
    gate.cli(&["audit", "verify", "--checkpoint", "checkpoints.jsonl"]).await.ok();
}

#[tokio::test]
async fn every_released_store_opens_and_carries_on() {
    let entries = std::fs::read_dir(tools::source("tests/released")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let releases: Vec<_> = paths.filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    for release in releases {
        println!("Opening {}", release.display());
        carry_on_from(&release).await;
    }
}
