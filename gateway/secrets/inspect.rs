//! What a request carries, looked at before it is decided or recorded.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue};

use super::matcher::SecretMatcher;
use super::scan::{Leak, Scanner};
use super::tokens::is_for_gateway;
use super::{Destination, Filter, Secrets, is_text};
use crate::base::coding::Coding;
use crate::identity::Actor;
use crate::model::call::{Coverage, basic_credentials};
use crate::model::{Call, Code, HttpCall, Refusal};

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
                Scanner::new(self.vault.clone()).with_formats()
            }
            _ => self.scanner(actor).with_formats(),
        };
        if let Call::Http(http) = call {
            self.remove_placeholders(actor, http);
        }
        let coverage = call.scan(self.max_decoded, |part| {
            scanner.scan(part.bytes).map_err(|leak| leak.refusal(part.place))
        })?;
        let unreadable = (coverage == Coverage::UnreadableBody).then_some(UNREADABLE);
        call.add_findings(scanner.kinds().chain(unreadable).map(str::to_owned));
        Ok(())
    }

    /// For a streamed request body, whose first bytes go through it too, or a WebSocket frame.
    /// It fails before a match leaves.
    pub fn request_filter(&self, actor: &Actor, call: &Call) -> Filter {
        match call.as_http().filter(|http| http.websocket || http.body.is_streamed()) {
            Some(http) => self.upload_filter(actor, &http.headers, &http.findings),
            None => Filter::default(),
        }
    }

    pub(super) fn upload_filter(
        &self,
        actor: &Actor,
        headers: &HeaderMap,
        findings: &BTreeSet<String>,
    ) -> Filter {
        let coding = Coding::of(headers).filter(|_| !findings.contains(UNREADABLE));
        let scanner = self.scanner(actor);
        let scanner = if is_text(headers) { scanner.with_formats() } else { scanner };
        Filter::upload(headers, coding.unwrap_or(Coding::Identity), scanner, findings.clone())
    }

    fn scanner(&self, actor: &Actor) -> Scanner {
        Scanner::new(self.vault.clone()).with_token(self.token_matcher(actor))
    }

    fn token_matcher(&self, actor: &Actor) -> Option<Arc<SecretMatcher>> {
        let token = actor.token()?;
        let end = token.get(token.len().saturating_sub(2 * TOKEN_PIECE)..)?;
        self.tokens.optionally_get_with_by_ref(end, || {
            let (first, second) = end.split_at_checked(TOKEN_PIECE).unwrap_or((end, ""));
            SecretMatcher::new([first, second]).map(Arc::new)
        })
    }

    /// An SDK wants some API key, so it is given a placeholder or the agent's token.
    fn remove_placeholders(&self, actor: &Actor, http: &mut HttpCall) {
        let HttpCall { scheme, host, port, path, route, headers, .. } = http;
        let configured = route.is_some();
        let to = Destination {
            scheme: *scheme,
            host,
            port: *port,
            path,
            configured,
            actor: Some(actor),
        };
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
}

/// Whether some word is long enough to be a piece of a token. No spelling of one holds any of these marks.
fn has_long_word(json: &str) -> bool {
    let mut words = json.as_bytes().split(|byte| matches!(byte, b' ' | b'"' | b',' | b':'));
    words.any(|word| word.len() >= TOKEN_PIECE)
}

/// Whether the value is a token alone, after a scheme such as `Bearer`, or half of a Basic pair.
fn is_just(value: &HeaderValue, is_token: &impl Fn(&[u8]) -> bool) -> bool {
    let last_word = value.as_bytes().splitn(2, |byte| *byte == b' ').last();
    last_word.is_some_and(is_token)
        || basic_credentials(value)
            .is_some_and(|pair| pair.split(|byte| *byte == b':').any(is_token))
}
