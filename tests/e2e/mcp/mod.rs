//! The MCP door, with real clients and servers and with mocks that misbehave.

mod adoption;
pub mod client;
mod clients;
mod conformance;
mod eras;
mod holds;
mod import;
mod lines;
mod lists;
mod merged;
pub mod mock;
mod odd;
mod pins;
mod provider;
mod requests;
mod servers;
mod sign_in;
mod stdio;
mod strict;

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Setup, tools};
pub use client::{Era, Rpc};
pub use mock::Mock;

/// Pins every configured server, then starts the gateway.
pub async fn pinned(setup: Setup) -> Gate {
    setup.cli(&["tools", "pin"]).await.ok();
    setup.start().await
}

/// A gateway for one mock, under which `read` and `write` are allowed and `pay` is held.
async fn holding(mock: &Mock) -> Gate {
    pinned(mock.behind(Gate::new()).policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE)).await
}

/// The section for an unconfined stdio server.
pub fn stdio_server(name: &str, command: &[String]) -> String {
    format!("[mcp.{name}]\nsandbox = false\ncommand = {}\n", json!(command))
}

/// The command of one of the reference servers on npm, such as `filesystem`.
pub fn reference_server(name: &str, arguments: &[&str]) -> Vec<String> {
    let node = tools::installed("base").join("conda/bin/node");
    let server =
        tools::installed("mcp-servers").join(format!("node_modules/.bin/mcp-server-{name}"));
    let program = [node, server].map(|path| path.display().to_string());
    program.into_iter().chain(arguments.iter().map(ToString::to_string)).collect()
}

/// Five real stdio servers, each confined. They use the folders `data` and `repo`.
pub fn five_servers(setup: Setup) -> Setup {
    let setup = setup.file("data/notes.txt", "Buy milk.").file("repo/.keep", "");
    assert!(
        std::process::Command::new("git")
            .args(["init", "-q"])
            .arg(setup.path("repo"))
            .status()
            .unwrap()
            .success()
    );
    let data = setup.path("data").display().to_string();
    let program =
        |set: &str, name: &str| json!([tools::installed(set).join("venv/bin").join(name)]);
    setup.config(&format!(
        "[mcp]
        files = {{ command = {}, sandbox.write = ['data'] }}
        memory = {{ command = {}, env.MEMORY_FILE_PATH = '{data}/memory.jsonl', sandbox.write = ['data'] }}
        everything.command = {}
        git = {{ command = {}, sandbox.read = ['repo'] }}
        fetch = {{ command = {}, sandbox.hosts = ['docs.test'] }}",
        json!(reference_server("filesystem", &[&data])),
        json!(reference_server("memory", &[])),
        json!(reference_server("everything", &[])),
        program("mcp1", "mcp-server-git"),
        program("sandbox", "mcp-server-fetch"),
    ))
}

fn script(name: &str) -> PathBuf {
    tools::source("tests/e2e/mcp/scripts").join(name)
}

/// The text of a tool's result, which must not be an error.
#[track_caller]
fn text(response: &Value) -> &str {
    assert_ne!(response["result"]["isError"], true, "{response}");
    response["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{response}"))
}

/// The gateway's refusal in a tool's result or in an error, which must have this code.
#[track_caller]
fn refusal<'a>(response: &'a Value, code: &str) -> &'a Value {
    let facts = match response.get("result") {
        Some(result) => {
            assert_eq!(result["isError"], true, "{response}");
            assert!(result.get("structuredContent").is_none(), "{response}");
            &result["_meta"]["tollhouse/refusal"]
        }
        None => &response["error"]["data"],
    };
    assert_eq!(facts["code"], code, "{response}");
    facts
}

/// The id of the hold that a call is waiting on.
#[track_caller]
fn hold(response: &Value) -> String {
    refusal(response, "pending")["hold"].as_str().unwrap().to_owned()
}

#[track_caller]
fn assert_reason(response: &Value, code: &str, words: &str) {
    assert!(refusal(response, code)["reason"].as_str().unwrap().contains(words), "{response}");
}

/// One field of each item of a list.
#[track_caller]
fn each<'a>(items: &'a Value, field: &str) -> Vec<&'a str> {
    let items = items.as_array().unwrap_or_else(|| panic!("{items}"));
    items.iter().map(|item| item[field].as_str().unwrap()).collect()
}

/// What the gateway did about each decision on this action.
async fn dispositions(gate: &Gate, action: &str) -> Vec<String> {
    let decisions = gate.records("decision").await;
    let of_action = decisions.iter().filter(|decision| decision["action"] == action);
    of_action.map(|decision| decision["disposition"].as_str().unwrap().to_owned()).collect()
}

/// How the first forwarded call of this action ended.
async fn ending(gate: &Gate, action: &str) -> Value {
    let decisions = gate.records("decision").await;
    let sent =
        |decision: &&Value| decision["action"] == action && decision["disposition"] == "forwarded";
    let id = &decisions.iter().find(sent).unwrap()["id"];
    crate::harness::eventually("its outcome", async || {
        let outcomes = gate.records("outcome").await;
        Some(outcomes.iter().find(|outcome| outcome["call"] == *id)?["ending"].clone())
    })
    .await
}
