//! Agent Substrate's egress contract, against stand-ins for its tunnel and its control plane.

use std::process::Stdio;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, request};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rcgen::{CertificateParams, CustomExtension};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::process::Child;
use tokio_rustls::TlsConnector;

use crate::harness::{
    Gate, HOLD_IRREVERSIBLE, PATIENCE, PERMIT_ALL, Setup, Upstream, eventually, tools,
};
use crate::identity::authority::{Authority, Leaf, svid, with_tls};
use crate::identity::callers;

const OID: [u64; 10] = [1, 3, 6, 1, 4, 1, 11129, 2, 12, 2];
const RESUMING: Option<u8> = Some(1);
const RUNNING: Option<u8> = Some(2);
const SUSPENDED: Option<u8> = Some(4);
const WORKER: &str = "worker-for-actor/team/one";

type Stream = TokioIo<hyper::upgrade::Upgraded>;

struct Cluster {
    gate: Gate,
    actors: Authority,
    /// Every CONNECT names this server's address, and none may reach it.
    decoy: Upstream,
    _control_plane: Child,
}

/// The certificate that Substrate mints for `team/one`, with `changes` to its extension.
fn minted(path: &str, changes: &Value) -> CertificateParams {
    let mut said = json!({ "Atespace": "team", "ActorName": "one", "ActorUid": "uid-1" });
    said.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut params = svid(&format!("spiffe://substrate-actor.local/{path}"));
    params.custom_extensions =
        vec![CustomExtension::from_oid_content(&OID, said.to_string().into())];
    params
}

fn trusting(pem: &str) -> ConfigBuilder<ClientConfig, rustls::client::WantsClientCert> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider);
    builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots)
}

struct Http(http1::SendRequest<Full<Bytes>>);

impl Http {
    async fn over(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Self {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        Self(sender)
    }

    async fn send(&mut self, request: request::Builder) -> http::Response<hyper::body::Incoming> {
        self.0.ready().await.unwrap();
        let sent = self.0.send_request(request.body(Full::default()).unwrap());
        tokio::time::timeout(PATIENCE, sent).await.unwrap().unwrap()
    }

    async fn ask(&mut self, request: request::Builder) -> (u16, String) {
        read(self.send(request).await).await
    }
}

async fn read(response: http::Response<hyper::body::Incoming>) -> (u16, String) {
    let status = response.status().as_u16();
    let body = response.into_body().collect().await.unwrap().to_bytes();
    (status, String::from_utf8_lossy(&body).into_owned())
}

fn to(host: &str, method: &str, target: &str) -> request::Builder {
    Request::builder().method(method).uri(target).header("host", host)
}

impl Cluster {
    async fn start(setup: Setup) -> Self {
        let (actors, services) = (Authority::root(), Authority::root());
        let control = services.server("127.0.0.1");
        let own = services.sign(&svid("spiffe://cluster.local/ns/tollhouse/sa/tollhouse"));
        let setup = (with_tls(setup).file("actors.pem", actors.pem()))
            .file("services.pem", services.pem())
            .file("control.pem", control.chain)
            .file("control.key", control.key)
            .file("own.pem", own.both());
        let mut python = tools::python("grpc");
        python.arg(tools::source("tests/e2e/cluster/control_plane.py")).current_dir(setup.folder());
        let mut control_plane = python.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(control_plane.stdout.take().unwrap()).lines();
        let port = lines.next_line().await.unwrap().expect("the control plane exited");
        let issuer = format!(
            "[[issuer]]\nkind = 'substrate'\nbundle = 'actors.pem'\nrecheck = '50ms'\n\
             api = 'https://127.0.0.1:{port}'\napi_ca = 'services.pem'\n\
             api_certificate = 'own.pem'\nown_name = 'gateway.test'"
        );
        let (gate, decoy) = (setup.config(&issuer).start().await, Upstream::plain("decoy").await);
        let cluster = Self { gate, actors, decoy, _control_plane: control_plane };
        cluster.set_state(RUNNING);
        cluster
    }

    fn set_state(&self, state: Option<u8>) {
        let actors = json!([{ "atespace": "team", "name": "one", "uid": "uid-1", "state": state }]);
        self.gate.write("actors.json", actors.to_string());
    }

    fn certificate(&self) -> Leaf {
        self.actors.sign(&minted(WORKER, &json!({})))
    }

    /// What atunnel does for each of an actor's connections.
    async fn tunnel(&self, leaf: &Leaf) -> Result<Stream, (u16, String)> {
        let chain = CertificateDer::pem_slice_iter(leaf.chain.as_bytes()).map(Result::unwrap);
        let key = PrivateKeyDer::from_pem_slice(leaf.key.as_bytes()).unwrap();
        let roots = std::fs::read_to_string(self.gate.path("listener-ca.pem")).unwrap();
        let mut tls = trusting(&roots).with_client_auth_cert(chain.collect(), key).unwrap();
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let ip = self.gate.agents().ip();
        let stream = TcpStream::connect(self.gate.agents()).await.unwrap();
        let stream = TlsConnector::from(Arc::new(tls)).connect(ip.into(), stream).await.unwrap();
        let address = self.decoy.address.to_string();
        let response = Http::over(stream).await.send(to(&address, "CONNECT", &address)).await;
        if !response.status().is_success() {
            return Err(read(response).await);
        }
        Ok(TokioIo::new(hyper::upgrade::on(response).await.unwrap()))
    }

    async fn https(&self, leaf: &Leaf, name: &str) -> std::io::Result<Http> {
        let tls = TlsConnector::from(Arc::new(trusting(&self.gate.ca()).with_no_client_auth()));
        let name = ServerName::try_from(name.to_owned()).unwrap();
        Ok(Http::over(tls.connect(name, self.tunnel(leaf).await.unwrap()).await?).await)
    }

    async fn await_refusal(&self, leaf: &Leaf, status: u16, cause: &str) {
        let refused = async || self.tunnel(leaf).await.err().filter(|(_, why)| why.contains(cause));
        assert_eq!(eventually(cause, refused).await.0, status);
    }
}

#[tokio::test]
async fn a_held_actor_is_suspended_returns_with_a_new_certificate_and_its_call_runs_once() {
    let api = Upstream::tls("api.test").await;
    let rule = r#"permit (principal == Agent::"substrate:team/coder", action, resource);"#;
    let cluster =
        Cluster::start(Gate::new().policy(rule).policy(HOLD_IRREVERSIBLE).upstream(&api)).await;
    let delete = async |leaf: &Leaf| {
        let mut https = cluster.https(leaf, "api.test").await.unwrap();
        let (status, body) = https.ask(to("api.test", "DELETE", "/orders/7")).await;
        let hold = serde_json::from_str(&body).map(|body: Value| body["hold"].to_string());
        (status, hold.map_or(body, |hold| hold.replace('"', "")))
    };
    let first = cluster.certificate();
    let (status, hold) = delete(&first).await;
    assert_eq!(status, 428);

    cluster.set_state(SUSPENDED);
    cluster.await_refusal(&first, 403, "is not running").await;
    cluster.gate.approve(&hold).await;
    api.assert_untouched();

    cluster.set_state(RESUMING);
    let second = cluster.certificate();
    eventually("the resume", async || cluster.tunnel(&second).await.ok()).await;
    assert_eq!(delete(&second).await, (200, "ok DELETE /orders/7".into()));
    let (status, again) = delete(&second).await;
    assert!(status == 428 && again != hold, "{status} {again}");

    assert_eq!(api.seen().len(), 1);
    cluster.decoy.assert_untouched();
    let expected = "substrate:team/one/uid-1 as substrate:team/coder";
    assert_eq!(callers(&cluster.gate).await, [expected; 3]);
}

#[tokio::test]
async fn only_a_workers_certificate_for_a_running_actor_opens_a_tunnel() {
    let api = Upstream::tls("api.test").await;
    let cluster = Cluster::start(Gate::new().policy(PERMIT_ALL).upstream(&api)).await;
    let (same, tunnel) = (json!({}), json!({ "Purpose": "atunnel" }));
    let sign = |path, changes: &Value| cluster.actors.sign(&minted(path, changes));
    let with_extensions = |count| {
        let mut params = minted(WORKER, &same);
        params.custom_extensions = vec![params.custom_extensions[0].clone(); count];
        cluster.actors.sign(&params)
    };

    let cases = [
        (Authority::root().sign(&minted(WORKER, &same)), "No authority"),
        (sign("actor/team/one", &same), "not one for a tunnel"),
        (sign("actor/team/one", &tunnel), "not one for a tunnel"),
        (sign("atespace/team/actor/one", &same), "not one for a tunnel"),
        (sign(WORKER, &json!({ "Purpose": "other" })), "not one for a tunnel"),
        (sign("worker-for-actor/team/two", &same), "two different actors"),
        (with_extensions(0), "one valid actor extension"),
        (with_extensions(2), "one valid actor extension"),
        (sign(WORKER, &json!({ "ActorUid": "" })), "one valid actor extension"),
        (sign(WORKER, &json!({ "ActorUid": "uid-0" })), "has been deleted"),
        (sign("worker-for-actor/team/two", &json!({ "ActorName": "two" })), "has been deleted"),
    ];
    for (leaf, cause) in &cases {
        let (status, said) = cluster.tunnel(leaf).await.expect_err(cause);
        assert!(status == 403 && said.contains(cause), "{cause}: {status} {said}");
    }
    assert_eq!(cluster.gate.records("refused").await.len(), cases.len());
    for older in [sign("ateom-for-actor/team/one", &same), sign("atespace/team/actor/one", &tunnel)]
    {
        cluster.tunnel(&older).await.unwrap();
    }

    let leaf = cluster.certificate();
    let mut open = cluster.https(&leaf, "api.test").await.unwrap();
    cluster.set_state(None);
    cluster.await_refusal(&leaf, 503, "could not be asked").await;
    cluster.set_state(SUSPENDED);
    cluster.await_refusal(&leaf, 403, "is not running").await;
    assert!(open.ask(to("api.test", "GET", "/")).await.1.contains("is not running"));
    api.assert_untouched();
    cluster.decoy.assert_untouched();
}

#[tokio::test]
async fn the_name_inside_the_tunnel_is_the_one_decided_and_dialled() {
    let (api, plain) = (Upstream::tls("api.test").await, Upstream::plain("plain.test").await);
    let (other, routed) = (Upstream::tls("other.test").await, Upstream::plain("routed.test").await);
    let setup = (Gate::new().policy(PERMIT_ALL).config("route.api.url = 'http://routed.test'"))
        .policy(r#"@id("no") forbid (principal, action, resource == Host::"other.test");"#);
    let setup = setup.upstream(&api).upstream(&plain).upstream(&other).upstream(&routed);
    let cluster = Cluster::start(setup).await;
    let leaf = cluster.certificate();
    let http = async || Http::over(cluster.tunnel(&leaf).await.unwrap()).await;
    let https = async |name| cluster.https(&leaf, name).await.unwrap();
    let upgrade = |host| {
        let request = to(host, "GET", "/").header("connection", "upgrade");
        request.header("upgrade", "WebSocket").header("sec-websocket-version", "13")
    };

    assert_eq!(https("other.test").await.ask(to("other.test", "GET", "/")).await.0, 403);
    assert_eq!(https("api.test").await.ask(to("other.test", "GET", "/")).await.0, 421);
    assert_eq!(https("api.test").await.ask(upgrade("api.test")).await.0, 403);
    assert_eq!(http().await.ask(to("other.test", "GET", "/")).await.0, 403);
    assert_eq!(http().await.ask(upgrade("plain.test")).await.0, 403);
    assert_eq!(http().await.ask(to("api.test:443", "CONNECT", "api.test:443")).await.0, 403);
    // A client sends no SNI for an address.
    assert!(cluster.https(&leaf, "127.0.0.1").await.is_err());
    [&api, &plain, &other].into_iter().for_each(Upstream::assert_untouched);

    assert_eq!(https("api.test").await.ask(to("api.test", "GET", "/a")).await.1, "ok GET /a");
    assert_eq!(http().await.ask(to("plain.test", "GET", "/b")).await.1, "ok GET /b");
    assert_eq!(http().await.ask(to("gateway.test", "GET", "/route/api/c")).await.1, "ok GET /c");
    cluster.decoy.assert_untouched();
}
