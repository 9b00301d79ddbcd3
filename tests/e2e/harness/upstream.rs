//! Servers on loopback that stand in under a host name, and remember what reached them.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Request};
use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

/// How much of each body [`Seen`] keeps.
const KEPT: usize = 16 << 20;

static AUTHORITY: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "Test upstreams");
    CertifiedIssuer::self_signed(params, key()).unwrap()
});

#[derive(Debug, Clone)]
pub struct Seen {
    pub method: Method,
    /// Path and query.
    pub target: String,
    pub version: http::Version,
    pub headers: HeaderMap,
    /// As far as the handler has read it.
    pub body: Vec<u8>,
}

pub struct Upstream {
    pub host: String,
    pub address: SocketAddr,
    scheme: &'static str,
    record: Arc<Mutex<Record>>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Record {
    connections: usize,
    requests: Vec<Seen>,
}

fn key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

/// The root of every upstream's certificate. Each gateway trusts it.
pub fn authority_pem() -> String {
    AUTHORITY.pem()
}

/// A certificate for this name and its key, both in PEM.
pub fn server_pem(host: &str) -> String {
    server_pem_for(&[host])
}

pub fn server_pem_for(hosts: &[&str]) -> String {
    let key = key();
    let leaf = CertificateParams::new(Vec::from_iter(hosts.iter().map(ToString::to_string)))
        .unwrap()
        .signed_by(&key, &AUTHORITY);
    leaf.unwrap().pem() + &key.serialize_pem()
}

/// TLS settings for a server of this name, offering HTTP/2 and HTTP/1.1.
pub fn server_tls(host: &str) -> rustls::ServerConfig {
    let key = key();
    let leaf = CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &AUTHORITY);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![leaf.unwrap().der().clone()], key.into())
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    config
}

/// Answers `ok <method> <target>`, and the body on the next line if there is one.
fn echo() -> Router {
    Router::new().fallback(async |method: Method, uri: http::Uri, body: Bytes| {
        let line = format!("ok {method} {}", uri.path_and_query().unwrap());
        if body.is_empty() { line.into_bytes() } else { [line.as_bytes(), b"\n", &body].concat() }
    })
}

impl Upstream {
    /// An echoing HTTPS server.
    pub async fn tls(host: &str) -> Self {
        Self::serve(host, Some(server_tls(host)), echo()).await
    }

    /// An echoing HTTP server.
    pub async fn plain(host: &str) -> Self {
        Self::serve(host, None, echo()).await
    }

    pub async fn serve(host: &str, tls: Option<rustls::ServerConfig>, app: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
        let record = Arc::new(Mutex::new(Record::default()));
        let (noted, counted) = (record.clone(), record.clone());
        let note = move |request| std::future::ready(note(&noted, request));
        let app = app.layer(DefaultBodyLimit::disable()).layer(axum::middleware::map_request(note));
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                counted.lock().connections += 1;
                let _ = stream.set_nodelay(true);
                let (tls, service) = (tls.clone(), TowerToHyperService::new(app.clone()));
                connections.spawn(async move {
                    let stream = match tls {
                        Some(tls) => Either::Left(tls.accept(stream).await.ok()?),
                        None => Either::Right(stream),
                    };
                    let server = auto::Builder::new(TokioExecutor::new());
                    server.serve_connection_with_upgrades(TokioIo::new(stream), service).await.ok()
                });
            }
        });
        Self { host: host.into(), address, scheme, record, _server: AbortOnDropHandle::new(server) }
    }

    /// The URL that an agent uses.
    pub fn url(&self, target: &str) -> String {
        format!("{}://{}{target}", self.scheme, self.host)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.record.lock().requests.clone()
    }

    pub fn connections(&self) -> usize {
        self.record.lock().connections
    }

    /// Not even a connection reached it.
    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.connections(), 0, "the upstream was reached: {:?}", self.seen());
    }
}

fn note(record: &Arc<Mutex<Record>>, request: Request) -> Request {
    let seen = Seen {
        method: request.method().clone(),
        target: request.uri().path_and_query().map(ToString::to_string).unwrap_or_default(),
        version: request.version(),
        headers: request.headers().clone(),
        body: Vec::new(),
    };
    let index = {
        let requests = &mut record.lock().requests;
        requests.push(seen);
        requests.len() - 1
    };
    let record = record.clone();
    request.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let kept = &mut record.lock().requests[index].body;
            if let Some(data) = frame.data_ref().filter(|_| kept.len() < KEPT) {
                kept.extend_from_slice(data);
            }
            frame
        }))
    })
}
