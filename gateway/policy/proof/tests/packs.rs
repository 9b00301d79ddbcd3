//! The shipped packs, against edits of themselves.

#![expect(clippy::string_slice, reason = "each place comes from a search of the same text")]

use std::collections::BTreeMap;

use cedar_policy_core::ast::{Expr, ExprKind, UnaryOp};
use cedar_policy_core::parser::parse_policyset;

use super::{assert_real, assert_within, said};
use crate::policy::packs::{self, PackSettings};
use crate::policy::snapshot::FileKind;
use crate::policy::{Rules, Settings, Snapshot, rule};

type Files = BTreeMap<String, String>;

/// With the starter, and with a repository of the team's own so that its writes can pass.
fn files(names: &[String]) -> Files {
    let settings: PackSettings = toml::from_str(
        "[github]\nrepositories = ['acme/app']\n[gitlab]\nrepositories = ['acme/app']",
    )
    .unwrap();
    let all = packs::starter_files(names)
        .unwrap()
        .into_iter()
        .filter(|(path, _)| FileKind::of(path) != FileKind::Tests);
    all.map(|(path, text)| (path.clone(), settings.apply(&path, text.into()).unwrap())).collect()
}

fn load(files: Files) -> Rules {
    Rules::compile(Snapshot { files, settings: Settings::default() }).unwrap()
}

/// The text with one condition of one rule made wider, for each, under the rule's id and its number.
fn with_each_widened(text: &str) -> Vec<(String, String)> {
    fn clauses<'e>(expr: &'e Expr, found: &mut Vec<&'e Expr>) {
        match expr.expr_kind() {
            ExprKind::And { left, right } => {
                [left, right].into_iter().for_each(|it| clauses(it, found))
            }
            _ => found.push(expr),
        }
    }
    let mut edits = Vec::new();
    for span in rule::spans(text) {
        let set = parse_policyset(&text[span.clone()]).unwrap();
        let template = set.all_templates().next().unwrap();
        let id = rule::ids(&text[span.clone()]).remove(0);
        let Some(condition) = template.non_scope_constraints() else { continue };
        let mut parts = Vec::new();
        clauses(condition, &mut parts);
        let is_permit = template.effect() == cedar_policy_core::ast::Effect::Permit;
        let head = template.to_string();
        let head = &head[..head.find(" when {").unwrap()];
        for (at, part) in parts.iter().enumerate() {
            let is_guard = |it: &Expr| {
                matches!(it.expr_kind(), ExprKind::HasAttr { .. } | ExprKind::ExtHasAttr { .. })
            };
            let is_exception =
                matches!(part.expr_kind(), ExprKind::UnaryApp { op: UnaryOp::Not, .. });
            if is_guard(part) && parts.len() > 1 && !is_exception {
                continue;
            }
            // A permit gains calls, and a forbid loses some.
            let changed = match is_permit {
                true => format!(r#"({part} || context.headers has "x-wider")"#),
                false => format!(r#"({part} && !(context.headers has "x-wider"))"#),
            };
            let all = parts
                .iter()
                .enumerate()
                .map(|(other, it)| if other == at { changed.clone() } else { format!("({it})") });
            let rule = format!("{head} when {{ {} }};", Vec::from_iter(all).join(" && "));
            edits.push((
                format!("{id} {at}"),
                format!("{}{rule}{}", &text[..span.start], &text[span.end..]),
            ));
        }
    }
    edits
}

/// These only quieten the refusal of what no permit covers.
const NO_CHANGE: [&str; 4] =
    ["anthropic-telemetry 0", "anthropic-extras 0", "gemini-telemetry 0", "openai-announcements 0"];

#[test]
fn widening_any_condition_of_any_pack_is_caught() {
    let mut missed = Vec::new();
    for name in packs::names() {
        let files = files(&[name.into()]);
        let (path, old) = (format!("packs/{name}/policy.cedar"), load(files.clone()));
        for (edit, text) in with_each_widened(&files[&path]) {
            let mut edited = files.clone();
            edited.insert(path.clone(), text);
            let new = load(edited);
            let comparison = new.first_beyond(&old).unwrap();
            assert_real(&comparison, &new, &old);
            if comparison.differences.is_empty() {
                missed.push(format!("{edit}{}", said(&comparison)));
            }
        }
    }
    assert_eq!(missed, NO_CHANGE);
}

#[test]
fn making_any_irreversible_effect_of_any_pack_a_read_is_caught() {
    let mut missed = Vec::new();
    for name in packs::names() {
        let files = files(&[name.into()]);
        let (path, old) = (format!("packs/{name}/effects.toml"), load(files.clone()));
        let text = &files[&path];
        // An entry that names no method lowers nothing.
        let names_method =
            |at: usize| text[..at].rsplit("[[effect]]").next().unwrap().contains("method =");
        for (at, strict) in
            text.match_indices("is = \"irreversible\"").filter(|(at, _)| names_method(*at))
        {
            let mut edited = files.clone();
            edited.get_mut(&path).unwrap().replace_range(at..at + strict.len(), "is = \"read\"");
            let new = load(edited);
            let comparison = new.first_beyond(&old).unwrap();
            assert_real(&comparison, &new, &old);
            if comparison.differences.is_empty() {
                missed.push(format!(
                    "{name}:{}{}",
                    text[..at].lines().count() + 1,
                    said(&comparison)
                ));
            }
        }
    }
    assert_eq!(missed, [""; 0]);
}

#[test]
fn reordering_and_renaming_change_nothing_and_no_pack_has_a_dead_rule() {
    let old = files(&Vec::from_iter(packs::names().into_iter().map(String::from)));
    let turned = old.iter().map(|(path, text)| {
        let parts = match FileKind::of(path) {
            FileKind::Cedar => Vec::from_iter(
                rule::spans(text)
                    .into_iter()
                    .rev()
                    .map(|it| text[it].replace("@id(\"", "@id(\"new-")),
            ),
            _ => Vec::from_iter(
                text.rsplit("[[effect]]")
                    .take(text.matches("[[effect]]").count())
                    .map(|it| format!("[[effect]]{it}")),
            ),
        };
        (format!("{}/{path}", 1000 - path.len()), parts.join("\n"))
    });
    let (new, old) = (load(turned.collect()), load(old));
    assert_within(&new, &old);
    assert_within(&old, &new);
    assert!(old.lint().unwrap().is_empty(), "{:?}", old.lint());
}
