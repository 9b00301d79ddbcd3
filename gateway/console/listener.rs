//! The console's listener, with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::config::Tls;
use crate::config::Config;

const HANDSHAKE: Duration = Duration::from_secs(10);
const MOST_HANDSHAKES: usize = 256;

type Stream = Either<TcpStream, TlsStream<TcpStream>>;

pub struct Listener {
    tcp: TcpListener,
    tls: Option<TlsAcceptor>,
    /// They run apart, so that a slow client holds up nobody else.
    handshakes: JoinSet<Option<(Stream, SocketAddr)>>,
}

impl Listener {
    pub fn new(tcp: TcpListener, config: &Config) -> miette::Result<Self> {
        let tls = config.console.tls.as_ref().map(|tls| {
            acceptor(tls.get_ref(), config).map_err(|error| {
                let remedy = "Name a PEM certificate chain and its unencrypted PEM key.";
                config.error(tls.span(), format!("the console cannot use TLS: {error}"), remedy)
            })
        });
        Ok(Self { tcp, tls: tls.transpose()?, handshakes: JoinSet::new() })
    }
}

fn acceptor(tls: &Tls, config: &Config) -> Result<TlsAcceptor, String> {
    let (chain, key) = (config.resolve(&tls.certificate), config.resolve(&tls.key));
    let chain = CertificateDer::pem_file_iter(&chain)
        .and_then(Iterator::collect)
        .map_err(|error| format!("{}: {error}", chain.display()))?;
    let key = PrivateKeyDer::from_pem_file(&key)
        .map_err(|error| format!("{}: {error}", key.display()))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut server = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|server| server.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| error.to_string())?;
    server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(server).into())
}

impl axum::serve::Listener for Listener {
    type Io = Stream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Stream, SocketAddr) {
        loop {
            let has_room = self.handshakes.len() < MOST_HANDSHAKES;
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.tcp), if has_room => {
                    let _ = stream.set_nodelay(true);
                    let Some(tls) = &self.tls else { return (Either::Left(stream), peer) };
                    let handshake = tokio::time::timeout(HANDSHAKE, tls.accept(stream));
                    self.handshakes.spawn(async move {
                        Some((Either::Right(handshake.await.ok()?.ok()?), peer))
                    });
                }
                Some(ended) = self.handshakes.join_next() => {
                    if let Ok(Some(accepted)) = ended {
                        return accepted;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
