//! The MCP door: `/mcp/<name>` for one server, and `/mcp` for all of them.
//!
//! The gateway is a server to agents here, and a client to servers in `upstream::mcp`.

mod backlog;
mod calls;
mod greeting;
mod housekeeping;
mod incoming;
mod lists;
mod merged;
mod metadata;
mod origins;
mod relay;
mod request;
mod response;
mod rounds;
mod servers;
mod session;
mod signed;
mod single;
mod streams;
mod subscriptions;
mod tasks;
mod unattended;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crate::identity::Actor;
use crate::keys::Keys;
use crate::model::{Door, Refusal};
use crate::pipeline::Gateway;
use crate::upstream::mcp::{Requester, Server};
use incoming::Rejection;
use response::ResponseWriter;
pub use servers::McpDoor;
use session::{ActorState, Session};
use tasks::Tasks;

/// One actor at one server.
#[derive(Clone, Copy)]
struct Context<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub actor: &'a Arc<Actor>,
    pub server: &'a Arc<Server>,
    pub state: &'a ActorState,
    pub keys: &'a Keys,
    pub tasks: &'a Tasks,
    /// Whether it came by `/mcp`, where the client's session outlives this server's.
    pub is_merged: bool,
    /// The place among the log levels from which that session wants messages.
    pub least_log_level: Option<&'a AtomicUsize>,
}

impl<'a> Context<'a> {
    fn requester(self) -> Requester<'a> {
        Requester::Agent(self.gateway, self.actor)
    }

    /// Records a refusal that the door makes by itself.
    async fn refuse(self, refusal: Refusal) -> Refusal {
        let server = Some(&*self.server.name);
        self.gateway.refuse(Door::Mcp, Some(self.actor), server, refusal).await
    }
}
