//! Says who is asking, and hands each request to its door.

use std::sync::Arc;

use http::header::{CONTENT_TYPE, ORIGIN, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::connection::ConnectionContext;
use super::target::{RequestTarget, split_segment, under};
use super::{Listener, google, token};
use crate::doors::http::{Destination, OWN_HOST, RequestContext};
use crate::identity::Actor;
use crate::model::{Code, Door, Refusal};
use crate::net::address::Origin;
use crate::net::pingora::Downstream;
use crate::pipeline::Credential;

impl Listener {
    /// Answers one request in full.
    pub(super) async fn dispatch(&self, agent: &mut Downstream, connection: &ConnectionContext) {
        let read = self
            .check_fields(agent.headers().len())
            .and_then(|()| RequestTarget::read(agent, connection.tunnel.as_ref()));
        let mut context = RequestContext { agent, door: Door::Proxy, proxied: None };
        let RequestTarget { origin, target } = match read {
            Ok(read) => read,
            Err(refusal) => {
                let actor = connection.actor.as_deref();
                return context
                    .record_refusal(&self.gateway, actor, connection.host(), refusal)
                    .await;
            }
        };
        context.proxied = origin.as_ref().map(|origin| origin.scheme);
        let alias =
            connection.actor.as_ref().and_then(|actor| self.gateway.identity().own_name(actor));
        let is_own =
            |origin: &Origin| [Some(OWN_HOST), alias].contains(&Some(origin.host.as_str()));
        let Some(origin) = origin.filter(|origin| !is_own(origin)) else {
            return self.serve_own_path(context, connection, &target).await;
        };
        match self.identify(&mut context, connection).await {
            Ok(actor) => {
                self.http
                    .serve(context, &actor, &Destination { origin, route: None, target: &target })
                    .await
            }
            Err(refusal) => context.refuse(&refusal).await,
        }
    }

    async fn serve_own_path(
        &self,
        mut context: RequestContext<'_>,
        connection: &ConnectionContext,
        target: &str,
    ) {
        let (first, rest) = split_segment(target);
        let (name, rest) = split_segment(rest);
        let is_metadata = first == ".well-known" && name == "oauth-protected-resource";
        if (is_metadata || first == "mcp") && context.agent.headers().contains_key(ORIGIN) {
            let server = if is_metadata { "" } else { name };
            if Box::pin(self.mcp.allow_cross_origin(context.agent, server)).await {
                return;
            }
        }
        if is_metadata {
            return Box::pin(self.mcp.serve_metadata(context.agent)).await;
        } else if target == "/ca.pem" {
            return Box::pin(self.serve_ca(context.agent)).await;
        } else if matches!(first, "" | "computeMetadata") && google::is_for_metadata(context.agent)
        {
            return Box::pin(google::serve_metadata(context.agent, target)).await;
        }
        context.door = if first == "mcp" { Door::Mcp } else { Door::Route };
        let actor = match self.identify(&mut context, connection).await {
            Ok(actor) => actor,
            Err(refusal) => return Box::pin(self.challenge(context, name, &refusal)).await,
        };
        if let Some(token) = actor.token() {
            token::remove(context.agent, token);
        }
        let reason = match first {
            "mcp" if matches!(rest.split('?').next(), Some("" | "/")) => {
                return self.mcp.serve(context.agent, &actor, name).await;
            }
            "holds" => return Box::pin(self.http.hold(context, &actor, name, rest)).await,
            "route" => match self.routes.get(name) {
                Some(route) => {
                    let target = &under(&route.url.path, rest);
                    let to =
                        Destination { origin: route.url.origin.clone(), route: Some(name), target };
                    return self.http.serve(context, &actor, &to).await;
                }
                None => "There is no route of that name.",
            },
            _ => {
                "The gateway serves /route/<name>/…, /mcp, /mcp/<name> and /holds/<id>, and is a proxy."
            }
        };
        let refusal = Refusal::new(Code::NotFound, reason);
        context.record_refusal(&self.gateway, Some(&actor), None, refusal).await;
    }

    async fn serve_ca(&self, agent: &mut Downstream) {
        let headers = HeaderMap::from_iter([(
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-pem-file"),
        )]);
        agent.reply(StatusCode::OK, headers, self.ca.pem().into()).await;
    }

    /// Refuses a request that was not identified. An MCP client is told where to get a token.
    async fn challenge(&self, mut context: RequestContext<'_>, server: &str, refusal: &Refusal) {
        if context.door != Door::Mcp
            || context.proxied.is_some()
            || refusal.code != Code::Unauthenticated
        {
            return context.refuse(refusal).await;
        }
        let challenge = HeaderValue::try_from(self.mcp.challenge(context.agent, server));
        let headers = challenge.into_iter().map(|value| (WWW_AUTHENTICATE, value)).collect();
        context.agent.refuse(refusal, refusal.status(), headers).await;
    }

    /// Who is asking. A refusal is recorded.
    pub(super) async fn identify(
        &self,
        context: &mut RequestContext<'_>,
        connection: &ConnectionContext,
    ) -> Result<Arc<Actor>, Refusal> {
        let door = context.door;
        let actor = match (&connection.actor, &connection.chain) {
            (Some(actor), _) => actor.clone(),
            (None, Some(chain)) => {
                self.gateway.identify(door, Credential::Certificates(chain)).await?
            }
            (None, None) => {
                let find = if door == Door::Proxy { token::for_proxy } else { token::for_gateway };
                let token = find(context.agent.headers());
                let credential = token.as_deref().map_or(Credential::Missing, Credential::Token);
                self.gateway.identify(door, credential).await?
            }
        };
        if let Err(refusal) =
            actor.check_unexpired().and_then(|()| connection.slot.claim(&actor.id))
        {
            // No later request on this connection would fare better.
            context.agent.close_after_response();
            return Err(self.gateway.refuse(door, Some(&actor), None, refusal).await);
        }
        Ok(actor)
    }
}
