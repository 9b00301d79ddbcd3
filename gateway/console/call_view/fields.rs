//! Arguments as a flat list, in the order and with the digits that the agent wrote.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::console::show;

/// Anything nested deeper is shown as JSON text.
const DEEPEST: usize = 8;
const MOST_FIELDS: usize = 500;

pub struct Field {
    /// Such as `items[0].` for the field `items[0].price`.
    pub parent: String,
    pub key: String,
    pub value: String,
    /// Given where the value alone would not tell, as with `"100"` and `100`.
    pub kind: Option<&'static str>,
    pub is_text: bool,
}

#[derive(Default)]
pub struct Fields {
    pub list: Vec<Field>,
    /// How many more there were.
    pub left_out: usize,
}

/// An object's members, repeated names included.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl Fields {
    pub fn of_json(json: &RawValue) -> Self {
        let mut fields = Self::default();
        fields.walk("", "", json, 0);
        fields
    }

    /// The members of an object, apart from some.
    pub fn of_others(json: &RawValue, apart_from: &[&str]) -> Self {
        let mut fields = Self::default();
        let members = serde_json::from_str(json.get()).map_or(Vec::new(), |Members(all)| all);
        for (name, value) in members.into_iter().filter(|(name, _)| !apart_from.contains(&&**name))
        {
            fields.walk("", &quoted(name), value, 1);
        }
        fields
    }

    pub fn of_form(form: &[u8]) -> Self {
        let mut fields = Self::default();
        // Each pair is decoded to bytes, since a lossy decoding would hide what is not UTF-8.
        let decode = |part: &[u8]| {
            let spaced: Vec<_> = part.iter().map(|b| if *b == b'+' { b' ' } else { *b }).collect();
            let bytes: Vec<_> = percent_encoding::percent_decode(&spaced).collect();
            crate::present::raw::escaped(&bytes).into_owned()
        };
        for pair in form.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty()) {
            let mut parts = pair.splitn(2, |byte| *byte == b'=').map(decode);
            fields.text(parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        }
        fields
    }

    pub fn text(&mut self, key: String, value: String) {
        let kind = value.is_empty().then_some("empty");
        self.push(Field { parent: String::new(), key, value, kind, is_text: true });
    }

    fn push(&mut self, field: Field) {
        if self.list.len() < MOST_FIELDS {
            self.list.push(field);
        } else {
            self.left_out += 1;
        }
    }

    fn walk(&mut self, parent: &str, key: &str, json: &RawValue, depth: usize) {
        let text = json.get();
        if depth < DEEPEST && self.list.len() < MOST_FIELDS {
            let path = crate::base::text::shorten(&format!("{parent}{key}"), 200).into_owned();
            if let Ok(Members(members)) = serde_json::from_str(text)
                && !members.is_empty()
            {
                let parent = if depth == 0 { path } else { path + "." };
                for (name, value) in members {
                    self.walk(&parent, &quoted(name), value, depth + 1);
                }
                return;
            }
            if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text)
                && !items.is_empty()
            {
                for (index, item) in items.into_iter().enumerate() {
                    self.walk(&path, &format!("[{index}]"), item, depth + 1);
                }
                return;
            }
        }
        let (value, is_text) =
            serde_json::from_str(text).map_or_else(|_| (text.to_owned(), false), |s| (s, true));
        let kind = match is_text {
            true if value.is_empty() => Some("empty text"),
            true => serde_json::from_str::<&RawValue>(&value).is_ok().then_some("text"),
            false => None,
        };
        self.push(Field { parent: parent.into(), key: key.into(), value, kind, is_text });
    }
}

impl Field {
    pub fn name(&self) -> String {
        format!("{}{}", self.parent, self.key)
    }

    /// The size of a value that is so long that it would push the others out of sight.
    pub fn bulk(&self) -> Option<String> {
        let (lines, characters) = (self.value.lines().count(), self.value.chars().count());
        let size =
            || format!("lines: {}, characters: {}", show::count(lines), show::count(characters));
        (lines > 30 || characters > 2000).then(size)
    }

    /// The name of the top-level argument that it lies in, in lower case.
    pub fn root(&self) -> String {
        self.name().split(['.', '[']).next().unwrap_or_default().to_ascii_lowercase()
    }
}

/// Quotes a name that could pass for a path of several.
fn quoted(name: String) -> String {
    if name.is_empty() || name.contains(['.', '[', ']', '"', ' ']) {
        serde_json::Value::String(name).to_string()
    } else {
        name
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(fields: &Fields) -> Vec<String> {
        let line = |f: &Field| format!("{}={} {}", f.name(), f.value, f.kind.unwrap_or_default());
        fields.list.iter().map(|field| line(field).trim_end().to_owned()).collect()
    }

    #[test]
    fn order_digits_types_and_repeats_survive() {
        let json = r#"{"z":140.00,"a":{"b":[1e3,"7"]},"a.b":{},"z":9007199254740993}"#;
        let fields = Fields::of_json(serde_json::from_str(json).unwrap());
        let wanted =
            ["z=140.00", "a.b[0]=1e3", "a.b[1]=7 text", r#""a.b"={}"#, "z=9007199254740993"];
        assert_eq!(listed(&fields), wanted);
    }

    #[test]
    fn a_form_keeps_bytes_that_are_not_text() {
        assert_eq!(listed(&Fields::of_form(b"a=x+%2B%ff&&b")), [r"a=x +\xff", "b= empty"]);
    }

    #[test]
    fn what_is_left_out_is_counted() {
        let json = format!("[{}0]", "0,".repeat(MOST_FIELDS + 6));
        assert_eq!(Fields::of_json(serde_json::from_str(&json).unwrap()).left_out, 7);
    }
}
