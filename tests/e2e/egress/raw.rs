//! A client and a server that send exactly the bytes that a test gives them.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::harness::{Gate, PATIENCE};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub struct Raw(pub BufReader<Box<dyn Io>>);

#[derive(Debug)]
pub struct Message {
    /// In lower case.
    pub head: String,
    pub body: String,
}

pub struct RawServer(TcpListener);

pub fn connect_request(authority: &str, token: &str) -> String {
    format!("CONNECT {authority} HTTP/1.1\r\nProxy-Authorization: Bearer {token}\r\n\r\n")
}

/// A request to the proxy. `rest` is more header lines, the blank line and the body.
pub fn proxied(line: &str, token: &str, rest: &str) -> String {
    format!("{line} HTTP/1.1\r\nProxy-Authorization: Bearer {token}\r\n{rest}")
}

pub fn trusting(root: &str, protocol: &str) -> Arc<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(root.as_bytes()).unwrap()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider);
    let config = config.with_safe_default_protocol_versions().unwrap();
    let mut config = config.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    Arc::new(config)
}

impl Raw {
    pub fn new(stream: impl Io + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub async fn to(gate: &Gate) -> Self {
        Self::new(TcpStream::connect(gate.agents()).await.unwrap())
    }

    /// After a CONNECT that succeeded.
    pub async fn tunnel(gate: &Gate, authority: &str, token: &str) -> Self {
        let mut raw = Self::to(gate).await;
        raw.ask(&connect_request(authority, token)).await.is(200);
        raw
    }

    /// Inside an intercepted tunnel.
    pub async fn inside(gate: &Gate, host: &str, token: &str, protocol: &str) -> Self {
        let tunnel = Self::tunnel(gate, &format!("{host}:443"), token).await;
        tunnel.secure(&gate.ca(), host, protocol).await.unwrap()
    }

    pub async fn secure(self, root: &str, name: &str, protocol: &str) -> std::io::Result<Self> {
        let connector = TlsConnector::from(trusting(root, protocol));
        Ok(Self::new(connector.connect(name.to_owned().try_into().unwrap(), self.0).await?))
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
        self.0.flush().await.unwrap();
    }

    /// Dropping would not do: a process that another test is starting has a copy of the socket.
    pub async fn hang_up(mut self) {
        self.0.shutdown().await.unwrap();
    }

    pub async fn ask(&mut self, request: &str) -> Message {
        self.send(request).await;
        self.read().await
    }

    /// The next head, with its body if it states a length.
    pub async fn read(&mut self) -> Message {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let line = timeout(PATIENCE, self.0.read_line(&mut head)).await.unwrap();
            assert_ne!(line.unwrap(), 0, "closed after {head:?}");
        }
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let body = self.take(length.map_or(0, |length| length.parse().unwrap())).await;
        Message { head, body: String::from_utf8(body).unwrap() }
    }

    pub async fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        timeout(PATIENCE, self.0.read_exact(&mut bytes)).await.unwrap().unwrap();
        bytes
    }

    /// All that comes until the connection closes or is reset.
    pub async fn rest(mut self) -> String {
        let mut rest = Vec::new();
        let _ = timeout(PATIENCE, self.0.read_to_end(&mut rest)).await.expect("it stays open");
        String::from_utf8_lossy(&rest).into_owned()
    }
}

impl Message {
    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert!(self.head.starts_with(&format!("http/1.1 {status}")), "{self:?}");
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.head.contains(words) || self.body.contains(words), "{words}: {self:?}");
        self
    }
}

impl RawServer {
    pub async fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub async fn accept(&self) -> Raw {
        Raw::new(timeout(PATIENCE, self.0.accept()).await.unwrap().unwrap().0)
    }

    /// No connection is waiting.
    #[track_caller]
    pub fn assert_no_more(self) {
        assert!(self.0.into_std().unwrap().accept().is_err(), "the upstream was reached");
    }
}
