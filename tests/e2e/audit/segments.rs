//! How much the store holds for small calls, and searches across segments and their index.

use futures::future::join_all;
use jiff::SignedDuration;
use rand::{RngExt, SeedableRng};
use tollhouse::audit::{Filter, Reader, Search};
use tollhouse::model::{self, Entry};

use super::{assert_has, index, note, open, permitting, post};
use tollhouse::store::log::Order;

use crate::harness::{Gate, Upstream, eventually};

#[tokio::test]
async fn a_small_call_takes_under_a_kilobyte_and_its_claims_are_stored_once() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).start().await;
    let agent = gate.agent("coder").await;
    for _ in 0..8 {
        join_all((0..25).map(|n| post(&agent, api.url(&format!("/orders/{n}")), "shipped?"))).await;
    }
    gate.outcomes(200).await;
    let bytes = "SELECT CAST(sum(length(leaves) + length(contents)) AS BIGINT) FROM segments";
    let bytes = gate.database().count(bytes).await;
    assert!(bytes < 200 * 1000, "{bytes}");
    assert_eq!(gate.database().count("SELECT count(*) FROM chunks").await, 1);
}

#[tokio::test]
async fn a_busy_log_is_stored_in_few_rows_and_indexed_as_it_grows() {
    let setup = Gate::new().with_database().await;
    let (_, log) = open(&setup).await;
    let instant = model::now();
    for _ in 0..33 {
        let mut batch = log.begin().await.unwrap();
        for n in 0..1024 {
            batch.push(Entry {
                content: None,
                time: instant,
                ..note(&format!("a{}", n % 100), "")
            });
        }
        batch.commit().await.unwrap();
    }
    let count = async |sql| setup.database().count(sql).await;
    assert_eq!(count("SELECT count(*) FROM segments").await, 33 * 16);
    eventually("the index", async || {
        (count("SELECT max(indexed) FROM logs").await >= 32_768).then_some(())
    })
    .await;
    assert!(count("SELECT count(*) FROM timelines").await < 33 * 1024 / 10);
    assert_eq!(
        setup.cli(&["audit", "show", "--json", "--actor", "a7"]).await.json().len(),
        33 * 11
    );
}

#[tokio::test]
async fn any_search_gives_its_records_in_order_however_their_times_are_mixed() {
    let setup = Gate::new().with_database().await;
    let mut random = rand::rngs::StdRng::seed_from_u64(7);
    let start = model::now() - SignedDuration::from_mins(10);
    let ((state, one), (_, other)) = (open(&setup).await, open(&setup).await);
    let mut written = Vec::new();
    for round in 0..120 {
        let mut batch = [&one, &other][round % 2].begin().await.unwrap();
        for _ in 0..random.random_range(1..40) {
            // Most are nearly in order, and a few are minutes late.
            let late = if random.random_ratio(1, 30) { 200_000 } else { 3_000 };
            let millis = round as i64 * 1500 - random.random_range(0..late);
            let time = start + SignedDuration::from_millis(millis);
            let actor = format!("a{}", random.random_range(0..3));
            let id = batch.push(Entry { time, ..note(&actor, "text") });
            written.push((time, id.log, id.seq, actor));
        }
        batch.commit().await.unwrap();
        if round % 50 == 49 {
            index(&one).await;
        }
    }
    written.sort();
    let mut reader = Reader::open(&state).await.unwrap();
    for case in 0..24 {
        let mut time = || written[random.random_range(0..written.len())].0;
        let (since, until) = ((case % 2 == 0).then(&mut time), (case % 3 == 0).then(time));
        let actor = (case % 4 > 0).then(|| format!("a{}", case % 4 - 1));
        let expected = written.iter().filter(|(time, .., by)| {
            since.is_none_or(|since| *time >= since)
                && until.is_none_or(|until| *time < until)
                && actor.as_ref().is_none_or(|actor| actor == by)
        });
        let expected = Vec::from_iter(expected.map(|(_, log, seq, _)| format!("{log}-{seq}")));
        let filter = Filter { actor, since, until, ..Filter::default() };
        for order in [Order::OldestFirst, Order::NewestFirst] {
            let (mut search, mut found) =
                (Search::beyond(filter.clone(), None, order, &[]), Vec::new());
            while !search.is_done() {
                found.extend(
                    search.step(&mut reader).await.unwrap().map(|it| it.record.id.to_string()),
                );
                if search.reached().2 % 97 == 96 && !search.is_done() {
                    search =
                        Search::beyond(filter.clone(), Some(search.reached().clone()), order, &[]);
                    found.extend(
                        search.next(&mut reader).await.unwrap().map(|it| it.record.id.to_string()),
                    );
                }
            }
            if order == Order::NewestFirst {
                found.reverse();
            }
            assert_eq!(found, expected, "case {case}, {order:?}");
        }
    }
    drop(reader);
    setup.cli(&["audit", "verify"]).await.ok();
}

#[tokio::test]
async fn retention_takes_records_out_of_shared_segments_and_out_of_the_index() {
    let setup = Gate::new().config("audit.keep_records = '1h'").with_database().await;
    let (_, log) = open(&setup).await;
    let time = model::now() - SignedDuration::from_hours(2);
    for n in 0..300 {
        log.enqueue(Entry { time, ..note(["held", "old", "older"][n % 3], "text") });
    }
    for actor in ["held", "old"] {
        let subject = model::Subject {
            actor: actor.into(),
            agent: format!("{actor}-agent"),
            person: Some(actor.into()),
        };
        log.enqueue(Entry { time, ..Entry::new(Some(subject), model::Event::RunStart) });
    }
    log.seal().await.unwrap();
    index(&log).await;
    setup
        .cli(&["audit", "legal-hold", "place", "--actor", "held", "--reason", "case 1"])
        .await
        .ok();
    setup.cli(&["audit", "prune"]).await.ok();
    assert_has(&setup.cli(&["audit", "verify"]).await.ok(), &["201"]);
    let kept = setup.cli(&["audit", "show", "--json", "--kind", "drift"]).await.json();
    assert!(
        kept.len() == 100
            && kept.iter().all(|it| it["actor"] == "held" && it["content"]["text"] == "text")
    );
    assert_eq!(setup.database().count("SELECT count(DISTINCT actor) FROM timelines").await, 1);
    let runs = setup.cli(&["runs", "--json"]).await.json();
    assert!(runs.len() == 1 && runs[0]["actor"] == "held", "{runs:?}");
    assert_eq!(setup.database().count("SELECT count(*) FROM rankings WHERE name = 'old'").await, 0);
}
