//! Which of GitHub's repositories a call is about.
//!
//! git and REST name one in the path. A GraphQL mutation has only opaque ids, which the gateway
//! asks GitHub about before it decides.

use std::collections::BTreeSet;

use graphql_parser::query::{self, Definition, OperationDefinition, Selection, parse_query};
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Format, graphql};
use crate::base::json::Strict;
use crate::model::{Body, HttpCall, Payload};

const API: &str = "api.github.com";
pub const HOSTS: [&str; 3] = ["github.com", API, "uploads.github.com"];
/// GitHub looks up no more at once.
const MAX_IDS: usize = 100;
const MAX_ID_BYTES: usize = 200;
const MAX_DEPTH: u32 = 32;

const LOOKUP: &str = "query TollhouseRepositories($ids: [ID!]!) { nodes(ids: $ids) { __typename \
    ... on Repository { nameWithOwner } \
    ... on RepositoryNode { repository { nameWithOwner } } \
    ... on Label { repository { nameWithOwner } } \
    ... on Milestone { repository { nameWithOwner } } \
    ... on PullRequestReviewThread { repository { nameWithOwner } } } }";

/// What a mutation may name that lies in no repository: its assignees and reviewers.
const PEOPLE: [&str; 3] = ["User", "Team", "Bot"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    query: String,
    variables: Option<Map<String, Value>>,
    #[serde(rename = "operationName")]
    _operation_name: Option<String>,
}

/// The ids in a request's mutations.
pub struct NodeIds(BTreeSet<String>);

/// An owner's or a repository's name.
pub fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c))
}

pub fn is_github(call: &HttpCall) -> bool {
    HOSTS.contains(&call.host.as_str())
}

/// Each as `owner/name` in lower case. Empty if any is unknown.
pub fn repositories(call: &HttpCall) -> BTreeSet<String> {
    let path = call.path.normal().to_ascii_lowercase();
    let on_site = call.host.as_str() == "github.com";
    let Some(rest) = path.strip_prefix(if on_site { "/" } else { "/repos/" }) else {
        return call.repositories.clone();
    };
    let mut segments = rest.split('/');
    let (owner, name) = (segments.next().unwrap_or_default(), segments.next().unwrap_or_default());
    let name = name.strip_suffix(".git").filter(|_| on_site).unwrap_or(name);
    (is_name(owner) && is_name(name)).then(|| format!("{owner}/{name}")).into_iter().collect()
}

impl NodeIds {
    /// `None` unless the call is a mutation in the plainest form, which no server reads otherwise.
    pub fn of(call: &HttpCall) -> Option<Self> {
        let is_plain = call.host.as_str() == API
            && call.method == Method::POST
            && call.path_and_query() == "/graphql"
            && call.content_type().format() == Some(Format::Json)
            && !call.body.is_streamed();
        let body = is_plain.then(|| call.read_body(graphql::MAX_LENGTH))?;
        let text = str::from_utf8(body.whole(graphql::MAX_LENGTH).ok()?).ok()?;
        Strict { depth: MAX_DEPTH, fold: true }.check(text).ok()?;
        let request: Request = serde_json::from_str(text).ok()?;
        let variables = request.variables.unwrap_or_default();
        let source = Some(&request.query).filter(|query| query.len() <= graphql::MAX_LENGTH)?;
        let document = parse_query::<&str>(source).ok()?;
        // The parser keeps the last of a repeated key, and so would print one colon fewer.
        let colons = |text: &str| text.matches(':').count();
        if source.contains("\\u") || colons(source) != colons(&document.to_string()) {
            return None;
        }
        let mut ids = Self(BTreeSet::new());
        let mutations = document.definitions.iter().filter_map(|definition| match definition {
            Definition::Operation(OperationDefinition::Mutation(mutation)) => Some(mutation),
            _ => None,
        });
        for selection in mutations.flat_map(|mutation| &mutation.selection_set.items) {
            let Selection::Field(field) = selection else { return None };
            for (name, value) in &field.arguments {
                ids.add_literal(name, value, &variables)?;
            }
        }
        (1..=MAX_IDS).contains(&ids.0.len()).then_some(ids)
    }

    fn add_literal<'a>(
        &mut self,
        name: &str,
        value: &query::Value<'a, &'a str>,
        variables: &Map<String, Value>,
    ) -> Option<()> {
        match value {
            // One that is not given could have a default.
            query::Value::Variable(variable) => self.add(name, variables.get(*variable)?),
            query::Value::Object(members) => members
                .iter()
                .try_for_each(|(name, value)| self.add_literal(name, value, variables)),
            query::Value::List(all) => {
                all.iter().try_for_each(|value| self.add_literal(name, value, variables))
            }
            query::Value::String(text) => self.add(name, &text.as_str().into()),
            query::Value::Null => Some(()),
            _ => (!names_ids(name)).then_some(()),
        }
    }

    fn add(&mut self, name: &str, value: &Value) -> Option<()> {
        match value {
            Value::Object(members) => {
                members.iter().try_for_each(|(name, value)| self.add(name, value))
            }
            Value::Array(all) => all.iter().try_for_each(|value| self.add(name, value)),
            _ if value.is_null() || !names_ids(name) => Some(()),
            _ => {
                let id = value.as_str().filter(|id| id.len() <= MAX_ID_BYTES)?;
                self.0.insert(id.into());
                Some(())
            }
        }
    }

    /// The query that asks where they lie, with the authority that `mutation` has.
    pub fn lookup(&self, mutation: &HttpCall) -> HttpCall {
        let mut headers = HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (USER_AGENT, HeaderValue::from_static("tollhouse")),
        ]);
        headers.extend(mutation.headers.get(AUTHORIZATION).map(|it| (AUTHORIZATION, it.clone())));
        let body = json!({ "query": LOOKUP, "variables": { "ids": self.0 } }).to_string();
        let body = Body::Whole(Payload(body.into()));
        HttpCall { headers, body, reading: Default::default(), ..mutation.clone() }
    }

    /// Their repositories, from the answer to [`Self::lookup`]. `None` if one has none.
    pub fn repositories(&self, answer: &[u8]) -> Option<BTreeSet<String>> {
        let answer: Value = serde_json::from_slice(answer).ok()?;
        let nodes = answer.pointer("/data/nodes")?.as_array();
        let nodes = nodes.filter(|nodes| nodes.len() == self.0.len())?;
        let is_person = |node: &Value| {
            node.get("__typename").and_then(Value::as_str).is_some_and(|it| PEOPLE.contains(&it))
        };
        let name = |node: &Value| {
            let name = node.get("repository").unwrap_or(node).get("nameWithOwner")?;
            Some(name.as_str()?.to_ascii_lowercase())
        };
        nodes.iter().filter(|node| !is_person(node)).map(name).collect()
    }
}

fn names_ids(name: &str) -> bool {
    let name = name.strip_suffix('s').unwrap_or(name);
    name == "id" || (name.ends_with("Id") && name != "clientMutationId")
}
