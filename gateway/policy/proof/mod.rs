//! Proofs about rules: what one set lets through that another does not.
//!
//! For each action and resource that `targets` lists, `side` writes a set's verdicts as formulas.
//! `goals` joins two sides' into questions, and `search` answers them: `paths` settles the path,
//! and `solver` the rest. The formulas may admit calls that cannot be, but leave none out. So
//! "none" is a proof, and a call that is found counts only once the real engine agrees.

mod atoms;
mod compare;
mod conditions;
mod effects;
mod example;
mod fields;
mod formula;
mod goals;
mod lint;
mod paths;
mod places;
mod search;
mod side;
mod solver;
mod targets;
#[cfg(test)]
mod tests;
mod wording;

use miette::{Result, miette};

use super::rule::with_deep_stack;
use super::{Problem, Rules};
use crate::base::text;
pub use compare::{Comparison, Difference, Doubt};
use formula::Formulas;
pub use goals::Widening;
use search::{Prover, Purpose};
pub use solver::HOW_TO_INSTALL;
pub use wording::Direction;

pub fn has_solver() -> bool {
    solver::program().is_some()
}

fn with_prover<T: Send>(
    sides: [&Rules; 2],
    purpose: Purpose,
    work: impl for<'a> FnOnce(&'a Prover<'a>) -> T + Send,
) -> Result<T> {
    with_deep_stack(|| {
        let formulas = Formulas::new();
        Ok(work(&Prover::new(&formulas, sides, purpose)?))
    })?
}

impl Rules {
    /// Each way in which these let more through than `other`.
    pub fn beyond(&self, other: &Self) -> Result<Comparison> {
        with_prover([self, other], Purpose::Review, |prover| compare::compare(prover, false))
    }

    /// The same, where each budget must also keep its totals.
    pub fn beyond_ceiling(&self, ceiling: &Self) -> Result<Comparison> {
        with_prover([self, ceiling], Purpose::Ceiling, |prover| compare::compare(prover, false))
    }

    /// The same, up to the first difference.
    pub fn first_beyond(&self, other: &Self) -> Result<Comparison> {
        with_prover([self, other], Purpose::Ceiling, |prover| compare::compare(prover, true))
    }

    /// An error for anything short of a proof.
    pub fn check_within(&self, ceiling: &Self) -> Result<()> {
        let Comparison { differences, doubts, .. } = self.first_beyond(ceiling)?;
        let help =
            "`tollhouse policy prove` says more. Narrow the rules, or have the ceiling raised.";
        if let Some(first) = differences.first() {
            let (what, case) =
                (first.describe(Direction::BeyondCeiling), first.case(Direction::BeyondCeiling));
            let (what, case) = (text::line(&what), text::block(&case));
            return Err(miette!(help = help, "the rules go beyond the ceiling. {what}\n{case}"));
        }
        doubts.first().map_or(Ok(()), |doubt| {
            let doubt = doubt.describe(Direction::BeyondCeiling);
            Err(miette!(
                help = help,
                "the rules could not be proved to stay within the ceiling. {}",
                text::line(&doubt)
            ))
        })
    }

    /// The tools that both have pinned, and that tell a model something else in these.
    pub fn tools_redefined_since(&self, old: &Self) -> Vec<String> {
        let is_changed = |id: &String| {
            let (server, name) = id.split_once('/').unwrap_or_default();
            let pins = [self, old].map(|rules| rules.pins(server)?.tools.get(name));
            matches!(pins, [Some(new), Some(old)] if new.definition != old.definition)
        };
        self.tools.all().map(|(id, _)| id).filter(is_changed).collect()
    }

    /// The rules that are dead, shadowed or always true.
    pub fn lint(&self) -> Result<Vec<Problem>> {
        with_prover([self, self], Purpose::Review, lint::lint)
    }
}
