//! The reference servers answer through the gateway as they do directly.

use serde_json::{Value, json};

use super::lines::Program;
use super::{Rpc, pinned, reference_server, stdio_server};
use crate::harness::{Gate, PERMIT_ALL, Setup, run, tools};

fn call(tool: &str, arguments: Value) -> (&'static str, Value) {
    ("tools/call", json!({"name": tool, "arguments": arguments}))
}

/// Makes the requests both ways. `reset` puts the server's files as they were at first.
async fn compare(
    setup: Setup,
    command: Vec<String>,
    requests: &[(&str, Value)],
    reset: impl AsyncFn(&Setup),
) {
    reset(&setup).await;
    let memory = setup.path("memory.jsonl");
    let env = format!("mcp.real.env.MEMORY_FILE_PATH = '{}'", memory.display());
    let gate =
        pinned(setup.policy(PERMIT_ALL).config(&stdio_server("real", &command)).config(&env)).await;
    let lists =
        ["tools/list", "prompts/list", "resources/list", "resources/templates/list", "ping"];
    let requests: Vec<_> =
        lists.map(|list| (list, json!({}))).into_iter().chain(requests.to_vec()).collect();

    let mut server = tools::clean(&command[0]);
    server.args(&command[1..]).env("MEMORY_FILE_PATH", memory).stderr(std::process::Stdio::null());
    let mut server = Program::start(&mut server);
    let info = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info});
    let mut direct = vec![server.request("initialize", hello).await];
    server.tell(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await;
    for (method, params) in &requests {
        direct.push(server.request(method, params.clone()).await);
    }
    drop(server);

    reset(&gate).await;
    let mut rpc = Rpc::bare(&gate, "real", "coder-1").await;
    let mut through = vec![rpc.initialize("2025-11-25", json!({})).await];
    for (method, params) in &requests {
        through.push(rpc.request(method, params.clone()).await);
    }
    let added = through[1]["result"]["tools"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!(added["name"], "tollhouse_resume");
    through[0]["result"]["capabilities"] = direct[0]["result"]["capabilities"].clone();
    let worked = |response: &&Value| {
        response["result"]["content"].is_array() && response["result"]["isError"] != true
    };
    assert!(direct.iter().filter(worked).count() >= 4, "{direct:#?}");
    for (direct, mut through) in direct.into_iter().zip(through) {
        through["id"] = direct["id"].clone();
        assert_eq!(through, direct);
    }
}

#[tokio::test]
async fn filesystem() {
    let setup = Gate::new();
    let data = setup.path("data").display().to_string();
    let at = |name| format!("{data}/{name}");
    let requests = [
        call("list_allowed_directories", json!({})),
        call("write_file", json!({"path": at("b.txt"), "content": "é\r\n\u{2028}\u{0}𝄞"})),
        call("read_multiple_files", json!({"paths": [at("a.txt"), at("b.txt"), at("none")]})),
        call(
            "edit_file",
            json!({"path": at("a.txt"), "edits": [{"oldText": "one", "newText": "1"}]}),
        ),
        call("read_media_file", json!({"path": at("big.png")})),
        call("move_file", json!({"source": at("b.txt"), "destination": at("c.txt")})),
        call("directory_tree", json!({"path": data})),
        call("read_text_file", json!({"path": at("none")})),
    ];
    compare(setup, reference_server("filesystem", &[&data]), &requests, async |setup| {
        let _ = std::fs::remove_dir_all(setup.path("data"));
        setup.write("data/a.txt", "one\ntwo\n");
        setup.write("data/big.png", (0..=255).cycle().take(300_000).collect::<Vec<u8>>());
    })
    .await;
}

#[tokio::test]
async fn memory() {
    let entity = |name| json!({"name": name, "entityType": "service", "observations": ["runs"]});
    let requests = [
        call("create_entities", json!({"entities": [entity("api"), entity("db")]})),
        call(
            "create_relations",
            json!({"relations": [{"from": "api", "to": "db", "relationType": "uses"}]}),
        ),
        call("search_nodes", json!({"query": "api"})),
        call("delete_entities", json!({"entityNames": ["db"]})),
        call(
            "add_observations",
            json!({"observations": [{"entityName": "db", "contents": ["x"]}]}),
        ),
        call("read_graph", json!({})),
    ];
    let reset = async |setup: &Setup| setup.write("memory.jsonl", "");
    compare(Gate::new(), reference_server("memory", &[]), &requests, reset).await;
}

#[tokio::test]
async fn git() {
    let setup = Gate::new();
    let repo = setup.path("repo").display().to_string();
    let server = tools::installed("mcp1").join("venv/bin/mcp-server-git").display().to_string();
    let requests = [
        call("git_status", json!({"repo_path": repo})),
        call("git_diff_unstaged", json!({"repo_path": repo})),
        call("git_add", json!({"repo_path": repo, "files": ["a.txt"]})),
        call("git_diff_staged", json!({"repo_path": repo})),
        call("git_create_branch", json!({"repo_path": repo, "branch_name": "topic"})),
        call("git_branch", json!({"repo_path": repo, "branch_type": "local"})),
        call("git_checkout", json!({"repo_path": repo, "branch_name": "none"})),
    ];
    compare(setup, vec![server], &requests, async |setup| {
        let script = "rm -rf repo && git init -qb main repo && cd repo && echo 1 >a.txt && git add . \
            && git -c user.name=author -c user.email=author@a.test commit -qm First && echo 2 >a.txt";
        run(tools::clean("sh").args(["-c", script]).current_dir(setup.folder())).await.ok();
    })
    .await;
}

#[tokio::test]
async fn everything() {
    let prompt = json!({"type": "ref/prompt", "name": "completable-prompt"});
    let requests = [
        call("echo", json!({"message": "é"})),
        call("get-sum", json!({"a": 0.1, "b": 2})),
        call("get-tiny-image", json!({})),
        call("get-annotated-message", json!({"messageType": "error", "includeImage": true})),
        call("get-structured-content", json!({"location": "Chicago"})),
        call("get-resource-links", json!({"count": 2})),
        ("prompts/get", json!({"name": "args-prompt", "arguments": {"city": "Oslo"}})),
        ("prompts/get", json!({"name": "none"})),
        ("resources/read", json!({"uri": "demo://resource/static/document/features.md"})),
        ("resources/subscribe", json!({"uri": "demo://resource/static/document/features.md"})),
        (
            "completion/complete",
            json!({"ref": prompt, "argument": {"name": "department", "value": "E"}}),
        ),
        ("logging/setLevel", json!({"level": "error"})),
    ];
    compare(Gate::new(), reference_server("everything", &["stdio"]), &requests, async |_| {}).await;
}
