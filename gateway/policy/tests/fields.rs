//! How a request's fields reach the rules.

use std::io::Write;

use super::*;
use crate::model::{Body, HttpCall, Payload};

const LARGE: &str = "context.args has amount && context.args.amount > 100";

fn http(keys: &str) -> HttpCall {
    let Call::Http(http) = test_case(keys).call().unwrap() else { panic!() };
    http
}

fn decide(rules: &Rules, http: HttpCall) -> Result<Decision, NeedsBody> {
    rules.decide(&test_case("").actor(), &Call::Http(http), Timestamp::UNIX_EPOCH)
}

#[test]
fn a_field_that_cannot_be_read_never_yields_allow() {
    let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    expect_json(
        &forbidding(LARGE),
        &[
            (r#"{"amount":100}"#, Allow, ""),
            (r#"{"amount":49.99}"#, Allow, ""),
            (r#"{"amount":100.5}"#, Deny, "guard forbids"),
            (r#"{"amount":100.00000000000000000001}"#, Deny, "guard forbids"),
            (r#"{"amount":1e3}"#, Deny, "guard forbids"),
            (r#"{"\u0061mount":500}"#, Deny, "guard forbids"),
            (r#"{"amount":"500"}"#, Deny, "`args.amount` is text, where the rule needs a number"),
            (r#"{"amount":null}"#, Allow, ""),
            (r#"{"amount":9223372036854775808}"#, Deny, "out of range"),
            (r#"{"amount":{"value":5}}"#, Deny, "is an object"),
            (r#"{"amount":{"__entity":{"type":"Agent","id":"a"}}}"#, Deny, "is an object"),
            (r#"{"amount":500,"amount":1}"#, Deny, "more than once"),
            (r#"{"amount":500,"amount":null}"#, Deny, "more than once"),
            (r#"{"amount":1,"Amount":500}"#, Deny, "another spelling"),
            (r#"{"AMOUNT":500}"#, Deny, "another spelling"),
            (r#"[{"amount":500}]"#, Deny, "lies in a list"),
            (r#"{"amount":1} {"amount":500}"#, Deny, "not valid JSON"),
            (&deep, Deny, "limits.json_depth"),
            (
                r#"{"amount":1,"x":1.5,"x":null,"X":1e999,"y":{"__extn":{"fn":"unknown"}}}"#,
                Allow,
                "",
            ),
        ],
    );
    let skip = forbidding("context.args has skip && context.args.skip");
    expect_json(
        &skip,
        &[
            ("{\"\u{17f}\u{212a}ip\":true}", Deny, "spelling"),
            (r#"{"skip":1}"#, Deny, "true or false"),
        ],
    );
}

#[test]
fn a_fraction_gets_the_stricter_of_its_two_verdicts() {
    let exactly = permitting("context.args has id && context.args.id == 42");
    expect_json(&exactly, &[(r#"{"id":42.0}"#, Allow, ""), (r#"{"id":42.5}"#, Deny, "`args.id`")]);
    let both = "context.args has a && context.args has b && context.args.a - context.args.b > 0";
    expect_json(
        &forbidding(both),
        &[(r#"{"a":1.9,"b":1.1}"#, Deny, ""), (r#"{"a":0.9,"b":1.1}"#, Allow, "")],
    );
    let price =
        forbidding(r#"context.args has price && context.args.price.greaterThan(decimal("9.99"))"#);
    expect_json(
        &price,
        &[
            (r#"{"price":9.99}"#, Allow, ""),
            (r#"{"price":9}"#, Allow, ""),
            (r#"{"price":9.990001}"#, Deny, "guard forbids"),
            (r#"{"price":"1.00"}"#, Deny, "is text"),
        ],
    );
}

#[test]
fn forms_and_queries_convert_only_where_exact() {
    expect(
        &forbidding(LARGE),
        &[
            ("form = 'amount=100&note=%ff'", Allow, ""),
            ("form = '%61mount=100.5'", Deny, "guard forbids"),
            ("form = 'amount=1e3'", Deny, "plain digits"),
            ("form = 'amount=1&amount=500'", Deny, "more than once"),
            ("form = 'amount[]=500'", Deny, "list or an object"),
            ("form = 'a=1&[amount]=500'", Deny, "read differently"),
            ("form = 'a=1;amount=500'", Deny, "read differently"),
            ("form = '+amount=500'", Deny, "another spelling"),
            (r#"form = '{"amount":500}'"#, Deny, "looks like JSON"),
            ("body = 'amount=500'", Deny, "Content-Type"),
            ("body = '{}'\nheaders.content-type = 'text/plain'", Deny, "neither JSON nor"),
            (
                "body = '{}'\nheaders.content-type = 'application/json; charset=utf-7'",
                Deny,
                "UTF-8",
            ),
            (
                "body = '{}'\nheaders.content-type = 'Application/Vnd.A+JSON; Charset=UTF-8'",
                Allow,
                "",
            ),
            ("json.amount = 1\nrequest = 'POST https://a.test/?Amount=500'", Deny, "query string"),
            ("json.amount = 1\nrequest = 'POST https://a.test/?other=500'", Allow, ""),
        ],
    );
    let nested = forbidding(r#"context.args has to.id && context.args.to.id != "me""#);
    expect(
        &nested,
        &[("form = 'to[id]=me'", Allow, ""), ("form = 'to%5Bid%5D=you'", Deny, "guard forbids")],
    );
    let dry = permitting(
        r#"context.query has dry && context.query.dry && context.headers has "x-n" && context.headers["x-n"] < 5"#,
    );
    expect(
        &dry,
        &[
            ("request = 'GET https://a.test/?dry=true'\nheaders.X-N = '4'", Allow, ""),
            (
                "request = 'GET https://a.test/?dry=1'\nheaders.x-n = '4'",
                Deny,
                "`query.dry` is not true or false",
            ),
            (
                "request = 'GET https://a.test/?dry=true'\nheaders = { x-n = '4', x_n = '9' }",
                Deny,
                "spelling",
            ),
        ],
    );
}

#[test]
fn a_rule_that_is_settled_without_a_field_does_not_fail() {
    let path = r#"context.path == "/refunds""#;
    for condition in [format!("{path} && {LARGE}"), format!("{LARGE} && {path}")] {
        let rules = forbidding(&condition);
        expect(
            &rules,
            &[
                ("body = 'not json'", Allow, ""),
                (
                    "body = 'not json'\nrequest = 'POST https://a.test/refunds'",
                    Deny,
                    "could not be checked",
                ),
            ],
        );
        let streamed = |keys| HttpCall { body: Body::Streamed(Payload::default()), ..http(keys) };
        assert_eq!(decide(&rules, streamed("")).unwrap().verdict, Allow);
        assert_eq!(
            decide(&rules, streamed("request = 'POST https://a.test/refunds'")).unwrap_err(),
            NeedsBody
        );
    }
}

#[test]
fn paths_must_be_plain_to_meet_a_path_pattern() {
    let inside = permitting(r#"context.args has path && context.args.path like "/srv/data/*""#);
    let secret =
        forbidding(r#"context.args has path && context.args.path like "/srv/data/secret/*""#);
    for path in
        ["/srv/data/../etc", "/srv/data//secret/a", "/srv/data/./secret/a", "secret/a", "~/a"]
    {
        for rules in [&inside, &secret] {
            expect(rules, &[(&format!("json.path = '{path}'"), Deny, "must be an absolute path")]);
        }
    }
    expect(&inside, &[("json.path = '/srv/data/a..b/.c'", Allow, "")]);
    expect(
        &forbidding(r#"context.path == "/admin""#),
        &[
            ("request = 'GET https://a.test/%61dmin'", Deny, "guard forbids"),
            ("request = 'GET https://a.test//admin'", Deny, "could not be checked"),
        ],
    );
    let uri = rules(
        r#"permit (principal, action == Action::"read_resource", resource) when { context.uri like "file:///srv/*" };"#,
    );
    expect(
        &uri,
        &[
            ("request = 'read_resource files file:///srv/a'", Allow, ""),
            ("request = 'read_resource files file:///srv/%2e%2e/etc'", Deny, "`uri` must have no"),
        ],
    );
}

#[test]
fn a_path_cannot_dodge_a_rule_by_its_spelling() {
    let when = r#"context.path like "/admin/*" || context.path == "/wipe""#;
    let forbid = forbidding(when);
    let except = permitting(&format!("!({when})"));
    for rules in [&forbid, &except] {
        for path in ["/Admin/a", "/admin%2fa", "/admin;x/a", "/wipe/", "/WIPE;v=1"] {
            expect(
                rules,
                &[(&format!("request = 'GET https://a.test{path}'"), Deny, "some servers")],
            );
        }
        for path in ["/", "/@Scope%2fadmin/", "/wiped"] {
            expect(rules, &[(&format!("request = 'GET https://a.test{path}'"), Allow, "")]);
        }
    }
    expect(&permitting(when), &[("request = 'GET https://a.test/Admin/a'", Deny, "")]);
}

#[test]
fn each_element_of_a_list_is_decided() {
    let inside =
        permitting(r#"context.args has "paths[]" && context.args["paths[]"] like "/srv/*""#);
    expect_json(
        &inside,
        &[
            (r#"{"paths":["/srv/a","/srv/b"]}"#, Allow, ""),
            (r#"{"paths":["/srv/a","/etc/b","/srv/c"]}"#, Deny, ""),
            (r#"{"paths":[]}"#, Deny, ""),
            (r#"{"paths":"/srv/a"}"#, Deny, "not a list"),
            (
                &format!(r#"{{"paths":[{}"/srv/a"]}}"#, r#""/srv/a","#.repeat(10_000)),
                Deny,
                "more than 10000",
            ),
        ],
    );
    let block = r#"context.args["messages[]"]["content[]?"]"#;
    let fetches = forbidding(&format!(
        r#"context.args has "messages[]" && context.args["messages[]"] has "content[]?" && {block} has url"#
    ));
    expect_json(
        &fetches,
        &[
            (r#"{"messages":[{"content":"hi"},{"content":[{"text":"a"},"b",null]}]}"#, Allow, ""),
            (
                r#"{"messages":[{"content":"hi"},{"content":[{"text":"a"},{"url":"u"}]}]}"#,
                Deny,
                "guard forbids",
            ),
            (r#"{"messages":["{\"content\":[]}"]}"#, Deny, "lies in text"),
        ],
    );
    let dear = forbidding(
        r#"context.args has "items[]" && context.args["items[]"] has price && context.args["items[]"].price > 5"#,
    );
    expect(
        &dear,
        &[
            ("form = 'items[0][price]=1&items[1][price]=5'", Allow, ""),
            ("form = 'items[0][price]=1&items[1][price]=6'", Deny, "guard forbids"),
        ],
    );
    let pairs = forbidding(
        r#"context.args has "a[]" && context.args has "b[]" && context.args["a[]"] > context.args["b[]"]"#,
    );
    let long = format!("[{}1]", "1,".repeat(200));
    expect_json(&pairs, &[(&format!(r#"{{"a":{long},"b":{long}}}"#), Deny, "too many elements")]);
}

#[test]
fn a_body_is_read_after_its_content_encoding() {
    let gzip = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let small = br#"{"amount":1}"#;
    let large = br#"{"amount":500}"#;
    let mut brotli = Vec::new();
    brotli::CompressorWriter::new(&mut brotli, 4096, 5, 22).write_all(large).unwrap();
    let mut rules = forbidding(LARGE);
    rules.snapshot.settings.body = 1000;
    for (coding, body, reason) in [
        ("GZIP", gzip(small), ""),
        ("gzip", gzip(large), "guard forbids"),
        ("br", brotli, "guard forbids"),
        ("zstd", zstd::encode_all(&large[..], 1).unwrap(), "guard forbids"),
        ("gzip", gzip(&[b' '; 1001]), "limits.body"),
        ("gzip", [gzip(small), gzip(large)].concat(), "does not fit"),
        ("gzip", small.to_vec(), "does not fit"),
        ("gzip, gzip", gzip(&gzip(small)), "other than one of"),
    ] {
        let sent = http(&format!("json = ''\nheaders.content-encoding = '{coding}'"));
        let decision =
            decide(&rules, HttpCall { body: Body::Whole(Payload(body.into())), ..sent }).unwrap();
        assert_eq!(decision.verdict == Allow, reason.is_empty(), "{coding}: {decision:?}");
        assert!(decision.reason.contains(reason), "{coding}: {decision:?}");
    }
}

#[test]
fn claims_are_typed_like_arguments() {
    let scoped =
        permitting(r#"principal.claims has scope && principal.claims.scope.contains("pay")"#);
    expect(
        &scoped,
        &[
            ("claims.scope = 'read pay'", Allow, ""),
            ("claims.scope = ['read', 'pay']", Allow, ""),
            ("claims.scope = 'payroll'", Deny, ""),
        ],
    );
    let own = permitting(
        "principal has claims.org.id && context.args has org && context.args.org == principal.claims.org.id",
    );
    expect(
        &own,
        &[
            ("claims.org.id = 'a'\njson.org = 'a'", Allow, ""),
            ("claims.org.id = 'a'\njson.org = 'b'", Deny, ""),
            ("claims.org = 'a'\njson.org = 'a'", Deny, "lies in text"),
        ],
    );
}

#[test]
fn other_cedar_types_work() {
    let rules = permitting(
        r#"context.time < datetime("1971-01-01") && context.args has ip && context.args.ip.isInRange(ip("192.0.2.0/24"))
           && (if context.args has n then context.args.n else 0) * 2 < 10"#,
    );
    expect_json(
        &rules,
        &[
            (r#"{"ip":"192.0.2.1"}"#, Allow, ""),
            (r#"{"ip":"192.0.2.1","n":5}"#, Deny, ""),
            (r#"{"ip":"192.0.2.1","n":9223372036854775807}"#, Deny, "arithmetic"),
            (r#"{"ip":"0xc0000201"}"#, Deny, "not an IP address"),
        ],
    );
}
