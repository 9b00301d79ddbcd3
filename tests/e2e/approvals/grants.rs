//! A grant covers what its approver was shown, and no more.

use futures::future::join_all;
use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};

use super::{STRANGERS, mailing, shown};
use crate::console::{Account, held, remotely, sent};
use crate::harness::{Gate, Ran, Upstream, eventually, problem};

const PARTNER: &str = "partner@other.test";

fn send(agent: &Client, to: impl Into<Value>, text: impl ToString) -> RequestBuilder {
    agent.post("https://mail.test/send").json(&json!({ "to": to.into(), "text": text.to_string() }))
}

async fn grant(gate: &Gate, hold: &str, lasts: &str, calls: &str) -> Ran {
    gate.cli(&["approvals", "approve", hold, "--for", lasts, "--calls", calls]).await
}

async fn grants(gate: &Gate) -> Vec<Value> {
    gate.cli(&["approvals", "grants", "--json"]).await.json()
}

#[tokio::test]
async fn a_grant_of_20_lets_20_of_50_parallel_calls_on_three_replicas_through() {
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, STRANGERS).start().await;
    let replicas = [gate.replica().start().await, gate.replica().start().await];
    let token = gate.token("mailer", "mailer-1").await;
    let agents = [&gate, &replicas[0], &replicas[1]].map(|it| it.proxied(&token).build().unwrap());
    let hold = held(send(&agents[0], PARTNER, "first")).await;
    let said = grant(&gate, &hold, "30m", "20").await.ok();
    assert!(
        said.contains("20 more calls through in the next 30 min") && said.contains(PARTNER),
        "{said}"
    );

    held(send(&agents[1], "someone@else.test", "x")).await;
    held(send(
        &gate.proxied(&gate.token("mailer", "mailer-2").await).build().unwrap(),
        PARTNER,
        "x",
    ))
    .await;
    mail.assert_untouched();
    // The approved call takes none of the grant's.
    assert_eq!(sent(send(&agents[2], PARTNER, "first")).await, 200);

    let statuses = join_all((0..50).map(|n| sent(send(&agents[n % 3], PARTNER, n)))).await;
    let count = |wanted| statuses.iter().filter(|status| **status == wanted).count();
    assert_eq!((count(200), count(428), mail.seen().len()), (20, 30, 21), "{statuses:?}");
    assert_eq!(grants(&gate).await, [Value::Null; 0]);
    let decisions = gate.records("decision").await;
    assert_eq!(decisions.iter().filter(|decision| decision["grants"].is_array()).count(), 20);
    let replayed = gate.cli(&["replay", "--all"]).await.ok();
    assert!(replayed.contains("54 the same, 0 changed"), "{replayed}");
}

#[tokio::test]
async fn it_is_bound_to_all_that_its_page_names_and_lifts_nothing_else() {
    let mail = Upstream::tls("mail.test").await;
    let more = r#"
        @id("mark") @label("private") permit (principal, action == Action::"GET", resource);
        @id("no-spam") forbid (principal, action, resource) when { context.args has text && context.args.text == "spam" };
        @id("urgent") @approval("approvers") forbid (principal, action, resource) when { context.args has text && context.args.text == "urgent" };
        @id("three") @approval("approvers") @budget("3") @window("1h") forbid (principal, action == Action::"POST", resource);"#;
    let gate = mailing(&mail, STRANGERS).policy(more).start().await;
    let agent = gate.agent("mailer").await;
    grant(&gate, &held(send(&agent, [PARTNER, "b@other.test"], "first")).await, "1h", "100")
        .await
        .ok();
    assert_eq!(sent(send(&agent, "Partner@Other.test", "fewer of them")).await, 200);

    let as_other = async |words: &[&str]| {
        gate.proxied(&gate.token_with(&[words, &["--actor", "mailer-1"]].concat()).await)
            .build()
            .unwrap()
    };
    let hidden = json!({ "to": PARTNER, "bcc": "x@evil.test" });
    for request in [
        send(&agent, [PARTNER, "x@evil.test"], "more"),
        send(&agent, PARTNER, "see https://evil.test/?d=1"),
        agent.post(mail.url("/send")).json(&hidden),
        agent.post(mail.url("/send")).json(&json!({ "to": PARTNER, "channel": "public" })),
        send(&agent, PARTNER, "x").header("x-bcc", "somebody"),
        send(&agent, PARTNER, "x(a)@evil.test"),
        send(&agent, PARTNER, "![](//evil.test?d=1)"),
        agent.post(mail.url("/draft")).json(&json!({ "to": PARTNER })),
        agent.put(mail.url("/send")).json(&json!({ "to": PARTNER })),
        send(&agent, PARTNER, "x").header("x-http-method-override", "DELETE"),
        send(&as_other(&["--agent", "other"]).await, PARTNER, "x"),
        send(&as_other(&["--agent", "mailer", "--for", "somebody"]).await, PARTNER, "x"),
    ] {
        held(request).await;
    }
    assert_eq!(
        problem(send(&agent, PARTNER, "spam").send().await.unwrap(), 403).await["rule"],
        "no-spam"
    );
    let urgent = shown(&gate, &held(send(&agent, PARTNER, "urgent")).await).await;
    assert_eq!(
        urgent["needs"].as_array().unwrap().iter().map(|need| &need["rule"]).collect::<Vec<_>>(),
        ["urgent"]
    );
    assert_eq!(mail.seen().len(), 1);

    for n in 2..=3 {
        assert_eq!(sent(send(&agent, PARTNER, n)).await, 200);
    }
    assert_eq!(problem(send(&agent, PARTNER, 4).send().await.unwrap(), 428).await["rule"], "three");
    let before_label = held(send(&agent, "c@other.test", "x")).await;
    assert_eq!(sent(agent.get(mail.url("/inbox"))).await, 200);
    assert_eq!(
        problem(send(&agent, PARTNER, 5).send().await.unwrap(), 428).await["rule"],
        "strangers"
    );
    assert!(grant(&gate, &before_label, "1h", "5").await.failed().contains("label private"));
    assert_eq!(mail.seen().len(), 4);
}

#[tokio::test]
async fn none_is_given_without_the_rules_leave_or_a_known_destination() {
    let mail = Upstream::tls("mail.test").await;
    let rules = r#"@id("deletes") @approval("approvers") forbid (principal, action == Action::"DELETE", resource);
        @id("other") @approval("approvers") @grant("1h") forbid (principal, action == Action::"PUT", resource);"#;
    let gate = mailing(&mail, STRANGERS).policy(rules).start().await;
    let agent = gate.agent("mailer").await;
    for (request, lasts, calls, why) in [
        (agent.delete(mail.url("/x")), "1h", "5", "has @grant"),
        (agent.put(mail.url("/x")), "1h", "5", "cannot tell where"),
        (send(&agent, "A <a@other.test>", "x"), "1h", "5", "cannot tell where"),
        (send(&agent, PARTNER, "x"), "3h", "5", "at most 2h"),
        (send(&agent, PARTNER, "x"), "1h", "0", "1 to 10000 calls"),
    ] {
        let hold = held(request).await;
        let said = grant(&gate, &hold, lasts, calls).await.failed();
        assert!(said.contains(why), "{said}");
        assert_eq!(shown(&gate, &hold).await["state"], "pending");
    }
    mail.assert_untouched();
    gate.write("policies/bad.cedar", r#"@id("b") @approval("a") @grant("1h") @budget("1") @window("1h") forbid (principal, action, resource);"#);
    assert!(
        gate.cli(&["policy", "check"]).await.failed().contains("@grant cannot go with @budget")
    );
}

#[tokio::test]
async fn it_needs_the_whole_quorum_and_ends_with_a_voters_account() {
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, &STRANGERS.replace("@grant", r#"@quorum("2") @grant"#)).start().await;
    let agent = gate.agent("mailer").await;
    let second =
        Account::add(&gate, "second", &["approver"], &["approvers"]).await.token(&gate).await;
    let vote = async |hold: &str, terms: &[&str]| {
        remotely(&gate, &second, &[&["approvals", "approve", hold], terms].concat()).await
    };

    let alone = held(send(&agent, PARTNER, 1)).await;
    grant(&gate, &alone, "1h", "10").await.ok();
    vote(&alone, &[]).await.ok();
    let late = held(send(&agent, PARTNER, 2)).await;
    gate.approve(&late).await;
    assert!(vote(&late, &["--for", "1h", "--calls", "5"]).await.failed().contains("whole quorum"));

    let both = held(send(&agent, PARTNER, 3)).await;
    grant(&gate, &both, "10m", "10").await.ok();
    held(send(&agent, PARTNER, 4)).await;
    mail.assert_untouched();
    assert!(
        vote(&both, &["--for", "1h", "--calls", "5"])
            .await
            .ok()
            .contains("5 more calls through in the next 10 min")
    );
    assert_eq!(sent(send(&agent, PARTNER, 5)).await, 200);
    gate.cli(&["users", "disable", "second"]).await.ok();
    held(send(&agent, PARTNER, 6)).await;
    assert_eq!(mail.seen().len(), 1);
}

#[tokio::test]
async fn revoking_a_freeze_and_time_each_end_it() {
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, STRANGERS).start().await;
    let agent = gate.agent("mailer").await;
    for (n, lasts) in [(0, "1h"), (1, "1h"), (2, "12s")] {
        let to = format!("p{n}@other.test");
        grant(&gate, &held(send(&agent, &*to, "first")).await, lasts, "10").await.ok();
        assert_eq!(sent(send(&agent, &*to, "second")).await, 200);
        match n {
            0 => {
                let id = grants(&gate).await[0]["id"].as_str().unwrap().to_owned();
                assert!(gate.cli(&["approvals", "grants"]).await.ok().contains("1 of 10"));
                assert!(gate.cli(&["approvals", "revoke", &id]).await.ok().contains("1 of 10"));
            }
            1 => {
                gate.cli(&["freeze", "--agent", "mailer"]).await.ok();
                gate.cli(&["thaw", "--agent", "mailer"]).await.ok();
            }
            _ => eventually("its end", async || grants(&gate).await.is_empty().then_some(())).await,
        }
        held(send(&agent, to, "third")).await;
    }
    assert_eq!(mail.seen().len(), 3);
    assert_eq!(
        gate.records("admin").await.iter().filter(|it| it["action"] == "revoke_grant").count(),
        2
    );
}

#[tokio::test]
async fn like_calls_that_wait_go_through_once_and_a_rejection_stands() {
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, STRANGERS).start().await;
    let agent = gate.agent("mailer").await;
    let mut holds = Vec::new();
    for n in 0..5 {
        holds.push(held(send(&agent, PARTNER, n)).await);
    }
    gate.cli(&["approvals", "reject", &holds[1]]).await.ok();
    gate.cli(&["approvals", "approve", &holds[0], "--run", "--for", "1h", "--calls", "2"])
        .await
        .ok();
    // It has run, so this only collects its result.
    assert_eq!((sent(send(&agent, PARTNER, 0)).await, mail.seen().len()), (200, 1));
    assert_eq!(
        problem(send(&agent, PARTNER, 1).send().await.unwrap(), 403).await["code"],
        "rejected"
    );

    let resume = |hold: &str| {
        sent(agent.post(format!("http://tollhouse.internal/holds/{hold}/resume?wait=20s")))
    };
    assert_eq!((resume(&holds[2]).await, resume(&holds[2]).await), (200, 409));
    assert_eq!(sent(send(&agent, PARTNER, 4)).await, 200);
    let is_done = async || (shown(&gate, &holds[4]).await["state"] == "done").then_some(());
    eventually("its ending", is_done).await;
    // The grant is used up, so the hold that it had released needs a vote again.
    assert_eq!(held(send(&agent, PARTNER, 3)).await, holds[3]);
    assert_eq!((mail.seen().len(), gate.pending().await.len()), (3, 1));
}

#[tokio::test]
async fn revoking_it_puts_the_calls_that_it_released_back_in_the_queue() {
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, STRANGERS).start().await;
    let agent = gate.agent("mailer").await;
    let (first, second) =
        (held(send(&agent, PARTNER, 1)).await, held(send(&agent, PARTNER, 2)).await);
    grant(&gate, &first, "1h", "5").await.ok();
    assert_eq!(shown(&gate, &second).await["state"], "approved");
    gate.cli(&["approvals", "revoke", grants(&gate).await[0]["id"].as_str().unwrap()]).await.ok();
    assert_eq!(Vec::from_iter(gate.pending().await.iter().map(|hold| &hold["id"])), [&second]);
    mail.assert_untouched();
}

#[tokio::test]
async fn it_does_not_repeat_a_call_whose_outcome_is_unknown() {
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, STRANGERS).start().await;
    let agent = gate.agent("mailer").await;
    let first = held(send(&agent, PARTNER, 1)).await;
    gate.cli(&["approvals", "approve", &first, "--run", "--for", "1h", "--calls", "5"]).await.ok();
    gate.database().execute("UPDATE holds SET state = 'unknown', result_record = NULL").await;
    assert_ne!(held(send(&agent, PARTNER, 1)).await, first);
    assert_eq!((sent(send(&agent, PARTNER, 2)).await, mail.seen().len()), (200, 2));
    assert!(gate.cli(&["replay", "--all"]).await.ok().contains("0 changed"));
}
