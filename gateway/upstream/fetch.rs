//! One request to a configured MCP endpoint.

use bytes::Bytes;
use futures::FutureExt;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tokio::time::timeout;

use super::dial::Versions;
use super::response::{ResponseBody, unasked_upgrade};
use super::{Outgoing, Upstreams};
use crate::base::config::Period;
use crate::identity::Actor;
use crate::model::{Door, Path, Refusal};
use crate::net::activity::{no_answer, stalled};
use crate::net::address::Origin;
use crate::net::headers::remove_hop_by_hop;
use crate::pipeline::Authority;
use crate::secrets::Destination;

/// The address of a configured MCP server.
pub(super) struct McpUrl {
    pub url: url::Url,
    origin: Origin,
    path: Path,
}

/// A response whose body is still to be read: decoded, and with secrets masked.
pub(super) struct Fetched {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: ResponseBody,
    sent_all: bool,
    idle: Period,
}

impl McpUrl {
    pub fn new(url: &url::Url) -> Result<Self, String> {
        let path = url.path().parse().map_err(|error| format!("{error}"))?;
        Ok(Self { origin: Origin::of(url)?, path, url: url.clone() })
    }

    /// Where a redirect leads, if that is on the same origin.
    pub fn redirected(&self, location: &str) -> Option<Self> {
        let mut next = self.url.join(location).ok()?;
        // A server behind a proxy that ends TLS takes itself for plain HTTP.
        if next.scheme() == "http" && self.url.scheme() == "https" {
            next.set_scheme("https").ok()?;
        }
        let is_same = next.origin() == self.url.origin() && !next.authority().contains('@');
        Self::new(&next).ok().filter(|_| is_same)
    }
}

impl Upstreams {
    /// The configured MCP server that a request to this URL would reach.
    pub(super) fn server_at(&self, url: &McpUrl) -> Option<&str> {
        self.guard.server_at(&url.origin, &url.path)
    }

    /// Whether a `[[credential]]` gives requests to this URL their `Authorization`.
    pub(super) fn authorizes(&self, url: &McpUrl, actor: Option<&Actor>) -> bool {
        let McpUrl { origin: Origin { scheme, host, port }, path, .. } = url;
        let to = Destination { scheme: *scheme, host, port: *port, path, configured: true, actor };
        self.secrets.authorizes(&to)
    }

    /// Sends one request, with the endpoint's credentials.
    pub(super) async fn fetch(
        &self,
        authority: Authority<'_>,
        url: &McpUrl,
        method: Method,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Fetched, Refusal> {
        remove_hop_by_hop(&mut headers);
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let request = Outgoing {
            authority,
            door: Door::Mcp,
            origin: url.origin.clone(),
            method,
            path: &url.path,
            query: url.url.query(),
            length: Some(body.len() as u64),
            versions: Versions::Either,
            to_sign: None,
        };
        let (mut exchange, mut writer) = self.open(&request, headers).await?;
        writer.push(body);
        writer.end(None);

        let answered = async {
            // A server that stops reading may still have answered.
            let sent_all = writer.flush().await.is_ok();
            loop {
                let head = exchange.head().await?;
                if head.status.as_u16() >= 200 {
                    return Ok((head, sent_all));
                } else if head.status == StatusCode::SWITCHING_PROTOCOLS {
                    return Err(unasked_upgrade());
                }
            }
        };
        let limits = &self.network.limits;
        let answered = timeout(limits.first_byte.0, answered).await;
        let (mut head, sent_all) =
            answered.unwrap_or_else(|_| Err(no_answer(limits.first_byte)))?;
        let body = self.response_body(&request, exchange, &mut head)?;
        Ok(Fetched {
            status: head.status,
            headers: head.headers,
            body,
            sent_all,
            idle: limits.idle_stream,
        })
    }
}

impl Fetched {
    /// The next piece of the body, or `None` at its clean end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        let chunk = timeout(self.idle.0, self.body.chunk()).await;
        chunk.unwrap_or_else(|_| Err(stalled(self.idle)))
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        // A reader stops at the message that it wanted, when the body's end has often come too.
        let exchange = &mut self.body.exchange;
        if self.sent_all && !exchange.is_h2() && tokio::runtime::Handle::try_current().is_ok() {
            while let Some(Ok(Some(rest))) = exchange.chunk().now_or_never()
                && rest.is_empty()
            {}
            exchange.reuse();
        }
    }
}
