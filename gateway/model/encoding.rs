//! Lossless JSON forms for the parts of a call that are not text.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Bytes that are stored as a string when they are UTF-8, and as `{"base64": …}` otherwise.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Payload(pub Bytes);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored<'a> {
    Text(std::borrow::Cow<'a, str>),
    Binary { base64: String },
}

impl<'a> Stored<'a> {
    fn of(bytes: &'a [u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text.into()),
            Err(_) => Self::Binary { base64: BASE64_STANDARD.encode(bytes) },
        }
    }
}

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Stored::of(&self.0).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self(match Stored::deserialize(from)? {
            Stored::Text(text) => text.into_owned().into(),
            Stored::Binary { base64 } => {
                BASE64_STANDARD.decode(base64).map_err(D::Error::custom)?.into()
            }
        }))
    }
}

pub(super) mod method {
    use super::{Deserialize, Deserializer, Error, Serializer};

    pub fn serialize<S: Serializer>(method: &http::Method, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(method.as_str())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<http::Method, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}

/// A list of pairs, since names repeat.
pub(super) mod headers {
    use http::{HeaderMap, HeaderName, HeaderValue};

    use super::{Deserialize, Deserializer, Error, Payload, Serializer, Stored};

    pub fn serialize<S: Serializer>(headers: &HeaderMap, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(
            headers.iter().map(|(name, value)| (name.as_str(), Stored::of(value.as_bytes()))),
        )
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<HeaderMap, D::Error> {
        Vec::<(String, Payload)>::deserialize(from)?
            .into_iter()
            .map(|(name, value)| {
                let name = HeaderName::try_from(name).map_err(D::Error::custom)?;
                Ok((name, HeaderValue::from_maybe_shared(value.0).map_err(D::Error::custom)?))
            })
            .collect()
    }
}

/// JSON kept as a string, so that no reader of the log reorders or rounds it.
pub(super) mod json {
    use serde_json::value::RawValue;

    use super::{Deserialize, Deserializer, Error, Serializer};

    pub fn serialize<S: Serializer>(json: &RawValue, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(json.get())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Box<RawValue>, D::Error> {
        RawValue::from_string(String::deserialize(from)?).map_err(D::Error::custom)
    }
}
