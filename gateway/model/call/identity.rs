//! When two calls are the same call, for holds and for playback.

use std::collections::BTreeMap;

use blake3::Hash;

use crate::base::form::{self, MAX_FIELDS, Part};
use crate::base::json::{Document, Kind, Value, fold_case};

/// Headers that clients change between attempts, or that say nothing of what a call does. One
/// that ends in `-` is a prefix. Any other header may matter, as one that names an account would.
const ROUTINE_HEADERS: &[&str] = &[
    // Negotiation and framing
    "accept",
    "accept-",
    "content-length",
    "git-protocol",
    "priority",
    "sec-websocket-key",
    "sec-websocket-version",
    // The client and its clock
    "date",
    "user-agent",
    "kubectl-command",
    "kubectl-session",
    "x-amz-date",
    "x-amz-user-agent",
    "x-goog-api-client",
    "x-ms-date",
    "x-stainless-",
    "x-stripe-client-",
    // Attempts
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "amz-sdk-retry",
    "idempotency-key",
    "x-idempotency-key",
    "x-retry-count",
    // Request ids
    "client-request-id",
    "correlation-id",
    "request-id",
    "x-client-request-id",
    "x-correlation-id",
    "x-ms-client-request-id",
    "x-request-id",
    // Tracing
    "b3",
    "baggage",
    "grpc-timeout",
    "grpc-trace-bin",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "uber-trace-id",
    "x-amzn-trace-id",
    "x-b3-",
    "x-cloud-trace-context",
    "x-datadog-",
    "x-trace-id",
];

/// What makes a call the one that it is. Equal identities are the same call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    /// The action, and where it goes.
    pub target: Hash,
    /// The values of each header that counts.
    pub headers: BTreeMap<String, Hash>,
    /// The body or the parameters. `None` while what counts of a body is still to come.
    pub content: Option<Hash>,
}

/// Hashes a sequence of items, so that no two sequences give the same bytes.
#[derive(Default)]
pub(super) struct Hasher(blake3::Hasher);

/// Takes a name in lower case.
pub fn is_routine_header(name: &str) -> bool {
    let fits =
        |routine: &&str| name == *routine || (routine.ends_with('-') && name.starts_with(routine));
    ROUTINE_HEADERS.iter().any(fits)
}

impl Identity {
    /// All of it as one hash.
    pub fn hash(&self) -> Hash {
        let mut hasher = Hasher::default();
        hasher.add(self.target.as_bytes());
        hasher.add(self.content.as_ref().map_or(&[][..], |content| content.as_bytes()));
        for (name, values) in &self.headers {
            hasher.add(name);
            hasher.add(values.as_bytes());
        }
        hasher.finish()
    }
}

pub(super) fn hash_all(items: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Hash {
    let mut hasher = Hasher::default();
    items.into_iter().for_each(|item| hasher.add(item));
    hasher.finish()
}

/// `None` if it is too deep to walk.
pub(super) fn hash_json(json: &Document<impl AsRef<[u8]>>) -> Option<Hash> {
    let mut hasher = Hasher::default();
    hasher.add("json");
    hasher.add_json(json.shallow_root()?);
    Some(hasher.finish())
}

/// `None` if it is too long to sort, or some servers would find other fields in it.
pub(super) fn hash_form(body: &[u8]) -> Option<Hash> {
    let pairs: Vec<_> = form::pairs(body).take(MAX_FIELDS + 1).collect();
    if pairs.len() > MAX_FIELDS || body.iter().any(|byte| b";{\"".contains(byte)) {
        return None;
    }
    let sorted = sort_fields(&pairs, |pair| Some(field_path(&pair.name())));
    Some(hash_all([&b"form"[..]].into_iter().chain(sorted.iter().map(|pair| pair.0))))
}

/// Leaves out the boundary, which a client draws anew for each attempt.
pub(super) fn hash_multipart(parts: &[Part]) -> Hash {
    let sorted = sort_fields(parts, |part| part.name.map(field_path));
    let items = sorted.iter().flat_map(|part| [part.head, part.content]);
    hash_all([&b"multipart"[..]].into_iter().chain(items))
}

/// Sorts by name, unless a name is unknown or one field could overwrite another, as with `a` and
/// `a[b]`. Fields of one name keep their order.
fn sort_fields<T>(fields: &[T], path: impl Fn(&T) -> Option<Vec<String>>) -> Vec<&T> {
    let named: Option<Vec<_>> = fields.iter().map(|field| Some((path(field)?, field))).collect();
    let Some(mut named) = named else { return fields.iter().collect() };
    named.sort_by(|(one, _), (other, _)| one.cmp(other));
    let mut neighbours = named.iter().zip(named.iter().skip(1));
    if neighbours.any(|((one, _), (next, _))| next != one && next.starts_with(one)) {
        return fields.iter().collect();
    }
    named.into_iter().map(|(_, field)| field).collect()
}

/// The steps of a name such as `a[b][][c]`, up to the first list, as the most lenient server
/// reads them. PHP takes a dot or a space for an underscore.
fn field_path(name: &[u8]) -> Vec<String> {
    const MAX_STEPS: usize = 32;
    let name = fold_case(String::from_utf8_lossy(name).trim()).replace(['.', ' '], "_");
    let before_list = name.split("[]").next().unwrap_or_default();
    let steps = before_list.split(['[', ']']).filter(|step| !step.is_empty());
    steps.take(MAX_STEPS).map(str::to_owned).collect()
}

impl Hasher {
    pub fn add(&mut self, item: impl AsRef<[u8]>) {
        let item = item.as_ref();
        self.0.update(&(item.len() as u64).to_be_bytes()).update(item);
    }

    /// Ignores key order, white space and escapes. Numbers keep their digits, which a float would
    /// round.
    pub fn add_json(&mut self, json: Value) {
        match (json.kind(), json.as_str()) {
            (Kind::Object, _) => self.add_members(json.members()),
            (Kind::List, _) => {
                self.add("[");
                json.elements().for_each(|element| self.add_json(element));
                self.add("]");
            }
            (_, Some(text)) => {
                self.add("\"");
                self.add(&*text);
            }
            (_, None) => self.add(json.text()),
        }
    }

    /// Keys that some parser takes for one keep their order, as do those past [`MAX_FIELDS`].
    pub fn add_members<'a>(&mut self, mut members: impl Iterator<Item = (Value<'a>, Value<'a>)>) {
        let mut sorted: Vec<_> = members.by_ref().take(MAX_FIELDS).collect();
        sorted.sort_by_cached_key(|(key, _)| fold_case(&key.to_text()).into_owned());
        self.add("{");
        for (key, value) in sorted.into_iter().chain(members) {
            self.add_json(key);
            self.add_json(value);
        }
        self.add("}");
    }

    pub fn finish(self) -> Hash {
        self.0.finalize()
    }
}
