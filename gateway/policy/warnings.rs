//! Rules that load, but let through more or less than they seem to.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Rules;
use super::effects::Entry;
use super::packs::PackFile;
use super::rule::{
    Field, Role, Rule, Source, Test, matching, omittable_thresholds, pattern_text, suggest,
};
use crate::model::Effect;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    /// It may be meant.
    Warning,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    /// The file and line.
    pub id: String,
    pub severity: Severity,
    pub message: String,
    pub remedy: String,
}

impl Rules {
    /// What is reported at every load, and by `policy check`.
    pub fn warnings(&self) -> Vec<Problem> {
        let of_rules = self.with_shadow().flat_map(|rules| &rules.rules).flat_map(about_rule);
        let of_effects = self.effects.entries().iter().flat_map(about_effect);
        let of_packs = self.snapshot.files.iter().filter_map(|(path, text)| about_pack(path, text));
        let of_operations = self.with_shadow().flat_map(unknown_operations);
        of_rules.chain(of_operations).chain(of_effects).chain(of_packs).collect()
    }
}

fn warning(id: &str, message: String, remedy: String) -> Problem {
    Problem { id: id.into(), severity: Severity::Warning, message, remedy }
}

fn about_pack(path: &str, text: &str) -> Option<Problem> {
    let today = PackFile::for_copy(path, text).filter(|today| today.is_newer_than(text))?;
    let message = format!("this edited copy lacks later fixes to the {} pack", today.pack);
    Some(warning(path, message, "`tollhouse policy upgrade` shows the difference.".into()))
}

fn unknown_operations(rules: &Rules) -> Vec<Problem> {
    let names: BTreeSet<_> = rules.effects.operation_names().chain([""]).collect();
    let mut problems = Vec::new();
    for rule in &rules.rules {
        let tests = rule.condition.tests().into_iter().map(|(test, _)| test);
        let patterns =
            tests.filter(|test| test.reads_only(Source::Operation)).filter_map(Test::patterns);
        for pattern in patterns.flatten().filter(|it| matching(it, &names).is_empty()) {
            let name = pattern_text(&pattern);
            let remedy =
                suggest(&name, names.iter().copied(), "Use a name from an effect's `operation`.");
            problems.push(warning(
                &rule.place(),
                format!("there is no operation {name:?}"),
                remedy,
            ));
        }
    }
    problems
}

fn about_rule(rule: &Rule) -> Vec<Problem> {
    let place = rule.place();
    let dead = rule.dead_tests.iter().map(|dead| &dead.mistake);
    let dead = dead.map(|mistake| warning(&place, mistake.message.clone(), mistake.remedy.clone()));
    let restricts = matches!(rule.role, Role::Forbid { .. });
    let omittable = omittable_thresholds(&rule.condition, restricts);
    dead.chain(omittable.into_iter().map(|field| omitted(&place, field))).collect()
}

fn about_effect(entry: &Entry) -> Vec<Problem> {
    let restricts = entry.is == Some(Effect::Irreversible);
    let omittable =
        entry.when.iter().flat_map(|when| omittable_thresholds(&when.condition, restricts));
    let mut problems: Vec<_> = omittable.map(|field| omitted(&entry.place, field)).collect();
    if entry.is == Some(Effect::Read) && !entry.names_method() && entry.destinations.is_empty() {
        let message = "an effect with no `method` makes no request a read that was not one";
        let remedy = "Name the methods that only read, as in `method = \"POST\"`.";
        problems.push(warning(&entry.place, message.into(), remedy.into()));
    }
    problems
}

fn omitted(place: &str, field: &Field) -> Problem {
    let message = format!("a call that leaves out `{field}` gets past the limit on it");
    let remedy = "Many servers take no value to mean all. Write `!(… has x && … <= N)` to stop \
        such a call, or `if … has x then … > N else false` to let it pass.";
    warning(place, message, remedy.into())
}
