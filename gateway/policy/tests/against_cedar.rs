//! Slicing and three-valued logic must agree with Cedar's own authorizer on the whole set.

use std::collections::HashSet;

use cedar_policy::{
    Authorizer, Context, Entities, Entity, EntityUid, PolicySet, Request, RestrictedExpression,
    Schema, ValidationMode, Validator,
};
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

const PRINCIPALS: &[&str] = &[
    "",
    "is Agent",
    r#"== Agent::"a""#,
    r#"in Agent::"b""#,
    r#"in Group::"a""#,
    r#"is Agent in Group::"g""#,
];

const ACTIONS: &[&str] = &[
    "",
    r#"== Action::"GET""#,
    r#"in Action::"http""#,
    r#"in [Action::"POST", Action::"tunnel", Action::"http"]"#,
    r#"== Action::"websocket""#,
    r#"in Action::"mcp""#,
    r#"in Action::"s/*""#,
    r#"== Action::"s/t""#,
    r#"== Action::"get_prompt""#,
];

const RESOURCES: &[&str] = &[
    "",
    "",
    "is Host",
    "is Server",
    r#"== Host::"a.test""#,
    r#"in Domain::"a.test""#,
    r#"is Host in Domain::"test""#,
    r#"== Server::"s""#,
    r#"in Server::"test""#,
];

const TESTS: &[&str] = &[
    "context has port && context.port > 100",
    "context has args.n && context.args.n == 1",
    "(if context has args.n then context.args.n else 5) > 1",
    r#"principal in Group::"g""#,
    r#"resource in Domain::"a.test""#,
    r#"action in Action::"mcp""#,
];

/// A call's keys, its action's groups, its resource with its domains, and its port.
const CALLS: &[(&str, &[&str], &[&str], i64)] = &[
    ("request = 'GET http://a.test/'", &["http"], &["a.test", "test"], 80),
    ("request = 'POST https://b.a.test/'", &["http"], &["b.a.test", "a.test", "test"], 443),
    ("request = 'BREW https://ba.test/'", &["http"], &["ba.test", "test"], 443),
    ("request = 'GET https://192.0.2.1/'", &["http"], &[], 443),
    ("request = 'websocket https://a.test/'", &[], &["a.test", "test"], 443),
    ("request = 'tunnel test:22'", &[], &["test"], 22),
    ("tool = 's/t'", &["s/*", "mcp"], &[], 0),
    ("tool = 's/u'", &["s/*", "mcp"], &[], 0),
    ("tool = 'test/t'", &["test/*", "mcp"], &[], 0),
    ("request = 'get_prompt s p'", &["mcp"], &[], 0),
];

const PINS: &str = r#"{"tools": {
    "t": {"effect": "read", "definition": {"inputSchema": {"properties": {"n": {}}}}},
    "u": {"effect": "read", "definition": {"inputSchema": {"properties": {"n": {}}}}}}}"#;

fn rule() -> impl Strategy<Value = String> {
    let condition = select(TESTS).prop_map(String::from).prop_recursive(3, 8, 3, |part| {
        (0..4, part.clone(), part.clone(), part).prop_map(|(shape, a, b, c)| match shape {
            0 => format!("({a}) && ({b})"),
            1 => format!("({a}) || ({b})"),
            2 => format!("!({a})"),
            _ => format!("if ({a}) then ({b}) else ({c})"),
        })
    });
    let when = proptest::option::of(condition.prop_map(|when| format!("when {{ {when} }}")));
    let effect = select(&["permit", "permit", "forbid"][..]);
    (effect, select(PRINCIPALS), select(ACTIONS), select(RESOURCES), when).prop_map(
        |(effect, p, a, r, when)| {
            format!(
                "{effect} (principal {p}, action {a}, resource {r}) {};\n",
                when.unwrap_or_default()
            )
        },
    )
}

fn entity(ty: &str, id: &str, parent_type: &str, parents: &[&str]) -> Entity {
    let uid = |ty: &str, id: &str| format!("{ty}::{id:?}").parse::<EntityUid>().unwrap();
    Entity::new_no_attrs(
        uid(ty, id),
        parents.iter().map(|id| uid(parent_type, id)).collect::<HashSet<_>>(),
    )
}

proptest! {
    #![proptest_config(crate::base::seeded::cases(32))]

    #[test]
    fn the_sliced_rules_decide_as_cedar_does(all in proptest::collection::vec(rule(), 1..14), n in 0..3_i64) {
        let text: String = all.into_iter().filter(|rule| compile(&[("a.cedar", rule)]).is_ok()).collect();
        let rules = compile(&[("a.cedar", &text), ("tools/s.json", PINS), ("tools/test.json", PINS)]).unwrap();
        let whole: PolicySet = text.parse().unwrap();
        let schema: Schema = rules.schema().parse().unwrap();
        let validated = Validator::new(schema).validate(&whole, ValidationMode::Strict);
        prop_assert!(validated.validation_passed(), "{validated}");

        for (agent, groups) in [("a", &[][..]), ("b", &["g"]), ("g", &["a", "g"]), ("a", &[])] {
            for &(keys, action_groups, domains, port) in CALLS {
                let is_mcp = port == 0;
                let is_tunnel = port == 22;
                let args = format!("{}.n = {n}", if is_mcp { "args" } else { "json" });
                let case = test_case(&format!("{keys}\nagent = '{agent}'\ngroups = {groups:?}\n{args}"));
                let call = case.call().unwrap();
                let ask_cedar = |action: &str, action_groups| {
                    let entities = [
                        entity("Agent", agent, "Group", groups),
                        entity("Action", action, "Action", action_groups),
                        entity(if is_mcp { "Server" } else { "Host" }, call.resource(), "Domain", domains),
                    ];
                    let args = RestrictedExpression::new_record([("n".into(), RestrictedExpression::new_long(n))]).unwrap();
                    let context = [(!is_tunnel).then(|| ("args".into(), args)), (!is_mcp).then(|| ("port".into(), RestrictedExpression::new_long(port)))];
                    let [principal, action, resource] = entities.each_ref().map(Entity::uid);
                    let context = Context::from_pairs(context.into_iter().flatten()).unwrap();
                    let request = Request::new(principal, action, resource, context, None).unwrap();
                    Authorizer::new().is_authorized(&request, &whole, &Entities::from_entities(entities, None).unwrap())
                };
                let mut allowed = ask_cedar(&call.action(), action_groups).decision() == cedar_policy::Decision::Allow;
                if call.action() == "websocket" {
                    // A denial with no reason is for lack of a permit, which the plain GET does not need.
                    let get = ask_cedar("GET", &["http"]);
                    allowed &= get.decision() == cedar_policy::Decision::Allow || get.diagnostics().reason().count() == 0;
                }
                let got = rules.decide(&case.actor(), &call, Timestamp::UNIX_EPOCH).unwrap();
                prop_assert_eq!(got.verdict == Allow, allowed, "{} {} {:?}", agent, keys, got);
            }
        }
    }
}
