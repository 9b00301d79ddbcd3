//! JSON as rules read it: what parsers would disagree on is a flaw.

use std::borrow::Cow;

use super::names::Spelling;
use super::node::{CASE, Flaw, MAX_ITEMS, REPEATS, too_many};
use crate::base::json::{Kind, Value};

/// For a message.
pub fn describe(kind: Kind) -> &'static str {
    match kind {
        Kind::Object => "an object",
        Kind::List => "a list",
        Kind::String => "text",
        Kind::Bool => "true or false",
        Kind::Null => "null",
        Kind::Number => "a number",
    }
}

/// The member `name`. Null counts as absent.
pub fn member<'a>(
    json: Value<'a>,
    name: &str,
    spelling: Spelling,
) -> Result<Option<Value<'a>>, Flaw> {
    if json.kind() != Kind::Object {
        return Err(format!("lies in {}, not in an object", describe(json.kind())).into());
    }
    let mut found = None;
    for (key, value) in json.members() {
        let key = key.as_str().ok_or("lies in an object with a name that is not valid Unicode")?;
        if key == name {
            if found.replace(value).is_some() {
                return Err(REPEATS.into());
            }
        } else if spelling.is_same(&key, name) {
            return Err(CASE.into());
        }
    }
    Ok(found.filter(|value| !value.is_null()))
}

pub fn elements(json: Value<'_>) -> Result<Vec<Value<'_>>, Flaw> {
    if json.kind() != Kind::List {
        return Err(format!("is {}, not a list", describe(json.kind())).into());
    }
    let elements: Vec<_> = json.elements().take(MAX_ITEMS + 1).collect();
    if elements.len() > MAX_ITEMS { Err(too_many()) } else { Ok(elements) }
}

pub fn string(json: Value<'_>) -> Result<Cow<'_, str>, Flaw> {
    json.as_str().ok_or("is not valid Unicode".into())
}
