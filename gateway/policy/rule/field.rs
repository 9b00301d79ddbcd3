//! The parts of a call that a rule can read, and their types.

use std::fmt;

use cedar_policy_core::ast::{Expr, ExprKind, Var};

use super::{RuleError, suggest};
use crate::model::call::{aws, kubernetes};

/// An attribute of `context`, or `principal.claims`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Args,
    Query,
    Headers,
    Claims,
    Git,
    Github,
    Graphql,
    Aws,
    Kubernetes,
    Effect,
    Time,
    Scheme,
    Port,
    Path,
    Operation,
    Uri,
    Name,
    Findings,
    Redacted,
    History,
    Destinations,
    Strangers,
    Outsiders,
    Named,
    Received,
    Composed,
    HasCardNumber,
}

const CONTEXT: [(&str, Source); 26] = [
    ("args", Source::Args),
    ("query", Source::Query),
    ("headers", Source::Headers),
    ("git", Source::Git),
    ("github", Source::Github),
    ("graphql", Source::Graphql),
    ("aws", Source::Aws),
    ("kubernetes", Source::Kubernetes),
    ("effect", Source::Effect),
    ("time", Source::Time),
    ("scheme", Source::Scheme),
    ("port", Source::Port),
    ("path", Source::Path),
    ("operation", Source::Operation),
    ("uri", Source::Uri),
    ("name", Source::Name),
    ("findings", Source::Findings),
    ("redacted", Source::Redacted),
    ("history", Source::History),
    ("destinations", Source::Destinations),
    ("strangers", Source::Strangers),
    ("outsiders", Source::Outsiders),
    ("named", Source::Named),
    ("received", Source::Received),
    ("composed", Source::Composed),
    ("has_card_number", Source::HasCardNumber),
];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Field {
    pub source: Source,
    /// Member names, each read as a [`Step`].
    pub steps: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Type {
    /// Only its presence is tested.
    Any,
    Bool,
    Long,
    String,
    Decimal,
    Ip,
    Datetime,
    Duration,
    Set(Box<Type>),
    Record,
    Entity,
}

/// A member's name in a rule, such as `amount`, `tools[]` or `content[]?`.
pub struct Step<'a> {
    pub name: &'a str,
    /// `[]`: each element of the member.
    pub each: bool,
    /// `?`: the API takes text here in place of an object or a list, and text counts as absent.
    pub or_text: bool,
}

impl<'a> Step<'a> {
    pub fn of(step: &'a str) -> Self {
        let marked = step.strip_suffix('?');
        let list = marked.unwrap_or(step).strip_suffix("[]");
        Self {
            name: list.or(marked).unwrap_or(step),
            each: list.is_some(),
            or_text: marked.is_some(),
        }
    }
}

impl Source {
    /// The sets of destinations.
    pub const DESTINATIONS: [Self; 6] = [
        Self::Destinations,
        Self::Strangers,
        Self::Outsiders,
        Self::Named,
        Self::Received,
        Self::Composed,
    ];

    pub fn name(self) -> &'static str {
        CONTEXT.iter().find(|(_, source)| *source == self).map_or("claims", |(name, _)| name)
    }

    /// For `aws` and `kubernetes`. Each is text.
    pub fn api_members(self) -> Vec<&'static str> {
        match self {
            Self::Aws => [&aws::Request::MEMBERS[..], &aws::Request::OPTIONAL_MEMBERS].concat(),
            Self::Kubernetes => kubernetes::Request::MEMBERS.into(),
            _ => Vec::new(),
        }
    }

    /// Whether the rules, not the gateway, say what is in it.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Args | Self::Query | Self::Headers | Self::Claims)
    }
}

impl Field {
    /// The field that `expr` reads, if it is a chain of attributes.
    pub(super) fn read_by(expr: &Expr) -> Result<Option<Self>, RuleError> {
        Self::below(expr, Vec::new()).map_err(|mistake| mistake.at(expr.source_loc()))
    }

    /// The field whose presence `expr` tests, if it is a `has`.
    pub(super) fn tested_by(expr: &Expr) -> Result<Option<Self>, RuleError> {
        let field = match expr.expr_kind() {
            ExprKind::HasAttr { expr, attr } => Self::below(expr, vec![attr]),
            ExprKind::ExtHasAttr { expr, attrs } => {
                Self::below(expr, attrs.iter().rev().map(|attr| attr.as_str()).collect())
            }
            _ => Ok(None),
        };
        field.map_err(|mistake| mistake.at(expr.source_loc()))
    }

    fn below<'a>(mut expr: &'a Expr, mut names: Vec<&'a str>) -> Result<Option<Self>, RuleError> {
        while let ExprKind::GetAttr { expr: inner, attr } = expr.expr_kind() {
            names.push(attr);
            expr = inner;
        }
        names.reverse();
        match (expr.expr_kind(), names.as_slice()) {
            (ExprKind::Var(Var::Context), [name, steps @ ..]) => {
                Self::in_context(name, steps).map(Some)
            }
            (ExprKind::Var(Var::Context), []) => {
                Err(RuleError::new("`context` cannot be used whole", "Read one of its attributes."))
            }
            (ExprKind::Var(Var::Principal), ["claims", steps @ ..]) => {
                Self::new(Source::Claims, steps).map(Some)
            }
            (ExprKind::Record(_), _) | (_, []) => Ok(None),
            (_, [name, ..]) => Err(RuleError::new(
                format!("there is no attribute `{name}` here"),
                "Read attributes directly from `context` or `principal.claims`.",
            )),
        }
    }

    /// A field as annotations and summaries spell it, such as `args.amount`.
    pub fn parse(dotted: &str) -> Result<Self, RuleError> {
        let mut names = dotted.strip_prefix("context.").unwrap_or(dotted).split('.');
        Self::in_context(names.next().unwrap_or_default(), &names.collect::<Vec<_>>())
    }

    fn in_context(name: &str, steps: &[&str]) -> Result<Self, RuleError> {
        let names = CONTEXT.map(|(name, _)| name);
        match CONTEXT.iter().find(|(known, _)| *known == name) {
            Some((_, source)) => Self::new(*source, steps),
            None => Err(RuleError::new(
                format!("`context` has no attribute `{name}`"),
                suggest(name, names, format!("It has {}.", names.join(", "))),
            )),
        }
    }

    pub fn new(source: Source, steps: &[&str]) -> Result<Self, RuleError> {
        let field = Self { source, steps: steps.iter().map(|step| (*step).to_owned()).collect() };
        let never = |remedy: String| Err(RuleError::new(format!("`{field}` never exists"), remedy));
        let bracketed = |step: &&str| Step::of(step).name.contains(['[', ']']);
        match (source, steps) {
            (_, []) => {}
            (Source::Headers, [name]) if name.contains(|c: char| c.is_ascii_uppercase()) => {
                return never(format!("Write it in lower case: `{}`.", name.to_lowercase()));
            }
            (Source::Headers, ["host"]) => return never("Test `resource` instead.".into()),
            (Source::Headers, [name]) if name.parse::<http::HeaderName>().is_ok() => {}
            (Source::Headers, _) => return never("Name one header, which is text.".into()),
            _ if source.is_open() && steps.iter().any(bracketed) => {
                return never("Write the form field a[b] as a.b, and each element as a[].".into());
            }
            _ if field.fixed_type().is_some() || source.is_open() => {}
            (Source::Git, _) => {
                return never(
                    "It has operation, repository, refs, options, ref and deletion.".into(),
                );
            }
            (Source::Aws | Source::Kubernetes, _) => {
                return never(format!("It has {}.", source.api_members().join(", ")));
            }
            (Source::Github, _) => return never("It has repository.".into()),
            (Source::Graphql, _) => return never("It has operation, fields and field.".into()),
            _ => return never(format!("`context.{}` has no attributes.", source.name())),
        }
        Ok(field)
    }

    /// Its type, unless the rules choose it.
    pub fn fixed_type(&self) -> Option<Type> {
        use Source::*;
        let steps: Vec<_> = self.steps.iter().map(String::as_str).collect();
        Some(match (self.source, steps.as_slice()) {
            (Args | Query | Headers | Claims | Git | Github | Graphql | Aws | Kubernetes, []) => {
                Type::Record
            }
            (source, [name]) if source.api_members().contains(name) => Type::String,
            (Effect, []) => Type::Entity,
            (Time, []) => Type::Datetime,
            (Port, []) => Type::Long,
            (Git, ["deletion"]) | (HasCardNumber, []) => Type::Bool,
            (Scheme | Path | Operation | Uri | Name, [])
            | (Git, ["operation" | "repository" | "ref"])
            | (Github, ["repository"])
            | (Graphql, ["operation" | "field"]) => Type::String,
            (Findings | Redacted | History, [])
            | (Destinations | Strangers | Outsiders | Named | Received | Composed, [])
            | (Claims, ["scope"])
            | (Git, ["refs" | "options"])
            | (Graphql, ["fields"]) => Type::Set(Type::String.into()),
            _ => return None,
        })
    }

    /// The records that it lies in, outermost first.
    pub(super) fn parents(&self) -> impl Iterator<Item = Self> {
        let parent = |length| Self {
            source: self.source,
            steps: self.steps.iter().take(length).cloned().collect(),
        };
        (1..self.steps.len()).map(parent)
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.source.name())?;
        self.steps.iter().try_for_each(|step| write!(f, ".{step}"))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Any => "anything",
            Self::Bool => "true or false",
            Self::Long => "a number",
            Self::String => "text",
            Self::Decimal => "a decimal",
            Self::Ip => "an IP address",
            Self::Datetime => "a datetime",
            Self::Duration => "a duration",
            Self::Set(element) => return write!(f, "a list, each {element}"),
            Self::Record => "an object",
            Self::Entity => "an entity",
        })
    }
}
