//! An upstream's response, made fit for the agent.

use bytes::Bytes;
use http::header::ALT_SVC;
use http::response::Parts;
use http::{HeaderMap, Method};

use super::{Outgoing, Upstreams};
use crate::model::{Door, Refusal};
use crate::net::headers::{has_odd_transfer_coding, remove_hop_by_hop};
use crate::net::pingora::Exchange;
use crate::secrets::Filter;

/// A response's body, with secrets masked.
pub struct ResponseBody {
    pub(super) exchange: Exchange,
    /// `None` once the body has ended, or if there is none.
    filter: Option<Filter>,
}

impl Upstreams {
    /// For a response's headers or trailers.
    pub(super) fn clean_headers(&self, headers: &mut HeaderMap) {
        remove_hop_by_hop(headers);
        // It would send the client around the gateway, by HTTP/3.
        headers.remove(ALT_SVC);
        self.secrets.mask_headers(headers);
    }

    /// Takes up a final response whose head has just been read, and cleans that head.
    pub(super) fn response_body(
        &self,
        request: &Outgoing,
        mut exchange: Exchange,
        head: &mut Parts,
    ) -> Result<ResponseBody, Refusal> {
        let headers = &mut head.headers;
        if has_odd_transfer_coding(headers) {
            return Err(Refusal::upstream_failed(
                "The upstream used a transfer coding other than chunked.",
            ));
        }
        self.clean_headers(headers);
        // HTTP/2 lets such a response carry data, which an HTTP/1 client would take for the next.
        let is_bodiless =
            request.method == Method::HEAD || matches!(head.status.as_u16(), 204 | 304);
        let filter = match is_bodiless || exchange.is_over() {
            true => None,
            false if request.door == Door::Mcp => Some(self.secrets.decoding_filter(headers)?),
            false => Some(self.secrets.response_filter(&request.destination(), headers)?),
        };
        Ok(ResponseBody { exchange, filter })
    }
}

impl ResponseBody {
    pub fn has_more(&self) -> bool {
        self.filter.is_some()
    }

    /// The next piece of the body, or `None` at its clean end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        while let Some(filter) = &mut self.filter {
            match filter.pull()? {
                Some(chunk) => return Ok(Some(chunk)),
                None if filter.is_finished() => self.filter = None,
                None => filter.fill(self.exchange.chunk()).await?,
            }
        }
        Ok(None)
    }

    /// They follow the last chunk.
    pub async fn trailers(&mut self, upstreams: &Upstreams) -> Result<Option<HeaderMap>, Refusal> {
        let mut trailers = self.exchange.trailers().await?;
        trailers.iter_mut().for_each(|trailers| upstreams.clean_headers(trailers));
        Ok(trailers)
    }

    /// Keeps the connection for another request. Both messages must have ended.
    pub fn reuse_connection(&mut self) {
        self.exchange.reuse();
    }
}

pub(super) fn unasked_upgrade() -> Refusal {
    Refusal::upstream_failed("The upstream switched protocols unasked.")
}
