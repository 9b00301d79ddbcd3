//! Proofs about generated rules, against generated calls on the real engine.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{assert_real, said, try_rules};
use crate::model::Verdict;
use crate::policy::Rules;
use crate::policy::author::{Json, Simulated, TestCase};

const PRINCIPALS: [&str; 4] =
    ["principal", "principal", r#"principal == Agent::"a""#, r#"principal in Group::"g""#];
const ACTIONS: [&str; 4] = [
    r#"action == Action::"GET""#,
    r#"action == Action::"POST""#,
    r#"action == Action::"POST""#,
    r#"action in Action::"http""#,
];
const RESOURCES: [&str; 4] = [
    r#"resource == Host::"a.test""#,
    r#"resource == Host::"x.a.test""#,
    r#"resource in Domain::"a.test""#,
    r#"resource in Domain::"test""#,
];
const TESTS: [&str; 18] = [
    r#"context.path like "/a*""#,
    r#"context.path like "/a/*""#,
    r#"context.path == "/a/b""#,
    r#"context.path like "*/B""#,
    "context.args has n",
    "context.args has n && context.args.n > 5",
    "context.args has n && context.args.n <= 7",
    r#"context.args has "items[]" && context.args["items[]"] == "x""#,
    r#"context.args has "items[]" && context.args["items[]"] != "y""#,
    r#"context.args has file && context.args.file like "/srv/*""#,
    r#"context.query has q && context.query.q == "1""#,
    r#"context.effect == Effect::"irreversible""#,
    r#"context.effect != Effect::"read""#,
    r#"context.operation == "one""#,
    r#"resource in Domain::"x.a.test""#,
    r#"principal in Group::"h""#,
    "context.outsiders.isEmpty()",
    "context.strangers.isEmpty()",
];
const EFFECTS: [&str; 6] = [
    "method = 'POST'\npath = '/a/{id}'\nis = 'write'\noperation = 'one'",
    "method = 'POST'\npath = '/a/b'\nis = 'read'\noperation = 'two'",
    "method = 'POST'\nis = 'write'\ndestinations = ['to']",
    "method = 'POST'\nis = 'irreversible'\nwhen = 'context.args has \"items[]\" && context.args[\"items[]\"] == \"z\"'",
    "method = 'GET'\npath = '/a*'\nis = 'write'",
    "audience = 'own'",
];
const ENTRIES: [&str; 3] = ["a.test", "*.a.test", "ann@b.test"];

const PATHS: [&str; 12] = [
    "/", "/a", "/ab", "/a/", "/a/b", "/a/B", "/A/b", "/a/b/", "/a/c", "/a//b", "/a%2Fb", "/a/b;v=1",
];
const BODIES: [&str; 18] = [
    "{}",
    r#"{"n":5}"#,
    r#"{"n":5.5}"#,
    r#"{"n":7}"#,
    r#"{"n":8,"items":["x"]}"#,
    r#"{"n":"6"}"#,
    r#"{"N":6}"#,
    r#"{"n":6,"n":6}"#,
    r#"{"items":["y"]}"#,
    r#"{"items":["x","y"]}"#,
    r#"{"items":["x","z"],"n":6}"#,
    r#"{"items":[1]}"#,
    r#"{"items":"x"}"#,
    r#"{"file":"/srv/a"}"#,
    r#"{"file":"/srv/../a"}"#,
    r#"{"to":"ann@b.test"}"#,
    r#"{"to":"eve@c.test","n":1}"#,
    r#"{"text":"see https://x.a.test/ or bob@c.test"}"#,
];

#[derive(Clone)]
struct Folder {
    rules: Vec<String>,
    effects: Vec<&'static str>,
    own: Vec<&'static str>,
}

fn pick<'a>(random: &mut StdRng, from: &[&'a str]) -> &'a str {
    from.choose(random).unwrap()
}

fn condition(random: &mut StdRng, depth: u32) -> String {
    let choice = if depth == 0 { 0 } else { random.random_range(0..6) };
    let mut part = || condition(random, depth.saturating_sub(1));
    match choice {
        3 => format!("({}) && ({})", part(), part()),
        4 => format!("({}) || ({})", part(), part()),
        5 => format!("!({})", part()),
        _ => pick(random, &TESTS).into(),
    }
}

fn rule(random: &mut StdRng) -> String {
    let kinds = [
        "permit",
        "permit",
        "permit",
        "forbid",
        r#"@approval("a") forbid"#,
        r#"@approval("a") forbid"#,
    ];
    let [kind, principal, action, resource] =
        [&kinds[..], &PRINCIPALS, &ACTIONS, &RESOURCES].map(|it| pick(random, it));
    format!("{kind} ({principal}, {action}, {resource}) when {{ {} }};", condition(random, 2))
}

impl Folder {
    fn new(random: &mut StdRng) -> Self {
        Self {
            rules: (0..5).map(|_| rule(random)).collect(),
            effects: EFFECTS.into_iter().filter(|_| random.random_ratio(1, 3)).collect(),
            own: ENTRIES.into_iter().filter(|_| random.random_ratio(1, 3)).collect(),
        }
    }

    /// Most small changes go one way only, so that there is something to prove.
    fn changed(&self, random: &mut StdRng) -> Self {
        let mut changed = self.clone();
        let at = random.random_range(0..self.rules.len());
        match random.random_range(0..6) {
            0 => changed.rules[at] = rule(random),
            1 => changed.rules.push(rule(random)),
            2 => changed.effects.push(pick(random, &EFFECTS)),
            3 => changed.own.push(pick(random, &ENTRIES)),
            _ => {
                changed.rules[at] =
                    self.rules[at].replace(';', &format!(" when {{ {} }};", condition(random, 1)))
            }
        }
        changed
    }

    fn load(&self) -> Option<Rules> {
        let effects: String = self
            .effects
            .iter()
            .map(|it| format!("[[effect]]\nhost = '*.a.test'\n{it}\n"))
            .collect();
        try_rules(&[
            ("a.cedar", &self.rules.join("\n")),
            ("effects.toml", &effects),
            ("lists/own.txt", &self.own.join("\n")),
        ])
        .ok()
    }
}

fn call(random: &mut StdRng) -> (TestCase, Simulated) {
    let hosts = ["a.test", "x.a.test", "y.a.test", "z.x.a.test", "b.test"];
    let [method, host, path, query] = [
        &["GET", "POST", "POST", "DELETE"][..],
        &hosts,
        &PATHS,
        &["", "", "?q=1", "?q=2", "?q=1&q=1", "?n=6"],
    ]
    .map(|it| pick(random, it));
    let case = TestCase {
        agent: Some(pick(random, &["a", "b"]).into()),
        groups: Some(
            ["g", "h"].into_iter().filter(|_| random.random()).map(String::from).collect(),
        ),
        request: Some(format!("{method} https://{host}{path}{query}")),
        json: (method == "POST").then(|| Json::Text(pick(random, &BODIES).into())),
        ..TestCase::default()
    };
    let simulated = Simulated::as_given(&case).unwrap();
    (case, simulated)
}

#[test]
fn no_call_contradicts_a_proof_and_every_example_is_real() {
    let mut random = StdRng::seed_from_u64(1);
    let calls = Vec::from_iter((0..600).map(|_| call(&mut random)));
    let seeds = std::env::var("TOLLHOUSE_TEST_SEEDS").map_or(40, |it| it.parse().unwrap());
    let (mut proofs, mut examples, mut doubts) = (0, 0, 0);
    for seed in 0..seeds {
        let mut random = StdRng::seed_from_u64(seed);
        let first = Folder::new(&mut random);
        let (Some(one), Some(other)) = (first.load(), first.changed(&mut random).load()) else {
            continue;
        };
        let verdicts = |rules| {
            Vec::from_iter(calls.iter().map(|(case, it)| it.decide(rules, case).unwrap().verdict))
        };
        let (of_one, of_other) = (verdicts(&one), verdicts(&other));
        for (rules, ceiling, own, allowed) in
            [(&one, &other, &of_one, &of_other), (&other, &one, &of_other, &of_one)]
        {
            let comparison = rules.first_beyond(ceiling).unwrap();
            assert_real(&comparison, rules, ceiling);
            let rank = |it: &Verdict| {
                [Verdict::Deny, Verdict::Hold, Verdict::Allow].iter().position(|own| own == it)
            };
            let beyond =
                own.iter().zip(allowed).position(|(own, allowed)| rank(own) > rank(allowed));
            if !comparison.differences.is_empty() {
                examples += 1;
            } else if !comparison.doubts.is_empty() {
                println!("seed {seed}: {}", said(&comparison));
                doubts += 1;
            } else if let Some(at) = beyond {
                panic!(
                    "seed {seed}: {}\n{:#?}\n{:#?}",
                    calls[at].0.to_toml(),
                    rules.snapshot().files,
                    ceiling.snapshot().files
                );
            } else {
                proofs += usize::from(own != allowed);
            }
        }
    }
    println!("{proofs} proofs of a strict narrowing, {examples} examples, {doubts} in doubt");
    assert!(
        proofs >= 5 && examples >= 10 && doubts * 5 <= examples,
        "{proofs} {examples} {doubts}"
    );
}
