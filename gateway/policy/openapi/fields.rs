//! The fields of a request's body that say where it goes, and those that an approver should see.

use std::collections::BTreeSet;

use heck::ToSnakeCase;
use miette::Result;
use serde_json::Value;

use super::document::Node;

const DESTINATION_NAMES: [&str; 8] =
    ["to", "cc", "bcc", "recipient", "recipients", "channel", "webhook", "callback"];
const DESTINATION_ENDINGS: [&str; 7] =
    ["email", "emails", "email_address", "url", "urls", "uri", "phone_number"];
const DESTINATION_FORMATS: [&str; 4] = ["email", "idn-email", "uri", "url"];
/// A summary shows these, whether or not they are required.
const TELLING_NAMES: [&str; 6] = ["amount", "currency", "name", "title", "subject", "to"];
const SECRET_WORDS: [&str; 5] = ["password", "secret", "token", "key", "credential"];

const MAX_SHOWN: usize = 3;
const MAX_DESTINATIONS: usize = 12;
/// Objects within objects.
const MAX_DEPTH: usize = 2;
/// How many schemas are looked at for one body. They may refer to one another without end.
const MAX_SCHEMAS: usize = 400;

#[derive(Default)]
pub struct Body {
    /// As an effect's `destinations`.
    pub destinations: BTreeSet<String>,
    /// Top-level fields with single values, and whether each is required.
    pub shown: Vec<(String, bool)>,
    schemas: usize,
}

/// What a node refers to. One in another file is noted, and left out.
pub fn follow<'d>(node: &Node<'d>, notes: &mut BTreeSet<String>) -> Result<Option<Node<'d>>> {
    let resolved = node.resolved()?;
    let note = "Some schemas or parameters are in other files, which are never read. Their destinations are not known.";
    notes.extend(resolved.is_none().then(|| note.into()));
    Ok(resolved)
}

fn has_type(schema: &Value, wanted: &str) -> bool {
    schema["type"] == wanted
        || schema["type"].as_array().is_some_and(|all| all.iter().any(|it| it == wanted))
}

impl Body {
    pub fn read(
        operation: &Node,
        parameters: &[Node],
        notes: &mut BTreeSet<String>,
    ) -> Result<Self> {
        let mut body = Self::default();
        let described =
            operation.get("requestBody").map(|it| follow(&it, notes)).transpose()?.flatten();
        let contents = described.map(|it| it.members("content")).transpose()?.unwrap_or_default();
        let is_readable =
            |media: &str| media.contains("json") || media.contains("x-www-form-urlencoded");
        let schema = contents
            .iter()
            .find(|(media, _)| is_readable(media))
            .and_then(|(_, it)| it.get("schema"));
        // Swagger has the body among the parameters.
        let whole =
            parameters.iter().find(|it| it.value["in"] == "body").and_then(|it| it.get("schema"));
        if let Some(schema) = schema.or(whole) {
            body.add_object(&schema, "", notes)?;
        }
        let is_upload = parameters.iter().any(|it| it.value["type"] == "file");
        for field in parameters.iter().filter(|it| it.value["in"] == "formData" && !is_upload) {
            body.add_field(
                &field.text("name")?.unwrap_or_default(),
                field,
                field.value["required"] == true,
                "",
                notes,
            )?;
        }
        body.shown
            .sort_by_key(|(name, is_required)| (!TELLING_NAMES.contains(&&**name), !is_required));
        body.shown.truncate(MAX_SHOWN);
        Ok(body)
    }

    /// `above` is the path to it, with a dot at its end.
    fn add_object(
        &mut self,
        schema: &Node,
        above: &str,
        notes: &mut BTreeSet<String>,
    ) -> Result<()> {
        self.schemas += 1;
        let Some(schema) = follow(schema, notes)?.filter(|_| self.schemas < MAX_SCHEMAS) else {
            return Ok(());
        };
        for (name, field) in schema.members("properties")? {
            let is_required = schema.value["required"]
                .as_array()
                .is_some_and(|all| all.iter().any(|it| it == name));
            self.add_field(name, &field, is_required, above, notes)?;
        }
        for key in ["allOf", "anyOf", "oneOf"] {
            schema.items(key)?.iter().try_for_each(|part| self.add_object(part, above, notes))?;
        }
        Ok(())
    }

    fn add_field(
        &mut self,
        name: &str,
        schema: &Node,
        is_required: bool,
        above: &str,
        notes: &mut BTreeSet<String>,
    ) -> Result<()> {
        let is_plain =
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let Some(schema) =
            follow(schema, notes)?.filter(|it| is_plain && it.value["readOnly"] != true)
        else {
            return Ok(());
        };
        let items = schema.get("items").map(|items| follow(&items, notes)).transpose()?.flatten();
        let (each, words) = (items.as_ref().unwrap_or(&schema), name.to_snake_case());
        let is_destination = DESTINATION_NAMES.contains(&&*words)
            || DESTINATION_ENDINGS
                .iter()
                .any(|end| words == *end || words.ends_with(&format!("_{end}")))
            || DESTINATION_FORMATS.iter().any(|format| each.value["format"] == *format);
        if has_type(each.value, "string") {
            let has_room = self.destinations.len() < MAX_DESTINATIONS;
            self.destinations
                .extend((is_destination && has_room).then(|| format!("{above}{name}")));
        } else if above.matches('.').count() < MAX_DEPTH {
            self.add_object(
                each,
                &format!("{above}{name}{}.", if items.is_some() { "[]" } else { "" }),
                notes,
            )?;
        }
        let is_single =
            ["string", "integer", "number", "boolean"].iter().any(|ty| has_type(schema.value, ty));
        let is_secret = schema.value["format"] == "password"
            || SECRET_WORDS.iter().any(|word| words.contains(word));
        let is_new = self.shown.iter().all(|(known, _)| known != name);
        if above.is_empty()
            && is_single
            && is_new
            && !is_secret
            && (is_required || TELLING_NAMES.contains(&name))
        {
            self.shown.push((name.into(), is_required));
        }
        Ok(())
    }
}
