//! JSON that is taken apart and put together without being interpreted.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::hash::BuildHasher;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

pub type Json = Box<RawValue>;

/// No object of the protocol's own comes near this.
const MOST_MEMBERS: usize = 10_000;

/// An object's members, in order and byte for byte.
#[derive(Debug, Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, Cow<'a, RawValue>)>);

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

pub fn raw(value: &(impl Serialize + ?Sized)) -> Json {
    serde_json::value::to_raw_value(value).unwrap_or_default()
}

impl<'a> Object<'a> {
    /// `None` if it is not an object.
    pub fn of(json: &'a RawValue) -> Option<Self> {
        serde_json::from_str(json.get()).ok()
    }

    /// A member that is not null.
    pub fn get(&self, name: &str) -> Option<&RawValue> {
        self.members().find(|(key, value)| *key == name && value.get() != "null").map(|m| m.1)
    }

    pub fn read<'s, T: Deserialize<'s>>(&'s self, name: &str) -> Option<T> {
        serde_json::from_str(self.get(name)?.get()).ok()
    }

    pub fn text(&self, name: &str) -> Option<Cow<'_, str>> {
        self.read(name).map(|Key(text)| text)
    }

    pub fn object(&self, name: &str) -> Option<Object<'_>> {
        self.read(name)
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &RawValue)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    pub fn set(&mut self, name: &str, value: &(impl Serialize + ?Sized)) {
        let value = Cow::Owned(raw(value));
        match self.0.iter_mut().find(|(key, _)| key == name) {
            Some(member) => member.1 = value,
            None => self.0.push((name.to_owned().into(), value)),
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|(key, _)| keep(key));
    }

    pub fn remove(&mut self, name: &str) {
        self.retain(|key| key != name);
    }

    /// Changes the object under `name`, which is made if there is none.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Object)) {
        let mut inner = self.object(name).unwrap_or_default();
        change(&mut inner);
        let inner = raw(&inner);
        self.set(name, &inner);
    }

    /// The same, if there is one.
    pub fn amend(&mut self, name: &str, change: impl FnOnce(&mut Object)) {
        if self.object(name).is_some() {
            self.edit(name, change);
        }
    }

    /// Fails if one of `names` is repeated, or spelt so that only a lax parser would find it.
    pub fn spells(&self, names: &[&str]) -> Result<(), String> {
        for name in names {
            let mut found = self.members().map(|(key, _)| key).filter(|key| alike(key, name));
            if let Some(odd) = found.next().filter(|key| key != name).or_else(|| found.next()) {
                return Err(format!("the key {odd:?} repeats {name:?} or differs only in case"));
            }
        }
        Ok(())
    }
}

/// Go's parser also takes `ſ` for `s` and the kelvin sign for `k`.
fn folded(key: &str) -> impl Iterator<Item = char> {
    key.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase)
}

fn alike(key: &str, name: &str) -> bool {
    if key.is_ascii() { key.eq_ignore_ascii_case(name) } else { folded(key).eq(folded(name)) }
}

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.members())
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Key(key), value)) = map.next_entry()? {
            if self.0.len() == MOST_MEMBERS {
                return Err(A::Error::custom(format!("it has over {MOST_MEMBERS} members")));
            }
            self.0.push((key, Cow::Borrowed(value)));
        }
        Ok(self)
    }
}

/// Accepts only JSON that every parser reads in the same way.
#[derive(Clone, Copy)]
pub struct Strict {
    /// How many more levels may open.
    pub depth: u32,
    /// Whether keys that differ only in case count as one.
    pub fold: bool,
}

impl Strict {
    pub fn check(self, text: &str) -> serde_json::Result<()> {
        let mut parser = serde_json::Deserializer::from_str(text);
        self.deserialize(&mut parser)?;
        parser.end()
    }

    fn deeper<E: Error>(self) -> Result<Self, E> {
        let depth = self.depth.checked_sub(1);
        let depth =
            depth.ok_or_else(|| E::custom("it is nested too deeply (limits.json_depth)"))?;
        Ok(Self { depth, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Strict {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Strict {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let inner = self.deeper()?;
        while items.next_element_seed(inner)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let inner = self.deeper()?;
        // Keyed hashes take less room than the keys, and a collision could only refuse.
        let mut seen = HashSet::new();
        while let Some(Key(key)) = map.next_key()? {
            let plain = !self.fold || key.bytes().all(|b| b.is_ascii() && !b.is_ascii_uppercase());
            let hash = match (plain, key.is_ascii()) {
                (true, _) => seen.hasher().hash_one(&key),
                (false, true) => seen.hasher().hash_one(key.to_ascii_lowercase()),
                (false, false) => seen.hasher().hash_one(folded(&key).collect::<String>()),
            };
            if !seen.insert(hash) {
                return Err(A::Error::custom("a key is repeated, or differs only in case"));
            }
            // serde_json reads the text under this key as JSON, and no server does.
            if key.starts_with("$serde_json::private") {
                return Err(A::Error::custom("a key starts with $serde_json::private"));
            }
            map.next_value_seed(inner)?;
        }
        Ok(())
    }
}
