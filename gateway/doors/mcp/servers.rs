//! The door's servers by name, and the upkeep of what it remembers of their users.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;

use super::session::{ActorState, ServerActors};
use super::tasks::Tasks;
use super::{Context, merged, single};
use crate::identity::Actor;
use crate::keys::Keys;
use crate::model::{Code, Door, Refusal};
use crate::net;
use crate::net::pingora::Downstream;
use crate::pipeline::Gateway;
use crate::upstream::mcp::{OAuth, Runtime, Server, ServerConfigs};

pub struct McpDoor {
    pub(super) gateway: Arc<Gateway>,
    pub(super) servers: BTreeMap<String, ServerActors>,
    /// Signs what an agent hands back later, such as the ids of sessions and tasks.
    pub(super) keys: Arc<Keys>,
    tasks: Tasks,
    pub(super) sessions: merged::Sessions,
    /// All that any server lists.
    pub(super) origins: Vec<url::Origin>,
    /// The outside issuers at which a client could ask for a token.
    pub(super) issuers: Vec<String>,
    pub(super) listens_with_tls: bool,
}

impl McpDoor {
    pub fn new(
        gateway: Arc<Gateway>,
        runtime: &Arc<Runtime>,
        configs: &ServerConfigs,
        keys: &Arc<Keys>,
        network: &net::Settings,
    ) -> miette::Result<Arc<Self>> {
        let servers = configs.iter().map(|(name, entry)| {
            Ok((name.to_string(), ServerActors::new(Server::new(runtime, name.as_str(), entry)?)))
        });
        let issuers = gateway.identity().issuers().iter().map(|issuer| issuer.url().to_owned());
        let door = Arc::new(Self {
            issuers: issuers.filter(|url| url.starts_with("http")).collect(),
            servers: servers.collect::<miette::Result<_>>()?,
            keys: keys.clone(),
            sessions: merged::Sessions::new(),
            origins: configs
                .values()
                .flat_map(|it| &it.get_ref().origins)
                .map(url::Url::origin)
                .collect(),
            tasks: Tasks::new(gateway.limits().body, gateway.approval_lapse()),
            listens_with_tls: network.egress.listens_with_tls(),
            gateway,
        });
        if !door.servers.is_empty() {
            door.gateway.shutdown().spawn_loop(door.clone().keep_sweeping());
        }
        Ok(door)
    }

    /// Stops idle processes and forgets idle actors.
    async fn keep_sweeping(self: Arc<Self>) {
        let idle = self.gateway.limits().idle_process.0;
        while self.gateway.shutdown().pause((idle / 4).min(Duration::from_secs(10))).await {
            self.servers.values().for_each(|actors| actors.sweep(idle));
        }
    }

    /// The servers at which each person has an account of their own.
    pub fn personal_sign_ins(&self) -> Vec<Arc<OAuth>> {
        self.servers.values().filter_map(|it| it.server.personal_sign_in().cloned()).collect()
    }

    /// Answers one request to `/mcp/<name>` in full, or with no name to `/mcp`. The listener has
    /// identified the caller.
    pub async fn serve(&self, agent: &mut Downstream, actor: &Arc<Actor>, name: &str) {
        if name.is_empty() {
            return merged::serve(self, actor, agent).await;
        }
        let Some(actors) = self.servers.get(name) else {
            let refusal = Refusal::new(Code::NotFound, "No MCP server has this name.");
            let refusal = self.gateway.refuse(Door::Mcp, Some(actor), None, refusal).await;
            return Box::pin(agent.refuse(&refusal, refusal.status(), HeaderMap::new())).await;
        };
        single::serve(self.context(actor, &actors.server, &actors.of(actor)), agent).await;
    }

    pub(super) fn context<'a>(
        &'a self,
        actor: &'a Arc<Actor>,
        server: &'a Arc<Server>,
        state: &'a ActorState,
    ) -> Context<'a> {
        let Self { gateway, keys, tasks, .. } = self;
        Context {
            gateway,
            actor,
            server,
            state,
            keys,
            tasks,
            is_merged: false,
            least_log_level: None,
        }
    }
}
