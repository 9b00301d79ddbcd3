//! TLS that passes through without interception.

use serde::{Deserialize, Serialize};

use super::identity::{self, Identity};
use super::{Host, ScanPart};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TunnelCall {
    pub host: Host,
    pub port: u16,
}

impl TunnelCall {
    pub(super) const ACTION: &str = "tunnel";

    pub(super) fn headline(&self) -> String {
        format!("tunnel {}:{}", self.host, self.port)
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
