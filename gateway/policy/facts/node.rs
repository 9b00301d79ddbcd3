//! One way to look into JSON, forms and headers. Each part is found once and then remembered.

use std::borrow::Cow;

use std::ops::Range;

use cedar_policy_core::ast::Value;
use foldhash::HashMap;
use http::HeaderMap;

use super::form::{self, Pair};
use super::names::Spelling;
use super::number::{self, DECIMAL_PLACES, Rounded};
use super::{construct, json};
use crate::base::json::{Kind, Value as JsonValue};
use crate::policy::rule::Type;

/// Why a field cannot be used: the rest of a sentence that starts with its name.
pub type Flaw = Cow<'static, str>;

/// In one list that a rule reads, or one form.
pub const MAX_ITEMS: usize = 10_000;

pub const REPEATS: &str = "is given more than once";
pub const CASE: &str = "is given in another spelling, such as other capitals, or aB for a_b";

pub enum Node<'a> {
    Json(JsonValue<'a>),
    Form(Vec<Pair<'a>>),
    Headers(&'a HeaderMap),
}

pub type NodeId = usize;

/// A field's value, or the two between which a fraction lies.
#[derive(Clone)]
pub enum Typed {
    Exact(Value),
    Between([Value; 2]),
}

#[derive(Default)]
pub struct Tree<'a> {
    nodes: Vec<Node<'a>>,
    members: HashMap<(NodeId, &'a str), Result<Option<NodeId>, Flaw>>,
    elements: HashMap<NodeId, Result<Range<NodeId>, Flaw>>,
    values: HashMap<(NodeId, &'a Type), Result<Typed, Flaw>>,
}

pub fn too_many() -> Flaw {
    format!("has more than {MAX_ITEMS} elements").into()
}

impl<'a> Tree<'a> {
    pub fn add(&mut self, node: Node<'a>) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    #[expect(clippy::indexing_slicing, reason = "ids come only from `add`, and nothing is removed")]
    pub fn node(&self, id: NodeId) -> &Node<'a> {
        &self.nodes[id]
    }

    pub fn member(
        &mut self,
        id: NodeId,
        name: &'a str,
        spelling: Spelling,
    ) -> Result<Option<NodeId>, Flaw> {
        if let Some(known) = self.members.get(&(id, name)) {
            return known.clone();
        }
        let found =
            self.node(id).member(name, spelling).map(|node| node.map(|node| self.add(node)));
        self.members.insert((id, name), found.clone());
        found
    }

    pub fn elements(&mut self, id: NodeId) -> Result<Range<NodeId>, Flaw> {
        if let Some(known) = self.elements.get(&id) {
            return known.clone();
        }
        let found = self.node(id).elements().and_then(|elements| {
            // Lists within lists could otherwise take many times the memory of the body.
            if self.nodes.len() > 20 * MAX_ITEMS {
                return Err(too_many());
            }
            let first = self.nodes.len();
            self.nodes.extend(elements);
            Ok(first..self.nodes.len())
        });
        self.elements.insert(id, found.clone());
        found
    }

    pub fn value(&mut self, id: NodeId, ty: &'a Type) -> Result<Typed, Flaw> {
        if let Some(known) = self.values.get(&(id, ty)) {
            return known.clone();
        }
        let value = self.node(id).value(ty);
        self.values.insert((id, ty), value.clone());
        value
    }
}

impl<'a> Node<'a> {
    pub fn member(&self, name: &str, spelling: Spelling) -> Result<Option<Self>, Flaw> {
        let pairs = match self {
            Self::Json(json) => return Ok(json::member(*json, name, spelling)?.map(Self::Json)),
            Self::Form(pairs) => form::member(pairs, name)?,
            Self::Headers(headers) => {
                // CGI and its heirs read `x_a` and `x-a` as one header.
                let dashed = |name: &str| name.replace('_', "-");
                if headers.keys().any(|key| key != name && dashed(key.as_str()) == dashed(name)) {
                    return Err(CASE.into());
                }
                let values = headers.get_all(name).into_iter();
                values.map(|value| Pair::text(String::from_utf8_lossy(value.as_bytes()))).collect()
            }
        };
        Ok((!pairs.is_empty()).then_some(Self::Form(pairs)))
    }

    pub fn elements(&self) -> Result<Vec<Self>, Flaw> {
        match self {
            Self::Json(json) => Ok(json::elements(*json)?.into_iter().map(Self::Json).collect()),
            Self::Form(pairs) => Ok(form::elements(pairs)?.into_iter().map(Self::Form).collect()),
            Self::Headers(_) => Err("is not a list".into()),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Json(json) if json.is_null())
    }

    pub fn is_text(&self) -> bool {
        matches!(self, Self::Json(json) if json.kind() == Kind::String)
    }

    /// A single value as text, whatever its type.
    pub fn text(&self) -> Result<Cow<'a, str>, Flaw> {
        match self {
            Self::Json(json) if json.kind() == Kind::String => json::string(*json),
            Self::Json(json) if !matches!(json.kind(), Kind::List | Kind::Object) => {
                Ok(json.text().into())
            }
            Self::Form(pairs) if pairs.iter().all(|pair| pair.path.is_empty()) => {
                match pairs.as_slice() {
                    [one] if !one.value.contains('\u{fffd}') => Ok(one.value.clone()),
                    [_] => Err("is not valid UTF-8".into()),
                    _ => Err(REPEATS.into()),
                }
            }
            _ => Err("is a list or an object, not a single value".into()),
        }
    }

    /// Its value times 10^`places`.
    pub fn number(&self, places: u8) -> Result<Rounded, Flaw> {
        self.check_json_is(&Type::Long)?;
        match self {
            Self::Json(json) => {
                number::from_json(json.text(), places).ok_or("is out of range".into())
            }
            _ => number::from_text(&self.text()?, places)
                .ok_or("is not a number in plain digits, or is out of range".into()),
        }
    }

    /// JSON has types of its own, and is never converted.
    fn check_json_is(&self, ty: &Type) -> Result<(), Flaw> {
        let Self::Json(json) = self else { return Ok(()) };
        let wanted = match ty {
            Type::Bool => Kind::Bool,
            Type::Long | Type::Decimal => Kind::Number,
            _ => Kind::String,
        };
        if json.kind() == wanted {
            return Ok(());
        }
        Err(format!("is {}, where the rule needs {ty}", json::describe(json.kind())).into())
    }

    fn value(&self, ty: &Type) -> Result<Typed, Flaw> {
        let text = || self.check_json_is(ty).and_then(|()| self.text());
        let wrong = || Flaw::from(format!("is not {ty}"));
        let between = |number: Rounded, make: &dyn Fn(i64) -> Option<Value>| {
            let [down, up] = [number.down, number.up].map(|end| make(end).ok_or_else(wrong));
            Ok(match number.exact() {
                Some(_) => Typed::Exact(up?),
                None => Typed::Between([down?, up?]),
            })
        };
        let value = match ty {
            Type::Long => return between(self.number(0)?, &|whole| Some(whole.into())),
            Type::Decimal => {
                let decimal = |n| construct("decimal", &number::with_point(n, DECIMAL_PLACES));
                return between(self.number(DECIMAL_PLACES)?, &decimal);
            }
            Type::Set(element) => {
                let values = self.elements()?.into_iter().map(|node| match node.value(element) {
                    Ok(Typed::Exact(value)) => Ok(value),
                    Ok(Typed::Between(_)) => Err("holds a fraction".into()),
                    Err(flaw) => Err(format!("holds an element that {flaw}").into()),
                });
                Some(Value::set(values.collect::<Result<Vec<_>, Flaw>>()?, None))
            }
            Type::Any => Some(true.into()),
            Type::Bool => text()?.parse::<bool>().ok().map(Value::from),
            Type::String => Some(text()?.as_ref().into()),
            Type::Ip => construct("ip", &text()?),
            Type::Datetime => construct("datetime", &text()?),
            Type::Duration => construct("duration", &text()?),
            Type::Record | Type::Entity => None,
        };
        value.map(Typed::Exact).ok_or_else(wrong)
    }
}
