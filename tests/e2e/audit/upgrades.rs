//! Replaying what an older engine decided.

use tollhouse::audit::{Filter, Reader, Search};
use tollhouse::model::{Disposition, Engine, Entry, Event, Verdict};
use tollhouse::policy::ENGINE;

use super::{assert_has, open, permitting, post};
use crate::harness::{Gate, Upstream};

/// Records the gateway's first call again, as if `engine` had denied it.
async fn record_as_denied(gate: &Gate, engine: Engine) {
    let (state, log) = open(gate).await;
    let mut reader = Reader::open(&state).await.unwrap();
    let decisions = Filter { kind: Some("decision".into()), ..Filter::default() };
    let stored = Search::new(decisions, |_, _| false).next(&mut reader).await.unwrap().unwrap();
    let content = reader.content(&stored).await.unwrap().unwrap();
    let Event::Decision(mut decided) = stored.record.event else { panic!("no decision") };
    assert_eq!(decided.engine, ENGINE);
    decided.engine = engine;
    decided.verdict = Verdict::Deny;
    decided.disposition = Disposition::Refused;
    let entry = Entry::new(stored.record.subject, Event::Decision(decided));
    log.append(entry.with(content)).await.unwrap();
    log.seal().await.unwrap();
}

#[tokio::test]
async fn only_an_older_engines_verdict_under_the_recorded_rules_is_put_down_to_the_upgrade() {
    let api = Upstream::plain("api.test").await;
    let mut gate = permitting(&api).start().await;
    assert_eq!(post(&gate.agent("coder").await, api.url("/"), "x").await, 200);

    record_as_denied(&gate, Engine::default()).await;
    let said = gate.cli(&["replay", "--all"]).await.ok();
    assert_has(&said, &["deny -> allow", "[due to an upgrade]", "0 changed, 1 different due to"]);
    let findings = gate.cli(&["replay", "--all", "--json"]).await.json();
    assert_eq!(findings[0]["due_to_upgrade"], true);
    let said = gate.cli(&["replay", "--all", "--policies", "policies"]).await.failed();
    assert_has(&said, &["1 the same, 1 changed."]);

    gate.expect_damage();
    record_as_denied(&gate, ENGINE).await;
    let said = gate.cli(&["replay", "--all"]).await.failed();
    assert_has(&said, &["1 changed, 1 different due to an upgrade"]);
}
