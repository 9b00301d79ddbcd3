//! The formats of model APIs: OpenAI's Chat Completions and Responses, and Anthropic's Messages.

use std::collections::BTreeMap;
use std::convert::Infallible;

use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};

use super::sections::{ContentSection, fields};

fn text<'a>(json: &'a Value, pointer: &str) -> Option<&'a str> {
    json.pointer(pointer)?.as_str()
}

fn list<'a>(json: &'a Value, pointer: &str) -> &'a [Value] {
    json.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// A request to a model. What precedes the model's last turn is marked as earlier.
pub fn prompt(json: &Value) -> Option<Vec<ContentSection>> {
    let (model, turns) = (text(json, "/model")?, json.get("messages").or(json.get("input"))?);
    let mut out = Vec::new();
    for system in ["system", "instructions"].into_iter().filter_map(|name| json.get(name)) {
        say("system", system, &mut out);
    }
    for turn in turns.as_array().map_or(std::slice::from_ref(turns), Vec::as_slice) {
        say("user", turn, &mut out);
        if text(turn, "/role") == Some("assistant") || text(turn, "/type") == Some("function_call")
        {
            out.iter_mut().rev().take_while(|p| !p.earlier).for_each(|p| p.earlier = true);
        }
    }
    let name = |tool| text(tool, "/name").or(text(tool, "/function/name")).or(text(tool, "/type"));
    let tools: Vec<_> = list(json, "/tools").iter().filter_map(name).collect();
    let offer =
        if tools.is_empty() { String::new() } else { format!(", with {}", tools.join(", ")) };
    out.insert(0, ContentSection::new("model", format!("{model}{offer}")));
    Some(out)
}

/// A model's reply, or an MCP tool's result.
pub fn reply(json: &Value) -> Option<Vec<ContentSection>> {
    let mut out = Vec::new();
    if let Some(blocks) = json.pointer("/result/content").filter(|_| json.get("jsonrpc").is_some())
    {
        say("result", blocks, &mut out);
        let structured = json.pointer("/result/structuredContent").map(fields);
        let repeats =
            |all: &String| out.iter().any(|p| all.strip_suffix(&p.text) == Some("content: "));
        let structured = structured.filter(|all| !repeats(all));
        out.extend(structured.map(|all| ContentSection::new("structured result", all)));
        return Some(out);
    }
    match (text(json, "/object"), text(json, "/type")) {
        (Some("chat.completion"), _) => {
            let messages = list(json, "/choices").iter().filter_map(|choice| choice.get("message"));
            messages.for_each(|message| say("assistant", message, &mut out));
        }
        (Some("response"), _) => say("assistant", json.get("output")?, &mut out),
        (_, Some("message")) => say("assistant", json.get("content")?, &mut out),
        _ => return None,
    }
    let count = |names: &[&str]| {
        let counts = names.iter().filter_map(|name| json.get("usage")?.get(name)?.as_u64());
        counts.reduce(u64::saturating_add)
    };
    // Anthropic counts cached input apart from the rest.
    let cached = ["cache_creation_input_tokens", "cache_read_input_tokens"];
    let input = count(&[&["prompt_tokens", "input_tokens"][..], &cached].concat());
    if let (Some(input), Some(output)) = (input, count(&["completion_tokens", "output_tokens"])) {
        out.push(ContentSection::new("tokens", format!("{input} in, {output} out")));
    }
    let error = json.get("error").filter(|error| !error.is_null());
    out.extend(error.map(|error| ContentSection::new("error", fields(error))));
    Some(out)
}

/// Adds a message, a block of one or a list of either. What it does not know, it shows as fields.
fn say(role: &str, json: &Value, out: &mut Vec<ContentSection>) {
    let field = |name| json.get(name).unwrap_or(&Value::Null);
    match (json, text(json, "/type")) {
        (Value::Null, _) => {}
        (Value::String(text), _) if text.is_empty() => {}
        (Value::String(text), _) => out.push(ContentSection::new(role, text)),
        (Value::Array(parts), _) => parts.iter().for_each(|part| say(role, part, out)),
        (_, Some("text" | "input_text" | "output_text" | "summary_text")) => {
            say(role, field("text"), out);
        }
        (_, Some("thinking")) => say("thinking", field("thinking"), out),
        (_, Some("reasoning")) => say("thinking", field("summary"), out),
        (_, Some("tool_use" | "server_tool_use")) => out.push(tool_call(json, field("input"))),
        (_, Some("function_call")) => out.push(tool_call(json, field("arguments"))),
        (_, Some("tool_result")) => say("tool result", field("content"), out),
        (_, Some("function_call_output")) => say("tool result", field("output"), out),
        (_, Some(kind @ ("image" | "image_url" | "input_image" | "audio" | "input_audio"))) => {
            out.push(ContentSection::new(role, format!("({kind})")));
        }
        (_, None | Some("message")) if let Some(role) = text(json, "/role") => {
            let role = if role == "tool" { "tool result" } else { role };
            say("thinking", field("reasoning_content"), out);
            say(role, field("content"), out);
            say(role, field("refusal"), out);
            for call in list(json, "/tool_calls") {
                let call = call.get("function").unwrap_or(call);
                out.push(tool_call(call, call.get("arguments").unwrap_or(call)));
            }
        }
        _ => out.push(ContentSection::new(role, fields(json))),
    }
}

/// `arguments` are JSON, or text that holds JSON.
fn tool_call(call: &Value, arguments: &Value) -> ContentSection {
    let parsed = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
    let label = format!("calls {}", text(call, "/name").unwrap_or("a tool"));
    ContentSection::new(label, fields(parsed.as_ref().unwrap_or(arguments)))
}

/// Puts a stream of events together as the reply that would have come in one piece.
pub fn assemble(stream: &[u8]) -> Option<Value> {
    let bytes = futures::stream::iter([Ok::<_, Infallible>(stream)]);
    let events = sse_stream::SseByteStream::new(bytes).collect::<Vec<_>>().now_or_never()?;
    let data = events.into_iter().filter_map(|event| serde_json::from_str(&event.ok()?.data?).ok());
    let events: Vec<Value> = data.collect();
    let mut whole = events.iter().find_map(|event| match text(event, "/type") {
        Some("message_start") => Some(message(&events)),
        Some("response.created") => Some(response(&events)),
        _ => (text(event, "/object") == Some("chat.completion.chunk")).then(|| chat(&events)),
    })?;
    if let Some(error) = events.iter().find_map(|event| event.get("error")) {
        whole.as_object_mut()?.insert("error".into(), error.clone());
    }
    Some(whole)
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
    let (mut blocks, mut usage) = (BTreeMap::new(), serde_json::Map::new());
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
