//! Another spelling never gets past a forbid, and never widens a permit.

use cedar_policy_core::ast::PatternElem;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use super::*;
use crate::model::{Body, Payload};
use crate::policy::rule::Shape;

const FORCED: &str = "context.query has force && context.query.force";

fn runner() -> TestRunner {
    TestRunner::new(crate::base::seeded::cases(300))
}

fn multipart(name: &str, value: &str) -> String {
    let head = format!("Content-Disposition: form-data; name=\"{name}\"");
    let body = format!("--b\r\n{head}\r\n\r\n{value}\r\n--b--\r\n");
    format!("body = {body:?}\nheaders.content-type = 'multipart/form-data; boundary=b'")
}

#[test]
fn a_query_parameter_is_read_in_any_form() {
    expect(
        &forbidding(FORCED),
        &[
            ("form = 'force=true'", Deny, "guard forbids"),
            ("form = 'force=false'", Allow, ""),
            ("body = 'force=true'", Deny, "guard forbids"),
            (
                "form = 'force=true'\nrequest = 'PUT https://a.test/?force=false'",
                Deny,
                "guard forbids",
            ),
            (
                "form = 'force=false'\nrequest = 'PUT https://a.test/?force=true'",
                Deny,
                "guard forbids",
            ),
            ("form = 'a=1;force=true'", Deny, "read differently"),
            ("form = 'a=1'\nheaders.content-encoding = 'gzip'", Deny, "cannot be decoded"),
            (&multipart("force", "true"), Deny, "guard forbids"),
            (&multipart("other", "true"), Allow, ""),
            (&multipart("for\\ce", "true"), Deny, "read differently"),
        ],
    );
    let mixed = forbidding(&format!("{FORCED} && context.query has n && context.query.n == 1"));
    let split = "form = 'force=true&n=2'\nrequest = 'POST https://a.test/?n=1'";
    expect(&mixed, &[(split, Deny, "guard forbids")]);
}

#[test]
fn a_sum_counts_a_parameter_in_both_places() {
    let budget = r#"@id("b") @budget("100") @sum("query.n") @window("1h")"#;
    let rules = rules(&format!("{ALL} {budget} forbid (principal, action, resource);"));
    let with = |form: &str| format!("form = '{form}'\nrequest = 'POST https://a.test/?n=1'");
    expect(&rules, &[(&with("m=500"), Allow, ""), (&with("n=500"), Deny, "over the budget")]);
}

#[test]
fn only_a_rule_on_the_query_waits_for_a_streamed_form() {
    let waits = |condition: &str, keys: &str| {
        let Call::Http(mut http) = test_case(keys).call().unwrap() else { panic!() };
        http.body = Body::Streamed(Payload::default());
        let actor = test_case("").actor();
        forbidding(condition).decide(&actor, &Call::Http(http), Timestamp::UNIX_EPOCH).is_err()
    };
    assert!(waits(FORCED, "form = ''"));
    assert!(!waits(FORCED, "json = ''"));
    assert!(!waits(FORCED, "headers.content-type = 'application/octet-stream'"));
    assert!(!waits(&format!(r#"context.path == "/other" && {FORCED}"#), "form = ''"));
}

#[test]
fn names_that_no_server_confuses_stay_apart() {
    expect_json(
        &permitting("context.args has id && context.args.id == 1"),
        &[(r#"{"id":1,"_id":2,"id_":3,"ids":4}"#, Allow, "")],
    );
    let client =
        permitting(r#"principal.claims has client_id && principal.claims.client_id == "a""#);
    expect(&client, &[("claims = { client_id = 'a', clientId = 'a' }", Allow, "")]);
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Place {
    Query,
    Form,
    Multipart,
    Json,
}

/// The keys of a POST with `query`, that also sends `name` in `place`.
fn sending(query: &str, place: Place, name: &str, value: bool) -> String {
    let request = format!("request = 'POST https://a.test/?{query}");
    match place {
        Place::Query => format!("{request}&{name}={value}'"),
        Place::Form => format!("{request}'\nform = '{name}={value}'"),
        Place::Multipart => format!("{request}'\n{}", multipart(name, &value.to_string())),
        Place::Json => format!("{request}'\njson.{name} = {value}"),
    }
}

#[test]
fn a_parameter_in_any_place_and_spelling_meets_a_forbid_and_gains_no_permit() {
    let mut policies = Vec::new();
    for (source, home) in [("query", Place::Query), ("args", Place::Form)] {
        for name in ["skip_review", "skipReview"] {
            let set = format!("context.{source} has {name} && context.{source}.{name}");
            let except = permitting(&format!("!({set})"));
            policies.push((name, home, [forbidding(&set), except, permitting(&set)]));
        }
    }
    let places = select(&[Place::Query, Place::Form, Place::Multipart, Place::Json][..]);
    let names = prop_oneof!["skip(_r|R)eview", "(skip|Skip|SKIP)[_-]?(review|Review|REVIEW)"];
    let checked = runner().run(&(0..policies.len(), places, names), |(which, place, name)| {
        let (own, home, [forbid, except, permit]) = &policies[which];
        // JSON holds arguments, and no query parameters.
        let is_parameter = place != Place::Json || *home == Place::Form;
        let is_home = place == *home || (place == Place::Json && is_parameter);
        let sent = sending("a=1", place, &name, true);
        prop_assert_eq!(ask(forbid, &sent).verdict == Deny, is_parameter);
        prop_assert_eq!(ask(except, &sent).verdict == Deny, is_parameter);
        prop_assert_eq!(ask(permit, &sent).verdict == Allow, is_home && name == *own);
        if is_parameter {
            let contradicted = sending(&format!("{own}=true"), place, &name, false);
            prop_assert_eq!(ask(permit, &contradicted).verdict, Deny);
        }
        Ok(())
    });
    checked.unwrap();
}

/// The segments of the path that a lenient server opens. It may start with `..`.
fn resolved(path: &str) -> Vec<String> {
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    let mut segments = Vec::<String>::new();
    for segment in decoded.split(['/', '\\']) {
        match segment {
            "" | "." => {}
            ".." if segments.last().is_some_and(|last| last != "..") => drop(segments.pop()),
            name => segments.push(name.into()),
        }
    }
    segments
}

#[test]
fn a_permitted_relative_path_stays_in_its_folder() {
    let policies = [
        ("docs/*", "docs"),
        ("docs*", "docs"),
        ("~/notes/*", "~/notes"),
        ("./docs/*", "./docs"),
        ("../docs/*", "../docs"),
        ("my docs/*", "my docs"),
        ("*/docs/*", "a/docs"),
        ("/srv/*", "/srv"),
    ]
    .map(|(pattern, folder)| {
        (permitting(&format!("context.args has p && context.args.p like {pattern:?}")), folder)
    });
    let rests = r"/(a|\.b|\.\.|%2e%2E)((/|\\|%2f)(a|a\.\.b|\.|\.\.|\.%2e)){0,3}";
    let checked = runner().run(&(0..policies.len(), rests), |(which, rest)| {
        let (rules, folder) = &policies[which];
        let path = format!("{folder}{rest}");
        let is_allowed = ask(rules, &format!("json.p = '{path}'")).verdict == Allow;
        prop_assert!(!is_allowed || resolved(&path).starts_with(&resolved(folder)));
        let is_plain =
            resolved(&rest).len() == rest.matches('/').count() && !rest.contains(['%', '\\']);
        prop_assert!(is_allowed || !is_plain || resolved(&rest).contains(&"..".into()));
        Ok(())
    });
    checked.unwrap();
}

#[test]
fn dot_segments_do_not_dodge_a_forbid_on_a_relative_path() {
    for test in [r#"like "keys/*""#, r#"== "keys/a""#] {
        let rules = forbidding(&format!("context.args has p && context.args.p {test}"));
        for path in ["./keys/a", "docs/../keys/a", "keys//a"] {
            expect(&rules, &[(&format!("json.p = '{path}'"), Deny, "must have no")]);
        }
        for other in ["docs/a", "https://a.test/b", "data:image/png;base64,a//b"] {
            expect(&rules, &[(&format!("json.p = '{other}'"), Allow, "")]);
        }
    }
    let shell = forbidding(r#"context.args has p && context.args.p like "*/.ssh/*""#);
    expect(&shell, &[("json.p = 'ls ../../docs'", Allow, "")]);
}

#[test]
fn a_rules_own_spelling_of_a_path_does_not_matter_to_a_forbid() {
    let get = |path: &str| format!("request = 'GET https://a.test{path}'");
    for when in [
        r#"context.path == "/Admin/""#,
        r#"["/other", "/admin/"].contains(context.path)"#,
        r#"context.path like "/Adm*""#,
        r#"context.path like "*/admin/""#,
    ] {
        let (forbid, permit) = (forbidding(when), permitting(when));
        for path in ["/admin", "/ADMIN", "/admin;v=1"] {
            expect(&forbid, &[(&get(path), Deny, "some servers")]);
            expect(&permit, &[(&get(path), Deny, "some servers")]);
        }
        expect(
            &forbid,
            &[(&get("/docs/"), Allow, ""), ("request = 'GET https://a.test/'", Allow, "")],
        );
    }
    for pattern in ["*/", "*;*", "*%2F*", r"/A/\*"] {
        let forbid = forbidding(&format!("context.path like \"{pattern}\""));
        expect(&forbid, &[(&get("/a/b"), Allow, "")]);
    }
}

#[test]
fn a_relative_literal_excuses_no_other_path_and_stops_no_other_text() {
    let rules = forbidding(
        r#"context.args has p && ["./a", "n/a", "/etc/passwd"].contains(context.args.p)"#,
    );
    for (value, verdict) in [
        ("/etc/./passwd", Deny),
        ("/tmp/../etc/passwd", Deny),
        ("x/../a", Deny),
        ("n//a", Deny),
        ("../here/a", Deny),
        ("./README.md", Allow),
        ("x = 1 // note", Allow),
        (".", Allow),
    ] {
        assert_eq!(ask(&rules, &format!("json.p = '{value}'")).verdict, verdict, "{value}");
    }
}

#[test]
fn braces_around_a_wildcard_are_no_placeholder() {
    let text = r#"forbid (principal, action, resource) when { context.path like "*${*}*" };"#;
    Rules::load(rules(text).snapshot().clone()).unwrap();
}

#[test]
fn a_dot_segment_does_not_hide_a_name_from_a_pattern_with_no_slash() {
    let pattern =
        Vec::from_iter("secret".chars().map(PatternElem::Char).chain([PatternElem::Wildcard]));
    let shape = Shape::PathIfMatching(pattern.into());
    for text in ["./secret", "docs/../secret.txt", ".%2fsecret"] {
        assert!(!shape.fits(text), "{text}");
    }
    for text in ["secret.txt", "./notes", "../notes", "wait..."] {
        assert!(shape.fits(text), "{text}");
    }
}
