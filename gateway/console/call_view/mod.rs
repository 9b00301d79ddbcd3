//! A call laid out for its kind. The layout only arranges: it drops nothing without saying so.

mod edit;
mod fields;

use std::collections::BTreeSet;

use askama::Template;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde_json::value::RawValue;
use similar::ChangeTag;

use super::show;
use crate::base::text;
use crate::model::call::git;
use crate::model::{Call, HttpCall, McpAction, McpCall};
use crate::present::lookalikes::{self, Glyph};
use crate::present::raw;
use edit::Edit;
use fields::{Field, Fields};

/// In characters, for one value and for all of them.
const LONGEST_VALUE: usize = 20_000;
const LONGEST_VALUES: usize = 200_000;
const MOST_REFS: usize = 500;

/// Any other header may change what a call does, as one that names an account would.
const ROUTINE_HEADERS: [&str; 8] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "user-agent",
];
const RECIPIENTS: [&str; 8] =
    ["to", "cc", "bcc", "recipient", "recipients", "channel", "channel_id", "personalizations"];
const WORDS: [&str; 6] = ["subject", "body", "text", "message", "content", "html"];

#[derive(Default, Template)]
#[template(path = "call_view.html")]
pub struct CallView {
    verb: String,
    /// The host or the server, which stands out.
    place: String,
    rest: String,
    warnings: Vec<String>,
    refs: Vec<git::Update>,
    sections: Vec<Section>,
    edits: Vec<Edit>,
    headers: Vec<Field>,
    /// What the page says about parts that it cannot show in full.
    cuts: BTreeSet<String>,
}

struct Section {
    title: &'static str,
    fields: Vec<Field>,
}

impl CallView {
    pub fn of(call: &Call) -> Self {
        let mut exhibit = Self { place: call.resource().into(), ..Self::default() };
        match call {
            Call::Http(http) => exhibit.http(http),
            Call::Mcp(mcp) => exhibit.mcp(mcp),
            Call::Tunnel(tunnel) => {
                (exhibit.verb, exhibit.rest) = ("TUNNEL".into(), format!(":{}", tunnel.port));
                exhibit.warn("The gateway cannot see what passes through a tunnel.");
            }
        }
        exhibit.shorten();
        exhibit.warn_of_disguises();
        exhibit
    }

    fn http(&mut self, call: &HttpCall) {
        self.verb = if call.websocket { "WEBSOCKET".into() } else { call.method.to_string() };
        self.place = format!("{}://{}", call.scheme.as_str(), call.authority());
        self.rest = call.path.raw().into();
        if call.host.as_str().split('.').any(|label| label.starts_with("xn--")) {
            self.warn("The host is an international name, which may imitate another.");
        }
        self.warn_of_secrets(&call.findings);
        if let Some(query) = &call.query {
            self.section("Query", Fields::of_form(query.as_bytes()));
        }
        let mut headers = Fields::default();
        for (name, value) in &call.headers {
            headers.text(name.to_string(), raw::escaped(value.as_bytes()).into());
        }
        self.headers = headers.list;
        match git::read(call) {
            Ok(Some(git)) if !git.commands.updates.is_empty() => self.push(git.commands),
            _ if call.body.bytes().is_empty() => {}
            _ => self.body(call),
        }
    }

    fn push(&mut self, commands: git::Commands) {
        let (mut refs, mut options) = (commands.updates, Fields::default());
        // Deletions lead, so that no flood of other refs hides one.
        refs.sort_by_key(|update| !update.deletes());
        self.leave_out(refs.len().saturating_sub(MOST_REFS), "refs");
        refs.truncate(MOST_REFS);
        self.refs = refs;
        commands.options.into_iter().for_each(|option| options.text("option".into(), option));
        self.section("Push options", options);
    }

    fn body(&mut self, call: &HttpCall) {
        let body = match raw::decoded(call) {
            Ok(body) => body,
            Err(why) => return self.warn(format!("{why} Only the raw request shows it.")),
        };
        let kind = call.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let kind = kind.and_then(|kind| kind.parse::<mime::Mime>().ok());
        let is_form = kind.is_some_and(|k| k.essence_str() == "application/x-www-form-urlencoded");
        let mut whole = Fields::default();
        match (serde_json::from_slice::<&RawValue>(&body), str::from_utf8(&body)) {
            (Ok(json), _) if !is_form => return self.arguments(Fields::of_json(json)),
            (Err(_), _) if is_form => return self.arguments(Fields::of_form(&body)),
            (_, Ok(text)) => whole.text(String::new(), text.into()),
            (_, Err(_)) => {
                let size = bytesize::ByteSize::b(body.len() as u64);
                self.warn(format!("The body is {size} of binary data, shown with escapes."));
                whole.text(String::new(), raw::escaped(&body).into());
            }
        }
        let is_coded = call.headers.contains_key(CONTENT_ENCODING);
        self.section(if is_coded { "Body, decoded" } else { "Body" }, whole);
    }

    fn mcp(&mut self, call: &McpCall) {
        self.warn_of_secrets(&call.findings);
        let (McpAction::Tool { name }, Some(arguments)) = (&call.action, call.arguments()) else {
            (self.verb, self.rest) = ("MCP".into(), format!(" {}", call.method));
            return self.arguments(Fields::of_json(&call.params));
        };
        (self.verb, self.rest) = ("TOOL".into(), format!("/{name}"));
        self.arguments(Fields::of_json(arguments));
        self.section(
            "Sent with the arguments",
            Fields::of_others(&call.params, &["name", "arguments"]),
        );
    }

    fn arguments(&mut self, mut fields: Fields) {
        let has = |names: &[&str]| fields.list.iter().any(|f| names.contains(&f.root().as_str()));
        if has(&RECIPIENTS) && has(&WORDS) {
            for (title, names) in [("Recipients", &RECIPIENTS[..]), ("Message", &WORDS)] {
                let taken = fields.list.extract_if(.., |f| names.contains(&f.root().as_str()));
                self.sections.push(Section { title, fields: taken.collect() });
            }
        }
        self.edits = edit::take(&mut fields.list);
        self.section("Arguments", fields);
    }

    fn section(&mut self, title: &'static str, fields: Fields) {
        self.leave_out(fields.left_out, "fields");
        if !fields.list.is_empty() {
            self.sections.push(Section { title, fields: fields.list });
        }
    }

    fn leave_out(&mut self, count: usize, what: &str) {
        if count > 0 {
            self.cuts.insert(format!("{} more {what} are not shown.", show::count(count)));
        }
    }

    fn shorten(&mut self) {
        let mut room = LONGEST_VALUES;
        for field in self.sections.iter_mut().flat_map(|section| &mut section.fields) {
            for part in [&mut field.key, &mut field.value] {
                let most = room.clamp(200, LONGEST_VALUE);
                if let std::borrow::Cow::Owned(short) = text::shorten(part, most) {
                    *part = short;
                    self.cuts.insert("Long values are cut where marked.".into());
                }
                room = room.saturating_sub(part.chars().count());
            }
        }
    }

    fn has_only_routine_headers(&self) -> bool {
        self.headers.iter().all(|header| ROUTINE_HEADERS.contains(&header.key.as_str()))
    }

    fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    fn warn_of_secrets(&mut self, findings: &BTreeSet<String>) {
        if !findings.is_empty() {
            let kinds = Vec::from_iter(findings.iter().map(String::as_str)).join(", ");
            self.warn(format!("The request seems to carry a secret: {kinds}."));
        }
    }

    fn warn_of_disguises(&mut self) {
        let fields = self.sections.iter().flat_map(|section| &section.fields).chain(&self.headers);
        let texts = fields
            .flat_map(|field| [&field.parent, &field.key, &field.value])
            .chain(self.edits.iter().flat_map(|edit| &edit.lines).map(|(_, line)| line))
            .chain(self.refs.iter().map(|update| &update.name))
            .chain([&self.rest]);
        let is_disguise = |glyph| match glyph {
            Glyph::Plain(_) | Glyph::Hidden('\n' | '\r' | '\t') => false,
            Glyph::Hidden(_) | Glyph::Lookalike(_) => true,
        };
        if texts.flat_map(|text| lookalikes::glyphs(text)).any(is_disguise) {
            self.warn("This call has invisible or look-alike characters. Each is marked below.");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_call_shows_its_edits_and_whatever_rides_beside_its_arguments() {
        let params = r#"{"name":"edit_file","task":{"ttl":5},
            "arguments":{"path":"/a","edits":[{"newText":"b\nc\n","oldText":"a\nc\n"}]}}"#;
        let exhibit = CallView::of(&Call::Mcp(McpCall {
            server: "files".into(),
            method: "tools/call".into(),
            action: McpAction::Tool { name: "edit_file".into() },
            params: RawValue::from_string(params.into()).unwrap(),
            findings: BTreeSet::new(),
        }));
        let names =
            exhibit.sections.iter().flat_map(|s| s.fields.iter().map(|f| (s.title, f.name())));
        let wanted = [("Arguments", "path".into()), ("Sent with the arguments", "task.ttl".into())];
        assert_eq!(Vec::from_iter(names), wanted);
        let lines = [(ChangeTag::Delete, "a"), (ChangeTag::Insert, "b"), (ChangeTag::Equal, "c")];
        assert_eq!(exhibit.edits[0].lines, lines.map(|(tag, line)| (tag, line.to_owned())));
    }
}
