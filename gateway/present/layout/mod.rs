//! A call laid out for its kind. The layout only arranges: it drops nothing without saying so.

mod fields;
mod mail;
mod notable;

use bytes::Bytes;
use std::collections::BTreeSet;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::lookalikes::has_disguise;
use crate::base::coding::Fault;
use crate::base::diff::{self, Row};
use crate::base::json::{Document, Value};
use crate::base::text::{self, thousands};
use crate::model::call::kubernetes::protobuf;
use crate::model::call::{Format, MAX_DECODED, aws, git, is_routine_header, overrides};
use crate::model::{Call, HttpCall, McpAction, McpCall};
use fields::{Chosen, Fields};
pub use fields::{Edit, Field};
pub use notable::{Addresses, Notable};

/// In characters, for one value and for all of them.
const MAX_VALUE_LENGTH: usize = 20_000;
const MAX_TOTAL_LENGTH: usize = 200_000;
const MAX_EDIT_BYTES: usize = 200_000;
const MAX_REFS: usize = 500;

const MESSAGE_FIELDS: [&str; 6] = ["subject", "body", "text", "message", "content", "html"];

#[derive(Default)]
pub struct CallLayout {
    pub verb: String,
    /// The host or the server, which stands out.
    pub place: String,
    pub rest: String,
    pub warnings: Vec<String>,
    pub refs: Vec<git::Update>,
    pub notable: Notable,
    pub sections: Vec<Section>,
    pub edits: Vec<Edit>,
    pub headers: Vec<Field>,
    /// What it says about parts that it cannot show in full.
    pub cuts: BTreeSet<String>,
}

pub struct Section {
    pub title: &'static str,
    pub fields: Vec<Field>,
}

impl CallLayout {
    pub fn of(call: &Call) -> Self {
        let mut all = Self { place: call.resource().into(), ..Self::default() };
        all.warn_of_secrets(call.findings());
        match call {
            Call::Http(http) => all.http(http),
            Call::Mcp(mcp) => all.mcp(mcp),
            Call::Tunnel(tunnel) => {
                all.verb = tunnel.action().to_uppercase();
                all.rest = format!(":{}", tunnel.port);
                let what = if tunnel.tcp { "this connection" } else { "a tunnel" };
                all.warn(format!("The gateway cannot see what passes through {what}."));
            }
        }
        all.shorten();
        all.warn_of_disguises();
        all
    }

    fn http(&mut self, call: &HttpCall) {
        self.verb = if call.websocket { "WEBSOCKET".into() } else { call.method.to_string() };
        self.place = format!("{}://{}", call.scheme.as_str(), call.authority());
        self.rest = call.path.raw().into();
        if call.host.as_str().split('.').any(|label| label.starts_with("xn--")) {
            self.warn("The host is an international name, which may imitate another.");
        }
        self.warn_of_overrides(call);
        if let Some(api) = &call.api {
            self.section(if call.aws().is_some() { "AWS" } else { "Kubernetes" }, |fields| {
                let accounts = call
                    .aws()
                    .into_iter()
                    .flat_map(|it| &it.accounts)
                    .map(|it| ("account", it.as_str()));
                for (name, value) in
                    api.members().into_iter().chain(accounts).filter(|(_, value)| !value.is_empty())
                {
                    let place = fields.root(name);
                    fields.add_text(&place, value);
                }
            });
        }
        if let Some(query) = &call.query {
            self.section("Query", |fields| fields.add_form(query.as_bytes()));
        }
        for (name, value) in &call.headers {
            let header =
                Field::plain(name.to_string(), text::escape_bytes(value.as_bytes()).into());
            self.notable
                .look_for_secrets(&fields::Place::default().member(&header.name), &header.value);
            self.headers.push(header);
        }
        match git::read(call) {
            Ok(Some(git)) if !git.commands.updates.is_empty() => self.push(git.commands),
            _ if call.body.bytes().is_empty() => {}
            _ => self.body(call),
        }
    }

    fn push(&mut self, commands: git::Commands) {
        self.refs = commands.updates;
        self.refs.sort_by_key(git::Update::rank);
        if self.refs.len() > MAX_REFS {
            self.cuts.insert(format!(
                "{} more refs are not shown.",
                thousands(self.refs.len() - MAX_REFS)
            ));
            self.refs.truncate(MAX_REFS);
        }
        self.section("Push options", |fields| {
            let place = fields.root("option");
            commands.options.iter().for_each(|option| fields.add_text(&place, option));
        });
    }

    fn body(&mut self, call: &HttpCall) {
        let reading = call.read_body(MAX_DECODED);
        let body = match reading.whole(MAX_DECODED) {
            Ok(body) => body,
            Err(Fault::AwsChunked) if call.aws().is_some() => reading.bytes(),
            Err(why) => {
                self.notable.has_opaque_part = true;
                return self.warn(format!("The body {why}. Only the raw request shows it."));
            }
        };
        match (call.content_type().format(), reading.json()) {
            (Some(Format::Form), Err(_)) => return self.arguments(|fields| fields.add_form(body)),
            (Some(Format::Form), Ok(_)) => {}
            (_, Ok(json)) => return self.arguments(|fields| fields.add_json(json.root(), &[])),
            (Some(Format::Multipart { boundary }), _) => {
                let mut has_parts = false;
                self.arguments(|fields| has_parts = mail::add_parts(fields, body, &boundary));
                if has_parts {
                    return;
                }
            }
            _ => {}
        }
        if let Some(json) =
            aws::cbor::body_as_json(call).and_then(|text| Document::parse(Bytes::from(text)).ok())
        {
            return self.arguments(|fields| fields.add_json(json.root(), &[]));
        }
        let mut is_object = None;
        self.section("Object", |fields| {
            is_object = protobuf::each_value(call, body, |name, value| {
                let place = fields.root(name);
                fields.add_text(&place, value);
            });
        });
        if is_object.is_some() {
            return;
        }
        if str::from_utf8(body).is_err() {
            let size = bytesize::ByteSize::b(body.len() as u64);
            self.notable.has_opaque_part = true;
            self.warn(format!("The body is {size} of binary data, shown with escapes."));
        }
        self.section(if reading.is_decompressed() { "Body, decoded" } else { "Body" }, |fields| {
            let whole = fields.root("");
            fields.add_text(&whole, &text::escape_bytes(body));
        });
    }

    fn mcp(&mut self, call: &McpCall) {
        let params = Value::of(&call.params);
        let (McpAction::Tool { name }, Some(arguments)) = (&call.action, call.arguments()) else {
            self.verb = "MCP".into();
            self.rest = format!(" {}", call.method);
            return self.arguments(|fields| fields.add_json(params, &[]));
        };
        self.verb = "TOOL".into();
        self.rest = format!("/{name}");
        self.arguments(|fields| fields.add_json(arguments, &[]));
        self.section("Sent with the arguments", |fields| {
            fields.add_json(params, &["name", "arguments"])
        });
    }

    /// What is said to the recipients comes before the rest.
    fn arguments(&mut self, add: impl FnOnce(&mut Fields)) {
        let mut fields = self.choose(add);
        if !self.notable.recipients.is_empty() {
            let is_message = |field: &mut Field| {
                let name = field.name.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
                MESSAGE_FIELDS.contains(&name.as_str())
            };
            let message = fields.extract_if(.., is_message).collect();
            self.add_section("Message", message);
        }
        self.add_section("Arguments", fields);
    }

    fn section(&mut self, title: &'static str, add: impl FnOnce(&mut Fields)) {
        let fields = self.choose(add);
        self.add_section(title, fields);
    }

    fn add_section(&mut self, title: &'static str, fields: Vec<Field>) {
        self.sections.extend((!fields.is_empty()).then_some(Section { title, fields }));
    }

    fn choose(&mut self, add: impl FnOnce(&mut Fields)) -> Vec<Field> {
        let mut all = Fields::new(&mut self.notable);
        add(&mut all);
        let Chosen { fields, edits, cut } = all.choose();
        self.edits.extend(edits);
        self.cuts.extend(cut);
        fields
    }

    fn shorten(&mut self) {
        let mut fields =
            Vec::from_iter(self.sections.iter_mut().flat_map(|section| &mut section.fields));
        // Short values stay whole, however long the others are.
        fields.sort_by_key(|field| field.value.len());
        let (mut remaining, count) = (MAX_TOTAL_LENGTH, fields.len());
        for (done, field) in fields.into_iter().enumerate() {
            let most = (remaining / (count - done)).clamp(200, MAX_VALUE_LENGTH);
            if let std::borrow::Cow::Owned(short) = text::shorten(&field.value, most) {
                field.value = short;
                self.cuts.insert("Long values are cut where marked.".into());
            }
            remaining = remaining.saturating_sub(field.value.chars().count());
        }
        diff::share_out(self.edits.iter_mut().map(|edit| &mut edit.diff), MAX_EDIT_BYTES);
        if self.edits.iter().any(|edit| edit.diff.left_out > 0) {
            self.cuts.insert("Long edits are cut where marked.".into());
        }
        if self.notable.recipients.iter().chain(&self.notable.mentioned).any(|it| it.left_out() > 0)
        {
            self.cuts.insert("Long lists of addresses are cut where marked.".into());
        }
    }

    pub fn has_only_routine_headers(&self) -> bool {
        // The layout of the body already shows what these say.
        let describes_body = |name| CONTENT_TYPE == name || CONTENT_ENCODING == name;
        let mut names = self.headers.iter().map(|header| header.name.as_str());
        names.all(|name| is_routine_header(name) || describes_body(name))
    }

    /// Such as "2 edits: 3 lines added, 1 removed".
    pub fn edit_totals(&self) -> String {
        let added: usize = self.edits.iter().map(|edit| edit.diff.added).sum();
        let removed: usize = self.edits.iter().map(|edit| edit.diff.removed).sum();
        format!(
            "{}: {}",
            text::count(self.edits.len(), "edit"),
            super::evidence::line_totals(added, removed)
        )
    }

    fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    fn warn_of_overrides(&mut self, call: &HttpCall) {
        let Ok(overrides) = overrides::read(call, MAX_DECODED) else { return };
        for method in overrides.methods {
            self.warn(format!("The request overrides its method, and may run as {method}."));
        }
        if overrides.may_hide_more {
            self.warn("The body may hide a method override, such as one to DELETE.");
        }
    }

    fn warn_of_secrets(&mut self, findings: &BTreeSet<String>) {
        if !findings.is_empty() {
            self.notable.wants_secrets = true;
            let kinds = Vec::from_iter(findings.iter().map(String::as_str)).join(", ");
            self.warn(format!("The request seems to carry a secret: {kinds}."));
        }
    }

    fn warn_of_disguises(&mut self) {
        let fields = self.sections.iter().flat_map(|section| &section.fields).chain(&self.headers);
        let lines = self.edits.iter().flat_map(|edit| &edit.diff.rows).filter_map(Row::line);
        let is_disguised = fields
            .flat_map(|field| [&field.name, &field.value])
            .chain(self.notable.texts())
            .chain(lines.map(|line| &line.text))
            .chain(self.refs.iter().map(|update| &update.name))
            .chain([&self.rest])
            .any(|text| has_disguise(text));
        if is_disguised {
            self.warn("This call has invisible or look-alike characters. Each is marked below.");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_encoded_mail_loses_no_text_and_gains_no_false_recipient() {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let mail = "To: <x@evil.test> <.corp.test>\nContent-Type: multipart/mixed; boundary=b\n\nbefore\n--b\n\nhello\n--b--\nafter\n";
        let params = serde_json::json!({ "name": "send", "arguments": { "raw": BASE64_STANDARD.encode(mail) } });
        let layout = CallLayout::of(&Call::Mcp(McpCall {
            server: "mail".into(),
            method: "tools/call".into(),
            action: McpAction::Tool { name: "send".into() },
            params: serde_json::value::to_raw_value(&params).unwrap(),
            findings: BTreeSet::new(),
        }));
        assert!(
            layout
                .sections
                .iter()
                .flat_map(|section| &section.fields)
                .any(|field| field.value == mail)
        );
        assert!(layout.notable.texts().any(|text| text == "<x@evil.test> <.corp.test>"));
    }

    #[test]
    fn a_tool_call_shows_its_edits_and_whatever_rides_beside_its_arguments() {
        let params = r#"{"name":"edit_file","task":{"ttl":5},
            "arguments":{"path":"/a","edits":[{"newText":"b\nc\n","oldText":"a\nc\n"}]}}"#;
        let layout = CallLayout::of(&Call::Mcp(McpCall {
            server: "files".into(),
            method: "tools/call".into(),
            action: McpAction::Tool { name: "edit_file".into() },
            params: serde_json::value::RawValue::from_string(params.into()).unwrap(),
            findings: BTreeSet::new(),
        }));
        let names =
            layout.sections.iter().flat_map(|s| s.fields.iter().map(|f| (s.title, &*f.name)));
        assert_eq!(
            Vec::from_iter(names),
            [("Arguments", "path"), ("Sent with the arguments", "task.ttl")]
        );
        assert_eq!(layout.edits[0].diff, diff::Diff::of("a\nc\n", "b\nc\n"));
        assert_eq!(layout.edit_totals(), "1 edit: 1 line added, 1 removed");
    }
}
