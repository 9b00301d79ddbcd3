//! A connection whose bytes are not read: TLS that is not intercepted, or plain TCP.

use serde::{Deserialize, Serialize};

use super::identity::{self, Identity};
use super::{Host, ScanPart};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TunnelCall {
    pub host: Host,
    pub port: u16,
    /// It need not start with TLS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tcp: bool,
}

impl TunnelCall {
    pub fn action(&self) -> &'static str {
        if self.tcp { "tcp" } else { "tunnel" }
    }

    pub(super) fn headline(&self) -> String {
        format!("{} {}:{}", self.action(), self.host, self.port)
    }

    pub(super) fn transcript(&self) -> String {
        format!("CONNECT {}:{}", self.host, self.port)
    }

    pub(super) fn identity(&self) -> Identity {
        let target = identity::hash_all([self.headline()]);
        Identity { target, headers: Default::default(), content: Some(target) }
    }

    pub(super) fn scan<E>(&self, mut scan: impl FnMut(ScanPart) -> Result<(), E>) -> Result<(), E> {
        scan(ScanPart { place: "host name", bytes: self.host.as_str().as_bytes() })
    }
}
