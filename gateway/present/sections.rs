//! A record's content laid out for reading and searching.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use percent_encoding::percent_decode_str;

use super::{conversation, evidence, reassemble, run};
use crate::audit::Reader;
use crate::base::json::{Document, Kind, Value};
use crate::base::text::escape_bytes;
use crate::model::Decided;
use crate::model::call::{MAX_DECODED, Reading};
use crate::model::{Call, Captured, Content, Record};
use crate::policy::Rules;

/// Past about this many bytes of fields, JSON whose names would outweigh its values is shown as it is.
const MAX_REPEATED_NAMES: usize = 1 << 20;

/// One labelled piece of content. Both parts may hold an agent's text.
#[derive(Debug, PartialEq, Eq)]
pub struct ContentSection {
    pub label: String,
    pub text: String,
    /// In a prompt, it comes no later than the model's last turn. It has usually been sent before.
    pub earlier: bool,
}

/// A body, or as much of it as was kept.
struct StoredBody<'a> {
    label: &'static str,
    headers: Option<&'a HeaderMap>,
    sent: Bytes,
    reading: Arc<Reading>,
    captured: Option<&'a Captured>,
}

impl ContentSection {
    pub fn new(label: impl Into<String>, text: impl Into<String>) -> Self {
        Self { label: label.into(), text: text.into(), earlier: false }
    }
}

impl<'a> StoredBody<'a> {
    fn new(label: &'static str, headers: Option<&'a HeaderMap>, sent: Bytes) -> Self {
        let reading = Reading::new(headers.unwrap_or(&HeaderMap::new()), &sent, MAX_DECODED);
        Self { label, headers, sent, reading: Arc::new(reading), captured: None }
    }

    fn captured(label: &'static str, headers: Option<&'a HeaderMap>, body: &'a Captured) -> Self {
        Self { captured: Some(body), ..Self::new(label, headers, body.kept.0.clone()) }
    }

    fn of_call(call: &'a Call) -> Option<Self> {
        match call {
            Call::Http(http) => Some(Self {
                label: if http.body.is_streamed() { "start of the request" } else { "request" },
                headers: Some(&http.headers),
                sent: http.body.bytes().clone(),
                reading: http.read_body(MAX_DECODED),
                captured: None,
            }),
            Call::Mcp(mcp) => {
                Some(Self::new("arguments", None, mcp.arguments()?.text().to_owned().into()))
            }
            Call::Tunnel(_) => None,
        }
    }

    fn all(content: &'a Content) -> Vec<Self> {
        match content {
            Content::Text(text) => vec![Self::new("note", None, text.clone().into())],
            Content::Held(held) => vec![Self::new("note", None, held.summary.clone().into())],
            Content::Run(_) | Content::Files(_) | Content::Account(_) | Content::Evidence(_) => {
                Vec::new()
            }
            Content::Call { call, .. } => Vec::from_iter(Self::of_call(call)),
            Content::Outcome(outcome) => {
                let sent = outcome.sent.iter().map(|sent| Self::captured("request", None, sent));
                let reply = outcome.reply.iter();
                sent.chain(reply.map(|r| Self::captured("reply", Some(&r.headers), &r.body)))
                    .collect()
            }
        }
    }

    fn decoded(&self) -> &[u8] {
        self.reading.whole(MAX_DECODED).unwrap_or(&self.sent)
    }

    fn json(&self) -> Option<Value<'_>> {
        self.reading.whole(MAX_DECODED).ok()?;
        self.reading.json().ok()?.shallow_root()
    }

    /// Unless it `may_be_prompt`, a request is only its fields, whatever they look like.
    fn sections(&self, may_be_prompt: bool) -> Vec<ContentSection> {
        let bytes = self.decoded();
        let json = self.json();
        let conversation = match (json, self.label) {
            (Some(json), "reply") => conversation::reply(json),
            (Some(json), _) if may_be_prompt => conversation::prompt(json),
            (None, "reply") => reassemble::assemble(bytes)
                .and_then(|whole| Document::parse(whole.to_string()).ok())
                .and_then(|whole| conversation::reply(whole.shallow_root()?)),
            _ => None,
        };
        let text = match (json, bytes.utf8_chunks().next()) {
            _ if conversation.is_some() => None,
            (Some(json), _) if self.label != "note" => Some(fields(json)),
            // A cut may fall inside a character.
            (_, Some(start)) if bytes.len() - start.valid().len() < 4 => Some(start.valid().into()),
            (_, Some(_)) => Some(format!("({} bytes that are not text)", bytes.len())),
            (_, None) => None,
        };
        let mut sections = conversation.unwrap_or_default();
        sections.extend(text.map(|text| ContentSection::new(self.label, text)));
        sections.extend(self.cut());
        sections
    }

    fn cut(&self) -> Option<ContentSection> {
        let body = self.captured.filter(|body| !body.is_whole())?;
        let (kept, length, hash) = (self.sent.len(), body.length, body.hash());
        let text = format!("{kept} of {length} bytes were kept. BLAKE3 of all: {hash}");
        Some(ContentSection::new(format!("{} cut", self.label), text))
    }
}

/// Prompts, replies, arguments and results, with streamed model replies put back together.
pub fn passages(content: &Content) -> Vec<ContentSection> {
    match content {
        Content::Run(started) => run::start_sections(started),
        Content::Files(files) => run::file_sections(files),
        Content::Account(account) => run::account_sections(account),
        Content::Evidence(found) => {
            vec![ContentSection::new("evidence", evidence::lines(found).join("\n"))]
        }
        _ => StoredBody::all(content).iter().flat_map(|body| body.sections(true)).collect(),
    }
}

/// The part of a call's or an outcome's [`passages`] that the agent sent.
pub fn request(content: &Content, may_be_prompt: bool) -> Vec<ContentSection> {
    let sent = StoredBody::all(content).into_iter().filter(|body| body.label != "reply");
    sent.flat_map(|body| body.sections(may_be_prompt)).collect()
}

/// The rest of them.
pub fn reply(content: &Content) -> Vec<ContentSection> {
    let replies = StoredBody::all(content).into_iter().filter(|body| body.label == "reply");
    replies.flat_map(|body| body.sections(false)).collect()
}

/// A call or its outcome as it was sent, apart from compression.
pub fn raw(content: &Content) -> Option<String> {
    let outcome = match content {
        Content::Call { call, .. } => return Some(call.transcript()),
        Content::Outcome(outcome) => outcome,
        _ => return None,
    };
    let mut text = String::new();
    for body in StoredBody::all(content) {
        let _ = match outcome.reply.as_ref().filter(|_| body.label == "reply") {
            Some(reply) => writeln!(text, "Status {}", reply.status),
            None => writeln!(text, "The request's body"),
        };
        for (name, value) in body.headers.into_iter().flatten() {
            let _ = writeln!(text, "{name}: {}", escape_bytes(value.as_bytes()));
        }
        let _ = writeln!(text, "\n{}\n", escape_bytes(body.decoded()));
        text.extend(body.cut().map(|cut| cut.text + "\n\n"));
    }
    Some(text)
}

/// JSON as one `path: value` a line, so that text in it reads as text and numbers keep their digits.
pub(super) fn fields(json: Value) -> String {
    named_fields([(Cow::from(""), json)])
}

/// The same for some members of an object.
pub(super) fn named_fields<'a>(all: impl IntoIterator<Item = (Cow<'a, str>, Value<'a>)>) -> String {
    fn walk(json: Value, path: &str, out: &mut String) {
        let separator = |mark| if path.is_empty() { "" } else { mark };
        // A long name above many values would otherwise be repeated for each.
        let values = json.members().count() + json.elements().count();
        let room = json.text().len() + MAX_REPEATED_NAMES.saturating_sub(out.len());
        let is_short = path.len() < 200 && path.len() * values <= room;
        let holds_text = |element: Value| matches!(element.kind(), Kind::Object | Kind::String);
        if is_short && json.members().next().is_some() {
            for (key, value) in json.members() {
                walk(value, &format!("{path}{}{}", separator("."), key.to_text()), out);
            }
        } else if is_short && json.elements().any(holds_text) {
            for (index, element) in json.elements().enumerate() {
                walk(element, &format!("{path}[{index}]"), out);
            }
        } else if json.text().contains('"') {
            // A value's later lines are set in, so that none passes for another field.
            let text = json.to_text().replace('\n', &format!("\n{}", separator("  ")));
            let _ = writeln!(out, "{path}{}{text}", separator(": "));
        } else {
            let compact: String = json.text().split_ascii_whitespace().collect();
            let _ = writeln!(out, "{path}{}{compact}", separator(": "));
        }
    }
    let mut out = String::new();
    all.into_iter().for_each(|(name, json)| walk(json, &name, &mut out));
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
        Content::Call { actor, call, .. } => {
            actor.claims.get("task").and_then(|task| task.as_str()).is_some_and(holds)
                || as_form(&call.headline())
                || call.as_mcp().is_some_and(|mcp| holds(mcp.params.get()))
        }
        Content::Outcome(outcome) => outcome.detail.as_deref().is_some_and(holds),
        Content::Text(_) | Content::Held(_) => false,
        Content::Evidence(_) | Content::Run(_) | Content::Files(_) | Content::Account(_) => {
            passages(content).iter().any(|section| holds(&section.text))
        }
    };
    let in_body = |kept: &StoredBody| {
        let bytes = kept.decoded();
        let mut headers = kept.headers.into_iter().flat_map(HeaderMap::values);
        as_form(&String::from_utf8_lossy(bytes))
            || headers.any(|value| holds(&String::from_utf8_lossy(value.as_bytes())))
            || kept.json().is_some_and(|json| holds(&fields(json)))
            || kept.sections(true).iter().any(|section| holds(&section.text))
    };
    in_head || StoredBody::all(content).iter().any(in_body)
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
    Ok(texts_of(&rules, decided))
}

pub(super) fn texts_of(rules: &Rules, decided: &Decided) -> Vec<ContentSection> {
    let text = |id: &String| Some(ContentSection::new(format!("rule {id}"), rules.rule_text(id)?));
    decided.rules.iter().filter_map(text).collect()
}
