//! Opens the attributes that have members: the body, the query, headers, claims, git, GitHub, GraphQL, AWS and Kubernetes.

use std::borrow::Cow;
use std::cell::OnceCell;

use serde_json::Value;

use super::names::Spelling;
use super::node::{Flaw, Node, NodeId};
use super::{Facts, Known, Unknown, body, form};
use crate::base::json::{self, Document, Json, Kind};
use crate::model::call::git::{self, Unreadable};
use crate::model::call::{Format, Reading, github, graphql};
use crate::model::{Call, HttpCall, Principal};
use crate::policy::rule::{Field, Source};

/// The steps to a field. What a rule sees one at a time is kept in a list named `each`.
pub(super) fn route(field: &Field) -> impl Iterator<Item = &str> {
    let each = matches!(
        (field.source, field.steps.first().map(String::as_str)),
        (Source::Git, Some("ref" | "deletion"))
            | (Source::Github, Some("repository"))
            | (Source::Aws, Some("account"))
            | (Source::Graphql, Some("operation" | "field"))
    );
    each.then_some("each[]").into_iter().chain(field.steps.iter().map(String::as_str))
}

fn unreadable(what: &str, why: impl std::fmt::Display) -> Unknown {
    Unknown::Failed(format!("{what} {why}").into())
}

/// Facts that the gateway works out are read in the same way as an agent's JSON.
fn keep<'a>(buffer: &'a OnceCell<Json>, facts: &Value) -> Node<'a> {
    Node::Json(json::Value::of(buffer.get_or_init(|| json::raw(facts))))
}

impl<'a, 'c: 'a> Facts<'a, 'c> {
    pub(super) fn root(&mut self, source: Source) -> Known<Option<NodeId>> {
        if let Some((_, known)) = self.roots.iter().find(|(other, _)| *other == source) {
            return known.clone();
        }
        let root = self.open(source).map(|node| node.map(|node| self.tree.add(node)));
        self.roots.push((source, root.clone()));
        root
    }

    fn open(&mut self, source: Source) -> Known<Option<Node<'a>>> {
        let buffers = self.buffers;
        let settings = &self.rules.snapshot.settings;
        Ok(match (source, self.question.call) {
            (Source::Claims, _) => Some(keep(&buffers.claims, &claims(self.question.actor))),
            (Source::Args, _) if self.hypothetical => return Err(Unknown::Pending),
            (Source::Args, Call::Mcp(mcp)) => {
                let arguments = mcp.arguments().unwrap_or(json::Value::EMPTY_OBJECT);
                let json = buffers.arguments.get_or_init(|| Document::from(arguments));
                Some(body::within_depth(json, settings).map_err(|why| unreadable("it", why))?)
            }
            (Source::Args, Call::Http(http)) => {
                let parsed = body::parse(http, self.body(http)?, settings);
                Some(parsed.map_err(|why| unreadable("the body", why))?)
            }
            (Source::Query, Call::Http(http)) => {
                let pairs = form::parse(http.query.as_deref().unwrap_or_default().as_bytes());
                Some(Node::Form(pairs.map_err(|why| unreadable("it", why))?))
            }
            (Source::Headers, Call::Http(http)) => Some(Node::Headers(&http.headers)),
            (Source::Git, Call::Http(http)) => git(http)?.map(|facts| keep(&buffers.git, &facts)),
            (Source::Github, Call::Http(http)) if github::is_github(http) => {
                let names = github::repositories(http).into_iter();
                let each = names.map(|name| serde_json::json!({ "repository": name }));
                Some(keep(&buffers.github, &serde_json::json!({ "each": Value::from_iter(each) })))
            }
            (Source::Graphql, Call::Http(http)) if graphql::is_request(http) => {
                let facts = self.graphql(http)?;
                Some(keep(&buffers.graphql, &facts))
            }
            (Source::Aws | Source::Kubernetes, call) => call
                .api()
                .filter(|api| api.name() == source.name())
                .map(|api| keep(&buffers.api, &api.facts())),
            _ => None,
        })
    }

    pub(super) fn body(&self, http: &HttpCall) -> Known<&'a Reading> {
        if http.body.is_streamed() {
            return Err(Unknown::Pending);
        }
        Ok(self.buffers.body.get_or_init(|| http.read_body(self.rules.snapshot.settings.body)))
    }

    /// Every operation of every document counts, whichever `operationName` picks.
    fn graphql(&mut self, http: &'c HttpCall) -> Known<Value> {
        let wrong = |why: Flaw| unreadable("the GraphQL request", why);
        if http.websocket {
            return Err(wrong("travels inside a WebSocket".into()));
        }
        let mut documents = Vec::new();
        if let Some(query) = self.root(Source::Query)? {
            documents.extend(document(self.tree.node(query)).map_err(wrong)?);
        }
        if http.content_type().format() == Some(Format::Graphql) {
            let body = self.body(http)?.whole(self.rules.snapshot.settings.body);
            documents
                .push(String::from_utf8_lossy(body.map_err(|why| unreadable("the body", why))?));
        } else if let Some(body) = self.root(Source::Args)? {
            match self.tree.node(body) {
                batch @ Node::Json(json) if json.kind() == Kind::List => {
                    for request in batch.elements().map_err(wrong)? {
                        documents.push(document(&request).map_err(wrong)?.unwrap_or_default());
                    }
                }
                request => documents.extend(document(request).map_err(wrong)?),
            }
        }
        let selected = graphql::selected(&documents).map_err(|why| wrong(why.into()))?;
        let each = selected
            .iter()
            .map(|one| serde_json::json!({ "operation": one.operation, "field": one.field }));
        let fields: Vec<_> = selected.iter().map(|one| &one.field).collect();
        Ok(serde_json::json!({ "fields": fields, "each": Value::from_iter(each) }))
    }
}

fn document<'a>(request: &Node<'a>) -> Result<Option<Cow<'a, str>>, Flaw> {
    let about = |flaw| Flaw::from(format!("has a `query` that {flaw}"));
    for stored in ["documentId", "doc_id", "queryId"] {
        if request.member(stored, Spelling::Case).map_err(about)?.is_some() {
            return Err("names a stored document".into());
        }
    }
    request
        .member("query", Spelling::Case)
        .and_then(|query| query.map(|node| node.text()).transpose())
        .map_err(about)
}

fn git(http: &HttpCall) -> Known<Option<Value>> {
    let read = git::read(http).map_err(|error| match error {
        Unreadable::NeedsBody => Unknown::Pending,
        Unreadable::Malformed(why) => unreadable("the git request is malformed:", why),
    });
    Ok(read?.map(|git| {
        let updates = git.commands.updates.iter();
        let mut each: Vec<_> = updates
            .clone()
            .map(|one| serde_json::json!({ "ref": one.name, "deletion": one.deletes() }))
            .collect();
        if each.is_empty() {
            each.push(serde_json::json!({ "deletion": false }));
        }
        serde_json::json!({
            "operation": git.operation.as_str(),
            "options": git.commands.options,
            "repository": git.repository,
            "refs": updates.map(|one| &one.name).collect::<Vec<_>>(),
            "each": each,
        })
    }))
}

/// Issuers send `scope` as a list or as one string with spaces.
fn claims(actor: &Principal) -> Value {
    let mut claims = actor.claims.clone();
    if let Some(scope) = claims.get_mut("scope")
        && let Some(text) = scope.as_str()
    {
        *scope = text.split_whitespace().collect();
    }
    Value::Object(claims)
}
