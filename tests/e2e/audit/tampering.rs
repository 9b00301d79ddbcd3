//! Whoever can write to the database changes it, and `verify` names the place.

use proptest::prelude::{Strategy, any};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use sqlx::{AnyConnection, AssertSqlSafe};
use tollhouse::audit::{self, Reader, sinks};

use super::{assert_has, file, id, noise, note, open, permitting, post, row, show};
use crate::harness::{Gate, Upstream, eventually};

const TABLES: [&str; 5] = ["logs", "records", "chunks", "data_keys", "snapshots"];

fn each_table(statement: impl Fn(&str) -> String) -> String {
    format!("BEGIN; {}; COMMIT", TABLES.map(statement).join("; "))
}

fn save() -> String {
    each_table(|table| format!("CREATE TABLE saved_{table} AS SELECT * FROM {table}"))
}

fn undo() -> String {
    each_table(|table| {
        format!("DELETE FROM {table}; INSERT INTO {table} SELECT * FROM saved_{table}")
    })
}

fn swap(one: &str, other: &str) -> String {
    let place = |id: &str| row(id).replace(" AND", ",");
    format!(
        "UPDATE records SET log = 'aside' WHERE {}; UPDATE records SET {} WHERE {};
         UPDATE records SET {} WHERE log = 'aside'",
        row(one),
        place(one),
        row(other),
        place(other)
    )
}

#[tokio::test]
async fn a_changed_deleted_or_swapped_record_is_named() {
    let api = Upstream::plain("api.test").await;
    let mut gate = permitting(&api).start().await;
    let agent = gate.agent("coder").await;
    for path in ["/one", "/two", "/three"] {
        post(&agent, api.url(path), "x").await;
    }
    gate.stop().await;
    gate.start_again().await;
    let beats = async || show(&gate, &["--kind", "heartbeat", "--no-content"]).await;
    eventually("a second heartbeat", async || beats().await.get(1).cloned()).await;
    gate.stop().await;
    let decisions = gate.records("decision").await;
    let (first, second) = (id(&decisions[0]), id(&decisions[1]));
    let log = first.split_once('-').unwrap().0;
    let (database, at) = (gate.database(), row(first));
    database.execute(&save()).await;
    for (change, finding) in [
        (
            format!("UPDATE records SET leaf = replace(leaf, 'allow', 'deny') WHERE {at}"),
            format!("record {first}: it was altered"),
        ),
        (format!("DELETE FROM records WHERE {at}"), format!("record {first} is missing")),
        (swap(first, second), format!("record {first}: record {second} was moved")),
        (
            format!("UPDATE records SET content = NULL WHERE {at}"),
            format!("record {first}: its content was removed"),
        ),
        (
            format!(
                "UPDATE records SET content = (SELECT content FROM records WHERE {}) WHERE {at}",
                row(second)
            ),
            format!("record {first}: its content is another record's"),
        ),
        (
            format!(
                "INSERT INTO gaps SELECT log, seq, 1, tag, tag FROM records WHERE {at};
                     DELETE FROM records WHERE {at}"
            ),
            format!("record {first} is missing"),
        ),
        ("DELETE FROM data_keys".into(), format!("record {first}: the key to its content")),
        ("DELETE FROM snapshots".into(), "are missing or were altered".into()),
        (format!("DELETE FROM logs WHERE id = '{log}'"), format!("log {log} has records")),
        (
            format!("DELETE FROM logs WHERE id = '{log}'; DELETE FROM records WHERE log = '{log}'"),
            format!("log {log} is missing: record "),
        ),
    ] {
        database.execute(&change).await;
        assert_has(&gate.cli(&["audit", "verify"]).await.failed(), &[&finding]);
        database.execute(&format!("DELETE FROM gaps; {}", undo())).await;
    }
    database.execute(&format!("UPDATE records SET leaf = '{{}}' WHERE {at}")).await;
    let shown = gate.cli(&["audit", "show", "--no-content"]).await.failed();
    assert_has(&shown, &[&format!("record {first}: it was altered"), second]);
    database.execute(&undo()).await;
}

#[tokio::test]
async fn a_removed_tail_shows_only_against_a_checkpoint_kept_elsewhere() {
    let (api, witness) = (Upstream::plain("api.test").await, Upstream::plain("keep.test").await);
    let sinks = "[audit]\ncheckpoint_file = 'kept'\ncheckpoint_url = 'http://keep.test/in'";
    let mut gate = permitting(&api).upstream(&witness).config(sinks).start().await;
    let (database, agent) = (gate.database().clone(), gate.agent("coder").await);
    post(&agent, api.url("/innocent"), "x").await;
    gate.outcomes(1).await;
    database.execute(&save()).await;
    post(&agent, api.url("/guilty"), "x").await;
    gate.stop().await;
    let guilty = show(&gate, &["--text", "guilty"]).await.remove(0);
    gate.write("posted", witness.seen().into_iter().flat_map(|seen| seen.body).collect::<Vec<_>>());
    for file in ["kept", "posted"] {
        gate.cli(&["audit", "verify", "--checkpoint", file]).await.ok();
    }
    database.execute(&undo()).await;
    gate.cli(&["audit", "verify"]).await.ok();
    for file in ["kept", "posted"] {
        let said = gate.cli(&["audit", "verify", "--checkpoint", file]).await.failed();
        assert_has(&said, &[&format!("records {} to", id(&guilty)), "an exported checkpoint"]);
    }
    gate.write("empty", "\n");
    let said = gate.cli(&["audit", "verify", "--checkpoint", "empty"]).await.failed();
    assert_has(&said, &["holds no checkpoint"]);
}

/// Changes one byte of a column, which `is_text` keeps valid.
async fn flip(db: &mut AnyConnection, from: (&str, &str, &str), is_text: bool, pick: usize) {
    let (table, column, at) = from;
    let read = AssertSqlSafe(format!("SELECT {column} FROM {table} WHERE {at}"));
    let write = sqlx::query(AssertSqlSafe(format!("UPDATE {table} SET {column} = $1 WHERE {at}")));
    let write = if is_text {
        let text: String = sqlx::query_scalar(read).fetch_one(&mut *db).await.unwrap();
        let mut text: Vec<_> = text.chars().collect();
        let place = pick % text.len();
        text[place] = if text[place] == '0' { 'z' } else { '0' };
        write.bind(String::from_iter(text))
    } else {
        let mut bytes: Vec<u8> = sqlx::query_scalar(read).fetch_one(&mut *db).await.unwrap();
        let place = pick / 8 % bytes.len();
        bytes[place] ^= 1 << (pick % 8);
        write.bind(bytes)
    };
    assert_eq!(write.execute(db).await.unwrap().rows_affected(), 1);
}

#[tokio::test]
async fn any_alteration_is_named_every_time() {
    let setup = Gate::new().with_database().await;
    let (mut ids, mut large, mut last) = (Vec::new(), String::new(), None);
    for _ in 0..3 {
        let (state, log) = open(&setup).await;
        for size in [0, 1_024, 3_072, 0] {
            ids.push(log.append(note("a", &noise(size))).await.unwrap().into_record().to_string());
        }
        if large.is_empty() {
            large = log.append(note("b", &noise(20_000))).await.unwrap().into_record().to_string();
            log.seal().await.unwrap();
        }
        last = Some(state);
    }
    let (state, mut db) = (last.unwrap(), setup.database().connect().await);
    setup.write("kept", setup.cli(&["audit", "checkpoint"]).await.ok());
    let kept = sinks::read(&setup.path("kept"), &mut Reader::open(&state).await.unwrap()).await;
    let kept = kept.unwrap();
    let damage = async || {
        let mut reader = Reader::consistent(&state).await.unwrap();
        audit::verify(&mut reader, kept.clone(), &audit::NoProgress).await.unwrap().damage
    };
    setup.database().execute(&save()).await;
    let mut runner = TestRunner::deterministic();
    for case in 0..180 {
        let picks = (0..ids.len(), 1..ids.len(), any::<usize>());
        let (which, step, pick) = picks.new_tree(&mut runner).unwrap().current();
        let (id, other) = (&ids[which], &ids[(which + step) % ids.len()]);
        let (at, log) = (row(id), id.split_once('-').unwrap().0);
        let (mut place, mut change) = (format!("record {id}"), String::new());
        match case % 12 {
            0 | 1 => flip(&mut db, ("records", "leaf", &at), true, pick).await,
            2 | 3 => flip(&mut db, ("records", "content", &at), false, pick).await,
            4 => flip(&mut db, ("records", "tag", &at), false, pick).await,
            5 => flip(&mut db, ("records", "actor", &at), true, pick).await,
            6 => {
                flip(&mut db, ("chunks", "data", "number = 0"), false, pick).await;
                place = format!("record {large}");
            }
            7 => {
                flip(&mut db, ("logs", "checkpoint", &format!("id = '{log}'")), true, pick).await;
                place = format!("log {log}");
            }
            8 => change = format!("UPDATE records SET time = time + {step} WHERE {at}"),
            9 => change = swap(id, other),
            10 => change = format!("DELETE FROM records WHERE {at}"),
            _ => {
                change = format!(
                    "DELETE FROM records WHERE log = '{log}'; DELETE FROM logs WHERE id = '{log}'"
                );
                place = format!("log {log}");
            }
        }
        if !change.is_empty() {
            sqlx::raw_sql(AssertSqlSafe(change)).execute(&mut db).await.unwrap();
        }
        let found = damage().await;
        let names = |finding: &String| finding.replace(':', " ").starts_with(&format!("{place} "));
        assert!(found.iter().any(names), "case {case}, {place}: {found:?}");
        assert_eq!(found.len(), if case % 12 == 9 { 2 } else { 1 }, "case {case}: {found:?}");
        sqlx::raw_sql(AssertSqlSafe(undo())).execute(&mut db).await.unwrap();
    }
    assert_eq!(damage().await, [""; 0]);
}

#[tokio::test]
async fn a_record_that_is_hidden_from_its_actors_timeline_is_named() {
    let setup = Gate::new().with_database().await;
    let (database, (_, log)) = (setup.database(), open(&setup).await);
    let filed = log.append(note("a", "filed")).await.unwrap().into_record().to_string();
    file(&log).await;
    let new = log.append(note("a", "new")).await.unwrap().into_record().to_string();
    setup.cli(&["audit", "verify"]).await.ok();
    // PostgreSQL's index is its own, and no statement changes it.
    if database.is_postgres() {
        return;
    }
    database.execute("UPDATE by_actor SET actor = 'b'; DELETE FROM by_actor_new").await;
    let said = setup.cli(&["audit", "verify"]).await.failed();
    assert_has(
        &said,
        &[&format!("record {filed}: its entry"), &format!("record {new}: its entry")],
    );
    assert!(show(&setup, &["--actor", "b"]).await.is_empty());
    let manual = include_str!("../../../docs/audit-format.md");
    database.execute(manual.split_once("```sql").unwrap().1.split_once("```").unwrap().0).await;
    setup.cli(&["audit", "verify"]).await.ok();
}

#[tokio::test]
async fn export_and_erase_find_what_a_damaged_index_hides() {
    let setup = Gate::new().with_database().await;
    for text in ["marker-first", "marker-second"] {
        let (_, log) = open(&setup).await;
        log.append(note("a", text)).await.unwrap();
        log.seal().await.unwrap();
    }
    let damage = match setup.database().is_postgres() {
        true => "UPDATE records SET actor = 'b' WHERE actor = 'a'",
        false => "DELETE FROM by_actor; DELETE FROM by_actor_new",
    };
    setup.database().execute(damage).await;
    let bundle = setup.cli(&["audit", "export", "--actor", "a"]).await.ok();
    assert_has(&bundle, &["marker-first", "marker-second"]);
    let erased = setup.cli(&["audit", "erase", "--actor", "a", "--yes"]).await.ok();
    assert_has(&erased, &["of 2 records"]);
    assert!(!setup.cli(&["audit", "show", "--full"]).await.ok().contains("marker"));
}
