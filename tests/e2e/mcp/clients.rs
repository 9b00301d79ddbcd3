//! The official clients, unmodified and with their default settings.

use rustix::process::{Pid, Signal};
use serde_json::json;
use tokio::process::Command;

use super::lines::Program;
use super::{
    Era, Mock, dispositions, five_servers, hold, pinned, reference_server, refusal, script,
    stdio_server, text,
};
use crate::console::approve_in_chromium;
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Upstream, tools};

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

/// The processes of one of the gateway's stdio servers.
fn processes(gate: &Gate, program: &str) -> Vec<Pid> {
    let parent_of = |pid: &str| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    let all = std::fs::read_dir("/proc")
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap());
    let is_it = |pid: &String| {
        parent_of(pid) == Some(gate.pid().as_raw_nonzero().to_string())
            && std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.ends_with(&format!("{program}\0")))
    };
    all.filter(is_it).map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
}

/// One client at `/mcp`, across the death of a server and a `kill -9` of the gateway.
async fn uses_five_real_servers(client: Command) {
    let docs = Upstream::tls("docs.test").await;
    let held = r#"@approval("approvers") forbid (principal, action == Action::"files/move_file", resource);"#;
    let setup = five_servers(Gate::new()).upstream(&docs).config("approval.wait = '100ms'");
    let mut gate = pinned(setup.policy(PERMIT_ALL).policy(held)).await;
    let mut client = connect(client, &gate, &[""]).await;
    let tools = client.ask(json!([""])).await;
    assert!(tools.as_array().unwrap().len() > 45, "{tools}");
    assert!(processes(&gate, "mcp-server-memory").is_empty());
    let (notes, moved) = (gate.path("data/notes.txt"), gate.path("data/moved.txt"));
    let calls = [
        ("files__read_text_file", json!({"path": notes}), "Buy milk."),
        ("everything__echo", json!({"message": "heron"}), "heron"),
        ("git__git_status", json!({"repo_path": gate.path("repo")}), "No commits yet"),
        ("fetch__fetch", json!({"url": docs.url("/page"), "raw": true}), "ok GET /page"),
        ("memory__read_graph", json!({}), "entities"),
    ];
    for count in [5, 4] {
        for (tool, arguments, sign) in &calls[..count] {
            assert!(text(&client.ask(json!(["", tool, arguments])).await).contains(sign), "{tool}");
        }
        let (git, memory) =
            (processes(&gate, "mcp-server-git"), processes(&gate, "mcp-server-memory"));
        assert_eq!((git.len(), memory.len()), (1, count - 4));
        memory
            .into_iter()
            .for_each(|pid| rustix::process::kill_process(pid, Signal::KILL).unwrap());
    }
    text(&client.ask(json!(["", "memory__read_graph", {}])).await);

    let call = json!(["", "files__move_file", {"source": notes, "destination": moved}]);
    let id = hold(&client.ask(call.clone()).await);
    gate.kill();
    gate.start_again().await;
    gate.approve(&id).await;
    assert!(!moved.exists());
    text(&client.ask(call).await);
    assert!(moved.exists());
    client.finish().await;
}

#[tokio::test]
async fn python_1_uses_five_real_servers() {
    uses_five_real_servers(python("mcp1", "first")).await;
}

#[tokio::test]
async fn python_2_uses_five_real_servers() {
    uses_five_real_servers(python("mcp2", "second")).await;
}

#[tokio::test]
async fn typescript_1_uses_five_real_servers() {
    uses_five_real_servers(typescript("first")).await;
}

#[tokio::test]
async fn typescript_2_uses_five_real_servers() {
    uses_five_real_servers(typescript("second")).await;
}

#[tokio::test]
async fn one_servers_flawed_tools_do_not_cost_a_client_its_list() {
    let mock = Mock::new(Era::Legacy).await;
    let lost = json!({"type": "object", "properties": {"a": {"$ref": "#/$defs/Lost"}, "b": true}, "required": null});
    mock.state.lock().tools.extend([
        json!({"name": "bare", "description": null}),
        json!({"name": "a.b/c", "inputSchema": {"properties": []}, "annotations": {"readOnlyHint": "yes"}}),
        json!({"name": "lost", "inputSchema": lost, "outputSchema": lost}),
        json!({"name": "rows", "inputSchema": {}, "outputSchema": {"type": "array"}}),
    ]);
    let gate = pinned(mock.behind(Gate::new()).policy(PERMIT_ALL)).await;
    for client in [
        typescript("first"),
        typescript("second"),
        python("mcp1", "first"),
        python("mcp2", "second"),
    ] {
        let mut client = connect(client, &gate, &[""]).await;
        assert_eq!(client.ask(json!([""])).await.as_array().unwrap().len(), 8);
        assert_eq!(text(&client.ask(json!(["", "bank__a_b_c", {}])).await), "a.b/c {}");
        client.finish().await;
    }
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
