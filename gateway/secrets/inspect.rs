//! What a request carries, looked at before it is decided or recorded.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode;

use super::matcher::SecretMatcher;
use super::scan::{Leak, Scanner};
use super::tokens::is_for_gateway;
use super::{Destination, Filter, Secrets, is_text};
use crate::base::coding::{Coding, Decoder};
use crate::identity::Actor;
use crate::model::{Body, Call, Code, HttpCall, Refusal};

/// The finding for a body that could hide anything.
const UNREADABLE: &str = "unreadable-body";

/// All that `context.findings` can hold.
pub fn finding_kinds() -> Vec<&'static str> {
    super::formats::kinds().chain([UNREADABLE]).collect()
}

/// Two pieces of this length lie within the shortest signature of a JWT. The rest of a token is
/// no secret, and base64 that is broken into lines leaves one of the two whole.
const TOKEN_PIECE: usize = 21;

impl Leak {
    pub(super) fn refusal(self, place: &str) -> Refusal {
        let what = match self {
            Self::Credential => {
                "a credential that only the gateway may send. A client or an MCP server should be \
                 given a placeholder, with the key in a [[credential]]"
            }
            Self::AgentToken => "a Tollhouse token",
        };
        Refusal::new(Code::Leak, format!("The request's {place} holds {what}."))
    }
}

impl Secrets {
    /// Before the decision: fills in the call's findings, and refuses a call that carries the
    /// agent's token or a secret of the gateway's. The refusal's words hold no secret.
    ///
    /// A header that is just the agent's token, or that a credential will replace, is removed.
    pub fn inspect(&self, actor: &Actor, call: &mut Call) -> Result<(), Refusal> {
        let mut scanner = match call {
            Call::Mcp(mcp) if !has_long_word(&mcp.method) && !has_long_word(mcp.params.get()) => {
                Scanner::new(self.vault.clone(), None, true)
            }
            _ => self.scanner(actor, true),
        };
        let findings = match call {
            Call::Http(http) => {
                self.remove_stand_ins(actor, http);
                unescaped_too(&mut scanner, &head(http))
                    .map_err(|leak| leak.refusal("URL or a header"))?;
                if !self.scan_body(&mut scanner, http).map_err(|leak| leak.refusal("body"))? {
                    http.findings.insert(UNREADABLE.into());
                }
                &mut http.findings
            }
            Call::Mcp(mcp) => {
                let mut parts = [mcp.method.as_str(), mcp.params.get()].into_iter();
                let scanned = parts.try_for_each(|part| scanner.finish(part.as_bytes()));
                scanned.map_err(|leak| leak.refusal("message"))?;
                &mut mcp.findings
            }
            Call::Tunnel(tunnel) => {
                let host = tunnel.host.as_str().as_bytes();
                return scanner.finish(host).map_err(|leak| leak.refusal("host name"));
            }
        };
        findings.extend(scanner.kinds().map(str::to_owned));
        Ok(())
    }

    /// For a streamed request body, whose first bytes go through it too, or a WebSocket frame.
    /// It fails before a match leaves.
    pub fn request_filter(&self, actor: &Actor, call: &Call) -> Filter {
        match call {
            Call::Http(http) if http.websocket || matches!(http.body, Body::Streamed(_)) => {
                self.upload_filter(actor, &http.headers, &http.findings)
            }
            _ => Filter::default(),
        }
    }

    pub(super) fn upload_filter(
        &self,
        actor: &Actor,
        headers: &HeaderMap,
        findings: &BTreeSet<String>,
    ) -> Filter {
        let coding = Coding::of(headers).filter(|_| !findings.contains(UNREADABLE));
        let scanner = self.scanner(actor, is_text(headers));
        Filter::upload(headers, coding.unwrap_or(Coding::Identity), scanner, findings.clone())
    }

    fn scanner(&self, actor: &Actor, formats: bool) -> Scanner {
        Scanner::new(self.vault.clone(), self.token_needles(actor), formats)
    }

    fn token_needles(&self, actor: &Actor) -> Option<Arc<SecretMatcher>> {
        let token = actor.token()?;
        let end = token.get(token.len().saturating_sub(2 * TOKEN_PIECE)..)?;
        self.tokens.optionally_get_with_by_ref(end, || {
            let (first, second) = end.split_at_checked(TOKEN_PIECE).unwrap_or((end, ""));
            SecretMatcher::new([first, second]).map(Arc::new)
        })
    }

    /// An SDK wants some API key, so it is given a placeholder or the agent's token.
    fn remove_stand_ins(&self, actor: &Actor, http: &mut HttpCall) {
        let HttpCall { scheme, host, port, path, route, headers, .. } = http;
        let (scheme, port, configured) = (*scheme, *port, route.is_some());
        let to = Destination { scheme, host, port, path, configured, actor: Some(actor) };
        for credential in self.credentials.iter().filter(|credential| credential.covers(&to)) {
            headers.remove(credential.header());
        }
        let own = actor.token().map(str::as_bytes);
        let is_token = |word: &[u8]| own == Some(word) || is_for_gateway(word, &actor.claims);
        let carriers = headers.iter().filter(|(_, value)| is_just(value, &is_token));
        for name in carriers.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            headers.remove(name);
        }
    }

    /// Says whether the body could be read.
    fn scan_body(&self, scanner: &mut Scanner, http: &HttpCall) -> Result<bool, Leak> {
        let (sent, whole) = (http.body.bytes(), matches!(http.body, Body::Whole(_)));
        if whole && sent.is_empty() {
            return Ok(true);
        }
        let kind = http.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        match memchr::memmem::find(kind, b"urlencoded") {
            Some(_) => unescaped_too(scanner, sent)?,
            None => scanner.finish(sent)?,
        }
        let mut decoder = match Coding::of(&http.headers) {
            None => return Ok(false),
            Some(Coding::Identity) => return Ok(true),
            Some(coding) => Decoder::new(coding),
        };
        decoder.push(sent.clone());
        let mut length = 0;
        let readable = loop {
            match decoder.pull() {
                Ok(Some(piece)) if length < self.most_decoded => {
                    length += piece.len();
                    scanner.feed(&piece)?;
                }
                // The rest of a streamed body is scanned as it goes.
                Ok(Some(_)) => break !whole,
                Ok(None) => break !whole || decoder.is_complete(),
                Err(_) => break false,
            }
        };
        scanner.finish(&[]).map(|()| readable)
    }
}

/// Whether there is room for a piece of a token. No spelling of one holds any of these marks.
fn has_long_word(json: &str) -> bool {
    let mut words = json.as_bytes().split(|byte| matches!(byte, b' ' | b'"' | b',' | b':'));
    words.any(|word| word.len() >= TOKEN_PIECE)
}

/// The request line and the headers as one text, with Basic credentials decoded.
fn head(http: &HttpCall) -> Vec<u8> {
    let mut head = Vec::with_capacity(1024);
    let query = http.query.as_deref().unwrap_or_default();
    for part in [http.method.as_str(), " ", http.host.as_str(), http.path.raw(), "?", query] {
        head.extend_from_slice(part.as_bytes());
    }
    for (name, value) in &http.headers {
        for part in [b"\n", name.as_str().as_bytes(), b": ", value.as_bytes()] {
            head.extend_from_slice(part);
        }
        if let Some(pair) = basic(value) {
            head.push(b'\n');
            head.extend(pair);
        }
    }
    head
}

fn unescaped_too(scanner: &mut Scanner, text: &[u8]) -> Result<(), Leak> {
    scanner.finish(text)?;
    match memchr::memchr(b'%', text).map(|_| percent_decode(text).into()) {
        Some(Cow::Owned(unescaped)) => scanner.finish(&unescaped),
        _ => Ok(()),
    }
}

fn basic(value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.as_bytes().split_at_checked(6)?;
    scheme.eq_ignore_ascii_case(b"basic ").then(|| BASE64_STANDARD.decode(encoded).ok())?
}

/// Whether the value is a token alone, after a scheme such as `Bearer`, or half of a Basic pair.
fn is_just(value: &HeaderValue, is_token: &impl Fn(&[u8]) -> bool) -> bool {
    let last_word = value.as_bytes().splitn(2, |byte| *byte == b' ').last();
    last_word.is_some_and(is_token)
        || basic(value).is_some_and(|pair| pair.split(|byte| *byte == b':').any(is_token))
}
