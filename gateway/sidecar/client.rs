//! Connections to the central gateway.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use backon::{ExponentialBuilder, Retryable};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use miette::{IntoDiagnostic, Result, ensure, miette};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use url::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Connection = http1::SendRequest<Body>;

pub struct GatewayClient {
    name: ServerName<'static>,
    port: u16,
    ca: Option<PathBuf>,
    /// The CA file as last read, and the settings made from it.
    tls: Mutex<(String, TlsConnector)>,
    wait: Duration,
}

impl GatewayClient {
    pub fn new(gateway: &Url, ca: Option<PathBuf>, wait: Duration) -> Result<Self> {
        let plain = gateway.path() == "/" && gateway.query().is_none();
        ensure!(
            gateway.scheme() == "https" && plain && !gateway.authority().contains('@'),
            "--gateway must be https://HOST:PORT and nothing more"
        );
        let host = gateway.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).into_diagnostic()?;
        let tls = match &ca {
            Some(path) => std::fs::read_to_string(path)
                .and_then(|pem| Ok((connector_from_pem(&pem)?, pem)))
                .map(|(tls, pem)| (pem, tls))
                .map_err(|error| miette!("cannot use {}: {error}", path.display()))?,
            None => {
                let tls = connector(rustls_native_certs::load_native_certs().certs);
                (
                    String::new(),
                    tls.map_err(|_| miette!("the system has no roots: use --gateway-ca"))?,
                )
            }
        };
        Ok(Self { name, port: gateway.port().unwrap_or(443), ca, tls: tls.into(), wait })
    }

    /// Keeps trying while the gateway is down. Nothing has been sent yet, so that is safe.
    pub(super) async fn connect(&self) -> io::Result<Connection> {
        let deadline = Instant::now() + self.wait;
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(25))
            .with_max_delay(Duration::from_secs(1))
            .without_max_times();
        let connect = || async { timeout(CONNECT_TIMEOUT, self.connect_once()).await? };
        let in_time = |delay: &Duration| Instant::now() + *delay < deadline;
        connect.retry(backoff).adjust(|_, delay| delay.filter(in_time)).await
    }

    async fn connect_once(&self) -> io::Result<Connection> {
        let stream = TcpStream::connect((&*self.name.to_str(), self.port)).await?;
        if stream.peer_addr()?.ip() == crate::net::capture::POD_ADDRESS {
            return Err(io::Error::other(
                "its name leads back here: give it an entry in `hostAliases`",
            ));
        }
        stream.set_nodelay(true)?;
        let stream = self.tls()?.connect(self.name.clone(), stream).await?;
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .max_headers(super::MAX_HEADERS)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    /// A sandbox can outlive the authority that it started with.
    fn tls(&self) -> io::Result<TlsConnector> {
        let pem = self.ca.as_ref().map(std::fs::read_to_string).transpose()?;
        let mut known = self.tls.lock();
        if let Some(pem) = pem.filter(|pem| *pem != known.0) {
            let tls = connector_from_pem(&pem)?;
            *known = (pem, tls);
        }
        Ok(known.1.clone())
    }
}

fn connector_from_pem(pem: &str) -> io::Result<TlsConnector> {
    let roots = CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes());
    connector(roots.collect::<Result<_, _>>().map_err(io::Error::other)?)
}

fn connector(certificates: Vec<CertificateDer>) -> io::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(io::Error::other("it holds no PEM certificate"));
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
