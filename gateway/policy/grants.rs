//! Which calls are alike, as far as a grant goes.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use http::Method;
use http::header::CONTENT_TYPE;
use jiff::Timestamp;

use super::Rules;
use super::destinations::Destination;
use super::facts::{Buffers, Facts, PolicyRequest};
use super::rule::Field;
use crate::model::call::{graphql, is_routine_header};
use crate::model::{ActiveGrant, Call, Effect, GrantScope, History, HttpCall, Principal, Subject};

/// More than an approver can be asked to read.
const MAX_DESTINATIONS: usize = 50;
const MAX_ARGUMENTS: usize = 100;

static GRAPHQL_FIELDS: LazyLock<Option<Field>> =
    LazyLock::new(|| Field::parse("graphql.fields").ok());

impl Rules {
    /// `None` if it cannot be told what the call does or where it goes.
    pub fn grant_scope(
        &self,
        actor: &Principal,
        call: &Call,
        labels: &BTreeSet<String>,
    ) -> Option<GrantScope> {
        // A call with an alias may run as another method.
        if call.is_opaque() || !self.aliases(call).ok()?.is_empty() {
            return None;
        }
        let (history, buffers) = (History::default(), Buffers::default());
        let question = PolicyRequest { actor, call, time: Timestamp::now(), history: &history };
        let mut facts = self.facts(question, &buffers);
        if facts.declared_destinations().ok()?.is_empty() {
            return call
                .as_http()
                .filter(|_| facts.effect == Ok(Effect::Read))
                .and_then(|http| scope_of_read(actor, http, labels));
        }
        let mut all = facts.all_destinations().ok()?;
        // What is asked is whether it may go outside, so a colleague can be copied in.
        let is_outward = all.iter().any(|one| !self.own.covers(one));
        all.retain(|one| !(is_outward && self.own.covers(one)));
        let destinations = BTreeSet::from_iter(all.iter().map(Destination::text).cloned());
        let is_unreadable = |one: &Destination| matches!(one, Destination::Unreadable(_));
        if all.iter().any(is_unreadable) || destinations.len() > MAX_DESTINATIONS {
            return None;
        }
        Some(GrantScope {
            subject: Subject::from(actor),
            operation: operation(&mut facts, call)?,
            effect: facts.effect.clone().ok()?,
            destinations,
            arguments: argument_names(&mut facts, call)?,
            labels: labels.clone(),
        })
    }

    pub(super) fn covering<'h>(
        &self,
        history: &'h History,
        actor: &Principal,
        call: &Call,
    ) -> Vec<&'h ActiveGrant> {
        if history.grants.is_empty() {
            return Vec::new();
        }
        let Some(scope) = self.grant_scope(actor, call, &history.labels) else { return Vec::new() };
        history.grants.iter().filter(|grant| grant.scope.covers(&scope)).collect()
    }

    /// The destinations that the rules have no reason to trust, each once. Declared ones come first.
    pub fn new_destinations(&self, actor: &Principal, call: &Call) -> Vec<String> {
        let (history, buffers) = (History::default(), Buffers::default());
        let question = PolicyRequest { actor, call, time: Timestamp::now(), history: &history };
        let all = self.facts(question, &buffers).all_destinations().unwrap_or_default();
        let mut seen = BTreeSet::new();
        let listed = if self.is_contained() { &self.own } else { &self.known };
        let new = all.iter().filter(|one| !listed.covers(one) && seen.insert(one.text()));
        new.map(Destination::text).cloned().collect()
    }
}

/// A plain read goes to its host, whatever its path.
fn scope_of_read(
    actor: &Principal,
    http: &HttpCall,
    labels: &BTreeSet<String>,
) -> Option<GrantScope> {
    // On one host of AWS or a cluster, the path says whose data it is.
    (http.method == Method::GET && http.body.bytes().is_empty() && http.api.is_none()).then(|| {
        GrantScope {
            subject: Subject::from(actor),
            operation: format!(
                "GET {}://{} with any path and query",
                http.scheme.as_str(),
                http.authority()
            ),
            effect: Effect::Read,
            destinations: [http.host.to_string()].into(),
            arguments: header_names(http).collect(),
            labels: labels.clone(),
        }
    })
}

fn header_names(http: &HttpCall) -> impl Iterator<Item = String> {
    let names = http
        .headers
        .keys()
        .filter(|name| *name != CONTENT_TYPE && !is_routine_header(name.as_str()));
    names.map(|name| format!("the header {name}"))
}

fn operation(facts: &mut Facts, call: &Call) -> Option<String> {
    let Some(http) = call.as_http() else { return Some(format!("the tool {}", call.action())) };
    let (scheme, authority, path) = (http.scheme.as_str(), http.authority(), http.path.raw());
    let request = format!("{} {scheme}://{authority}{path}", http.method);
    // Many operations of AWS share one path.
    if let Some(aws) = http.aws() {
        return (!aws.operation.is_empty()).then(|| format!("{request} ({})", aws.operation));
    }
    match graphql::is_request(http) {
        true => Some(format!("{request} ({})", facts.shown(GRAPHQL_FIELDS.as_ref()?)?)),
        false => Some(request),
    }
}

fn argument_names(facts: &mut Facts, call: &Call) -> Option<BTreeSet<String>> {
    let mut names = facts.argument_names(MAX_ARGUMENTS)?;
    names.extend(call.as_http().into_iter().flat_map(header_names));
    (names.len() <= MAX_ARGUMENTS).then_some(names)
}
