//! The live gateway, `explain`, `test`, shadow and replay give one verdict.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;

use super::*;
use crate::harness::{PERMIT_ALL, Setup};

const LABEL: &str = r#"
    @label("private") permit (principal, action, resource) when { context.path == "/hr" };"#;

const FORBIDS: &str = r#"
    @id("findings") @approval("approvers")
    forbid (principal, action, resource) unless { context.findings.isEmpty() };
    @id("group") forbid (principal in Group::"untrusted", action == Action::"PUT", resource);
    @id("claims") forbid (principal, action == Action::"DELETE", resource)
    when { principal.claims has iss && principal.claims.iss == "tollhouse" }
    when { principal.claims has sub && principal.claims.sub == "clerk" };
    @id("label") forbid (principal, action, resource)
    when { context.path == "/out" && context.history.contains("private") };
    @id("body") forbid (principal, action == Action::"POST", resource)
    when { context.args has all_rows };"#;

const UNTRUSTED: &str = "agent.guest.groups = ['untrusted']";

#[derive(Debug)]
struct Generated {
    agent: &'static str,
    is_labelled: bool,
    method: &'static str,
    path: &'static str,
    body: String,
}

/// The same calls at every run.
fn generated(count: usize) -> Vec<Generated> {
    let token = json!({ "note": format!("ghp_{}", "a1B2c3D4e5F6".repeat(3)) }).to_string();
    let bodies = vec![token, "{}".into(), r#"{"all_rows":1}"#.into(), r#"{"allRows":1}"#.into()];
    let parts = (
        select(&["clerk", "guest"][..]),
        any::<bool>(),
        select(&["POST", "PUT", "DELETE"][..]),
        select(&["/in", "/out"][..]),
        select(bodies),
    );
    let mut runner = TestRunner::deterministic();
    let calls = (0..count).map(|_| {
        let (agent, is_labelled, method, path, body) =
            parts.new_tree(&mut runner).unwrap().current();
        Generated { agent, is_labelled, method, path, body }
    });
    calls.collect()
}

/// Makes each call as an actor of its own, and gives the decisions.
async fn decisions(gate: &Gate, api: &Upstream, calls: &[Generated]) -> Vec<Value> {
    for (number, call) in calls.iter().enumerate() {
        let token = gate.token(call.agent, &format!("run-{number}")).await;
        let agent = gate.proxied(&token).build().unwrap();
        if call.is_labelled {
            assert_eq!(status(agent.get(api.url("/hr"))).await, 200);
        }
        let request = agent.request(call.method.parse().unwrap(), api.url(call.path));
        status(request.header("content-type", "application/json").body(call.body.clone())).await;
    }
    let mut decisions = gate.records("decision").await;
    decisions.retain(|decision| decision["action"] != "GET");
    assert_eq!(decisions.len(), calls.len());
    decisions
}

async fn explain(setup: &Setup, args: &[&str]) -> Value {
    setup.cli(&[&["policy", "explain", "--json"], args].concat()).await.json().remove(0)
}

/// Replay is the harness's own check, when the gateway stops.
#[tokio::test]
async fn every_tool_gives_a_generated_call_the_gateways_verdict() {
    let api = Upstream::tls("api.test").await;
    let open = || Gate::new().policy(PERMIT_ALL).policy(LABEL).config(UNTRUSTED).upstream(&api);
    let calls = generated(64);
    let gate = open().policy(FORBIDS).start().await;
    let live = decisions(&gate, &api, &calls).await;
    for rule in ["all", "findings", "group", "claims", "label", "body"] {
        assert!(live.iter().any(|decision| decision["rules"][0] == rule), "no call met {rule}");
    }
    let allowed = live.iter().filter(|decision| decision["verdict"] == "allow").count();
    assert_eq!(api.seen().iter().filter(|seen| seen.target != "/hr").count(), allowed);

    let candidate = [PERMIT_ALL, LABEL, FORBIDS].concat();
    let shadowed = open().file("policies/shadow/next.cedar", candidate).start().await;
    let shadows = decisions(&shadowed, &api, &calls).await;

    let mut cases = String::new();
    for ((call, live), shadow) in calls.iter().zip(&live).zip(&shadows) {
        let Generated { agent, method, body, .. } = call;
        let verdict = live["verdict"].as_str().unwrap();
        assert_eq!(shadow["shadow"]["verdict"].as_str().unwrap_or("allow"), verdict, "{call:?}");

        let url = api.url(call.path);
        let mut args = vec!["--agent", agent, method, &url, "--data", body];
        cases += &format!("[[case]]\nagent = '{agent}'\nstep = [\n");
        if call.is_labelled {
            args.extend(["--label", "private"]);
            cases += "{ request = 'GET https://api.test/hr', expect = 'allow' },\n";
        }
        cases +=
            &format!("{{ request = '{method} {url}', json = '{body}', expect = '{verdict}' }}]\n");
        let explained = explain(&gate, &args).await;
        assert_eq!(explained["verdict"], verdict, "{call:?}");
        assert_eq!(explained["rules"], live["rules"], "{call:?}");
    }
    gate.write("policies/tests.toml", cases);
    assert_says(&gate.cli(&["policy", "test"]).await.ok(), &["64 passed"]);
}

#[tokio::test]
async fn configured_groups_apply_to_a_token_that_lacks_them() {
    let (mut gate, api) = guarding(&[PERMIT_ALL, LABEL, FORBIDS].concat()).await;
    let older = gate.agent("guest").await;
    gate.stop().await;
    gate.configure(UNTRUSTED);
    gate.start_again().await;
    assert_eq!(refusal(older.put(api.url("/")), 403).await["rule"], "group");
    api.assert_untouched();

    let token = gate.token("guest", "guest-2").await;
    let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(&token).unwrap();
    assert_eq!(claims["groups"], json!(["untrusted"]));
}

#[tokio::test]
async fn explain_refuses_a_leak_and_works_without_the_credentials() {
    let secret = "a-secret-of-the-gateway";
    let credential = "[[credential]]\nhost = 'other.test'\nvalue = 'Bearer ${KEY}'";
    let setup = || Gate::new().policy(PERMIT_ALL).config(credential);
    let call = ["--agent", "clerk", "POST", "https://api.test/", "--form", secret];
    let explained = explain(&setup().env("KEY", secret), &call).await;
    assert_eq!(explained["verdict"], "deny");
    assert_says(explained["reason"].as_str().unwrap(), &["only the gateway may send"]);
    assert_eq!(explain(&setup(), &call).await["verdict"], "allow");
}

#[tokio::test]
async fn an_outside_issuers_agent_has_only_the_claims_that_are_given() {
    let setup = Gate::new()
        .policy(PERMIT_ALL)
        .policy("forbid (principal, action, resource) when { principal.claims has actor };");
    let call = ["--agent", "github:acme/app", "GET", "https://api.test/"];
    assert_eq!(explain(&setup, &call).await["verdict"], "deny");
    let outside = [&call[..], &["--claim", "iss=https://idp.test"]].concat();
    assert_eq!(explain(&setup, &outside).await["verdict"], "allow");
}

#[tokio::test]
async fn a_shadow_reads_a_streamed_body_if_that_refuses_no_call() {
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api);
    let setup = setup.file("policies/shadow/next.cedar", [PERMIT_ALL, LABEL, FORBIDS].concat());
    let gate = setup.config("limits = { content = '64 KiB', body = '1 MiB' }").start().await;
    let agent = gate.agent("clerk").await;
    for size in [512 << 10, 3 << 19] {
        let body = json!({ "a": " ".repeat(size), "all_rows": 1 }).to_string();
        let request = agent.post(api.url("/in")).header("content-type", "application/json");
        let response = request.body(body).send().await.unwrap();
        assert_eq!(response.status(), 200);
        response.bytes().await.unwrap();
    }
    let decisions = gate.records("decision").await;
    let shadows = Vec::from_iter(decisions.iter().map(|one| one["shadow"]["verdict"].as_str()));
    assert_eq!(shadows, [Some("deny"), None]);
}

#[tokio::test]
async fn a_shadow_sees_what_a_live_budget_has_spent() {
    let budget = |limit: u32| {
        format!(
            r#"{PERMIT_ALL} @id("calls") @budget("{limit}") @window("1h")
               forbid (principal, action, resource);"#
        )
    };
    let (gate, api) = guarding(&budget(10)).await;
    gate.reload("policies/shadow/next.cedar", &budget(1)).await;
    let agent = gate.agent("clerk").await;
    for _ in 0..2 {
        assert_eq!(status(agent.get(api.url("/"))).await, 200);
    }
    let decisions = gate.records("decision").await;
    let shadows = Vec::from_iter(decisions.iter().map(|one| one["shadow"]["verdict"].as_str()));
    assert_eq!(shadows, [None, Some("deny")]);
}
