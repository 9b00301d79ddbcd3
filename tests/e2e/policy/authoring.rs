//! `policy check`, `test` and `explain`, and the recipes in the guide.

use serde_json::json;

use super::*;
use crate::harness::{HOLD_IRREVERSIBLE, Setup, tools};

/// The server `files`, pinned by hand. No command here contacts it.
fn with_files() -> Setup {
    let tool = |effect, properties| json!({ "effect": effect, "definition": { "inputSchema": { "properties": properties } } });
    let text = json!({ "type": "string" });
    let pins = json!({ "tools": {
        "read_file": tool("read", json!({ "path": text })),
        "send": tool("irreversible", json!({ "to": text, "url": text })),
    }});
    Gate::new()
        .config("mcp.files.url = 'http://127.0.0.1:1/'")
        .file("policies/tools/files.json", pins.to_string())
}

#[tokio::test]
async fn check_names_each_mistake_with_its_line() {
    let permit = |scope: &str, when: &str| {
        format!("permit (principal, action {scope}, resource) when {{ {when} }};")
    };
    let send = r#"== Action::"files/send""#;
    let mistakes = [
        (permit(r#"== Action::"files/raed_file""#, "true"), "Did you mean `read_file`?"),
        (permit(r#"in Action::"fils/*""#, "true"), "Did you mean `files`?"),
        (permit(r#"in Action::"files/*""#, "context.args has pth"), "Did you mean `path`?"),
        (
            permit(send, "context.args has to && context.args.to > 1"),
            "pinned schema does not allow",
        ),
        (
            permit(send, r#"context.args has url && context.args.url like "https://a.test*""#),
            "other hosts",
        ),
        (
            permit(
                r#"== Action::"POST""#,
                r#"context.args has to && context.args.to like "*@a.test""#,
            ),
            "stranger's address",
        ),
        (permit(send, "context.strangers.isEmpty()"), "no tool in this rule has destinations"),
        (
            r#"@approval("aprovers") forbid (principal in Group::"coders", action, resource);"#
                .into(),
            "`approvers`?",
        ),
        (
            r#"permit (principal in Group::"codres", action, resource);"#.into(),
            r#"is spelt \"coders\""#,
        ),
    ];
    let setup = mistakes.iter().fold(with_files(), |setup, (rule, _)| setup.policy(rule));
    let setup = setup.file("policies/more.cedar.txt", "");
    let printed = setup.cli(&["policy", "check", "--json"]).await.failed();
    let problems: Vec<_> = printed.lines().collect();
    assert_eq!(problems.len(), mistakes.len() + 1, "{printed}");
    for ((line, (_, words)), problem) in (1..).zip(&mistakes).zip(&problems) {
        assert_says(problem, &[&format!(r#""id":"test.cedar:{line}""#), words]);
    }
    assert_says(problems[mistakes.len()], &["more.cedar.txt", "nothing reads this file"]);
}

#[tokio::test]
async fn every_pack_passes_check_and_validates_under_the_printed_schema() {
    let packs = Vec::from_iter(tollhouse::policy::packs::names().into_iter().map(String::from));
    let files = tollhouse::policy::packs::starter_files(&packs).unwrap();
    let setup = files
        .iter()
        .fold(Gate::new(), |setup, (path, text)| setup.file(&format!("policies/{path}"), text));
    assert_says(&setup.cli(&["policy", "check", "--strict"]).await.ok(), &["0 errors, 0 warnings"]);
    let schema = setup.cli(&["policy", "check", "--schema"]).await.ok().parse().unwrap();
    let cedar: String =
        files.iter().filter(|(path, _)| path.ends_with(".cedar")).map(|file| file.1).collect();
    let result =
        cedar_policy::Validator::new(schema).validate(&cedar.parse().unwrap(), Default::default());
    assert!(result.validation_passed(), "{result}");
}

#[tokio::test]
async fn test_reports_failures_and_rules_that_no_case_reaches() {
    let setup = Gate::new()
        .policy(HOLD_IRREVERSIBLE)
        .policy(r#"@id("reads") permit (principal, action == Action::"GET", resource);"#);
    assert_says(&setup.cli(&["policy", "test"]).await.failed(), &["there are no cases"]);
    let case = |keys: &str| format!("[[case]]\r\nrequest = 'GET https://a.test/'\r\n{keys}\r\n");
    setup.write("policies/tests.toml", case("expect = 'allow'"));
    let passed = setup.cli(&["policy", "test"]).await.ok();
    assert_eq!(passed, "No case reaches: hold-irreversible\n1 case: 1 passed, 0 failed.\n");
    setup.cli(&["policy", "test", "--strict"]).await.failed();

    setup.write(
        "policies/more.tests.toml",
        case("expect = 'deny'") + &case("expect = 'allow'\neffect = 'write'"),
    );
    assert_says(
        &setup.cli(&["policy", "test"]).await.failed(),
        &[
            "FAILED more.tests.toml:1",
            "expected deny, got allow by reads",
            "expected the effect write, got read",
            "3 cases: 1 passed, 2 failed.",
        ],
    );
    setup.write("policies/more.tests.toml", case(""));
    assert_says(
        &setup.cli(&["policy", "test"]).await.failed(),
        &["more.tests.toml:1", "`expect` is missing"],
    );
}

#[tokio::test]
async fn explain_says_what_each_rule_saw_and_what_an_agent_can_reach() {
    let setup = with_files().policy(HOLD_IRREVERSIBLE).policy(
        r#"@id("data") permit (principal in Group::"coders", action == Action::"files/read_file", resource)
           when { context.args has path && context.args.path like "/srv/*" };
           @id("web") permit (principal, action in Action::"http", resource in Domain::"a.test");"#,
    );
    let explain = async |args: &[&str]| {
        setup.cli(&[&["policy", "explain", "--agent", "coder"], args].concat()).await
    };
    let tool = explain(&[
        "--group",
        "coders",
        "files/read_file",
        "--data",
        r#"{"path":"/srv/../\u001b"}"#,
    ])
    .await
    .ok();
    assert_says(
        &tool,
        &["Verdict  deny", "data (permit, test.cedar:4) fails", r#"args.path is "/srv/../"#],
    );
    assert!(!tool.contains('\u{1b}'));
    let http = &explain(&["DELETE", "https://www.a.test/x", "--json"]).await.json()[0];
    assert_eq!((&http["verdict"], &http["rules"]), (&json!("hold"), &json!(["hold-irreversible"])));

    let reach = async |args: &[&str]| {
        let all = explain(&[args, &["--json"]].concat()).await.json();
        Vec::from_iter(all.iter().map(|one| json!([one["id"], one["conditional"], one["limits"]])))
    };
    let web = json!(["http *.a.test", false, ["hold-irreversible"]]);
    assert_eq!(
        reach(&["--group", "coders"]).await,
        [json!(["files/read_file files", true, []]), web.clone()]
    );
    assert_eq!(reach(&[]).await, [web]);
}

/// Each section is a policies folder, and each block is the file named on the line above it.
#[tokio::test]
async fn every_recipe_passes_its_own_cases() {
    let guide = std::fs::read_to_string(tools::source("docs/policy-recipes.md")).unwrap();
    let recipes: Vec<_> = guide.split("\n## ").skip(1).collect();
    assert!(recipes.len() >= 10);
    for recipe in recipes {
        let setup = Gate::new().config(
            "mcp = { files.url = 'http://127.0.0.1:1/', mail.url = 'http://127.0.0.1:1/' }",
        );
        let parts: Vec<_> = recipe.split("```").collect();
        for [before, block] in parts.as_chunks::<2>().0 {
            let name = before.rsplit('`').nth(1).unwrap();
            setup.write(&format!("policies/{name}"), block.split_once('\n').unwrap().1);
        }
        assert!(!setup.cli(&["policy", "check"]).await.ok().contains("leaves out"), "{recipe}");
        setup.cli(&["policy", "test", "--strict"]).await.ok();
    }
}
