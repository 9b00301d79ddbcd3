//! Puts a model's streamed reply back together.

use std::collections::BTreeMap;
use std::convert::Infallible;

use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};

use crate::base::json::Document;

fn text<'a>(json: &'a Value, pointer: &str) -> Option<&'a str> {
    json.pointer(pointer)?.as_str()
}

fn list<'a>(json: &'a Value, pointer: &str) -> &'a [Value] {
    json.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Puts a stream of events together as the reply that would have come in one piece.
pub fn assemble(stream: &[u8]) -> Option<Value> {
    let bytes = futures::stream::iter([Ok::<_, Infallible>(stream)]);
    let events = sse_stream::SseByteStream::new(bytes).collect::<Vec<_>>().now_or_never()?;
    let data = events.into_iter().filter_map(|event| parse(&event.ok()?.data?));
    let events: Vec<Value> = data.collect();
    let mut whole = events.iter().find_map(|event| match text(event, "/type") {
        Some("message_start") => Some(message(&events)),
        Some("response.created") => Some(response(&events)),
        _ if event.get("candidates").is_some() => Some(gemini(&events)),
        _ => (text(event, "/object") == Some("chat.completion.chunk")).then(|| chat(&events)),
    })?;
    if let Some(error) = events.iter().find_map(|event| event.get("error")) {
        whole.as_object_mut()?.insert("error".into(), error.clone());
    }
    Some(whole)
}

/// Gemini gives a call's arguments as JSON. They are kept as text, so that numbers keep their digits.
fn parse(event: &str) -> Option<Value> {
    let mut parsed: Value = serde_json::from_str(event).ok()?;
    if parsed.get("candidates").is_none() {
        return Some(parsed);
    }
    let document = Document::parse(event).ok()?;
    for (candidate, sent) in document.shallow_root()?.get("candidates")?.elements().enumerate() {
        let parts = sent.get("content").and_then(|content| content.get("parts"));
        for (part, sent) in parts.into_iter().flat_map(|parts| parts.elements()).enumerate() {
            let place = format!("/candidates/{candidate}/content/parts/{part}/functionCall/args");
            let sent = sent.get("functionCall").and_then(|call| call.get("args"));
            if let Some((arguments, sent)) = parsed.pointer_mut(&place).zip(sent) {
                *arguments = sent.text().into();
            }
        }
    }
    Some(parsed)
}

fn index(json: &Value, name: &str) -> u64 {
    json.get(name).and_then(Value::as_u64).unwrap_or_default()
}

/// Adds more text to a field of a block.
fn extend(block: &mut Value, name: &str, more: Option<&str>) {
    let (Some(block), Some(more)) = (block.as_object_mut(), more) else { return };
    match block.entry(name).or_insert(Value::Null) {
        Value::String(text) => text.push_str(more),
        other => *other = more.into(),
    }
}

fn chat(events: &[Value]) -> Value {
    // By choice: its reasoning, its text, and then its tool calls.
    let mut blocks = BTreeMap::<(u64, u64), Value>::new();
    for choice in events.iter().flat_map(|event| list(event, "/choices")) {
        let mut add = |place, kind, name, more: Option<&str>| {
            let block = blocks.entry((index(choice, "index"), place));
            extend(block.or_insert_with(|| json!({ "type": kind })), name, more);
        };
        add(0, "thinking", "thinking", text(choice, "/delta/reasoning_content"));
        add(1, "text", "text", text(choice, "/delta/content").or(text(choice, "/delta/refusal")));
        for call in list(choice, "/delta/tool_calls") {
            let place = index(call, "index").saturating_add(2);
            add(place, "function_call", "name", text(call, "/function/name"));
            add(place, "function_call", "arguments", text(call, "/function/arguments"));
        }
    }
    let usage = events.iter().filter_map(|event| event.get("usage")).rfind(|u| !u.is_null());
    json!({ "type": "message", "content": Vec::from_iter(blocks.values()), "usage": usage })
}

fn message(events: &[Value]) -> Value {
    let mut blocks = BTreeMap::new();
    let mut usage = serde_json::Map::new();
    for event in events {
        let counts = event.get("usage").or(event.pointer("/message/usage"));
        let counts = counts.and_then(Value::as_object).into_iter().flatten();
        usage.extend(counts.filter(|(_, n)| !n.is_null()).map(|(k, n)| (k.clone(), n.clone())));
        if let Some(block) = event.get("content_block") {
            blocks.insert(index(event, "index"), block.clone());
        } else if let Some(block) = blocks.get_mut(&index(event, "index")) {
            extend(block, "text", text(event, "/delta/text"));
            extend(block, "thinking", text(event, "/delta/thinking"));
            extend(block, "input", text(event, "/delta/partial_json"));
        }
    }
    json!({ "type": "message", "content": Vec::from_iter(blocks.values()), "usage": usage })
}

/// The last event holds the whole response, unless the stream was cut.
fn response(events: &[Value]) -> Value {
    let last = events.last().and_then(|event| event.get("response"));
    if let Some(whole) = last.filter(|response| !list(response, "/output").is_empty()) {
        return whole.clone();
    }
    let mut items = BTreeMap::new();
    for event in events {
        let place = index(event, "output_index");
        match (text(event, "/type"), event.get("item"), items.get_mut(&place)) {
            (_, Some(item), _) => drop(items.insert(place, item.clone())),
            (Some("response.output_text.delta"), _, Some(item)) => {
                extend(item, "content", text(event, "/delta"));
            }
            (Some("response.function_call_arguments.delta"), _, Some(item)) => {
                extend(item, "arguments", text(event, "/delta"));
            }
            _ => {}
        }
    }
    let usage = last.and_then(|response| response.get("usage"));
    json!({ "object": "response", "output": Vec::from_iter(items.values()), "usage": usage })
}

/// Each event has the next parts, and the counts so far.
fn gemini(events: &[Value]) -> Value {
    let mut parts = Vec::<Value>::new();
    let candidates = events.iter().flat_map(|event| list(event, "/candidates"));
    for part in candidates.flat_map(|candidate| list(candidate, "/content/parts")) {
        let more = text(part, "/text");
        let goes_on = |last: &&mut Value| {
            more.is_some()
                && last.get("text").is_some()
                && last.get("thought") == part.get("thought")
        };
        match parts.last_mut().filter(goes_on) {
            Some(last) => extend(last, "text", more),
            None => parts.push(part.clone()),
        }
    }
    let usage = events.iter().rev().find_map(|event| event.get("usageMetadata"));
    json!({ "candidates": [{ "content": { "role": "model", "parts": parts } }], "usageMetadata": usage })
}
