//! `[egress]` and `[route.<name>]`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use secrecy::ExposeSecret;
use serde::Deserialize;
use toml::Spanned;
use url::Url;

use super::address::{Authority, Origin, Pattern, known_addresses, not_public};
use super::cluster::Cluster;
use super::tcp::TcpPort;
use crate::base::config::{ConfigFile, FilePath, Name, Template};
use crate::base::limits::Limits;
use crate::model::{Host, Path};

/// What it takes to make or accept a connection.
#[derive(Debug, Default)]
pub struct Settings {
    pub file: Arc<ConfigFile>,
    pub egress: Config,
    pub limits: Limits,
}

/// `[egress]`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Private addresses and other ports that the proxy may dial.
    pub reach: Vec<Pattern>,
    /// Roots trusted upstream, besides the system's.
    pub ca: Vec<Spanned<FilePath>>,
    /// Hosts whose TLS is not intercepted.
    pub tunnel: Vec<Pattern>,
    /// Hosts and ports to which any protocol is carried.
    pub tcp: Vec<TcpPort>,
    pub kubernetes: BTreeMap<Name, Cluster>,
    /// What is dialled in place of a name.
    pub hosts: BTreeMap<Host, StandIn>,
    /// The agents' listener's certificate.
    pub tls: Option<KeyFiles>,
    /// The operator's CA, which signs in place of the gateway's own.
    pub authority: Option<KeyFiles>,
    pub client_cert: Vec<ClientCert>,
    pub proxy: Option<ProxyConfig>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyFiles {
    pub cert: Spanned<FilePath>,
    pub key: Spanned<FilePath>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientCert {
    pub host: Pattern,
    pub cert: Spanned<FilePath>,
    pub key: Spanned<FilePath>,
}

/// The address that is dialled for a name, on whatever port the name is asked for.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct StandIn(pub SocketAddr);

/// A corporate proxy between the gateway and the internet.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxyConfig {
    pub url: Spanned<Template>,
    /// Whether it is given names, rather than the addresses that the guard checked.
    #[serde(default)]
    pub resolves: bool,
    #[serde(default)]
    pub direct: Vec<Pattern>,
}

/// `[route.<name>]`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RouteConfig {
    pub url: Base,
}

/// A URL that paths are appended to.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "url::Url")]
pub struct Base {
    pub origin: Origin,
    pub path: Path,
    pub url: url::Url,
}

impl Config {
    /// Whether agents must speak TLS to the listener.
    pub fn listens_with_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether `reach` covers this name or address, on any port.
    pub fn reaches_host(&self, host: &str) -> bool {
        let host = host.parse().or_else(|_| format!("[{host}]").parse::<Host>());
        host.is_ok_and(|host| self.reach.iter().any(|entry| entry.has_host(&host)))
    }

    /// Whether this origin is dialled directly although there is a corporate proxy.
    pub fn bypasses_proxy(&self, origin: &Origin) -> bool {
        let mut direct = self.proxy.iter().flat_map(|proxy| &proxy.direct);
        self.hosts.contains_key(&origin.host)
            || known_addresses(&origin.host).into_iter().any(|ip| not_public(ip).is_some())
            || direct.any(|entry| entry.matches(&origin.host, origin.port))
    }

    pub fn has_tunnels(&self) -> bool {
        !self.tunnel.is_empty()
    }
}

impl ProxyConfig {
    pub fn address(&self, config: &ConfigFile) -> miette::Result<(Url, Origin)> {
        let url = Url::parse(config.expand(&self.url)?.expose_secret()).ok();
        url.and_then(|url| Origin::of(&url).ok().map(|origin| (url, origin))).ok_or_else(|| {
            config.error(
            self.url.span(),
            "`egress.proxy.url` is not an http:// or https:// URL",
            "Write http://user:${PASSWORD}@proxy.example.com:3128, with the password URL-encoded.",
        )
        })
    }
}

impl RouteConfig {
    pub fn url(&self) -> &url::Url {
        &self.url.url
    }
}

impl TryFrom<String> for StandIn {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let read = || {
            let Authority { host, port } = text.parse().ok()?;
            let local = (host.as_str() == "localhost").then_some(Ipv4Addr::LOCALHOST.into());
            Some(Self(SocketAddr::new(host.ip().or(local)?, port?)))
        };
        read()
            .ok_or_else(|| format!("{text:?} is not an address and port such as \"10.0.0.5:443\""))
    }
}

impl TryFrom<url::Url> for Base {
    type Error = String;

    fn try_from(url: url::Url) -> Result<Self, String> {
        if !url.username().is_empty() || url.password().is_some() {
            return Err("this URL takes no user or password: use a [[credential]]".into());
        }
        if url.query().is_some() || url.fragment().is_some() {
            return Err("this URL takes no query or fragment".into());
        }
        let origin = Origin::of(&url)?;
        let path = url.path().parse().map_err(|error| format!("{error}"))?;
        Ok(Self { origin, path, url })
    }
}
