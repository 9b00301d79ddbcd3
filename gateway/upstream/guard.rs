//! The network guard: what may be dialled, whatever policy says.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::dns::Resolver;
use super::mcp::ServerConfigs;
use crate::model::{Call, Door};
use crate::model::{Code, Path, Refusal, Scheme};
use crate::net;
use crate::net::address::{Origin, Pattern, is_web_port, known_addresses, not_public};
use crate::pipeline::Clearance;

pub struct Guard {
    config: Arc<net::Settings>,
    own: Vec<SocketAddr>,
    endpoints: Vec<Endpoint>,
    resolver: Resolver,
}

/// A configured MCP server.
struct Endpoint {
    name: String,
    origin: Origin,
    segments: Vec<Vec<u8>>,
}

pub struct Target<'a> {
    /// Who chose the destination: the agent, or the operator for a route or an MCP server.
    pub door: Door,
    pub origin: Origin,
    /// `None` for a tunnel, which may carry any path.
    pub path: Option<&'a Path>,
}

/// Hops that the guard has passed. Only it makes one, and only one can be dialled.
#[derive(Debug, Hash)]
pub struct Checked(Vec<Hop>);

#[derive(Debug, Hash, PartialEq, Eq)]
pub enum Hop {
    Direct(SocketAddr),
    /// What to ask the corporate proxy for.
    Proxied(String),
}

impl<'a> Target<'a> {
    /// `None` for an MCP call, whose address is in the config.
    pub fn of(call: &'a Call) -> Option<Self> {
        let (host, port) = call.address()?;
        let http = call.as_http();
        let scheme = http.map_or(Scheme::Https, |http| http.scheme);
        let origin = Origin { scheme, host: host.clone(), port };
        Some(Self { door: call.door(), origin, path: http.map(|http| &http.path) })
    }
}

impl Checked {
    pub fn hops(&self) -> &[Hop] {
        &self.0
    }
}

impl Guard {
    pub fn new(
        config: &Arc<net::Settings>,
        servers: &ServerConfigs,
        own: &[SocketAddr],
    ) -> miette::Result<Self> {
        let mut endpoints = Vec::new();
        for (name, server) in servers {
            let Some(url) = server.get_ref().url() else { continue };
            let origin = Origin::of(url).map_err(|error| {
                config.file.error(server.span(), error, "Correct this server's `url`.")
            })?;
            endpoints.push(Endpoint {
                name: name.to_string(),
                origin,
                segments: segments(url.path()),
            });
        }
        Ok(Self {
            config: config.clone(),
            own: own.to_vec(),
            endpoints,
            resolver: Resolver::new(config.limits.dns),
        })
    }

    /// The MCP server whose URL is the longest start of this one.
    pub fn server_at(&self, origin: &Origin, path: &Path) -> Option<&str> {
        let asked = segments(path.raw());
        let covers = |it: &&Endpoint| it.origin == *origin && asked.starts_with(&it.segments);
        let nearest = self.endpoints.iter().filter(covers).max_by_key(|it| it.segments.len());
        nearest.map(|endpoint| endpoint.name.as_str())
    }

    /// Refuses what can be refused without asking DNS.
    pub fn check_without_dns(&self, target: &Target) -> Result<(), Refusal> {
        let origin = &target.origin;
        let known = self.known(origin);
        let port = self.port(origin);
        for endpoint in self.endpoints_at(target) {
            let theirs = &endpoint.origin;
            let same_name = theirs.host == origin.host && same_service(theirs.port, origin.port);
            if same_name || self.shares_address(origin, &known, theirs, &self.known(theirs)) {
                return Err(endpoint.refusal());
            }
        }
        if !known.is_empty() {
            return self.choose(target, &known).map(drop);
        }
        let listed = || self.config.egress.reach.iter().any(|entry| entry.block(port).is_some());
        if is_web_port(port) || self.is_configured(target) || listed() {
            Ok(())
        } else {
            Err(other_port(origin))
        }
    }

    /// Resolves the target and checks its addresses. The query leaves the machine, so this comes
    /// after the decision is recorded.
    pub async fn check(
        &self,
        clearance: Clearance,
        target: &Target<'_>,
    ) -> Result<Checked, Refusal> {
        self.check_without_dns(target)?;
        let origin = &target.origin;
        if self.is_left_to_proxy(origin) {
            if !is_web_port(origin.port) && !self.is_configured(target) {
                return Err(other_port(origin));
            }
            return Ok(Checked(vec![Hop::Proxied(origin.to_string())]));
        }
        let addresses = self.resolve(clearance, origin).await?;
        for endpoint in self.endpoints_at(target) {
            let theirs = &endpoint.origin;
            let exposed = addresses.iter().any(|ip| !is_told_apart(origin, *ip));
            if exposed
                && same_service(self.port(theirs), self.port(origin))
                && !self.is_left_to_proxy(theirs)
            {
                let found = self.resolve(clearance, theirs).await?;
                if self.shares_address(origin, &addresses, theirs, &found) {
                    return Err(endpoint.refusal());
                }
            }
        }
        self.choose(target, &addresses)
    }

    /// Keeps the addresses that may be dialled.
    fn choose(&self, target: &Target, addresses: &[IpAddr]) -> Result<Checked, Refusal> {
        let origin = &target.origin;
        let egress = &self.config.egress;
        let port = self.port(origin);
        let configured = self.is_configured(target);
        let mut hops = Vec::new();
        let mut refusal = None;
        for &ip in addresses {
            let address = SocketAddr::new(ip, port);
            if self.own.iter().any(|own| is_listener(*own, address)) {
                return Err(blocked(format!("{origin} is one of the gateway's own listeners.")));
            }
            let listed =
                |entry: &Pattern| entry.block(port).is_some_and(|block| block.contains(&ip));
            let allowed = configured || egress.reach.iter().any(listed);
            match not_public(ip) {
                Some(_) if allowed => hops.push(Hop::Direct(address)),
                Some(kind) => {
                    refusal = Some(blocked(format!(
                        "The address of {origin} is {kind}, and egress.reach does not list it."
                    )));
                }
                None if !allowed && !is_web_port(port) => refusal = Some(other_port(origin)),
                None if self.may_proxy(origin) => hops.push(Hop::Proxied(address.to_string())),
                None => hops.push(Hop::Direct(address)),
            }
        }
        match refusal {
            Some(refusal) if hops.is_empty() => Err(refusal),
            _ => Ok(Checked(hops)),
        }
    }

    /// Whether the operator named this destination, so that any address and port will do.
    fn is_configured(&self, Target { door, origin, path }: &Target) -> bool {
        let egress = &self.config.egress;
        *door != Door::Proxy
            || egress.hosts.contains_key(&origin.host)
            || egress.kubernetes.values().any(|cluster| cluster.url.origin == *origin)
            || (path.is_none() && egress.lists_tcp(&origin.host, origin.port))
            || egress.reach.iter().any(|entry| entry.matches(&origin.host, origin.port))
    }

    /// The port that is dialled.
    fn port(&self, origin: &Origin) -> u16 {
        self.config.egress.hosts.get(&origin.host).map_or(origin.port, |to| to.0.port())
    }

    /// The addresses that are dialled, or none if that takes DNS.
    fn known(&self, origin: &Origin) -> Vec<IpAddr> {
        match self.config.egress.hosts.get(&origin.host) {
            Some(to) => vec![to.0.ip()],
            None => known_addresses(&origin.host),
        }
    }

    fn may_proxy(&self, origin: &Origin) -> bool {
        self.config.egress.proxy.is_some() && !self.config.egress.bypasses_proxy(origin)
    }

    fn is_left_to_proxy(&self, origin: &Origin) -> bool {
        self.config.egress.proxy.as_ref().is_some_and(|proxy| proxy.resolves)
            && self.may_proxy(origin)
            && origin.host.ip().is_none()
    }

    /// The MCP endpoints whose path the target's could reach.
    fn endpoints_at(&self, target: &Target) -> impl Iterator<Item = &Endpoint> {
        let endpoints = if target.door == Door::Mcp { &[] } else { self.endpoints.as_slice() };
        let asked = target.path.filter(|_| !endpoints.is_empty()).map(|path| segments(path.raw()));
        endpoints.iter().filter(move |endpoint| {
            asked.as_ref().is_none_or(|asked| asked.starts_with(&endpoint.segments))
        })
    }

    fn shares_address(&self, ours: &Origin, at: &[IpAddr], theirs: &Origin, of: &[IpAddr]) -> bool {
        let is_local = |ip: &IpAddr| ip.is_loopback() || ip.is_unspecified();
        let same = |a: &IpAddr, b: &IpAddr| a == b || (is_local(a) && is_local(b));
        same_service(self.port(ours), self.port(theirs))
            && at.iter().any(|ip| !is_told_apart(ours, *ip) && of.iter().any(|b| same(ip, b)))
    }

    async fn resolve(
        &self,
        clearance: Clearance,
        origin: &Origin,
    ) -> Result<Arc<[IpAddr]>, Refusal> {
        let known = self.known(origin);
        if known.is_empty() {
            self.resolver.resolve(clearance, &origin.host).await
        } else {
            Ok(known.into())
        }
    }
}

impl Endpoint {
    fn refusal(&self) -> Refusal {
        blocked(format!("This is an MCP server, which is reached only at /mcp/{}.", self.name))
    }
}

/// Unrelated sites share public addresses. There, a verified name says which one answers.
fn is_told_apart(origin: &Origin, ip: IpAddr) -> bool {
    origin.scheme == Scheme::Https && origin.host.ip().is_none() && not_public(ip).is_none()
}

fn same_service(a: u16, b: u16) -> bool {
    a == b || (is_web_port(a) && is_web_port(b))
}

fn is_listener(own: SocketAddr, address: SocketAddr) -> bool {
    let ip = address.ip();
    // Only an address of this machine can be bound.
    let is_local = || ip.is_loopback() || UdpSocket::bind((ip, 0)).is_ok();
    own.port() == address.port()
        && (own.ip().to_canonical() == ip
            || ip.is_unspecified()
            || (own.ip().is_unspecified() && is_local()))
}

/// A path as the most lenient server reads it.
fn segments(path: &str) -> Vec<Vec<u8>> {
    let decoded: Vec<u8> = percent_decode_str(path).collect();
    decoded
        .split(|byte| b"/\\".contains(byte))
        .filter_map(|segment| segment.split(|byte| *byte == b';').next())
        .filter(|segment| !segment.is_empty())
        .map(<[u8]>::to_ascii_lowercase)
        .collect()
}

fn blocked(reason: String) -> Refusal {
    Refusal::new(Code::Blocked, reason)
}

fn other_port(origin: &Origin) -> Refusal {
    blocked(format!("{origin} is not on port 80 or 443, and egress.reach does not list it."))
}

#[cfg(test)]
mod tests;
