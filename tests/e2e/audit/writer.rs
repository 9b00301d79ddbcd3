//! The writer, driven directly, under the faults that a gateway meets.

use tollhouse::audit;
use tollhouse::model::{self, Content};

use super::{assert_has, index, noise, note, open, permitting, post, show};
use crate::harness::{Gate, Upstream, eventually, problem};

#[tokio::test]
async fn content_of_every_size_comes_back_whole() {
    let setup = Gate::new().with_database().await;
    let (state, log) = open(&setup).await;
    for size in [0, 1_024, 4_096, 9_216, 300_000] {
        let text = noise(size) + "\0é";
        let id = log.append(note("a", &text)).await.unwrap().into_record();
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
    database.rename_table("logs", "away").await;
    log.enqueue(note("a", "queued"));
    for _ in 0..5 {
        assert!(log.append(note("a", "refused")).await.is_err());
    }
    assert!(log.fault().is_some());
    database.rename_table("away", "logs").await;
    eventually("the log to recover", async || log.fault().is_none().then_some(())).await;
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
        let id = log.append(note("a", "kept")).await.unwrap().into_record();
        assert!(audit::content(&state, &id).await.unwrap().is_some());
    }
    setup.cli(&["audit", "verify"]).await.ok();
}

#[tokio::test]
async fn a_conversation_that_is_resent_is_stored_once() {
    let setup = Gate::new().with_database().await;
    let (state, log) = open(&setup).await;
    let (mut conversation, mut sent, mut last) = (noise(200_000), 0, None);
    for turn in 0..20 {
        conversation += &noise(2_048);
        sent += conversation.len();
        last = Some(
            log.append(note("a", &format!("{turn} {conversation}"))).await.unwrap().into_record(),
        );
    }
    let stored = "SELECT CAST(sum(length(data)) AS BIGINT) FROM chunks";
    let stored = setup.database().count(stored).await as usize;
    assert!(stored < sent / 5, "{stored} of {sent}");
    let read = audit::content(&state, &last.unwrap()).await.unwrap();
    assert!(matches!(read, Some(Content::Text(read)) if read == format!("19 {conversation}")));
}

#[tokio::test]
async fn an_actor_that_has_stored_its_share_is_throttled_and_others_are_not() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).config("limits.content_per_hour = '20 KiB'").start().await;
    let greedy = gate.agent("greedy").await;
    assert_eq!(post(&greedy, api.url("/"), &noise(50_000)).await, 200);
    gate.outcomes(1).await;
    let refusal = problem(greedy.get(api.url("/")).send().await.unwrap(), 429).await;
    assert_has(&refusal.to_string(), &["limits.content_per_hour"]);
    assert_eq!(api.seen().len(), 1);
    assert_eq!(post(&gate.agent("modest").await, api.url("/"), "x").await, 200);
    eventually("its record", async || gate.records("refused").await.pop()).await;
}

#[tokio::test]
async fn a_nearly_full_disk_refuses_calls_if_the_store_is_on_it() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).config("limits.free_disk = '1000 PiB'").start().await;
    let response = gate.agent("coder").await.get(api.url("/")).send().await.unwrap();
    if gate.database().is_postgres() {
        return assert_eq!(response.status(), 200);
    }
    assert_has(&problem(response, 503).await.to_string(), &["limits.free_disk"]);
    let probe = reqwest::Client::builder().no_proxy().build().unwrap();
    let ready = probe.get(format!("http://{}/readyz", gate.console())).send().await.unwrap();
    assert_eq!(ready.status(), 503);
    assert_has(&ready.text().await.unwrap(), &["limits.free_disk"]);
    assert_has(&gate.stderr(), &["limits.free_disk"]);
    api.assert_untouched();
    eventually("its record", async || gate.records("refused").await.pop()).await;
}

#[tokio::test]
async fn a_timeline_is_whole_and_in_order_whichever_records_are_indexed() {
    let setup = Gate::new().with_database().await;
    let (_, log) = open(&setup).await;
    let (start, mut written) = (model::now(), Vec::new());
    // Later rounds fall between the records of earlier ones, and each fills more than a page.
    for round in 0..3 {
        index(&log).await;
        for step in 0..700 {
            let millis = step * 3 + round;
            let time = start + jiff::SignedDuration::from_millis(millis);
            log.enqueue(model::Entry { time, ..note("a", &millis.to_string()) });
            written.push(millis);
        }
        log.append(note("b", "other")).await.unwrap();
    }
    written.sort_unstable();
    let shown = show(&setup, &["--actor", "a"]).await;
    let text = |record: &serde_json::Value| record["content"]["text"].as_str()?.parse().ok();
    assert_eq!(shown.iter().filter_map(text).collect::<Vec<i64>>(), written);

    setup.cli(&["audit", "erase", "--actor", "a", "--yes"]).await.ok();
    let erased = show(&setup, &["--actor", "a"]).await;
    assert_eq!((erased.len(), erased.iter().find_map(text)), (written.len(), None));

    setup.cli(&["audit", "verify"]).await.ok();
}

#[tokio::test]
async fn a_commit_that_is_still_under_way_in_postgres_is_waited_out() {
    const SLOW_COMMITS: &str = "
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(8); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON segments INITIALLY DEFERRED
            FOR EACH ROW WHEN (new.since = 1) EXECUTE FUNCTION slow()";
    let setup = Gate::new().config("limits.commit = '4s'").with_database().await;
    if !setup.database().is_postgres() {
        return;
    }
    for round in 1..=2 {
        let (_, log) = open(&setup).await;
        match round {
            // The commit in doubt is the log's first, so its row is not yet visible.
            1 => _ = setup.database().execute(SLOW_COMMITS).await,
            _ => drop(log.append(note("a", "earlier")).await.unwrap()),
        }
        let mut batch = log.begin().await.unwrap();
        let time = jiff::Timestamp::from_millisecond(1).unwrap();
        batch.push_or_enqueue(model::Entry { time, ..note("slow", "outcome") });
        assert!(batch.commit().await.is_err());
        eventually("the doubt to be settled", async || log.flush().await.ok()).await;
        log.seal().await.unwrap();
        let stored = "SELECT count(*) FROM segments WHERE since = 1";
        assert_eq!(setup.database().count(stored).await, round);
    }
    setup.cli(&["audit", "verify"]).await.ok();
}
