//! `policy learn`.

use serde_json::json;

use super::*;
use crate::harness::HOLD_IRREVERSIBLE;
use crate::mcp::{Era, Mock, Rpc, pinned};

const PUSH: &str = "/acme/app.git/git-receive-pack";

/// At first the agent may do anything at the forge and with tools, and nothing at the registry.
const BROAD: &str = r#"
    permit (principal, action, resource == Host::"forge.test");
    permit (principal, action in Action::"mcp", resource);
    @id("no-admin") forbid (principal, action in Action::"http", resource) when { context.path like "/admin*" };"#;

struct World {
    gate: Gate,
    forge: Upstream,
    registry: Upstream,
    bank: Mock,
}

impl World {
    fn push(&self, agent: &reqwest::Client, branch: &str) -> RequestBuilder {
        let line =
            format!("{} {} refs/heads/{branch}\0report-status", "1".repeat(40), "2".repeat(40));
        agent.post(self.forge.url(PUSH)).body(format!("{:04x}{line}0000", line.len() + 4))
    }

    /// Fetches, installs, reads an issue and a file, and pushes.
    async fn work(&self, issue: u32) {
        let agent = self.gate.agent("coder").await;
        status(agent.get(self.forge.url("/acme/app.git/info/refs?service=git-upload-pack"))).await;
        let fetch = agent.post(self.forge.url("/acme/app.git/git-upload-pack")).body("0000");
        status(fetch.header("content-type", "application/x-git-upload-pack-request")).await;
        for package in 0..12 {
            status(agent.get(self.registry.url(&format!("/simple/it's-{package}/")))).await;
        }
        status(agent.get(self.forge.url(&format!("/acme/app/issues/{issue}")))).await;
        Rpc::new(&self.gate, Era::Legacy)
            .await
            .call("read", json!({ "note": "/work/app/a\".txt" }))
            .await;
        status(self.push(&agent, "agent/fix")).await;
    }

    fn reached(&self) -> [usize; 3] {
        [self.forge.seen().len(), self.registry.seen().len(), self.bank.calls().len()]
    }
}

#[tokio::test]
async fn a_learnt_policy_allows_the_run_again_and_nothing_new() {
    let (forge, registry) =
        (Upstream::tls("forge.test").await, Upstream::tls("registry.test").await);
    let (other, bank) = (Upstream::tls("other.test").await, Mock::new(Era::Legacy).await);
    let setup = bank.behind(Gate::new()).upstream(&forge).upstream(&registry).upstream(&other);
    let setup =
        setup.config(&format!("[[effect]]\nhost = 'forge.test'\npath = '{PUSH}'\nis = 'write'"));
    let gate = pinned(setup.policy(BROAD).policy(HOLD_IRREVERSIBLE)).await;
    let world = World { gate, forge, registry, bank };
    let (gate, forge) = (&world.gate, &world.forge);
    let agent = gate.agent("coder").await;
    world.work(12).await;
    assert_eq!(status(agent.put(forge.url("/admin"))).await, 403);
    let held = refusal(agent.delete(forge.url("/acme/app/issues/12")), 428).await;
    gate.cli(&["approvals", "reject", held["hold"].as_str().unwrap()]).await.ok();
    assert_eq!(status(agent.get(forge.url("/acme/*"))).await, 200);
    assert_eq!(world.reached(), [5, 0, 1]);

    let learn = ["policy", "learn", "--actor", "coder-1"];
    assert_says(&gate.cli(&learn).await.ok(), &["Wrote 4 permits", "denied: 1 permit"]);
    assert_says(&gate.cli(&learn).await.failed(), &["is not empty"]);
    let tested = gate.cli(&["policy", "test", "--policies", "learned"]).await.ok();
    assert_says(&tested, &["8 cases: 8 passed"]);
    let learned = std::fs::read_to_string(gate.path("learned/learned.cedar")).unwrap();
    assert_says(
        &learned,
        &["REVIEW: 12 denied", r#"like "/simple/*""#, "no-admin", "hold-irreversible"],
    );

    gate.reload("policies/test.cedar", &learned).await;
    world.work(13).await;
    assert_eq!(world.reached(), [9, 12, 2]);

    let before = verdicts(gate).await.iter().filter(|verdict| *verdict == "deny").count();
    assert_eq!(status(agent.get(other.url("/"))).await, 403);
    assert_eq!(status(agent.delete(forge.url("/acme/app/issues/12"))).await, 403);
    assert_eq!(status(agent.get(forge.url("/acme/secrets"))).await, 403);
    status(world.push(&agent, "main")).await;
    let tools = Rpc::new(gate, Era::Legacy).await;
    tools.call("write", json!({})).await;
    tools.call("read", json!({ "note": "/etc/passwd" })).await;
    other.assert_untouched();
    assert_eq!(world.reached(), [9, 12, 2]);
    assert_eq!(
        verdicts(gate).await.iter().filter(|verdict| *verdict == "deny").count(),
        before + 6
    );
}

#[tokio::test]
async fn a_draft_is_wider_than_the_present_rules_only_where_it_says_review() {
    let (gate, api) = guarding(
        r#"permit (principal in Group::"clerks", action == Action::"POST", resource)
           when { context.path == "/refunds" } // Small ones only.
           when { context.query has amount && context.query.amount <= 100 };
           permit (principal, action == Action::"GET", resource) when { context.path == "/users/7" };"#,
    )
    .await;
    let token = gate.token_with(&["--agent", "clerk", "--actor", "run", "--group", "clerks"]).await;
    let clerk = gate.proxied(&token).build().unwrap();
    let run = async || {
        let refund = status(clerk.post(api.url("/refunds?amount=5"))).await;
        let user = status(clerk.get(api.url("/users/7"))).await;
        [refund, user, status(clerk.post(api.url("/notes"))).await]
    };
    assert_eq!(run().await, [200, 200, 403]);

    let learnt = gate.cli(&["policy", "learn", "--actor", "run"]).await.ok();
    assert_says(&learnt, &["Wrote 3 permits", "denied: 1 permit"]);
    gate.cli(&["policy", "test", "--policies", "learned"]).await.ok();
    let draft = std::fs::read_to_string(gate.path("learned/learned.cedar")).unwrap();
    gate.reload("policies/test.cedar", &draft).await;
    let ungrouped = gate.agent("clerk").await;
    for request in [
        clerk.post(api.url("/refunds?amount=999")),
        clerk.get(api.url("/users/7/keys")),
        ungrouped.post(api.url("/refunds?amount=5")),
    ] {
        assert_eq!(status(request).await, 403);
    }
    assert_eq!(api.seen().len(), 2);
    assert_eq!(run().await, [200; 3]);
}
