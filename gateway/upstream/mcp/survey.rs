//! Reads servers' tools for the operator, with no gateway running.

use std::collections::BTreeMap;
use std::sync::Arc;

use miette::{Result, miette};
use serde_json::Value;

use super::{Client, Requester, Server};
use crate::base::json::Object;
use crate::base::text;
use crate::model::Refusal;
use crate::net::mcp::protocol::Era;
use crate::net::mcp::protocol::{NO_SUCH_METHOD, RESUME};
use crate::pipeline::Operator;
use crate::sandbox::Need;

/// All that a server puts before a model.
pub struct Survey {
    pub instructions: Option<String>,
    pub tools: BTreeMap<String, Value>,
    pub prompts: BTreeMap<String, Value>,
    pub has_resources: bool,
    version: String,
}

impl Survey {
    /// Asks the server, which is started for the purpose if it is a stdio server.
    pub async fn take(operator: &Operator, server: &Arc<Server>) -> Result<Self> {
        let (runtime, name) = (&server.runtime, &server.name);
        let requester = Requester::Operator(operator);
        let client = Client::new(server);
        let survey = tokio::select! {
            survey = Self::ask(requester, &client) => survey.map_err(|refusal| refusal.reason.clone()),
            _ = tokio::signal::ctrl_c() => Err("Interrupted.".into()),
        };
        client.end_session(requester).await;
        runtime.stop().await;
        let hosts = server.attempts().into_iter().filter(|need| matches!(need, Need::Host(_)));
        let hosts = Vec::from_iter(hosts.map(|need| need.setting().1)).join(", ");
        survey.map_err(|mut why| {
            if !hosts.is_empty() {
                why += &format!(
                    " It tried to reach {hosts}. It has no network while it is listed, and later only to its `sandbox.hosts`."
                );
            }
            miette!("cannot list the tools of {name}. {}", text::line(&why))
        })
    }

    async fn ask(requester: Requester<'_>, client: &Client) -> Result<Self, Refusal> {
        let connection = client.connect(requester, Era::Legacy).await?;
        let listing = client.list_tools(requester, &connection, None).await?;
        if listing.first.error_code() != Some(NO_SUCH_METHOD.into()) {
            listing.succeeded()?;
        }
        let mut tools = BTreeMap::new();
        for tool in listing.tools.into_iter().filter(|tool| tool.name != RESUME) {
            let before = tools.insert(tool.name.clone(), tool.definition.clone());
            if before.is_some_and(|before| before != tool.definition) {
                return Err(super::unusable(format!(
                    "It lists {:?} twice, in two ways.",
                    tool.name
                )));
            }
        }
        let greeting = Object::of(&connection.greeting).unwrap_or_default();
        let offers =
            |kind| greeting.object("capabilities").is_some_and(|all| all.get(kind).is_some());
        let mut prompts = BTreeMap::new();
        if offers("prompts") {
            // Servers declare what they do not have, and then refuse to list it.
            let listed = client.list_all(requester, &connection, "prompts/list", "prompts").await;
            for prompt in listed.unwrap_or_default() {
                let prompt: Value = serde_json::from_str(prompt.get()).unwrap_or_default();
                let name = prompt.get("name").and_then(Value::as_str).map(str::to_owned);
                prompts.extend(name.map(|name| (name, prompt)));
            }
        }
        Ok(Self {
            instructions: greeting.read("instructions"),
            tools,
            prompts,
            has_resources: offers("resources"),
            version: connection.version().to_owned(),
        })
    }

    /// Whether a running gateway would take the live tool for the pinned one.
    pub fn agrees(&self, live: &Value, pinned: &Value) -> bool {
        super::catalog::agrees(live, pinned, &self.version)
    }
}
