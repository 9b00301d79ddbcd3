//! An OpenAPI or Swagger file, read into nodes that know their place in it.

use miette::{Report, Result, bail, ensure, miette};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::base::config::FileError;
use crate::base::text;

pub const MAX_BYTES: usize = 256 << 20;
/// How many `$ref`s may lead to one another.
const MAX_REFERENCES: usize = 32;

pub struct Document {
    file: String,
    root: Value,
}

#[derive(Clone)]
pub struct Node<'d> {
    document: &'d Document,
    pub value: &'d Value,
    /// A JSON pointer, without its escapes.
    place: String,
}

impl Document {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let is_json = text.trim_start().starts_with('{');
        let root = if is_json { from_json(file, text) } else { from_yaml(file, text) }?;
        let document = Self { file: file.into(), root };
        let root = document.root();
        let version = ["openapi", "swagger"].into_iter().find_map(|key| root.value.get(key));
        let Some(version) = version.map(|it| it.as_str().map_or(it.to_string(), String::from))
        else {
            let help = "Give the file that describes the whole API, in JSON or YAML.";
            bail!(
                help = help,
                "{file} is not an OpenAPI document: it has no `openapi` or `swagger` at its top"
            );
        };
        ensure!(
            version.starts_with(['2', '3']),
            help = "Convert it to OpenAPI 3 or Swagger 2.",
            "{file} has the version {}",
            text::line(&version)
        );
        Ok(document)
    }

    pub fn root(&self) -> Node<'_> {
        Node { document: self, value: &self.root, place: "#".into() }
    }
}

fn from_json(file: &str, text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|error| {
        let before: usize =
            text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
        let at = text.floor_char_boundary(before + error.column().saturating_sub(1));
        // A document on one line is too long to show.
        match text
            .get(before..)
            .and_then(|rest| rest.lines().next())
            .is_some_and(|line| line.len() > 1000)
        {
            true => miette!("{file} is not valid JSON: {error}"),
            false => FileError::report(
                file,
                text,
                Some(at..at),
                error.to_string(),
                "Correct the JSON here.",
            ),
        }
    })
}

fn from_yaml(file: &str, text: &str) -> Result<Value> {
    // The limits on what aliases may expand to stay as they are.
    let budget = serde_saphyr::budget! {
        max_events: usize::MAX, max_nodes: MAX_BYTES / 4, max_total_scalar_bytes: MAX_BYTES, max_depth: 128,
    };
    let options =
        serde_saphyr::options! { budget: budget, strict_booleans: true, with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        miette!(
            "{file} is not valid YAML: {}",
            text::line(&error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
        )
    })
}

impl<'d> Node<'d> {
    pub fn mistake(&self, what: impl std::fmt::Display, help: &str) -> Report {
        let place = text::line(&self.place);
        miette!(
            help = help,
            "{}, at {place}: {}",
            self.document.file,
            text::line(&what.to_string())
        )
    }

    fn below(&self, name: &str, value: &'d Value) -> Self {
        Self {
            document: self.document,
            value,
            place: format!("{}/{}", self.place, name.trim_start_matches('/')),
        }
    }

    /// Null counts as absent.
    pub fn get(&self, name: &str) -> Option<Self> {
        self.value.get(name).filter(|value| !value.is_null()).map(|value| self.below(name, value))
    }

    /// YAML reads a name such as `404` as a number.
    pub fn to_text(&self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Number(_) | Value::Bool(_) => Ok(self.value.to_string()),
            _ => Err(self.mistake("this must be text", "Correct it.")),
        }
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.get(name).map(|node| node.to_text()).transpose()
    }

    /// Those of the object `name`, but for its `x-` extensions.
    pub fn members(&self, name: &str) -> Result<Vec<(&'d str, Self)>> {
        let Some(node) = self.get(name) else { return Ok(Vec::new()) };
        let members = node
            .value
            .as_object()
            .ok_or_else(|| node.mistake("this must be an object", "Correct it."))?;
        let members =
            members.iter().filter(|(name, value)| !name.starts_with("x-") && !value.is_null());
        Ok(members.map(|(name, value)| (name.as_str(), node.below(name, value))).collect())
    }

    /// Those of the list `name`.
    pub fn items(&self, name: &str) -> Result<Vec<Self>> {
        let Some(node) = self.get(name) else { return Ok(Vec::new()) };
        let items = node
            .value
            .as_array()
            .ok_or_else(|| node.mistake("this must be a list", "Correct it."))?;
        Ok(items.iter().enumerate().map(|(at, value)| node.below(&at.to_string(), value)).collect())
    }

    /// What it refers to, or itself. `None` if that is in another file, which is never read.
    pub fn resolved(&self) -> Result<Option<Self>> {
        let mut node = self.clone();
        for _ in 0..MAX_REFERENCES {
            let Some(target) = node.value.get("$ref").and_then(Value::as_str) else {
                return Ok(Some(node));
            };
            let Some(pointer) = target.strip_prefix('#') else { return Ok(None) };
            let value =
                self.document.root.pointer(&percent_decode_str(pointer).decode_utf8_lossy());
            let value = value.ok_or_else(|| {
                node.mistake(format!("{target} does not exist"), "Correct the `$ref`.")
            })?;
            node = Self { document: self.document, value, place: target.into() };
        }
        Err(self.mistake("this `$ref` leads back to itself", "Correct it."))
    }
}
