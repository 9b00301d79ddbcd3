//! Where a credential may go, and for whom.

use std::collections::BTreeSet;
use std::num::NonZeroU16;

use super::Destination;
use super::config::{CredentialConfig, Prefix};
use crate::model::{Host, Scheme};

pub struct Scope {
    pub host: Host,
    /// For any request over TLS.
    port: u16,
    /// For a route or an MCP endpoint, over TLS or not.
    configured_port: Option<u16>,
    path: Option<Prefix>,
    agents: Option<Vec<String>>,
}

impl Scope {
    /// `endpoints` are the URLs of routes and MCP servers. An error is a cause and a remedy.
    pub fn of(
        entry: &CredentialConfig,
        endpoints: &[&url::Url],
    ) -> Result<Self, [&'static str; 2]> {
        let host = entry.host();
        if entry.agents.as_ref().is_some_and(Vec::is_empty) {
            return Err(["`agents` is empty", "Name an agent, or remove the key for all."]);
        }
        let port = match (entry.host.port, entry.port) {
            (Some(_), Some(_)) => return Err(["it has two ports", "Remove one of them."]),
            (in_host, own) => in_host.or(own).map(NonZeroU16::get),
        };
        let configured_port = match (port, &Vec::from_iter(configured_ports(endpoints, host))[..]) {
            (Some(port), _) | (None, &[port]) => Some(port),
            (None, ports) if ports.is_empty() || ports.contains(&443) => None,
            _ => {
                let cause = "routes or MCP endpoints use several ports of this host";
                return Err([cause, "Add `port`, to say which of them gets it."]);
            }
        };
        let (path, agents) = (entry.path.clone(), entry.agents.clone());
        Ok(Self { host: host.clone(), port: port.unwrap_or(443), configured_port, path, agents })
    }

    pub fn over_tls(host: Host, path: Option<Prefix>) -> Self {
        Self { host, port: 443, configured_port: None, path, agents: None }
    }

    pub fn covers(&self, to: &Destination<'_>) -> bool {
        *to.host == self.host && self.covers_but_for_host(to)
    }

    pub fn covers_but_for_host(&self, to: &Destination<'_>) -> bool {
        let over_tls = to.scheme == Scheme::Https && to.port == self.port;
        let as_configured = to.configured && Some(to.port) == self.configured_port;
        (over_tls || as_configured)
            && self.path.as_ref().is_none_or(|prefix| prefix.covers(to.path))
            && self.agents.as_ref().zip(to.actor).is_none_or(|(all, one)| all.contains(&one.agent))
    }
}

/// The ports that routes and MCP endpoints use on `host`.
fn configured_ports(endpoints: &[&url::Url], host: &Host) -> BTreeSet<u16> {
    let urls = endpoints.iter().copied();
    let on_host =
        |url: &&url::Url| url.host_str().and_then(|name| name.parse().ok()).as_ref() == Some(host);
    urls.filter(on_host).filter_map(url::Url::port_or_known_default).collect()
}
