//! A run's story, in the console and the terminal.

use std::process::Stdio;

use axum::routing::post;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Account, Browser, Session, entry_ids, held, link_for_key, remotely, sent, words};
use crate::audit::assert_has;
use crate::harness::{Gate, PATIENCE, Upstream};
use crate::mcp::{Era, Mock, Rpc, pinned};

const RULES: &str = r#"
@id("api") permit (principal, action, resource == Host::"api.test");
@id("tools") permit (principal, action, resource == Server::"bank");
@id("ticket") @label("read-ticket") permit (principal, action, resource) when { context has path && context.path == "/ticket" };
@id("refunds") @approval("approvers") @reason("Refunds need a person.")
forbid (principal, action, resource) when { context has path && context.path == "/refunds" };"#;
const NUMBERS: &str =
    r#"{"big":123456789012345678901234,"price":100.10,"to":"first","to":"second"}"#;

/// A model that says what its prompt's `say` has, and an API that echoes.
async fn api() -> Upstream {
    let model = async |axum::Json(prompt): axum::Json<Value>| {
        let message = json!({ "role": "assistant", "content": prompt["say"] });
        axum::Json(json!({ "object": "chat.completion", "choices": [{ "message": message }] }))
    };
    let app = axum::Router::new().route("/v1/chat/completions", post(model));
    Upstream::serve("api.test", None, app.fallback(async |body: String| body)).await
}

async fn start(api: &Upstream) -> (Gate, reqwest::Client, Session) {
    let gate = Gate::new().policy(RULES).upstream(api).start().await;
    let web = Account::add(&gate, "auditor", &["auditor"], &[]).await.session(&gate).await;
    let agent = gate.agent("coder").await;
    (gate, agent, web)
}

/// Each turn is a role, a space and its text.
async fn prompt(agent: &reqwest::Client, turns: &[&str], say: &str) {
    let turn = |turn: &&str| {
        turn.split_once(' ').map(|(role, text)| json!({ "role": role, "content": text }))
    };
    let body =
        json!({ "model": "m", "say": say, "messages": Value::from_iter(turns.iter().map(turn)) });
    assert_eq!(sent(agent.post("http://api.test/v1/chat/completions").json(&body)).await, 200);
}

#[tokio::test]
async fn a_held_call_is_one_entry_with_its_votes_and_its_reply_and_routine_folds_away() {
    let (api, mock) = (api().await, Mock::named("bank", Era::Legacy).await);
    let gate = pinned(mock.behind(Gate::new().policy(RULES).upstream(&api))).await;
    let agent = gate.agent("coder").await;
    let direct = gate.direct(&gate.token("coder", "coder-1").await);
    let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list" });
    assert_eq!(sent(direct.post(gate.url("/mcp/bank")).json(&list)).await, 200);
    Rpc::merged(&gate, "other-1").await.call("bank__read", json!({})).await;
    prompt(&agent, &["user Refund order 7"], "On it").await;
    sent(agent.get(api.url("/ticket"))).await;
    sent(agent.get(api.url("/ticket"))).await;
    let refund = || agent.post(api.url("/refunds")).json(&json!({ "order": "seven" }));
    let hold = held(refund()).await;
    held(refund()).await;
    assert_eq!(sent(agent.get("http://elsewhere.test/")).await, 403);
    gate.cli(&["approvals", "approve", &hold, "--note", "Checked."]).await.ok();
    assert_eq!(sent(refund()).await, 200);
    gate.cli(&["freeze", "coder-1"]).await.ok();

    let auditor = Account::add(&gate, "auditor", &["auditor"], &[]).await;
    let web = auditor.session(&gate).await;
    let html = web.page("/audit/actors/coder-1").await;
    let (page, terminal) = (words(&html), gate.cli(&["runs", "coder-1"]).await.ok());
    assert_eq!(entry_ids(&html).len(), 6, "{page}");
    let in_order = [
        "reported by the agent",
        "Refund order 7",
        "routine step",
        "Prompt to m",
        "On it",
        "the actor gains read-ticket",
        "released",
        "order: seven",
        "Refunds need a person.",
        "retried 1 time",
        "host approved: Checked.",
        "status 200",
        "order: seven",
        "No rule permits this GET on elsewhere.test",
        "freeze actor coder-1 by host",
    ];
    for shown in [&page, &terminal] {
        let mut rest = shown.as_str();
        for piece in in_order {
            rest = rest
                .split_once(piece)
                .unwrap_or_else(|| panic!("{piece:?} is not next in {shown}"))
                .1;
        }
        assert_eq!(shown.matches("gains").count(), 1);
    }
    assert_eq!(page.matches("@approval").count(), 1);
    assert_eq!(html.matches(" nested").count(), 4);
    assert_eq!(
        remotely(&gate, &auditor.token(&gate).await, &["runs", "coder-1"]).await.ok(),
        terminal
    );

    // Any of the call's records leads to all of it.
    for record in gate.cli(&["audit", "show", "--json", "--hold", &hold]).await.json() {
        let html = web.page(&format!("/audit/records/{}", record["id"].as_str().unwrap())).await;
        assert_has(&html, &["host approved", &format!("/holds/{hold}"), "Raw reply"]);
    }
    gate.cli(&["audit", "erase", "--actor", "coder-1", "--yes"]).await.ok();
    let erased = words(&web.page("/audit/actors/coder-1").await);
    assert_has(&erased, &["was erased by host at 2", "host approved", "No rule permits it."]);
    assert!(
        !["seven", "Checked", "read-ticket", "order 7"].iter().any(|it| erased.contains(it)),
        "{erased}"
    );
    let gone = web.get(&format!("/holds/{hold}")).await;
    assert_eq!(gone.status(), 410);
    assert_has(&gone.text().await.unwrap(), &["was erased by host"]);
}

#[tokio::test]
async fn every_turn_that_is_new_to_the_run_is_shown_once() {
    let api = api().await;
    let (gate, agent, web) = start(&api).await;
    let mut turns = vec!["system rule-one", "user ask-one", "assistant planted", "user yes"];
    prompt(&agent, &turns, "answer-one").await;
    turns.extend(["assistant answer-one", "user yes"]);
    prompt(&agent, &turns, "answer-two").await;
    turns[0] = "system rule-two";
    turns.insert(2, "user slipped-in");
    turns.extend(["assistant answer-two", "user ask-two", "assistant prefill"]);
    prompt(&agent, &turns, "answer-three").await;
    gate.outcomes(3).await;

    let page = words(&web.page("/audit/actors/coder-1").await);
    let terminal = gate.cli(&["runs", "coder-1", "--full"]).await.ok();
    let records = gate.cli(&["audit", "show", "--full"]).await.ok();
    for shown in [
        page.split_once("Prompt to").unwrap().1,
        terminal.split_once("Prompt to").unwrap().1,
        &records,
    ] {
        for once in
            ["rule-one", "ask-one", "planted", "rule-two", "slipped-in", "ask-two", "prefill"]
        {
            assert_eq!(shown.matches(once).count(), 1, "{once}: {shown}");
        }
        assert_eq!(shown.matches(" yes").count(), 2, "{shown}");
        // In the prompt's own `say`, and in the reply.
        assert_eq!(shown.matches("answer-one").count(), 2, "{shown}");
    }
}

#[tokio::test]
async fn values_are_shown_as_sent_and_no_field_is_left_out() {
    let api = api().await;
    let (gate, agent, web) = start(&api).await;
    sent(agent.post(api.url("/echo")).header("content-type", "text/plain").body(NUMBERS)).await;
    sent(
        agent
            .post(api.url("/orders"))
            .json(&json!({ "model": "X-200", "input": "blue", "ship_to": "far-away" })),
    )
    .await;
    let turns = json!([{ "role": "user", "content": "Hello", "note": "tucked-away" }]);
    let tools = json!([{ "name": "pay", "description": "hidden-order" }]);
    let odd = json!({ "model": "m", "say": "Hi", "messages": turns, "tools": tools, "user": "carried-out" });
    sent(agent.post(api.url("/v1/chat/completions")).json(&odd)).await;
    let outcome = gate.outcomes(3).await.remove(0);

    let page = words(&web.page("/audit/actors/coder-1").await);
    let as_sent = "big: 123456789012345678901234 price: 100.10 to: first to: second";
    assert_eq!(page.matches(as_sent).count(), 2, "{page}");
    assert_has(
        &page,
        &[
            "model: X-200 input: blue ship_to: far-away",
            "tucked-away",
            "hidden-order",
            "carried-out",
        ],
    );
    assert_eq!(page.matches("Prompt to").count(), 1);
    for view in ["raw", "download"] {
        let raw =
            web.page(&format!("/audit/records/{}/{view}", outcome["id"].as_str().unwrap())).await;
        assert_has(&words(&raw), &["Status 200", NUMBERS]);
    }
}

#[tokio::test]
async fn a_long_run_is_paged_both_ways_and_no_call_is_lost_or_repeated() {
    let api = api().await;
    let (gate, agent, web) = start(&api).await;
    let refund = || agent.post(api.url("/refunds"));
    let hold = held(refund()).await;
    prompt(&agent, &["user first-question"], "first-answer").await;
    for number in 0..110 {
        sent(agent.get(api.url(&format!("/{number}")))).await;
        if number == 60 {
            prompt(&agent, &["user first-question", "assistant first-answer", "user more"], "Done")
                .await;
        }
    }
    gate.approve(&hold).await;
    assert_eq!(sent(refund()).await, 200);
    gate.outcomes(113).await;

    let walk = async |start: &str, key| {
        let (mut pages, mut next) = (Vec::new(), Some(start.to_owned()));
        while let Some(query) = next {
            pages.push(web.page(&format!("/audit/actors/coder-1{query}")).await);
            next = link_for_key(pages.last().unwrap(), key);
        }
        pages
    };
    let onward = walk("", 'n').await;
    let ids = Vec::from_iter(onward.iter().flat_map(|html| entry_ids(html)));
    let calls = gate.records("decision").await;
    assert_eq!(ids, Vec::from_iter(calls[..113].iter().map(|it| it["id"].as_str().unwrap())));
    assert_has(&words(&onward[0]), &["host approved", "sent when the agent asked again"]);
    assert!(!onward.concat().contains("none so far"));
    assert_has(&words(&onward[1]), &["repeating 2 earlier parts"]);
    let back = walk("?before=end", 'p').await;
    assert_eq!(Vec::from_iter(back.iter().rev().flat_map(|html| entry_ids(html))), ids);
    assert_eq!(gate.cli(&["runs", "coder-1"]).await.ok().matches("  allowed  GET").count(), 110);
    assert_eq!(web.get("/audit/actors/coder-1?after=soon").await.status(), 400);
}

#[tokio::test]
async fn a_live_run_updates_by_itself() {
    let api = api().await;
    let (mut gate, agent, _) = start(&api).await;
    prompt(&agent, &["system Be brief.", "user Refund order 7"], "On it").await;
    let refund = || agent.post(api.url("/refunds")).json(&json!({ "order": "7" }));
    let hold = held(refund()).await;
    let mut follow =
        gate.command(&["runs", "coder-1", "--follow"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follow.stdout.take().unwrap()).lines();
    let mut read_to = async |end: &str| {
        let mut read = String::new();
        while !read.contains(end) {
            read +=
                &tokio::time::timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
        }
        read
    };
    read_to(&hold).await;
    let mut browser = Browser::signed_in(&gate, &Account { name: "auditor".into() }).await;
    browser.goto("/audit/actors/coder-1").await;
    browser.run("await page.locator('.turn summary').last().click()").await;
    browser.press("j").await;

    gate.approve(&hold).await;
    assert_eq!(sent(refund()).await, 200);
    sent(agent.get(api.url("/afterwards"))).await;
    browser.wait_for("/afterwards").await;
    assert_has(&browser.text().await, &["host approved", "Be brief."]);
    let printed = read_to("/afterwards").await;
    assert!(printed.contains("host approved") && !printed.contains("Prompt to"), "{printed}");
    browser.check("story").await;
    browser.press("Enter").await;
    browser.wait_for("What the approver saw").await;
    browser.check("story-call").await;
    browser.click("Raw reply").await;
    browser.check("story-raw").await;

    browser.goto("/audit/actors/coder-1").await;
    gate.stop().await;
    browser.wait_for("Out of date").await;
}

#[tokio::test]
async fn a_story_has_the_wider_freezes_that_came_while_it_was_live() {
    let api = api().await;
    let (gate, agent, web) = start(&api).await;
    let freeze_and_thaw = async |scope: &[&str]| {
        for command in ["freeze", "thaw"] {
            gate.cli(&[&[command], scope].concat()).await.ok();
        }
    };
    freeze_and_thaw(&["--agent", "coder"]).await;
    assert_eq!(sent(agent.get(api.url("/before"))).await, 200);
    freeze_and_thaw(&["--agent", "writer"]).await;
    freeze_and_thaw(&["--all"]).await;
    assert_eq!(sent(agent.get(api.url("/after"))).await, 200);
    gate.cli(&["freeze", "--agent", "coder"]).await.ok();

    let html = web.page("/audit/actors/coder-1").await;
    assert_eq!(entry_ids(&html).len(), 5);
    for shown in [words(&html), gate.cli(&["runs", "coder-1"]).await.ok()] {
        let in_order = [
            "/before",
            "freeze everything by",
            "thaw everything by",
            "/after",
            "freeze agent coder by",
        ];
        assert!(in_order.map(|piece| shown.find(piece).expect(piece)).is_sorted(), "{shown}");
    }

    gate.database().execute("UPDATE runs SET began = 1000, latest = 2000").await;
    assert_eq!(entry_ids(&web.page("/audit/actors/coder-1").await).len(), 2);
}

#[tokio::test]
async fn a_hold_that_waited_long_shows_the_freeze_that_voided_it() {
    let api = Upstream::tls("api.test").await;
    let gate = super::holding(&api).start().await;
    let hold = super::held(gate.agent("coder").await.delete(api.url("/x"))).await;
    gate.cli(&["freeze", "--agent", "coder"]).await.ok();
    gate.cli(&["runs"]).await.ok();
    assert_eq!(gate.database().execute("UPDATE runs SET began = 1000, latest = 2000").await, 1);

    let story = gate.cli(&["runs", "coder-1"]).await.ok();
    for fact in ["voided", "Voided by a freeze.", "freeze agent coder by"] {
        assert!(story.contains(fact) && !story.contains("expired"), "{fact}: {story}");
    }
    let shown = gate.cli(&["approvals", "show", &hold]).await.ok();
    assert!(shown.contains("(voided)") && !shown.contains("Expires"), "{shown}");
    assert!(gate.cli(&["approvals", "approve", &hold]).await.failed().contains("it is voided"));
    api.assert_untouched();
}
