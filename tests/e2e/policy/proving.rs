//! `policy diff`, `policy prove` and the ceiling.

use super::*;
use crate::harness::{HOLD_IRREVERSIBLE, Setup, eventually, run, tools};

fn under(pattern: &str) -> String {
    format!(
        r#"@id("api") permit (principal, action in Action::"http", resource == Host::"api.test")
        when {{ context.path like "{pattern}" }};
        {HOLD_IRREVERSIBLE}"#
    )
}

fn with_ceiling(rules: &str) -> Setup {
    Gate::new().policy(rules).file("ceiling/all.cedar", under("/a/*")).config("ceiling = 'ceiling'")
}

#[tokio::test]
async fn a_diff_against_a_revision_covers_rules_and_effects_and_its_examples_are_tests() {
    let setup = Gate::new().policy(&under("/a/*"));
    let commit =
        "git init -q; git add .; git -c user.name=A -c user.email=a@example.com commit -qm rules";
    run(tools::clean("sh").args(["-ec", commit]).current_dir(setup.folder())).await.ok();
    let diff = async |more: &[&str]| setup.cli(&[&["policy", "diff", "HEAD"], more].concat()).await;
    assert_says(&diff(&[]).await.ok(), &["as before"]);
    let config = std::fs::read_to_string(setup.path("tollhouse.toml")).unwrap();
    setup.write("tollhouse.toml", format!("{config}[agent.intern]\ngroups = ['clerks']"));
    let joined = diff(&[]).await;
    assert!(
        joined.code == Some(2) && joined.stdout.contains("intern joins the group clerks"),
        "{joined:?}"
    );
    setup.write("tollhouse.toml", config);

    setup.write("policies/test.cedar", under("/a/b/*"));
    assert_says(&diff(&[]).await.ok(), &["Newly denied", "Nothing is wider"]);

    setup.write("policies/test.cedar", under("/a*"));
    setup.write(
        "policies/effects.toml",
        "[[effect]]\nhost = 'api.test'\nmethod = 'PUT'\nis = 'write'",
    );
    assert_says(
        &diff(&[]).await.failed(),
        &["Newly allowed: GET", "Newly unheld: PUT on api.test"],
    );
    assert_says(&diff(&["--markdown"]).await.failed(), &["### Newly unheld", "```toml"]);
    let found = diff(&["--json"]).await.stdout;
    let cases = found.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let cases = Vec::from_iter(cases.map(|it| it["case"].as_str().unwrap().to_owned()));
    setup.write("policies/tests.toml", cases.join("\n"));
    let passed = format!("{} passed", cases.len());
    assert_says(&setup.cli(&["policy", "test"]).await.ok(), &[&passed]);

    let unknown = setup.cli(&["policy", "diff", "no-such"]).await;
    assert_eq!(unknown.code, Some(2));
    assert_says(&unknown.stderr, &["neither a folder nor a git revision"]);
}

#[tokio::test]
async fn a_proof_exits_with_its_answer_and_only_a_solver_gives_one() {
    let setup = with_ceiling(&under("/a/b/*"));
    let prove = ["policy", "prove", "--within", "ceiling"];
    assert_says(&setup.cli(&prove).await.ok(), &["Proved"]);

    setup.write("policies/test.cedar", under("/a/b/*").replace(HOLD_IRREVERSIBLE, ""));
    assert_says(&setup.cli(&prove).await.failed(), &["Not held", "expect = \"hold\""]);
    assert_says(&setup.cli(&["policy", "check"]).await.failed(), &["beyond the ceiling"]);

    let limit = |most| {
        under("/a/*")
            .replace("like", &format!("!= \"\" && context.port < {most} && context.path like"))
    };
    setup.write("policies/test.cedar", limit(500));
    setup.write("ceiling/all.cedar", limit(600));
    setup.cli(&prove).await.ok();
    for (solver, words) in [("no-such-program", "apt install cvc5"), ("false", "Cannot tell")] {
        let ran = run(setup.command(&prove).env("CVC5", solver)).await;
        assert_eq!(ran.code, Some(2), "{ran:?}");
        assert_says(&(ran.stdout + &ran.stderr), &[words]);
    }
    assert_says(&setup.env("CVC5", "false").refused().await, &["could not be proved"]);
}

#[tokio::test]
async fn rules_beyond_the_ceiling_refuse_a_start_and_a_reload() {
    assert_says(&with_ceiling(&under("/*")).refused().await, &["beyond the ceiling"]);
    let inside = Gate::new().file("policies/c/a.cedar", "").config("ceiling = 'policies/c'");
    assert_says(&inside.refused().await, &["lies in the policies folder"]);

    let api = Upstream::tls("api.test").await;
    let gate = with_ceiling(&under("/a/b/*")).upstream(&api).start().await;
    let agent = gate.agent("coder").await;
    gate.write("policies/test.cedar", under("/*"));
    eventually("the refusal", async || gate.stderr().contains("beyond the ceiling").then_some(()))
        .await;
    assert_eq!(status(agent.get(api.url("/b"))).await, 403);
    api.assert_untouched();

    gate.reload("ceiling/all.cedar", &under("/*")).await;
    assert_eq!(status(agent.get(api.url("/b"))).await, 200);
}

#[tokio::test]
async fn check_finds_a_shadowed_rule_if_it_has_the_solver() {
    let setup = Gate::new().policy(&under("/a/*")).policy(
        r#"permit (principal, action == Action::"GET", resource == Host::"api.test") when { context.path == "/a/b" };"#,
    );
    let check = ["policy", "check", "--strict"];
    assert_says(&setup.cli(&check).await.failed(), &["already permits"]);
    let without = run(setup.command(&check).env("CVC5", "no-such-program")).await;
    assert_says(&without.stderr, &["were not looked for", "apt install cvc5"]);
}
