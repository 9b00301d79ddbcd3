//! The envelope parser never panics. What it accepts from an agent has one reading, even to a
//! parser that ignores case, and is written out on one line with nothing lost.

#![no_main]

#[expect(dead_code, reason = "the gateway uses the rest")]
#[path = "../../gateway/net/mcp/envelope.rs"]
mod envelope;
#[expect(dead_code, unused_imports, reason = "the gateway uses the rest")]
#[path = "../../gateway/base/json/mod.rs"]
pub mod json;

/// Where the envelope looks for it.
mod base {
    pub use crate::json;
}

use std::collections::HashSet;

use envelope::{Message, request_line};
use json::{Object, raw};
use serde_json::Value;
use serde_json::value::RawValue;

const DEPTH: u32 = 8;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);
    // Chance seldom spells an envelope, so the input is also put in one.
    check(&[br#"{"jsonrpc":"2.0","id":1,"method":"m","params":"#, input, b"}"].concat());
    check(&[br#"{"jsonrpc":"2.0","#, input, b"}"].concat());
});

fn check(input: &[u8]) {
    if let Ok(message) = Message::from_server(input, DEPTH) {
        let written = line(&message);
        assert!(!written.contains(['\n', '\r']));
        assert_eq!(line(&Message::from_server(written.as_bytes(), DEPTH + 1).unwrap()), written);
    }
    let Ok(message) = Message::from_client(input, DEPTH) else { return };
    let text = input.strip_prefix("\u{feff}".as_bytes()).unwrap_or(input);
    let sent: Value = serde_json::from_slice(text).unwrap();
    assert!(has_one_reading(serde_json::from_slice(text).unwrap(), &sent, DEPTH));
    let written: Value = serde_json::from_str(&line(&message)).unwrap();
    for member in ["id", "method", "params", "result", "error"] {
        let is_carried = member != "params" || matches!(message, Message::Request(_));
        if is_carried && !sent[member].is_null() {
            assert_eq!(written[member], sent[member]);
        }
    }
    if let Message::Request(request) = &message {
        let rebuilt = raw(&Object::of(&request.params).unwrap());
        assert_eq!(serde_json::from_str::<Value>(rebuilt.get()).unwrap(), written["params"]);
    }
}

fn line(message: &Message) -> String {
    match message {
        Message::Request(sent) => request_line(sent.id.as_deref(), &sent.method, &sent.params),
        Message::Response(response) => response.line(),
    }
}

/// Sets the members as they were written beside those that an ordinary parser keeps.
fn has_one_reading(written: &RawValue, parsed: &Value, depth: u32) -> bool {
    match parsed {
        Value::Array(items) => {
            let written: Vec<&RawValue> = serde_json::from_str(written.get()).unwrap();
            let mut pairs = written.iter().zip(items);
            depth > 0 && pairs.all(|(written, item)| has_one_reading(written, item, depth - 1))
        }
        Value::Object(members) => {
            let written = Object::of(written).unwrap();
            let fold =
                |key: &str| key.replace('ſ', "s").replace('\u{212a}', "k").to_ascii_lowercase();
            let keys: HashSet<_> = members.keys().map(|key| fold(key)).collect();
            depth > 0
                && keys.len() == written.members().count()
                && written
                    .members()
                    .all(|(key, value)| has_one_reading(value, &members[key], depth - 1))
        }
        _ => true,
    }
}
