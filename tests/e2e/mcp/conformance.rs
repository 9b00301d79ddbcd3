//! The official conformance suite: through the gateway to the Python SDK's test server, and with the
//! gateway as the client that signs in.

use std::net::SocketAddr;
use std::process::Stdio;

use axum::body::{Body, Bytes};
use axum::response::Response;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, Method};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::{pinned, script};
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually, run, tools, unused_address};

/// A server of both eras, and its address.
async fn fixture() -> (Child, SocketAddr) {
    let address = unused_address();
    let mut python = tools::python("mcp-conformance");
    python.arg(tools::installed("mcp-conformance").join("fixture.py"));
    python.args(["--port", &address.port().to_string(), "--log-level", "ERROR"]);
    let server = python.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the test server", async || TcpStream::connect(address).await.ok()).await;
    (server, address)
}

/// Under a longer one, the longest of the suite's names would be shortened.
const PREFIX: &str = "s__";

/// The suite knows its server's own names, so for `/mcp` they get their prefix.
fn with_prefix(headers: &mut HeaderMap, body: Bytes) -> Bytes {
    let Ok(mut message) = serde_json::from_slice::<Value>(&body) else { return body };
    let is_named = matches!(message["method"].as_str(), Some("tools/call" | "prompts/get"));
    let place = if is_named { "/params/name" } else { "/params/ref/name" };
    let Some(Value::String(name)) = message.pointer_mut(place) else { return body };
    if let Some(header) =
        headers.get_mut("mcp-name").filter(|it| it.to_str().unwrap().trim() == name)
    {
        *header = format!("{PREFIX}{name}").parse().unwrap();
    }
    name.insert_str(0, PREFIX);
    headers.remove(CONTENT_LENGTH);
    message.to_string().into()
}

/// The suite cannot send a token, so this adds one.
async fn relay(gate: &Gate, path: &'static str) -> Upstream {
    let (agent, url) = (gate.direct(&gate.token("coder", "suite").await), gate.url(path));
    let pass = async move |method: Method, mut headers: HeaderMap, body: Bytes| {
        let is_list = String::from_utf8_lossy(&body).contains("/list\"");
        let body = if path == "/mcp" { with_prefix(&mut headers, body) } else { body };
        headers.remove(HOST);
        headers.remove(CONNECTION);
        let reply = agent.request(method, &url).headers(headers).body(body).send().await.unwrap();
        let (status, mut headers) = (reply.status(), reply.headers().clone());
        for framing in [CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING] {
            headers.remove(framing);
        }
        let mut response = Response::new(match is_list {
            true => Body::from(reply.text().await.unwrap().replace(&format!("\"{PREFIX}"), "\"")),
            false => Body::from_stream(reply.bytes_stream()),
        });
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    };
    Upstream::serve("localhost", None, axum::Router::new().fallback(pass)).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_server_scenarios_pass_at_a_servers_own_address() {
    server_scenarios("/mcp/s").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_server_scenarios_pass_at_the_address_of_all() {
    server_scenarios("/mcp").await;
}

fn suite() -> Command {
    let mut node = tools::node("mcp-conformance");
    node.arg(tools::installed("mcp-conformance").join("node_modules/.bin/conformance"));
    node.env("NO_COLOR", "1");
    node
}

#[tokio::test]
async fn the_client_scenarios_for_authorization_pass() {
    let listed = run(suite().args(["list", "--client"])).await.ok();
    let names =
        listed.split_whitespace().filter(|it| it.starts_with("auth/") && !it.contains("dpop"));
    let names = Vec::from_iter(names);
    assert_eq!(names.len(), 31, "{listed}");
    let client = format!(
        "python -B {} {}",
        script("auth_client.py").display(),
        env!("CARGO_BIN_EXE_tollhouse")
    );
    let folder = tempfile::tempdir().unwrap();
    let mut failures = String::new();
    for name in names {
        let mut node = suite();
        node.args(["client", "--timeout", "80000", "--command", &client, "--scenario", name]);
        let ran = run(node.current_dir(folder.path())).await;
        if ran.code != Some(0) {
            failures += &format!("{name}\n{}{}\n", ran.stdout, ran.stderr);
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

async fn server_scenarios(path: &'static str) {
    let (_server, address) = fixture().await;
    let server = format!("mcp.s.url = 'http://{address}/mcp'");
    let gate = pinned(Gate::new().policy(PERMIT_ALL).config(&server)).await;
    let relay = relay(&gate, path).await;
    let suite = async |arguments: &[&str]| {
        let mut node = suite();
        node.args(["server", "--url", &format!("http://{}/mcp", relay.address)]).args(arguments);
        node.current_dir(gate.folder());
        // Some checks allow half a second for a reply, which a busy machine can miss.
        let mut ran = run(&mut node).await;
        for _ in 0..2 {
            if ran.code != Some(0) {
                ran = run(&mut node).await;
            }
        }
        ran.ok()
    };
    for (version, scenarios) in [("2026-07-28", 37), ("2025-11-25", 30)] {
        let report = suite(&["--requirements", version]).await;
        // The scenarios that the version does not require are named a second time, at the end.
        let (summary, unscored) = report.split_once("\nNot scored").expect(&report);
        let marked =
            |line: &'_ str, mark| Some(line.strip_prefix(mark)?.split_once(':')?.0.to_owned());
        let scored = |mark| {
            let names = summary.lines().filter_map(|line| marked(line, mark));
            names.filter(|name| !unscored.contains(&format!(" {name} ("))).count()
        };
        assert_eq!((scored("✓ "), scored("✗ ")), (scenarios, 0), "{report}");
    }
    for (scenario, checks) in
        [("http-header-validation", 14), ("http-custom-header-server-validation", 10)]
    {
        let report = suite(&["--scenario", scenario, "--spec-version", "2026-07-28"]).await;
        assert!(report.contains(&format!("Passed: {checks}/{checks}, 0 failed")), "{report}");
    }
}
