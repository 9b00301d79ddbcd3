//! Refuses JSON that parsers would read differently.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::hash::BuildHasher;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};

use super::keys::{Key, fold_case};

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
        // Keyed hashes take less memory than the keys, and a collision could only refuse.
        let mut seen = HashSet::new();
        while let Some(Key(key)) = map.next_key()? {
            let compared = if self.fold { fold_case(&key) } else { Cow::from(&*key) };
            let hash = seen.hasher().hash_one(compared);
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
