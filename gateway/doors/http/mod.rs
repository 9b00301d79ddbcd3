//! The HTTP door: the forward proxy, reverse routes, tunnels and `/holds/<id>`.

mod context;
mod conversation;
mod github;
mod holds;
mod kubernetes;
mod relay;
pub mod request;
mod stream;
mod tunnel;
mod unattended;

use std::pin::pin;
use std::sync::Arc;

use crate::identity::Actor;
use crate::model::call::github::is_github;
use crate::model::call::{aws, git};
use crate::model::{Call, Code, ErrorShape, Refusal, Reply};
use crate::net::address::Origin;
use crate::pipeline::{Admitted, Gateway};
use crate::upstream::Upstreams;
use context::HttpCaller;
pub use context::{OWN_HOST, RequestContext};
pub use tunnel::{ESTABLISHED, Tunnelled, slow_handshake};

#[derive(Clone)]
pub struct HttpDoor {
    gateway: Arc<Gateway>,
    upstreams: Arc<Upstreams>,
}

/// Where a request is addressed.
pub struct Destination<'a> {
    pub origin: Origin,
    /// The reverse route that it came by.
    pub route: Option<&'a str>,
    /// Path and query.
    pub target: &'a str,
}

impl HttpDoor {
    pub fn new(gateway: Arc<Gateway>, upstreams: Arc<Upstreams>) -> Self {
        Self { gateway, upstreams }
    }

    /// Answers one request in full.
    pub async fn serve(
        &self,
        mut context: RequestContext<'_>,
        actor: &Arc<Actor>,
        to: &Destination<'_>,
    ) {
        let mut caller = HttpCaller::new(context.agent, self.gateway.reserve_memory(actor));
        let mut call = match self.read(&mut caller, actor, to).await {
            Ok(call) => call,
            Err(refusal) => {
                let host = Some(to.origin.host.as_str());
                return context.record_refusal(&self.gateway, Some(actor), host, refusal).await;
            }
        };
        if call.as_http().is_some_and(is_github)
            && let Some(found) = Box::pin(self.look_up_repositories(actor, &call)).await
            && let Call::Http(http) = &mut call
        {
            http.repositories = found;
        }
        let git_call = call.as_http().filter(|call| request::is_git(call)).cloned().map(Box::new);
        let socket = call.as_http().filter(|call| call.websocket && self.gateway.is_playback());
        let played_socket =
            socket.filter(|_| caller.agent.model_api.is_some()).cloned().map(Box::new);
        let admitted = self.gateway.admit(actor, call, &mut caller).await;
        // The body stays in memory until the call has ended.
        let _memory = caller.into_memory();
        if let (Err(refusal), Some(call)) = (&admitted, git_call)
            && let Some(reply) = git::refusal_reply(&call, refusal)
        {
            // git reads no answer until it has sent its pack.
            Box::pin(context.agent.discard_body()).await;
            return self.respond(context, Ok(Admitted::Stored(reply))).await;
        }
        if let Err(refusal) = &admitted
            && kubernetes::is_remote_command(context.agent)
            && Box::pin(kubernetes::refuse_remote_command(context.agent, refusal)).await.is_some()
        {
            return;
        }
        match (admitted, played_socket) {
            (Ok(Admitted::Stored(reply)), Some(opening)) if reply.status == 101 => {
                Box::pin(self.play_conversation(context.agent, actor, &opening, reply)).await;
            }
            (admitted, _) => self.respond(context, admitted).await,
        }
    }

    async fn read(
        &self,
        caller: &mut HttpCaller<'_>,
        actor: &Actor,
        to: &Destination<'_>,
    ) -> Result<Call, Refusal> {
        let call = request::call(caller.agent.request(), to);
        if call.is_err() && caller.agent.headers().contains_key(aws::CONTENT_HASH) {
            caller.agent.error_shape = Some(ErrorShape::Aws(aws::ErrorFormat::S3));
        }
        let mut call = Call::Http(call?);
        caller.agent.model_api = self.gateway.rules().model_api(&call);
        caller.agent.error_shape = self.gateway.secrets().error_shape(actor, &call);
        if caller.agent.error_shape == Some(ErrorShape::Kubernetes) {
            kubernetes::check_upgrade(caller.agent)?;
        }
        self.upstreams.check_address(&call)?;
        if let Call::Http(http) = &mut call {
            let limits = self.gateway.limits();
            let most = limits.content.min(limits.body);
            http.body = {
                let read = pin!(request::first_bytes(caller.agent, http, &mut caller.memory, most));
                self.gateway.unless_frozen(actor, read).await?
            };
        }
        Ok(call)
    }

    async fn respond(&self, mut context: RequestContext<'_>, admitted: Result<Admitted, Refusal>) {
        self.close_if_draining(context.agent);
        match admitted {
            Ok(Admitted::Forward(permit)) => self.relay(context, permit).await,
            Ok(Admitted::Stored(Reply { status, headers, body })) => match status.try_into() {
                Ok(code) if status >= 200 && body.is_whole() => {
                    Box::pin(context.agent.reply(code, headers, body.kept.0)).await;
                }
                _ => context.refuse(&answer_not_kept()).await,
            },
            Err(refusal) => context.refuse(&refusal).await,
        }
    }

    fn close_if_draining(&self, agent: &mut crate::net::pingora::Downstream) {
        if self.gateway.shutdown().draining().is_cancelled() {
            agent.close_after_response();
        }
    }
}

fn answer_not_kept() -> Refusal {
    Refusal::new(Code::Spent, "The call has run, and its answer could not be kept.")
}
