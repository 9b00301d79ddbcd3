//! Turns what the solver found into test cases. Only the real engine says whether one is right.

mod protocols;

use std::collections::{BTreeMap, BTreeSet};

use cedar_policy::EvalResult;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::atoms::{Atom, Atoms, Fact, Slot, Variable};
use super::formula::Node;
use super::places::{NamedIn, Origin, Place};
use super::search::Witness;
use super::targets::{self, Target};
use crate::policy::Rules;
use crate::policy::author::{Json, TestCase};
use crate::policy::destinations::Destination;
use crate::policy::rule::{Field, Source, Step, Type};
use crate::policy::schema::sample_of;
use crate::secrets::finding_kinds;

const CARD_NUMBER: &str = "4242 4242 4242 4242";

/// The solver's values are tried as people would write them, and then as they are.
#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// The path is also made to agree with the repository.
    Consistent,
    Tidy,
    Raw,
}

struct Builder<'a> {
    target: &'a Target,
    sides: [&'a Rules; 2],
    facts: &'a [Fact],
    values: BTreeMap<Slot, Value>,
    /// What `context.destinations` or the like must hold.
    destinations: Vec<String>,
    agent: Option<String>,
    style: Style,
    /// `args`, `query`, `headers` and `claims`.
    open: BTreeMap<Source, Value>,
    path: String,
    case: TestCase,
}

pub fn candidates(
    atoms: &Atoms,
    target: &Target,
    sides: [&Rules; 2],
    witness: &Witness,
) -> Vec<TestCase> {
    let mut true_atoms = Vec::from_iter(witness.model.true_atoms.iter().copied());
    true_atoms.sort_unstable();
    let facts =
        Vec::from_iter(true_atoms.into_iter().filter_map(|at| match atoms.formulas.node(at) {
            Node::Atom(atom) => {
                if let Atom::Fact(fact) = &*atom {
                    Some(fact.clone())
                } else {
                    None
                }
            }
            _ => None,
        }));
    let build = |style| {
        let mut builder = Builder {
            target,
            sides,
            facts: &facts,
            values: BTreeMap::new(),
            destinations: Vec::new(),
            agent: None,
            style,
            open: BTreeMap::new(),
            path: witness.path.clone(),
            case: TestCase::default(),
        };
        witness
            .model
            .values
            .iter()
            .for_each(|(variable, value)| builder.add_value(variable, value));
        builder.build()
    };
    [Style::Consistent, Style::Tidy, Style::Raw].map(build).into()
}

/// Each with one optional part of `case` left out.
/// Its time stays, or it would be an example only at the hour at which it was found.
pub fn simpler(case: &TestCase) -> Vec<TestCase> {
    let with = |change: fn(&mut TestCase)| {
        let mut case = case.clone();
        change(&mut case);
        case
    };
    let mut all = Vec::from([
        with(|it| it.findings = None),
        with(|it| it.redacted = None),
        with(|it| it.claims = None),
        with(|it| it.headers = None),
        with(|it| it.json = None),
        with(|it| it.push_options = None),
    ]);
    for label in case.labels.iter().flatten() {
        let others = case.labels.iter().flatten().filter(|it| *it != label).cloned();
        all.push(TestCase { labels: filled(others.collect()), ..case.clone() });
    }
    all.retain(|other| other.to_toml() != case.to_toml());
    all
}

fn filled<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

fn to_json(value: &EvalResult, ty: &Type, style: Style) -> Value {
    match (value, ty) {
        (EvalResult::Bool(truth), _) => (*truth).into(),
        (EvalResult::Long(number), _) => (*number).into(),
        (EvalResult::String(text), _) if style == Style::Raw => text.as_str().into(),
        (EvalResult::String(text), _) => {
            text.replace(|c: char| !c.is_ascii_graphic() && c != ' ', "x").into()
        }
        (EvalResult::Set(items), Type::Set(ty)) => {
            items.iter().map(|it| to_json(it, ty, style)).collect()
        }
        // Such as `decimal("1.5")`, and `datetime("1970-01-01").offset(duration("5ms"))`.
        (EvalResult::ExtensionValue(cedar), _) => {
            let text = cedar.rsplit('"').nth(1).unwrap_or_default();
            let time = || Timestamp::from_millisecond(text.strip_suffix("ms")?.parse().ok()?).ok();
            match ty {
                Type::Decimal => serde_json::from_str(text).unwrap_or_default(),
                Type::Datetime => time().map_or(text.into(), |time| format!("{time:.3}").into()),
                _ => text.into(),
            }
        }
        _ => Value::Null,
    }
}

fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::String(text) => vec![text.clone()],
        Value::Null => Vec::new(),
        other => vec![other.to_string()],
    }
}

/// As the fields of a form, such as `to[id]`.
fn flatten(name: &str, value: &Value, pairs: &mut Vec<(String, String)>) {
    match value {
        Value::Object(members) if name.is_empty() || !members.is_empty() => {
            for (key, member) in members {
                flatten(
                    &if name.is_empty() { key.clone() } else { format!("{name}[{key}]") },
                    member,
                    pairs,
                );
            }
        }
        Value::Array(items) => items.iter().for_each(|item| flatten(name, item, pairs)),
        _ => pairs.extend(texts(value).into_iter().map(|text| (name.into(), text))),
    }
}

impl Builder<'_> {
    fn add_value(&mut self, variable: &Variable, value: &EvalResult) {
        let value = to_json(value, &variable.ty(), self.style);
        match variable {
            Variable::Agent => self.agent = value.as_str().map(String::from),
            Variable::Field(slot, _) => drop(self.values.entry(slot.clone()).or_insert(value)),
            Variable::Destinations(_) if self.style == Style::Tidy => {
                self.destinations = texts(&value)
            }
            Variable::Destinations(_) | Variable::Resolved(..) => {}
        }
    }

    fn value(&self, source: Source, name: &str, reading: usize) -> Option<&Value> {
        let steps = Vec::from_iter(filled(name.to_owned()));
        self.values.get(&Slot { field: Field { source, steps }, reading })
    }

    fn text(&self, source: Source, name: &str, reading: usize) -> Option<String> {
        texts(self.value(source, name, reading)?).pop()
    }

    fn set(&self, source: Source, name: &str) -> Vec<String> {
        self.value(source, name, 0).map(texts).unwrap_or_default()
    }

    /// The value at a slot, with the objects and lists on the way to it made.
    fn place(&mut self, slot: &Slot) -> &mut Value {
        let root = self.open.entry(slot.field.source).or_insert(json!({}));
        slot.field.steps.iter().map(|step| Step::of(step)).fold(root, |parent, step| {
            if !parent.is_object() {
                *parent = json!({});
            }
            let member = &mut parent[step.name];
            if !step.each {
                return member;
            }
            let mut items = member.as_array().cloned().unwrap_or_default();
            items.resize(items.len().max(slot.reading + 1), Value::Null);
            *member = items.into();
            &mut member[slot.reading]
        })
    }

    /// A value for a field of which only its presence counts.
    fn filler(&self, field: &Field) -> Value {
        let tool = self.sides.iter().find_map(|side| side.tools.of(&self.target.call));
        let declared = tool.zip(field.steps.first().filter(|_| field.steps.len() == 1));
        let schema = declared.and_then(|(tool, name)| tool.declared.get(name));
        let rules =
            self.sides.iter().flat_map(|side| &side.rules).filter(|it| self.target.is_in_scope(it));
        let ty = rules.filter_map(|rule| rule.fields.get(field)).max();
        match (schema, ty) {
            (Some(schema), _) if field.source == Source::Args => sample_of(schema),
            (_, Some(Type::Record)) => json!({}),
            (_, Some(Type::Long | Type::Decimal)) => 1.into(),
            (_, Some(Type::Bool)) => true.into(),
            _ => "x".into(),
        }
    }

    fn add_fields(&mut self) {
        let present = self.facts.iter().filter_map(|fact| match fact {
            Fact::Present(slot) if slot.field.source.is_open() => Some(slot),
            _ => None,
        });
        // Parents come before their members.
        for slot in BTreeSet::from_iter(present) {
            let value = self.values.get(slot).cloned().unwrap_or_else(|| self.filler(&slot.field));
            *self.place(slot) = value;
        }
        let rules =
            self.sides.iter().flat_map(|side| &side.rules).filter(|it| self.target.is_in_scope(it));
        for field in Vec::from_iter(rules.filter_map(|rule| rule.budget()?.summed())) {
            let place = self.place(&Slot::new(field, 0));
            if place.is_null() {
                *place = 1.into();
            }
        }
        if self.value(Source::HasCardNumber, "", 0) == Some(&Value::Bool(true)) {
            self.add_text(CARD_NUMBER);
        }
    }

    /// Puts text in an argument that no rule reads.
    fn add_text(&mut self, text: &str) {
        let tool = self.sides.iter().find_map(|side| side.tools.of(&self.target.call));
        let is_free = |name: &String| {
            let slot = Slot::named(Source::Args, name);
            !self.facts.contains(&Fact::Present(slot.clone()))
                && tool.is_some_and(|it| {
                    !it.destinations.contains(&slot.field) && !it.changes.contains(&slot.field)
                })
        };
        let mut declared = tool.iter().flat_map(|tool| &tool.declared);
        let name = declared.find(|(name, schema)| schema["type"] == "string" && is_free(name));
        let is_read = ["GET", "HEAD"].contains(&&*self.target.action);
        let source = if is_read { Source::Query } else { Source::Args };
        let place = self.place(&Slot::named(source, name.map_or("note", |(name, _)| name)));
        *place = format!("{} {text}", place.as_str().unwrap_or_default()).trim().into();
    }

    fn add_destination(&mut self, Place { named_in, sample, origin, .. }: &Place) {
        let text = match (named_in, sample) {
            (NamedIn::Url, _) => format!("https://{}{}", self.target.call.resource(), self.path),
            (_, Destination::Host(host)) => format!("https://{host}/"),
            _ => sample.text().clone(),
        };
        let text = self.destinations.pop().unwrap_or(text);
        match named_in {
            NamedIn::Argument(field) | NamedIn::Change(field) => {
                let id = text.strip_prefix(&format!("{}=", field.steps.join("."))).unwrap_or(&text);
                let is_list = self.filler(field).is_array();
                *self.place(&Slot::new(field, 0)) = if is_list { json!([id]) } else { id.into() };
            }
            NamedIn::Text
                if self.target.call.as_mcp().is_some_and(|it| it.action.uri().is_some()) =>
            {
                self.values.entry(Slot::root(Source::Uri)).or_insert(text.as_str().into());
            }
            NamedIn::Text => self.add_text(&text),
            NamedIn::Url => {}
        }
        match origin {
            Origin::Token => {
                let granted = Destination::parse(&text).map(|it| it.text().clone());
                let claim = self.place(&Slot::named(Source::Claims, "destinations"));
                *claim = texts(claim).into_iter().chain(granted).collect();
            }
            Origin::Person => {
                let task = self.place(&Slot::named(Source::Claims, "task"));
                *task = format!("{} {text}", task.as_str().unwrap_or("Use")).into();
            }
            Origin::Reply => drop(self.case.received.get_or_insert_default().insert(text)),
            Origin::Agent => {}
        }
    }

    fn add_fact(&mut self, fact: &Fact) {
        match fact {
            Fact::InGroup(name) => self.case.groups.get_or_insert_default().push(name.clone()),
            Fact::GoesTo(place) => self.add_destination(place),
            Fact::SignedIn => *self.place(&Slot::named(Source::Headers, "cookie")) = "a=b".into(),
            Fact::Mistyped(slot, _) => *self.place(slot) = json!({ "of": "another type" }),
            Fact::NotPlain(slot) | Fact::HasParentSegment(slot) if self.style != Style::Raw => {
                let place = self.place(slot);
                *place = format!("{}/../x", place.as_str().unwrap_or("x")).into();
            }
            Fact::Unreadable(slot) => match (slot.field.steps.last(), slot.parent()) {
                (Some(step), _) if slot.field.source == Source::Headers => {
                    *self.place(&Slot::named(Source::Headers, &step.replace('-', "_"))) =
                        "x".into();
                }
                (Some(step), Some(parent)) => {
                    let mut other = parent;
                    other.field.steps.push(Step::of(step).name.to_uppercase());
                    *self.place(&other) = "x".into();
                }
                _ if slot.field.source == Source::Git => self.case.push = Some(vec!["x y".into()]),
                _ if slot.field.source == Source::Graphql => self.case.graphql = Some("{".into()),
                _ => self.case.body = Some("x".into()),
            },
            _ => {}
        }
    }

    fn add_required_arguments(&mut self) {
        let Some(tool) = self.sides.iter().find_map(|side| side.tools.of(&self.target.call)) else {
            return;
        };
        let mut wanted = sample_of(&tool.schema).as_object().cloned().unwrap_or_default();
        // What the other side's pin refuses may be an argument that only this one has.
        if self.facts.iter().any(|fact| matches!(fact, Fact::Misfit(_))) && self.style != Style::Raw
        {
            let other = self.sides.last().and_then(|side| side.tools.of(&self.target.call));
            let is_new =
                |name: &String| other.is_some_and(|other| !other.declared.contains_key(name));
            let added = tool.declared.iter().filter(|(name, _)| is_new(name));
            wanted.extend(added.map(|(name, schema)| (name.clone(), sample_of(schema))));
        }
        for (name, sample) in wanted {
            let place = self.place(&Slot::named(Source::Args, &name));
            if place.is_null() {
                *place = sample;
            }
        }
    }

    fn build(mut self) -> TestCase {
        self.add_fields();
        self.add_repository();
        self.facts.iter().for_each(|fact| self.add_fact(fact));
        self.add_git();
        if self.target.call.as_http().is_some() {
            self.add_graphql();
            self.add_api();
        }
        self.add_required_arguments();
        let mut take = |source| self.open.remove(&source).filter(|value| *value != json!({}));
        let [args, query, headers, claims] =
            [Source::Args, Source::Query, Source::Headers, Source::Claims].map(&mut take);
        let [query, headers] = [query, headers].map(|value| {
            let mut pairs = Vec::new();
            value.iter().for_each(|value| flatten("", value, &mut pairs));
            pairs
        });
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let rest = match self.target.call.host() {
            Some(_) if query.is_empty() => self.path.clone(),
            Some(_) => format!("{}?{query}", self.path),
            None => self
                .text(Source::Uri, "", 0)
                .or(self.text(Source::Name, "", 0))
                .unwrap_or("x".into()),
        };
        let scheme = self.text(Source::Scheme, "", 0).unwrap_or("https".into());
        let port = self.value(Source::Port, "", 0).and_then(Value::as_i64);
        let call = targets::case(&self.target.action, &self.target.resource, &scheme, port, &rest);
        let has_body =
            self.case.push.is_some() || self.case.graphql.is_some() || self.case.body.is_some();
        let args = args.filter(|_| !has_body).map(|args| Json::Text(args.to_string()));
        let (json, args) =
            if self.target.call.host().is_some() { (args, None) } else { (None, args) };
        let kinds = |source| {
            let known = |kind: String| match finding_kinds().contains(&&*kind)
                || self.style == Style::Raw
            {
                true => kind,
                false => finding_kinds().first().map_or(kind, |it| (*it).into()),
            };
            filled(self.set(source, "").into_iter().map(known).collect())
        };
        let named = BTreeSet::from_iter(
            self.sides.iter().flat_map(|side| &side.rules).flat_map(|it| it.agents_named()),
        );
        let unnamed =
            std::iter::successors(Some("agent".to_owned()), |name| Some(format!("other-{name}")));
        let mut unnamed = unnamed.filter(|name| !named.contains(name));
        TestCase {
            agent: self
                .agent
                .clone()
                .filter(|name| named.contains(name))
                .or_else(|| unnamed.next()),
            claims: claims.and_then(|claims| serde_json::from_value::<Map<_, _>>(claims).ok()),
            time: self.text(Source::Time, "", 0).and_then(|time| time.parse().ok()),
            request: call.request,
            tool: call.tool,
            headers: filled(headers.into_iter().collect()),
            json,
            args,
            findings: kinds(Source::Findings),
            redacted: kinds(Source::Redacted),
            labels: filled(self.set(Source::History, "").into_iter().collect()),
            ..self.case.clone()
        }
    }
}
