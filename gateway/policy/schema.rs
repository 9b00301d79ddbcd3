//! Tools' JSON schemas, as real servers ship them.
//!
//! One flawed keyword makes a validator refuse a whole schema, and some clients a whole list of
//! tools. So the flawed keyword is left out, and the rest still counts.

use serde_json::{Map, Value, json};

const TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];
const DRAFTS: [&str; 5] = ["draft-04", "draft-06", "draft-07", "2019-09", "2020-12"];

/// Keywords whose value is a schema, a list of schemas, or schemas by name.
const ONE_SCHEMA: [&str; 11] = [
    "additionalItems",
    "additionalProperties",
    "contains",
    "else",
    "if",
    "items",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
];
const LIST_OF_SCHEMAS: [&str; 5] = ["allOf", "anyOf", "oneOf", "prefixItems", "items"];
const NAMED_SCHEMAS: [&str; 5] =
    ["properties", "patternProperties", "$defs", "definitions", "dependentSchemas"];

/// A schema for an object, without what is flawed in it.
pub struct Mended {
    pub schema: Value,
    /// Where each keyword stood that was left out, as a JSON pointer.
    pub flaws: Vec<String>,
}

struct Mender<'a> {
    root: &'a Value,
    is_draft_4: bool,
    /// Before 2020-12, `items` could be a list.
    has_item_lists: bool,
    flaws: Vec<String>,
}

pub fn mend(root: &Value) -> Mended {
    let draft = root.get("$schema").and_then(Value::as_str).and_then(draft_of);
    let mut mender = Mender {
        root,
        is_draft_4: draft == Some("draft-04"),
        has_item_lists: draft.is_some_and(|draft| draft != "2020-12"),
        flaws: Vec::new(),
    };
    let mut schema = root.as_object().map(|root| mender.object(root, "")).unwrap_or_default();
    schema.insert("type".into(), "object".into());
    // The protocol has each property's schema be an object.
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(Map::values_mut) {
        if let Value::Bool(allows) = *property {
            *property = if allows { json!({}) } else { json!({"not": {}}) };
        }
    }
    Mended { schema: schema.into(), flaws: mender.flaws }
}

fn draft_of(uri: &str) -> Option<&'static str> {
    let known = ["http://json-schema.org/", "https://json-schema.org/draft/"];
    let rest = known.iter().find_map(|start| uri.strip_prefix(start))?;
    let name = rest.trim_end_matches('#').strip_suffix("/schema")?;
    DRAFTS.into_iter().find(|draft| *draft == name)
}

fn is_pattern(pattern: &str) -> bool {
    jsonschema::validator_for(&json!({"pattern": pattern})).is_ok()
}

fn has_no_repeats(items: &[Value]) -> bool {
    let mut seen = std::collections::HashSet::new();
    items.iter().all(|item| seen.insert(item))
}

impl Mender<'_> {
    fn schema(&mut self, schema: &Value, at: &str) -> Value {
        match schema {
            Value::Object(keywords) => self.object(keywords, at).into(),
            Value::Bool(_) => schema.clone(),
            _ => {
                self.flaws.push(at.into());
                json!({})
            }
        }
    }

    fn object(&mut self, keywords: &Map<String, Value>, at: &str) -> Map<String, Value> {
        let mut kept = Map::new();
        for (keyword, value) in keywords {
            let (here, before) = (format!("{at}/{keyword}"), self.flaws.len());
            let mended = self.keyword(keyword, value, &here);
            // Under these, a looser schema makes the whole stricter.
            let is_inverted = ["not", "if", "oneOf"].contains(&keyword.as_str());
            match mended.filter(|_| !is_inverted || self.flaws.len() == before) {
                Some(mended) => drop(kept.insert(keyword.clone(), mended)),
                None => self.flaws.push(here),
            }
        }
        // OpenAPI's way to allow null.
        if let (Some(Value::Bool(true)), Some(Value::String(kind))) =
            (kept.remove("nullable"), kept.get("type"))
            && kind != "null"
        {
            kept.insert("type".into(), json!([kind, "null"]));
        }
        kept
    }

    fn keyword(&mut self, keyword: &str, value: &Value, at: &str) -> Option<Value> {
        match value {
            Value::Object(_) | Value::Bool(_) if ONE_SCHEMA.contains(&keyword) => {
                Some(self.schema(value, at))
            }
            Value::Array(all) if LIST_OF_SCHEMAS.contains(&keyword) && !all.is_empty() => {
                let each = |(index, one)| self.schema(one, &format!("{at}/{index}"));
                let all = all.iter().enumerate().map(each).collect();
                (keyword != "items" || self.has_item_lists).then_some(all)
            }
            Value::Object(all) if NAMED_SCHEMAS.contains(&keyword) => {
                let mut kept = Map::new();
                for (name, one) in all {
                    let here = format!("{at}/{name}");
                    if keyword == "patternProperties" && !is_pattern(name) {
                        self.flaws.push(here);
                    } else {
                        kept.insert(name.clone(), self.schema(one, &here));
                    }
                }
                Some(kept.into())
            }
            _ if [&ONE_SCHEMA[..], &LIST_OF_SCHEMAS, &NAMED_SCHEMAS]
                .iter()
                .any(|keywords| keywords.contains(&keyword)) =>
            {
                None
            }
            _ => self.is_sound(keyword, value).then(|| value.clone()),
        }
    }

    /// For a keyword that holds no schema. One that is unknown constrains nothing.
    fn is_sound(&self, keyword: &str, value: &Value) -> bool {
        let is_type = |name: &Value| name.as_str().is_some_and(|name| TYPES.contains(&name));
        let list_of = |is_item: &dyn Fn(&Value) -> bool| {
            value.as_array().is_some_and(|all| all.iter().all(is_item) && has_no_repeats(all))
        };
        let is_filled = value.as_array().is_some_and(|all| !all.is_empty());
        match keyword {
            "type" => is_type(value) || is_filled && list_of(&is_type),
            "required" => list_of(&Value::is_string) && (is_filled || !self.is_draft_4),
            "enum" => is_filled && list_of(&|_| true),
            "examples" => value.is_array(),
            "exclusiveMinimum" | "exclusiveMaximum" if self.is_draft_4 => value.is_boolean(),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => value.is_number(),
            "multipleOf" => value.as_f64().is_some_and(|factor| factor > 0.0),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties"
            | "maxProperties" | "minContains" | "maxContains" => {
                value.as_f64().is_some_and(|count| count >= 0.0 && count.fract() == 0.0)
            }
            "uniqueItems" | "deprecated" | "readOnly" | "writeOnly" => value.is_boolean(),
            "title" | "description" | "format" | "$comment" | "$id" => value.is_string(),
            "dependencies" | "dependentRequired" => value.is_object(),
            "pattern" => value.as_str().is_some_and(is_pattern),
            "$schema" => value.as_str().and_then(draft_of).is_some(),
            "$ref" => value.as_str().is_some_and(|target| self.leads_to_a_schema(target)),
            _ => true,
        }
    }

    /// Nothing outside the schema is ever fetched.
    fn leads_to_a_schema(&self, target: &str) -> bool {
        let Some(fragment) = target.strip_prefix('#') else { return false };
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.root.to_string().contains(&format!(r#""$anchor":{}"#, json!(fragment)));
        }
        let pointer = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
        self.root.pointer(&pointer).is_some_and(|found| found.is_object() || found.is_boolean())
    }
}

/// Whether two parts of tools' definitions say the same, whatever the order of their sets.
pub fn is_same(one: &Value, other: &Value) -> bool {
    one == other || in_order(one) == in_order(other)
}

fn in_order(value: &Value) -> Value {
    const SETS: [&str; 6] = ["required", "enum", "type", "allOf", "anyOf", "oneOf"];
    let member = |(name, value): (&String, &Value)| {
        let mut value = in_order(value);
        if let Some(set) = value.as_array_mut().filter(|_| SETS.contains(&name.as_str())) {
            set.sort_by_cached_key(Value::to_string);
        }
        (name.clone(), value)
    };
    match value {
        Value::Object(members) => {
            Value::Object(members.iter().filter(|(_, it)| !it.is_null()).map(member).collect())
        }
        Value::Array(items) => items.iter().map(in_order).collect(),
        // One language writes 1.0 where another writes 1.
        Value::Number(number) => number.as_f64().map_or_else(|| value.clone(), Value::from),
        _ => value.clone(),
    }
}

/// A small value that a schema is likely to take, with only the members that it requires.
pub fn sample_of(schema: &Value) -> Value {
    let first = |key: &str| schema.get(key).and_then(|all| all.get(0));
    if let Some(given) = schema.get("const").or(first("enum")).or(first("examples")) {
        return given.clone();
    }
    if let Some(option) = first("anyOf").or(first("oneOf")).filter(|_| schema.get("type").is_none())
    {
        return sample_of(option);
    }
    match first("type").or(schema.get("type")).and_then(Value::as_str) {
        Some("boolean") => false.into(),
        Some("number" | "integer") => schema.get("minimum").cloned().unwrap_or(1.into()),
        Some("array") => Value::Array(schema.get("items").map(sample_of).into_iter().collect()),
        Some("object") => {
            let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
            let member = |name: &str| schema.get("properties")?.get(name).map(sample_of);
            let members = required
                .filter_map(Value::as_str)
                .map(|name| (name, member(name).unwrap_or("x".into())));
            members.collect()
        }
        _ => "x".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(property: &Value, value: &Value) -> bool {
        let Mended { schema, .. } = mend(&json!({"properties": {"a": property}}));
        jsonschema::validator_for(&schema).unwrap().is_valid(&json!({"a": value}))
    }

    #[test]
    fn a_flawed_keyword_is_left_out_and_its_neighbours_count() {
        for (keyword, value) in [
            ("exclusiveMinimum", json!(true)),
            ("$ref", json!("#/$defs/Absent")),
            ("$ref", json!("https://schemas.test/a.json")),
            ("$ref", json!("#absent")),
            ("pattern", json!(r"^[\w-.]+$")),
            ("required", json!(true)),
            ("properties", json!([])),
            ("type", json!("int")),
            ("enum", json!([])),
            ("items", json!([{"type": "string"}])),
            ("description", json!(null)),
            ("minLength", json!("1")),
            ("not", json!({"type": "text"})),
            ("oneOf", json!([{"type": "int"}, {"type": "float"}])),
        ] {
            let property = json!({"maximum": 10, keyword: value});
            assert!(accepts(&property, &json!(5)), "{property}");
            assert!(!accepts(&property, &json!(11)), "{property}");
        }
    }

    #[test]
    fn a_sound_schema_is_unchanged() {
        let schema = json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "properties": {
                "type": {"$ref": "#/definitions/A%20B"},
                "required": {"items": [{"type": ["string", "null"], "pattern": "^(?!x)"}]},
            },
            "definitions": {"A B": {"enum": ["a", null], "default": {"type": 1}}},
            "required": ["type"],
        });
        let mended = mend(&schema);
        assert_eq!((mended.schema, mended.flaws), (schema, vec![]));
    }

    #[test]
    fn nullable_allows_null() {
        assert!(accepts(&json!({"type": "string", "nullable": true}), &Value::Null));
        assert!(!accepts(&json!({"type": "string"}), &Value::Null));
    }

    #[test]
    fn only_sets_may_be_reordered() {
        let one = json!({"required": ["a", "b"], "anyOf": [{"enum": [1, 2]}, {"maximum": 1}]});
        let other = json!({"required": ["b", "a"], "anyOf": [{"maximum": 1.0}, {"enum": [2, 1]}]});
        assert!(is_same(&one, &other));
        assert!(!is_same(&json!({"examples": ["a", "b"]}), &json!({"examples": ["b", "a"]})));
        assert!(!is_same(&json!({"required": ["a", "b"]}), &json!({"required": ["a"]})));
    }
}
