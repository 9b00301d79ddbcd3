//! Reads servers' tools for the operator, with no gateway running.

use std::collections::BTreeMap;
use std::sync::Arc;

use miette::{Result, bail, miette};
use serde_json::Value;

use super::ServerConfigs;
use super::{Client, Requester, Runtime, Server};
use crate::base::json::Object;
use crate::base::text;
use crate::model::Refusal;
use crate::net::mcp::protocol::Era;
use crate::net::mcp::protocol::{NO_SUCH_METHOD, RESUME};
use crate::pipeline::Operator;

/// All that a server puts before a model.
pub struct Survey {
    pub instructions: Option<String>,
    pub tools: BTreeMap<String, Value>,
    version: String,
}

impl Survey {
    /// Asks the server, which is started for the purpose if it is a stdio server.
    pub async fn take(
        operator: &Operator,
        runtime: &Arc<Runtime>,
        servers: &ServerConfigs,
        name: &str,
    ) -> Result<Self> {
        let Some(entry) = servers.get(name) else {
            let known: Vec<_> = servers.keys().map(ToString::to_string).collect();
            let help =
                format!("Add an [mcp.{name}] section. The config has: {}.", known.join(", "));
            bail!(help = help, "there is no MCP server named {name:?}");
        };
        let requester = Requester::Operator(operator);
        let client = Client::new(&Server::new(runtime, name, entry)?);
        let survey = tokio::select! {
            survey = Self::ask(requester, &client) => survey.map_err(|refusal| refusal.reason.clone()),
            _ = tokio::signal::ctrl_c() => Err("Interrupted.".into()),
        };
        client.end_session(requester).await;
        runtime.stop().await;
        survey.map_err(|why| miette!("cannot list the tools of {name}. {}", text::line(&why)))
    }

    async fn ask(requester: Requester<'_>, client: &Client) -> Result<Self, Refusal> {
        let connection = client.connect(requester, Era::Legacy).await?;
        let listing = client.list_tools(requester, &connection, None).await?;
        if listing.first.error_code() != Some(NO_SUCH_METHOD.into()) {
            listing.succeeded()?;
        }
        let mut tools = BTreeMap::new();
        for tool in listing.tools.into_iter().filter(|tool| tool.name != RESUME) {
            if tools.insert(tool.name.clone(), tool.definition).is_some() {
                return Err(super::unusable(format!("It lists {:?} twice.", tool.name)));
            }
        }
        let instructions =
            Object::of(&connection.greeting).and_then(|said| said.read("instructions"));
        Ok(Self { instructions, tools, version: connection.version().to_owned() })
    }

    /// Whether a running gateway would take the live tool for the pinned one.
    pub fn agrees(&self, live: &Value, pinned: &Value) -> bool {
        super::catalog::agrees(live, pinned, &self.version)
    }
}
