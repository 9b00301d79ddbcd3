//! Rules that load, and are reported.

use super::*;

fn warnings(files: &[(&str, &str)]) -> Vec<String> {
    let problems = compile(files).unwrap().warnings();
    problems.iter().map(|problem| format!("{}: {}", problem.id, problem.message)).collect()
}

#[test]
fn a_limit_is_reported_exactly_if_an_omitted_value_slips_past_it_unremarked() {
    let has = "context.args has n";
    let n = "context.args.n";
    // Each row has whether it is reported, and whether a call with no value passes.
    for (effect, clauses, is_reported, passes) in [
        ("forbid", format!("when {{ {has} && {n} > 100 }}"), true, true),
        ("forbid", format!("when {{ {has} }} unless {{ {n} <= 100 }}"), true, true),
        ("forbid", format!(r#"when {{ {has} && {n}.greaterThan(decimal("9.9")) }}"#), true, true),
        ("forbid", format!("when {{ context.args has all || ({has} && {n} >= 5) }}"), true, true),
        ("permit", format!("unless {{ {has} && {n} > 100 }}"), true, true),
        ("forbid", format!("unless {{ {has} && {n} <= 100 }}"), false, false),
        ("forbid", format!("when {{ !({has}) || ({has} && {n} > 100) }}"), false, false),
        ("forbid", format!("when {{ !({has} && {n} <= 100) }}"), false, false),
        ("permit", format!("when {{ {has} && {n} <= 100 }}"), false, false),
        ("forbid", format!("when {{ if {has} then {n} > 100 else false }}"), false, true),
        ("forbid", format!("when {{ {has} && {n} == 7 }}"), false, true),
    ] {
        let others = if effect == "forbid" { ALL } else { "" };
        let cedar = format!(
            "{others}\n{effect} (principal, action == Action::\"POST\", resource) {clauses};"
        );
        let report = "a.cedar:2: a call that leaves out `args.n` gets past the limit on it";
        let reported = warnings(&[("a.cedar", &cedar)]);
        assert_eq!(reported, Vec::from_iter(is_reported.then_some(report)), "{cedar}");
        assert_eq!(ask(&rules(&cedar), "json = '{}'").verdict == Allow, passes, "{cedar}");
    }
}

#[test]
fn effects_and_the_shadow_are_reported_too() {
    let large = "context.query has n && context.query.n > 5";
    let effects = format!(
        "[[effect]]\nhost = 'a.test'\nis = 'read'\n\
         [[effect]]\nhost = 'a.test'\nis = 'irreversible'\nwhen = '{large}'"
    );
    let candidate = format!("forbid (principal, action, resource) when {{ {large} }};");
    let reported = warnings(&[("effects.toml", &effects), ("shadow/a.cedar", &candidate)]);
    let starts = [
        "shadow/a.cedar:1: a call that leaves out `query.n`",
        "effects.toml:1: an effect with no `method`",
        "effects.toml:4: a call that leaves out `query.n`",
    ];
    assert_eq!(reported.len(), starts.len(), "{reported:?}");
    assert!(reported.iter().zip(starts).all(|(all, start)| all.starts_with(start)), "{reported:?}");
}

#[test]
fn a_permit_that_can_never_match_loads_and_is_reported() {
    let cedar = r#"permit (principal, action, resource) when { context.path == "/docs/*" };"#;
    assert_eq!(
        warnings(&[("a.cedar", cedar)]),
        [r#"a.cedar:1: "/docs/*" in `path` can never match"#]
    );
}
