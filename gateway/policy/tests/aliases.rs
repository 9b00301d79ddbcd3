//! Method overrides and WebSocket upgrades get past no rule on what they amount to.

use std::sync::Arc;

use super::super::author::Learner;
use super::*;

const KEEP: &str = r#"@id("keep") forbid (principal, action == Action::"DELETE", resource);"#;
const TO_DELETE: &str = "headers.x-http-method-override = 'DELETE'";

fn permit(action: &str) -> String {
    format!(r#"@id({action:?}) permit (principal, action == Action::{action:?}, resource);"#)
}

#[test]
fn an_override_needs_a_permit_for_each_method() {
    expect(&rules(&permit("POST")), &[(TO_DELETE, Deny, "No rule permits DELETE")]);
    expect(&rules(&permit("DELETE")), &[(TO_DELETE, Deny, "No rule permits POST")]);
    let both = rules(&(permit("POST") + &permit("DELETE")));
    assert_eq!(ask(&both, TO_DELETE).rules, ["POST", "DELETE"]);
    expect(
        &rules(&format!("{ALL}{KEEP}")),
        &[
            ("form = '_method=delete'", Deny, "overrides its method to DELETE"),
            ("form = '_method=PUT'", Allow, ""),
            ("form = '_method=P+T'", Deny, "not an HTTP method"),
        ],
    );
}

#[test]
fn permits_see_each_methods_own_effect_and_forbids_the_stricter_too() {
    let to_get = "headers.x-http-method-override = 'GET'";
    let reads =
        r#"permit (principal, action, resource) when { context.effect == Effect::"read" };"#;
    let decision = ask(&rules(&(permit("POST") + reads)), to_get);
    assert_eq!((decision.verdict, decision.effect), (Allow, Effect::Irreversible));
    let strict = rules(&format!(
        r#"{ALL} @id("mild") forbid (principal, action == Action::"GET", resource)
           when {{ context.effect == Effect::"irreversible" }};"#
    ));
    expect(&strict, &[(to_get, Deny, "mild"), ("request = 'GET https://a.test/'", Allow, "")]);
}

#[test]
fn a_form_overridden_to_get_is_a_query() {
    let rules = rules(&format!(
        r#"{ALL} @id("guard") forbid (principal, action == Action::"GET", resource)
           when {{ context.query has q && context.query.q == "secret" }};"#
    ));
    expect(
        &rules,
        &[
            ("form = 'q=secret'", Allow, ""),
            ("form = 'q=secret&_method=GET'", Deny, "guard forbids"),
            ("form = 'q=public&_method=GET'", Allow, ""),
        ],
    );
}

#[test]
fn a_body_that_cannot_be_read_is_decided_as_each_method_that_it_could_name() {
    let unreadable = "form = 'a=1'\nheaders.content-encoding = 'aws-chunked'";
    expect(&rules(&permit("POST")), &[(unreadable, Deny, "No rule permits DELETE")]);
    expect(&rules(ALL), &[(unreadable, Allow, "")]);
    let holding = rules(&format!(r#"{ALL} @approval("ops") {KEEP}"#));
    expect(&holding, &[(unreadable, Verdict::Hold, "may override the method")]);
    expect(&rules(&format!("{ALL}{KEEP}")), &[(unreadable, Deny, "cannot be read")]);
}

#[test]
fn a_websocket_needs_its_own_permit_and_meets_the_forbids_on_get() {
    let admin = "request = 'websocket https://a.test/admin'";
    expect(&rules(&permit("GET")), &[(admin, Deny, "No rule permits websocket")]);
    expect(&rules(&permit("websocket")), &[(admin, Allow, "")]);
    expect(
        &forbidding(r#"context.path == "/admin""#),
        &[(admin, Deny, "is also a GET"), ("request = 'websocket https://a.test/'", Allow, "")],
    );
}

#[test]
fn labels_budgets_holds_and_headers_cover_every_alias_once() {
    let rules = rules(&format!(
        r#"{ALL}
        @label("seen") permit (principal, action == Action::"GET", resource);
        @id("all-calls") @budget("5") @window("1h") forbid (principal, action, resource);
        @id("gets") @budget("5") @window("1h") forbid (principal, action == Action::"GET", resource);
        @id("ask") @approval("ops") forbid (principal, action, resource);
        forbid (principal, action == Action::"GET", resource) when {{ context.headers has accept }};"#
    ));
    for keys in ["request = 'websocket https://a.test/'", "headers.x-http-method = 'GET'"] {
        let decision = ask(&rules, keys);
        let update = &decision.history_update;
        let charged: Vec<_> = update.charges.iter().map(|one| &*one.budget.rule).collect();
        assert_eq!(charged, ["all-calls", "gets"]);
        assert!(update.labels.contains("seen"));
        assert_eq!(decision.needs.len(), 1);
        let case = test_case(keys);
        assert_eq!(rules.budgets(&case.actor(), &case.call().unwrap()).len(), 2);
        assert_eq!(rules.headers_read(&case.actor(), &case.call().unwrap()), ["accept"]);
    }
}

#[test]
fn a_draft_admits_the_override_that_it_learned_from() {
    let present = rules(ALL);
    let case = test_case(TO_DELETE);
    let mut learner = Learner::default();
    let secrets = crate::secrets::Secrets::without_credentials(&Default::default()).unwrap();
    let simulator =
        author::Simulator { packs: Default::default(), groups: Default::default(), secrets };
    learner.add(
        &present,
        &Arc::new(case.actor()),
        &Arc::new(case.call().unwrap()),
        &Default::default(),
        Timestamp::UNIX_EPOCH,
    );
    let drafted = rules(&learner.draft(&present, &simulator).unwrap().files["learned.cedar"]);
    expect(&drafted, &[(TO_DELETE, Allow, ""), ("form = '_method=PUT'", Deny, "PUT")]);
}
