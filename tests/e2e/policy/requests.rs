//! What rules see of real requests.

use std::io::Write;

use super::*;
use crate::harness::PERMIT_ALL;

const LARGE: &str = r#"
    @id("large") @reason("Refund at most 100.")
    forbid (principal, action == Action::"POST", resource)
    when { context.path == "/refunds" && context.args has amount && context.args.amount > 100 };"#;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn no_spelling_of_a_large_amount_gets_past_a_forbid() {
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).policy(LARGE).upstream(&api);
    let gate = setup.config("limits.body = '1 MiB'").start().await;
    let agent = gate.agent("clerk").await;
    let post = |target: &str, kind: &str, body: &[u8]| {
        agent.post(api.url(target)).header("content-type", kind).body(body.to_vec())
    };
    let json = |body: &str| post("/refunds", "application/json", body.as_bytes());
    let form = |body: &str| post("/refunds", "application/x-www-form-urlencoded", body.as_bytes());
    let zipped = |body: &[u8]| {
        post("/refunds", "application/json", &gzip(body)).header("content-encoding", "gzip")
    };
    let denied = [
        (json(r#"{"amount":100.5}"#), "Refund at most 100."),
        (json(r#"{"amount":1e3}"#), "Refund at most 100."),
        (json(r#"{"amount":"500"}"#), "`args.amount` is text"),
        (json(r#"{"amount":9223372036854775808}"#), "out of range"),
        (json(r#"{"amount":{"__entity":{"type":"Agent","id":"a"}}}"#), "is an object"),
        (json(r#"{"amount":1,"Amount":500}"#), "another spelling"),
        (json(r#"{"amount":500,"amount":1}"#), "more than once"),
        (form("amount=500"), "Refund at most 100."),
        (form(r#"{"amount":500}"#), "looks like JSON"),
        (post("/refunds", "text/plain", br#"{"amount":500}"#), "Content-Type"),
        (post("/refunds?amount=500", "application/json", b"{}"), "query string"),
        (post("/r%65funds", "application/json", br#"{"amount":500}"#), "Refund at most 100."),
        (post("/Refunds/", "application/json", br#"{"amount":500}"#), "some servers"),
        (zipped(br#"{"amount":500}"#), "Refund at most 100."),
        (zipped(&vec![b' '; 2 << 20]), "limits.body"),
    ];
    let count = denied.len();
    for (request, words) in denied {
        let problem = refusal(request, 403).await;
        assert_eq!(problem["rule"], "large", "{problem}");
        assert_says(problem["reason"].as_str().unwrap(), &[words]);
    }
    api.assert_untouched();
    assert_eq!(verdicts(&gate).await, vec!["deny"; count]);

    let odd = r#"{"amount":49.99,"rate":1e-3,"note":null,"by":{"__entity":{"type":"A","id":"a"}}}"#;
    for request in [
        json(odd),
        json(r#"{"amount":null}"#),
        zipped(odd.as_bytes()),
        post("/notes", "text/plain", b"{"),
    ] {
        assert_eq!(status(request).await, 200);
    }
    assert_eq!(api.seen()[0].body, odd.as_bytes());
    assert_eq!(api.seen()[2].body, gzip(odd.as_bytes()));
}

#[tokio::test]
async fn an_approval_rule_that_fails_holds_the_call() {
    let (gate, api) = guarding(&format!("{PERMIT_ALL} @approval(\"approvers\") {LARGE}")).await;
    let request = gate.agent("clerk").await.post(api.url("/refunds"));
    let problem = refusal(request.json(&serde_json::json!({ "amount": "500" })), 428).await;
    assert_says(problem["reason"].as_str().unwrap(), &["`args.amount` is text"]);
    api.assert_untouched();
    assert_eq!(verdicts(&gate).await, ["hold"]);
}

#[tokio::test]
async fn a_scope_claim_is_a_set_however_it_is_sent() {
    let (gate, api) = guarding(
        r#"@id("payers") permit (principal, action, resource)
           when { principal.claims has scope && principal.claims.scope.contains("pay") };"#,
    )
    .await;
    for (scope, expected) in
        [("scope=payroll", 403), ("scope=read pay", 200), (r#"scope=["pay"]"#, 200)]
    {
        let token = gate.token_with(&["--agent", "clerk", "--claim", scope]).await;
        let agent = gate.proxied(&token).build().unwrap();
        assert_eq!(status(agent.get(api.url("/"))).await, expected, "{scope}");
    }
    assert_eq!(api.seen().len(), 2);
    assert_eq!(verdicts(&gate).await, ["deny", "allow", "allow"]);
}

#[tokio::test]
async fn a_moved_respelt_or_omitted_field_reaches_no_upstream() {
    let (gate, api) = guarding(
        r#"@id("docs") permit (principal, action, resource)
           when { context.args has path && context.args.path like "docs/*" };
           @id("force") forbid (principal, action, resource) when { context.query has force };
           @id("skip") forbid (principal, action, resource) when { context.args has skip_review };
           @id("total") @budget("100") @sum("args.items[].price") @window("1h")
           forbid (principal, action, resource) when { context.args has items };"#,
    )
    .await;
    let agent = gate.agent("coder").await;
    let post = |form: &'static str| {
        let request = agent.post(api.url("/"));
        request.header("content-type", "application/x-www-form-urlencoded").body(form)
    };
    for (form, words) in [
        ("path=docs/../../keys", "must have no `.`, `..`"),
        ("path=docs/a&force=1", "The rule force forbids"),
        ("path=docs/a&skipReview=1", "another spelling"),
        ("path=docs/a&items[0][price]=0&items[1][id]=sku", "missing from an element"),
    ] {
        assert_says(refusal(post(form), 403).await["reason"].as_str().unwrap(), &[words]);
    }
    api.assert_untouched();
    assert_eq!(status(post("path=docs/a&items[0][price]=5")).await, 200);
}
