//! `tollhouse sidecar`, between real clients and a gateway.

use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;

use futures::{SinkExt, StreamExt};
use http::Request;
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Child;

use crate::harness::{
    Gate, PATIENCE, PERMIT_ALL, Setup, Upstream, client, eventually, problem, run, tools,
};
use crate::identity::authority::{Authority, tls_url, with_tls};
use crate::identity::callers;

/// A running sidecar, in a folder that holds nothing but its token and the listener's CA.
pub struct Sidecar {
    address: SocketAddr,
    folder: TempDir,
    _process: Child,
}

impl Sidecar {
    pub async fn start(gate: &Setup, token: &str, more: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("token"), token).unwrap();
        std::fs::copy(gate.path("listener-ca.pem"), folder.path().join("gateway.pem")).unwrap();
        let mut process = tools::clean(env!("CARGO_BIN_EXE_tollhouse"))
            .args(["sidecar", "--listen=127.0.0.1:0", "--token=token", "--write-ca=ca.pem"])
            .args(["--gateway", &tls_url(gate), "--gateway-ca=gateway.pem"])
            .args(more)
            .current_dir(&folder)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let ready = tokio::time::timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap();
        let address = ready.expect("the sidecar exited").rsplit(' ').next().unwrap().parse();
        Self { address: address.unwrap(), folder, _process: process }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    fn replace(&self, file: &str, content: &str) {
        std::fs::write(self.path("draft"), content).unwrap();
        std::fs::rename(self.path("draft"), self.path(file)).unwrap();
    }

    /// An agent with no token, which trusts only the CA that the sidecar wrote.
    pub fn agent(&self) -> reqwest::Client {
        let proxy = reqwest::Proxy::all(format!("http://{}", self.address)).unwrap();
        let ca = std::fs::read_to_string(self.path("ca.pem")).unwrap();
        client(&[&ca]).proxy(proxy).build().unwrap()
    }
}

#[tokio::test]
async fn every_request_of_a_kept_connection_carries_the_current_token_and_no_other() {
    let api = Upstream::plain("api.test").await;
    let setup = with_tls(Gate::new()).config("route.api.url = 'http://routed.test'");
    let gate = setup.policy(PERMIT_ALL).upstream(&api).host("routed.test", api.address);
    let gate = gate.start().await;
    let stolen = gate.token("admin", "admin-1").await;
    let sidecar = Sidecar::start(&gate, "replaced-below", &[]).await;
    let stream = TokioIo::new(TcpStream::connect(sidecar.address).await.unwrap());
    let (mut agent, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    tokio::spawn(connection);

    let own = sidecar.address.to_string();
    for (actor, target, host, header) in [
        ("pod-1", "http://api.test/a", "api.test", "proxy-authorization"),
        ("pod-2", "http://api.test/b", "api.test", "proxy-authorization"),
        ("pod-3", "/route/api/c", &own, "authorization"),
        ("pod-4", "/route/api/d", &own, "proxy-authorization"),
        ("pod-5", "/route/api/e", &own, "x-api-key"),
    ] {
        sidecar.replace("token", &format!("{}\r\n", gate.token("coder", actor).await));
        let value = if header == "x-api-key" { stolen.clone() } else { format!("Bearer {stolen}") };
        let request = Request::get(target).header("host", host);
        let request = request.header(header, &value).header(header, &value);
        agent.ready().await.unwrap();
        let response = agent.send_request(request.body(Empty::<&[u8]>::new()).unwrap()).await;
        let body = response.unwrap().into_body().collect().await.unwrap().to_bytes();
        assert!(body.starts_with(b"ok GET /"), "{target}: {body:?}");
    }

    let expected = [1, 2, 3, 4, 5].map(|n| format!("pod-{n} as coder"));
    assert_eq!(callers(&gate).await, expected);
    assert!(!format!("{:?}", api.seen()).contains("eyJ"), "a token went upstream");
}

#[tokio::test]
async fn curl_needs_only_the_proxy_and_the_written_ca() {
    let api = Upstream::tls("api.test").await;
    let gate = with_tls(Gate::new()).policy(PERMIT_ALL).upstream(&api).start().await;
    let sidecar = Sidecar::start(&gate, &gate.token("coder", "pod").await, &[]).await;
    let body = "0123456789abcdef".repeat(1 << 17);
    gate.write("body", &body);

    let mut curl = tools::clean("curl");
    curl.env("https_proxy", format!("http://{}", sidecar.address)).current_dir(gate.folder());
    curl.env("CURL_CA_BUNDLE", sidecar.path("ca.pem")).args(["-sS", "--data-binary", "@body"]);
    let said = run(curl.args(["-H", "Authorization: Bearer its-own", &api.url("/x")])).await.ok();

    assert!(
        said == format!("ok POST /x\n{body}"),
        "{}",
        said.chars().take(500).collect::<String>()
    );
    assert_eq!(api.seen()[0].headers["authorization"], "Bearer its-own");
    let mode = std::fs::metadata(sidecar.path("ca.pem")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o644, "the agent runs as another user");
}

#[tokio::test]
async fn an_mcp_endpoint_is_reached_without_a_token() {
    let answer = async |axum::Json(request): axum::Json<Value>| {
        let result = json!({ "protocolVersion": "2025-06-18", "capabilities": {},
            "serverInfo": { "name": "docs", "version": "1" } });
        axum::Json(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }))
    };
    let docs = Upstream::serve("docs.test", None, axum::Router::new().fallback(answer)).await;
    let setup = with_tls(Gate::new()).config("mcp.docs.url = 'http://docs.test/mcp'");
    let gate = setup.policy(PERMIT_ALL).upstream(&docs).start().await;
    let sidecar = Sidecar::start(&gate, &gate.token("coder", "pod").await, &[]).await;

    let params = json!({ "protocolVersion": "2025-06-18", "capabilities": {},
        "clientInfo": { "name": "agent", "version": "1" } });
    let request = client(&[]).build().unwrap().post(format!("http://{}/mcp/docs", sidecar.address));
    let request = request.header("accept", "application/json, text/event-stream");
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params });
    let said = request.bearer_auth("placeholder").json(&message).send().await.unwrap();
    let said = said.text().await.unwrap();
    assert!(said.contains("serverInfo"), "{said}");
}

#[tokio::test]
async fn an_agent_that_keeps_its_tunnel_is_not_refused_when_the_first_token_expires() {
    let api = Upstream::tls("api.test").await;
    let gate = with_tls(Gate::new()).policy(PERMIT_ALL).upstream(&api).start().await;
    let sidecar = Sidecar::start(&gate, "replaced-below", &[]).await;
    let renewed = gate.token("coder", "pod").await;

    for agent in [false, true].map(|old| {
        let ca = gate.ca();
        let proxy = reqwest::Proxy::all(format!("http://{}", sidecar.address)).unwrap();
        let agent = client(&[&ca]).proxy(proxy);
        if old { agent.http1_only() } else { agent }.build().unwrap()
    }) {
        let brief = eventually("a call within the token's life", async || {
            let token = gate.token_with(&["--agent=coder", "--actor=pod", "--ttl=7s"]).await;
            sidecar.replace("token", &token);
            (agent.get(api.url("/")).send().await.ok()?.status() == 200).then_some(token)
        })
        .await;
        sidecar.replace("token", &renewed);
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(&brief).unwrap();
        let expired = || jiff::Timestamp::now().as_second() >= claims["exp"].as_i64().unwrap();
        eventually("the expiry", async || expired().then_some(())).await;

        let late = agent.get(api.url("/late")).send().await.unwrap();
        assert_eq!(late.text().await.unwrap(), "ok GET /late");
    }
}

#[tokio::test]
async fn a_websocket_passes_through() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let setup = with_tls(Gate::new()).config("route.live.url = 'http://live.test'");
    let setup = setup.policy(PERMIT_ALL).host("live.test", listener.local_addr().unwrap());
    let gate = setup.start().await;
    let sidecar = Sidecar::start(&gate, &gate.token("coder", "pod").await, &[]).await;
    tokio::spawn(async move {
        let stream = listener.accept().await.unwrap().0;
        let (sink, frames) = tokio_tungstenite::accept_async(stream).await.unwrap().split();
        frames.forward(sink).await
    });

    let url = format!("ws://{}/route/live/", sidecar.address);
    let (mut socket, _) = tokio_tungstenite::connect_async(url).await.unwrap();
    socket.send("hello".into()).await.unwrap();
    let echo = tokio::time::timeout(PATIENCE, socket.next()).await.unwrap();
    assert_eq!(echo.unwrap().unwrap().into_text().unwrap(), "hello");
}

#[tokio::test]
async fn it_reconnects_by_itself_and_only_to_the_real_gateway() {
    let api = Upstream::plain("api.test").await;
    let mut gate = with_tls(Gate::new()).policy(PERMIT_ALL).upstream(&api).start().await;
    let token = gate.token("coder", "pod").await;
    let patient = Sidecar::start(&gate, &token, &["--wait=80s"]).await;
    let hasty = Sidecar::start(&gate, &token, &["--wait=1ms"]).await;
    let call = async |agent: &reqwest::Client| agent.get(api.url("/")).send().await.unwrap();
    let (waiting, impatient) = (patient.agent(), hasty.agent());
    assert_eq!(call(&waiting).await.text().await.unwrap(), "ok GET /");

    gate.stop().await;
    let down = problem(call(&impatient).await, 503).await;
    assert!(down["reason"].as_str().unwrap().contains("cannot reach the gateway"), "{down}");
    let (resumed, ()) = tokio::join!(call(&waiting), gate.start_again());
    assert_eq!(resumed.status(), 200);
    assert_eq!(call(&impatient).await.status(), 200);

    hasty.replace("gateway.pem", &Authority::root().pem());
    let untrusted = problem(call(&hasty.agent()).await, 503).await;
    assert!(untrusted["reason"].as_str().unwrap().contains("certificate"), "{untrusted}");
    assert_eq!(api.seen().len(), 3);
}

#[tokio::test]
async fn it_refuses_to_start_unsafely_or_without_its_files() {
    let setup = with_tls(Gate::new()).file("token", "t").file("blank", "\n");
    let gateway = format!("--gateway={}", tls_url(&setup));
    let (ca, token) = ("--gateway-ca=listener-ca.pem", "--token=token");
    for (args, cause) in [
        ([&gateway, ca, "--listen=0.0.0.0:0"], "must be a loopback address"),
        ([&gateway.replace("https", "http"), ca, token], "must be https://"),
        ([&gateway, "--gateway-ca=blank", token], "holds no PEM certificate"),
        ([&gateway, ca, "--token=absent"], "cannot read a token from absent"),
        ([&gateway, ca, "--token=blank"], "it is empty"),
    ] {
        let said = setup.cli(&[&["sidecar"], &args[..]].concat()).await.failed();
        assert!(said.contains(cause), "{cause}: {said}");
    }
}
