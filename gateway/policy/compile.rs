//! Checks a snapshot and turns it into rules.

use std::collections::{BTreeSet, HashMap};

use miette::{Report, Result};

use super::destinations::Known;
use super::effects::{Effects, EffectsFile};
use super::rule::{self, Role, Rule, RuleError, Validator, suggest};
use super::slices::Slices;
use super::snapshot::{FileKind, SHADOW};
use super::tools::Tools;
use super::{Rules, Snapshot};
use crate::model::flow::ResultKind;

#[derive(Default)]
struct Parts {
    rules: Vec<Rule>,
    effects: Effects,
    tools: Tools,
    known: Known,
    own: Known,
    validator: Validator,
}

impl Rules {
    /// For rules that an operator has written. It also refuses a restriction that can never match.
    pub fn load(snapshot: Snapshot) -> Result<Self> {
        let loaded = Self::compile(snapshot)?;
        for rules in loaded.with_shadow() {
            for rule in &rules.rules {
                if let Some(dead) = rule.dead_tests.iter().find(|dead| dead.restricts) {
                    return Err(rules.snapshot.report(rule, dead.mistake.clone()));
                }
            }
        }
        Ok(loaded)
    }

    /// For a stored snapshot. Whatever a release has put in force must compile, for replay.
    pub fn compile(snapshot: Snapshot) -> Result<Self> {
        rule::with_deep_stack(|| {
            let shadow = snapshot.shadow().map(|candidate| Self::build(candidate, |_| true));
            let live = Self::build(snapshot, |path| !path.starts_with(SHADOW))?;
            Ok(Self { shadow: shadow.transpose()?.map(Box::new), ..live })
        })?
    }

    fn build(snapshot: Snapshot, included: impl Fn(&str) -> bool) -> Result<Self> {
        let mut parts = Parts::default();
        for entry in &snapshot.settings.effects {
            let added = parts.effects.add(entry, "[[effect]]".into(), &mut parts.validator);
            added.map_err(|mistake| mistake.report("[[effect]]", ""))?;
        }
        for (path, text) in snapshot.files.iter().filter(|(path, _)| included(path)) {
            parts.add(path, text).map_err(|mistake| mistake.report(path, text))?;
        }
        let Parts { rules, effects, tools, known, own, .. } = parts;
        let mut private = Known::default();
        for host in &snapshot.settings.private_hosts {
            private.add(host);
        }
        let mut tested = rules.iter().flat_map(|rule| &rule.labels_tested);
        let tracks_results =
            tested.any(|label| ResultKind::ALL.iter().any(|kind| kind.label() == label));
        let report = |(rule, mistake)| snapshot.report(rule, mistake);
        let positions = positions(&rules).map_err(report)?;
        rule::check_agreement(&rules).and_then(|()| check_labels(&rules)).map_err(report)?;
        let hash = snapshot.hash();
        let slices = Slices::new(&rules, &effects.operation_names().chain([""]).collect());
        Ok(Self {
            snapshot,
            hash,
            rules,
            positions,
            slices,
            effects,
            tools,
            directory: Default::default(),
            known,
            own,
            private,
            tracks_results,
            shadow: None,
        })
    }
}

impl Snapshot {
    fn report(&self, rule: &Rule, mistake: RuleError) -> Report {
        mistake.report(&rule.file, self.files.get(&*rule.file).map_or("", |text| text))
    }
}

impl Parts {
    fn add(&mut self, path: &str, text: &str) -> Result<(), RuleError> {
        match FileKind::of(path) {
            FileKind::Cedar => self.rules.extend(rule::parse(path, text, &mut self.validator)?),
            FileKind::Pins { server } => self.tools.add(server, text)?,
            FileKind::List => {
                self.known.add_list(text)?;
                if is_own_list(path) {
                    self.own.add_list(text)?;
                }
            }
            FileKind::Effects => {
                for entry in from_toml::<EffectsFile>(text)?.effect {
                    let place = place(path, text, entry.span().start);
                    let added = self.effects.add(entry.get_ref(), place, &mut self.validator);
                    added.map_err(|mistake| RuleError { span: Some(entry.span()), ..mistake })?;
                }
            }
            FileKind::Tests | FileKind::Other => {}
        }
        Ok(())
    }
}

fn is_own_list(path: &str) -> bool {
    let path = path.strip_prefix(SHADOW).unwrap_or(path).to_ascii_lowercase();
    path == "lists/own.txt" || path.starts_with("lists/own/")
}

/// The file and line of an offset in its text.
pub(super) fn place(path: &str, text: &str, offset: usize) -> String {
    let before = text.get(..offset).unwrap_or_default();
    format!("{path}:{}", before.matches('\n').count() + 1)
}

pub(super) fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, RuleError> {
    let remedy = "Correct this line. docs/policy.md lists the keys of an effect, and \
        docs/policy-tools.md those of a case.";
    toml::from_str(text).map_err(|error| RuleError {
        span: error.span(),
        ..RuleError::new(error.message(), remedy)
    })
}

fn positions(rules: &[Rule]) -> Result<HashMap<String, usize>, (&Rule, RuleError)> {
    let mut positions = HashMap::with_capacity(rules.len());
    for (position, rule) in rules.iter().enumerate() {
        if let Some(first) =
            positions.insert(rule.id.clone(), position).and_then(|at| rules.get(at))
        {
            let message =
                format!("the id {:?} is already used at {}:{}", rule.id, first.file, first.line);
            return Err((rule, rule.mistake(message, "Give each rule an @id of its own.")));
        }
    }
    Ok(positions)
}

fn check_labels(rules: &[Rule]) -> Result<(), (&Rule, RuleError)> {
    let given = rules.iter().filter_map(|rule| match &rule.role {
        Role::Permit { label } => label.as_deref(),
        Role::Forbid { .. } => None,
    });
    let given: BTreeSet<_> = given.chain(ResultKind::ALL.map(ResultKind::label)).collect();
    for rule in rules {
        if let Some(label) = rule.labels_tested.iter().find(|label| !given.contains(label.as_str()))
        {
            let remedy = format!("Put @label({label:?}) on the permit for the calls that earn it.");
            let remedy = suggest(label, given.iter().copied(), remedy);
            return Err((rule, rule.mistake(format!("no rule gives the label {label:?}"), remedy)));
        }
    }
    Ok(())
}
