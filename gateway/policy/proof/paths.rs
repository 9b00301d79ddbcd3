//! Finds the paths on which a formula can hold, by taking its derivative for one byte at a time.
//!
//! The solver is not given paths. It cannot relate one to the spellings that lenient servers read
//! it as, and Cedar's patterns have no `{name}`.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use cedar_policy_core::ast::{Pattern, PatternElem};
use foldhash::{HashMap, HashSet};

use super::formula::{FALSE, Formula, Formulas, Node, TRUE};
use crate::policy::pattern::{PathPattern, placeholders};

/// No path has these bytes, so they stand for wildcards: any text, one byte of a segment, and the
/// rest of a segment.
const ANY: u8 = 1;
const ONE: u8 = 2;
const REST: u8 = 3;
/// Stands for every byte that no pattern names next.
const OTHER: u8 = 0;

/// Past this many, a search gives up.
const MAX_STATES: usize = 300_000;
const MAX_NODES: usize = 5_000_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Spelling {
    AsSent,
    /// Without `;parameters` and empty segments, and with escaped slashes as slashes.
    Plain,
    /// The same in lower case.
    Plainest,
}

/// That the rest of the path, in one spelling, matches a pattern.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Glob {
    pub spelling: Spelling,
    bytes: Rc<[u8]>,
}

/// The spellings that a byte of the path goes into.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Into {
    AsSent,
    Lenient,
    All,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Position {
    AfterSlash,
    InSegment,
    InParameters,
}

type State = (Formula, Position);

pub struct TooManyPaths;

pub struct Paths<'f> {
    formulas: &'f Formulas,
    derived: RefCell<HashMap<(Formula, Into, u8), Formula>>,
    ended: RefCell<HashMap<Formula, Formula>>,
}

/// What is left of a formula on each path, shortest path first. Each remainder comes once.
pub struct Search<'p> {
    paths: &'p Paths<'p>,
    open: VecDeque<(State, String)>,
    seen: HashSet<State>,
    given: HashSet<Formula>,
}

fn bit(byte: u8) -> u128 {
    1_u128.checked_shl(byte.into()).unwrap_or(0)
}

impl Glob {
    pub fn next_bytes(&self) -> u128 {
        let wildcards = self.bytes.iter().take_while(|byte| [ANY, REST].contains(byte)).count();
        let is_segment = self.bytes.iter().take(wildcards + 1).any(|it| [ONE, REST].contains(it));
        let next = self.bytes.get(wildcards).filter(|byte| **byte != ONE).map_or(0, |byte| {
            let is_folded = self.spelling == Spelling::Plainest;
            bit(*byte) | if is_folded { bit(byte.to_ascii_uppercase()) } else { 0 }
        });
        next | if is_segment { bit(b'/') } else { 0 }
    }
}

impl<'f> Paths<'f> {
    pub fn new(formulas: &'f Formulas) -> Self {
        Self { formulas, derived: RefCell::default(), ended: RefCell::default() }
    }

    fn glob(&self, spelling: Spelling, bytes: &[u8]) -> Formula {
        match bytes {
            [ANY] => TRUE,
            _ => self.formulas.add(Node::Path(Glob { spelling, bytes: bytes.into() })),
        }
    }

    /// `*` is any text.
    pub fn like(&self, text: &str) -> Formula {
        self.glob(Spelling::AsSent, text.replace('*', &char::from(ANY).to_string()).as_bytes())
    }

    pub fn of_cedar(&self, spelling: Spelling, pattern: &Pattern) -> Formula {
        let text = pattern.iter().map(|element| match element {
            PatternElem::Wildcard => char::from(ANY),
            PatternElem::Char(c) => *c,
        });
        self.glob(spelling, text.collect::<String>().as_bytes())
    }

    pub fn of_effect(&self, spelling: Spelling, pattern: &PathPattern) -> Formula {
        let mut bytes = Vec::new();
        for (literal, name) in placeholders(&pattern.text).unwrap_or_default() {
            bytes.extend(literal.bytes().map(|byte| if byte == b'*' { ANY } else { byte }));
            bytes.extend(name.into_iter().flat_map(|_| [ONE, REST]));
        }
        self.glob(spelling, &bytes)
    }

    fn derive(&self, formula: Formula, into: Into, byte: u8) -> Formula {
        let Some(named) = self.formulas.next_bytes(formula) else { return formula };
        let byte = if named & bit(byte) == 0 { OTHER } else { byte };
        let key = (formula.positive(), into, byte);
        let known = self.derived.borrow().get(&key).copied();
        let derived = known.unwrap_or_else(|| {
            let derived = match self.formulas.node(formula) {
                Node::All(parts) => {
                    self.formulas.all(parts.iter().map(|part| self.derive(*part, into, byte)))
                }
                Node::Path(Glob { spelling, bytes }) => match (spelling, into) {
                    (Spelling::AsSent, Into::Lenient) => formula.positive(),
                    (Spelling::Plain | Spelling::Plainest, Into::AsSent) => formula.positive(),
                    (Spelling::Plainest, _) => {
                        self.advance(spelling, &bytes, byte.to_ascii_lowercase())
                    }
                    _ => self.advance(spelling, &bytes, byte),
                },
                Node::Atom(_) => formula.positive(),
            };
            self.derived.borrow_mut().insert(key, derived);
            derived
        });
        formula.signed(derived)
    }

    fn advance(&self, spelling: Spelling, pattern: &[u8], byte: u8) -> Formula {
        match pattern {
            [REST, rest @ ..] if byte == b'/' => self.advance(spelling, rest, byte),
            [ANY | REST, rest @ ..] => self
                .formulas
                .any([self.glob(spelling, pattern), self.advance(spelling, rest, byte)]),
            [ONE, rest @ ..] if byte != b'/' => self.glob(spelling, rest),
            [next, rest @ ..] if *next == byte => self.glob(spelling, rest),
            _ => FALSE,
        }
    }

    /// What is left of it where the path ends.
    fn end(&self, formula: Formula) -> Formula {
        if self.formulas.next_bytes(formula).is_none() {
            return formula;
        }
        let known = self.ended.borrow().get(&formula.positive()).copied();
        formula.signed(known.unwrap_or_else(|| {
            let ended = match self.formulas.node(formula) {
                Node::All(parts) => self.formulas.all(parts.iter().map(|part| self.end(*part))),
                Node::Path(glob) => glob.bytes.iter().all(|it| [ANY, REST].contains(it)).into(),
                Node::Atom(_) => formula.positive(),
            };
            self.ended.borrow_mut().insert(formula.positive(), ended);
            ended
        }))
    }

    /// `piece` is one character, or one escape.
    fn step(&self, (formula, position): State, piece: &str) -> State {
        let feed =
            |formula, into| piece.bytes().fold(formula, |it, byte| self.derive(it, into, byte));
        match (piece, position) {
            ("/" | "%2F" | "%5C", _) => (feed(formula, Into::AsSent), Position::AfterSlash),
            (";", _) | (_, Position::InParameters) => {
                (feed(formula, Into::AsSent), Position::InParameters)
            }
            (_, Position::AfterSlash) => {
                (feed(self.derive(formula, Into::Lenient, b'/'), Into::All), Position::InSegment)
            }
            (_, Position::InSegment) => (feed(formula, Into::All), Position::InSegment),
        }
    }

    /// One piece for each way in which the path can go on.
    fn pieces(&self, (formula, position): State) -> Vec<String> {
        let opened =
            (position == Position::AfterSlash).then(|| self.derive(formula, Into::Lenient, b'/'));
        let named =
            opened.into_iter().chain([formula]).filter_map(|it| self.formulas.next_bytes(it));
        let named = named.fold(0, |all, one| all | one);
        let usable = "xyzabcdefghijklmnopqrstuvw0123456789-_~.!$&'()*+,=:@ABCDEFGHIJKLMNOPQRSTUVWXYZ[]^`{|}<>\"";
        let is_named = |byte: &u8| named & bit(*byte) != 0;
        let bytes = usable
            .bytes()
            .find(|it| !is_named(it))
            .into_iter()
            .chain(usable.bytes().filter(is_named));
        let mut pieces = Vec::from_iter(bytes.map(|byte| char::from(byte).to_string()));
        pieces.extend(["/", "%2F", "%5C", ";"].map(String::from));
        if is_named(&b'%') {
            let is_reserved = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"-._~".contains(byte);
            pieces.extend((1..=u8::MAX).filter(is_reserved).map(|byte| format!("%{byte:02X}")));
        }
        pieces
    }

    /// What is left of the formula on this path.
    pub fn on(&self, formula: Formula, mut path: &str) -> Formula {
        let mut state = (formula, Position::AfterSlash);
        while self.formulas.next_bytes(state.0).is_some()
            && let Some((piece, rest)) =
                path.split_at_checked(if path.starts_with('%') { 3 } else { 1 })
        {
            (state, path) = (self.step(state, piece), rest);
        }
        self.end(state.0)
    }

    /// The shortest path that matches the patterns which the formula plainly demands. It mostly
    /// serves, and saves a search through all the other operations of a large API.
    pub fn guess(&self, formula: Formula) -> Option<String> {
        let f = self.formulas;
        let Node::All(parts) = f.node(formula) else { return None };
        let is_demanded = |it: &Formula| !it.is_negated() && matches!(f.node(*it), Node::Path(_));
        let demanded = f.all(parts.iter().copied().filter(is_demanded));
        if formula.is_negated() || demanded == TRUE {
            return None;
        }
        Some(self.search(demanded).next()?.ok()?.1)
    }

    pub fn search(&self, formula: Formula) -> Search<'_> {
        let start = self.step((formula, Position::AfterSlash), "/");
        Search {
            paths: self,
            open: [(start, "/".into())].into(),
            seen: HashSet::from_iter([start]),
            given: HashSet::from_iter([FALSE]),
        }
    }
}

impl Iterator for Search<'_> {
    type Item = Result<(Formula, String), TooManyPaths>;

    fn next(&mut self) -> Option<Self::Item> {
        let Self { paths, open, seen, given } = self;
        while let Some((state, path)) = open.pop_front() {
            if seen.len() > MAX_STATES || paths.formulas.len() > MAX_NODES {
                open.clear();
                return Some(Err(TooManyPaths));
            }
            if paths.formulas.next_bytes(state.0).is_some() {
                for piece in paths.pieces(state) {
                    let next = paths.step(state, &piece);
                    if next.0 != FALSE && seen.insert(next) {
                        open.push_back((next, format!("{path}{piece}")));
                    }
                }
            }
            let left = paths.end(state.0);
            if given.insert(left) {
                return Some(Ok((left, path)));
            }
        }
        None
    }
}
