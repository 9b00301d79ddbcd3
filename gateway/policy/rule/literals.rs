//! Finds names and text in a rule that no call can ever have.

use std::collections::BTreeSet;

use cedar_policy_core::ast::{
    BinaryOp, EntityUID, Expr, ExprKind, Literal, Pattern, PatternElem, Var,
};

use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::scope::{GROUP_HTTP, GROUP_MCP, Kind, METHODS, OTHER_ACTIONS};
use super::{Field, RuleError, Source, suggest};
use crate::model::{Host, Path};
use crate::policy::destinations::Destination;
use crate::secrets::finding_kinds;

const TYPES: [&str; 7] = ["Agent", "Group", "Action", "Host", "Domain", "Server", "Effect"];

#[derive(Default)]
pub(super) struct Found {
    pub labels: Vec<String>,
    pub actions: Vec<String>,
    pub patterns: Vec<(Field, String)>,
}

pub(super) fn check(condition: &Expr) -> Result<Found, RuleError> {
    let mut found = Found::default();
    for expr in condition.subexpressions() {
        found.visit(expr).map_err(|mistake| mistake.at(expr.source_loc()))?;
    }
    Ok(found)
}

/// The text of a string literal, or of each one in a set literal.
pub fn strings(expr: &Expr) -> Vec<&str> {
    match expr.expr_kind() {
        ExprKind::Lit(Literal::String(text)) => vec![text],
        ExprKind::Set(items) => items.iter().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

/// A pattern with nothing escaped.
pub fn pattern_text(pattern: &Pattern) -> String {
    let spelt = pattern.iter().map(|element| match element {
        PatternElem::Char(c) => *c,
        PatternElem::Wildcard => '*',
    });
    spelt.collect()
}

impl Found {
    fn visit(&mut self, expr: &Expr) -> Result<(), RuleError> {
        match expr.expr_kind() {
            ExprKind::Lit(Literal::EntityUID(uid)) => {
                check_entity(uid)?;
                self.actions
                    .extend(uid.is_action().then(|| AsRef::<str>::as_ref(uid.eid()).to_owned()));
            }
            ExprKind::Like { expr, pattern } => {
                if let Some(field) = Field::read_by(expr)? {
                    let pattern = pattern_text(pattern);
                    check_text(&field, &pattern)?;
                    self.patterns.push((field, pattern));
                }
            }
            ExprKind::BinaryApp { op, arg1, arg2 } => {
                for (one, other) in [(arg1, arg2), (arg2, arg1)] {
                    if let (BinaryOp::Eq, ExprKind::Var(Var::Action)) = (op, one.expr_kind())
                        && let ExprKind::Lit(Literal::EntityUID(uid)) = other.expr_kind()
                    {
                        check_single_action(uid)?;
                    }
                    let Some(field) = Field::read_by(one)? else { continue };
                    for text in strings(other) {
                        check_text(&field, text)?;
                        if field.source == Source::History {
                            self.labels.push(text.to_owned());
                        }
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn never(what: impl std::fmt::Display, remedy: impl Into<String>) -> Result<(), RuleError> {
    Err(RuleError::new(format!("{what} can never match"), remedy))
}

/// `text` is a value or a pattern that `field` is compared with.
fn check_text(field: &Field, text: &str) -> Result<(), RuleError> {
    let what = format!("\"{text}\" in `{field}`");
    let one_of = |known: &[&str]| match known.contains(&text) || text.contains('*') {
        true => Ok(()),
        false => never(&what, format!("It is one of {known:?}.")),
    };
    match (field.source, field.steps.first().map(String::as_str)) {
        (Source::Scheme, _) => one_of(&["http", "https"]),
        (Source::Git, Some("operation")) => one_of(&["fetch", "push"]),
        (Source::Graphql, Some("operation")) => one_of(&["query", "mutation", "subscription"]),
        (Source::Git, Some("ref" | "refs")) if !text.starts_with("refs") && !text.contains('*') => {
            never(what, format!("Write the whole name, such as \"refs/heads/{text}\"."))
        }
        (Source::Git | Source::Github, Some("repository"))
            if text.starts_with('/')
                || text.ends_with(".git")
                || text != text.to_ascii_lowercase() =>
        {
            never(what, "Write it in lower case, with no / before it and no .git after it.")
        }
        (Source::Kubernetes, Some("verb")) => one_of(&[
            "get",
            "list",
            "watch",
            "create",
            "update",
            "patch",
            "delete",
            "deletecollection",
            "proxy",
            "head",
            "post",
            "put",
            "options",
            "",
        ]),
        (Source::Kubernetes, Some("resource"))
            if text.contains(|c: char| c.is_ascii_uppercase() || c == '/') =>
        {
            never(
                what,
                "Write its plural in lower case, such as \"pods\", and test `subresource` apart.",
            )
        }
        (Source::Aws, Some("operation"))
            if text.contains([':', '-', '_'])
                || text.starts_with(|c: char| c.is_ascii_lowercase()) =>
        {
            never(
                what,
                "Write it as the API names it, such as \"DeleteBucket\", and test `service` apart.",
            )
        }
        (Source::Aws, Some("service" | "bucket")) if text.contains([':', '/']) => {
            never(what, "Write its bare name.")
        }
        (Source::Findings | Source::Redacted, _) => one_of(&finding_kinds()),
        (source, _) if Source::DESTINATIONS.contains(&source) => match Destination::parse(text) {
            Some(normal) if normal.text() != text => never(
                what,
                format!("Destinations are compared in this spelling: {:?}.", normal.text()),
            ),
            _ => Ok(()),
        },
        (Source::Path, _) if !text.is_empty() => {
            check_path(text).or_else(|remedy| never(what, remedy))
        }
        _ => Ok(()),
    }
}

/// Says how to mend a path, or a pattern for paths, that is not spelt as `context.path` is.
pub fn check_path(text: &str) -> Result<(), String> {
    if text.contains('?') {
        return Err("The path has no query in it. Test `context.query` as well.".into());
    }
    if !text.starts_with(['/', '*']) {
        return Err("A path starts with /, and has no scheme or host.".into());
    }
    if !text.is_ascii() {
        return Err(format!(
            "Clients send it escaped: \"{}\".",
            utf8_percent_encode(text, CONTROLS)
        ));
    }
    // A wildcard may stand for the rest of an escape.
    let sample = format!("/{}", text.replace("%*", "*").trim_start_matches('/'));
    let path = sample.parse::<Path>().map_err(|error| format!("No call has it, since {error}."))?;
    match path.normal() {
        normal if normal == sample => Ok(()),
        normal => Err(format!("Paths are compared in this spelling: \"{normal}\".")),
    }
}

pub(super) fn check_single_action(uid: &EntityUID) -> Result<(), RuleError> {
    let id: &str = uid.eid().as_ref();
    if [GROUP_HTTP, GROUP_MCP].contains(&id) || id.ends_with("/*") {
        return never(format!("`action == {uid}`"), "It is a group, so write `action in`.");
    }
    Ok(())
}

pub(super) fn check_entity(uid: &EntityUID) -> Result<(), RuleError> {
    let ty = uid.entity_type().to_string();
    let id: &str = uid.eid().as_ref();
    let remedy = match ty.as_str() {
        "Host" | "Domain" if id.contains('*') => {
            let domain = id.trim_start_matches(['*', '.']);
            format!("Names have no wildcards. Write `resource in Domain::\"{domain}\"`.")
        }
        "Host" | "Domain" => match id.parse::<Host>() {
            Ok(host) if ty == "Domain" && host.ip().is_some() => {
                format!("An address lies in no domain. Write `resource == Host::\"{host}\"`.")
            }
            Ok(host) if host.as_str() == id => return Ok(()),
            Ok(host) => format!("Hosts are compared in this spelling: {ty}::\"{host}\"."),
            Err(_) => "Write a bare name, with no scheme, port or path.".into(),
        },
        "Server" => match crate::base::config::Name::try_from(id.to_owned()) {
            Ok(_) => return Ok(()),
            Err(_) => "Write the NAME of an [mcp.NAME] section of the config.".into(),
        },
        "Effect" if ["read", "write", "irreversible"].contains(&id) => return Ok(()),
        "Effect" => "The effects are read, write and irreversible.".into(),
        "Action" if !Kind::of_action(id).is_empty() => return Ok(()),
        "Action" => suggest(
            id,
            METHODS.into_iter().chain(OTHER_ACTIONS.map(|(name, _)| name)).chain([GROUP_HTTP]),
            "Write an HTTP method in capitals, \"SERVER/TOOL\", \"SERVER/*\", \"http\" or \"mcp\".",
        ),
        "Agent" | "Group" if id == "*" => {
            "Names have no wildcards. For every agent, write just `principal`.".into()
        }
        "Agent" | "Group" => return Ok(()),
        _ => suggest(&ty, TYPES, format!("The types are {}.", TYPES.join(", "))),
    };
    never(format!("`{uid}`"), remedy).map_err(|mistake| mistake.at(uid.loc()))
}

/// Those of `names` that the pattern matches.
pub fn matching<'n>(pattern: &Pattern, names: &BTreeSet<&'n str>) -> Vec<&'n str> {
    match pattern.iter().any(|element| *element == PatternElem::Wildcard) {
        true => names.iter().copied().filter(|name| pattern.wildcard_match(name)).collect(),
        false => Vec::from_iter(names.get(&*pattern_text(pattern)).copied()),
    }
}
