//! Upstream credentials: attached on the way out, masked on the way back, and kept from leaking.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use serde::Deserialize;

use crate::call::{Call, Host, Path, Scheme};
use crate::config::Config;
use crate::identity::Actor;
use crate::pipeline::Permit;
use crate::refusal::Refusal;

/// `[[credential]]`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CredentialConfig {}

pub struct Secrets {}

/// Where a request is about to go.
pub struct Destination<'a> {
    pub scheme: Scheme,
    pub host: &'a Host,
    pub port: u16,
    pub path: &'a Path,
    /// Whether the operator wrote this URL, as a route or an MCP endpoint.
    pub configured: bool,
    /// `None` for `tollhouse tools`.
    pub actor: Option<&'a Actor>,
}

/// Passes a stream on, holding back only what could be the start of a secret.
#[derive(Default)]
pub struct Filter {
    ready: Option<Bytes>,
}

impl Secrets {
    pub fn load(_config: &Arc<Config>) -> miette::Result<Arc<Self>> {
        Ok(Arc::new(Self {}))
    }

    /// Before the decision: fills in the call's findings, and refuses a call that carries the
    /// agent's token or a secret of the gateway's. The refusal's words hold no secret.
    pub fn inspect(&self, _actor: &Actor, _call: &mut Call) -> Result<(), Refusal> {
        Ok(())
    }

    /// After the decision: puts the destination's credentials in place of the agent's, and
    /// adjusts whatever else masking the reply depends on.
    pub async fn attach(
        &self,
        _to: &Destination<'_>,
        _headers: &mut HeaderMap,
    ) -> Result<(), Refusal> {
        Ok(())
    }

    /// For a streamed request body, whose first bytes go through it too. It fails before a
    /// match leaves.
    pub fn request_filter(&self, _permit: &Permit) -> Filter {
        Filter::default()
    }

    /// Masks a response's headers or trailers.
    pub fn mask_headers(&self, _headers: &mut HeaderMap) {}

    /// For a response body. If it must change the coding or length, it corrects `headers`.
    /// Not called for a response without a body.
    pub fn response_filter(
        &self,
        _from: &Destination<'_>,
        _headers: &mut HeaderMap,
    ) -> Result<Filter, Refusal> {
        Ok(Filter::default())
    }

    /// Masks a whole message, such as a line from a stdio server.
    pub fn mask(&self, bytes: Bytes) -> Bytes {
        bytes
    }
}

impl Filter {
    /// Takes in a piece of the stream. Drain [`Self::pull`] before the next.
    pub fn push(&mut self, chunk: Bytes) {
        self.ready = Some(chunk);
    }

    /// Says that the stream has ended. Drain [`Self::pull`] once more.
    pub fn finish(&mut self) {}

    /// The next bounded piece that is safe to send, or `None` until more is pushed.
    pub fn pull(&mut self) -> Result<Option<Bytes>, Refusal> {
        Ok(self.ready.take())
    }
}
