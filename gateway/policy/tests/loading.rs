//! Mistakes that stop the rules from loading.

use super::*;

fn error(files: &[(&str, &str)]) -> String {
    crate::base::config::plain(&compile(files).err().unwrap_or_else(|| panic!("{files:?} loads")))
}

/// Each mistake is put on line 2.
#[track_caller]
fn refuses(wrap: impl Fn(&str) -> String, rows: &[(&str, &str)]) {
    for (part, words) in rows {
        let error = error(&[("a.cedar", &format!("{ALL}\n{}", wrap(part)))]);
        assert!(
            error.contains(words) && error.contains("a.cedar:2:") && error.contains("help:"),
            "{part}\n{error}"
        );
    }
}

#[test]
fn a_scope_that_can_never_match() {
    refuses(
        |scope| format!("forbid ({scope});"),
        &[
            (r#"principal, action, resource == Host::"BLOCKED.test""#, r#"Host::"blocked.test""#),
            (r#"principal, action, resource == Host::"blocked.test.""#, r#"Host::"blocked.test""#),
            (r#"principal, action, resource in Domain::"bücher.test""#, "xn--bcher-kva.test"),
            (r#"principal, action, resource == Host::"a.test:443""#, "no scheme, port or path"),
            (r#"principal, action, resource == Host::"*.a.test""#, r#"in Domain::"a.test""#),
            (r#"principal, action, resource == Domain::"a.test""#, "resource in Domain"),
            (r#"principal, action, resource in Domain::"192.0.2.1""#, "lies in no domain"),
            (r#"principal, action, resource == Hots::"a.test""#, "Did you mean `Host`?"),
            (r#"principal == Group::"a", action, resource"#, "principal in Group"),
            (r#"principal, action == Action::"get", resource"#, "Did you mean `GET`?"),
            (r#"principal, action == Action::"http", resource"#, "write `action in`"),
            (r#"principal, action == Action::"files/*", resource"#, "write `action in`"),
            (r#"principal, action == Action::"files/read_*", resource"#, "can never match"),
            (
                r#"principal, action == Action::"GET", resource == Server::"a""#,
                "with this resource",
            ),
            (
                r#"principal, action == Action::"a/t", resource == Server::"b""#,
                "with this resource",
            ),
            ("principal, action in [], resource", "can never match"),
            ("principal == ?principal, action, resource", "template"),
            ("principal, action resource", "unexpected token"),
        ],
    );
}

#[test]
fn a_condition_that_is_wrong() {
    let wrap = |when: &str| {
        format!(r#"forbid (principal, action == Action::"POST", resource) when {{ {when} }};"#)
    };
    refuses(
        wrap,
        &[
            ("context.args.amount > 1", "has"),
            ("context has arsg", "Did you mean `args`?"),
            (r#"context.headers has "X-Mode""#, "`x-mode`"),
            (r#"context.path like "admin/*""#, "starts with /"),
            (r#"context.path == "/a?b=1""#, "no query"),
            (r#"context.path like "/a%2f*""#, "/a%2F*"),
            (r#"context.scheme == "HTTPS""#, "one of"),
            (r#"context.effect == Effect::"Read""#, "read, write and irreversible"),
            (r#"context.effect == "read""#, "help"),
            (r#"context has git.ref && context.git.ref == "main""#, "refs/heads/main"),
            (r#"resource == Host::"A.test""#, r#"Host::"a.test""#),
            (r#"action == Action::"GET""#, "can never match"),
            (
                r#"context.args has a && (context.args.a > 1 || context.args.a == "x")"#,
                "both as a number and as text",
            ),
            (r#"context.args has a && context.args.a.contains({ b: 1 })"#, "one by one"),
            (r#"context.history.contains("private")"#, "no rule gives the label"),
            (r#"context.uri == "a""#, "uri"),
            ("false", "can never match"),
            ("context.args has a && context.args.a > 99.99", "greaterThan(decimal("),
            (r#"context has git && context.git.repository == "Acme/App.git""#, "lower case"),
            (r#"context.findings.contains("aws")"#, "aws-access-key"),
            (r#"context.destinations.contains("Boss@Corp.test")"#, "boss@corp.test"),
            (r#"context.path like "/café/*""#, "/caf%C3%A9/*"),
        ],
    );
}

#[test]
fn a_restriction_that_can_never_match_is_refused_in_a_file_and_compiles_from_the_store() {
    let forbid = |when: &str| format!("forbid (principal, action, resource) when {{ {when} }};");
    let git = |when: &str| forbid(&format!("context has git.ref && {when}"));
    let rows = [
        (forbid(r#"context.path like "/repos/{owner}/hooks*""#), r#"like "/repos/*/hooks*""#),
        (forbid(r#"context.path == "/users/:id""#), r#"like "/users/*""#),
        (forbid(r#"context.path == "/admin/*""#), r#"context.path like "/admin/*""#),
        (forbid(r#"["/a", "/b/*"].contains(context.path)"#), r#"context.path like "/b/*""#),
        (forbid(r#"context.path == "/a" } when { context.path == "/b""#), "`||`"),
        (forbid(r#"context.destinations.contains("*.a.test")"#), "Name each in full"),
        (forbid(r#"principal in Group::"ci-*""#), "no wildcards"),
        (git(r#"context.git.ref like "release/*""#), "refs/heads/release/*"),
        (git(r#"context.git.refs.contains("refs/tags/*")"#), "context.git.ref like"),
        (r#"forbid (principal == Agent::"ci-*", action, resource);"#.into(), "in a group"),
        (r#"forbid (principal == Agent::"github:*", action, resource);"#.into(), "in Group"),
        (
            r#"forbid (principal, action == Action::"f/read", resource) when { context.path like "/etc/*" };"#.into(),
            "`context.args`",
        ),
        (
            r#"permit (principal, action, resource) unless { context.path == "/admin/*" };"#.into(),
            "Only `like` has wildcards",
        ),
    ];
    for (rule, words) in &rows {
        refuses(str::to_owned, &[(rule, words)]);
        assert!(error(&[("shadow/a.cedar", rule)]).contains("shadow/a.cedar:1:"), "{rule}");
        assert!(Rules::compile(snapshot(&[("a.cedar", rule)])).is_ok(), "{rule}");
    }
}

#[test]
fn a_star_or_a_brace_that_can_match_loads() {
    for (when, keys) in [
        (r#"principal in Group::"github:*""#, "groups = ['github:*']"),
        (r#"context.args has action && context.args.action == "s3:*""#, "json.action = 's3:*'"),
        (r#"context.args has text && context.args.text like "*{{*}}*""#, "json.text = '{{a}}'"),
        (r#"context.path like "/index/\*""#, "request = 'GET https://a.test/index/*'"),
        (r#"context.path like "/v1/*:cancel""#, "request = 'GET https://a.test/v1/7:cancel'"),
    ] {
        expect(&forbidding(when), &[(keys, Deny, "guard forbids"), ("", Allow, "")]);
    }
}

#[test]
fn an_annotation_that_is_wrong() {
    refuses(
        |start| format!("{start} (principal, action, resource);"),
        &[
            (r#"@aproval("a") forbid"#, "Did you mean `approval`?"),
            (r#"@approval("a") permit"#, "cannot go on a permit"),
            (r#"@approval("") forbid"#, "@approval cannot be"),
            (r#"@approval forbid"#, "@approval cannot be"),
            (r#"@quorum("2") forbid"#, "needs @approval"),
            (r#"@approval("a") @quorum("0") forbid"#, "@quorum cannot be"),
            (r#"@approval("a") @expire("0s") forbid"#, "@expire cannot be"),
            (r#"@approval("a") @expire("-1h") forbid"#, "@expire cannot be"),
            (r#"@id("all") forbid"#, "already used at a.cedar:1"),
            (r#"@label("a") forbid"#, "cannot go on a forbid"),
            (r#"@budget("1") @window("1h") forbid"#, "needs @id"),
            (r#"@id("b") @budget("1") forbid"#, "needs @window"),
            (r#"@id("b") @budget("-1") @window("1h") forbid"#, "@budget cannot be"),
            (r#"@id("b") @budget("1") @window("1h") @sum("amount") forbid"#, "@sum cannot be"),
        ],
    );
}

#[test]
fn rules_for_the_same_calls_must_agree_on_types() {
    let rule = |resource: &str, value: &str| {
        let scope = format!(r#"principal, action == Action::"POST", resource {resource}"#);
        format!("forbid ({scope}) when {{ context.args has id && context.args.id == {value} }};")
    };
    let number = rule(r#"== Host::"a.test""#, "1");
    compile(&[("a.cedar", &number), ("b.cedar", &rule(r#"== Host::"b.test""#, r#""1""#))]).unwrap();
    let error =
        error(&[("a.cedar", &number), ("b.cedar", &rule(r#"in Domain::"test""#, r#""1""#))]);
    assert!(error.contains("b.cedar:1") && error.contains("as a number at a.cedar:1"), "{error}");
}

#[test]
fn other_files_point_at_their_line() {
    let entry = |keys: &str| format!("\n[[effect]]\nis = 'read'\n{keys}");
    for (path, text, words) in [
        ("effects.toml", entry("host = 'https://a.test'"), "not a host name"),
        ("effects.toml", entry("host = 'a.test'\nmethod = []"), "empty list"),
        ("effects.toml", entry("host = 'a.test'\npath = 'query'"), "starts with /"),
        ("effects.toml", entry("host = 'a.test'\nsummary = '{nope}'"), "cannot show"),
        ("effects.toml", entry("host = 'a.test'\nwhen = 'context.findngs'"), "findings"),
        ("tools/a.json", "{\n\"tools\": 1}".into(), "tools pin a"),
        ("lists/a.txt", "a.test\n*@b.test".into(), "not a destination"),
    ] {
        let error = error(&[(path, &text)]);
        assert!(error.contains(words) && error.contains(&format!("{path}:2:")), "{error}");
    }
}

#[test]
fn deep_and_long_conditions_do_not_overflow_the_stack() {
    let rule = |when: String| {
        format!(r#"permit (principal, action == Action::"POST", resource) when {{ {when} }};"#)
    };
    let nested = |open: &str, close: &str, levels| {
        format!("{}context.port{} > 0", open.repeat(levels), close.repeat(levels))
    };
    let chain = |links: u32| {
        Vec::from_iter((0..links).map(|n| format!("context.port == {n}"))).join(" || ")
    };
    for when in [
        nested("(", ")", 100_000),
        nested("[", "]", 100_000),
        nested("-(", ")", 300),
        chain(20_000),
        format!("context.args{}", ".a".repeat(100_000)),
    ] {
        assert!(compile(&[("a.cedar", &rule(when))]).is_err());
    }
    for when in [nested("(0 + ", ")", 20), chain(900), format!("({}) == true", chain(900))] {
        expect(&rules(&rule(when)), &[("", Allow, "")]);
    }
}
