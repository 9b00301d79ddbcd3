//! What the rules say about a call, gathered over every way in which it can be read.

use std::collections::BTreeSet;

use super::Decision;
use super::facts::{Facts, Known, PolicyRequest, Unknown};
use super::history::{Charge, HistoryUpdate, Measure};
use super::reasons::{self, Cause};
use super::rule::{Role, Rule};
use crate::model::flow::WITH_SUB_AGENTS;
use crate::model::{ActiveGrant, ApprovalRequirement, Effect, Verdict};

#[derive(Default)]
pub(super) struct Tally<'a> {
    permits: Vec<&'a Rule>,
    holds: Vec<(&'a Rule, Cause)>,
    labels: BTreeSet<String>,
    charges: Vec<Charge>,
    /// Something that could change the verdict has not been seen.
    pub pending: bool,
}

pub(super) struct Denial {
    /// The forbids that deny the call, if any do.
    pub rules: Vec<String>,
    pub reason: String,
    quiet: Option<u16>,
    is_slip: bool,
}

impl Denial {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { rules: Vec::new(), reason: reason.into(), quiet: None, is_slip: false }
    }

    pub fn slip(reason: String) -> Self {
        Self { is_slip: true, ..Self::new(reason) }
    }

    pub fn decision(self, effect: Effect, history_update: HistoryUpdate) -> Decision {
        let Self { rules, reason, quiet, is_slip } = self;
        Decision {
            rules,
            reason,
            quiet,
            is_slip,
            history_update,
            ..Decision::new(Verdict::Deny, effect)
        }
    }
}

impl<'a> Tally<'a> {
    pub fn add_forbids(
        &mut self,
        rules: &[&'a Rule],
        facts: &mut Facts<'a, '_>,
    ) -> Result<(), Denial> {
        let mut denying = Vec::new();
        for rule in rules {
            let Role::Forbid { approval, .. } = &rule.role else { continue };
            let cause = match self.fires(rule, facts) {
                Ok(None) => continue,
                Ok(Some(cause)) => cause,
                Err(Unknown::Failed(why)) => Cause::Failed(why),
                Err(Unknown::Pending) => {
                    self.pending = true;
                    continue;
                }
            };
            if approval.is_none() {
                denying.push((*rule, cause));
            } else if !self.holds.iter().any(|(known, _)| known.id == rule.id) {
                self.holds.push((rule, cause));
            }
        }
        if denying.is_empty() {
            return Ok(());
        }
        // Correcting a field is no use while another rule plainly forbids the call.
        denying.sort_by_key(|(_, cause)| matches!(cause, Cause::Failed(_)));
        let rules = denying.iter().map(|(rule, _)| rule.id.clone()).collect();
        let quiet = denying.iter().map(|(rule, cause)| match (&rule.role, cause) {
            (Role::Forbid { quiet, .. }, Cause::Matched) => *quiet,
            _ => None,
        });
        // A WebSocket's message has no status to answer with.
        let has_status = facts.question.call.as_http().is_some_and(|call| !call.message);
        let quiet = quiet.min().flatten().filter(|_| has_status);
        Err(Denial { rules, reason: reasons::because(&denying), quiet, is_slip: false })
    }

    /// Whether a forbid stands in the way. One with a budget does so only beyond it.
    fn fires(&mut self, rule: &'a Rule, facts: &mut Facts<'a, '_>) -> Known<Option<Cause>> {
        let matched = facts.ever_holds(&rule.condition);
        let Some(budget) = rule.budget().filter(|_| matched != Ok(false)) else {
            return Ok(matched?.then_some(Cause::Matched));
        };
        if facts.hypothetical || matched == Err(Unknown::Pending) {
            return Err(Unknown::Pending);
        }
        let read = match &budget.measure {
            Measure::Calls => Ok(1),
            Measure::Bytes => Ok(0),
            Measure::Sum(field) => facts.total(field),
        };
        if read == Err(Unknown::Pending) {
            return Err(Unknown::Pending);
        }
        // What cannot be read may be of any size, so approving it uses the budget up.
        let amount = read.clone().unwrap_or(budget.limit + 1);
        facts.consulted = true;
        let spent = facts.question.history.spent.get(&rule.id).copied().unwrap_or_default();
        let exceeded = budget.is_exceeded(spent, amount);
        self.charge(Charge { budget: budget.clone(), amount, excused: exceeded });
        matched?;
        read?;
        Ok(exceeded.then(|| Cause::OverBudget(budget.describe(spent))))
    }

    /// A budget that several of a call's aliases meet is charged once, with the largest amount.
    fn charge(&mut self, charge: Charge) {
        match self.charges.iter_mut().find(|known| known.budget.rule == charge.budget.rule) {
            Some(known) if known.amount < charge.amount => *known = charge,
            Some(_) => {}
            None => self.charges.push(charge),
        }
    }

    /// A label is given even by a rule that fails, or a malformed call could dodge it.
    pub fn add_labels(&mut self, rules: &[&'a Rule], facts: &mut Facts<'a, '_>) {
        for rule in rules {
            let Role::Permit { label: Some(label) } = &rule.role else { continue };
            match facts.ever_holds(&rule.condition) {
                Ok(false) => {}
                Err(Unknown::Pending) => self.pending = true,
                Ok(true) | Err(Unknown::Failed(_)) => drop(self.labels.insert(label.clone())),
            }
        }
    }

    pub fn add_result_labels(&mut self, facts: &mut Facts<'a, '_>) {
        self.labels.extend(facts.result().into_iter().map(|kind| kind.label().into()));
        self.labels.extend(facts.question.actor.parent.as_ref().map(|_| WITH_SUB_AGENTS.into()));
    }

    /// Each reading of the call's lists and fractions needs a permit.
    pub fn add_permits(
        &mut self,
        rules: &[&'a Rule],
        facts: &mut Facts<'a, '_>,
    ) -> Result<(), Denial> {
        loop {
            self.add_permit(rules, facts)?;
            if !facts.next_reading().map_err(|_| Denial::new(reasons::TOO_MANY_READINGS))? {
                return Ok(());
            }
        }
    }

    /// Finds the first permit for the present reading.
    fn add_permit(&mut self, rules: &[&'a Rule], facts: &mut Facts<'a, '_>) -> Result<(), Denial> {
        let mut undecided = false;
        let mut missed = Vec::new();
        for rule in rules.iter().filter(|rule| matches!(rule.role, Role::Permit { .. })) {
            match facts.holds(&rule.condition) {
                Ok(true) => {
                    if !self.permits.iter().any(|known| known.id == rule.id) {
                        self.permits.push(rule);
                    }
                    return Ok(());
                }
                Ok(false) => missed.push((*rule, None)),
                Err(Unknown::Failed(why)) => missed.push((*rule, Some(why))),
                Err(Unknown::Pending) => undecided = true,
            }
        }
        self.pending |= undecided;
        if undecided {
            return Ok(());
        }
        // A permit for other hosts or agents did not come close.
        missed.retain(|(rule, _)| {
            !rule.condition.tests_of_scope().any(|test| matches!(facts.holds(test), Ok(false)))
        });
        let PolicyRequest { actor, call, .. } = facts.question;
        let reason = reasons::no_permit(actor, call, &missed);
        Err(Denial::new(reason + &reasons::operation(facts.rules, call)))
    }

    pub fn permits(&self) -> &[&'a Rule] {
        &self.permits
    }

    pub fn has_holds(&self) -> bool {
        !self.holds.is_empty()
    }

    pub fn has_grantable_holds(&self) -> bool {
        self.holds.iter().filter_map(need).any(|need| need.grant.is_some())
    }

    /// Drops the holds that these grants meet, and gives the ids of those that it used.
    pub fn lift(&mut self, grants: &[&ActiveGrant]) -> BTreeSet<String> {
        let mut used = BTreeSet::new();
        self.holds.retain(|hold| {
            let grant = need(hold).and_then(|need| grants.iter().find(|grant| grant.meets(&need)));
            used.extend(grant.map(|grant| grant.id.clone()));
            grant.is_none()
        });
        used
    }

    pub fn decision(self, effect: Effect, history_update: HistoryUpdate) -> Decision {
        let history_update =
            HistoryUpdate { labels: self.labels, charges: self.charges, ..history_update };
        let permits = self.permits.iter().map(|rule| rule.id.clone()).collect();
        if self.holds.is_empty() {
            return Decision {
                rules: permits,
                history_update,
                ..Decision::new(Verdict::Allow, effect)
            };
        }
        let needs = self.holds.iter().filter_map(need);
        Decision {
            rules: self.holds.iter().map(|(rule, _)| rule.id.clone()).collect(),
            permits,
            reason: reasons::because(&self.holds),
            needs: needs.collect(),
            history_update,
            ..Decision::new(Verdict::Hold, effect)
        }
    }
}

/// A rule that could not read the call holds it for a person to look at, whatever was granted.
fn need((rule, cause): &(&Rule, Cause)) -> Option<ApprovalRequirement> {
    let Role::Forbid { approval: Some(need), .. } = &rule.role else { return None };
    let grant = need.grant.filter(|_| matches!(cause, Cause::Matched));
    Some(ApprovalRequirement { grant, ..need.clone() })
}
