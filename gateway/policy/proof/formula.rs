//! Boolean formulas about a call. Equal formulas are one value, so what two sets of rules have in
//! common cancels out before a solver is asked.

use std::cell::RefCell;
use std::ops::Not;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::atoms::Atom;
use super::paths::Glob;

/// A node's position, and in the lowest bit whether it is negated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Formula(usize);

pub const TRUE: Formula = Formula(0);
pub const FALSE: Formula = Formula(1);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Node {
    /// Sorted, and with no `All` directly in it.
    All(Rc<[Formula]>),
    Atom(Rc<Atom>),
    Path(Glob),
}

pub struct Formulas {
    nodes: RefCell<Vec<(Node, Option<u128>)>>,
    known: RefCell<HashMap<Node, Formula>>,
}

impl Not for Formula {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0 ^ 1)
    }
}

impl From<bool> for Formula {
    fn from(truth: bool) -> Self {
        if truth { TRUE } else { FALSE }
    }
}

impl Formula {
    pub fn is_negated(self) -> bool {
        self.0 & 1 == 1
    }

    pub fn positive(self) -> Self {
        Self(self.0 & !1)
    }

    /// `other`, negated if this is.
    pub fn signed(self, other: Self) -> Self {
        Self(other.0 ^ (self.0 & 1))
    }

    pub fn number(self) -> usize {
        self.0
    }
}

impl Formulas {
    pub fn new() -> Self {
        let formulas = Self { nodes: RefCell::default(), known: RefCell::default() };
        formulas.add(Node::All([].into()));
        formulas
    }

    pub fn len(&self) -> usize {
        self.nodes.borrow().len()
    }

    #[expect(clippy::indexing_slicing, reason = "formulas come only from `add`")]
    pub fn node(&self, formula: Formula) -> Node {
        self.nodes.borrow()[formula.0 / 2].0.clone()
    }

    /// The bytes that its path patterns name next, or `None` if it has no pattern.
    pub fn next_bytes(&self, formula: Formula) -> Option<u128> {
        self.nodes.borrow().get(formula.0 / 2)?.1
    }

    pub fn add(&self, node: Node) -> Formula {
        if let Some(known) = self.known.borrow().get(&node) {
            return *known;
        }
        let next_bytes = match &node {
            Node::All(parts) => {
                parts.iter().filter_map(|it| self.next_bytes(*it)).reduce(|a, b| a | b)
            }
            Node::Atom(_) => None,
            Node::Path(glob) => Some(glob.next_bytes()),
        };
        let formula = Formula(self.len() * 2);
        self.nodes.borrow_mut().push((node.clone(), next_bytes));
        self.known.borrow_mut().insert(node, formula);
        formula
    }

    pub fn any(&self, parts: impl IntoIterator<Item = Formula>) -> Formula {
        !self.all(parts.into_iter().map(Not::not))
    }

    pub fn either(&self, test: Formula, then: Formula, otherwise: Formula) -> Formula {
        match then == otherwise {
            true => then,
            false => self.any([self.all([test, then]), self.all([!test, otherwise])]),
        }
    }

    pub fn all(&self, parts: impl IntoIterator<Item = Formula>) -> Formula {
        let mut flat = Vec::new();
        for part in parts {
            match self.node(part) {
                _ if part == FALSE => return FALSE,
                Node::All(inner) if !part.is_negated() => flat.extend(inner.iter()),
                _ => flat.push(part),
            }
        }
        flat.sort_unstable();
        flat.dedup();
        if flat.is_empty() || flat.len() == 1 {
            return flat.pop().unwrap_or(TRUE);
        }
        if flat.array_windows().any(|[one, next]| !*one == *next) {
            return FALSE;
        }
        let simpler = Vec::from_iter(flat.iter().map(|part| self.given(*part, &flat)));
        if simpler == flat { self.add(Node::All(flat.into())) } else { self.all(simpler) }
    }

    /// What is left of a negated `All` where each of the sorted `facts` holds.
    fn given(&self, part: Formula, facts: &[Formula]) -> Formula {
        let Node::All(inner) = self.node(part) else { return part };
        let is_fact = |formula: &Formula| facts.binary_search(formula).is_ok();
        if inner.iter().any(|it| is_fact(&!*it)) {
            TRUE
        } else if inner.iter().any(is_fact) {
            !self.all(inner.iter().copied().filter(|it| !is_fact(it)))
        } else {
            part
        }
    }

    /// Each node below these, once, and after its parts.
    pub fn below(&self, roots: impl IntoIterator<Item = Formula>) -> Vec<(Formula, Node)> {
        let mut open = Vec::from_iter(roots);
        let (mut seen, mut found) = (HashSet::default(), Vec::new());
        while let Some(formula) = open.pop().map(Formula::positive) {
            if seen.insert(formula) {
                let node = self.node(formula);
                if let Node::All(parts) = &node {
                    open.extend(parts.iter());
                }
                found.push((formula, node));
            }
        }
        found.sort_by_key(|(formula, _)| *formula);
        found
    }

    /// For a formula with no path pattern, where just these atoms hold.
    pub fn holds(&self, formula: Formula, atoms: &HashSet<Formula>) -> bool {
        let mut truths = HashMap::<Formula, bool>::default();
        let of = |truths: &HashMap<_, _>, it: Formula| {
            truths.get(&it.positive()) == Some(&!it.is_negated())
        };
        for (formula, node) in self.below([formula]) {
            let truth = match node {
                Node::All(parts) => parts.iter().all(|part| of(&truths, *part)),
                Node::Atom(_) | Node::Path(_) => atoms.contains(&formula),
            };
            truths.insert(formula, truth);
        }
        of(&truths, formula)
    }
}
