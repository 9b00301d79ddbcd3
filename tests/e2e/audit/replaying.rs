//! Deciding again under other rules, and playing a run back.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout};

use super::{assert_has, id, noise, permitting, post};
use crate::harness::{Gate, PATIENCE, PERMIT_ALL, Upstream, client, problem};

/// A running `replay --serve`.
pub struct Stage {
    process: Child,
    output: BufReader<ChildStdout>,
    pub address: String,
    pub token: String,
}

impl Stage {
    pub async fn start(gate: &Gate, actor: &str) -> Self {
        let mut serve = gate.command(&["replay", "--actor", actor, "--serve"]);
        let mut process = serve.stdout(Stdio::piped()).spawn().unwrap();
        let (mut output, mut said) =
            (BufReader::new(process.stdout.take().unwrap()), String::new());
        while !said.contains("Playing back") {
            let read = tokio::time::timeout(PATIENCE, output.read_line(&mut said)).await;
            assert_ne!(read.unwrap().unwrap(), 0, "{said}");
        }
        let words: Vec<_> = said.split_whitespace().collect();
        Self { process, output, address: words[1].into(), token: words[3].into() }
    }

    fn agent(&self) -> reqwest::Client {
        let proxy = format!("http://agent:{}@{}", self.token, self.address);
        client(&[]).proxy(reqwest::Proxy::all(proxy).unwrap()).build().unwrap()
    }

    /// Whether it found the run the same, and what it said.
    pub async fn stop(mut self) -> (bool, String) {
        let pid = Pid::from_raw(self.process.id().unwrap().cast_signed()).unwrap();
        kill_process(pid, Signal::INT).unwrap();
        let mut said = String::new();
        tokio::time::timeout(PATIENCE, self.output.read_to_string(&mut said))
            .await
            .unwrap()
            .unwrap();
        (self.process.wait().await.unwrap().success(), said)
    }
}

#[tokio::test]
async fn stricter_rules_list_the_calls_that_would_change() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).start().await;
    let agent = gate.agent("coder").await;
    agent.get(api.url("/private")).send().await.unwrap();
    for amount in [10, 900, 20] {
        let order = serde_json::json!({ "amount": amount });
        agent.post(api.url("/pay")).json(&order).send().await.unwrap().bytes().await.unwrap();
    }
    gate.outcomes(4).await;
    let decisions = gate.records("decision").await;
    let same = gate.cli(&["replay", "--actor", "coder-1", "--policies", "policies"]).await.ok();
    assert_has(&same, &["4 the same, 0 changed"]);
    let posts = r#"forbid (principal, action == Action::"POST", resource)"#;
    for (stricter, changed) in [
        (
            format!("{posts} when {{ context.args has amount && context.args.amount > 100 }};"),
            &[2][..],
        ),
        (format!(r#"@id("two") @budget("2") @window("1h") {posts};"#), &[3]),
        (
            format!(
                r#"@label("private") permit (principal, action == Action::"GET", resource);
                   {posts} when {{ context.history.contains("private") }};"#
            ),
            &[1, 2, 3],
        ),
    ] {
        gate.write("stricter/rules.cedar", format!("{PERMIT_ALL}\n{stricter}"));
        let said = gate.cli(&["replay", "--since", "1h", "--policies", "stricter"]).await.failed();
        assert_has(&said, &[&format!("{} changed", changed.len())]);
        for call in changed {
            let line = format!("{}  coder-1  allow -> deny", id(&decisions[*call]));
            assert_has(&said, &[&line]);
        }
    }
    assert_has(&gate.cli(&["replay", "--actor", "codr-1"]).await.failed(), &["has no actor"]);
    let mistyped = gate.cli(&["replay", "--agent", "codr", "--policies", "stricter"]).await;
    assert_has(&mistyped.failed(), &["nothing was replayed"]);
}

#[tokio::test]
async fn a_changed_budget_counts_calls_from_outside_the_filter() {
    let api = Upstream::plain("api.test").await;
    let budget = |per: &str| {
        let counted = format!(r#"@id("two") @budget("2") @window("1h") @per("{per}")"#);
        format!("{counted} forbid (principal, action, resource);")
    };
    let gate = permitting(&api).policy(&budget("actor")).start().await;
    for actor in ["coder-1", "coder-1", "coder-2"] {
        let agent = gate.proxied(&gate.token("coder", actor).await).build().unwrap();
        assert_eq!(post(&agent, api.url("/"), "x").await, 200);
    }
    gate.write("shared/rules.cedar", format!("{PERMIT_ALL}\n{}", budget("agent")));
    let said = gate.cli(&["replay", "--actor", "coder-2", "--policies", "shared"]).await.failed();
    assert_has(&said, &["coder-2  allow -> deny", "0 the same, 1 changed"]);
}

#[tokio::test]
async fn playback_repeats_refusals_and_says_where_it_departs_or_cannot_go_on() {
    let api = Upstream::plain("api.test").await;
    let rules = r#"@id("no-put") forbid (principal, action == Action::"PUT", resource);
        @id("ask") @approval("approvers") forbid (principal, action == Action::"DELETE", resource);"#;
    let gate = permitting(&api).policy(rules).config("limits.content = '2 KiB'").start().await;
    let run = async |agent: &reqwest::Client, approving: bool| {
        let denied = problem(agent.put(api.url("/x")).send().await.unwrap(), 403).await;
        let held = problem(agent.delete(api.url("/y")).send().await.unwrap(), 428).await;
        if approving {
            gate.approve(held["hold"].as_str().unwrap()).await;
        }
        let ran = agent.delete(api.url("/y")).send().await.unwrap().text().await.unwrap();
        (denied, held, ran)
    };
    let (agent, large) = (gate.agent("coder").await, noise(8_192));
    let recorded = run(&agent, true).await;
    post(&agent, api.url("/note"), "as recorded").await;
    post(&agent, api.url("/large"), &large).await;
    gate.outcomes(3).await;

    let stage = Stage::start(&gate, "coder-1").await;
    let agent = stage.agent();
    assert_eq!(run(&agent, false).await, recorded);
    assert_eq!(post(&agent, api.url("/note"), "something else").await, 404);
    let send_large = async |media_type| {
        let request = agent.post(api.url("/large")).header("content-type", media_type);
        problem(request.body(large.clone()).send().await.unwrap(), 404).await
    };
    assert_has(&send_large("text/html").await.to_string(), &["its header content-type differs"]);
    let cut = send_large("text/plain").await;
    assert_has(&cut.to_string(), &["only 2048 of its reply's"]);
    let (same, said) = stage.stop().await;
    assert!(!same);
    assert_has(
        &said,
        &["DEPARTED  call 4, POST http://api.test/note", "its body or arguments differ"],
    );
    assert_eq!(api.seen().len(), 3);
}
