//! Rules that are dead, shadowed or always true.

use super::formula::{FALSE, Formula};
use super::search::{Calls, Prover};
use super::side::{Said, Side, readings_needed};
use super::targets;
use crate::policy::rule::{Role, Rule, Source};
use crate::policy::{Problem, Rules, Severity};

/// What the targets so far have shown of one rule.
#[derive(Default, Clone)]
struct Seen {
    is_in_scope: bool,
    can_miss: bool,
    /// The rules that decide every call that it matches. `None` until it has matched one.
    shadows: Option<Vec<usize>>,
}

fn denies(rule: &Rule) -> bool {
    matches!(rule.role, Role::Forbid { approval: None, budget: None, .. })
}

/// Where `other` leaves `rule` with nothing to do.
fn shadow(rule: &Rule, other: &Rule, said: Said) -> Formula {
    match (&rule.role, &other.role) {
        _ if denies(other) => said.may_match,
        (Role::Permit { label: None }, Role::Permit { .. }) => said.matches,
        _ => FALSE,
    }
}

pub fn lint<'a>(prover: &'a Prover<'a>) -> Vec<Problem> {
    let [rules, _] = prover.sides;
    let f = prover.atoms.formulas;
    // What cannot be told is not reported.
    let is_impossible = |formula| matches!(prover.find(formula, Calls::All), Ok(None));
    let mut all = vec![Seen::default(); rules.rules.len()];
    for target in &targets::all([rules, rules], &prover.lists) {
        let side = Side::new(prover, rules, 0, target, readings_needed([rules, rules], target));
        let is_pinned = target
            .call
            .as_mcp()
            .is_none_or(|it| it.action.tool().is_none() || rules.tools.of(&target.call).is_some());
        let applying = rules
            .rules
            .iter()
            .enumerate()
            .filter(|(_, rule)| is_pinned && target.is_in_scope(rule));
        let applying =
            Vec::from_iter(applying.map(|(at, rule)| (at, rule, std::cell::OnceCell::new())));
        for (at, rule, said) in &applying {
            // The calls to a known API say nothing more of a rule that is not about it.
            let is_about = target.api.is_none_or(|api| rule.reads(api));
            let Some(seen) = all.get_mut(*at).filter(|_| is_about) else { continue };
            seen.is_in_scope = true;
            if seen.can_miss && seen.shadows.as_ref().is_some_and(Vec::is_empty) {
                continue;
            }
            let said = *said.get_or_init(|| side.said(rule));
            seen.can_miss = seen.can_miss
                || rule.condition.is_absent()
                || !is_impossible(f.all([side.is_for_principal(rule), !said.may_match]));
            let path = match prover.find(said.matches, Calls::All) {
                Ok(None) => continue,
                Ok(Some(witness)) => witness.path.clone(),
                Err(_) => {
                    seen.shadows = Some(Vec::new());
                    continue;
                }
            };
            let others = applying.iter().filter(|(other, ..)| {
                other != at
                    && !rules.slices.are_apart(*at, *other)
                    && seen.shadows.as_ref().is_none_or(|left| left.contains(other))
            });
            let left = others.filter(|(_, other, own)| {
                let covers = shadow(rule, other, *own.get_or_init(|| side.said(other)));
                prover.paths.on(covers, &path) != FALSE
                    && is_impossible(f.all([said.matches, !covers]))
            });
            seen.shadows = Some(left.map(|(other, ..)| *other).collect());
        }
    }
    rules
        .rules
        .iter()
        .zip(&all)
        .enumerate()
        .filter_map(|(at, (rule, seen))| problem(rules, &all, at, rule, seen))
        .collect()
}

fn problem(rules: &Rules, all: &[Seen], at: usize, rule: &Rule, seen: &Seen) -> Option<Problem> {
    // Of two rules that do the same, only the later is reported.
    let is_one_way = |other: &&usize| {
        let is_mutual =
            all.get(**other).and_then(|it| it.shadows.as_ref()).is_some_and(|it| it.contains(&at));
        **other < at || !is_mutual
    };
    let by =
        seen.shadows.iter().flatten().find(is_one_way).and_then(|other| rules.rules.get(*other));
    let (message, remedy) = match by {
        _ if !seen.is_in_scope => return None,
        Some(other) => {
            let verb = if denies(other) { "denies" } else { "already permits" };
            let message = format!(
                "{} ({}) {verb} every call that this rule matches",
                other.id,
                other.place()
            );
            (message, "Remove this rule, or narrow the other.")
        }
        // It waits for an effect or a pin that says so, as the starter's rules do.
        None if seen.shadows.is_none()
            && !matches!(rule.role, Role::Permit { .. })
            && rule.reads(Source::Effect) =>
        {
            return None;
        }
        None if seen.shadows.is_none() && rule.dead_tests.is_empty() => {
            ("no call can match this rule".into(), "Correct its condition, or remove it.")
        }
        None if !seen.can_miss => (
            "this rule's condition is true for every call in its scope".into(),
            "Correct the condition, or remove it.",
        ),
        None => return None,
    };
    Some(Problem { id: rule.place(), severity: Severity::Warning, message, remedy: remedy.into() })
}
