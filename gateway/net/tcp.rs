//! `egress.tcp`: hosts and ports to which any protocol is carried, unread.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::Deserialize;

use super::Config;
use super::address::Authority;
use crate::model::Host;

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct TcpPort {
    pub host: Host,
    pub port: u16,
}

impl TryFrom<String> for TcpPort {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(Authority { host, port: Some(port) }) => Ok(Self { host, port }),
            _ => Err(format!("{text:?} is not one host and port, such as \"db.example.com:5432\"")),
        }
    }
}

impl TcpPort {
    /// Where a sandbox finds it. Its protocol may not say which host is meant, so each host has an
    /// address of its own. That follows from the name, so that a sandbox and its gateway agree.
    pub fn in_sandbox(&self) -> Option<SocketAddr> {
        let address = match self.host.ip() {
            Some(IpAddr::V4(own)) => own,
            Some(IpAddr::V6(_)) => return None,
            None if self.host.as_str() == "localhost" => Ipv4Addr::LOCALHOST,
            None => {
                let [a, b, c, ..] = *blake3::hash(self.host.as_str().as_bytes()).as_bytes();
                Ipv4Addr::new(11, a.max(1), b, c)
            }
        };
        Some((address, self.port).into())
    }
}

impl Config {
    pub fn lists_tcp(&self, host: &Host, port: u16) -> bool {
        self.tcp.iter().any(|listed| listed.host == *host && listed.port == port)
    }
}
