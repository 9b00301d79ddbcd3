//! Sorts each request to its door, and says who is asking.

use std::sync::Arc;

use http::header::{CONTENT_TYPE, LOCATION, PROXY_AUTHENTICATE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use pingora_core::protocols::http::ServerSession;

use super::ca::Ca;
use super::connection::Link;
use super::limiter::ConnectionLimiter;
use super::token;
use crate::doors::http::request::{self, Asked};
use crate::doors::mcp;
use crate::identity::Actor;
use crate::model::{Code, Door, Refusal, Scheme};
use crate::net::address::Origin;
use crate::net::pingora::server;
use crate::pipeline::Gateway;
use crate::upstream::Upstreams;

/// The gateway's own name for an agent that has nothing but a proxy setting.
pub const OWN_HOST: &str = "tollhouse.internal";

/// All that serves agents.
pub struct Doors {
    pub gateway: Arc<Gateway>,
    pub upstreams: Arc<Upstreams>,
    pub ca: Ca,
    pub seats: Arc<ConnectionLimiter>,
    mcp: Arc<mcp::Servers>,
}

/// A request on its way through a door.
pub struct Visit<'a> {
    pub session: &'a mut ServerSession,
    pub door: Door,
    /// The scheme that was asked for, if the request came by way of the proxy.
    pub proxied: Option<Scheme>,
}

impl Doors {
    /// Writes `<state>/ca.pem`.
    pub async fn new(
        gateway: Arc<Gateway>,
        upstreams: Arc<Upstreams>,
        mcp: Arc<mcp::Servers>,
    ) -> miette::Result<Arc<Self>> {
        let ca = Ca::open(&gateway.config, &gateway.state).await?;
        let seats = ConnectionLimiter::new(&gateway.config.limits);
        Ok(Arc::new(Self { gateway, upstreams, ca, seats, mcp }))
    }

    /// Answers one request in full.
    pub async fn dispatch(&self, session: &mut ServerSession, link: &Link) {
        let asked = self
            .check_fields(session.req_header().headers.len())
            .and_then(|()| Asked::read(session.req_header(), link.tunnel.as_ref()));
        let mut visit = Visit { session, door: Door::Proxy, proxied: None };
        let Asked { origin, target } = match asked {
            Ok(asked) => asked,
            Err(refusal) => {
                return self
                    .turn_away(&mut visit, link.actor.as_deref(), link.host(), refusal)
                    .await;
            }
        };
        visit.proxied = origin.as_ref().map(|origin| origin.scheme);
        let alias = link.actor.as_ref().and_then(|actor| self.gateway.identity.own_name(actor));
        match origin {
            Some(origin)
                if origin.host.as_str() != OWN_HOST && Some(origin.host.as_str()) != alias =>
            {
                match self.identify(&mut visit, link).await {
                    Ok(actor) => self.call(visit, &actor, origin, None, &target).await,
                    Err(refusal) => visit.refuse(&refusal).await,
                }
            }
            _ => self.own_path(visit, link, &target).await,
        }
    }

    async fn own_path(&self, mut visit: Visit<'_>, link: &Link, target: &str) {
        let (first, rest) = split_segment(target);
        let (name, rest) = split_segment(rest);
        if (first, name) == (".well-known", "oauth-protected-resource") {
            Box::pin(self.mcp.serve_metadata(visit.session)).await;
            return finish(visit.session).await;
        } else if target == "/ca.pem" {
            let headers = [(CONTENT_TYPE, HeaderValue::from_static("application/x-pem-file"))];
            let (headers, pem) = (headers.into_iter().collect(), self.ca.pem().into());
            return Box::pin(server::reply(visit.session, StatusCode::OK, headers, pem)).await;
        }
        visit.door = if first == "mcp" { Door::Mcp } else { Door::Route };
        let actor = match self.identify(&mut visit, link).await {
            Ok(actor) => actor,
            Err(refusal)
                if first == "mcp"
                    && visit.proxied.is_none()
                    && refusal.code == Code::Unauthenticated =>
            {
                let challenge = HeaderValue::try_from(self.mcp.challenge(visit.session, name));
                let headers =
                    challenge.into_iter().map(|value| (WWW_AUTHENTICATE, value)).collect();
                return server::refuse_with(visit.session, &refusal, refusal.status(), headers)
                    .await;
            }
            Err(refusal) => return visit.refuse(&refusal).await,
        };
        if let Some(token) = actor.token() {
            token::remove(visit.session.req_header_mut(), token);
        }
        let reason = match first {
            "mcp" if matches!(rest.split('?').next(), Some("" | "/")) => {
                self.mcp.serve(visit.session, &actor, name).await;
                return finish(visit.session).await;
            }
            "holds" => return Box::pin(self.hold(visit, &actor, name, rest)).await,
            "route" => match self.gateway.config.route.get(name) {
                Some(route) => {
                    let target = request::under(&route.url.path, rest);
                    let origin = route.url.origin.clone();
                    return self.call(visit, &actor, origin, Some(name), &target).await;
                }
                None => "There is no route of that name.",
            },
            _ => "The gateway serves /route/<name>/…, /mcp/<name> and /holds/<id>, and is a proxy.",
        };
        self.turn_away(&mut visit, Some(&actor), None, Refusal::new(Code::NotFound, reason)).await;
    }

    /// An HTTP call, by proxy or route.
    async fn call(
        &self,
        mut visit: Visit<'_>,
        actor: &Arc<Actor>,
        origin: Origin,
        route: Option<&str>,
        target: &str,
    ) {
        let mut room = self.gateway.budget.reserve(&actor.agent);
        let read = async {
            let mut call = request::call(visit.session.req_header(), &origin, route, target)?;
            self.upstreams.guard.screen(&request::target(&call))?;
            let most = self.gateway.config.limits.content.min(self.gateway.config.limits.body);
            call.body = request::first_bytes(visit.session, &call, &mut room, most).await?;
            Ok(call)
        };
        match read.await {
            Ok(call) => self.admit(visit, actor, call, room).await,
            Err(refusal) => {
                self.turn_away(&mut visit, Some(actor), Some(origin.host.as_str()), refusal).await;
            }
        }
    }

    /// Who is asking. A refusal is recorded.
    pub async fn identify(
        &self,
        visit: &mut Visit<'_>,
        link: &Link,
    ) -> Result<Arc<Actor>, Refusal> {
        let (gateway, headers) = (&self.gateway, &visit.session.req_header().headers);
        let actor = match (&link.actor, &link.chain) {
            (Some(actor), _) => actor.clone(),
            (None, Some(chain)) => Box::pin(gateway.identify_certified(visit.door, chain)).await?,
            (None, None) => {
                let find =
                    if visit.door == Door::Proxy { token::for_proxy } else { token::for_gateway };
                gateway.identify(visit.door, find(headers).as_deref()).await?
            }
        };
        if let Err(refusal) = actor.check_unexpired().and_then(|()| link.seat.claim(&actor.id)) {
            // No later request on this connection would fare better.
            visit.session.set_keepalive(None);
            return Err(gateway.refuse(visit.door, Some(&actor), None, refusal).await);
        }
        Ok(actor)
    }

    /// Records and sends a refusal that the door made by itself.
    pub async fn turn_away(
        &self,
        visit: &mut Visit<'_>,
        actor: Option<&Actor>,
        host: Option<&str>,
        refusal: Refusal,
    ) {
        // The request has not been inspected, so its host may spell a secret.
        let is_clean =
            |host: &str| self.gateway.secrets.mask(host.to_string().into()) == host.as_bytes();
        let refusal = match host.is_none_or(is_clean) {
            true => refusal,
            false => Refusal::new(Code::Leak, "The request's host holds a credential."),
        };
        let recorded = Box::pin(self.gateway.refuse(visit.door, actor, host, refusal)).await;
        visit.refuse(&recorded).await;
    }
}

impl Visit<'_> {
    /// Sends a refusal that is already recorded.
    pub async fn refuse(&mut self, refusal: &Refusal) {
        let (mut status, mut headers) = (refusal.status(), HeaderMap::new());
        if refusal.code == Code::Unauthenticated && self.proxied.is_some() {
            status = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
            headers
                .insert(PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Tollhouse\""));
        } else if refusal.code == Code::Unauthenticated {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            // git presents the password in its URL only when asked in this way.
            headers.append(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Tollhouse\""));
        }
        if let (Code::Pending, Some(hold)) = (refusal.code, &refusal.hold) {
            let origin = self.proxied.map(|scheme| format!("{}://{OWN_HOST}", scheme.as_str()));
            let location = format!("{}/holds/{hold}", origin.unwrap_or_default());
            headers.extend(HeaderValue::try_from(location).map(|value| (LOCATION, value)));
        }
        Box::pin(server::refuse_with(self.session, refusal, status, headers)).await;
    }
}

/// Splits `/first/rest?query` into `first` and `/rest?query`.
fn split_segment(target: &str) -> (&str, &str) {
    match target.strip_prefix('/') {
        Some(path) => path.split_at(path.find(['/', '?']).unwrap_or(path.len())),
        None => ("", target),
    }
}

/// Sends what a door that writes through Pingora has left unsent.
async fn finish(session: &mut ServerSession) {
    if let Some(mut wire) = server::wire(session)
        && wire.send().await.is_err()
    {
        session.set_keepalive(None);
    }
}
