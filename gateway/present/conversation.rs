//! The formats of model APIs: OpenAI's Chat Completions and Responses, Anthropic's Messages,
//! and Gemini's generateContent.

use std::borrow::Cow;

use super::sections::{ContentSection, fields, named_fields};
use crate::base::json::{Document, Kind, Value};
use crate::model::Tokens;

/// Further messages are joined to the last, as they were sent.
const MAX_SECTIONS: usize = 20_000;

/// The value at a path such as `/result/content`.
fn find<'a>(json: Value<'a>, pointer: &str) -> Option<Value<'a>> {
    pointer.split('/').skip(1).try_fold(json, Value::get)
}

fn text<'a>(json: Value<'a>, pointer: &str) -> Option<Cow<'a, str>> {
    find(json, pointer)?.as_str()
}

fn list<'a>(json: Value<'a>, pointer: &str) -> impl Iterator<Item = Value<'a>> + use<'a> {
    find(json, pointer).unwrap_or(Value::NULL).elements()
}

/// The members that are not `shown` elsewhere. Of a repeated name, only the last is shown there.
fn add_other_fields(json: Value, shown: &[&str], out: &mut Vec<ContentSection>) {
    let shown = Vec::from_iter(shown.iter().filter_map(|name| json.get(name)));
    let is_shown = |value: Value| shown.iter().any(|it| std::ptr::eq(it.text(), value.text()));
    let others = json.members().filter(|(_, value)| !is_shown(*value) && !value.is_null());
    let text = named_fields(others.map(|(name, value)| (name.to_text(), value)));
    out.extend((!text.is_empty()).then(|| ContentSection::new("other fields", text)));
}

/// A request to a model. What precedes the model's last turn is marked as earlier.
pub fn prompt(json: Value) -> Option<Vec<ContentSection>> {
    // Gemini's model is in the path.
    let gemini =
        json.get("contents").filter(|all| all.elements().any(|it| it.get("parts").is_some()));
    let model = text(json, "/model").or(gemini.map(|_| "Gemini".into()))?;
    let names = ["contents", "messages", "input"].into_iter().skip(gemini.is_none().into());
    let (list_name, turns) = names.into_iter().find_map(|name| Some((name, json.get(name)?)))?;
    let systems = ["system", "instructions", "systemInstruction"];
    let mut out = Vec::new();
    add_other_fields(json, &[&systems[..], &[list_name, "model", "tools"]].concat(), &mut out);
    out.extend(json.get("tools").map(|tools| ContentSection::new("tools", fields(tools))));
    for system in systems.into_iter().filter_map(|name| json.get(name)) {
        add_message("system", system, &mut out);
    }
    let single = (turns.kind() != Kind::List).then_some(turns);
    for turn in turns.elements().chain(single) {
        add_message("user", turn, &mut out);
        if matches!(text(turn, "/role").as_deref(), Some("assistant" | "model"))
            || matches!(text(turn, "/type").as_deref(), Some("function_call" | "custom_tool_call"))
        {
            out.iter_mut().rev().take_while(|p| !p.earlier).for_each(|p| p.earlier = true);
        }
    }
    let name = |tool| text(tool, "/name").or(text(tool, "/function/name")).or(text(tool, "/type"));
    let declared =
        list(json, "/tools").flat_map(|tool| list(tool, "/functionDeclarations").chain([tool]));
    let tools: Vec<_> = declared.filter_map(name).collect();
    let offer =
        if tools.is_empty() { String::new() } else { format!(", with {}", tools.join(", ")) };
    out.insert(0, ContentSection::new("model", format!("{model}{offer}")));
    Some(out)
}

/// A model's reply, or an MCP tool's result.
pub fn reply(json: Value) -> Option<Vec<ContentSection>> {
    let mut out = Vec::new();
    if let Some(blocks) = find(json, "/result/content").filter(|_| json.get("jsonrpc").is_some()) {
        add_message("result", blocks, &mut out);
        let structured = find(json, "/result/structuredContent").map(fields);
        let repeats =
            |all: &String| out.iter().any(|p| all.strip_suffix(&p.text) == Some("content: "));
        let structured = structured.filter(|all| !repeats(all));
        out.extend(structured.map(|all| ContentSection::new("structured result", all)));
        return Some(out);
    }
    match (text(json, "/object").as_deref(), text(json, "/type").as_deref()) {
        (Some("chat.completion"), _) => {
            let messages = list(json, "/choices").filter_map(|choice| choice.get("message"));
            messages.for_each(|message| add_message("assistant", message, &mut out));
        }
        (Some("response"), _) => add_message("assistant", json.get("output")?, &mut out),
        (_, Some("message")) => add_message("assistant", json.get("content")?, &mut out),
        _ => {
            let candidates =
                json.get("candidates").filter(|_| json.get("usageMetadata").is_some())?;
            let contents = candidates.elements().filter_map(|it| it.get("content"));
            contents.for_each(|content| add_message("assistant", content, &mut out));
        }
    }
    let tokens = Tokens::in_reply(json.text().as_bytes(), &[]);
    let tokens = tokens.map(|Tokens { input, output }| format!("{input} in, {output} out"));
    out.extend(tokens.map(|text| ContentSection::new("tokens", text)));
    let error = json.get("error").filter(|error| !error.is_null());
    out.extend(error.map(|error| ContentSection::new("error", fields(error))));
    Some(out)
}

/// Adds a message, a block of one or a list of either. What it does not know, it shows as fields.
fn add_message(role: &str, json: Value, out: &mut Vec<ContentSection>) {
    let field = |name| json.get(name).unwrap_or(Value::NULL);
    // These only join a call to its result, or speak to the provider's cache.
    let plumbing = ["type", "id", "call_id", "tool_call_id", "tool_use_id", "cache_control"];
    let add_rest =
        |shown: &[&str], out: &mut _| add_other_fields(json, &[shown, &plumbing].concat(), out);
    match (json.kind(), text(json, "/type").as_deref()) {
        (Kind::Null, _) => {}
        _ if out.len() >= MAX_SECTIONS => {
            out.last_mut().into_iter().for_each(|last| last.text.extend(["\n", json.text()]));
        }
        (Kind::String, _) if json.text() == r#""""# => {}
        (Kind::String, _) => out.push(ContentSection::new(role, json.to_text())),
        (Kind::List, _) => json.elements().for_each(|part| add_message(role, part, out)),
        (_, Some("text" | "input_text" | "output_text" | "summary_text")) => {
            add_message(role, field("text"), out);
            add_rest(&["text", "annotations", "logprobs"], out);
        }
        (_, Some("thinking")) => add_message("thinking", field("thinking"), out),
        (_, Some("reasoning")) => add_message("thinking", field("summary"), out),
        (_, Some("tool_use" | "server_tool_use" | "custom_tool_call")) => {
            out.push(tool_call(json, field("input")))
        }
        (_, Some("function_call")) => out.push(tool_call(json, field("arguments"))),
        (_, Some("tool_result")) => {
            add_message("tool result", field("content"), out);
            add_rest(&["content"], out);
        }
        (_, Some("function_call_output" | "custom_tool_call_output")) => {
            add_message("tool result", field("output"), out);
            add_rest(&["output", "status"], out);
        }
        (_, Some(kind @ ("image" | "image_url" | "input_image" | "audio" | "input_audio"))) => {
            let url = text(json, "/image_url/url")
                .or(text(json, "/image_url"))
                .or(text(json, "/source/url"));
            let url = url.filter(|url| !url.starts_with("data:")).map(|url| format!(" at {url}"));
            out.push(ContentSection::new(role, format!("({kind}{})", url.unwrap_or_default())));
        }
        (_, None) if let Some(parts) = json.get("parts") => {
            let role =
                if text(json, "/role").as_deref() == Some("model") { "assistant" } else { role };
            parts.elements().for_each(|part| add_gemini_part(role, part, out));
        }
        (_, None | Some("message")) if let Some(role) = text(json, "/role") => {
            let role = if role == "tool" { "tool result" } else { &role };
            add_message("thinking", field("reasoning_content"), out);
            add_message(role, field("content"), out);
            add_message(role, field("refusal"), out);
            for call in list(json, "/tool_calls") {
                let call = call.get("function").unwrap_or(call);
                out.push(tool_call(call, call.get("arguments").unwrap_or(call)));
            }
            let shown = ["role", "reasoning_content", "content", "refusal", "tool_calls"];
            add_rest(&[&shown[..], &["status", "annotations"]].concat(), out);
        }
        _ => out.push(ContentSection::new(role, fields(json))),
    }
}

fn add_gemini_part(role: &str, part: Value, out: &mut Vec<ContentSection>) {
    if let Some(text) = part.get("text") {
        let is_thought = part.get("thought").is_some_and(|flag| flag.text() == "true");
        add_message(if is_thought { "thinking" } else { role }, text, out);
    } else if let Some(call) = part.get("functionCall") {
        out.push(tool_call(call, call.get("args").unwrap_or(Value::EMPTY_OBJECT)));
    } else if let Some(result) = find(part, "/functionResponse/response") {
        out.push(ContentSection::new("tool result", fields(result)));
    } else if let Some(kind) = text(part, "/inlineData/mimeType") {
        out.push(ContentSection::new(role, format!("({kind})")));
    } else {
        out.push(ContentSection::new(role, fields(part)));
    }
}

/// `arguments` are JSON, or text that holds JSON.
fn tool_call(call: Value, arguments: Value) -> ContentSection {
    let document = arguments.as_str().and_then(|text| Document::parse(text.into_owned()).ok());
    let parsed = document.as_ref().and_then(Document::shallow_root);
    let label = format!("calls {}", text(call, "/name").as_deref().unwrap_or("a tool"));
    ContentSection::new(label, fields(parsed.unwrap_or(arguments)))
}
