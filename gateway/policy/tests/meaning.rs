//! Verdicts, effects, pins and what a request means.

use serde_json::json;

use super::*;
use crate::model::McpAction;

const STARTER: &str = include_str!("../../../policies/starter.cedar");

fn pins(tools: serde_json::Value) -> String {
    json!({ "tools": tools }).to_string()
}

#[test]
fn an_approval_never_widens_access_and_no_permit_gets_around_it() {
    let more = r#"
        permit (principal in Group::"coders", action, resource in Domain::"a.test");
        @id("two") @approval("finance") @quorum("2") forbid (principal, action == Action::"PUT", resource);
        @id("never") @reason("Not here") forbid (principal, action == Action::"DELETE", resource);"#;
    let rules = compile(&[("starter.cedar", STARTER), ("more.cedar", more)]).unwrap();
    let coder = |request: &str| format!("groups = ['coders']\nrequest = '{request}'");
    expect(
        &rules,
        &[
            (&coder("GET https://www.a.test/"), Allow, ""),
            (
                &(coder("GET https://a.test/") + "\nfindings = ['key']"),
                Hold,
                "a token or a private key",
            ),
            (&coder("POST https://a.test/"), Hold, "This cannot be undone."),
            (&coder("websocket https://a.test/"), Hold, ""),
            (&coder("tunnel a.test:443"), Hold, ""),
            (&coder("DELETE https://a.test/"), Deny, "Not here."),
            (&coder("delete https://a.test/"), Deny, "capitals"),
            (&coder("POST https://nota.test/"), Deny, "No rule permits POST on nota.test"),
            ("request = 'POST https://a.test/'", Deny, "No rule permits"),
        ],
    );
    let needs = ask(&rules, &coder("PUT https://a.test/")).needs;
    let needs: Vec<_> = needs.iter().map(|need| (&*need.group, need.quorum)).collect();
    assert_eq!(needs, [("finance", 2), ("approvers", 1)]);
    assert_eq!(ask(&rules, &coder("GET https://a.test/")).rules, ["more.cedar:2"]);
    expect(&super::rules(""), &[("request = 'GET https://a.test/'", Deny, "No rule permits")]);
}

#[test]
fn a_rule_about_fields_needs_no_scope() {
    let when = r#"context.path like "/admin/*" || context.headers has x || context has git.ref || context.args has x"#;
    expect(
        &rules(&format!("{ALL} forbid (principal, action, resource) when {{ {when} }};")),
        &[
            ("request = 'tunnel a.test:443'", Allow, ""),
            ("request = 'get_prompt files a'", Allow, ""),
            ("request = 'get_prompt files a'\nargs.x = 1", Deny, ""),
            ("request = 'GET https://a.test/admin/a'", Deny, ""),
        ],
    );
}

#[test]
fn the_strictest_effect_entry_wins_and_gives_the_summary() {
    let effects = r#"
        [[effect]]
        host = "*.test"
        path = "/{owner}/{repo}/git-receive-pack"
        when = 'context has git.ref && (context.git.deletion || !(context.git.ref like "refs/heads/agent/*"))'
        is = "irreversible"
        summary = "Change {git.ref} in {owner}/{repo}"
        [[effect]]
        host = "api.test"
        path = "*/git-receive-pack"
        when = "context has git.ref"
        is = "write"
        [[effect]]
        host = "API.test"
        method = ["GET", "POST"]
        path = "/graphql"
        when = 'context has graphql && context.graphql.operation == "query"'
        is = "read"
        [[effect]]
        host = "api.test"
        path = "/graphql"
        when = 'context has graphql && context.graphql.operation != "query" && context.graphql.field != "addComment"'
        is = "irreversible"
        [[effect]]
        host = "api.test"
        path = "/graphql"
        when = 'context has graphql && context.graphql.field == "addComment"'
        is = "write"
        [[effect]]
        host = "api.test"
        method = "post"
        path = "/x"
        is = "irreversible"
        summary = ["Refund {money args.amount args.currency}", "Refund all"]"#;
    let rules = compile(&[("a.cedar", ALL), ("effects.toml", effects)]).unwrap();
    let push = |refs: &str| {
        format!("request = 'POST https://api.test/a/b/git-receive-pack'\npush = {refs}")
    };
    let graphql = |keys: &str| format!("request = 'POST https://api.test/graphql'\n{keys}");
    use Effect::{Irreversible, Read, Write};
    for (keys, effect, summary) in [
        (push("[]"), Read, None),
        ("request = 'POST https://api.test/a/b/git-upload-pack'".into(), Read, None),
        (push("['refs/heads/agent/a']"), Write, None),
        (push("[':refs/heads/agent/a']"), Irreversible, None),
        (
            push("['refs/heads/agent/a', 'refs/tags/v1']"),
            Irreversible,
            Some("Change refs/tags/v1 in a/b"),
        ),
        (graphql("graphql = '{ viewer }'"), Read, None),
        (graphql("graphql = 'mutation { addComment }'"), Write, None),
        (graphql("graphql = 'mutation { addComment addComment: merge }'"), Irreversible, None),
        (
            graphql("json = [{ query = '{ a }' }, { query = 'mutation { merge }' }]"),
            Irreversible,
            None,
        ),
        (graphql("json = { query = '{ a }', Query = 'mutation { merge }' }"), Irreversible, None),
        (graphql("json.extensions.persistedQuery = 1"), Irreversible, None),
        ("request = 'GET https://api.test/graphql?query=%7Ba%7D'".into(), Read, None),
        (
            "request = 'GET https://api.test/graphql?query=mutation%7Ba%7D'".into(),
            Irreversible,
            None,
        ),
        ("request = 'GET https://api.test/graphql?query=%7B'".into(), Irreversible, None),
        ("form = 'amount=14000&currency=usd'".into(), Irreversible, Some("Refund 140.00 USD")),
        (
            "json = { amount = 14000, currency = 'jpy' }".into(),
            Irreversible,
            Some("Refund 14000 JPY"),
        ),
        (String::new(), Irreversible, Some("Refund all")),
    ] {
        assert_eq!(ask(&rules, &keys).effect, effect, "{keys}");
        let shown = rules.summary(&test_case(&keys).call().unwrap());
        assert!(summary.is_none_or(|summary| summary == shown), "{keys}: {shown}");
    }
}

#[test]
fn a_tool_must_be_pinned_and_its_arguments_must_fit() {
    let path = json!({ "properties": { "path": { "type": "string" } }, "required": ["path"] });
    let tool = |schema: &serde_json::Value| json!({ "effect": "read", "definition": { "inputSchema": schema } });
    let pins = pins(json!({
        "read": tool(&path),
        "hidden": tool(&path),
        "remote": tool(&json!({ "$ref": "https://schemas.invalid/a.json" })),
        "loop": tool(&json!({ "$ref": "#" })),
    }));
    let cedar = r#"
        permit (principal, action in [Action::"f/read", Action::"f/new"], resource)
        when { context.args has path && context.args.path like "/srv/*" };
        permit (principal, action in [Action::"f/remote", Action::"f/loop", Action::"unpinned/*"], resource);"#;
    let rules = compile(&[("a.cedar", cedar), ("tools/f.json", &pins)]).unwrap();
    expect(
        &rules,
        &[
            ("tool = 'f/read'\nargs.path = '/srv/a'", Allow, ""),
            ("tool = 'f/read'\nargs.path = '/etc/a'", Deny, "permits other values of `args.path`"),
            (
                "tool = 'f/read'\nargs = { path = '/srv/a', mode = 1 }",
                Deny,
                r#"no argument "mode""#,
            ),
            ("tool = 'f/read'\nargs.path = 1", Deny, "arguments/path"),
            ("tool = 'f/read'", Deny, "required"),
            ("tool = 'f/hidden'", Deny, "No rule permits"),
            // What a schema refers to is never fetched, and so not checked.
            ("tool = 'f/remote'", Allow, ""),
            ("tool = 'f/new'\nargs.path = '/srv/a'", Deny, "tools pin f"),
            ("tool = 'unpinned/a'", Deny, "not pinned"),
        ],
    );
    // A schema that refers only to itself must not hang or overflow the stack.
    assert_eq!(ask(&rules, "tool = 'f/loop'").effect, Effect::Read);
    let visible = |name: &&str| {
        rules.could_permit(&test_case("").actor(), "f", &McpAction::Tool { name: (*name).into() })
    };
    assert_eq!(Vec::from_iter(["read", "hidden", "new"].into_iter().filter(visible)), ["read"]);
}

#[test]
fn strangers_are_on_no_list_and_not_granted() {
    let schema = json!({ "properties": { "to": {}, "cc": {}, "text": {} } });
    let pins = pins(json!({
        "send": { "effect": "write", "destinations": ["to", "cc"], "definition": { "inputSchema": schema } },
    }));
    let cedar = r#"@approval("a") forbid (principal, action, resource) unless { context.strangers.isEmpty() };"#;
    let files = [
        ("a.cedar", ALL),
        ("b.cedar", cedar),
        ("tools/m.json", &pins),
        ("lists/us.txt", "*.corp.test"),
    ];
    let rules = compile(&files).unwrap();
    for (keys, verdict) in [
        ("args = { to = ['A@corp.test'], text = 'see https://wiki.corp.test/a' }", Allow),
        ("args = { to = 'a@corp.test', cc = ['b@corp.test', 'c@evil.test'] }", Hold),
        ("args = { to = 'a@corp.test', text = [{ a = 'see www.evil.test' }] }", Hold),
        ("args.to = [{ address = 'a@corp.test' }]", Hold),
        ("args.to = 'c@evil.test'\nclaims.destinations = ['C@evil.test']", Allow),
        ("args.to = 'd@evil.test'\nclaims.destinations = ['c@evil.test']", Hold),
    ] {
        expect(&rules, &[(&format!("tool = 'm/send'\n{keys}"), verdict, "")]);
    }
}

#[test]
fn approving_an_amount_that_cannot_be_read_uses_the_budget_up() {
    let budget = r#"@id("b") @approval("a") @budget("100") @sum("args.amount") @window("1h")"#;
    let rules = rules(&format!("{ALL} {budget} forbid (principal, action, resource);"));
    let decision = ask(&rules, "json.amount = '5000'");
    let charge = &decision.history_update.charges[0];
    assert!(decision.verdict == Hold && charge.amount > charge.budget.limit, "{decision:?}");
}

#[test]
fn a_sum_needs_its_field_in_every_element() {
    let budget = r#"@id("b") @budget("100") @sum("args.orders[].items[].price") @window("1h")"#;
    let rules = rules(&format!("{ALL} {budget} forbid (principal, action, resource);"));
    let with = |order: &str| format!(r#"{{"orders":[{{"items":[{{"price":1}}]}},{order}]}}"#);
    expect_json(&rules, &[(&with(r#"{"items":[{"price":0},{"price":99}]}"#), Allow, "")]);
    for order in [
        r#"{"items":[{"price":0},{"id":"sku"}]}"#,
        r#"{"items":[{"price":null}]}"#,
        r#"{"items":[{"price":0},null]}"#,
        r#"{"items":[]}"#,
        "{}",
    ] {
        expect_json(&rules, &[(&with(order), Deny, "is missing from an element")]);
    }
    let form = "form = 'orders[0][items][0][price]=1&orders[0][items][1][id]=sku'";
    expect(&rules, &[(form, Deny, "is missing from an element")]);
}

#[test]
fn only_calls_that_meet_a_label_or_a_budget_touch_the_history() {
    let rules = rules(&format!(
        r#"{ALL}
        @label("private") permit (principal, action == Action::"GET", resource) when {{ context.path == "/me" }};
        forbid (principal, action == Action::"PUT", resource) when {{ context.history.contains("private") }};
        @id("b") @budget("100") @sum("args.amount") @window("1h")
        forbid (principal, action == Action::"POST", resource) when {{ context.path == "/x" }};"#
    ));
    let history_update =
        |request: &str| ask(&rules, &format!("request = '{request}'")).history_update;
    assert!(
        history_update("GET https://a.test/").is_empty()
            && history_update("POST https://a.test/y").is_empty()
    );
    assert!(history_update("PUT https://a.test/").consulted);
    assert!(history_update("GET https://a.test/me").labels.contains("private"));
    assert_eq!(ask(&rules, "json.amount = 0.25").history_update.charges[0].amount, 2500);
    expect_json(
        &rules,
        &[
            (r#"{"amount":100}"#, Allow, ""),
            (
                r#"{"amount":100.01}"#,
                Deny,
                "budget of 100 of `args.amount` in 1h for this agent (0 used)",
            ),
            (r#"{"amount":-5}"#, Deny, "is negative"),
            ("{}", Deny, "is missing"),
        ],
    );
}

#[test]
fn housekeeping_needs_something_that_could_be_allowed() {
    let rules = rules(
        r#"permit (principal, action == Action::"get_prompt", resource == Server::"docs")
           when { context.name == "intro" };
           permit (principal, action, resource == Server::"vault");
           forbid (principal, action, resource == Server::"vault");"#,
    );
    let actor = test_case("").actor();
    for (server, verdict) in [("docs", Allow), ("vault", Deny), ("other", Deny)] {
        let call = Call::Mcp(crate::model::McpCall {
            server: server.into(),
            method: "ping".into(),
            action: crate::model::McpAction::Housekeeping,
            params: crate::base::json::raw(&()),
            findings: BTreeSet::new(),
        });
        let decision = rules.decide(&actor, &call, Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(decision.verdict, verdict, "{server}");
        assert_eq!(rules.could_use(&actor, server), verdict == Allow, "{server}");
    }
}
