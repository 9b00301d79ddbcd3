//! TLS settings from the config, for upstreams, the listener and the gateway's own client.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use miette::{IntoDiagnostic, Report, Result};
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;
use toml::Spanned;

use super::address::{Origin, Pattern};
use super::config::KeyFiles;
use super::guard::bypasses_proxy;
use crate::config::{Config, FilePath};
use crate::pipeline::Gateway;

pub const H1: &[u8] = b"http/1.1";
pub const H2: &[u8] = b"h2";

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// How upstreams are verified, and which get a client certificate.
pub struct Clients {
    anonymous: Arc<ClientConfig>,
    identified: Vec<(Pattern, Arc<ClientConfig>)>,
}

impl Clients {
    pub fn load(config: &Config) -> Result<Self> {
        let roots = roots(config)?;
        let mut identified = Vec::new();
        for entry in &config.egress.client_cert {
            let mut client = client(roots.clone())?;
            let key = certified_key(config, &entry.cert, &entry.key)?;
            client.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(key));
            identified.push((entry.host.clone(), Arc::new(client)));
        }
        Ok(Self { anonymous: Arc::new(client(roots)?), identified })
    }

    pub fn anonymous(&self) -> &Arc<ClientConfig> {
        &self.anonymous
    }

    pub fn to(&self, origin: &Origin) -> &Arc<ClientConfig> {
        let mut entries = self.identified.iter();
        let entry = entries.find(|(hosts, _)| hosts.matches(&origin.host, origin.port));
        entry.map_or(&self.anonymous, |(_, client)| client)
    }
}

/// A client for the gateway's own needs (issuers, token endpoints, webhooks). It trusts
/// `egress.ca`, honours `egress.hosts` and the upstream proxy, and follows no redirect.
pub fn own_client(config: &Config) -> Result<reqwest::Client> {
    let mut tls = client(roots(config)?)?;
    tls.alpn_protocols = vec![H2.into(), H1.into()];
    let mut client = reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(config.limits.connect.0 + config.limits.tls.0)
        .user_agent(concat!("tollhouse/", env!("CARGO_PKG_VERSION")));
    for (name, to) in &config.egress.hosts {
        client = client.resolve(name.as_str(), to.0);
    }
    if let Some(proxy) = &config.egress.proxy {
        let (url, _) = super::dial::proxy_url(config, proxy)?;
        let egress = config.egress.clone();
        client = client.proxy(reqwest::Proxy::custom(move |asked| {
            let proxied = Origin::of(asked).is_ok_and(|origin| !bypasses_proxy(&egress, &origin));
            proxied.then(|| url.clone())
        }));
    }
    client.build().into_diagnostic()
}

/// What the agents' listener speaks, if `egress.tls` is set.
pub fn listener(gateway: &Gateway) -> Result<Option<TlsAcceptor>> {
    let config = gateway.config.clone();
    let Some(files) = config.egress.tls.clone() else { return Ok(None) };
    let key = Arc::new(certified_key(&config, &files.cert, &files.key)?);
    let key = Arc::new(Renewed { config, files, last: Mutex::new((Instant::now(), key)) });
    // CONNECT needs HTTP/1.1, so only a client that offers nothing else gets HTTP/2.
    server(key, gateway.identity.client_verifier(), [H1, H2]).map(Some).into_diagnostic()
}

/// What the console speaks, if `console.tls` is set.
pub fn console_listener(config: &Arc<Config>, files: &KeyFiles) -> Result<TlsAcceptor> {
    let key = Arc::new(certified_key(config, &files.cert, &files.key)?);
    let (config, files) = (config.clone(), files.clone());
    let key = Arc::new(Renewed { config, files, last: Mutex::new((Instant::now(), key)) });
    server(key, Arc::new(rustls::server::NoClientAuth), [H1, b"http/1.0"]).into_diagnostic()
}

pub fn server(
    key: Arc<dyn ResolvesServerCert>,
    clients: Arc<dyn ClientCertVerifier>,
    protocols: [&[u8]; 2],
) -> Result<TlsAcceptor, rustls::Error> {
    let mut server = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(key);
    server.alpn_protocols = protocols.map(Vec::from).into();
    Ok(Arc::new(server).into())
}

/// The listener's certificate, read again as its files are renewed.
#[derive(Debug)]
struct Renewed {
    config: Arc<Config>,
    files: KeyFiles,
    last: Mutex<(Instant, Arc<CertifiedKey>)>,
}

impl ResolvesServerCert for Renewed {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let (read, key) = &mut *self.last.lock();
        if read.elapsed() > Duration::from_secs(1) {
            *read = Instant::now();
            match certified_key(&self.config, &self.files.cert, &self.files.key) {
                Ok(renewed) => *key = Arc::new(renewed),
                Err(error) => tracing::warn!("keeping the last certificate of egress.tls: {error}"),
            }
        }
        Some(key.clone())
    }
}

fn client(roots: Arc<RootCertStore>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
    let builder = builder.with_safe_default_protocol_versions().into_diagnostic()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

fn roots(config: &Config) -> Result<Arc<RootCertStore>> {
    let mut roots = SYSTEM_ROOTS.clone();
    for file in &config.egress.ca {
        for certificate in certificates(config, file)? {
            roots.add(certificate).map_err(|error| unusable(config, file, error))?;
        }
    }
    Ok(Arc::new(roots))
}

fn certified_key(
    config: &Config,
    cert: &Spanned<FilePath>,
    key: &Spanned<FilePath>,
) -> Result<CertifiedKey> {
    CertifiedKey::from_der(certificates(config, cert)?, private_key(config, key)?, &PROVIDER)
        .map_err(|error| {
            config.error(
                key.span(),
                format!("this key does not go with the certificate: {error}"),
                "Name the key of the first certificate in `cert`.",
            )
        })
}

pub fn certificates(
    config: &Config,
    file: &Spanned<FilePath>,
) -> Result<Vec<CertificateDer<'static>>> {
    let text = read(config, file)?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(unusable(config, file, "it holds no certificate")),
        found => found.map_err(|error| unusable(config, file, error)),
    }
}

pub fn private_key(config: &Config, file: &Spanned<FilePath>) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read(config, file)?.as_bytes())
        .map_err(|_| unusable(config, file, "it holds no unencrypted private key"))
}

fn read(config: &Config, file: &Spanned<FilePath>) -> Result<String> {
    let text = std::fs::read_to_string(config.resolve(file.get_ref()));
    Ok(text.map_err(|error| unusable(config, file, error))?.replace('\u{feff}', ""))
}

fn unusable(config: &Config, file: &Spanned<FilePath>, why: impl std::fmt::Display) -> Report {
    let path = config.resolve(file.get_ref());
    let message = format!("cannot use {}: {why}", path.display());
    config.error(file.span(), message, "Name a readable PEM file, which starts with -----BEGIN.")
}
