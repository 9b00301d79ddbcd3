//! A request to a Kubernetes API server, read as that server reads it for authorization.

pub mod protobuf;

use std::borrow::Cow;

use http::header::HeaderName;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::HttpCall;

/// Each is empty where the request has none, as in Kubernetes' own rules.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// Its name in the config.
    pub cluster: String,
    pub verb: String,
    pub group: String,
    pub resource: String,
    pub subresource: String,
    pub namespace: String,
    pub name: String,
}

impl Request {
    pub const MEMBERS: [&str; 7] =
        ["cluster", "verb", "group", "resource", "subresource", "namespace", "name"];

    /// `path` is what lies below the cluster's URL. An error is a sentence for the agent.
    pub fn read(cluster: &str, call: &HttpCall, path: &str) -> Result<Self, String> {
        check(call)?;
        // The server takes `%2F` for a slash.
        let path = percent_decode_str(path).decode_utf8().map_err(|_| "The path is not UTF-8.")?;
        if path.contains("//") {
            return Err("The path has an empty segment.".into());
        }
        let mut request = Self { cluster: cluster.into(), ..Self::default() };
        match Vec::from_iter(path.trim_matches('/').split('/')).as_slice() {
            ["api", _, rest @ ..] if !rest.is_empty() => request.read_resource(call, rest)?,
            ["apis", group, _, rest @ ..] if !rest.is_empty() => {
                request.group = (*group).into();
                request.read_resource(call, rest)?;
            }
            _ => request.verb = call.method.as_str().to_ascii_lowercase(),
        }
        Ok(request)
    }

    fn read_resource(&mut self, call: &HttpCall, segments: &[&str]) -> Result<(), String> {
        let (verb, segments) = match (segments, call.method.as_str()) {
            (["watch" | "proxy"], _) => return Err("The path names no resource.".into()),
            ([verb @ ("watch" | "proxy"), rest @ ..], _) => (*verb, rest),
            (_, "GET" | "HEAD") => ("get", segments),
            (_, "POST") => ("create", segments),
            (_, "PUT") => ("update", segments),
            (_, "PATCH") => ("patch", segments),
            (_, "DELETE") => ("delete", segments),
            _ => ("", segments),
        };
        let (namespace, segments) = match segments {
            ["namespaces", name] | ["namespaces", name, "status" | "finalize", ..] => {
                (*name, segments)
            }
            ["namespaces", name, rest @ ..] => (*name, rest),
            _ => ("", segments),
        };
        let segment = |at: usize| segments.get(at).copied().unwrap_or_default().to_owned();
        (self.namespace, self.resource, self.name) = (namespace.into(), segment(0), segment(1));
        if verb != "proxy" {
            self.subresource = segment(2);
        }
        self.verb = match verb {
            "delete" if self.name.is_empty() => "deletecollection",
            "get" if self.name.is_empty() => {
                self.name = selected_name(call).unwrap_or_default();
                let is_on = |value: Cow<str>| value != "0" && !value.eq_ignore_ascii_case("false");
                if parameter(call, "watch").is_some_and(is_on) { "watch" } else { "list" }
            }
            verb => verb,
        }
        .into();
        Ok(())
    }

    pub(super) fn members(&self) -> Vec<(&'static str, &str)> {
        let Self { cluster, verb, group, resource, subresource, namespace, name } = self;
        let values = [cluster, verb, group, resource, subresource, namespace, name];
        Self::MEMBERS.into_iter().zip(values.map(String::as_str)).collect()
    }

    pub(super) fn headline(&self) -> String {
        let Self { cluster, verb, group, resource, subresource, namespace, name } = self;
        let parts =
            [(" ", resource), (".", group), ("/", subresource), (" ", name), (" in ", namespace)];
        let given = parts.into_iter().filter(|(_, part)| !part.is_empty());
        let what: String = given.flat_map(|(before, part)| [before, part]).collect();
        // Their verb is `get` or `create`, which would understate them.
        let connects = ["exec", "attach", "portforward", "proxy"].contains(&subresource.as_str());
        let verb = if connects { "connect to" } else { verb };
        format!("{verb}{what} on the cluster {cluster}")
    }
}

fn check(call: &HttpCall) -> Result<(), String> {
    // Dropping these would run the call with more rights than its sender meant.
    let is_impersonation = |name: &HeaderName| name.as_str().starts_with("impersonate-");
    if call.headers.keys().any(is_impersonation) {
        return Err("An agent cannot act as another user. Leave out --as and --as-group.".into());
    }
    // Go drops a parameter that has either.
    let query = call.query.as_deref().unwrap_or_default();
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if query.contains(';') || !query.split('%').skip(1).all(is_escape) {
        return Err("The query has a ; or a % that is not escaped.".into());
    }
    Ok(())
}

fn parameter<'a>(call: &'a HttpCall, wanted: &str) -> Option<Cow<'a, str>> {
    let mut pairs = form_urlencoded::parse(call.query.as_deref()?.as_bytes());
    pairs.find(|(name, _)| name == wanted).map(|(_, value)| value)
}

/// The one name that a list is narrowed to. Where that is in doubt, the list counts as whole.
fn selected_name(call: &HttpCall) -> Option<String> {
    let selector = parameter(call, "fieldSelector").filter(|it| !it.contains('\\'))?;
    // The server sorts the terms, and takes the first.
    let term = selector.split(',').filter_map(|term| term.strip_prefix("metadata.name=")).min()?;
    let name = term.strip_prefix('=').unwrap_or(term);
    (!name.contains(['/', '%', '=']) && ![".", ".."].contains(&name)).then(|| name.into())
}
