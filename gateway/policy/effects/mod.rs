//! `[[effect]]` entries, which say what an HTTP request does.

mod index;
mod operation;

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::facts::Flow;
use super::facts::{Facts, Known, Unknown, failed};
use super::pattern::{NEAR_MISS, PathPattern};
use super::rule::{self, Field, METHODS, Rule, RuleError, Shape, Source, Validator};
use super::summary::Template;
use crate::model::call::ModelApi;
use crate::model::call::git;
use crate::model::flow::{Audience, ResultKind};
use crate::model::{Call, Effect, Host};
use index::PathIndex;
pub(super) use operation::by_precedence;

/// `[[effect]]`, in the config or in an `effects.toml` file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EffectEntry {
    host: OneOrMany,
    method: Option<OneOrMany>,
    path: Option<OneOrMany>,
    when: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    is: Option<Effect>,
    summary: Option<OneOrMany>,
    #[serde(default)]
    destinations: Vec<String>,
    /// The request is a prompt, to an API of this format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model: Option<ModelApi>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    audience: Option<Audience>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    result: Option<BTreeSet<ResultKind>>,
    /// What `context.operation` calls the request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    operation: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EffectsFile {
    #[serde(default)]
    pub effect: Vec<Spanned<EffectEntry>>,
}

pub(super) struct Entry {
    /// Its file and line, or `[[effect]]` for one in the config.
    pub place: String,
    pub actions: Vec<String>,
    pub paths: Vec<PathPattern>,
    pub when: Option<Rule>,
    /// `None` leaves the effect to other entries.
    pub is: Option<Effect>,
    pub summaries: Vec<Template>,
    pub destinations: Vec<Field>,
    pub audience: Option<Audience>,
    pub result: Option<BTreeSet<ResultKind>>,
    model: Option<ModelApi>,
    pub operation: Option<String>,
}

#[derive(Default)]
pub(super) struct Effects {
    entries: Vec<Entry>,
    hosts: HashMap<String, PathIndex>,
    domains: HashMap<String, PathIndex>,
    /// Those whose `host` is `*`.
    everywhere: PathIndex,
    has_models: bool,
    has_operations: bool,
}

/// An empty list would read as "any", so it is refused.
fn items<'a>(key: &str, several: Option<&'a OneOrMany>) -> Result<&'a [String], RuleError> {
    match several {
        None => Ok(&[]),
        Some(OneOrMany::One(one)) => Ok(std::slice::from_ref(one)),
        Some(OneOrMany::Many(many)) if !many.is_empty() => Ok(many),
        Some(_) => Err(RuleError::new(format!("`{key}` is an empty list"), "List at least one.")),
    }
}

/// The arguments that a pin or an entry names as destinations.
pub(super) fn destination_fields(names: &[String]) -> Result<Vec<Field>, RuleError> {
    let field = |name: &String| Field::new(Source::Args, &name.split('.').collect::<Vec<_>>());
    names.iter().map(field).collect()
}

fn action(method: &str) -> Result<String, RuleError> {
    let known = METHODS.into_iter().chain(["websocket", "tunnel", "tcp"]);
    known.clone().find(|name| name.eq_ignore_ascii_case(method)).map(Into::into).ok_or_else(|| {
        let remedy =
            rule::suggest(method, known, "Write an HTTP method, websocket, tunnel or tcp.");
        RuleError::new(format!("{method:?} is not a method"), remedy)
    })
}

fn condition(when: &str, validator: &mut Validator) -> Result<Rule, RuleError> {
    let text =
        format!("permit (principal, action in Action::\"http\", resource) when {{\n{when}\n}};");
    let parsed = rule::parse("when", &text, validator);
    let rules =
        parsed.map_err(|why| RuleError::new(format!("in `when`: {}", why.message), why.remedy))?;
    let circular =
        [&[Source::Effect, Source::History, Source::Operation][..], &Source::DESTINATIONS].concat();
    match <[Rule; 1]>::try_from(rules) {
        Ok([rule]) if !circular.iter().any(|source| rule.reads(*source)) => Ok(rule),
        _ => Err(RuleError::new(
            "`when` must be one Cedar condition about the request itself",
            "It cannot read the effect, the operation, the history or the destinations.",
        )),
    }
}

impl Effects {
    pub fn add(
        &mut self,
        entry: &EffectEntry,
        place: String,
        validator: &mut Validator,
    ) -> Result<(), RuleError> {
        let paths = items("path", entry.path.as_ref())?.iter().map(|path| PathPattern::parse(path));
        let paths = paths.collect::<Result<Vec<_>, _>>()?;
        for name in items("host", Some(&entry.host))? {
            if name == "*" {
                if entry.when.is_none() {
                    return Err(RuleError::new(
                        "an entry for every host needs `when`",
                        "Name its hosts, or add a condition such as `context has aws`.",
                    ));
                }
                self.everywhere.add(self.entries.len(), &paths);
                continue;
            }
            let (index, bare) = match name.strip_prefix("*.") {
                Some(domain) => (&mut self.domains, domain),
                None => (&mut self.hosts, name.as_str()),
            };
            let remedy = "Write a bare name, or *.example.com for a name and all below it.";
            let host =
                bare.parse::<Host>().map_err(|why| RuleError::new(why.to_string(), remedy))?;
            index.entry(host.to_string()).or_default().add(self.entries.len(), &paths);
        }

        let summaries = items("summary", entry.summary.as_ref())?.iter();
        let actions = items("method", entry.method.as_ref())?.iter();
        if entry.model.is_some() && entry.when.is_some() {
            let remedy =
                "Whether a request is a prompt follows from its host, method and path alone.";
            return Err(RuleError::new("`model` cannot go with `when`", remedy));
        }
        if let Some(name) = &entry.operation
            && (name.is_empty()
                || entry.when.is_some()
                || paths.is_empty()
                || entry.method.is_none())
        {
            return Err(RuleError::new(
                "`operation` needs a name, a `method` and a `path`, and cannot go with `when`",
                "Put the `when` in an entry of its own.",
            ));
        }
        if entry.is.is_none() && entry.audience.is_none() && entry.result.is_none() {
            let remedy = "Add `is = \"read\"`, `\"write\"` or `\"irreversible\"`.";
            return Err(RuleError::new("missing field `is`", remedy));
        }
        // A model's provider is no outsider, and its reply tells the actor nothing new.
        let for_prompts = entry.model.map(|_| (Audience::Own, BTreeSet::new()));
        let (audience, result) = for_prompts.unzip();
        self.has_models |= entry.model.is_some();
        self.has_operations |= entry.operation.is_some();
        self.entries.push(Entry {
            model: entry.model,
            operation: entry.operation.clone(),
            audience: entry.audience.or(audience),
            result: entry.result.clone().or(result),
            actions: actions.map(|method| action(method)).collect::<Result<_, _>>()?,
            when: entry.when.as_ref().map(|when| condition(when, validator)).transpose()?,
            is: entry.is,
            summaries: summaries
                .map(|text| Template::parse(text, &paths))
                .collect::<Result<_, _>>()?,
            destinations: destination_fields(&entry.destinations)?,
            paths,
            place,
        });
        Ok(())
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The names in `host`. Those of whole domains come with `true`.
    pub fn hosts(&self) -> impl Iterator<Item = (&str, bool)> {
        let domains = self.domains.keys().map(|name| (name.as_str(), true));
        self.hosts.keys().map(|name| (name.as_str(), false)).chain(domains)
    }

    /// The entries that could match this call, in the order written.
    pub fn candidates(&self, call: &Call) -> Vec<&Entry> {
        self.candidates_as(call, &call.action(), call.is_opaque())
    }

    fn candidates_as(&self, call: &Call, method: &str, is_opaque: bool) -> Vec<&Entry> {
        let Some(host) = call.host().filter(|_| !self.entries.is_empty()) else {
            return Vec::new();
        };
        let path = call.as_http().map(|http| http.path.normal());
        self.at(host, method, is_opaque, path.as_deref())
    }

    /// With no `path`, the entries for every path.
    pub fn at(
        &self,
        host: &Host,
        method: &str,
        is_opaque: bool,
        path: Option<&str>,
    ) -> Vec<&Entry> {
        let domains = host.domains().filter_map(|domain| self.domains.get(domain));
        let mut positions = Vec::new();
        for index in domains.chain(self.hosts.get(host.as_str())).chain([&self.everywhere]) {
            index.find(path, &mut positions);
        }
        positions.sort_unstable();
        positions.dedup();
        let applies = |entry: &&Entry| match entry.actions.as_slice() {
            [] => !is_opaque,
            actions => actions.iter().any(|action| action == method),
        };
        positions.into_iter().filter_map(|at| self.entries.get(at)).filter(applies).collect()
    }

    pub fn model_api(&self, call: &Call) -> Option<ModelApi> {
        let path = call.as_http().filter(|_| self.has_models)?.path.normal();
        let fits = |entry: &&Entry| {
            entry.paths.is_empty() || entry.paths.iter().any(|it| it.matches(&path))
        };
        // Each message on a WebSocket would be decided as a POST.
        let of_messages = call.is_opaque().then(|| self.candidates_as(call, "POST", false));
        let entries = self.candidates(call).into_iter().chain(of_messages.into_iter().flatten());
        entries.filter(fits).find_map(|entry| entry.model)
    }

    /// Sets the effect and the flow of an HTTP call or a tunnel.
    pub fn classify<'a>(&'a self, facts: &mut Facts<'a, '_>) {
        let entries = self.candidates(facts.question.call);
        let mut flow = Flow::default();
        let default_effect = default_effect(facts.question.call);
        let mut strictest = Ok(Effect::Read);
        loop {
            let this = classify_reading(&entries, facts, &default_effect, &mut flow);
            strictest = strictest.and_then(|before| Ok(before.max(this?)));
            match facts.next_reading() {
                Ok(true) => continue,
                Ok(false) => {}
                Err(_) => {
                    strictest =
                        Err(failed("effect", "depends on too many combinations of elements"))
                }
            }
            break;
        }
        facts.restart_readings();
        facts.flow = strictest.clone().map(|_| flow);
        facts.effect = strictest;
    }
}

fn classify_reading<'a>(
    entries: &[&'a Entry],
    facts: &mut Facts<'a, '_>,
    default_effect: &Known<Effect>,
    flow: &mut Flow<'a>,
) -> Known<Effect> {
    let mut matched = None::<Effect>;
    let mut doubtful = None::<Effect>;
    let (mut audience, mut result) = (None::<Audience>, None::<BTreeSet<ResultKind>>);
    for entry in entries {
        match entry.matches(facts) {
            Ok(false) => continue,
            Ok(true) if entry.fits_method(facts.question.call) => {
                matched = matched.max(entry.is);
                audience = audience.max(entry.audience);
                if let Some(kinds) = &entry.result {
                    result.get_or_insert_default().extend(kinds);
                }
            }
            // An entry that is in doubt can make the call stricter, never milder.
            Ok(true) | Err(Unknown::Failed(_)) => {
                doubtful = doubtful.max(entry.is);
                audience = audience.max(entry.audience.filter(|it| *it == Audience::Open));
                flow.result.extend(entry.result.iter().flatten());
            }
            Err(Unknown::Pending) => return Err(Unknown::Pending),
        }
        for field in &entry.destinations {
            if !flow.destinations.contains(&field) {
                flow.destinations.push(field);
            }
        }
    }
    flow.audience = flow.audience.max(audience.unwrap_or(Audience::Open));
    flow.has_default_result |= result.is_none();
    flow.result.extend(result.into_iter().flatten());
    let doubtful = doubtful.unwrap_or(Effect::Read);
    Ok(matched.map_or(default_effect.clone(), Ok)?.max(doubtful))
}

/// The effect of a call that no entry matches.
fn default_effect(call: &Call) -> Known<Effect> {
    let Some(http) = call.as_http() else { return Ok(Effect::Irreversible) };
    let is_read = match http.method.as_str() {
        _ if http.websocket => false,
        "GET" | "HEAD" | "OPTIONS" => true,
        _ => match git::read(http) {
            Ok(git) => git.is_some_and(|git| git.commands.updates.is_empty()),
            Err(git::Unreadable::NeedsBody) => return Err(Unknown::Pending),
            Err(git::Unreadable::Malformed(_)) => false,
        },
    };
    Ok(if is_read { Effect::Read } else { Effect::Irreversible })
}

impl Entry {
    pub fn names_method(&self) -> bool {
        !self.actions.is_empty()
    }

    /// An entry that names no method speaks only for those that can have so mild an effect.
    pub fn fits_method(&self, call: &Call) -> bool {
        let mildest = match call.as_http().map(|http| http.method.as_str()) {
            Some("GET" | "HEAD" | "OPTIONS") => Effect::Read,
            Some("POST" | "PUT" | "PATCH") => Effect::Write,
            _ => Effect::Irreversible,
        };
        self.names_method() || self.is.is_none_or(|is| is >= mildest)
    }

    /// The entry of an operation speaks for that one alone, although its path may fit others.
    pub fn matches<'a>(&'a self, facts: &mut Facts<'a, '_>) -> Known<bool> {
        match (self.matches_request(facts), &self.operation) {
            (Ok(false), _) => Ok(false),
            (_, Some(own)) if facts.operation()? != own => Ok(false),
            (matches, _) => matches,
        }
    }

    fn matches_request<'a>(&'a self, facts: &mut Facts<'a, '_>) -> Known<bool> {
        let Some(http) = facts.question.call.as_http() else {
            return Ok(self.paths.is_empty() && self.when.is_none());
        };
        if !self.paths.is_empty() {
            let path = http.path.normal();
            if !Shape::Path.fits(&path) {
                return Err(failed("path", "has an empty segment"));
            }
            if !self.paths.iter().any(|pattern| pattern.matches(&path)) {
                let others = facts.other_paths();
                let near = self.paths.iter().any(|pattern| pattern.nearly_matches(&path, others));
                return if near && self.when_holds(facts) != Ok(false) {
                    Err(failed("path", NEAR_MISS))
                } else {
                    Ok(false)
                };
            }
        }
        self.when_holds(facts)
    }

    fn when_holds<'a>(&'a self, facts: &mut Facts<'a, '_>) -> Known<bool> {
        self.when.as_ref().map_or(Ok(true), |when| facts.holds(&when.condition))
    }
}
