//! What a request carries, looked at before it is decided or recorded.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderValue};

use super::own_token::OwnToken;
use super::scan::{Leak, Scanner};
use super::tokens::is_for_gateway;
use super::{Destination, Filter, Secrets, is_text};
use crate::base::coding::Coding;
use crate::identity::Actor;
use crate::model::call::{Coverage, basic_credentials};
use crate::model::{Call, Code, HttpCall, Refusal};
use crate::net::headers::lists;

/// The finding for a body that could hide anything.
const UNREADABLE: &str = "unreadable-body";

/// All that `context.findings` can hold.
pub fn finding_kinds() -> Vec<&'static str> {
    super::formats::kinds().chain([UNREADABLE]).collect()
}

impl Leak {
    pub(super) fn refusal(self, place: &str) -> Refusal {
        let what = match self {
            Self::Credential => {
                "a credential that only the gateway may send. A client or an MCP server should be \
                 given a placeholder, with the key in a [[credential]] or among its `sandbox.keys`"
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
        let mut scanner = self.scanner(actor).with_formats();
        if let Call::Http(http) = call {
            self.read_api(actor, http)?;
            self.remove_placeholders(actor, http);
        }
        let coverage = call.scan(self.max_decoded, |part| {
            scanner.scan(part.bytes).map_err(|leak| leak.refusal(part.place))
        })?;
        // Under the framing, a coding is part of the object, as it is of any compressed file.
        let is_object = call.as_http().is_some_and(is_chunked_for_s3);
        let unreadable = (coverage == Coverage::UnreadableBody && !is_object).then_some(UNREADABLE);
        call.add_findings(scanner.kinds().chain(unreadable).map(str::to_owned));
        Ok(())
    }

    /// For a streamed request body, whose first bytes go through it too, or a WebSocket frame.
    /// It fails before a match leaves.
    pub fn request_filter(&self, actor: &Actor, call: &Call) -> Filter {
        match call.as_http().filter(|http| http.websocket || http.body.is_streamed()) {
            // A secret may lie across two chunks. And SDKs take an object's type from its file's name.
            Some(http) if http.aws().is_some() => {
                let is_chunked = is_chunked_for_s3(http);
                let coding = if is_chunked {
                    Coding::AwsChunked
                } else {
                    coding(&http.headers, &http.findings)
                };
                Filter::upload(
                    &http.headers,
                    coding,
                    self.scanner(actor).with_formats(),
                    http.findings.clone(),
                )
            }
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
        let scanner = self.scanner(actor);
        let scanner = if is_text(headers) { scanner.with_formats() } else { scanner };
        Filter::upload(headers, coding(headers, findings), scanner, findings.clone())
    }

    fn scanner(&self, actor: &Actor) -> Scanner {
        let token = actor.token().and_then(|token| OwnToken::new(&self.tokens, token));
        Scanner::new(self.vault.clone()).with_token(token)
    }

    /// An SDK wants some API key, so it is given a placeholder or the agent's token.
    fn remove_placeholders(&self, actor: &Actor, http: &mut HttpCall) {
        let lent = self.loans.to(Some(actor));
        for credential in self.with_lent(&lent) {
            if credential.covers(&Destination::of(http, actor)) {
                http.headers.remove(credential.header());
            }
        }
        let headers = &mut http.headers;
        let own = actor.token().map(str::as_bytes);
        let is_token = |word: &[u8]| own == Some(word) || is_for_gateway(word, &actor.claims);
        let carriers = headers.iter().filter(|(_, value)| is_just(value, &is_token));
        for name in carriers.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            headers.remove(name);
        }
    }
}

fn is_chunked_for_s3(call: &HttpCall) -> bool {
    call.aws().is_some_and(|it| it.service == "s3")
        && lists(&call.headers, "content-encoding", "aws-chunked")
}

fn coding(headers: &HeaderMap, findings: &BTreeSet<String>) -> Coding {
    Coding::of(headers).filter(|_| !findings.contains(UNREADABLE)).unwrap_or(Coding::Identity)
}

/// Whether the value is a token alone, after a scheme such as `Bearer`, or half of a Basic pair.
fn is_just(value: &HeaderValue, is_token: &impl Fn(&[u8]) -> bool) -> bool {
    let last_word = value.as_bytes().splitn(2, |byte| *byte == b' ').last();
    last_word.is_some_and(is_token)
        || basic_credentials(value)
            .is_some_and(|pair| pair.split(|byte| *byte == b':').any(is_token))
}
