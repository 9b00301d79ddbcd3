//! An HTTP request, or the opening of a WebSocket.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use blake3::Hash;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

use super::identity::{self, Identity, is_routine_header};
use super::{
    Api, ContentType, Coverage, Door, Format, Host, MAX_DECODED, Path, Reading, ReadingCache,
    ScanPart, aws, git, kubernetes,
};
use crate::base::coding::Fault;
use crate::base::form;
use crate::base::text::escape_bytes;
use crate::model::{Payload, encoding};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    Http,
    Https,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HttpCall {
    #[serde(with = "encoding::method")]
    pub method: Method,
    pub scheme: Scheme,
    pub host: Host,
    pub port: u16,
    pub path: Path,
    /// As sent, without the `?`.
    pub query: Option<String>,
    /// End-to-end headers only: no `Host`, no hop-by-hop field and no agent token.
    #[serde(with = "encoding::headers")]
    pub headers: HeaderMap,
    pub body: Body,
    /// The reverse route it came by. The fields above describe the route's target.
    pub route: Option<String>,
    pub websocket: bool,
    /// Kinds of secret seen in the request.
    pub findings: BTreeSet<String>,
    /// Kinds of secret that were taken out of a prompt.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub redacted: BTreeSet<String>,
    /// It is one message on a model's WebSocket, and has that socket's URL and headers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub message: bool,
    /// Where GitHub said that the ids of a GraphQL mutation lie. Empty if it knew one of none.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub repositories: BTreeSet<String>,
    /// What it asks of AWS or of a cluster. The gateway signs for AWS only what has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api: Option<Arc<Api>>,
    #[serde(skip)]
    pub reading: ReadingCache,
}

/// A request body as sent, still in its `Content-Encoding`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Whole(Payload),
    /// Only these first bytes, perhaps none, were read before the decision.
    Streamed(Payload),
}

impl Scheme {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }

    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

impl Body {
    pub fn empty() -> Self {
        Self::Whole(Payload::default())
    }

    pub fn is_streamed(&self) -> bool {
        matches!(self, Self::Streamed(_))
    }

    /// Whether it is known to have no bytes.
    pub fn is_empty(&self) -> bool {
        !self.is_streamed() && self.bytes().is_empty()
    }

    /// The bytes read so far.
    pub fn bytes(&self) -> &bytes::Bytes {
        match self {
            Self::Whole(payload) | Self::Streamed(payload) => &payload.0,
        }
    }
}

impl HttpCall {
    /// Host and port as a `Host` header spells them.
    pub fn authority(&self) -> String {
        if self.port == self.scheme.default_port() {
            self.host.to_string()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }

    pub fn path_and_query(&self) -> String {
        match &self.query {
            Some(query) => format!("{}?{query}", self.path.raw()),
            None => self.path.raw().to_owned(),
        }
    }

    pub fn url(&self) -> String {
        format!("{}://{}{}", self.scheme.as_str(), self.authority(), self.path_and_query())
    }

    pub fn aws(&self) -> Option<&aws::Request> {
        if let Some(Api::Aws(request)) = self.api.as_deref() { Some(request) } else { None }
    }

    pub fn content_type(&self) -> ContentType<'_> {
        ContentType(&self.headers)
    }

    /// The body's one reading, decoded past `limit` bytes if it has that many.
    pub fn read_body(&self, limit: usize) -> Arc<Reading> {
        self.reading.get(&self.headers, self.body.bytes(), limit)
    }

    pub fn action(&self) -> &str {
        if self.websocket { "websocket" } else { self.method.as_str() }
    }

    /// For a WebSocket's opening: one of the messages that follow it.
    pub fn with_message(&self, text: bytes::Bytes) -> Self {
        let is_kept = |name: &HeaderName| !name.as_str().starts_with("sec-websocket-");
        let headers = self.headers.iter().filter(|(name, _)| is_kept(name));
        let mut headers: HeaderMap =
            headers.map(|(name, value)| (name.clone(), value.clone())).collect();
        headers.remove(CONTENT_ENCODING);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let (body, reading) = (Body::Whole(Payload(text)), ReadingCache::default());
        Self {
            method: Method::POST,
            websocket: false,
            message: true,
            headers,
            body,
            reading,
            ..self.clone()
        }
    }

    pub fn door(&self) -> Door {
        if self.route.is_some() { Door::Route } else { Door::Proxy }
    }

    pub(super) fn trace_parent(&self) -> Option<Cow<'_, str>> {
        self.headers.get("traceparent")?.to_str().ok().map(Cow::from)
    }

    /// Whether its path ends as those of models' APIs do.
    pub fn has_prompts_path(&self) -> bool {
        let ends = [
            "/completions",
            "/responses",
            "/v1/messages",
            "/embeddings",
            ":generateContent",
            ":streamGenerateContent",
        ];
        ends.iter().any(|end| self.path.raw().ends_with(end))
    }

    pub(super) fn headline(&self) -> String {
        let way = if self.message { " (by WebSocket)" } else { "" };
        let request = format!("{} {}{way}", self.action(), self.url());
        self.api.as_ref().map_or(request.clone(), |api| format!("{} ({request})", api.headline()))
    }

    pub(super) fn transcript(&self) -> String {
        let mut text = format!("{} {}\n", self.method, self.url());
        for (name, value) in &self.headers {
            let _ = writeln!(text, "{name}: {}", escape_bytes(value.as_bytes()));
        }
        let _ = match self.read_body(MAX_DECODED).whole(MAX_DECODED) {
            Ok(body) => write!(text, "\n{}{}", self.in_words(body), escape_bytes(body)),
            Err(why) => write!(text, "\n(The body {why}.)\n{}", escape_bytes(self.body.bytes())),
        };
        text
    }

    /// What a body in a known binary format says, to stand before its bytes.
    fn in_words(&self, body: &[u8]) -> String {
        let mut words = aws::cbor::body_as_json(self).map(|json| json + "\n").unwrap_or_default();
        kubernetes::protobuf::each_value(self, body, |name, value| {
            let _ = writeln!(words, "{}: {value:?}", name.escape_debug());
        });
        if words.is_empty() {
            words
        } else {
            format!("(The body, decoded:)\n{words}\n(As sent:)\n")
        }
    }

    pub(super) fn identity(&self, headers_read: &[String]) -> Identity {
        let (content, covered) = self.content_identity();
        let counts = |name: &&HeaderName| {
            headers_read.iter().any(|read| read == name.as_str())
                || !(is_routine_header(name.as_str()) || covered.as_ref() == Some(name))
        };
        let names = self.headers.keys().filter(counts);
        let route = self.route.as_deref().unwrap_or_default();
        Identity {
            target: identity::hash_all([
                if self.message { "message" } else { self.action() },
                &self.url(),
                route,
            ]),
            headers: names
                .map(|name| (name.to_string(), identity::hash_all(self.headers.get_all(name))))
                .collect(),
            content,
        }
    }

    /// The hash of what the body means, and any header that changes with its spelling alone.
    fn content_identity(&self) -> (Option<Hash>, Option<HeaderName>) {
        if let Some(push) = git::push_identity(self) {
            return (Some(identity::hash_all([&b"push"[..], &push])), Some(CONTENT_ENCODING));
        }
        let format = self.content_type().format();
        let is_multipart = matches!(format, Some(Format::Multipart { .. }));
        if self.body.is_streamed() {
            return (None, is_multipart.then_some(CONTENT_TYPE));
        }
        let reading = self.read_body(MAX_DECODED);
        let Ok(body) = reading.whole(MAX_DECODED) else {
            return (Some(identity::hash_all([&b"sent"[..], self.body.bytes()])), None);
        };
        let parsed = match format {
            Some(Format::Json) => reading.json().ok().and_then(identity::hash_json),
            Some(Format::Form) => identity::hash_form(body),
            Some(Format::Multipart { boundary }) => {
                form::parts(body, &boundary).map(|parts| identity::hash_multipart(&parts))
            }
            _ => None,
        };
        match parsed {
            Some(hash) => (Some(hash), is_multipart.then_some(CONTENT_TYPE)),
            None => (Some(identity::hash_all([&b"decoded"[..], body])), None),
        }
    }

    pub(super) fn scan<E>(
        &self,
        limit: usize,
        mut scan: impl FnMut(ScanPart) -> Result<(), E>,
    ) -> Result<Coverage, E> {
        scan_escaped(ScanPart { place: "URL or a header", bytes: &self.head() }, &mut scan)?;
        if self.body.is_empty() {
            return Ok(Coverage::Complete);
        }
        let reading = self.read_body(limit);
        let is_decoded =
            reading.is_decompressed() || reading.bytes().len() != self.body.bytes().len();
        let decompressed = is_decoded.then(|| reading.bytes());
        for bytes in [self.body.bytes()].into_iter().chain(decompressed) {
            let part = ScanPart { place: "body", bytes };
            if self.content_type().mentions("urlencoded") {
                scan_escaped(part, &mut scan)?;
            } else {
                scan(part)?;
            }
        }
        Ok(match reading.whole(limit) {
            Ok(_) | Err(Fault::AwsChunked | Fault::SecondStream) => Coverage::Complete,
            // The rest of a streamed body is scanned as it goes.
            Err(Fault::Unfinished | Fault::TooLong(_)) if self.body.is_streamed() => {
                Coverage::Complete
            }
            Err(_) => Coverage::UnreadableBody,
        })
    }

    /// The request line and the headers as one text, with Basic credentials decoded.
    fn head(&self) -> Vec<u8> {
        let mut head = Vec::with_capacity(1024);
        let query = self.query.as_deref().unwrap_or_default();
        for part in [self.method.as_str(), " ", self.host.as_str(), self.path.raw(), "?", query] {
            head.extend_from_slice(part.as_bytes());
        }
        for (name, value) in &self.headers {
            for part in [b"\n", name.as_str().as_bytes(), b": ", value.as_bytes()] {
                head.extend_from_slice(part);
            }
            if let Some(pair) = basic_credentials(value) {
                head.push(b'\n');
                head.extend(pair);
            }
        }
        head
    }
}

/// Scans a part as it is, and again without its percent-encoding.
fn scan_escaped<E>(
    ScanPart { place, bytes }: ScanPart,
    scan: &mut impl FnMut(ScanPart) -> Result<(), E>,
) -> Result<(), E> {
    scan(ScanPart { place, bytes })?;
    match memchr::memchr(b'%', bytes).map(|_| percent_decode(bytes).into()) {
        Some(Cow::Owned(unescaped)) => scan(ScanPart { place, bytes: &unescaped }),
        _ => Ok(()),
    }
}

/// The `user:password` of a `Basic` header.
pub fn basic_credentials(value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.as_bytes().split_at_checked(6)?;
    scheme.eq_ignore_ascii_case(b"basic ").then(|| BASE64_STANDARD.decode(encoded).ok())?
}
