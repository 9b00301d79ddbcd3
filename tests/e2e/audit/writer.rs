//! The writer, driven directly, under the faults that a gateway meets.

use tollhouse::audit::{self, Content, Entry, Event, Log, Subject};
use tollhouse::config::Config;
use tollhouse::state::State;

use crate::harness::{Gate, Setup, eventually};

pub async fn open(setup: &Setup) -> (State, Log) {
    let config = Config::load(&setup.path("tollhouse.toml")).unwrap();
    let state = State::create(&config).await.unwrap();
    let log = Log::open(&state, &config).await.unwrap();
    (state, log)
}

pub fn note(actor: &str, text: &str) -> Entry {
    let subject = Subject { actor: actor.into(), agent: "writer".into(), person: None };
    Entry::new(Some(subject), Event::Drift { server: "s\0".into() })
        .with(Content::Text(text.into()))
}

/// Text that hardly compresses.
pub fn noise(bytes: usize) -> String {
    (0..bytes / 32).map(|_| tollhouse::keys::random_id::<32>()).collect()
}

#[tokio::test]
async fn content_of_every_size_comes_back_whole() {
    let setup = Gate::new().with_database().await;
    let (state, log) = open(&setup).await;
    for size in [0, 64, 2_000, 9_000, 300_000] {
        let text = noise(size) + "\0é";
        let (id, _) = log.append(note("a", &text)).await.unwrap();
        let read = audit::content(&state, &id).await.unwrap();
        assert!(matches!(read, Some(Content::Text(read)) if read == text), "{size}");
        log.enqueue(note("b", &text));
    }
    log.seal().await.unwrap();
    assert_eq!(setup.cli(&["audit", "show", "--json", "--actor", "b"]).await.json().len(), 5);
    setup.cli(&["audit", "verify"]).await.ok();
    setup.cli(&["replay", "--all"]).await.ok();
}

#[tokio::test]
async fn an_unwritable_store_leaves_no_logs_behind_and_loses_no_queued_entry() {
    let setup = Gate::new().with_database().await;
    let (_, log) = open(&setup).await;
    let database = setup.database();
    log.append(note("a", "before")).await.unwrap();
    database.execute("ALTER TABLE records RENAME TO away").await;
    log.enqueue(note("a", "queued"));
    for _ in 0..5 {
        assert!(log.append(note("a", "refused")).await.is_err());
    }
    assert!(!log.is_healthy());
    database.execute("ALTER TABLE away RENAME TO records").await;
    eventually("the log to recover", async || log.is_healthy().then_some(())).await;
    assert_eq!(database.count("SELECT count(*) FROM logs").await, 2);
    let records = setup.cli(&["audit", "show", "--json", "--actor", "a"]).await.json();
    let texts: Vec<_> = records.iter().map(|record| &record["content"]["text"]).collect();
    assert_eq!(texts, ["before", "queued"]);
    setup.cli(&["audit", "verify"]).await.ok();
}

#[tokio::test]
async fn a_batch_dropped_at_any_point_leaves_the_log_sound() {
    let setup = Gate::new().with_database().await;
    let (state, log) = open(&setup).await;
    for polls in 0..12 {
        let mut batch = log.begin().await.unwrap();
        batch.push(note("a", "dropped"));
        let (mut commit, mut left) = (Box::pin(batch.commit()), polls);
        std::future::poll_fn(|context| {
            left -= 1;
            if left < 0 { ().into() } else { commit.as_mut().poll(context).map(drop) }
        })
        .await;
        drop(commit);
        let (id, _) = log.append(note("a", "kept")).await.unwrap();
        assert!(audit::content(&state, &id).await.unwrap().is_some());
    }
    setup.cli(&["audit", "verify"]).await.ok();
}
