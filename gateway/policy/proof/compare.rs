//! Finds each way in which one set of rules is wider than another.

use std::collections::BTreeSet;

use super::example;
use super::formula::{FALSE, Formula};
use super::goals::{Goal, Widening, goals};
use super::search::{Calls, Prover, Witness};
use super::side::{Outcomes, Side, readings_needed};
use super::targets::{self, Target};
use crate::model::Verdict;
use crate::policy::author::{Simulated, TestCase};
use crate::policy::rule::Resource;
use crate::policy::{Decision, Rules};

/// For one way of being wider, on one action and resource.
const MAX_EXAMPLES: usize = 25;
/// How many of the solver's calls are tried on the real engine, among each kind of calls.
const ATTEMPTS: usize = 3;

/// A call on which the real engine shows that one side is wider.
pub struct Difference {
    pub widening: Widening,
    pub case: TestCase,
    pub resource: Resource,
    pub wider: Decision,
    pub narrower: Decision,
    /// The actions for which the same goes, its own first.
    pub actions: Vec<String>,
    /// What the wider side's effects call it.
    pub operation: Option<String>,
    path: String,
}

/// Something that was neither ruled out nor shown.
pub struct Doubt {
    pub widening: Widening,
    pub action: String,
    pub resource: Resource,
    pub why: String,
}

#[derive(Default)]
pub struct Comparison {
    pub differences: Vec<Difference>,
    pub doubts: Vec<Doubt>,
    /// The actions and resources that have more differences than are listed.
    pub unlisted: BTreeSet<(String, Resource)>,
}

/// Both sides' outcomes on one target.
struct Pair<'a> {
    prover: &'a Prover<'a>,
    sides: [&'a Rules; 2],
    target: &'a Target,
    outcomes: [Outcomes<'a>; 2],
}

/// With `stops_early`, one difference is enough.
pub fn compare<'a>(prover: &'a Prover<'a>, stops_early: bool) -> Comparison {
    let sides = prover.sides;
    let mut comparison = Comparison::default();
    let mut shown = BTreeSet::new();
    for target in &targets::all(sides, &prover.lists) {
        let readings = readings_needed(sides, target);
        let upgraded = (target.action == "websocket")
            .then(|| Target::new("GET", target.resource.clone()))
            .flatten()
            .map(|it| Target { api: target.api, ..it });
        let outcomes = |number, rules| {
            let side = |target| Side::new(prover, rules, number, target, readings);
            side(target).outcomes(upgraded.as_ref().map(side).as_ref())
        };
        let [wider, narrower] = sides;
        let first = outcomes(0, wider);
        if first.can_run == FALSE {
            continue;
        }
        let pair = Pair { prover, sides, target, outcomes: [first, outcomes(1, narrower)] };
        for goal in goals(prover, narrower, &pair.outcomes) {
            // An API's rules are for every host, so one host's examples stand for the others'.
            let same =
                target.api.map(|_| (target.action.clone(), goal.widening.clone(), goal.formula));
            if same.as_ref().is_some_and(|same| shown.contains(same)) {
                continue;
            }
            if pair.pursue(&goal, if stops_early { 1 } else { MAX_EXAMPLES }, &mut comparison) {
                shown.extend(same);
            }
            if stops_early && !comparison.differences.is_empty() {
                return comparison;
            }
        }
    }
    comparison
}

impl Pair<'_> {
    /// Says whether it found an example.
    fn pursue(&self, goal: &Goal, most: usize, comparison: &mut Comparison) -> bool {
        let f = self.prover.atoms.formulas;
        let (action, resource) = (self.target.action.clone(), self.target.resource.clone());
        let mut open = goal.formula;
        for found in 0..=most {
            let difference = match self.prover.find(open, Calls::All) {
                Ok(None) => return found > 0,
                Ok(Some(_)) if found == most => break,
                Ok(Some(_)) => self.confirm(goal, open),
                // A plain example may still be in reach.
                Err(why) => self.confirm(goal, open).map_err(|_| why),
            };
            match difference {
                Ok(difference) => {
                    let rest = f.all([open, !self.cause(goal, &difference)]);
                    let is_new = comparison.add(difference);
                    if rest == open || !is_new || most == 1 {
                        return true;
                    }
                    open = rest;
                }
                Err(_) if found > 0 => return true,
                Err(why) => {
                    let widening = goal.widening.clone();
                    comparison.doubts.push(Doubt { widening, action, resource, why });
                    return false;
                }
            }
        }
        comparison.unlisted.insert((action, resource));
        true
    }

    /// What sets this difference apart from others: the rules that decide it, and its path's patterns.
    fn cause(&self, goal: &Goal, difference: &Difference) -> Formula {
        let [wider, narrower] = &self.outcomes;
        let permits = match difference.wider.verdict {
            Verdict::Allow => &difference.wider.rules,
            _ => &difference.wider.permits,
        };
        let permits = permits.iter().filter_map(|id| Some(wider.by_rule.get(&**id)?.matches));
        let forbids = difference
            .narrower
            .rules
            .iter()
            .filter_map(|id| Some(narrower.by_rule.get(&**id)?.may_match));
        let is_of_verdict = matches!(goal.widening, Widening::Allowed | Widening::Unheld);
        let parts =
            permits.chain(forbids).chain([self.prover.like_path(goal.formula, &difference.path)]);
        // One example of a label, a budget or an approval says it all.
        self.prover.atoms.formulas.all(parts.filter(|_| is_of_verdict))
    }

    fn confirm(&self, goal: &Goal, formula: Formula) -> Result<Difference, String> {
        let f = self.prover.atoms.formulas;
        for calls in [Calls::Tidy, Calls::Usual, Calls::All] {
            let mut open = formula;
            for _ in 0..ATTEMPTS {
                let Some(witness) = self.prover.find(open, calls)? else { break };
                if let Some(difference) = self.try_out(goal, &witness) {
                    return Ok(difference);
                }
                let tried = witness.model.true_atoms.iter().copied();
                open = f.all([
                    open,
                    !f.all(tried.chain([self.prover.like_path(formula, &witness.path)])),
                ]);
            }
        }
        Err("the solver could not rule it out, and none of its examples showed it".into())
    }

    fn try_out(&self, goal: &Goal, witness: &Witness) -> Option<Difference> {
        let candidates = example::candidates(&self.prover.atoms, self.target, self.sides, witness);
        let mut best = candidates.into_iter().find_map(|case| self.run(goal, case, witness))?;
        while let Some(simpler) = example::simpler(&best.case).into_iter().find_map(|case| {
            self.run(goal, case, witness).filter(|it| it.widening == best.widening)
        }) {
            best = simpler;
        }
        Some(best)
    }

    fn run(&self, goal: &Goal, case: TestCase, witness: &Witness) -> Option<Difference> {
        let simulated = Simulated::as_given(&case).ok()?;
        let [wider, narrower] = self.sides.map(|rules| simulated.decide(rules, &case));
        let (wider, narrower) = (wider?, narrower?);
        let operation = self.sides.first()?.effects.operation(&simulated.call).ok();
        Some(Difference {
            widening: goal.shown_by(&wider, &narrower)?,
            case,
            resource: self.target.resource.clone(),
            wider,
            narrower,
            actions: vec![self.target.action.clone()],
            operation: operation.filter(|name| !name.is_empty()).map(String::from),
            path: witness.path.clone(),
        })
    }
}

impl Comparison {
    /// One that differs from a known one only by its action joins it. Says whether it adds anything.
    fn add(&mut self, new: Difference) -> bool {
        let key = |it: &Difference| {
            let rules = [&it.wider.rules, &it.wider.permits, &it.narrower.rules].map(Clone::clone);
            (it.widening.clone(), it.resource.clone(), it.path.clone(), rules)
        };
        let wanted = key(&new);
        let Some(known) = self.differences.iter_mut().rev().find(|known| key(known) == wanted)
        else {
            self.differences.push(new);
            return true;
        };
        let is_new = !new.actions.iter().any(|action| known.actions.contains(action));
        known.actions.extend(new.actions.into_iter().filter(|_| is_new));
        is_new
    }
}
