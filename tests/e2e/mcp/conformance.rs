//! The official conformance suite, through the gateway to the Python SDK's test server.

use std::net::SocketAddr;
use std::process::Stdio;

use axum::body::{Body, Bytes};
use axum::response::Response;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, Method};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Child;

use super::pinned;
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually, run, tools};

/// A server of both eras, and its address.
async fn fixture() -> (Child, SocketAddr) {
    let address = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    let mut python = tools::python("mcp-conformance");
    python.arg(tools::installed("mcp-conformance").join("fixture.py"));
    python.args(["--port", &address.port().to_string(), "--log-level", "ERROR"]);
    let server = python.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the test server", async || TcpStream::connect(address).await.ok()).await;
    (server, address)
}

/// The suite cannot send a token, so this adds one.
async fn relay(gate: &Gate) -> Upstream {
    let (agent, url) = (gate.direct(&gate.token("coder", "suite").await), gate.url("/mcp/suite"));
    let pass = async move |method: Method, mut headers: HeaderMap, body: Bytes| {
        headers.remove(HOST);
        headers.remove(CONNECTION);
        let reply = agent.request(method, &url).headers(headers).body(body).send().await.unwrap();
        let (status, mut headers) = (reply.status(), reply.headers().clone());
        for framing in [CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING] {
            headers.remove(framing);
        }
        let mut response = Response::new(Body::from_stream(reply.bytes_stream()));
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    };
    Upstream::serve("localhost", None, axum::Router::new().fallback(pass)).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_conformance_suite_passes_in_both_eras() {
    let (_server, address) = fixture().await;
    let server = format!("mcp.suite.url = 'http://{address}/mcp'");
    let gate = pinned(Gate::new().policy(PERMIT_ALL).config(&server)).await;
    let relay = relay(&gate).await;
    let suite = async |arguments: &[&str]| {
        let mut node = tools::node("mcp-conformance");
        node.arg(tools::installed("mcp-conformance").join("node_modules/.bin/conformance"));
        node.args(["server", "--url", &format!("http://{}/mcp", relay.address)]).args(arguments);
        node.current_dir(gate.folder()).env("NO_COLOR", "1");
        // Some checks allow half a second for a reply, which a busy machine can miss.
        match run(&mut node).await {
            ran if ran.code == Some(0) => ran.stdout,
            _ => run(&mut node).await.ok(),
        }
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
