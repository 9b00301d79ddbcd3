//! A record's content laid out for reading and searching.

use std::borrow::Cow;
use std::fmt::Write;

use http::HeaderMap;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::conversation;
use crate::audit::Reader;
use crate::model::{Body, Call, Captured, Content, Record};

/// The most that a compressed body is unpacked to.
const MOST_DECODED: usize = 64 << 20;

/// One labelled piece of content. Both parts may hold an agent's text.
#[derive(Debug, PartialEq, Eq)]
pub struct ContentSection {
    pub label: String,
    pub text: String,
    /// A part of a conversation that was sent before, and is here only because it was resent.
    pub earlier: bool,
}

/// A body, or as much of it as was kept.
struct Kept<'a> {
    label: &'static str,
    headers: Option<&'a HeaderMap>,
    bytes: &'a [u8],
    whole: Option<&'a Captured>,
}

impl ContentSection {
    pub(super) fn new(label: impl Into<String>, text: impl Into<String>) -> Self {
        Self { label: label.into(), text: text.into(), earlier: false }
    }
}

impl<'a> Kept<'a> {
    fn captured(label: &'static str, headers: Option<&'a HeaderMap>, body: &'a Captured) -> Self {
        Self { label, headers, bytes: &body.kept.0, whole: Some(body) }
    }

    fn all(content: &'a Content) -> Vec<Self> {
        let plain = |label, bytes| vec![Self { label, headers: None, bytes, whole: None }];
        match content {
            Content::Text(text) => plain("note", text.as_bytes()),
            Content::Call { call, .. } => match &**call {
                Call::Http(http) => {
                    let is_whole = matches!(http.body, Body::Whole(_));
                    let label = if is_whole { "request" } else { "start of the request" };
                    let (headers, bytes) = (Some(&http.headers), http.body.bytes());
                    vec![Self { label, headers, bytes, whole: None }]
                }
                Call::Mcp(mcp) => {
                    plain("arguments", mcp.arguments().map_or("", |json| json.get()).as_bytes())
                }
                Call::Tunnel(_) => Vec::new(),
            },
            Content::Outcome(outcome) => {
                let sent = outcome.sent.iter().map(|sent| Self::captured("request", None, sent));
                let reply = outcome.reply.iter();
                sent.chain(reply.map(|r| Self::captured("reply", Some(&r.headers), &r.body)))
                    .collect()
            }
        }
    }

    fn decoded(&self) -> Cow<'a, [u8]> {
        let decoded = self.headers.map(|h| crate::policy::decoded(h, self.bytes, MOST_DECODED));
        decoded.and_then(Result::ok).unwrap_or(self.bytes.into())
    }

    fn passages(&self) -> Vec<ContentSection> {
        let bytes = self.decoded();
        let json = serde_json::from_slice::<Value>(&bytes).ok();
        let spoken = match (&json, self.label) {
            (Some(json), "reply") => conversation::reply(json),
            (Some(json), _) => conversation::prompt(json),
            (None, "reply") => {
                conversation::assemble(&bytes).and_then(|json| conversation::reply(&json))
            }
            (None, _) => None,
        };
        let text = match (&json, bytes.utf8_chunks().next()) {
            _ if spoken.is_some() => None,
            (Some(json), _) if self.label != "note" => Some(fields(json)),
            // A cut may fall inside a character.
            (_, Some(start)) if bytes.len() - start.valid().len() < 4 => Some(start.valid().into()),
            (_, Some(_)) => Some(format!("({} bytes that are not text)", bytes.len())),
            (_, None) => None,
        };
        let mut passages = spoken.unwrap_or_default();
        passages.extend(text.map(|text| ContentSection::new(self.label, text)));
        if let Some(body) = self.whole.filter(|body| !body.is_whole()) {
            let (kept, length, hash) = (self.bytes.len(), body.length, body.hash());
            let text = format!("{kept} of {length} bytes were kept. BLAKE3 of all: {hash}");
            passages.push(ContentSection::new(format!("{} cut", self.label), text));
        }
        passages
    }
}

/// Prompts, replies, arguments and results, with streamed model replies put back together.
pub fn passages(content: &Content) -> Vec<ContentSection> {
    Kept::all(content).iter().flat_map(Kept::passages).collect()
}

/// JSON as one `path: value` a line, so that text in it reads as text.
pub(super) fn fields(json: &Value) -> String {
    fn walk(json: &Value, path: &str, out: &mut String) {
        let (dot, colon) = if path.is_empty() { ("", "") } else { (".", ": ") };
        // A long name above many values would otherwise be repeated for each.
        let short = path.len() < 200;
        let _ = match json {
            Value::Object(fields) if short && !fields.is_empty() => {
                return fields.iter().for_each(|(k, v)| walk(v, &format!("{path}{dot}{k}"), out));
            }
            Value::Array(all) if short && all.iter().any(|v| v.is_object() || v.is_string()) => {
                return (0..).zip(all).for_each(|(n, v)| walk(v, &format!("{path}[{n}]"), out));
            }
            Value::String(text) => writeln!(out, "{path}{colon}{text}"),
            other => writeln!(out, "{path}{colon}{other}"),
        };
    }
    let mut out = String::new();
    walk(json, "", &mut out);
    out.pop();
    out
}

/// Whether the content holds `wanted`, as sent or once its escapes and encodings are undone.
pub fn mentions(content: &Content, wanted: &str) -> bool {
    let wanted = wanted.to_lowercase();
    let holds = |text: &str| text.to_lowercase().contains(&wanted);
    let as_form = |text: &str| {
        holds(text) || holds(&percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy())
    };
    let in_head = match content {
        Content::Call { call, .. } => match &**call {
            Call::Mcp(mcp) => holds(mcp.params.get()) || holds(&call.headline()),
            _ => as_form(&call.headline()),
        },
        Content::Outcome(outcome) => outcome.detail.as_deref().is_some_and(holds),
        Content::Text(_) => false,
    };
    let in_body = |kept: &Kept| {
        let bytes = kept.decoded();
        let mut headers = kept.headers.into_iter().flat_map(HeaderMap::values);
        as_form(&String::from_utf8_lossy(&bytes))
            || headers.any(|value| holds(&String::from_utf8_lossy(value.as_bytes())))
            || serde_json::from_slice(&bytes).is_ok_and(|json| holds(&fields(&json)))
            || kept.passages().iter().any(|passage| holds(&passage.text))
    };
    in_head || Kept::all(content).iter().any(in_body)
}

/// The text that a decision's rules had at that moment.
pub async fn rule_texts(
    reader: &mut Reader,
    record: &Record,
) -> miette::Result<Vec<ContentSection>> {
    let Some(decided) = record.event.decided().filter(|d| !d.rules.is_empty()) else {
        return Ok(Vec::new());
    };
    let rules = reader.rules(&decided.snapshot).await?;
    let text = |id: &String| Some(ContentSection::new(format!("rule {id}"), rules.rule_text(id)?));
    Ok(decided.rules.iter().filter_map(text).collect())
}
