//! Opens a connection to what the guard has checked, directly or through a corporate proxy.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::select_ok;
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use secrecy::{ExposeSecret, SecretString};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::guard::{Checked, Hop};
use crate::model::{Code, Refusal, Scheme};
use crate::net;
use crate::net::address::Origin;
use crate::net::config::ProxyConfig;
use crate::net::headers::read_head;
use crate::net::pingora::HttpVersion;
use crate::net::tls::{Clients, H1, H2};
use crate::net::wire::Wire;

/// How long each of a host's addresses is given before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub struct Dialler {
    config: Arc<net::Settings>,
    clients: Clients,
    proxy: Option<Proxy>,
}

struct Proxy {
    origin: Origin,
    /// A `Proxy-Authorization` line, or nothing.
    credentials: SecretString,
}

/// The versions of HTTP that a request can go by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Versions {
    Either,
    H1,
    /// Either over TLS, and HTTP/2 without it.
    Grpc,
}

impl Dialler {
    pub fn new(config: &Arc<net::Settings>) -> miette::Result<Self> {
        let proxy = config.egress.proxy.as_ref().map(|proxy| Proxy::load(config, proxy));
        Ok(Self {
            config: config.clone(),
            clients: Clients::load(config)?,
            proxy: proxy.transpose()?,
        })
    }

    /// A connection that is ready for HTTP.
    pub async fn http(
        &self,
        checked: &Checked,
        origin: &Origin,
        versions: Versions,
    ) -> Result<(Wire, HttpVersion), Refusal> {
        let wire = self.connect(checked, origin).await?;
        if origin.scheme == Scheme::Http {
            let is_grpc = versions == Versions::Grpc;
            return Ok((wire, if is_grpc { HttpVersion::Http2 } else { HttpVersion::Http1 }));
        }
        let offered: &[&[u8]] = if versions == Versions::H1 { &[H1] } else { &[H2, H1] };
        let limit = self.config.limits.tls;
        match timeout(limit.0, secure(wire, self.clients.to(origin), origin, offered)).await {
            Ok(Ok(secured)) => Ok(secured),
            Ok(Err(error)) => Err(unreachable(format!("TLS with {origin} failed: {error}."))),
            Err(_) => {
                Err(unreachable(format!("TLS with {origin} took over {limit} (limits.tls).")))
            }
        }
    }

    pub async fn connect(&self, checked: &Checked, origin: &Origin) -> Result<Wire, Refusal> {
        let attempt = async |(hop, place): (&Hop, u32)| {
            if place > 0 {
                sleep(HEAD_START * place).await;
            }
            match (hop, &self.proxy) {
                (Hop::Direct(address), _) => tcp(*address).await,
                (Hop::Proxied(to), Some(proxy)) => self.through(proxy, to).await,
                (Hop::Proxied(_), None) => Err(io::Error::other("there is no egress.proxy")),
            }
        };
        let attempts: Vec<_> =
            checked.hops().iter().zip(0..).map(|hop| Box::pin(attempt(hop))).collect();
        if attempts.is_empty() {
            return Err(unreachable(format!("{origin} has no address.")));
        }
        let limit = self.config.limits.connect;
        Err(unreachable(match timeout(limit.0, select_ok(attempts)).await {
            Ok(Ok((wire, _))) => return Ok(wire),
            Ok(Err(error)) => format!("Connecting to {origin} failed: {error}."),
            Err(_) => format!("Connecting to {origin} took over {limit} (limits.connect)."),
        }))
    }

    async fn through(&self, proxy: &Proxy, to: &str) -> io::Result<Wire> {
        let failed = |why: &dyn std::fmt::Display| io::Error::other(format!("egress.proxy: {why}"));
        let origin = &proxy.origin;
        let address = match self.config.egress.hosts.get(&origin.host) {
            Some(stand_in) => stand_in.0.to_string(),
            None => origin.to_string(),
        };
        let mut wire = tcp(address).await.map_err(|error| failed(&error))?;
        if origin.scheme == Scheme::Https {
            let secured = secure(wire, self.clients.anonymous(), origin, &[H1]).await;
            wire = secured.map_err(|error| failed(&error))?.0;
        }
        let credentials = proxy.credentials.expose_secret();
        wire.queue(&[
            format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{credentials}\r\n").as_bytes()
        ]);
        wire.send().await?;
        let head = read_head(&wire, self.config.limits.header_bytes).await.ok().flatten();
        let head = head.ok_or_else(|| failed(&"it gave no answer"))?;
        let mut fields = vec![httparse::EMPTY_HEADER; 100];
        let mut response = httparse::Response::new(&mut fields);
        response.parse(&head).map_err(|error| failed(&error))?;
        match response.code.unwrap_or_default() {
            200..300 => Ok(wire),
            status => Err(failed(&format_args!("it answered {status}"))),
        }
    }
}

impl Proxy {
    fn load(config: &net::Settings, proxy: &ProxyConfig) -> miette::Result<Self> {
        let (url, origin) = proxy.address(&config.file)?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        let line = (pair != ":").then(|| format!("Proxy-Authorization: Basic {encoded}\r\n"));
        Ok(Self { origin, credentials: line.unwrap_or_default().into() })
    }
}

async fn tcp(address: impl ToSocketAddrs) -> io::Result<Wire> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(Wire::new(stream))
}

async fn secure(
    wire: Wire,
    client: &Arc<ClientConfig>,
    origin: &Origin,
    offered: &[&[u8]],
) -> io::Result<(Wire, HttpVersion)> {
    let name = origin.host.as_str().trim_matches(['[', ']']).to_owned();
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    let offered = offered.iter().map(|protocol| protocol.to_vec()).collect();
    let connector = TlsConnector::from(client.clone());
    let stream = connector.with_alpn(offered).connect(name, wire).await?;
    let is_h2 = stream.get_ref().1.alpn_protocol() == Some(H2);
    Ok((Wire::new(stream), if is_h2 { HttpVersion::Http2 } else { HttpVersion::Http1 }))
}

fn unreachable(reason: String) -> Refusal {
    Refusal::new(Code::Unreachable, reason)
}
