//! What one set of rules does with the calls of one target, as formulas. It follows `Rules::decide`.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::atoms::{Atoms, Fact, has_readings};
use super::effects::{Classification, Operations};
use super::formula::{FALSE, Formula, Formulas, TRUE};
use super::paths::Paths;
use super::places::Lists;
use super::search::Prover;
use super::targets::Target;
use crate::model::{ApprovalRequirement, McpAction};
use crate::policy::Rules;
use crate::policy::effects::Entry;
use crate::policy::history::{Budget, Measure};
use crate::policy::rule::{PrincipalScope, Role, Rule, Type};

pub struct Side<'a> {
    pub formulas: &'a Formulas,
    pub atoms: &'a Atoms<'a>,
    pub paths: &'a Paths<'a>,
    pub lists: &'a Lists<'a>,
    pub rules: &'a Rules,
    /// Which of the two it is.
    pub number: usize,
    pub target: &'a Target,
    /// How many elements each list has.
    pub readings: usize,
    pub entries: Vec<&'a Entry>,
    pub operations: OnceCell<Operations<'a>>,
    pub classification: OnceCell<Classification<'a>>,
}

/// One rule on one target.
#[derive(Clone, Copy)]
pub struct Said {
    /// In some reading.
    pub matches: Formula,
    /// It matches or fails, in some reading.
    pub may_match: Formula,
}

pub struct Outcomes<'a> {
    /// It is allowed or held.
    pub can_run: Formula,
    pub is_held: Formula,
    pub needs: Vec<(ApprovalRequirement, Formula)>,
    pub labels: BTreeMap<&'a str, Formula>,
    pub charges: Vec<(&'a Rule, &'a Budget, Formula)>,
    pub by_rule: BTreeMap<&'a str, Said>,
}

/// Every element needs a permit, so one element shows a wider rule. But an effect is that of the
/// strictest element, which may be another one on each side.
pub fn readings_needed(sides: [&Rules; 2], target: &Target) -> usize {
    let entries = sides.into_iter().flat_map(|rules| entries(rules, target));
    let varies = |(field, ty)| has_readings(field) || [&Type::Long, &Type::Decimal].contains(&ty);
    let varying = entries.filter(|entry| entry.when.iter().flat_map(|it| &it.fields).any(varies));
    let says_more =
        |it: &Entry| it.audience.is_some() || it.result.is_some() || !it.destinations.is_empty();
    varying.fold(1, |readings, entry| readings.max(3) + usize::from(says_more(entry)))
}

fn entries<'a>(rules: &'a Rules, target: &Target) -> Vec<&'a Entry> {
    let at = |host| rules.effects.at(host, &target.action, target.call.is_opaque(), None);
    target.call.host().map(at).unwrap_or_default()
}

impl<'a> Side<'a> {
    pub fn new(
        prover: &'a Prover<'a>,
        rules: &'a Rules,
        number: usize,
        target: &'a Target,
        readings: usize,
    ) -> Self {
        Self {
            formulas: prover.atoms.formulas,
            atoms: &prover.atoms,
            paths: &prover.paths,
            lists: &prover.lists,
            rules,
            number,
            target,
            readings,
            entries: entries(rules, target),
            operations: OnceCell::new(),
            classification: OnceCell::new(),
        }
    }

    pub fn is_for_principal(&self, rule: &Rule) -> Formula {
        match &rule.scope.principal {
            PrincipalScope::Any => TRUE,
            PrincipalScope::Agent(name) => self.is_agent(name),
            PrincipalScope::Group(name) => self.atoms.fact(Fact::InGroup(name.clone())),
        }
    }

    pub fn said(&self, rule: &Rule) -> Said {
        let (f, applies) = (self.formulas, self.is_for_principal(rule));
        let truths = Vec::from_iter((0..self.readings).map(|it| self.truth(&rule.condition, it)));
        Said {
            matches: f.all([applies, f.any(truths.iter().map(|truth| truth.yes))]),
            may_match: f.all([applies, f.any(truths.iter().map(|truth| !truth.no))]),
        }
    }

    fn applying(&self) -> impl Iterator<Item = &'a Rule> {
        self.rules.rules.iter().filter(|rule| self.target.is_in_scope(rule))
    }

    /// Each reading has a permit.
    pub fn is_permitted(&self) -> Formula {
        let f = self.formulas;
        let permits =
            Vec::from_iter(self.applying().filter(|it| matches!(it.role, Role::Permit { .. })));
        let in_reading = |reading| {
            f.any(permits.iter().map(|rule| {
                f.all([self.is_for_principal(rule), self.truth(&rule.condition, reading).yes])
            }))
        };
        f.all([self.fits_pin()].into_iter().chain((0..self.readings).map(in_reading)))
    }

    fn fits_pin(&self) -> Formula {
        let call = &self.target.call;
        let is_tool = call.as_mcp().is_some_and(|mcp| matches!(mcp.action, McpAction::Tool { .. }));
        let Some(tool) = self.rules.tools.of(call) else { return (!is_tool).into() };
        !self.atoms.fact(Fact::Misfit(tool.schema.to_string().into()))
    }

    /// For an actor that has spent nothing of its budgets. `upgraded` is a WebSocket's plain GET.
    pub fn outcomes(&self, upgraded: Option<&Self>) -> Outcomes<'a> {
        let f = self.formulas;
        let mut outcomes = Outcomes {
            can_run: self.is_permitted(),
            is_held: FALSE,
            needs: Vec::new(),
            labels: BTreeMap::new(),
            charges: Vec::new(),
            by_rule: BTreeMap::new(),
        };
        if outcomes.can_run != FALSE {
            [self]
                .into_iter()
                .chain(upgraded)
                .for_each(|side| side.add_restrictions(&mut outcomes));
            outcomes.is_held = f.any(outcomes.needs.iter().map(|(_, applies)| *applies));
        }
        outcomes
    }

    fn add_restrictions(&self, outcomes: &mut Outcomes<'a>) {
        let f = self.formulas;
        let mut denials = Vec::new();
        let mut labels = Vec::new();
        for rule in self.applying() {
            let said = self.said(rule);
            outcomes.by_rule.entry(&rule.id).or_insert(said);
            let (approval, budget) = match &rule.role {
                Role::Forbid { approval, budget, .. } => (approval, budget),
                Role::Permit { label } => {
                    labels.extend(label.as_deref().map(|label| (label, said.may_match)));
                    continue;
                }
            };
            let fails = f.all([said.may_match, !said.matches]);
            let mut fires = said.may_match;
            if let Some(budget) = budget {
                outcomes.charges.push((rule, budget, said.may_match));
                fires = f.any([fails, f.all([said.matches, self.stops_first_call(budget)])]);
            }
            match approval {
                None => denials.push(fires),
                Some(need) => {
                    outcomes.needs.push((need.clone(), fires));
                    // No grant lifts a rule that fails.
                    let strict =
                        need.grant.map(|_| ApprovalRequirement { grant: None, ..need.clone() });
                    outcomes.needs.extend(strict.map(|need| (need, fails)));
                }
            }
        }
        if self.rules.tracks_results {
            labels.extend(
                self.classification().results.iter().map(|(kind, gives)| (kind.label(), *gives)),
            );
        }
        for (label, gives) in labels {
            let known = outcomes.labels.entry(label).or_insert(FALSE);
            *known = f.any([*known, gives]);
        }
        outcomes.can_run = f.all([outcomes.can_run, !f.any(denials)]);
    }

    fn stops_first_call(&self, budget: &Budget) -> Formula {
        match &budget.measure {
            Measure::Sum(field) => self.atoms.other(format!("{field:?} cannot be summed")),
            Measure::Calls | Measure::Bytes => (budget.limit == 0).into(),
        }
    }
}
