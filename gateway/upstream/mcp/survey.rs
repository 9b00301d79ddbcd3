//! Reads servers' tools for the operator, with no gateway running.

use std::collections::BTreeMap;
use std::sync::Arc;

use miette::{Result, bail, miette};
use serde_json::Value;

use super::{Asker, Link, Server, Shared};
use crate::app::Config;
use crate::base::json::Object;
use crate::base::text;
use crate::model::memory::MemoryBudget;
use crate::net::mcp::protocol::{NO_SUCH_METHOD, RESUME};
use crate::upstream::{Failure, Upstreams, mcp};

/// All that a server puts before a model.
pub struct Survey {
    pub instructions: Option<String>,
    pub tools: BTreeMap<String, Value>,
    version: String,
}

impl Survey {
    /// Asks the server, which is started for the purpose if it is a stdio server.
    pub async fn take(config: &Arc<Config>, name: &str) -> Result<Self> {
        let Some(entry) = config.mcp.get(name) else {
            let known: Vec<_> = config.mcp.keys().map(ToString::to_string).collect();
            let help =
                format!("Add an [mcp.{name}] section. The config has: {}.", known.join(", "));
            bail!(help = help, "there is no MCP server named {name:?}");
        };
        let secrets = config.secrets()?;
        let own = [config.listen.agents, config.listen.console];
        let upstreams = Upstreams::new(config, secrets.clone(), &own)?;
        let shared =
            Shared::new(config.clone(), upstreams, secrets, MemoryBudget::new(&config.limits));
        let link = Link::new(&Server::new(&shared, name, entry)?);
        let survey = tokio::select! {
            survey = Self::ask(&link) => survey.map_err(|failure| failure.refusal.reason.clone()),
            _ = tokio::signal::ctrl_c() => Err("Interrupted.".into()),
        };
        link.hang_up(Asker::Operator).await;
        shared.stop().await;
        survey.map_err(|why| miette!("cannot list the tools of {name}. {}", text::line(&why)))
    }

    async fn ask(link: &Link) -> Result<Self, Failure> {
        let over = link.connect(Asker::Operator, false).await?;
        let listing = link.list_tools(Asker::Operator, &over, None).await?;
        if listing.first.error_code() != Some(NO_SUCH_METHOD.into()) {
            listing.succeeded()?;
        }
        let mut tools = BTreeMap::new();
        for tool in listing.tools.into_iter().filter(|tool| tool.name != RESUME) {
            if tools.insert(tool.name.clone(), tool.definition).is_some() {
                return Err(mcp::unusable(format!("It lists {:?} twice.", tool.name)));
            }
        }
        let instructions = Object::of(&over.greeting).and_then(|said| said.read("instructions"));
        Ok(Self { instructions, tools, version: over.version().to_owned() })
    }

    /// Whether a running gateway would take the live tool for the pinned one.
    pub fn agrees(&self, live: &Value, pinned: &Value) -> bool {
        mcp::agrees(live, pinned, &self.version)
    }
}
