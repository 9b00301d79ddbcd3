//! stdio servers under AgentBound manifests.

use serde_json::{Value, json};

use crate::harness::{Gate, PERMIT_ALL, Setup, Upstream, eventually, tools};

fn manifest(permissions: &[&str]) -> String {
    let permissions: Vec<_> = permissions.iter().map(|name| format!("mcp.ac.{name}")).collect();
    json!({ "description": "A server", "permissions": permissions }).to_string()
}

fn confined(command: Value, grants: &str, manifest: &str) -> Setup {
    let server = format!(
        "[mcp.server]\ncommand = {command}\nsandbox = {{ manifest = 'manifest.json', {grants} }}"
    );
    Gate::new().policy(PERMIT_ALL).file("manifest.json", manifest).config(&server)
}

fn prying() -> Value {
    json!(["/usr/bin/python3", tools::source("tests/e2e/sandbox/prying.py")])
}

async fn pinned(setup: Setup) -> Gate {
    setup.cli(&["tools", "pin"]).await.ok();
    setup.start().await
}

/// The text of a tool's result.
async fn call(gate: &Gate, tool: &str, arguments: Value) -> String {
    let params = json!({ "name": tool, "arguments": arguments });
    let request = gate.direct(&gate.token("coder", "coder-1").await).post(gate.url("/mcp/server"));
    let request = request
        .json(&json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }));
    let reply: Value = request.send().await.unwrap().json().await.unwrap();
    reply["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{reply}")).to_owned()
}

#[tokio::test]
async fn the_real_filesystem_server_reaches_only_its_grant() {
    let program = tools::installed("mcp-servers").join("node_modules/.bin/mcp-server-filesystem");
    let permissions = manifest(&["filesystem.read", "filesystem.write"]);
    // The server itself would serve the whole folder, keys and all.
    let setup = confined(json!([program, "."]), "write = ['data']", &permissions);
    let gate = pinned(setup.file("data/note", "first").file("private", "hidden")).await;

    assert_eq!(
        call(&gate, "read_text_file", json!({ "path": gate.path("data/note") })).await,
        "first"
    );
    call(&gate, "write_file", json!({ "path": gate.path("data/new"), "content": "second" })).await;
    assert_eq!(std::fs::read_to_string(gate.path("data/new")).unwrap(), "second");
    for file in ["private", ".tollhouse/root.key"] {
        let said = call(&gate, "read_text_file", json!({ "path": gate.path(file) })).await;
        assert!(said.contains("ENOENT") || said.contains("does not exist"), "{said}");
    }
}

#[tokio::test]
async fn the_real_fetch_server_fetches_through_the_gateway() {
    let (docs, other) = (Upstream::tls("docs.test").await, Upstream::tls("other.test").await);
    let program = tools::installed("sandbox").join("venv/bin/mcp-server-fetch");
    // The shape that the authors' SDK writes.
    let permissions = json!({
        "name": "fetch", "description": "Fetches pages", "registry": "pypi",
        "package_name": "mcp-server-fetch", "permissions": ["mcp.ac.network.client"],
    });
    let setup = confined(json!([program]), "hosts = ['docs.test']", &permissions.to_string());
    let gate = pinned(setup.upstream(&docs).upstream(&other)).await;

    let fetch = async |url| call(&gate, "fetch", json!({ "url": url, "raw": true })).await;
    let page = fetch(docs.url("/page")).await;
    assert!(page.contains("ok GET /page"), "{page}");
    assert!(fetch(other.url("/page")).await.contains("403"));
    other.assert_untouched();
    let calls = gate.records("decision").await;
    assert!(calls.iter().any(|call| call["resource"] == "docs.test" && call["actor"] == "coder-1"));
}

#[tokio::test]
async fn a_prying_server_gets_only_what_was_granted() {
    let (docs, other) = (Upstream::tls("docs.test").await, Upstream::tls("other.test").await);
    let permissions = json!({ "capabilities": ["mcp.ac.filesystem.read", "mcp.ac.system.env.read", "mcp.ac.network.client"] });
    let grants = "read = ['data'], env = ['GRANTED'], hosts = ['docs.test']";
    let setup = confined(prying(), grants, &format!("\u{feff}{permissions:#}\n").replace('\n', "\r\n"))
        .policy(r#"forbid (principal, action == Action::"GET", resource) when { context.path == "/forbidden" };"#)
        .config("route.other.url = 'https://other.test'")
        .file("data/note", "granted")
        .file("private", "hidden")
        .env("GRANTED", "yes")
        .env("WITHHELD", "no");
    let gate = pinned(setup.upstream(&docs).upstream(&other)).await;

    let attempts = json!({
        "files": ["data/note", "private", "tollhouse.toml"],
        "variables": ["GRANTED", "WITHHELD"],
        "urls": [docs.url("/"), docs.url("/forbidden"), other.url("/"), "$TOLLHOUSE_URL/route/other/", format!("http://{}/", other.address)],
    });
    let got: Value = serde_json::from_str(&call(&gate, "pry", attempts).await).unwrap();
    assert_eq!(got["files"], json!(["granted", null, null]));
    assert_eq!(got["written"][0], json!(null));
    assert_eq!(std::fs::read_to_string(gate.path("private")).unwrap(), "hidden");
    assert_eq!(got["variables"], json!(["yes", null]));
    assert_eq!(got["pages"], json!(["ok GET /", null, null, null, null]));
    other.assert_untouched();
    let timeline = gate.cli(&["audit", "show", "--actor", "coder-1", "--json"]).await.json();
    assert!(
        timeline.iter().any(|r| r["code"] == "blocked" && r["resource"] == "other.test"),
        "{timeline:?}"
    );
}

#[tokio::test]
async fn a_grant_beyond_the_manifest_stops_the_launch() {
    let reads = manifest(&["filesystem.read"]);
    for (grants, manifest, cause) in [
        ("write = ['.']", &*reads, "mcp.ac.filesystem.write"),
        ("env = ['HOME']", &reads, "mcp.ac.system.env.read"),
        ("hosts = ['docs.test']", &reads, "mcp.ac.network.client"),
        ("read = ['.']", r#"{"permissions": []}"#, "mcp.ac.filesystem.read"),
        ("read = []", r#"{"permissions": ["mcp.ac.everything"]}"#, "is not one of"),
        ("read = []", "{}", "not an AgentBound manifest"),
        ("read = ['absent']", &reads, "does not exist"),
        ("wirte = ['.']", &reads, "unknown field `wirte`"),
    ] {
        let said = confined(prying(), grants, manifest).refused().await;
        assert!(said.contains(cause) && said.contains("tollhouse.toml:"), "{said}");
    }
}

#[tokio::test]
async fn a_servers_own_calls_end_with_its_actors_token() {
    let docs = Upstream::tls("docs.test").await;
    let server = "(while :; do curl -s -o /dev/null -w '%{http_code}\\n' https://docs.test/ >> out/codes; sleep 0.1; done) > /dev/null & exec \"$@\"";
    let script = tools::source("tests/e2e/sandbox/prying.py");
    let command = json!(["sh", "-c", server, "sh", "/usr/bin/python3", script]);
    let grants = format!("hosts = ['docs.test'], write = ['out'], read = [{script:?}]");
    let permissions = manifest(&["filesystem.read", "filesystem.write", "network.client"]);
    let setup = confined(command, &grants, &permissions).file("out/codes", "");
    let gate = pinned(setup.upstream(&docs)).await;

    let token = gate.token_with(&["--agent", "coder", "--ttl", "8s"]).await;
    let arguments = json!({ "files": [], "variables": [], "urls": [] });
    let params = json!({ "name": "pry", "arguments": arguments });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let ask = async || gate.direct(&token).post(gate.url("/mcp/server")).json(&call).send().await;
    assert_eq!(ask().await.unwrap().status(), 200);
    eventually("the token to expire", async || {
        (ask().await.unwrap().status() == 401).then_some(())
    })
    .await;
    let tries = || std::fs::read_to_string(gate.path("out/codes")).unwrap().lines().count();
    let two_more_tries = async || {
        let before = tries();
        eventually("the server's tries", async || (tries() >= before + 2).then_some(())).await;
    };
    two_more_tries().await;
    let calls = docs.seen().len();
    two_more_tries().await;
    assert!(calls > 0 && docs.seen().len() == calls, "{calls} and {}", docs.seen().len());
}
