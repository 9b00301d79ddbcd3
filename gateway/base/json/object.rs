//! JSON that is taken apart and put together without being interpreted.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::keys::{Key, same_but_for_case};

pub type Json = Box<RawValue>;

/// No object of the protocol's own comes near this.
const MAX_MEMBERS: usize = 10_000;

/// An object's members, in order and byte for byte.
#[derive(Debug, Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, Cow<'a, RawValue>)>);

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
            let mut found =
                self.members().map(|(key, _)| key).filter(|key| same_but_for_case(key, name));
            if let Some(odd) = found.next().filter(|key| key != name).or_else(|| found.next()) {
                return Err(format!("the key {odd:?} repeats {name:?} or differs only in case"));
            }
        }
        Ok(())
    }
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
            if self.0.len() == MAX_MEMBERS {
                return Err(A::Error::custom(format!("it has over {MAX_MEMBERS} members")));
            }
            self.0.push((key, Cow::Borrowed(value)));
        }
        Ok(self)
    }
}
