//! The modern revision's headers, which repeat parts of the body. The body alone is believed.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};

use super::protocol::Era;
use super::protocol::{
    CAPABILITIES, HEADER_MISMATCH, INVALID_PARAMS, LEGACY, MODERN, UNSUPPORTED_VERSION, VERSION,
    Violation,
};
use crate::base::json::{Object, raw};

pub const PROTOCOL: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
pub const LAST_EVENT: HeaderName = HeaderName::from_static("last-event-id");
const METHOD: HeaderName = HeaderName::from_static("mcp-method");
const NAME: HeaderName = HeaderName::from_static("mcp-name");

/// A header, and the value that the body gives it.
type Mirror<'a> = (HeaderName, Option<Mirrored<'a>>);

enum Mirrored<'a> {
    Text(Cow<'a, str>),
    Number(serde_json::Number),
}

/// The headers that a request's body calls for.
pub struct Mirrors<'a>(Vec<Mirror<'a>>);

/// For a message that is no request, and so has only its headers to tell.
pub fn is_modern(headers: &HeaderMap) -> bool {
    headers.get(PROTOCOL).is_some_and(|sent| sent == MODERN)
}

/// Whether a request is modern. If so, its version and its description of the client are sound.
pub fn era(headers: &HeaderMap, meta: &Object) -> Result<Era, Violation> {
    let header = headers.get(PROTOCOL);
    if meta.get(VERSION).is_none() && header.is_none_or(|sent| LEGACY.iter().any(|v| sent == v)) {
        return Ok(Era::Legacy);
    }
    let (Some(version), Some(_)) = (meta.text(VERSION), meta.object(CAPABILITIES)) else {
        let reason = format!(
            "From version {MODERN} on, `_meta` must hold {VERSION} and {CAPABILITIES}. The earlier \
             versions are {}.",
            LEGACY.join(", ")
        );
        return Err(Violation::new(INVALID_PARAMS, reason));
    };
    Mirrors(vec![(PROTOCOL, Some(Mirrored::Text(version.clone())))]).check(headers)?;
    if version != MODERN {
        let data = raw(&json!({"supported": [MODERN], "requested": version}));
        let violation = Violation::new(UNSUPPORTED_VERSION, "Unsupported protocol version.");
        return Err(Violation { data: Some(data), ..violation });
    }
    Ok(Era::Modern)
}

impl<'a> Mirrors<'a> {
    /// `schema` is the input schema of the tool that is called.
    pub fn of(method: &'a str, params: &'a Object, schema: Option<&Value>) -> Self {
        let named = match method {
            "tools/call" | "prompts/get" => params.text("name"),
            "resources/read" => params.text("uri"),
            _ if method.starts_with("tasks/") => params.text("taskId"),
            _ => None,
        };
        let mut mirrors = Self(vec![(METHOD, Some(Mirrored::Text(method.into())))]);
        mirrors.0.extend(named.map(|name| (NAME, Some(Mirrored::Text(name)))));
        if let Some(schema) = schema.filter(|schema| has_header(schema)) {
            mirrors.arguments(schema, &params.object("arguments").unwrap_or_default());
        }
        mirrors
    }

    fn arguments(&mut self, schema: &Value, arguments: &Object) {
        for (name, property) in properties(schema).filter(|(_, property)| has_header(property)) {
            let header = property.get("x-mcp-header").and_then(Value::as_str);
            let Some(Ok(header)) = header.map(|name| format!("mcp-param-{name}").parse()) else {
                self.arguments(property, &arguments.object(name).unwrap_or_default());
                continue;
            };
            let value = match arguments.read(name) {
                Some(Value::String(text)) => Some(Mirrored::Text(text.into())),
                Some(Value::Bool(flag)) => Some(Mirrored::Text(flag.to_string().into())),
                Some(Value::Number(number)) => Some(Mirrored::Number(number)),
                _ => None,
            };
            self.0.push((header, value));
        }
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), Violation> {
        for (name, expected) in &self.0 {
            let mut sent = headers.get_all(name).iter().map(decode);
            let agrees = match (expected, sent.next(), sent.next()) {
                (None, None, _) => true,
                (Some(Mirrored::Text(text)), Some(Some(sent)), None) => *text == sent,
                (Some(Mirrored::Number(number)), Some(Some(sent)), None) => {
                    sent.parse().ok() == number.as_f64()
                }
                _ => false,
            };
            if !agrees {
                let reason = format!("The header {name} is missing, or differs from the body.");
                return Err(Violation::new(HEADER_MISMATCH, reason));
            }
        }
        Ok(())
    }

    pub fn write(self, headers: &mut HeaderMap) {
        for (name, value) in self.0 {
            let value = value.and_then(|value| match value {
                Mirrored::Text(text) => encode(&text),
                Mirrored::Number(number) => encode(&number.to_string()),
            });
            headers.extend(value.map(|value| (name, value)));
        }
    }
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema.get("properties").and_then(Value::as_object).into_iter().flatten()
}

fn has_header(schema: &Value) -> bool {
    schema.get("x-mcp-header").is_some() || properties(schema).any(|(_, inner)| has_header(inner))
}

fn wrapped(text: &str) -> Option<&str> {
    text.strip_prefix("=?base64?")?.strip_suffix("?=")
}

fn decode(value: &HeaderValue) -> Option<Cow<'_, str>> {
    let text = value.to_str().ok()?.trim_matches([' ', '\t']);
    match wrapped(text) {
        Some(encoded) => {
            String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok().map(Cow::from)
        }
        None => Some(text.into()),
    }
}

fn encode(text: &str) -> Option<HeaderValue> {
    let printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if printable && text.trim() == text && wrapped(text).is_none() {
        text.try_into().ok()
    } else {
        format!("=?base64?{}?=", BASE64_STANDARD.encode(text)).try_into().ok()
    }
}

/// Whether the `Content-Type` is this one, in any case and with any parameters.
pub fn has_type(headers: &HeaderMap, essence: &str) -> bool {
    let sent = headers.get(http::header::CONTENT_TYPE).and_then(|sent| sent.to_str().ok());
    let sent = sent.and_then(|sent| sent.split(';').next());
    sent.is_some_and(|sent| sent.trim().eq_ignore_ascii_case(essence))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_survives_a_header() {
        for text in ["plain", "", " padded ", "é\r\nx: y", "=?base64?YQ==?="] {
            assert_eq!(decode(&encode(text).unwrap()).unwrap(), text);
        }
    }
}
