//! Looks for a call on which a formula holds: first for its path, and then for the rest.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;
use miette::Result;

use super::atoms::{Atom, Atoms};
use super::formula::{FALSE, Formula, Formulas, Node};
use super::paths::{Paths, Spelling};
use super::places::Lists;
use super::solver::{Model, Solver};
use super::targets;
use crate::policy::Rules;

/// The most remainders in one question to the solver.
const MAX_BATCH: usize = 64;

pub struct Prover<'a> {
    pub atoms: Atoms<'a>,
    pub paths: Paths<'a>,
    pub lists: Lists<'a>,
    /// The first is the one that may be wider.
    pub sides: [&'a Rules; 2],
    pub purpose: Purpose,
    solver: RefCell<Solver>,
    /// Most actions and hosts ask the same questions as some other.
    answers: RefCell<HashMap<(Formula, Calls), Answer>>,
}

/// An error says why it cannot be told whether there is a call.
type Answer = Result<Option<Rc<Witness>>, String>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A person reads the result, and a budget may have been renamed.
    Review,
    /// Whoever edits the rules is not trusted. Renaming a budget would start it from zero each time.
    Ceiling,
}

/// Which calls to look among.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Calls {
    /// With readable fields of the right types, and a path as people write it.
    Tidy,
    /// The same with any path.
    Usual,
    All,
}

pub struct Witness {
    pub path: String,
    pub model: Model,
}

impl<'a> Prover<'a> {
    pub fn new(formulas: &'a Formulas, sides: [&'a Rules; 2], purpose: Purpose) -> Result<Self> {
        targets::check_names(sides)?;
        Ok(Self {
            purpose,
            atoms: Atoms::new(formulas),
            paths: Paths::new(formulas),
            lists: Lists::new(sides),
            sides,
            solver: Solver::new()?.into(),
            answers: RefCell::default(),
        })
    }

    pub fn find(&self, formula: Formula, calls: Calls) -> Answer {
        if let Some(known) = self.answers.borrow().get(&(formula, calls)) {
            return known.clone();
        }
        let answer = self.search(formula, calls);
        self.answers.borrow_mut().insert((formula, calls), answer.clone());
        answer
    }

    fn search(&self, formula: Formula, calls: Calls) -> Answer {
        let f = self.atoms.formulas;
        let is_impossible =
            |formula| matches!(self.answers.borrow().get(&(formula, calls)), Some(Ok(None)));
        if formula == FALSE {
            return Ok(None);
        }
        let untidy =
            ["*//*", "*;*", "*/.", "*/..", "*/./*", "*/../*", "/*/"].map(|it| self.paths.like(it));
        let is_tidied = calls == Calls::Tidy && f.next_bytes(formula).is_some();
        let wanted = if is_tidied { f.all([formula, !f.any(untidy)]) } else { formula };
        if let Some(path) = self.paths.guess(wanted)
            && let Ok(Some(rest)) = self.find(self.paths.on(wanted, &path), calls)
        {
            return Ok(Some(Rc::new(Witness { path, model: rest.model.clone() })));
        }
        let (mut search, mut size) = (self.paths.search(wanted), 1);
        loop {
            let open = search
                .by_ref()
                .filter(|it| !it.as_ref().is_ok_and(|(left, _)| is_impossible(*left)));
            let batch: Result<Vec<_>, _> = open.take(size).collect();
            let batch = batch.map_err(|_| "its path patterns combine in too many ways")?;
            if batch.is_empty() {
                return Ok(None);
            }
            let question =
                self.atoms.with_axioms(f.any(batch.iter().map(|it| it.0)), calls != Calls::All);
            if let Some(mut model) = self.solver.borrow_mut().solve(&self.atoms, question)? {
                self.drop_needless_facts(question, &mut model);
                let first = batch
                    .iter()
                    .find(|(left, _)| f.holds(*left, &model.true_atoms))
                    .or(batch.first());
                return Ok(first.map(|(_, path)| Rc::new(Witness { path: path.clone(), model })));
            }
            self.answers
                .borrow_mut()
                .extend(batch.iter().map(|(left, _)| ((*left, calls), Ok(None))));
            size = MAX_BATCH.min(size * 4);
        }
    }

    fn drop_needless_facts(&self, question: Formula, model: &mut Model) {
        let f = self.atoms.formulas;
        let is_fact = |at: &Formula| matches!(f.node(*at), Node::Atom(atom) if matches!(*atom, Atom::Fact(_)));
        let mut facts = Vec::from_iter(model.true_atoms.iter().copied().filter(is_fact));
        facts.sort_unstable();
        for fact in facts.into_iter().rev() {
            model.true_atoms.remove(&fact);
            if !f.holds(question, &model.true_atoms) {
                model.true_atoms.insert(fact);
            }
        }
    }

    /// That a path matches each of the formula's patterns that this one does.
    pub fn like_path(&self, formula: Formula, path: &str) -> Formula {
        let f = self.atoms.formulas;
        let globs = f.below([formula]).into_iter().filter_map(|(at, node)| {
            matches!(node, Node::Path(glob) if glob.spelling == Spelling::AsSent).then_some(at)
        });
        f.all(globs.filter(|glob| self.paths.on(*glob, path) != FALSE))
    }
}
