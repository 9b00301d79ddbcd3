//! What formulas are made of: facts about a call, and Cedar tests on its values.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

use super::formula::{Formula, Formulas, Node, TRUE};
use super::places::Place;
use crate::policy::rule::{Field, Source, Step, Type};

/// A field, in one of the readings of a call. A field that has just one is always in the first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub field: Field,
    pub reading: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Fact {
    InGroup(String),
    Present(Slot),
    /// It cannot even be told whether the field is there.
    Unreadable(Slot),
    Mistyped(Slot, Type),
    /// As a path it has a dot segment, a `//` or a NUL.
    NotPlain(Slot),
    HasParentSegment(Slot),
    GoesTo(Place),
    SignedIn,
    /// The arguments do not fit the schema with this text.
    Misfit(Rc<str>),
    /// Something rare or unknown, which no example is given.
    Other(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Variable {
    Agent,
    Field(Slot, Type),
    /// A field's text as a server may resolve it, in one of three spellings.
    Resolved(Slot, usize),
    /// A set of destinations, by the formula that says whether it has any.
    Destinations(Formula),
}

#[derive(PartialEq, Eq, Hash)]
pub enum Atom {
    Fact(Fact),
    Test {
        /// It reads each variable as `context.vN`.
        cedar: String,
        variables: Vec<usize>,
        /// The fact that its arithmetic overflows.
        overflow: Option<Formula>,
    },
}

/// What holds wherever an atom or a variable is used. No path pattern is in it.
#[derive(Clone, Copy)]
pub struct Axioms {
    pub always: Formula,
    /// Of the calls that make good examples.
    pub usually: Formula,
}

pub struct Atoms<'f> {
    pub formulas: &'f Formulas,
    variables: RefCell<Vec<(Variable, Axioms)>>,
    numbers: RefCell<HashMap<Variable, usize>>,
    axioms: RefCell<HashMap<Formula, Formula>>,
}

impl Slot {
    pub fn new(field: &Field, reading: usize) -> Self {
        Self { field: field.clone(), reading: if has_readings(field) { reading } else { 0 } }
    }

    pub fn root(source: Source) -> Self {
        Self { field: Field { source, steps: Vec::new() }, reading: 0 }
    }

    pub fn named(source: Source, name: &str) -> Self {
        Self { field: Field { source, steps: vec![name.into()] }, reading: 0 }
    }

    pub fn parent(&self) -> Option<Self> {
        let (_, steps) = self.field.steps.split_last()?;
        Some(Self::new(&Field { source: self.field.source, steps: steps.into() }, self.reading))
    }
}

/// Whether one call can give it several values, apart from rounding a fraction both ways.
pub fn has_readings(field: &Field) -> bool {
    match (field.source, field.steps.first().map(String::as_str)) {
        (Source::Git, Some("ref" | "deletion"))
        | (Source::Graphql, Some("operation" | "field"))
        | (Source::Aws, Some("account"))
        | (Source::Github | Source::Query, Some(_)) => true,
        _ => field.steps.iter().any(|step| Step::of(step).each),
    }
}

impl Fact {
    fn is_usual(&self) -> bool {
        match self {
            Self::InGroup(_) | Self::Present(_) | Self::SignedIn => true,
            Self::GoesTo(place) => place.is_usual(),
            _ => false,
        }
    }
}

impl Variable {
    pub fn ty(&self) -> Type {
        match self {
            Self::Field(_, ty) => ty.clone(),
            Self::Agent | Self::Resolved(..) => Type::String,
            Self::Destinations(_) => Type::Set(Type::String.into()),
        }
    }

    /// As Cedar, with `$` for the variable: what always holds of it, and what usually does.
    fn limits(&self) -> (&'static str, &'static str) {
        let Self::Field(Slot { field, .. }, ty) = self else {
            return (if matches!(self, Self::Destinations(_)) { "!$.isEmpty()" } else { "" }, "");
        };
        match (field.source, field.steps.first().map(String::as_str)) {
            (Source::Scheme, _) => (r#"$ == "http" || $ == "https""#, r#"$ == "https""#),
            (Source::Port, _) => ("$ >= 0 && $ <= 65535", "$ == 443"),
            (Source::Time, _) => (
                r#"$ >= datetime("1970-01-01") && $ <= datetime("9999-01-01")"#,
                r#"$ >= datetime("2020-01-01") && $ <= datetime("2100-01-01")"#,
            ),
            (Source::Graphql, Some("operation")) => (
                r#"$ == "query" || $ == "mutation" || $ == "subscription""#,
                r#"$ != "subscription""#,
            ),
            (Source::Git, Some("ref")) => {
                ("", r#"($ like "refs/heads/*" || $ like "refs/tags/*") && !($ like "*/")"#)
            }
            (Source::Git | Source::Github, Some("repository")) => {
                ("", r#"$ like "*/*" && !($ like "/*") && !($ like "*/")"#)
            }
            _ if *ty == Type::String => ("", r#"$ != """#),
            _ if *ty == Type::Long => ("", "$ >= 0 && $ <= 1000000000"),
            _ => ("", ""),
        }
    }
}

impl<'f> Atoms<'f> {
    pub fn new(formulas: &'f Formulas) -> Self {
        let (variables, numbers, axioms) = Default::default();
        Self { formulas, variables, numbers, axioms }
    }

    pub fn fact(&self, fact: Fact) -> Formula {
        self.formulas.add(Node::Atom(Atom::Fact(fact).into()))
    }

    pub fn other(&self, name: impl Into<String>) -> Formula {
        self.fact(Fact::Other(name.into()))
    }

    /// From now on the atom holds only where `consequence` does.
    pub fn implies(&self, atom: Formula, consequence: impl FnOnce() -> Formula) -> Formula {
        if !self.axioms.borrow().contains_key(&atom) {
            let axiom = self.formulas.any([!atom, consequence()]);
            self.axioms.borrow_mut().insert(atom, axiom);
        }
        atom
    }

    /// `cedar` has `$` for the variable, and nowhere else.
    pub fn test_of(&self, variable: Variable, cedar: &str) -> Formula {
        let number = self.number(variable);
        self.test(cedar.replace('$', &format!("context.v{number}")), vec![number], None)
    }

    pub fn test(&self, cedar: String, variables: Vec<usize>, overflow: Option<Formula>) -> Formula {
        self.formulas.add(Node::Atom(Atom::Test { cedar, variables, overflow }.into()))
    }

    pub fn number(&self, variable: Variable) -> usize {
        if let Some(number) = self.numbers.borrow().get(&variable) {
            return *number;
        }
        let number = self.numbers.borrow().len();
        self.numbers.borrow_mut().insert(variable.clone(), number);
        let (always, usually) = variable.limits();
        let [always, usually] = [always, usually].map(|cedar| match cedar {
            "" => TRUE,
            _ => self.test_of(variable.clone(), cedar),
        });
        self.variables.borrow_mut().push((variable, Axioms { always, usually }));
        number
    }

    pub fn variable(&self, number: usize) -> Option<Variable> {
        self.variables.borrow().get(number).map(|(variable, _)| variable.clone())
    }

    /// The formula, with the axioms of all that it uses.
    pub fn with_axioms(&self, mut formula: Formula, is_usual: bool) -> Formula {
        let original = formula;
        loop {
            let mut all = vec![formula];
            for (at, node) in self.formulas.below([original, formula]) {
                let Node::Atom(atom) = node else { continue };
                all.extend(self.axioms.borrow().get(&at));
                match &*atom {
                    Atom::Fact(fact) => all.extend((is_usual && !fact.is_usual()).then_some(!at)),
                    Atom::Test { variables, overflow, .. } => {
                        let known = self.variables.borrow();
                        for (_, axioms) in variables.iter().filter_map(|number| known.get(*number))
                        {
                            all.push(axioms.always);
                            all.extend(is_usual.then_some(axioms.usually));
                        }
                        all.extend(overflow.filter(|_| is_usual).map(|fact| !fact));
                    }
                }
            }
            let before = self.count_atoms(formula);
            formula = self.formulas.all(all);
            if self.count_atoms(formula) <= before {
                return formula;
            }
        }
    }

    fn count_atoms(&self, formula: Formula) -> usize {
        self.formulas.below([formula]).iter().filter(|(_, it)| matches!(it, Node::Atom(_))).count()
    }
}
