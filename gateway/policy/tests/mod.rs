mod against_cedar;
mod aliases;
mod effects;
mod fields;
mod loading;
mod meaning;
mod spellings;
mod warnings;

use jiff::Timestamp;

use super::author::TestCase;
use super::*;
use crate::model::Verdict::{Allow, Deny, Hold};

const ALL: &str = r#"@id("all") permit (principal, action, resource);"#;

impl TestCase {
    /// With only the groups and claims that the case gives.
    fn actor(&self) -> Principal {
        let Self { agent, groups, claims, .. } = self.clone();
        let agent = agent.unwrap_or("agent".into());
        Principal::imagined(&agent, groups.unwrap_or_default(), claims.unwrap_or_default())
    }
}

fn snapshot(files: &[(&str, &str)]) -> Snapshot {
    let files = files.iter().map(|(path, text)| ((*path).into(), (*text).into())).collect();
    Snapshot { files, settings: Settings::default() }
}

fn compile(files: &[(&str, &str)]) -> miette::Result<Rules> {
    Rules::load(snapshot(files))
}

fn rules(cedar: &str) -> Rules {
    compile(&[("a.cedar", cedar)]).unwrap()
}

/// Permits every HTTP request but those that meet `condition`.
fn forbidding(condition: &str) -> Rules {
    let scope = r#"principal, action in Action::"http", resource"#;
    rules(&format!(r#"{ALL} @id("guard") forbid ({scope}) when {{ {condition} }};"#))
}

fn permitting(condition: &str) -> Rules {
    let scope = r#"principal, action in Action::"http", resource"#;
    rules(&format!(r#"@id("some") permit ({scope}) when {{ {condition} }};"#))
}

/// A case's keys, as TOML. Without a request, it is a POST.
fn test_case(keys: &str) -> TestCase {
    let mut case: TestCase = toml::from_str(keys).unwrap();
    if case.tool.is_none() {
        case.request.get_or_insert("POST https://api.test/x".into());
    }
    case
}

fn ask(rules: &Rules, keys: &str) -> Decision {
    let case = test_case(keys);
    rules.decide(&case.actor(), &case.call().unwrap(), Timestamp::UNIX_EPOCH).unwrap()
}

/// Each row is a call's keys, its verdict, and words of its reason.
#[track_caller]
fn expect(rules: &Rules, rows: &[(&str, Verdict, &str)]) {
    for (keys, verdict, reason) in rows {
        let decision = ask(rules, keys);
        assert!(
            decision.verdict == *verdict && decision.reason.contains(reason),
            "{keys}: {decision:?}"
        );
    }
}

/// The same for JSON bodies.
#[track_caller]
fn expect_json(rules: &Rules, rows: &[(&str, Verdict, &str)]) {
    for (json, verdict, reason) in rows {
        expect(rules, &[(&format!("json = '''{json}'''"), *verdict, reason)]);
    }
}
