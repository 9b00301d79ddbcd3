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

use super::Settings;
use super::address::{Origin, Pattern};
use super::cluster::Cluster;
use super::config::KeyFiles;
use crate::base::config::{ConfigFile, FilePath};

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
    clusters: Vec<(Origin, Arc<ClientConfig>)>,
}

impl Clients {
    pub fn load(network: &Settings) -> Result<Self> {
        let roots = roots(network)?;
        let mut identified = Vec::new();
        for entry in &network.egress.client_cert {
            let mut client = client(roots.clone())?;
            let key = certified_key(&network.file, &entry.cert, &entry.key)?;
            client.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(key));
            identified.push((entry.host.clone(), Arc::new(client)));
        }
        let clusters = network.egress.kubernetes.values().map(|cluster| {
            Ok((
                cluster.url.origin.clone(),
                Arc::new(cluster_client(&network.file, cluster, &roots)?),
            ))
        });
        let clusters = clusters.collect::<Result<_>>()?;
        Ok(Self { anonymous: Arc::new(client(roots)?), identified, clusters })
    }

    pub fn anonymous(&self) -> &Arc<ClientConfig> {
        &self.anonymous
    }

    pub fn to(&self, origin: &Origin) -> &Arc<ClientConfig> {
        if let Some((_, client)) = self.clusters.iter().find(|(own, _)| own == origin) {
            return client;
        }
        let mut entries = self.identified.iter();
        let entry = entries.find(|(hosts, _)| hosts.matches(&origin.host, origin.port));
        entry.map_or(&self.anonymous, |(_, client)| client)
    }
}

fn cluster_client(
    config: &ConfigFile,
    cluster: &Cluster,
    usual: &Arc<RootCertStore>,
) -> Result<ClientConfig> {
    let own = cluster.ca.as_ref().map(|file| with_roots(RootCertStore::empty(), config, [file]));
    let mut client = client(own.unwrap_or_else(|| Ok(usual.clone()))?)?;
    match (&cluster.cert, &cluster.key) {
        (Some(cert), Some(key)) => {
            client.client_auth_cert_resolver =
                Arc::new(SingleCertAndKey::from(certified_key(config, cert, key)?));
        }
        (Some(one), None) | (None, Some(one)) => {
            return Err(config.error(
                one.span(),
                "a cluster's `cert` and `key` go together",
                "Give both, or neither.",
            ));
        }
        (None, None) => {}
    }
    Ok(client)
}

/// What a listener speaks. Its certificate is read again as the files are renewed.
pub fn listener(
    config: &Arc<ConfigFile>,
    files: &KeyFiles,
    clients: Arc<dyn ClientCertVerifier>,
    protocols: [&[u8]; 2],
) -> Result<TlsAcceptor> {
    let key = Arc::new(certified_key(config, &files.cert, &files.key)?);
    let last = Mutex::new((Instant::now(), key));
    let renewed = Renewed { config: config.clone(), files: files.clone(), last };
    server(Arc::new(renewed), clients, protocols).into_diagnostic()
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

#[derive(Debug)]
struct Renewed {
    config: Arc<ConfigFile>,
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

pub(super) fn client(roots: Arc<RootCertStore>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
    let builder = builder.with_safe_default_protocol_versions().into_diagnostic()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

pub(super) fn roots(network: &Settings) -> Result<Arc<RootCertStore>> {
    with_roots(SYSTEM_ROOTS.clone(), &network.file, &network.egress.ca)
}

fn with_roots<'a>(
    mut roots: RootCertStore,
    config: &ConfigFile,
    files: impl IntoIterator<Item = &'a Spanned<FilePath>>,
) -> Result<Arc<RootCertStore>> {
    for file in files {
        for certificate in certificates(config, file)? {
            roots.add(certificate).map_err(|error| unusable(config, file, error))?;
        }
    }
    Ok(Arc::new(roots))
}

fn certified_key(
    config: &ConfigFile,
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
    config: &ConfigFile,
    file: &Spanned<FilePath>,
) -> Result<Vec<CertificateDer<'static>>> {
    let text = read(config, file)?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(unusable(config, file, "it holds no certificate")),
        found => found.map_err(|error| unusable(config, file, error)),
    }
}

pub fn private_key(
    config: &ConfigFile,
    file: &Spanned<FilePath>,
) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read(config, file)?.as_bytes())
        .map_err(|_| unusable(config, file, "it holds no unencrypted private key"))
}

fn read(config: &ConfigFile, file: &Spanned<FilePath>) -> Result<String> {
    let text = std::fs::read_to_string(config.resolve(file.get_ref()));
    Ok(text.map_err(|error| unusable(config, file, error))?.replace('\u{feff}', ""))
}

fn unusable(config: &ConfigFile, file: &Spanned<FilePath>, why: impl std::fmt::Display) -> Report {
    let path = config.resolve(file.get_ref());
    let message = format!("cannot use {}: {why}", path.display());
    config.error(file.span(), message, "Name a readable PEM file, which starts with -----BEGIN.")
}
