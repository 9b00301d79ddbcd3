//! Sends a permit's own call: an HTTP request, a WebSocket upgrade or a tunnel.

use http::header::SEC_WEBSOCKET_KEY;
use http::response::Parts;
use http::{HeaderMap, HeaderValue};

use super::dial::Versions;
use super::guard::{Checked, Target};
use super::response::{ResponseBody, unasked_upgrade};
use super::{Outgoing, Upload, Upstreams};
use crate::model::{Body, Code, Refusal};
use crate::net::address::Origin;
use crate::net::headers::{add_websocket_upgrade, content_length, is_grpc};
use crate::net::pingora::Exchange;
use crate::net::wire::Wire;
use crate::pipeline::{Authority, Permit};
use crate::secrets::Filter;

/// A request whose head is on its way.
pub struct Forwarded<'a> {
    upstreams: &'a Upstreams,
    permit: &'a Permit,
    request: Outgoing<'a>,
    exchange: Exchange,
}

/// A tunnel's destination, which the guard has passed. Nothing is dialled yet.
pub struct Tunnel<'a> {
    upstreams: &'a Upstreams,
    permit: &'a Permit,
    checked: Checked,
    origin: Origin,
}

impl Upstreams {
    /// `websocket_key` is that of the client which is listening, since the answer must fit it. The
    /// call itself may have been stored before that client came.
    pub async fn forward<'a>(
        &'a self,
        permit: &'a Permit,
        websocket_key: Option<HeaderValue>,
    ) -> Result<(Forwarded<'a>, Upload<'a>), Refusal> {
        let call = permit.call().as_http().ok_or_else(other_kind)?;
        let mut headers = call.headers.clone();
        let versions = if call.websocket {
            add_websocket_upgrade(&mut headers);
            headers.remove(SEC_WEBSOCKET_KEY);
            headers.extend(websocket_key.map(|key| (SEC_WEBSOCKET_KEY, key)));
            Versions::H1
        } else if is_grpc(&headers) {
            Versions::Grpc
        } else {
            Versions::Either
        };
        let length = match &call.body {
            Body::Whole(body) => Some(body.0.len() as u64),
            Body::Streamed(_) => content_length(&headers),
        };
        let request = Outgoing {
            authority: Authority::Permit(permit),
            door: permit.call().door(),
            origin: Origin { scheme: call.scheme, host: call.host.clone(), port: call.port },
            method: call.method.clone(),
            path: &call.path,
            query: call.query.as_deref(),
            length,
            versions,
            to_sign: call.aws().map(|_| call),
        };
        let (exchange, writer) = self.open(&request, headers).await?;
        let upload = Upload::new(&self.secrets, permit, call, writer);
        Ok((Forwarded { upstreams: self, permit, request, exchange }, upload))
    }

    pub async fn tunnel<'a>(&'a self, permit: &'a Permit) -> Result<Tunnel<'a>, Refusal> {
        let target = Target::of(permit.call()).filter(|target| target.path.is_none());
        let target = target.ok_or_else(other_kind)?;
        let checked = self.guard.check(Authority::Permit(permit).into(), &target).await?;
        Ok(Tunnel { upstreams: self, permit, checked, origin: target.origin })
    }

    /// For one WebSocket frame from the agent.
    pub fn outgoing_frame_filter(&self, permit: &Permit) -> Filter {
        self.secrets.request_filter(permit.actor(), permit.call())
    }

    /// For one WebSocket frame from the upstream.
    pub fn incoming_frame_filter(&self) -> Result<Filter, Refusal> {
        self.secrets.decoding_filter(&mut HeaderMap::new())
    }
}

impl Forwarded<'_> {
    /// The next head. An interim one is fit for the agent. Safe to cancel.
    pub async fn head(&mut self) -> Result<Parts, Refusal> {
        let mut head = self.exchange.head().await?;
        match head.status.as_u16() {
            100 | 102..200 => self.upstreams.clean_headers(&mut head.headers),
            _ => self.permit.mark_answering(),
        }
        Ok(head)
    }

    /// Makes the final `head` fit for the agent, and gives what follows it.
    pub fn into_body(self, head: &mut Parts) -> Result<ResponseBody, Refusal> {
        self.upstreams.response_body(&self.request, self.exchange, head)
    }

    /// The same after a 101, when what follows is the connection itself.
    pub fn into_websocket(mut self, head: &mut Parts) -> Result<Wire, Refusal> {
        let was_asked = self.permit.call().as_http().is_some_and(|call| call.websocket);
        let wire = self.exchange.upgraded().filter(|_| was_asked).ok_or_else(unasked_upgrade)?;
        self.upstreams.clean_headers(&mut head.headers);
        add_websocket_upgrade(&mut head.headers);
        Ok(wire)
    }
}

impl Tunnel<'_> {
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub async fn connect(self) -> Result<Wire, Refusal> {
        let wire = self.upstreams.dialler.connect(&self.checked, &self.origin).await?;
        Authority::Permit(self.permit).mark_sent();
        Ok(wire)
    }
}

pub(super) fn other_kind() -> Refusal {
    Refusal::new(Code::Blocked, "The permit is for another call than this door can send.")
}
