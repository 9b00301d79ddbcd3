//! The official clients, unmodified and with their default settings.

use serde_json::json;
use tokio::process::Command;

use super::lines::Program;
use super::{
    Era, Mock, dispositions, hold, pinned, reference_server, refusal, script, stdio_server, text,
};
use crate::console::approve_in_chromium;
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, tools};

fn python(set: &str, kind: &str) -> Command {
    let mut python = tools::python(set);
    python.arg(script("client.py")).arg(kind);
    python
}

fn typescript(kind: &str) -> Command {
    let mut node = tools::node("mcp-clients");
    node.arg(script("client.cjs")).arg(kind);
    node
}

async fn connect(mut client: Command, gate: &Gate, servers: &[&str]) -> Program {
    Program::start(
        client.arg(gate.url("/mcp")).arg(gate.token("coder", "coder-1").await).args(servers),
    )
}

/// One client process, with a server of each era, across a `kill -9`.
async fn survives_a_hold(client: Command) {
    let mocks = [Mock::named("old", Era::Legacy).await, Mock::named("new", Era::Modern).await];
    let setup = mocks[0].behind(mocks[1].behind(Gate::new())).config("approval.wait = '100ms'");
    let mut gate = pinned(setup.policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE)).await;
    let mut client = connect(client, &gate, &["old", "new"]).await;
    let mut holds = Vec::new();
    for server in ["old", "new"] {
        assert_eq!(
            client.ask(json!([server])).await,
            json!(["read", "write", "pay", "tollhouse_resume"])
        );
        holds.push(hold(&client.ask(json!([server, "pay", {"amount": 10}])).await));
    }
    gate.kill();
    gate.start_again().await;
    for hold in &holds {
        gate.approve(hold).await;
    }
    assert!(mocks.iter().all(|mock| mock.calls().is_empty()));
    for retry in [
        json!(["old", "pay", {"amount": 10}]),
        json!(["new", "tollhouse_resume", {"hold": holds[1]}]),
    ] {
        assert_eq!(text(&client.ask(retry).await), r#"pay {"amount":10}"#);
    }
    client.finish().await;
    assert_eq!(mocks.map(|mock| mock.calls().len()), [1, 1]);
}

#[tokio::test]
async fn python_1_survives_a_hold() {
    survives_a_hold(python("mcp1", "first")).await;
}

#[tokio::test]
async fn python_2_survives_a_hold() {
    survives_a_hold(python("mcp2", "second")).await;
}

#[tokio::test]
async fn the_openai_agents_sdk_survives_a_hold() {
    survives_a_hold(python("mcp-agents", "agents")).await;
}

#[tokio::test]
async fn typescript_1_survives_a_hold() {
    survives_a_hold(typescript("first")).await;
}

#[tokio::test]
async fn typescript_2_survives_a_hold() {
    survives_a_hold(typescript("second")).await;
}

#[tokio::test]
async fn python_uses_the_filesystem_server_within_policy_and_a_move_is_approved_in_chromium() {
    let setup = Gate::new().file("data/notes.txt", "Buy milk.").file("data/out/.keep", "");
    let data = setup.path("data").display().to_string();
    let policy = format!(
        r#"@id("read-and-move") permit (principal,
            action in [Action::"files/read_text_file", Action::"files/move_file"], resource);
        @id("write-out") permit (principal, action == Action::"files/write_file", resource)
        when {{ context.args has path && context.args.path like "{data}/out/*" }};
        @id("hold-moves") @approval("approvers")
        forbid (principal, action == Action::"files/move_file", resource);"#
    );
    let server = stdio_server("files", &reference_server("filesystem", &[&data]));
    let gate = pinned(setup.policy(&policy).config(&server)).await;
    let mut client = connect(python("mcp2", "second"), &gate, &["files"]).await;
    let tools = client.ask(json!(["files"])).await;
    assert_eq!(tools, json!(["read_text_file", "write_file", "move_file", "tollhouse_resume"]));
    let (notes, moved) = (format!("{data}/notes.txt"), format!("{data}/out/moved.txt"));
    assert_eq!(
        text(&client.ask(json!(["files", "read_text_file", {"path": notes}])).await),
        "Buy milk."
    );

    let write =
        |path| json!(["files", "write_file", {"path": format!("{data}/{path}"), "content": "x"}]);
    text(&client.ask(write("out/new.txt")).await);
    for outside in ["new.txt", "out/../new.txt"] {
        refusal(&client.ask(write(outside)).await, "denied");
    }
    assert!(gate.path("data/out/new.txt").exists() && !gate.path("data/new.txt").exists());
    assert_eq!(dispositions(&gate, "files/write_file").await, ["forwarded", "refused", "refused"]);

    let call = json!(["files", "move_file", {"source": notes, "destination": moved}]);
    let id = hold(&client.ask(call.clone()).await);
    assert!(approve_in_chromium(&gate, &id).await.contains(&moved));
    assert!(gate.path("data/notes.txt").exists());
    text(&client.ask(call.clone()).await);
    assert!(gate.path("data/out/moved.txt").exists() && !gate.path("data/notes.txt").exists());
    assert_ne!(hold(&client.ask(call).await), id);
    assert_eq!(dispositions(&gate, "files/move_file").await, ["pending", "forwarded", "pending"]);
    client.finish().await;
}
