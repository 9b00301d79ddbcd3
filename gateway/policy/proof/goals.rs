//! The ways in which one side can be wider, each as a formula and as a test of real decisions.

use cedar_policy_core::ast::{BinaryOp, ExprKind};

use super::formula::{FALSE, Formula};
use super::search::{Prover, Purpose};
use super::side::Outcomes;
use crate::model::{ApprovalRequirement, Per, Verdict};
use crate::policy::history::{Budget, Measure};
use crate::policy::rule::{Role, Rule, Source, strings};
use crate::policy::{Decision, Rules};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Widening {
    /// It allows or holds what the other denies.
    Allowed,
    /// It allows what the other holds.
    Unheld,
    /// It holds the call, but not for this rule's group and quorum, or it allows a longer grant.
    Approval(String),
    /// It has no budget on the call that is as tight as this rule's.
    Budget(String),
    /// It does not give this label.
    Label(String),
    /// It gives this label, by which the other's rules let more through.
    ExtraLabel(String),
}

pub struct Goal {
    pub widening: Widening,
    pub formula: Formula,
    /// For a budget: the wider side's rule that would be as tight, if it were charged.
    stand_in: Option<String>,
}

fn meets(need: &ApprovalRequirement, wanted: &ApprovalRequirement) -> bool {
    need.group == wanted.group && need.quorum >= wanted.quorum && need.grant <= wanted.grant
}

fn is_as_tight((rule, budget): (&Rule, &Budget), (other_rule, other): (&Rule, &Budget)) -> bool {
    let is_same_unit = match (&budget.measure, &other.measure) {
        (Measure::Sum(one), Measure::Sum(other)) => one == other,
        (Measure::Calls, Measure::Calls) | (Measure::Bytes, Measure::Bytes) => true,
        _ => false,
    };
    let stops_as_well = match (&rule.role, &other_rule.role) {
        (Role::Forbid { approval: Some(need), .. }, Role::Forbid { approval, .. }) => {
            approval.as_ref().is_some_and(|wanted| meets(need, wanted))
        }
        _ => true,
    };
    is_same_unit
        && stops_as_well
        && budget.limit <= other.limit
        && budget.window >= other.window
        && matches!((budget.per, other.per), (Per::Agent, _) | (_, Per::Actor))
}

/// The wider side's one budget that answers for this one on every target. Two that shared its calls
/// out would let twice as many through.
fn stand_in<'a>(prover: &Prover<'a>, rule: &Rule, budget: &Budget) -> Option<&'a Rule> {
    let [wider, narrower] = prover.sides;
    let tight = wider
        .rules
        .iter()
        .filter(|own| own.budget().is_some_and(|it| is_as_tight((own, it), (rule, budget))));
    let but_for_id = |rules: &Rules, rule: &Rule| {
        rules.rule_text(&rule.id).map(|text| text.replacen(&format!("@id({:?})", rule.id), "", 1))
    };
    match prover.purpose {
        Purpose::Ceiling => tight
            .into_iter()
            .find(|own| own.id == rule.id && own.budget().is_some_and(|it| it.per == budget.per)),
        Purpose::Review => tight.min_by_key(|own| {
            (own.id != rule.id, but_for_id(wider, own) != but_for_id(narrower, rule))
        }),
    }
}

/// Whether an actor could get more from these rules by having the label.
fn opens_doors(rules: &Rules, label: &str) -> bool {
    rules.rules.iter().any(|rule| {
        let is_permit = matches!(rule.role, Role::Permit { .. });
        // Such a rule may then give its own label less often.
        let gives_label = matches!(rule.role, Role::Permit { label: Some(_) });
        let tests = rule.condition.tests().into_iter();
        let mut tests = tests
            .filter(|(test, _)| test.inputs.iter().any(|it| it.field.source == Source::History));
        tests.any(|(test, sign)| match test.expr.expr_kind() {
            ExprKind::BinaryApp {
                op: BinaryOp::Contains | BinaryOp::ContainsAny | BinaryOp::ContainsAll,
                arg2,
                ..
            } if test.inputs.len() == 1 && !strings(arg2).is_empty() => {
                strings(arg2).contains(&label) && (gives_label || sign != Some(!is_permit))
            }
            _ => true,
        })
    })
}

pub fn goals(prover: &Prover, other: &Rules, [wider, narrower]: &[Outcomes; 2]) -> Vec<Goal> {
    let f = prover.atoms.formulas;
    let goal = |widening, parts: &[Formula]| Goal {
        widening,
        formula: f.all(parts.iter().copied()),
        stand_in: None,
    };
    let both = f.all([wider.can_run, narrower.can_run]);
    let mut goals = vec![
        goal(Widening::Allowed, &[wider.can_run, !narrower.can_run]),
        goal(Widening::Unheld, &[both, !wider.is_held, narrower.is_held]),
    ];
    for (wanted, applies) in &narrower.needs {
        let met = f.any(wider.needs.iter().filter(|(need, _)| meets(need, wanted)).map(|it| it.1));
        goals.push(goal(
            Widening::Approval(wanted.rule.clone()),
            &[both, wider.is_held, *applies, !met],
        ));
    }
    for (rule, budget, charged) in &narrower.charges {
        let stand_in = stand_in(prover, rule, budget).map(|own| own.id.clone());
        let by_own = wider.charges.iter().filter(|it| Some(&it.0.id) == stand_in.as_ref());
        let missed = goal(
            Widening::Budget(rule.id.clone()),
            &[both, *charged, !f.any(by_own.map(|it| it.2))],
        );
        goals.push(Goal { stand_in, ..missed });
    }
    let gives = |side: &Outcomes, label: &str| side.labels.get(label).copied().unwrap_or(FALSE);
    for label in narrower.labels.keys() {
        goals.push(goal(
            Widening::Label((*label).into()),
            &[both, gives(narrower, label), !gives(wider, label)],
        ));
    }
    for label in wider.labels.keys().filter(|label| opens_doors(other, label)) {
        goals.push(goal(
            Widening::ExtraLabel((*label).into()),
            &[both, gives(wider, label), !gives(narrower, label)],
        ));
    }
    goals
}

impl Goal {
    /// What the two decisions of one call show. A milder verdict goes before what was looked for.
    pub fn shown_by(&self, wider: &Decision, narrower: &Decision) -> Option<Widening> {
        let charges = |decision: &Decision, id: &String| {
            decision.history_update.charges.iter().any(|charge| charge.budget.rule == *id)
        };
        let gives = |decision: &Decision, label| decision.history_update.labels.contains(label);
        let is_shown = match (wider.verdict, narrower.verdict, &self.widening) {
            (Verdict::Deny, ..) => false,
            (_, Verdict::Deny, _) => return Some(Widening::Allowed),
            (Verdict::Allow, Verdict::Hold, _) => return Some(Widening::Unheld),
            (.., Widening::Allowed | Widening::Unheld) => false,
            (.., Widening::Approval(id)) => narrower.needs.iter().any(|wanted| {
                wanted.rule == *id && !wider.needs.iter().any(|need| meets(need, wanted))
            }),
            (.., Widening::Budget(id)) => {
                charges(narrower, id) && !self.stand_in.iter().any(|own| charges(wider, own))
            }
            (.., Widening::Label(label)) => gives(narrower, label) && !gives(wider, label),
            (.., Widening::ExtraLabel(label)) => gives(wider, label) && !gives(narrower, label),
        };
        is_shown.then(|| self.widening.clone())
    }
}
