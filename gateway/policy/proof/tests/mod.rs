mod generated;
mod packs;

use super::{Comparison, Direction, Widening};
use crate::policy::author::Simulated;
use crate::policy::{Rules, Settings, Snapshot};

const GET: &str = r#"principal, action == Action::"GET", resource == Host::"a.test""#;
const POST: &str = r#"principal, action == Action::"POST", resource == Host::"a.test""#;
const ALL: &str = "permit (principal, action, resource);";
const STARTER: &str = include_str!("../../../../policies/starter.cedar");

fn try_rules(files: &[(&str, &str)]) -> miette::Result<Rules> {
    // A rule with no id is named by its line.
    let apart = |text: &str| {
        text.replace("; permit", ";\npermit")
            .replace("; forbid", ";\nforbid")
            .replace("; @", ";\n@")
    };
    let files = files.iter().map(|(path, text)| ((*path).into(), apart(text))).collect();
    Rules::load(Snapshot { files, settings: Settings::default() })
}

fn rules(files: &[(&str, &str)]) -> Rules {
    try_rules(files).unwrap()
}

fn cedar(text: &str) -> Rules {
    rules(&[("a.cedar", text)])
}

fn said(comparison: &Comparison) -> String {
    let differences = comparison.differences.iter().map(|it| {
        format!("{}\n{}", it.describe(Direction::NewIsWider), it.case(Direction::NewIsWider))
    });
    let doubts = comparison.doubts.iter().map(|it| it.describe(Direction::NewIsWider));
    Vec::from_iter(differences.chain(doubts)).join("\n")
}

/// Each example is read back from its text, and decided anew.
#[track_caller]
fn assert_real(comparison: &Comparison, wider: &Rules, narrower: &Rules) {
    for difference in &comparison.differences {
        let text = difference.case(Direction::NewIsWider);
        let mut file: std::collections::BTreeMap<String, Vec<_>> = toml::from_str(&text).unwrap();
        let case = file.remove("case").unwrap().remove(0);
        let simulated = Simulated::as_given(&case).unwrap();
        let verdicts = [wider, narrower].map(|it| simulated.decide(it, &case).unwrap().verdict);
        assert_eq!(verdicts, [difference.wider.verdict, difference.narrower.verdict], "{text}");
    }
}

#[track_caller]
fn assert_within(rules: &Rules, ceiling: &Rules) {
    assert_eq!(said(&rules.beyond(ceiling).unwrap()), "");
}

/// `wider` goes beyond in this way, by an example that has these words, and `narrower` does not.
#[track_caller]
fn assert_wider(wider: &Rules, narrower: &Rules, widening: &Widening, words: &str) {
    let comparison = wider.beyond(narrower).unwrap();
    let is_shown = |it: &super::Difference| {
        it.widening == *widening && it.case(Direction::NewIsWider).contains(words)
    };
    assert!(
        comparison.differences.iter().any(is_shown),
        "{widening:?} {words}:\n{}",
        said(&comparison)
    );
    assert_real(&comparison, wider, narrower);
    assert_within(narrower, wider);
}

#[test]
fn each_kind_of_condition_is_compared() {
    for (wider, narrower, words) in [
        (r#"context.path like "/a*""#, r#"context.path like "/a/*""#, "/a"),
        (
            "context.args has n && context.args.n <= 101",
            "context.args has n && context.args.n <= 100",
            "101",
        ),
        (
            r#"context.args has n && context.args.n.lessThan(decimal("2.5"))"#,
            r#"context.args has n && context.args.n.lessThan(decimal("2.4999"))"#,
            "2.4999",
        ),
        (
            r#"context.query has q && ["a", "b"].contains(context.query.q)"#,
            r#"context.query has q && context.query.q == "a""#,
            "?q=b",
        ),
        (r#"principal in [Group::"x", Group::"y"]"#, r#"principal in Group::"x""#, r#"["y"]"#),
        (r#"principal != Agent::"x""#, r#"principal == Agent::"y""#, "agent"),
        (
            r#"context.time < datetime("2031-01-01")"#,
            r#"context.time < datetime("2030-01-01")"#,
            "2030-",
        ),
        (
            r#"context.time.toTime() < duration("18h")"#,
            r#"context.time.toTime() < duration("17h")"#,
            "T17:",
        ),
        // The present is an example too, but not for ever.
        (
            r#"context.time < datetime("2090-01-01")"#,
            r#"context.time < datetime("2021-01-01")"#,
            "time = ",
        ),
        (
            r#"context.args has at && context.args.at.isInRange(ip("10.0.0.0/8"))"#,
            r#"context.args has at && context.args.at.isInRange(ip("10.0.0.0/9"))"#,
            "10.",
        ),
        (
            r#"context.args has file && context.args.file like "/srv/*""#,
            r#"context.args has file && context.args.file like "/srv/a/*""#,
            "/srv/",
        ),
        (
            r#"context.args has file && context.args.file like "docs/*""#,
            r#"context.args has file && context.args.file like "docs/a/*""#,
            "docs/",
        ),
        (
            r#"context has git.ref && context.git.ref like "refs/heads/*""#,
            r#"context has git.ref && context.git.ref == "refs/heads/a""#,
            "push",
        ),
        (
            r#"context has graphql && context.graphql.operation != "subscription""#,
            r#"context has graphql && context.graphql.operation == "query""#,
            "mutation",
        ),
        (
            r#"principal.claims has team && principal.claims.team like "a*""#,
            r#"principal.claims has team && principal.claims.team == "ab""#,
            "team",
        ),
        (
            r#"context.headers has "x-mode""#,
            r#"context.headers has "x-mode" && context.headers["x-mode"] == "safe""#,
            "x-mode",
        ),
        ("context.port >= 443", "context.port == 443", "a.test:"),
        (
            "context.args has n && -context.args.n + 1 >= 0",
            "context.args has n && -context.args.n + 1 >= 0 && context.args.n != 1",
            "1",
        ),
    ] {
        let [wider, narrower] =
            [wider, narrower].map(|it| cedar(&format!("permit ({POST}) when {{ {it} }};")));
        assert_wider(&wider, &narrower, &Widening::Allowed, words);
    }
}

#[test]
fn a_host_is_in_the_domains_of_its_suffixes_and_no_others() {
    let on = |resource: &str| cedar(&format!("permit (principal, action, resource {resource});"));
    assert_wider(
        &on(r#"in Domain::"a.test""#),
        &on(r#"== Host::"x.a.test""#),
        &Widening::Allowed,
        "a.test",
    );
    assert_wider(
        &on(r#"in Domain::"test""#),
        &on(r#"in Domain::"a.test""#),
        &Widening::Allowed,
        ".test",
    );
    let all_but =
        cedar(&format!(r#"{ALL} forbid (principal, action, resource in Domain::"b.test");"#));
    assert_within(&on(r#"in Domain::"a.test""#), &all_but);
}

#[test]
fn a_forbid_that_fails_counts() {
    let permit = cedar(&format!("permit ({POST}) when {{ context.args has n }};"));
    let never = "context.args has n && context.args.n > 5 && context.args.n < 3";
    let ceiling = cedar(&format!(
        "permit ({POST}) when {{ context.args has n }}; forbid ({POST}) when {{ {never} }};"
    ));
    assert_wider(&permit, &ceiling, &Widening::Allowed, "another type");
}

#[test]
fn a_path_is_also_read_as_lenient_servers_do() {
    let ceiling =
        cedar(&format!(r#"permit ({GET}); forbid ({GET}) when {{ context.path == "/a/admin" }};"#));
    let by_segment = r#"context.path like "/b/*" && !(context.path like "*/*/*/*")"#;
    assert_within(&cedar(&format!("permit ({GET}) when {{ {by_segment} }};")), &ceiling);
    let other_case = cedar(&format!(r#"permit ({GET}) when {{ context.path like "/a/A*" }};"#));
    let found = said(&other_case.beyond(&ceiling).unwrap());
    assert!(found.contains("/a/Admin"), "{found}");
}

#[test]
fn approvals_grants_budgets_and_labels_count() {
    let with = |notes: &str| cedar(&format!(r#"{ALL} @id("r") {notes} forbid ({POST});"#));
    let (approval, budget) = (Widening::Approval("r".into()), Widening::Budget("r".into()));
    let daily = r#"@budget("5") @window("24h")"#;
    for (wider, narrower, widening) in [
        (r#"@approval("a")"#, "", &Widening::Allowed),
        (r#"@approval("a")"#, r#"@approval("a") @quorum("2")"#, &approval),
        (r#"@approval("a") @grant("1h")"#, r#"@approval("a")"#, &approval),
        (r#"@approval("a") @grant("2h")"#, r#"@approval("a") @grant("1h")"#, &approval),
        (r#"@budget("6") @window("24h")"#, daily, &budget),
        (r#"@budget("5") @window("1h")"#, daily, &budget),
        (&format!(r#"{daily} @per("actor")"#), daily, &budget),
        (&format!(r#"{daily} @approval("a")"#), daily, &budget),
    ] {
        assert_wider(&with(wider), &with(narrower), widening, "POST");
    }
    assert_wider(&cedar(ALL), &with(r#"@approval("a")"#), &Widening::Unheld, "POST");
    assert_wider(&cedar(ALL), &with(daily), &budget, "POST");
    assert!(
        !with(r#"@approval("a")"#)
            .beyond(&with(r#"@approval("b")"#))
            .unwrap()
            .differences
            .is_empty()
    );
    let halves = ["/a*", "/b*"].map(|path| format!(r#"@id("{path}") {daily} forbid ({POST}) when {{ context.path like "{path}" }}; permit ({POST}) when {{ context.path like "{path}" }};"#));
    assert_eq!(
        cedar(&halves.concat()).beyond(&with(daily)).unwrap().differences[0].widening,
        budget
    );

    let labelled = |path: &str, rest: &str| {
        cedar(&format!(
            r#"permit ({GET}); @label("l") permit ({GET}) when {{ context.path like "{path}" }}; {rest}"#
        ))
    };
    let (bars, opens) = (
        format!(r#"forbid ({GET}) when {{ context.history.contains("l") }};"#),
        format!(r#"permit ({POST}) when {{ context.history.contains("l") }};"#),
    );
    assert_wider(
        &labelled("/a/*", &bars),
        &labelled("/a*", &bars),
        &Widening::Label("l".into()),
        "/a",
    );
    let found = labelled("/a*", &opens).beyond(&labelled("/a/*", &opens)).unwrap();
    assert_eq!(found.differences[0].widening, Widening::ExtraLabel("l".into()));
}

#[test]
fn each_side_has_its_own_effects_lists_and_pins() {
    let policy = format!("{STARTER}\n{ALL}");
    let with = |path: &str, text: &str| rules(&[("a.cedar", &policy), (path, text)]);
    let effect = |more: &str| {
        with(
            "effects.toml",
            &format!("[[effect]]\nhost = 'a.test'\nmethod = 'POST'\npath = '/x/{{id}}'\n{more}"),
        )
    };
    assert_wider(
        &effect("is = 'write'"),
        &effect("is = 'irreversible'"),
        &Widening::Unheld,
        "/x/x",
    );
    assert_wider(
        &effect("is = 'write'\naudience = 'own'"),
        &effect("is = 'write'"),
        &Widening::Unheld,
        "labels",
    );
    let [more, fewer] = ["a.test\n*.b.test", "a.test"].map(|it| with("lists/own.txt", it));
    let found = said(&more.beyond(&fewer).unwrap());
    assert!(found.contains("OPTIONS on other hosts in b.test") && !found.contains('?'), "{found}");
    let pin = |effect: &str, audience: &str| {
        let schema = r#"{"type":"object","properties":{"to":{"type":"string"}},"required":["to"]}"#;
        let tool = format!(
            r#"{{"effect":"{effect}","audience":"{audience}","definition":{{"inputSchema":{schema}}}}}"#
        );
        with("tools/mail.json", &format!(r#"{{"tools":{{"send":{tool}}}}}"#))
    };
    assert_wider(&pin("write", "own"), &pin("irreversible", "own"), &Widening::Unheld, "mail/send");
    assert_wider(&pin("write", "own"), &pin("write", "open"), &Widening::Unheld, "mail/send");
    assert_wider(
        &pin("read", "own"),
        &with("tools/mail.json", r#"{"tools":{}}"#),
        &Widening::Allowed,
        "mail/send",
    );
}

#[test]
fn an_effect_may_come_from_another_element_than_the_one_that_is_forbidden() {
    let kind = |name: &str| {
        format!(r#"context.args has "items[]" && context.args["items[]"] == "{name}""#)
    };
    let effects = format!(
        "[[effect]]\nhost = 'a.test'\nmethod = 'POST'\nis = 'write'\n[[effect]]\nhost = 'a.test'\nmethod = 'POST'\nis = 'irreversible'\nwhen = '{}'",
        kind("big")
    );
    let permit = format!("permit ({POST}) when {{ {} || {} }};", kind("big"), kind("small"));
    let forbid = format!(
        r#"{permit} forbid ({POST}) when {{ context.effect == Effect::"irreversible" && {} }};"#,
        kind("small")
    );
    let [wider, narrower] =
        [permit, forbid].map(|it| rules(&[("a.cedar", &it), ("effects.toml", &effects)]));
    assert_wider(&wider, &narrower, &Widening::Allowed, "small");
}

#[test]
fn what_has_no_formula_is_in_doubt_unless_it_is_the_same() {
    let with = |name: &str| {
        cedar(&format!(
            "permit ({POST}) when {{ context.args has {name} && context.args.{name} == context.path && context.args.{name} like \"/*/*/z\" }};"
        ))
    };
    assert_within(&with("a"), &with("a"));
    let comparison = with("a").beyond(&with("b")).unwrap();
    assert!(!comparison.doubts.is_empty() || !comparison.differences.is_empty());
    assert!(with("a").check_within(&with("b")).is_err());
}

#[test]
fn rules_that_are_dead_shadowed_or_always_true_are_found() {
    let problems = cedar(&format!(
        r#"@id("broad") permit ({GET}) when {{ context.path like "/a/*" }};
        permit ({GET}) when {{ context.path == "/a/b" }};
        permit ({GET}) when {{ context.path like "/b/*" && context.path like "/c/*" }};
        @id("no-admin") forbid (principal, action, resource) when {{ context.path like "/admin*" }};
        permit ({GET}) when {{ context.path == "/admin/users" }};
        permit ({POST}) when {{ context.port > 80 || context.port < 443 }};
        @id("twin") permit ({GET}) when {{ context.path like "/a/*" }};
        @approval("a") forbid ({POST}) when {{ context.args has n && context.args.n > 5 && context.args.n < 6 }};
        @approval("a") forbid ({POST}) when {{ context.args has n && context.args.n > 5 }};"#
    ));
    let found = Vec::from_iter(
        problems.lint().unwrap().into_iter().map(|it| format!("{} {}", it.id, it.message)),
    );
    let expected = [
        "a.cedar:2 broad (a.cedar:1) already permits",
        "a.cedar:3 no call can match",
        "a.cedar:5 no-admin (a.cedar:4) denies",
        "a.cedar:6 this rule's condition is true",
        "a.cedar:7 broad (a.cedar:1) already permits",
        "a.cedar:8 no call can match",
    ];
    assert!(
        found.len() == expected.len()
            && found.iter().zip(expected).all(|(it, start)| it.starts_with(start)),
        "{found:#?}"
    );
}

#[test]
fn no_rule_can_hide_behind_the_names_that_stand_for_others() {
    let ceiling = cedar(&format!("permit ({GET});"));
    let all_but = |test: &str| {
        cedar(&format!("permit (principal, action, resource is Host) unless {{ {test} }};"))
    };
    let endings = r#"resource == Host::"a.test" || resource in Domain::"example" || resource in Domain::"internal""#;
    assert!(!all_but(endings).beyond(&ceiling).unwrap().differences.is_empty());
    let escaped = format!(r#"{endings} || resource in Domain::"\u{{61}}ny-other""#);
    assert!(all_but(&escaped).check_within(&ceiling).is_err());
}

#[test]
fn a_budget_is_neither_split_nor_renamed_under_a_ceiling() {
    let budget = |id: &str, methods: &str| {
        format!(
            "@id(\"{id}\") @budget(\"1\") @window(\"1h\") forbid (principal, action in [{methods}], resource);\n"
        )
    };
    let (post, put) = (r#"Action::"POST""#, r#"Action::"PUT""#);
    let whole = |id| cedar(&format!("{ALL}\n{}", budget(id, &format!("{post}, {put}"))));
    let split = cedar(&format!("{ALL}\n{}{}", budget("a", post), budget("b", put)));
    assert!(!split.beyond(&whole("a")).unwrap().differences.is_empty());
    assert_within(&whole("b"), &whole("a"));
    assert!(
        whole("b").check_within(&whole("a")).is_err()
            && whole("a").check_within(&whole("a")).is_ok()
    );
}

#[test]
fn a_label_that_keeps_another_from_being_given_counts() {
    let ceiling = format!(
        "@label(\"ok\") permit ({GET}) when {{ context.path == \"/ok\" }};\npermit ({GET});\n@label(\"dirty\") permit ({POST}) unless {{ context.history.contains(\"ok\") }};"
    );
    let wider = cedar(&format!("{ceiling}\n@label(\"ok\") permit ({GET});"));
    let found = wider.beyond(&cedar(&ceiling)).unwrap();
    assert_eq!(found.differences[0].widening, Widening::ExtraLabel("ok".into()));
}

#[test]
fn a_change_to_an_apis_rules_is_shown_once_and_again_only_where_a_host_differs() {
    let common = r#"permit (principal, action == Action::"POST", resource) when { context has aws };
        permit (principal, action == Action::"GET", resource == Host::"a.test");
        forbid (principal, action, resource == Host::"b.test") when { context.port == 1 };"#;
    let forbid = r#"forbid (principal, action, resource) when { context has aws && context.aws.service == "sts" };"#;
    let (wider, narrower) = (cedar(common), cedar(&format!("{common}\n{forbid}")));
    let found = wider.beyond(&narrower).unwrap();
    assert_real(&found, &wider, &narrower);
    let posts = found.differences.iter().map(|it| it.subject()).filter(|it| it.contains("POST"));
    assert_eq!(Vec::from_iter(posts), ["POST on any other host", "POST on b.test"]);
}

#[test]
fn two_labels_that_the_same_calls_to_an_api_lose_are_both_shown() {
    let permit = format!("permit ({POST}) when {{ context has aws }};");
    let labelled = cedar(&format!("@label(\"a\") {permit}\n@label(\"b\") {permit}"));
    let found = cedar(&permit).beyond(&labelled).unwrap();
    let lost = Vec::from_iter(found.differences.iter().map(|it| it.widening.clone()));
    assert_eq!(lost, ["a", "b"].map(|label| Widening::Label(label.into())));
}
