//! Pinned tools, and the check of a call's arguments against its pin.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use serde_json::Value;

use super::effects::destination_fields;
use super::instance::{InPlace, Instance};
use super::pins::{ServerPins, ToolPin};
use super::rule::{Field, RuleError};
use super::schema::{Mended, mend};
use super::summary::Template;
use crate::base::json::{self, Document, Kind};
use crate::base::text;
use crate::model::flow::{Audience, ResultKind};
use crate::model::{Call, Effect, McpCall};

#[derive(Default)]
pub(super) struct Tools(pub BTreeMap<String, Server>);

pub(super) struct Server {
    pub pins: ServerPins,
    pub tools: BTreeMap<String, Tool>,
}

pub(super) struct Tool {
    pub effect: Effect,
    pub destinations: Vec<Field>,
    pub changes: Vec<Field>,
    pub audience: Audience,
    pub result: BTreeSet<ResultKind>,
    pub summary: Option<Template>,
    /// The top-level arguments that its schema declares, each with its own schema.
    pub declared: BTreeMap<String, Value>,
    /// Whether its schema expressly allows arguments that it does not name.
    pub is_open: bool,
    pub schema: Value,
    /// Built at first use.
    checker: OnceLock<Checker>,
}

pub(super) struct Checker {
    /// `None` if nothing can be made of the schema. The server is then the judge of values.
    validator: Option<jsonschema::Validator<InPlace>>,
    /// The names that `patternProperties` allows, unless any name will do.
    patterns: Option<regex::RegexSet>,
    /// What of the schema is not checked.
    pub flaws: Vec<String>,
}

impl Tools {
    pub fn add(&mut self, server: &str, text: &str) -> Result<(), RuleError> {
        let pins: ServerPins = serde_json::from_str(text).map_err(|error| {
            let before = text.split_inclusive('\n').take(error.line().saturating_sub(1));
            let line = before.map(str::len).sum::<usize>();
            let at = text.floor_char_boundary(line + error.column().saturating_sub(1));
            let remedy =
                format!("Correct it, or delete the file and run `tollhouse tools pin {server}`.");
            RuleError { span: Some(at..at), ..RuleError::new(error.to_string(), remedy) }
        })?;
        let tools = pins.tools.iter().map(|(name, pin)| {
            let located = |mistake| RuleError { span: span_of(name, text), ..mistake };
            Ok((name.clone(), Tool::new(pin).map_err(located)?))
        });
        let tools = tools.collect::<Result<_, RuleError>>()?;
        self.0.insert(server.to_owned(), Server { pins, tools });
        Ok(())
    }

    pub fn get(&self, server: &str, name: &str) -> Option<&Tool> {
        self.0.get(server)?.tools.get(name)
    }

    pub fn of(&self, call: &Call) -> Option<&Tool> {
        let mcp = call.as_mcp()?;
        self.get(&mcp.server, mcp.action.tool()?)
    }

    /// Each tool under the id of its action.
    pub fn all(&self) -> impl Iterator<Item = (String, &Tool)> {
        self.0.iter().flat_map(|(server, pinned)| {
            pinned.tools.iter().map(move |(name, tool)| (format!("{server}/{name}"), tool))
        })
    }
}

/// Where a tool's pin starts in its file.
pub(super) fn span_of(tool: &str, text: &str) -> Option<std::ops::Range<usize>> {
    let key = format!("{}:", Value::from(tool));
    text.find(&key).map(|at| at..at + key.len() - 1)
}

/// The properties of a schema, and of those that it refers to or combines at its top level.
pub(super) fn declared(root: &Value, schema: &Value) -> BTreeMap<String, Value> {
    let mut declared = BTreeMap::new();
    let mut open = vec![schema];
    let mut followed = BTreeSet::new();
    while let Some(schema) = open.pop() {
        let properties = schema.get("properties").and_then(Value::as_object);
        declared
            .extend(properties.into_iter().flatten().map(|(name, of)| (name.clone(), of.clone())));
        for key in ["allOf", "anyOf", "oneOf"] {
            open.extend(schema.get(key).and_then(Value::as_array).into_iter().flatten());
        }
        open.extend(["then", "else"].into_iter().filter_map(|key| schema.get(key)));
        let pointer = schema.get("$ref").and_then(|target| target.as_str()?.strip_prefix('#'));
        open.extend(pointer.filter(|to| followed.insert(*to)).and_then(|to| root.pointer(to)));
    }
    declared
}

impl Tool {
    fn new(pin: &ToolPin) -> Result<Self, RuleError> {
        let schema = pin.definition.get("inputSchema").cloned().unwrap_or(Value::Bool(true));
        Ok(Self {
            effect: pin.effect,
            destinations: destination_fields(&pin.destinations)?,
            changes: destination_fields(&pin.changes)?,
            audience: pin.audience(),
            result: pin.result(),
            summary: pin.summary.as_ref().map(|text| Template::parse(text, &[])).transpose()?,
            declared: declared(&schema, &schema),
            is_open: allows_any_name(&schema) || schema.get("patternProperties").is_some(),
            schema,
            checker: OnceLock::new(),
        })
    }

    pub fn checker(&self) -> &Checker {
        self.checker.get_or_init(|| {
            let Mended { schema, mut flaws } = mend(&self.schema);
            // A `format` is advice, and servers take much that it does not.
            let options = jsonschema::options_for::<InPlace>().should_validate_formats(false);
            let validator = options.offline().build(&schema);
            let validator = validator.map_err(|error| flaws.push(format!("all of it ({error})")));
            let named = schema.get("patternProperties").and_then(Value::as_object);
            let patterns = regex::RegexSet::new(named.into_iter().flat_map(|all| all.keys()));
            let patterns = (!allows_any_name(&schema)).then(|| patterns.unwrap_or_default());
            Checker { validator: validator.ok(), patterns, flaws }
        })
    }

    /// Whether the call has an argument of which its pin can say nothing.
    pub fn has_undeclared(&self, call: &McpCall) -> bool {
        let is_undeclared =
            |(name, _): (json::Value, _)| !self.declared.contains_key(&*name.to_text());
        self.is_open && call.arguments().is_some_and(|all| all.members().any(is_undeclared))
    }

    fn takes(&self, name: &str) -> bool {
        if self.declared.contains_key(name) {
            return true;
        }
        let fits = self.checker().patterns.as_ref().is_none_or(|all| all.is_match(name));
        // Some servers would read `Amount` as `amount`.
        fits && !self.declared.keys().any(|known| json::same_but_for_case(known, name))
    }

    /// Says, for the agent, why these are not arguments of this tool.
    pub fn check(&self, call: &McpCall) -> Result<(), String> {
        let arguments = Document::from(call.arguments().unwrap_or(json::Value::EMPTY_OBJECT));
        let arguments = arguments
            .shallow_root()
            .ok_or("The arguments cannot be read: they are nested too deeply.")?;
        if arguments.kind() != Kind::Object {
            return Err("The arguments must be an object.".into());
        }
        let mut names = arguments.members().map(|(name, _)| name.to_text());
        if let Some(extra) = names.find(|name| !self.takes(name)) {
            let known: Vec<_> = self.declared.keys().collect();
            let extra = text::shorten(&extra, 60);
            return Err(format!(
                "The tool has no argument {extra:?}. Its arguments are {known:?}."
            ));
        }
        let Some(validator) = &self.checker().validator else { return Ok(()) };
        validator.validate(Instance(arguments)).map_err(|error| {
            let why = format!("arguments{}: {}", error.instance_path(), error.masked());
            format!("The call does not fit the tool's input schema: {}.", text::shorten(&why, 300))
        })
    }
}

fn allows_any_name(schema: &Value) -> bool {
    schema.get("additionalProperties").is_some_and(|others| *others == true || others.is_object())
}
