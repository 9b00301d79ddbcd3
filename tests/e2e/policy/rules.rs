//! Loading and reloading.

use rustix::process::Signal;

use super::*;
use crate::harness::{HOLD_IRREVERSIBLE, PERMIT_ALL, eventually};

#[tokio::test]
async fn a_rule_that_can_never_match_stops_start_up() {
    let rule = "// The list\r\nforbid (principal, action, resource == Host::\"BLOCKED.test\");\r\n";
    let said = Gate::new().file("policies/hosts.cedar", format!("\u{feff}{rule}")).refused().await;
    assert_says(&said, &["hosts.cedar:2:", "can never match", "Host::\"blocked.test\""]);

    let zero = r#"@approval("approvers") @quorum("0") forbid (principal, action, resource);"#;
    assert_says(&Gate::new().policy(zero).refused().await, &["test.cedar:1:", "@quorum"]);

    let effect = "[[effect]]\nhost = 'api.test'\npath = 'query'\nis = 'read'";
    assert_says(&Gate::new().config(effect).refused().await, &["tollhouse.toml:", "starts with /"]);
}

#[tokio::test]
async fn an_empty_policy_denies_everything_and_an_unpinned_server_does_not_matter() {
    let (gate, api) = guarding("").await;
    let agent = gate.agent("coder").await;
    let problem = refusal(agent.get(api.url("/")), 403).await;
    assert_eq!(problem["reason"], "No rule permits GET on api.test for the agent coder.");
    gate.reload(
        "policies/test.cedar",
        r#"permit (principal, action == Action::"files/read", resource);"#,
    )
    .await;
    assert_eq!(status(agent.get(api.url("/"))).await, 403);
    api.assert_untouched();
    assert_eq!(verdicts(&gate).await, ["deny", "deny"]);
}

#[tokio::test]
async fn a_reload_takes_all_files_or_none() {
    let (mut gate, api) = guarding(&format!("{PERMIT_ALL}{HOLD_IRREVERSIBLE}")).await;
    let agent = gate.agent("coder").await;
    let said = async |gate: &Gate, words: &str, times| {
        eventually(words, async || (gate.stderr().matches(words).count() >= times).then_some(()))
            .await;
    };

    gate.write("policies/wrong.cedar", "\n@aproval(\"a\") forbid (principal, action, resource);");
    said(&gate, "the old rules stay in force", 1).await;
    assert_says(&gate.stderr(), &["wrong.cedar:2:", "Did you mean `approval`?"]);
    gate.write(
        "policies/more/reads.cedar",
        r#"@id("no-reads") forbid (principal, action == Action::"GET", resource);"#,
    );
    said(&gate, "the old rules stay in force", 2).await;
    assert_eq!(status(agent.get(api.url("/"))).await, 200);

    gate.reload("policies/wrong.cedar", "").await;
    assert_eq!(refusal(agent.get(api.url("/")), 403).await["rule"], "no-reads");
    assert_eq!(status(agent.post(api.url("/query"))).await, 428);

    gate.configure("[[effect]]\nhost = 'api.test'\nmethod = 'POST'\npath = '/query'\nis = 'read'");
    said(&gate, "rules reloaded", 2).await;
    assert_eq!(status(agent.post(api.url("/query"))).await, 200);

    // Polling is silent while nothing changes, so this line is the signal's.
    gate.signal(Signal::HUP);
    said(&gate, "rules reloaded, and unchanged", 1).await;

    assert_eq!(api.seen().len(), 2);
    assert_eq!(gate.records("rules").await.len(), 3);
    assert!(gate.records("admin").await.iter().any(|record| record["action"] == "rules_rejected"));
}

#[tokio::test]
async fn a_shadow_policy_is_recorded_and_enforces_nothing() {
    let (gate, api) = guarding(r#"permit (principal, action == Action::"GET", resource);"#).await;
    let candidate = r#"@id("docs") permit (principal, action in Action::"http", resource) when { context.path == "/docs" };"#;
    gate.reload("policies/shadow/next.cedar", candidate).await;
    let agent = gate.agent("coder").await;
    assert_eq!(status(agent.get(api.url("/docs"))).await, 200);
    assert_eq!(status(agent.get(api.url("/other"))).await, 200);
    assert_eq!(status(agent.put(api.url("/docs"))).await, 403);
    assert_eq!(api.seen().len(), 2);
    let decisions = gate.records("decision").await;
    let shadows =
        Vec::from_iter(decisions.iter().map(|record| record["shadow"]["verdict"].as_str()));
    assert_eq!(shadows, [None, Some("deny"), Some("allow")]);
    assert_says(&gate.cli(&["audit", "show"]).await.ok(), &["shadow: deny"]);
}

#[tokio::test]
async fn a_dead_forbid_is_refused_at_start_up_at_a_reload_and_by_check() {
    let dead = r#"forbid (principal, action, resource) when { context.path == "/admin/*" };"#;
    let words = ["dead.cedar:1:", "can never match", r#"like "/admin/*""#];
    let setup = Gate::new().file("policies/dead.cedar", dead);
    assert_says(&setup.cli(&["policy", "check"]).await.failed(), &words);
    assert_says(&setup.refused().await, &words);

    let (gate, _api) = guarding("").await;
    gate.write("policies/dead.cedar", dead);
    eventually("the refusal", async || gate.stderr().contains("old rules stay").then_some(()))
        .await;
    assert_says(&gate.stderr(), &words);
}

#[tokio::test]
async fn a_limit_that_an_omitted_value_slips_past_is_reported_at_every_load() {
    let limit =
        "forbid (principal, action, resource) when { context.args has n && context.args.n > 9 };";
    let warning = "a call that leaves out `args.n`";
    let (gate, _api) = guarding(limit).await;
    assert_says(&gate.stderr(), &["test.cedar:1", warning]);
    gate.reload("policies/more.cedar", PERMIT_ALL).await;
    assert_eq!(gate.stderr().matches(warning).count(), 2);
    assert_says(&gate.cli(&["policy", "check"]).await.ok(), &[warning]);
    gate.cli(&["policy", "check", "--strict"]).await.failed();
}

#[tokio::test]
async fn an_effect_lets_nothing_through_that_it_does_not_name() {
    let api = Upstream::tls("api.test").await;
    let effects = "effect = [
        { host = 'api.test', path = '/search/*', is = 'read' },
        { host = 'api.test', path = '/Purge/', is = 'irreversible' },
    ]";
    let setup = Gate::new().policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE).config(effects);
    let gate = setup.upstream(&api).start().await;
    let agent = gate.agent("coder").await;
    let search = api.url("/search/index");
    for request in [agent.delete(&search), agent.post(&search), agent.get(api.url("/purge"))] {
        assert_eq!(status(request).await, 428);
    }
    api.assert_untouched();
    assert_eq!(status(agent.get(&search)).await, 200);
}
