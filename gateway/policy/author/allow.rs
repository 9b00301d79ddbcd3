//! `policy allow`: drafts the narrowest permit for one denied call.

use std::collections::BTreeMap;
use std::sync::Arc;

use cedar_policy_core::ast::Expr;
use jiff::Timestamp;
use miette::{Result, bail, ensure, miette};
use serde_json::{Map, Value};

use super::Simulator;
use super::learn::{STAR, as_each_method, bare_case, can_be_permitted, generalise, updates};
use super::test_case::{Json, TestCase};
use crate::base::text;
use crate::model::call::graphql;
use crate::model::{Call, History, Principal, Verdict};
use crate::policy::facts::{Buffers, Facts, PolicyRequest};
use crate::policy::rule::{Field, Source, Type};
use crate::policy::schema::sample_of;
use crate::policy::{Decision, Rules};

/// Longer text is taken for prose, which no later call would repeat.
const MAX_VALUE_CHARS: usize = 120;
const MAX_VALUES: usize = 20;

pub struct Denied {
    pub record: String,
    pub actor: Arc<Principal>,
    pub call: Arc<Call>,
    pub history: History,
    pub time: Timestamp,
}

pub struct Allowance {
    /// As Cedar.
    pub permits: String,
    /// As TOML. `None` if no case can stand for the call without holding its content.
    pub test: Option<String>,
    /// The present rules with the permits in them.
    pub rules: Rules,
    /// What becomes of the call.
    pub decision: Decision,
    /// What may differ in the other calls that the permits let through.
    pub left_open: Vec<String>,
}

/// The arguments and parameters that a permit names, with their values.
type Values = BTreeMap<Field, Value>;

fn quoted(text: &str) -> String {
    Expr::<()>::val(text).to_string()
}

fn list(texts: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(texts.into_iter().map(|text| quoted(&text))).join(", "))
}

fn is_identifier(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            text.len() <= MAX_VALUE_CHARS
                && !text.contains(|c: char| c.is_whitespace() || text::is_hidden(c))
        }
        other => other.is_boolean() || other.is_i64(),
    }
}

impl Denied {
    fn decide(&self, rules: &Rules) -> Result<Decision> {
        let decided = rules.decide_after(&self.history, &self.actor, &self.call, self.time);
        decided.map_err(|_| miette!("the rules need the call's body, which was not kept whole"))
    }

    fn question<'c>(&'c self, call: &'c Call) -> PolicyRequest<'c> {
        PolicyRequest { actor: &self.actor, call, time: self.time, history: &self.history }
    }

    /// Its top-level ids, names, numbers and flags. None if it may carry a secret.
    fn values(&self, rules: &Rules) -> Values {
        let call = &*self.call;
        let is_protocol = |http| graphql::is_request(http) || !updates(http).is_empty();
        if !call.findings().is_empty()
            || rules.is_prompt(call)
            || call.as_http().is_some_and(is_protocol)
        {
            return Values::new();
        }
        let buffers = Buffers::default();
        let mut facts = rules.facts(self.question(call), &buffers);
        let all = [Source::Args, Source::Query].into_iter().flat_map(|source| {
            let members = facts.single_values(source).into_iter();
            members
                .filter_map(move |(name, value)| Some((Field::new(source, &[&name]).ok()?, value)))
        });
        let is_usable = |(field, value): &(Field, Value)| {
            let is_name = |name: &String| {
                name.chars().all(|c| c.is_ascii_alphanumeric() || "_-$".contains(c))
            };
            field.steps.iter().all(is_name) && is_identifier(value)
        };
        all.filter(is_usable).take(MAX_VALUES).collect()
    }
}

fn graphql_fields(facts: &mut Facts) -> Option<Vec<(String, String)>> {
    facts.graphql_selections().ok().filter(|all| !all.is_empty())
}

fn conditions(
    rules: &Rules,
    denied: &Denied,
    call: &Call,
    values: &Values,
    is_wide: bool,
) -> Vec<String> {
    let mut all = Vec::new();
    if let Some(http) = call.as_http() {
        all.push(format!(
            "context.scheme == {} && context.port == {}",
            quoted(http.scheme.as_str()),
            http.port
        ));
        let path = http.path.normal();
        all.push(match rules.effects.operation(call) {
            Ok(name) if is_wide && !name.is_empty() => {
                format!("context.operation == {}", quoted(name))
            }
            _ if is_wide || path.contains(['*', '{', '<', ':']) => {
                let path = path.replace('*', STAR);
                let pattern = quoted(&if is_wide { generalise(&path) } else { path });
                format!("context.path like {}", pattern.replace(STAR, r"\*"))
            }
            _ => format!("context.path == {}", quoted(&path)),
        });
        if let Some(api) = call.api() {
            let name = api.name();
            let members = api
                .members()
                .into_iter()
                .filter(|(member, _)| !(is_wide && ["key", "source_key", "name"].contains(member)));
            all.extend(members.map(|(member, value)| {
                format!(
                    "context has {name}.{member} && context.{name}.{member} == {}",
                    quoted(value)
                )
            }));
        }
        let updates = updates(http);
        if !updates.is_empty() {
            let deletion = if updates.iter().any(|it| it.deletes()) {
                ""
            } else {
                "!context.git.deletion && "
            };
            let refs = list(updates.into_iter().map(|update| update.name));
            // Git sends an empty push first, if the real one is large.
            all.push(format!(
                "context has git && (!(context.git has ref) || (context.git has ref && {deletion}{refs}.contains(context.git.ref)))"
            ));
        }
        let buffers = Buffers::default();
        if let Some(selected) = graphql_fields(&mut rules.facts(denied.question(call), &buffers)) {
            let each = selected.iter().map(|(operation, field)| {
                format!(
                    "(context.graphql.operation == {} && context.graphql.field == {})",
                    quoted(operation),
                    quoted(field)
                )
            });
            all.push(format!("context has graphql && ({})", Vec::from_iter(each).join(" || ")));
        }
    } else if let Some((_, port)) = call.address() {
        all.push(format!("context.port == {port}"));
    }
    let action = call.as_mcp().map(|mcp| &mcp.action);
    all.extend(action.and_then(|it| it.uri()).map(|uri| format!("context.uri == {}", quoted(uri))));
    all.extend(
        action.and_then(|it| it.name()).map(|name| format!("context.name == {}", quoted(name))),
    );
    for (field, value) in values {
        let (root, name) = (field.source.name(), quoted(&field.steps.concat()));
        let value = value.as_str().map_or(value.to_string(), quoted);
        all.push(format!("context.{root} has {name} && context.{root}[{name}] == {value}"));
    }
    all
}

impl Rules {
    /// `file` is where the permits go. With `is_wide`, they leave ids and arguments open.
    pub fn allowance(
        &self,
        denied: &Denied,
        simulator: &Simulator,
        file: &str,
        is_wide: bool,
    ) -> Result<Allowance> {
        let before = denied.decide(self)?;
        ensure!(
            before.verdict == Verdict::Deny,
            "today's rules already {} this call",
            before.verdict.as_str()
        );
        if !before.rules.is_empty() {
            let places =
                before.rules.iter().filter_map(|id| self.rules.get(*self.positions.get(id)?));
            let places =
                Vec::from_iter(places.map(|rule| format!("{} ({})", rule.id, rule.place())))
                    .join(", ");
            bail!(
                help = "No permit gets around a forbid. Change that rule.",
                "the call is forbidden by {places}"
            );
        }
        let mut calls = as_each_method(self, &denied.call);
        calls.retain(|call| self.permits_needed(denied.question(call)).is_empty());
        let is_possible =
            !calls.is_empty() && calls.iter().all(|call| can_be_permitted(self, call));
        ensure!(is_possible, "no permit can let this call through. {}", text::line(&before.reason));

        let mut values = if is_wide { Values::new() } else { denied.values(self) };
        values.retain(|field, value| {
            self.agrees_on(field, value) && self.is_readable(denied, &calls, field, value)
        });
        let permits: String =
            calls.iter().map(|call| self.permit(denied, call, &values, is_wide)).collect();
        let rules = self.with_permits(file, &permits)?;
        let decision = denied.decide(&rules)?;
        ensure!(
            decision.verdict != Verdict::Deny,
            "with a permit it would still be denied. {}",
            text::line(&decision.reason)
        );
        let test = test(&rules, denied, &values, simulator).filter(|case| case.expect.is_some());
        let left_open = left_open(denied, &values, is_wide);
        Ok(Allowance { permits, test: test.map(|case| case.to_toml()), rules, decision, left_open })
    }

    fn with_permits(&self, file: &str, permits: &str) -> Result<Self> {
        let mut snapshot = self.snapshot.clone();
        snapshot.files.entry(file.into()).or_default().push_str(permits);
        Self::load(snapshot)
    }

    /// Whether no rule reads the field as another type.
    fn agrees_on(&self, field: &Field, value: &Value) -> bool {
        let mut types = self.rules.iter().filter_map(|rule| rule.fields.get(field));
        types.all(|ty| [&Type::Any, &type_of(value)].contains(&ty))
    }

    /// A rule fails on a field that is given twice, or that is compared as a path and is not a plain one.
    fn is_readable(
        &self,
        denied: &Denied,
        calls: &[Arc<Call>],
        field: &Field,
        value: &Value,
    ) -> bool {
        let (values, mut alone) =
            (Values::from([(field.clone(), value.clone())]), self.snapshot.clone());
        alone.files.retain(|path, _| path.starts_with("tools/"));
        calls.iter().all(|call| {
            alone.files.insert("a.cedar".into(), self.permit(denied, call, &values, false));
            Self::load(alone.clone())
                .is_ok_and(|rules| !rules.permits_needed(denied.question(call)).is_empty())
        })
    }

    fn permit(&self, denied: &Denied, call: &Call, values: &Values, is_wide: bool) -> String {
        let (action, kind) = (call.action(), if call.host().is_some() { "Host" } else { "Server" });
        let name = text::line(&format!("{} {action} {}", denied.actor.agent, call.resource()))
            .into_owned();
        let name: String = name.trim().chars().take(160).filter(char::is_ascii).collect();
        let ids = (1..)
            .map(|number| if number == 1 { name.clone() } else { format!("{name} ({number})") });
        let id = ids.into_iter().find(|id| !self.positions.contains_key(id)).unwrap_or_default();
        let conditions = conditions(self, denied, call, values, is_wide);
        format!(
            "\n// For the record {}.\n@id({})\npermit (principal == Agent::{}, action == Action::{}, resource == {kind}::{}){};\n",
            denied.record,
            quoted(id.trim()),
            quoted(&denied.actor.agent),
            quoted(&action),
            quoted(call.resource()),
            conditions.iter().map(|it| format!("\nwhen {{ {it} }}")).collect::<String>(),
        )
    }
}

fn type_of(value: &Value) -> Type {
    match value {
        Value::Bool(_) => Type::Bool,
        Value::Number(_) => Type::Long,
        _ => Type::String,
    }
}

/// It holds only what the permit does, since both go into version control.
fn test(
    rules: &Rules,
    denied: &Denied,
    values: &Values,
    simulator: &Simulator,
) -> Option<TestCase> {
    let call = &*denied.call;
    let mut case = TestCase {
        name: Some(format!("the call of record {}", denied.record)),
        labels: Some(denied.history.labels.clone()).filter(|labels| !labels.is_empty()),
        ..bare_case(&denied.actor, call)
    };
    let of = |source| {
        values
            .iter()
            .filter(move |(it, _)| it.source == source)
            .map(|(it, value)| (it.steps.concat(), value))
    };
    let required = rules.tools.of(call).map(|tool| sample_of(&tool.schema));
    let mut arguments: Map<_, _> =
        required.and_then(|it| it.as_object().cloned()).unwrap_or_default();
    arguments.extend(of(Source::Args).map(|(name, value)| (name, value.clone())));
    let arguments = (!arguments.is_empty()).then(|| Json::Text(Value::from(arguments).to_string()));
    match call {
        Call::Mcp(_) => case.args = arguments,
        _ => case.json = arguments,
    }
    let pairs = of(Source::Query).filter_map(|(name, value)| Some((name, value.as_str()?)));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    case.request =
        case.request.map(|line| if query.is_empty() { line } else { format!("{line}?{query}") });
    let buffers = Buffers::default();
    case.graphql =
        graphql_fields(&mut rules.facts(denied.question(call), &buffers)).map(|selected| {
            let each = selected
                .iter()
                .zip(0..)
                .map(|((operation, field), at)| format!("{operation} o{at} {{ {field} }}"));
            Vec::from_iter(each).join(" ")
        });
    let simulated = simulator.simulate(&case).ok()?;
    let verdict = simulated.decide(rules, &case)?.verdict;
    Some(TestCase { expect: (verdict != Verdict::Deny).then(|| verdict.into()), ..case })
}

fn left_open(denied: &Denied, values: &Values, is_wide: bool) -> Vec<String> {
    let mut open =
        vec![format!("every run of the agent {}, for any person, at any time", denied.actor.agent)];
    let other = if values.is_empty() { "any" } else { "any other" };
    match &*denied.call {
        Call::Http(_) => {
            open.extend(
                is_wide.then(|| {
                    "other ids in the path. In a pattern, a * takes in slashes too".into()
                }),
            );
            open.push(format!(
                "{other} parameters in the query, {other} fields in the body, and any headers"
            ));
        }
        Call::Tunnel(_) => {
            open.push("whatever passes through the tunnel, which is not read".into())
        }
        Call::Mcp(_) => open.push(format!("{other} arguments")),
    }
    open
}
