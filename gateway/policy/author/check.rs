//! `policy check`: mistakes that do not stop the rules from loading.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use miette::Result;
use serde_json::Value;

use crate::policy::compile::place;
use crate::policy::pins::file_name;
use crate::policy::rule::schema::{self, Fields};
use crate::policy::rule::{
    Field, Kind, PrincipalScope, Resource, Role, Rule, Source, Step, Type, suggest,
};
use crate::policy::snapshot::{self, FileKind};
use crate::policy::tools::{Tool, span_of};
use crate::policy::{Problem, Rules, Severity};

struct Checker<'a> {
    rules: &'a Rules,
    servers: &'a [&'a str],
    tools: BTreeMap<String, &'a Tool>,
    problems: Vec<Problem>,
}

impl Rules {
    /// `servers` are those in the config, and `approvers` the groups that somebody is in.
    pub fn check(
        &self,
        folder: &Path,
        servers: &[&str],
        approvers: &BTreeSet<String>,
    ) -> Result<Vec<Problem>> {
        let mut problems = self.warnings();
        for rules in self.with_shadow() {
            let mut checker =
                Checker { rules, servers, tools: rules.tools.all().collect(), problems };
            for rule in &rules.rules {
                checker.names(rule);
                checker.arguments(rule);
                checker.patterns(rule);
                checker.approvers(rule, approvers);
            }
            checker.groups();
            checker.pins();
            problems = checker.problems;
        }
        let read_elsewhere = |path: &str| {
            [".md", ".cedarschema", "/import.toml"].iter().any(|end| path.ends_with(end))
        };
        for path in snapshot::list(folder)? {
            if FileKind::of(&path) == FileKind::Other && !read_elsewhere(&path) {
                problems.push(Problem {
                    id: path,
                    severity: Severity::Warning,
                    message: "nothing reads this file".into(),
                    remedy: "The files read are *.cedar, *effects.toml, *tests.toml, tools/*.json and lists/*.txt.".into(),
                });
            }
        }
        let mut seen = BTreeSet::new();
        problems.retain(|problem| seen.insert((problem.id.clone(), problem.message.clone())));
        Ok(problems)
    }

    /// A Cedar schema under which Cedar's own tools can validate the rules.
    pub fn schema(&self) -> String {
        let mut actions: BTreeMap<String, Kind> =
            schema::fixed_actions().map(|(id, kind)| (id.into(), kind)).collect();
        actions.extend(self.tools.all().map(|(id, _)| (id, Kind::Tool)));
        let named = self.rules.iter().flat_map(|rule| rule.tools_named());
        actions.extend(named.map(|id| (id.replace("/*", "/any tool"), Kind::Tool)));
        let fields_of = |applies: &dyn Fn(&Rule) -> bool| {
            let mut fields = Fields::new();
            for rule in self.rules.iter().filter(|rule| applies(rule)) {
                schema::merge(&mut fields, &rule.fields);
            }
            fields
        };
        let fields: Vec<_> =
            actions.keys().map(|id| fields_of(&|rule| rule.scope.covers_action(id))).collect();
        let actions =
            actions.iter().zip(&fields).map(|((id, kind), own)| (id.as_str(), *kind, own));
        schema::text(&fields_of(&|_| true), actions)
    }
}

impl Checker<'_> {
    fn add(&mut self, severity: Severity, id: String, message: String, remedy: impl Into<String>) {
        self.problems.push(Problem { id, severity, message, remedy: remedy.into() });
    }

    fn names(&mut self, rule: &Rule) {
        let tools = rule.tools_named().filter_map(|id| id.split_once('/'));
        let whole = match &rule.scope.resource {
            Resource::Server(name) => Some((name.as_str(), "")),
            _ => None,
        };
        for (server, tool) in tools.chain(whole) {
            let pin = format!("Run `tollhouse tools pin {server}`.");
            let (message, remedy) = match self.rules.pins(server) {
                _ if !self.servers.contains(&server) => (
                    format!("the config has no [mcp.{server}]"),
                    suggest(server, self.servers.iter().copied(), "Add it, or remove the rule."),
                ),
                _ if tool.is_empty() => continue,
                None => (format!("the tools of {server} are not pinned, so all are refused"), pin),
                Some(pins) if tool == "*" || pins.tools.contains_key(tool) => continue,
                Some(pins) => (
                    format!("{server} has no pinned tool {tool:?}"),
                    suggest(tool, pins.tools.keys().map(String::as_str), pin),
                ),
            };
            self.add(Severity::Error, rule.place(), message, remedy);
        }
    }

    /// For a rule that applies only to tools, each argument must be one that some of them take.
    fn arguments(&mut self, rule: &Rule) {
        let actions = &rule.scope.actions;
        let on_server = actions.is_empty() && matches!(rule.scope.resource, Resource::Server(_));
        if !on_server && (actions.is_empty() || !actions.iter().all(|id| id.contains('/'))) {
            return;
        }
        let covered = self.tools.iter().filter(|(id, _)| rule.scope.covers_action(id));
        let in_scope: Vec<&Tool> = match actions.as_slice() {
            [one] if !one.ends_with("/*") => self.tools.get(one).copied().into_iter().collect(),
            _ => covered.map(|(_, tool)| *tool).collect(),
        };
        for (field, ty) in rule.fields.iter().filter(|_| !in_scope.is_empty()) {
            let (Source::Args, [step]) = (field.source, field.steps.as_slice()) else { continue };
            let Step { name, each, .. } = Step::of(step);
            let schemas: Vec<_> =
                in_scope.iter().filter_map(|tool| tool.declared.get(name)).collect();
            if schemas.is_empty() {
                let known: BTreeSet<_> = in_scope
                    .iter()
                    .flat_map(|tool| tool.declared.keys())
                    .map(String::as_str)
                    .collect();
                let remedy =
                    suggest(name, known.iter().copied(), format!("The arguments are {known:?}."));
                self.add(
                    Severity::Error,
                    rule.place(),
                    format!("no tool in this rule takes `{name}`"),
                    remedy,
                );
            } else if !schemas
                .iter()
                .any(|schema| may_be(schema, if each { Some("array") } else { json_type(ty) }))
            {
                let message =
                    format!("`{field}` is read as {ty}, which its pinned schema does not allow");
                self.add(
                    Severity::Error,
                    rule.place(),
                    message,
                    "Use the type in the tool's inputSchema.",
                );
            }
        }
        let addressed = in_scope.iter().any(|tool| !tool.destinations.is_empty());
        if (rule.reads(Source::Strangers) || rule.reads(Source::Destinations))
            && !in_scope.is_empty()
            && !addressed
        {
            let message =
                "no tool in this rule has destinations, so it sees only addresses and links".into();
            self.add(
                Severity::Warning,
                rule.place(),
                message,
                "List them under \"destinations\" in the pin.",
            );
        }
    }

    fn patterns(&mut self, rule: &Rule) {
        for (field, pattern) in &rule.patterns {
            if let Some(danger) = danger(field, pattern) {
                let message = format!("`{field} like \"{pattern}\"` {danger}");
                let remedy = "Name the argument in `destinations`, and test `context.strangers`.";
                self.add(Severity::Error, rule.place(), message, remedy);
            } else if pattern.starts_with('/')
                && field.source == Source::Args
                && let Some(folder) =
                    pattern.strip_suffix('*').filter(|start| start.ends_with(char::is_alphanumeric))
                && matches!(rule.role, Role::Permit { .. })
            {
                let message = format!("\"{pattern}\" also matches \"{folder}-other\"");
                self.add(
                    Severity::Warning,
                    rule.place(),
                    message,
                    format!("For a folder, write \"{folder}/*\"."),
                );
            }
        }
    }

    fn approvers(&mut self, rule: &Rule, groups: &BTreeSet<String>) {
        if let Role::Forbid { approval: Some(need), .. } = &rule.role
            && !groups.contains(&need.group)
        {
            let message = format!("nobody is in the group {:?}, so nobody can approve", need.group);
            let remedy = suggest(
                &need.group,
                groups.iter().map(String::as_str),
                "Add somebody to it in the console.",
            );
            self.add(Severity::Warning, rule.place(), message, remedy);
        }
    }

    /// Agents' groups come from tokens, so a slip shows only beside the same name spelt right.
    fn groups(&mut self) {
        let mut spellings: BTreeMap<Vec<char>, (&str, &Rule)> = BTreeMap::new();
        for rule in &self.rules.rules {
            let PrincipalScope::Group(name) = &rule.scope.principal else { continue };
            let lower = name.to_lowercase();
            let (mut letters, digits): (Vec<_>, Vec<_>) = lower
                .trim_end_matches('s')
                .chars()
                .filter(|c| c.is_alphanumeric())
                .partition(|c| c.is_alphabetic());
            letters.sort_unstable();
            letters.dedup();
            let (first, other) =
                *spellings.entry([letters, digits].concat()).or_insert((name, rule));
            if first != name && strsim::damerau_levenshtein(&first.to_lowercase(), &lower) <= 1 {
                let message = format!("the group {name:?} is spelt {first:?} at {}", other.place());
                self.add(Severity::Warning, rule.place(), message, "Spell it as the tokens do.");
            }
        }
    }

    fn pins(&mut self) {
        for (id, tool) in self.tools.clone() {
            let (server, name) = id.split_once('/').unwrap_or_default();
            let at = || {
                let file = file_name(server);
                let text = self.rules.snapshot.files.get(&file).map_or("", |text| text);
                place(&file, text, span_of(name, text).map_or(0, |span| span.start))
            };
            let mut found = Vec::new();
            let flaws = &tool.checker().flaws;
            if !flaws.is_empty() {
                let message = format!(
                    "part of {name}'s schema is flawed, and is not checked: {}",
                    flaws.join(", ")
                );
                let remedy =
                    "Its calls work. To have these parts checked, mend the server and pin again.";
                self.add(Severity::Warning, at(), message, remedy);
            }
            let shown = tool.summary.iter().flat_map(|summary| summary.fields());
            for step in
                tool.destinations.iter().chain(shown).filter_map(|field| field.steps.first())
            {
                let argument = Step::of(step).name;
                if !tool.declared.contains_key(argument) {
                    let remedy =
                        suggest(argument, tool.declared.keys().map(String::as_str), "Remove it.");
                    found.push((at(), format!("{name} takes no argument `{argument}`"), remedy));
                }
            }
            for (at, message, remedy) in found {
                self.add(Severity::Error, at, message, remedy);
            }
        }
    }
}

fn json_type(ty: &Type) -> Option<&'static str> {
    Some(match ty {
        Type::Any | Type::Entity => return None,
        Type::Bool => "boolean",
        Type::Long | Type::Decimal => "number",
        Type::String | Type::Ip | Type::Datetime | Type::Duration => "string",
        Type::Set(_) => "array",
        Type::Record => "object",
    })
}

/// False only if the schema plainly rules the type out.
fn may_be(schema: &Value, wanted: Option<&str>) -> bool {
    let is = |ty: &Value| ty.as_str() == wanted || (ty == "integer" && wanted == Some("number"));
    match (schema.get("type"), schema.get("anyOf").and_then(Value::as_array)) {
        _ if wanted.is_none() => true,
        (Some(Value::Array(types)), _) => types.iter().any(is),
        (Some(ty), _) => is(ty),
        (None, Some(options)) => options.iter().any(|option| may_be(option, wanted)),
        (None, None) => true,
    }
}

/// How a pattern for URLs or addresses matches more than it seems to.
fn danger(field: &Field, pattern: &str) -> Option<&'static str> {
    if !field.source.is_open() && field.source != Source::Uri || field.source == Source::Claims {
        return None;
    }
    match pattern.split_once("://") {
        Some((scheme, rest)) => {
            let host = rest.split('/').next().unwrap_or(rest);
            let open = scheme.contains('*') || host.contains('*');
            (open && host.contains('.'))
                .then_some("also matches URLs of other hosts, since * crosses . / and @")
        }
        None if pattern.starts_with('/') || !pattern.contains('*') => None,
        None if pattern.contains('@') => {
            Some("also matches a list with a stranger's address in it")
        }
        None => None,
    }
}
