//! Turns Cedar text into checked rules.

mod annotations;
mod condition;
mod dead;
mod field;
mod infer;
mod lenient;
mod literals;
pub mod schema;
mod scope;
mod shape;
mod thresholds;
mod validate;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cedar_policy_core::ast::Template;
use cedar_policy_core::parser::{Loc, parse_policyset_and_also_return_policy_text};
use miette::{Diagnostic, Report};

use super::history::Budget;
use crate::base::config::FileError;
use crate::model::ApprovalRequirement;
pub use condition::{Condition, Input, Test};
use dead::DeadTest;
pub use field::{Field, Source, Step, Type};
pub use literals::{check_path, matching, pattern_text, strings};
pub use scope::{Kind, METHODS, OTHER_ACTIONS, PrincipalScope, Resource, Scope, action_groups};
pub use shape::Shape;
pub use thresholds::omittable_thresholds;
pub use validate::{Validator, check_agreement};

/// Cedar counts each link of an `&&` or `||` chain as a level.
const PARSE_DEPTH: usize = 1000;

pub struct Rule {
    pub id: String,
    pub file: Arc<str>,
    pub line: usize,
    pub span: Range<usize>,
    pub role: Role,
    pub reason: Option<String>,
    pub scope: Scope,
    pub condition: Condition,
    /// What it reads, and as which type.
    pub fields: BTreeMap<Field, Type>,
    /// The labels that it looks for in `context.history`.
    pub labels_tested: Vec<String>,
    /// The actions that its condition names.
    actions_tested: Vec<String>,
    /// Each `like` pattern, with the field that it is matched against.
    pub patterns: Vec<(Field, String)>,
    pub dead_tests: Vec<DeadTest>,
}

pub enum Role {
    Permit {
        label: Option<String>,
    },
    Forbid {
        approval: Option<ApprovalRequirement>,
        budget: Option<Arc<Budget>>,
        quiet: Option<u16>,
    },
}

/// What is wrong with a rule, before it is tied to a file.
#[derive(Debug, Clone)]
pub struct RuleError {
    pub span: Option<Range<usize>>,
    pub message: String,
    pub remedy: String,
}

impl RuleError {
    pub fn new(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { span: None, message: message.into(), remedy: remedy.into() }
    }

    /// Points at `loc`, unless it already points at something more exact.
    fn at(self, loc: Option<&Loc>) -> Self {
        Self { span: self.span.or(loc.map(|loc| loc.start()..loc.end())), ..self }
    }

    fn from_cedar(error: &dyn Diagnostic, remedy: &str) -> Self {
        let label = error.labels().and_then(|mut labels| labels.next());
        let expected = label.as_ref().and_then(|label| label.label());
        // Cedar names the policy by its position, which the span shows better.
        let bare = |text: String| {
            let rest = text.strip_prefix("for policy `").and_then(|rest| rest.split_once("`, "));
            rest.map_or(text.as_str(), |(_, rest)| rest).to_owned()
        };
        let message = bare(error.to_string());
        let help = error.help().map(|help| bare(help.to_string()));
        Self {
            message: expected.map_or(message.clone(), |expected| format!("{message}: {expected}")),
            span: label.map(|label| label.offset()..label.offset() + label.len()),
            remedy: help.map_or(remedy.into(), |help| format!("{help}\n{remedy}")),
        }
    }

    pub fn report(self, file: &str, text: &str) -> Report {
        FileError::report(file, text, self.span, self.message, self.remedy)
    }
}

impl Rule {
    /// Its file and line.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    pub fn budget(&self) -> Option<&Arc<Budget>> {
        match &self.role {
            Role::Forbid { budget, .. } => budget.as_ref(),
            Role::Permit { .. } => None,
        }
    }

    pub fn reads(&self, source: Source) -> bool {
        self.fields.keys().any(|field| field.source == source)
    }

    /// The `SERVER/TOOL` and `SERVER/*` actions in its scope or its condition.
    pub fn tools_named(&self) -> impl Iterator<Item = &String> {
        self.scope.actions.iter().chain(&self.actions_tested).filter(|id| id.contains('/'))
    }

    pub fn agents_named(&self) -> impl Iterator<Item = String> + use<> {
        let in_scope = match &self.scope.principal {
            PrincipalScope::Agent(name) => Some(name.clone()),
            PrincipalScope::Any | PrincipalScope::Group(_) => None,
        };
        let entities = self.condition.entities().into_iter();
        entities.filter(|(ty, _)| ty == "Agent").map(|(_, name)| name).chain(in_scope)
    }

    pub fn mistake(&self, message: impl Into<String>, remedy: impl Into<String>) -> RuleError {
        RuleError { span: Some(self.span.clone()), ..RuleError::new(message, remedy) }
    }
}

/// The rules of one file, in order. Call it within [`with_deep_stack`].
pub fn parse(file: &str, text: &str, validator: &mut Validator) -> Result<Vec<Rule>, RuleError> {
    let (_, set) = parse_policyset_and_also_return_policy_text(text, Some(PARSE_DEPTH))
        .map_err(|error| syntax_mistake(&error, text))?;
    let mut templates: Vec<_> = set.all_templates().collect();
    templates.sort_by_key(|template| template.loc().map(Loc::start));
    let breaks: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
    let file = Arc::from(file);
    let rules = templates.into_iter().map(|template| {
        compile(template, &file, &breaks, validator).map_err(|mistake| mistake.at(template.loc()))
    });
    rules.collect()
}

/// The `@id`s in Cedar text, or none if it has a mistake.
pub fn ids(text: &str) -> Vec<String> {
    let parsed = parse_policyset_and_also_return_policy_text(text, Some(PARSE_DEPTH));
    let templates = parsed.iter().flat_map(|(_, set)| set.all_templates());
    templates.filter_map(|it| Some(annotations::read(it, String::new).ok()?.0)).collect()
}

/// Where each rule stands in Cedar text, in order.
pub fn spans(text: &str) -> Vec<Range<usize>> {
    let parsed = parse_policyset_and_also_return_policy_text(text, Some(PARSE_DEPTH));
    let places = parsed.iter().flat_map(|(_, set)| set.all_templates()).filter_map(Template::loc);
    let mut spans = Vec::from_iter(places.map(|place| place.start()..place.end()));
    spans.sort_by_key(|span| span.start);
    spans
}

fn syntax_mistake(error: &dyn Diagnostic, text: &str) -> RuleError {
    let mistake = RuleError::from_cedar(error, "Correct the Cedar syntax here.");
    let before = mistake.span.as_ref().and_then(|span| text.get(..span.start)?.strip_suffix('.'));
    if before.is_some_and(|before| before.ends_with(|c: char| c.is_ascii_digit())) {
        let remedy = "Cedar's numbers are whole. Write `amount.greaterThan(decimal(\"99.99\"))`.";
        return RuleError { remedy: remedy.into(), ..mistake };
    }
    mistake
}

fn compile(
    template: &Template,
    file: &Arc<str>,
    breaks: &[usize],
    validator: &mut Validator,
) -> Result<Rule, RuleError> {
    let span = template.loc().map_or(0..0, |loc| loc.start()..loc.end());
    let line = breaks.partition_point(|at| *at < span.start) + 1;
    let (id, reason, role) = annotations::read(template, || format!("{file}:{line}"))?;
    let scope = Scope::of(template)?;
    let when = template.non_scope_constraints();
    let mut fields = when.map(infer::fields).transpose()?.unwrap_or_default();
    let found = when.map(literals::check).transpose()?.unwrap_or_default();
    validator.check(template, &scope, &fields)?;
    let condition = match when {
        Some(when) => Condition::compile(when, &fields)?,
        None => Condition::All(Vec::new()),
    };
    if let Role::Forbid { budget: Some(budget), .. } = &role
        && let Some(summed) = budget.summed()
    {
        fields.entry(summed.clone()).or_insert(Type::Any);
    }
    let dead_tests = dead::find(template, &scope);
    Ok(Rule {
        id,
        file: file.clone(),
        line,
        span,
        role,
        reason,
        scope,
        condition,
        fields,
        labels_tested: found.labels,
        actions_tested: found.actions,
        patterns: found.patterns,
        dead_tests,
    })
}

/// Cedar's parser and validator recurse once for each level, up to [`PARSE_DEPTH`].
pub fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> miette::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, work);
        let done = thread.map_err(Report::from_err)?.join();
        done.map_err(|_| miette::miette!("the rules could not be compiled"))
    })
}

/// "Did you mean …?" for the closest of `known`, or else `otherwise`.
pub fn suggest<'a>(
    wrong: &str,
    known: impl IntoIterator<Item = &'a str>,
    otherwise: impl Into<String>,
) -> String {
    let wrong = wrong.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&wrong, &name.to_lowercase());
    let closest = known.into_iter().map(|name| (distance(name), name)).min();
    match closest.filter(|(distance, _)| *distance <= (wrong.len() / 3).clamp(1, 3)) {
        Some((_, name)) => format!("Did you mean `{name}`?"),
        None => otherwise.into(),
    }
}
