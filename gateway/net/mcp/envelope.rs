//! JSON-RPC messages: read strictly, and carried without loss.

use std::fmt::Display;

use serde_json::value::RawValue;

use crate::base::json::{Json, Object, Strict, raw};

const MEMBERS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
const MAX_ID_LENGTH: usize = 512;

#[derive(Debug, Clone)]
pub enum Message {
    Request(Request),
    Response(Response),
}

/// A request, or without an id a notification.
#[derive(Debug, Clone)]
pub struct Request {
    pub id: Option<Json>,
    pub method: String,
    /// Always an object.
    pub params: Json,
}

#[derive(Debug, Clone)]
pub struct Response {
    pub id: Json,
    /// The `result` or the `error`.
    pub body: Result<Json, Json>,
    /// Members that JSON-RPC does not define, each with a comma before it.
    extra: String,
}

#[derive(Debug)]
pub struct Malformed {
    /// The JSON-RPC error code.
    pub code: i32,
    pub reason: String,
}

fn invalid(reason: impl Display) -> Malformed {
    Malformed { code: -32600, reason: format!("The message is refused: {reason}.") }
}

impl From<serde_json::Error> for Malformed {
    fn from(error: serde_json::Error) -> Self {
        if error.is_data() { invalid(error) } else { Self { code: -32700, ..invalid(error) } }
    }
}

impl Message {
    /// Reads what an agent sent. At every depth it must have only one reading.
    pub fn from_client(bytes: &[u8], depth: u32) -> Result<Self, Malformed> {
        let text = object_text(bytes)?;
        Strict { depth, fold: true }.check(text)?;
        let envelope: Object = serde_json::from_str(text)?;
        // The log has no place for them, so they must not reach a server.
        if envelope.members().any(|(key, _)| !MEMBERS.contains(&key)) {
            return Err(invalid(format!("it has a member other than {}", MEMBERS.join(", "))));
        }
        Self::of(&envelope)
    }

    /// Reads what a server sent. Policy reads its requests, so those are held to a client's rules.
    pub fn from_server(bytes: &[u8], depth: u32) -> Result<Self, Malformed> {
        let text = object_text(bytes)?;
        let envelope: Object = serde_json::from_str(text)?;
        envelope.spells(&MEMBERS).map_err(invalid)?;
        let message = Self::of(&envelope)?;
        if matches!(message, Self::Request(Request { id: Some(_), .. })) {
            Strict { depth, fold: true }.check(text)?;
        }
        Ok(message)
    }

    fn of(envelope: &Object) -> Result<Self, Malformed> {
        if envelope.text("jsonrpc").as_deref() != Some("2.0") {
            return Err(invalid("`jsonrpc` is not \"2.0\""));
        }
        let id = envelope.members().find(|(key, _)| *key == "id").map(|(_, id)| id);
        let body = match (envelope.get("method"), envelope.get("result"), envelope.get("error")) {
            (Some(_), None, None) => return Request::of(envelope, id).map(Self::Request),
            (None, Some(result), None) => Ok(result.to_owned()),
            (None, None, Some(error)) => Err(error.to_owned()),
            _ => return Err(invalid("it needs exactly one of `method`, `result` and `error`")),
        };
        let extra = envelope.members().filter(|(key, _)| !MEMBERS.contains(key));
        let extra = extra.map(|(key, value)| format!(",{}:{value}", raw(key))).collect();
        Ok(Self::Response(Response { id: id.unwrap_or(RawValue::NULL).to_owned(), body, extra }))
    }
}

/// The id of a message that was refused, if it can be told, so that its sender is not left waiting.
pub fn salvage_id(bytes: &[u8]) -> Option<Json> {
    let text = String::from_utf8_lossy(bytes);
    let envelope: Object = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    envelope
        .get("id")
        .filter(|id| is_id(id) && envelope.get("jsonrpc").is_some())
        .map(ToOwned::to_owned)
}

/// The gateway's ids are whole numbers. Servers send `7` back as `"7"` or `7.0` too.
pub fn number(id: &RawValue) -> Option<u64> {
    let text = id.get().trim_matches('"');
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

fn is_id(id: &RawValue) -> bool {
    id.get().len() <= MAX_ID_LENGTH && id.get().starts_with(|c| matches!(c, '"' | '-' | '0'..='9'))
}

fn object_text(bytes: &[u8]) -> Result<&str, Malformed> {
    let text = str::from_utf8(bytes);
    let text = text.map_err(|_| Malformed { code: -32700, ..invalid("it is not UTF-8") })?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if text.trim_start().starts_with('[') {
        return Err(invalid("it is a batch, and each message needs a request of its own"));
    }
    Ok(text)
}

impl Request {
    fn of(envelope: &Object, id: Option<&RawValue>) -> Result<Self, Malformed> {
        let method = envelope.text("method").ok_or_else(|| invalid("`method` is not text"))?;

        if id.is_some_and(|id| !is_id(id)) {
            return Err(invalid(format!(
                "`id` is not a number or text up to {MAX_ID_LENGTH} bytes"
            )));
        }
        let params = match envelope.get("params") {
            Some(params) if params.get().starts_with('{') => params.to_owned(),
            Some(_) => return Err(invalid("`params` is not an object")),
            None => raw(&Object::default()),
        };
        Ok(Self { id: id.map(ToOwned::to_owned), method: method.into_owned(), params })
    }
}

/// A request or a notification, on one line.
pub fn request_line(id: Option<&RawValue>, method: &str, params: &RawValue) -> String {
    let (named, id) = id.map_or(("", ""), |id| (",\"id\":", id.get()));
    let method = raw(method);
    let method = method.get();
    let params = params.get();
    one_line(&[r#"{"jsonrpc":"2.0""#, named, id, ",\"method\":", method, ",\"params\":", params])
}

impl Response {
    pub fn new(id: &RawValue, body: Result<Json, Json>) -> Self {
        Self { id: id.to_owned(), body, extra: String::new() }
    }

    /// Its id, if that is one of the gateway's.
    pub fn number(&self) -> Option<u64> {
        number(&self.id)
    }

    pub fn error_code(&self) -> Option<i64> {
        Object::of(self.body.as_ref().err()?)?.read("code")
    }

    pub fn line(&self) -> String {
        let (name, body) = match &self.body {
            Ok(result) => (",\"result\":", result),
            Err(error) => (",\"error\":", error),
        };
        one_line(&[r#"{"jsonrpc":"2.0","id":"#, self.id.get(), name, body.get(), &self.extra])
    }
}

/// Joins an object's parts and closes it. In JSON a line break can only be white space.
fn one_line(parts: &[&str]) -> String {
    let mut line = String::with_capacity(parts.iter().map(|part| part.len()).sum::<usize>() + 2);
    line.extend(parts.iter().copied().chain(["}"]));
    if line.contains('\n') || line.contains('\r') { line.replace(['\n', '\r'], " ") } else { line }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(params: &str) -> Option<i32> {
        let text = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"m","params":{params}}}"#);
        Message::from_client(text.as_bytes(), 4).err().map(|malformed| malformed.code)
    }

    #[test]
    fn json_with_two_readings_is_refused() {
        for params in [
            r#"{"a":1,"a":1}"#,
            r#"{"a":1,"\u0061":2}"#,
            r#"{"x":[{"path":1,"PATH":2}]}"#,
            r#"{"ask":1,"aſ\u212a":2}"#,
            r#"{"x":{"$serde_json::private::RawValue":"1"}}"#,
            r#"{"a":[[[1]]]}"#,
            "[]",
            r#"{},"Params":{}"#,
            r#"{},"result":{}"#,
        ] {
            assert_eq!(refusal(params), Some(-32600), "{params}");
        }
        for params in [r#"{"a":"\ud800"}"#, r#"{"a":1e999}"#, "{}}{", "{"] {
            assert_eq!(refusal(params), Some(-32700), "{params}");
        }
        assert_eq!(refusal(r#"{"a":{"a":[1]},"b":{"A":null}}"#), None);
    }

    #[test]
    fn a_response_keeps_its_digits_order_and_unknown_members() {
        let sent = "\u{feff}{\"id\":\"a\",\"x\":[1.0],\"jsonrpc\":\"2.0\",\r\n\
                    \"result\":{\"z\":12345678901234567890123,\n\"a\":\"\\u00e9\",\"A\":1e2}}";
        let Ok(Message::Response(response)) = Message::from_server(sent.as_bytes(), 4) else {
            panic!("not a response")
        };
        assert_eq!(
            response.line(),
            r#"{"jsonrpc":"2.0","id":"a","result":{"z":12345678901234567890123, "a":"\u00e9","A":1e2},"x":[1.0]}"#
        );
    }

    #[test]
    fn a_known_key_in_another_case_is_found_even_alone() {
        let spelt = |text| serde_json::from_str::<Object>(text).unwrap().spells(&["arguments"]);
        assert!(spelt(r#"{"arguments":1,"other":2}"#).is_ok());
        assert!(spelt(r#"{"argumentſ":1}"#).is_err());
        assert!(spelt(r#"{"arguments":1,"arguments":1}"#).is_err());
    }
}
