//! Webhooks, and the outbox behind them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::body::Bytes;
use http::StatusCode;
use serde_json::{Map, Value, json};

use super::api::assert_fits;
use super::{held, holding};
use crate::harness::{Gate, Seen, Setup, Upstream, eventually, run, server_tls, tools};

const SECRET: &str = "whsec_dGhpcnR5LXR3byBieXRlcyBmb3IgYSB0ZXN0IGtleSE=";

fn with_receiver(setup: Setup, name: &str, more: &str) -> Setup {
    let url = format!("https://hook.test/{name}");
    setup.config(&format!("[approval.notify.{name}]\nurl = '{url}'\nsecret = '{SECRET}'\n{more}"))
}

/// Each request as its path, its type and its hold.
fn events(seen: &[Seen]) -> Vec<String> {
    let event = |seen: &Seen| {
        let body: Value = serde_json::from_slice(&seen.body).ok()?;
        Some(format!("{} {} {}", seen.target, body["type"].as_str()?, body["data"]["id"].as_str()?))
    };
    seen.iter().filter_map(event).collect()
}

async fn outbox_empties(gate: &Gate, of: &str) {
    let count = format!("SELECT count(*) FROM outbox WHERE {of}");
    eventually("the outbox to empty", async || {
        (gate.database().count(&count).await == 0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn each_decision_is_sent_signed_to_those_who_asked_for_it() {
    let (api, hook) = (Upstream::tls("api.test").await, Upstream::tls("hook.test").await);
    let brief = r#"@id("brief") @approval("approvers") @expire("1s")
        forbid (principal, action == Action::"PUT", resource);"#;
    let setup = with_receiver(holding(&api).policy(brief).upstream(&hook), "all", "");
    let setup = with_receiver(setup, "wake", "events = ['approved']");
    let gate = with_receiver(setup, "finance", "groups = ['finance']").start().await;
    let _replica = gate.replica().start().await;
    let agent = gate.agent("coder").await;
    let delete = async |path| held(agent.delete(api.url(path))).await;
    let (approved, rejected, voided) = (delete("/1").await, delete("/2").await, delete("/3").await);
    let lapsed = held(agent.put(api.url("/4"))).await;
    gate.approve(&approved).await;
    assert_eq!(agent.delete(api.url("/1")).send().await.unwrap().status(), 200);
    gate.cli(&["approvals", "reject", &rejected, "--reason", "Not today."]).await.ok();
    let expiry = format!("/all hold.expired {lapsed}");
    eventually("an expiry", async || events(&hook.seen()).contains(&expiry).then_some(())).await;
    gate.cli(&["freeze", "coder-1"]).await.ok();
    outbox_empties(&gate, "event <> 'reminder'").await;

    let ends = [
        (&approved, "approved"),
        (&rejected, "rejected"),
        (&voided, "expired"),
        (&lapsed, "expired"),
    ];
    let both = |(hold, end)| ["pending", end].map(|event| format!("/all hold.{event} {hold}"));
    let mut wanted: Vec<_> = ends.into_iter().flat_map(both).collect();
    wanted.push(format!("/wake hold.approved {approved}"));
    let mut got = events(&hook.seen());
    wanted.sort();
    got.sort();
    assert_eq!(got, wanted);

    let requests = hook.seen().into_iter().map(|seen| {
        let body = String::from_utf8(seen.body).unwrap();
        assert_fits(&body.parse().unwrap(), &json!({ "$ref": "#/components/schemas/Event" }));
        let headers = seen.headers.iter().map(|(k, v)| (k.to_string(), v.to_str().unwrap().into()));
        json!([body, Map::from_iter(headers)])
    });
    let verify = "const hook = new (require('standardwebhooks').Webhook)(process.argv[1]);
        console.log(JSON.parse(process.argv[2]).map((request) => hook.verify(...request)).length)";
    let requests = Value::from_iter(requests).to_string();
    assert_eq!(
        run(tools::node("browser").args(["-e", verify, SECRET, &requests])).await.ok(),
        "9\n"
    );
}

#[tokio::test]
async fn nothing_is_lost_while_the_receiver_is_down_and_the_gateway_is_killed() {
    let is_up = Arc::new(AtomicBool::new(false));
    let answers = is_up.clone();
    let receiver =
        Router::new().fallback(async move |_: Bytes| match answers.load(Ordering::SeqCst) {
            true => StatusCode::NO_CONTENT,
            false => StatusCode::SERVICE_UNAVAILABLE,
        });
    let hook = Upstream::serve("hook.test", Some(server_tls("hook.test")), receiver).await;
    let api = Upstream::tls("api.test").await;
    let mut gate = with_receiver(holding(&api).upstream(&hook), "all", "").start().await;
    let hold = held(gate.agent("coder").await.delete(api.url("/1"))).await;
    eventually("a retry", async || gate.stderr().contains("(attempt 2)").then_some(())).await;
    gate.kill();
    gate.approve(&hold).await;

    let refused = hook.seen().len();
    is_up.store(true, Ordering::SeqCst);
    gate.start_again().await;
    outbox_empties(&gate, "event <> 'reminder'").await;
    let received = BTreeSet::from_iter(events(&hook.seen()[refused..]));
    assert_eq!(received, ["approved", "pending"].map(|e| format!("/all hold.{e} {hold}")).into());
    let ids: BTreeSet<_> =
        hook.seen().iter().map(|seen| seen.headers["webhook-id"].clone()).collect();
    assert_eq!(ids.len(), 2, "a retry keeps its id");
}

#[tokio::test]
async fn reminders_go_on_until_someone_decides() {
    let (api, hook) = (Upstream::tls("api.test").await, Upstream::tls("hook.test").await);
    let setup = holding(&api).upstream(&hook).config("approval.remind = '500ms'");
    let gate = with_receiver(setup, "nag", "events = ['reminder']").start().await;
    let hold = held(gate.agent("coder").await.delete(api.url("/1"))).await;
    eventually("two reminders", async || (events(&hook.seen()).len() >= 2).then_some(())).await;
    gate.approve(&hold).await;
    outbox_empties(&gate, "receiver = 'nag'").await;
    assert_eq!(
        BTreeSet::from_iter(events(&hook.seen())),
        [format!("/nag hold.reminder {hold}")].into()
    );
}

#[tokio::test]
async fn a_receiver_that_is_gone_or_asks_for_a_pause_is_not_pressed() {
    let receiver = Router::new().fallback(async |uri: http::Uri, _: Bytes| match uri.path() {
        "/gone" => (StatusCode::GONE, [("x-none", "")]),
        _ => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1800")]),
    });
    let hook = Upstream::serve("hook.test", Some(server_tls("hook.test")), receiver).await;
    let api = Upstream::tls("api.test").await;
    let setup = with_receiver(holding(&api).upstream(&hook), "gone", "events = ['pending']");
    let slack = "[approval.notify.busy]\nurl = 'https://hook.test/busy'\nformat = 'slack'";
    let gate = setup.config(slack).start().await;
    let agent = gate.agent("coder").await;
    for path in ["/1", "/2", "/3"] {
        held(agent.delete(api.url(path))).await;
    }
    outbox_empties(&gate, "receiver = 'gone'").await;
    let posts = |path| hook.seen().iter().filter(|seen| seen.target == path).count();
    eventually("the first try", async || (posts("/busy") > 0).then_some(())).await;
    outbox_empties(&gate, "attempts > 0 AND due < (SELECT now FROM clock) + 1000000").await;
    assert_eq!([posts("/gone"), posts("/busy")], [3, 1]);
    let admin = gate.records("admin").await;
    assert_eq!(admin.iter().filter(|done| done["action"] == "drop_notification").count(), 3);
}

#[tokio::test]
async fn slack_hears_of_a_burst_in_one_message_after_the_wait_that_it_asked_for() {
    let is_limited = Arc::new(AtomicBool::new(true));
    let limited = is_limited.clone();
    let app = Router::new().fallback(async move |_: Bytes| match limited.load(Ordering::SeqCst) {
        true => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "2")]),
        false => (StatusCode::OK, [("x-sent", "yes")]),
    });
    let (api, slack) = (
        Upstream::tls("api.test").await,
        Upstream::serve("slack.test", Some(server_tls("slack.test")), app).await,
    );
    let notify = "approval.notify.chat = { url = 'https://slack.test/hook', format = 'slack' }";
    let gate = holding(&api).upstream(&slack).config(notify).start().await;
    let agent = gate.agent("coder").await;
    for n in 0..25 {
        held(agent.delete(api.url(&format!("/{n}")))).await;
    }
    let last = || serde_json::from_slice::<Value>(&slack.seen().pop()?.body).ok();
    let is_whole = |message: &Value| message["text"] == "25 calls need approval";
    eventually("a refused burst", async || last().filter(is_whole)).await;
    let refused = slack.seen().len();
    is_limited.store(false, Ordering::SeqCst);
    outbox_empties(&gate, "event <> 'reminder'").await;
    let message = last().filter(is_whole).unwrap();
    assert!(slack.seen().len() <= refused + 1);
    assert_eq!(message["blocks"][11]["elements"][0]["text"], "And 15 more.");
}
