//! The MCP door, `/mcp/<name>`, and the servers behind it.
//!
//! The gateway is a server to agents (`door`) and a client to servers (`upstream`). Messages pass
//! between the two as raw JSON (`envelope`).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use pingora_core::protocols::http::ServerSession;

use super::{Caller, Tasks, Tenants};
use crate::identity::Actor;
use crate::model::{Code, Door, Refusal};
use crate::net::pingora::server;
use crate::pipeline::Gateway;
use crate::upstream::Upstreams;
use crate::upstream::mcp::{Server, Shared};

pub struct Servers {
    gateway: Arc<Gateway>,
    shared: Arc<Shared>,
    servers: BTreeMap<String, Tenants>,
    /// Signs what an agent hands back later, such as the ids of sessions and tasks.
    key: hmac::Key,
    tasks: Tasks,
    /// The outside issuers at which a client could ask for a token.
    pub issuers: Vec<String>,
}

impl Servers {
    pub fn new(gateway: Arc<Gateway>, upstreams: Arc<Upstreams>) -> miette::Result<Arc<Self>> {
        let config = gateway.config.clone();
        let shared =
            Shared::new(config.clone(), upstreams, gateway.secrets.clone(), gateway.budget.clone());
        let servers = config.mcp.iter().map(|(name, entry)| {
            Ok((name.to_string(), Tenants::new(Server::new(&shared, name.as_str(), entry)?)))
        });
        let issuers = gateway.identity.issuers().iter().map(|issuer| issuer.url().to_owned());
        let servers = Arc::new(Self {
            issuers: issuers.filter(|url| url.starts_with("http")).collect(),
            servers: servers.collect::<miette::Result<_>>()?,
            key: gateway.state.keys.mac("mcp"),
            tasks: Tasks::new(&config),
            gateway,
            shared,
        });
        if !servers.servers.is_empty() {
            tokio::spawn(servers.clone().sweep());
        }
        Ok(servers)
    }

    /// Stops idle processes and forgets idle actors.
    async fn sweep(self: Arc<Self>) {
        let idle = self.gateway.config.limits.idle_process.0;
        let pause = || tokio::time::sleep((idle / 4).min(Duration::from_secs(10)));
        while self.gateway.stopping.run_until_cancelled(pause()).await.is_some() {
            self.servers.values().for_each(|tenants| tenants.sweep(idle));
        }
    }

    /// Answers one request to `/mcp/<name>` in full. The listener has identified the caller.
    pub async fn serve(
        self: &Arc<Self>,
        session: &mut ServerSession,
        actor: &Arc<Actor>,
        name: &str,
    ) {
        let gateway = &*self.gateway;
        let Some(tenants) = self.servers.get(name) else {
            let refusal = Refusal::new(Code::NotFound, "No MCP server has this name.");
            let refusal = Box::pin(gateway.refuse(Door::Mcp, Some(actor), None, refusal)).await;
            return Box::pin(server::refuse(session, &refusal)).await;
        };
        let tenant = &tenants.of(actor);
        let (server, key, tasks) = (&tenants.server, &self.key, &self.tasks);
        super::serve(Caller { gateway, actor, server, tenant, key, tasks }, session).await;
    }

    /// Gives confined servers their way out, once the doors are open.
    pub fn lead_out(&self, outlet: crate::doors::listener::sandboxes::Outlet) {
        self.shared.outlet.get_or_init(|| outlet);
    }

    /// Stops every stdio server.
    pub async fn stop(&self) {
        self.shared.stop().await;
    }
}
