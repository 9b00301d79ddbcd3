//! Says why a call is denied or held, in words that a model can act on.

use super::Rules;
use std::rc::Rc;

use super::rule::{Role, Rule, Type};
use crate::base::text;
use crate::model::call::AliasCause;
use crate::model::{Call, Principal};

/// The most rules that one reason goes into.
const MAX_RULES: usize = 3;

pub(super) const TOO_MANY_READINGS: &str =
    "The request has too many list elements for the rules to check each. Send fewer at a time.";

/// Why a forbid stands in the way.
pub(super) enum Cause {
    Matched,
    OverBudget(String),
    Failed(Rc<str>),
}

fn sentence(text: &str) -> String {
    let stop = if text.trim_end().ends_with(['.', '?', '!']) { "" } else { "." };
    format!("{}{stop}", text.trim_end())
}

fn unchecked(rule: &Rule, why: &str) -> String {
    format!("The rule {} could not be checked: {why}.", rule.id)
}

pub(super) fn because(forbids: &[(&Rule, Cause)]) -> String {
    let mut sentences = Vec::new();
    for (rule, cause) in forbids.iter().take(MAX_RULES) {
        let own = rule.reason.as_deref().map(sentence);
        match (cause, &rule.role) {
            (Cause::Failed(why), _) => sentences.push(unchecked(rule, why)),
            (Cause::OverBudget(how), _) => sentences.extend(own.into_iter().chain([how.clone()])),
            (Cause::Matched, Role::Forbid { approval: Some(need), .. }) => sentences.push(
                own.unwrap_or(format!("The rule {} needs approval by {}.", rule.id, need.group)),
            ),
            (Cause::Matched, _) => {
                sentences.push(own.unwrap_or(format!("The rule {} forbids this call.", rule.id)));
            }
        }
    }
    sentences.dedup();
    sentences.join(" ")
}

pub(super) const UNREADABLE_BODY: &str =
    " The body cannot be read, so it may override the method to DELETE, PUT or PATCH.";

/// A sentence to follow a denial, on why the call was decided as this other one.
pub(super) fn alias(cause: AliasCause, alias: &Call) -> String {
    let method = alias.action();
    match cause {
        AliasCause::Override => format!(" The request overrides its method to {method}."),
        AliasCause::Upgrade => format!(" A WebSocket upgrade is also a {method}."),
        AliasCause::Unredacted => {
            " A secret in the prompt counts, although it could be removed.".into()
        }
        AliasCause::UnreadableBody => {
            format!(" The body cannot be read, so it may override the method to {method}.")
        }
    }
}

/// A sentence to follow the lack of a permit, on a host whose operations are known.
pub(super) fn operation(rules: &Rules, call: &Call) -> String {
    let is_described = || {
        let host = call.host().filter(|_| rules.effects.has_operations());
        let entries =
            host.map(|host| rules.effects.at(host, &call.action(), call.is_opaque(), None));
        entries.iter().flatten().any(|entry| entry.operation.is_some())
    };
    match rules.effects.operation(call) {
        Ok("") if is_described() => " Its path is not one of this API's known operations.".into(),
        Ok("") | Err(_) => String::new(),
        Ok(name) => format!(" It is the operation {name}."),
    }
}

pub(super) fn unusable_server(actor: &Principal, server: &str) -> String {
    format!("No rule permits anything on the server {server} for the agent {}.", actor.agent)
}

/// `missed` are the permits in scope that did not match, each with the cause if it failed.
pub(super) fn no_permit(
    actor: &Principal,
    call: &Call,
    missed: &[(&Rule, Option<Rc<str>>)],
) -> String {
    let action = call.action();
    let resource = call.resource();
    let action = text::shorten(&action, 100);
    let this = if missed.is_empty() { "" } else { "this " };
    let mut reason =
        format!("No rule permits {this}{action} on {resource} for the agent {}.", actor.agent);
    let mut missed: Vec<_> = missed.iter().collect();
    missed.sort_by_key(|(_, why)| why.is_none());
    for (rule, why) in missed.into_iter().take(MAX_RULES) {
        let read = rule.fields.iter().filter(|(_, ty)| **ty != Type::Record);
        let read: Vec<_> = read.map(|(field, _)| format!("`{field}`")).collect();
        let hint = match (why, &rule.reason) {
            (Some(why), _) => unchecked(rule, why),
            (None, Some(own)) => format!("The rule {} does not match: {}", rule.id, sentence(own)),
            (None, None) if read.is_empty() => continue,
            (None, None) => {
                format!("The rule {} permits other values of {}.", rule.id, read.join(", "))
            }
        };
        reason = format!("{reason} {hint}");
    }
    reason
}
