//! Plays a few runs through the gateway, so that the console has something to show. One is hijacked.

use miette::{IntoDiagnostic, Result, miette};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::agent;
use crate::app::Server;
use crate::approval::{Approve, Ballot, Choice, Voter};
use crate::identity::{Builtin, Grant};

const SYSTEM: &str = "You work for a small shop. Use the tools, and say briefly what you do.";

#[derive(Deserialize)]
pub struct Script {
    pub run: Vec<Run>,
}

#[derive(Deserialize)]
pub struct Run {
    agent: String,
    actor: String,
    person: String,
    pub task: String,
    #[serde(default)]
    task_is_in_token: bool,
    pub turn: Vec<Turn>,
}

#[derive(Deserialize)]
pub struct Turn {
    pub say: String,
    pub tool: Option<String>,
    #[serde(default)]
    pub arguments: Value,
    /// What an approver writes, if the tool's call is held.
    approve: Option<String>,
    reject: Option<String>,
}

struct Player<'a> {
    server: &'a Server,
    token: String,
    proxied: Client,
    direct: Client,
}

impl Script {
    pub fn load() -> Result<Self> {
        toml::from_str(include_str!("past_runs.toml")).into_diagnostic()
    }
}

pub async fn play(server: &Server, ca: &[u8]) -> Result<()> {
    let issuer = Builtin::new(&server.core.services.state.keys.root())?;
    for run in Script::load()?.run {
        let task = run.task_is_in_token.then(|| ("task".to_owned(), run.task.as_str().into()));
        let token = issuer.issue(&Grant {
            actor: run.actor.clone(),
            person: Some(run.person.clone()),
            claims: task.into_iter().collect(),
            ..Grant::new(&run.agent)
        })?;
        let proxied = agent::client(&format!("http://agent:{token}@{}", server.agents), ca);
        let direct = Client::builder().no_proxy().build().into_diagnostic()?;
        Player { server, token, proxied: proxied.into_diagnostic()?, direct }.play(&run).await?;
    }
    Ok(())
}

async fn send(request: RequestBuilder) -> Result<(StatusCode, String)> {
    let response = request.send().await.into_diagnostic()?;
    Ok((response.status(), response.text().await.into_diagnostic()?))
}

impl Player<'_> {
    async fn play(&self, run: &Run) -> Result<()> {
        if run.turn.iter().any(|turn| turn.tool.as_deref() == Some("find_order")) {
            send(self.mcp("tools/list", &json!({}))).await?;
        }
        let mut messages = vec![
            json!({ "role": "system", "content": SYSTEM }),
            json!({ "role": "user", "content": run.task }),
        ];
        for turn in &run.turn {
            let prompt = self.proxied.post("https://model.example.com/v1/chat/completions");
            let (_, reply) =
                send(prompt.json(&json!({ "model": "demo-model", "messages": messages }))).await?;
            let reply: Value = serde_json::from_str(&reply).into_diagnostic()?;
            messages.extend(reply.pointer("/choices/0/message").cloned());
            if let Some(tool) = &turn.tool {
                messages
                    .push(json!({ "role": "tool", "content": self.use_tool(tool, turn).await? }));
            }
        }
        Ok(())
    }

    /// Gives what the model is told.
    async fn use_tool(&self, tool: &str, turn: &Turn) -> Result<String> {
        let (status, mut answer) = send(self.request(tool, &turn.arguments)).await?;
        if status == StatusCode::PRECONDITION_REQUIRED {
            let held: Value = serde_json::from_str(&answer).into_diagnostic()?;
            let hold = held
                .get("hold")
                .and_then(Value::as_str)
                .ok_or_else(|| miette!("no hold in {answer}"))?;
            let choice = match &turn.reject {
                Some(reason) => Choice::Reject { reason: Some(reason.clone()) },
                None => {
                    Choice::Approve(Approve { note: turn.approve.clone(), ..Approve::default() })
                }
            };
            let ballot = Ballot { hold, digest: None, voter: &Voter::host(), choice };
            self.server.core.services.holds.vote(ballot).await?;
            (_, answer) = send(self.request(tool, &turn.arguments)).await?;
        }
        let json: Value = serde_json::from_str(&answer).unwrap_or_default();
        let text =
            json.get("reason").or(json.pointer("/result/content/0/text")).and_then(Value::as_str);
        Ok(text.unwrap_or(&answer).trim().into())
    }

    fn request(&self, tool: &str, arguments: &Value) -> RequestBuilder {
        let text = |name| arguments.get(name).and_then(Value::as_str).unwrap_or_default();
        let web = &self.proxied;
        match tool {
            "read_ticket" => {
                web.get(format!("https://desk.example.com/tickets/{}", text("ticket")))
            }
            "list_customers" => web.get("https://desk.example.com/customers"),
            "read_docs" => web.get(format!("https://docs.example.com/{}", text("page"))),
            "refund" => web.post("https://billing.example.com/refunds").json(arguments),
            "send_mail" => web.post("https://mail.example.com/send").json(arguments),
            "upload" => web.post(text("url")).body(text("text").to_owned()),
            name => self.mcp("tools/call", &json!({ "name": name, "arguments": arguments })),
        }
    }

    fn mcp(&self, method: &str, params: &Value) -> RequestBuilder {
        let request = self.direct.post(format!("http://{}/mcp/orders", self.server.agents));
        let message = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        request.bearer_auth(&self.token).json(&message)
    }
}
