//! What rules can learn about one call. Nothing is parsed until a rule asks for it.
//!
//! A call can have several *readings*: a fraction rounded down and up, or each element of a list
//! in turn. [`Facts::next_reading`] steps through those that the rules met.

mod arguments;
mod attributes;
mod body;
mod evaluate;
mod flow;
mod form;
mod json;
mod names;
mod node;
pub mod number;
mod parameters;
mod readings;
mod roots;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use cedar_policy_core::ast::{Name, Value};
use cedar_policy_core::extensions::Extensions;
use jiff::Timestamp;

use super::Rules;
use super::pattern::lenient_spellings;
use super::rule::{Field, Source, Step, Type};
use crate::base::json::{Document, Json};
use crate::model::call::Reading;
use crate::model::{Call, Effect, History, Principal};
pub use evaluate::{RequestEntities, effect as effect_value};
pub use flow::{Flow, spelling};
use names::Spelling;
use node::{Flaw, Node, NodeId, Tree, Typed};
use readings::Readings;
pub use readings::TooManyReadings;

/// Why a condition is neither true nor false.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Unknown {
    /// It depends on what has not been seen, such as a body that is still streaming.
    Pending,
    /// A field cannot be used. The text says which and why, and holds nothing the agent wrote.
    Failed(Rc<str>),
}

pub type Known<T> = Result<T, Unknown>;

/// What [`Facts`] makes and then borrows from.
#[derive(Default)]
pub struct Buffers<'c> {
    body: OnceCell<Arc<Reading>>,
    arguments: OnceCell<Document<&'c str>>,
    claims: OnceCell<Json>,
    other_paths: OnceCell<Vec<String>>,
    git: OnceCell<Json>,
    github: OnceCell<Json>,
    graphql: OnceCell<Json>,
    api: OnceCell<Json>,
}

/// What is being decided.
#[derive(Clone, Copy)]
pub struct PolicyRequest<'c> {
    pub actor: &'c Principal,
    pub call: &'c Call,
    pub time: Timestamp,
    pub history: &'c History,
}

pub struct Facts<'a, 'c> {
    pub question: PolicyRequest<'c>,
    pub rules: &'a Rules,
    buffers: &'a Buffers<'c>,
    pub effect: Known<Effect>,
    pub flow: Known<Flow<'a>>,
    /// The spellings of the destinations whose first appearance was asked for, and is not known.
    pub untraced: BTreeSet<String>,
    /// The call stands for every call of its action, so little about it is known.
    pub hypothetical: bool,
    /// Whether anything has depended on the history.
    pub consulted: bool,
    pub read_labels: bool,
    operation: Option<Known<&'a str>>,
    tree: Tree<'a>,
    roots: Vec<(Source, Known<Option<NodeId>>)>,
    /// The body's fields, once a rule on the query has asked whether it is a form.
    form: Option<Known<Option<NodeId>>>,
    simple: Vec<(Source, Known<Option<Value>>)>,
    readings: Readings,
    entities: Option<RequestEntities>,
}

/// Where a field's steps lead.
struct Found {
    nodes: Vec<NodeId>,
    /// Whether the field was there in every element on the way.
    is_complete: bool,
}

pub(super) fn failed(field: impl std::fmt::Display, flaw: impl std::fmt::Display) -> Unknown {
    Unknown::Failed(format!("`{field}` {flaw}").into())
}

/// Calls a Cedar constructor such as `decimal`.
fn construct(name: &str, text: &str) -> Option<Value> {
    static NAMES: LazyLock<HashMap<&str, Name>> = LazyLock::new(|| {
        let names = ["decimal", "ip", "datetime", "duration"];
        names.into_iter().filter_map(|name| Some((name, name.parse().ok()?))).collect()
    });
    let function = Extensions::all_available().func(NAMES.get(name)?).ok()?;
    function.call(&[text.into()]).ok()?.try_into().ok()
}

impl<'a, 'c: 'a> Facts<'a, 'c> {
    pub fn new(rules: &'a Rules, question: PolicyRequest<'c>, buffers: &'a Buffers<'c>) -> Self {
        Self {
            question,
            rules,
            buffers,
            effect: Err(Unknown::Pending),
            flow: Ok(Flow::default()),
            untraced: BTreeSet::new(),
            hypothetical: false,
            consulted: false,
            read_labels: false,
            operation: None,
            tree: Tree::default(),
            roots: Vec::new(),
            form: None,
            simple: Vec::new(),
            readings: Readings::default(),
            entities: None,
        }
    }

    /// Moves on to the next reading. After the last it gives false, and starts again.
    pub fn next_reading(&mut self) -> Result<bool, TooManyReadings> {
        self.readings.advance()
    }

    pub fn restart_readings(&mut self) {
        self.readings = Readings::default();
    }

    /// From now on, rules see this effect in place of the call's own.
    pub fn assume_effect(&mut self, effect: Effect) {
        self.effect = Ok(effect);
        self.simple.retain(|(source, _)| {
            *source != Source::Effect && !Source::DESTINATIONS.contains(source)
        });
    }

    /// What lenient servers would take the path for.
    pub fn other_paths(&self) -> &'a [String] {
        let Some(http) = self.question.call.as_http() else { return &[] };
        self.buffers.other_paths.get_or_init(|| lenient_spellings(&http.path.normal()))
    }

    pub fn has(&mut self, field: &'a Field) -> Known<bool> {
        match field.source {
            _ if !field.steps.is_empty() => Ok(self.find(field)?.is_some()),
            Source::Git | Source::Github | Source::Graphql | Source::Aws | Source::Kubernetes => {
                Ok(self.root(field.source)?.is_some())
            }
            Source::Scheme | Source::Port | Source::Uri | Source::Name => {
                Ok(self.simple(field.source)?.is_some())
            }
            _ => Ok(true),
        }
    }

    /// The field in this reading, or `None` if it is absent.
    pub fn value(&mut self, field: &'a Field, ty: &'a Type) -> Known<Option<Value>> {
        if field.steps.is_empty() {
            return self.simple(field.source);
        }
        let Some(node) = self.find(field)? else { return Ok(None) };
        Ok(match self.tree.value(node, ty).map_err(|flaw| failed(field, flaw))? {
            Typed::Exact(value) => Some(value),
            Typed::Between(ends) => ends.into_iter().nth(self.readings.pick(node, 2)),
        })
    }

    /// The field as text for a person, with a list's elements joined.
    pub fn shown(&mut self, field: &'a Field) -> Option<String> {
        let node = self.find(field).ok()??;
        let node = self.tree.node(node);
        node.text().map(Cow::into_owned).ok().or_else(|| {
            let texts: Result<Vec<_>, _> = node.elements().ok()?.iter().map(Node::text).collect();
            Some(texts.ok()?.join(", "))
        })
    }

    /// The sum of the field over every element, in ten-thousandths, rounded up.
    pub fn total(&mut self, field: &'a Field) -> Known<i64> {
        let Found { nodes, is_complete } = self.walk(field, |_, _, elements| elements)?;
        if nodes.is_empty() {
            return Err(failed(field, "is missing"));
        }
        if !is_complete {
            return Err(failed(field, "is missing from an element"));
        }
        let total = nodes.into_iter().try_fold(0_i64, |total, node| {
            match self.tree.node(node).number(number::DECIMAL_PLACES)? {
                amount if amount.down < 0 => Err("is negative".into()),
                amount => total.checked_add(amount.up).ok_or(Flaw::from("is out of range")),
            }
        });
        total.map_err(|flaw| failed(field, flaw))
    }

    fn find(&mut self, field: &'a Field) -> Known<Option<NodeId>> {
        Ok(self
            .walk(field, |readings, list, elements| {
                let chosen = elements.start + readings.pick(list, elements.len());
                chosen..elements.end.min(chosen + 1)
            })?
            .nodes
            .pop())
    }

    fn find_all(&mut self, field: &'a Field) -> Known<Vec<NodeId>> {
        Ok(self.walk(field, |_, _, elements| elements)?.nodes)
    }

    /// Follows a field's steps, going into the elements that `choose` gives at each `[]`.
    fn walk(
        &mut self,
        field: &'a Field,
        choose: impl Fn(&mut Readings, NodeId, std::ops::Range<NodeId>) -> std::ops::Range<NodeId>,
    ) -> Known<Found> {
        let named = |unknown| match unknown {
            Unknown::Failed(why) => failed(field, format_args!("cannot be read, since {why}")),
            pending => pending,
        };
        self.check_not_in_query(field)?;
        let mut nodes = Vec::from_iter(self.root(field.source).map_err(named)?);
        if let Some((form, places)) = self.places_of(field)? {
            let chosen = choose(&mut self.readings, form, 0..places.len());
            nodes = chosen.filter_map(|at| places.get(at).copied()).collect();
            nodes.dedup();
        }
        let spelling = Spelling::of(field.source);
        let mut is_complete = true;
        for Step { name, each, or_text } in roots::route(field).map(Step::of) {
            let is_absent = |node: &Node| node.is_null() || (or_text && node.is_text());
            for parent in std::mem::take(&mut nodes) {
                let member = self.tree.member(parent, name, spelling);
                let member = member.map_err(|flaw| failed(field, flaw))?;
                let Some(member) = member.filter(|id| !is_absent(self.tree.node(*id))) else {
                    is_complete = false;
                    continue;
                };
                if !each {
                    nodes.push(member);
                    continue;
                }
                let elements = self.tree.elements(member).map_err(|flaw| failed(field, flaw))?;
                let chosen = choose(&mut self.readings, member, elements);
                let wanted = nodes.len() + chosen.len().max(1);
                nodes.extend(chosen.filter(|element| !is_absent(self.tree.node(*element))));
                is_complete &= nodes.len() == wanted;
            }
        }
        Ok(Found { nodes, is_complete })
    }
}
