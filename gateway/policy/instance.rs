//! Lets a tool's schema check arguments where they lie. As a tree, they could take sixty times
//! their size.

use std::borrow::Cow;
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use jsonschema::JsonType;
use jsonschema::json::{Array, Json, Node, NodeIdentity, Object};
use serde_json::Number;

use crate::base::json::{self, Kind, Value};

pub(super) struct InPlace;

/// It must be shallow enough to recurse into.
#[derive(Clone, Copy)]
pub(super) struct Instance<'a>(pub Value<'a>);

impl Json for InPlace {
    type Node<'a> = Instance<'a>;
    type PreparedKey = String;
    type StringBuffer = json::Json;

    // A lookup is itself a pass over the members.
    const KEYS_PER_LOOKUP: usize = 1 << 20;
    const MEMBERS_PER_PROPERTY: usize = 1 << 20;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.to_owned()
    }

    fn with_string_node<T>(
        buffer: &mut json::Json,
        text: &str,
        with: impl FnOnce(Instance<'_>) -> T,
    ) -> T {
        *buffer = json::raw(text);
        with(Instance(Value::of(buffer)))
    }
}

impl<'a> Node<'a, InPlace> for Instance<'a> {
    type Object = Self;
    type Array = Self;
    type Number = Number;

    fn as_object(&self) -> Option<Self> {
        (self.0.kind() == Kind::Object).then_some(*self)
    }

    fn as_array(&self) -> Option<Self> {
        (self.0.kind() == Kind::List).then_some(*self)
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        (self.0.kind() == Kind::String).then(|| self.0.to_text())
    }

    fn as_number(&self) -> Option<Number> {
        (self.0.kind() == Kind::Number).then(|| self.0.text().parse().ok())?
    }

    fn as_boolean(&self) -> Option<bool> {
        self.0.text().parse().ok()
    }

    fn is_null(&self) -> bool {
        self.0.is_null()
    }

    fn json_type(&self) -> JsonType {
        match self.0.kind() {
            Kind::Object => JsonType::Object,
            Kind::List => JsonType::Array,
            Kind::String => JsonType::String,
            Kind::Number => JsonType::Number,
            Kind::Bool => JsonType::Boolean,
            Kind::Null => JsonType::Null,
        }
    }

    fn equals_value(&self, expected: &serde_json::Value) -> bool {
        match expected {
            serde_json::Value::Array(all) => self.as_array().is_some_and(|own| {
                Array::len(&own) == all.len()
                    && own.elements().zip(all).all(|(it, other)| it.equals_value(other))
            }),
            serde_json::Value::Object(all) => self.as_object().is_some_and(|own| {
                let agrees = |(key, it): (Cow<str>, Self)| {
                    all.get(&*key).is_some_and(|other| it.equals_value(other))
                };
                Object::len(&own) == all.len() && own.members().all(agrees)
            }),
            single => jsonschema::json::cmp::equal(&self.to_value(), single),
        }
    }

    /// Lists and objects come empty. Only errors ask for those, and they are shown without values.
    fn to_value(&self) -> Cow<'a, serde_json::Value> {
        Cow::Owned(match self.0.kind() {
            Kind::Object => serde_json::json!({}),
            Kind::List => serde_json::json!([]),
            _ => serde_json::from_str(self.0.text()).unwrap_or_default(),
        })
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Some(NodeIdentity::new(self.0.text().as_ptr().addr()))
    }
}

impl<'a> Object<'a, InPlace> for Instance<'a> {
    type Node = Self;
    type MemberName = Cow<'a, str>;
    type MembersIter = Box<dyn Iterator<Item = (Cow<'a, str>, Self)> + 'a>;

    fn len(&self) -> usize {
        self.0.members().count()
    }

    fn get(&self, key: &String) -> Option<Self> {
        self.0.get(key).map(Self)
    }

    fn members(&self) -> Self::MembersIter {
        Box::new(self.0.members().map(|(key, value)| (key.to_text(), Self(value))))
    }
}

impl<'a> Array<'a, InPlace> for Instance<'a> {
    type Node = Self;
    type ElementsIter = Box<dyn Iterator<Item = Self> + 'a>;

    fn len(&self) -> usize {
        self.0.elements().count()
    }

    fn elements(&self) -> Self::ElementsIter {
        Box::new(self.0.elements().map(Self))
    }

    /// By keyed hashes, whose collision is far less likely than a fault of the hardware.
    fn is_unique(&self) -> bool {
        let (keys, mut seen) = (RandomState::new(), HashSet::new());
        self.elements().all(|element| seen.insert(element.hash(&keys)))
    }
}

impl Instance<'_> {
    /// Equal for what JSON Schema calls equal: `1.0` and `1`, and members in any order.
    fn hash(self, keys: &RandomState) -> u64 {
        let content = match (self.0.kind(), self.as_number()) {
            (Kind::Object, _) => self
                .members()
                .map(|(key, it)| keys.hash_one((key, it.hash(keys))))
                .fold(0, u64::wrapping_add),
            (Kind::List, _) => {
                self.elements().fold(0, |sum, it| keys.hash_one((sum, it.hash(keys))))
            }
            (_, Some(number)) => {
                let float = number.as_f64().unwrap_or_default();
                let is_whole = float.fract() == 0.0 && float.abs() < 1e30;
                keys.hash_one(
                    number.as_i128().or(is_whole.then_some(float as i128)).ok_or(float.to_bits()),
                )
            }
            _ => keys.hash_one(self.0.to_text()),
        };
        keys.hash_one((self.0.kind() as u8, content))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_agrees_with_the_check_of_a_tree() {
        let schemas = json!([
            { "uniqueItems": true }, { "const": [1, { "a": "b" }] }, { "enum": [1, "b", null, {}, [], [1, 1]] },
            { "not": { "const": { "a": 1 } } }, { "type": "integer", "maximum": 1 }, { "minLength": 2 },
            { "propertyNames": { "const": "a" } }, { "required": ["a"], "maxProperties": 1 },
            { "properties": { "a": { "type": "null" } }, "additionalProperties": false },
            { "type": ["array", "number"], "items": { "$ref": "#" }, "minItems": 2 },
            { "contains": { "type": "boolean" } }, { "prefixItems": [true], "unevaluatedItems": false },
            { "anyOf": [{ "type": "string" }, { "properties": { "a": true } }], "unevaluatedProperties": false },
        ]);
        let instances = r#"[1, 1.0, 1.5, 2, 1e0, -0.0, "b", "\u0062", "\u00e9", "true", true, null, {}, [], [1, 1.0],
            [1, "1"], [1.0, {"a": "b"}], [[], {}], [[1, 2], [2, 1]], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [0, -0.0],
            [9007199254740993, 9007199254740992], {"a": 1.0}, {"\u0061": null}, {"a": 1, "b": 2}, [true, "true"]]"#;
        let instances = json::Document::parse(instances).unwrap();
        for schema in schemas.as_array().unwrap() {
            let in_place = jsonschema::options_for::<InPlace>().build(schema).unwrap();
            for instance in instances.root().elements() {
                let expected =
                    jsonschema::is_valid(schema, &serde_json::from_str(instance.text()).unwrap());
                let got = [
                    in_place.is_valid(Instance(instance)),
                    in_place.validate(Instance(instance)).is_ok(),
                ];
                assert_eq!(got, [expected; 2], "{schema} on {}", instance.text());
            }
        }
    }
}
