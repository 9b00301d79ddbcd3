//! Looks into JSON text one level at a time, building nothing that is not asked for.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::node::{CASE, Flaw, MOST_ITEMS, REPEATS, same_but_for_case, too_many};

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

struct Member<'n>(&'n str);

struct Elements;

/// `text` without the space around it, if it is JSON.
pub fn checked(text: &str) -> Result<&str, serde_json::Error> {
    serde_json::from_str::<&RawValue>(text).map(RawValue::get)
}

pub fn is_deeper_than(json: &str, limit: u32) -> bool {
    let (mut depth, mut quoted, mut escaped) = (0_u32, false, false);
    json.bytes().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > limit
    })
}

/// What `json` is, for a message.
pub fn kind(json: &str) -> &'static str {
    match json.bytes().next() {
        Some(b'{') => "an object",
        Some(b'[') => "a list",
        Some(b'"') => "text",
        Some(b't' | b'f') => "true or false",
        Some(b'n') => "null",
        _ => "a number",
    }
}

/// The member `name`. Null counts as absent.
pub fn member<'a>(json: &'a str, name: &str) -> Result<Option<&'a str>, Flaw> {
    if !json.starts_with('{') {
        return Err(format!("lies in {}, not in an object", kind(json)).into());
    }
    let found = serde_json::Deserializer::from_str(json).deserialize_map(Member(name));
    let found = found.map_err(|_| "lies in an object with a name that is not valid Unicode")??;
    Ok(found.filter(|value| *value != "null"))
}

pub fn elements(json: &str) -> Result<Vec<&str>, Flaw> {
    if !json.starts_with('[') {
        return Err(format!("is {}, not a list", kind(json)).into());
    }
    serde_json::Deserializer::from_str(json).deserialize_seq(Elements).map_err(|_| too_many())
}

pub fn string(json: &str) -> Result<Cow<'_, str>, Flaw> {
    Ok(serde_json::from_str::<Key>(json).map_err(|_| "is not valid Unicode")?.0)
}

/// Every string at any depth, names and repeated members included.
pub fn strings(json: &str) -> impl Iterator<Item = Result<Cow<'_, str>, Flaw>> {
    let mut rest = json;
    std::iter::from_fn(move || {
        rest = rest.get(rest.find('"')?..)?;
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>();
        let literal = values.next()?.ok()?.get();
        rest = rest.get(literal.len()..)?;
        Some(string(literal))
    })
}

impl<'a> Visitor<'a> for Member<'_> {
    type Value = Result<Option<&'a str>, Flaw>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = Ok(None);
        while let Some((Key(key), value)) = map.next_entry::<Key, &RawValue>()? {
            if key == self.0 {
                found = found.and_then(|before: Option<_>| match before {
                    Some(_) => Err(REPEATS.into()),
                    None => Ok(Some(value.get())),
                });
            } else if same_but_for_case(&key, self.0) {
                found = Err(CASE.into());
            }
        }
        Ok(found)
    }
}

impl<'a> Visitor<'a> for Elements {
    type Value = Vec<&'a str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut elements = Vec::new();
        while let Some(element) = list.next_element::<&RawValue>()? {
            if elements.len() == MOST_ITEMS {
                return Err(A::Error::custom("too long"));
            }
            elements.push(element.get());
        }
        Ok(elements)
    }
}
