//! The hosts that a confined server may call.

use serde::Deserialize;

use crate::model::Host;

/// `example.com` or `*.example.com`, on ports 80 and 443 unless it ends in `:port`. `*` alone is
/// any host on those two ports.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct HostGrant {
    /// `None` for any.
    host: Option<Host>,
    subdomains: bool,
    port: Option<u16>,
}

impl TryFrom<String> for HostGrant {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let bad = || {
            format!("{text:?} is not a host such as example.com, *.example.com or example.com:8443")
        };
        if text == "*" {
            return Ok(Self { host: None, subdomains: true, port: None });
        }
        let name = text.strip_prefix("*.").unwrap_or(&text);
        let (host, port) = match name.rsplit_once(':').filter(|_| !name.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| bad())?)),
            None => (name, None),
        };
        Ok(Self { host: Some(host.parse().map_err(|_| bad())?), subdomains: name != text, port })
    }
}

impl std::fmt::Display for HostGrant {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Some(host) = &self.host else { return f.write_str("*") };
        write!(f, "{}{host}", if self.subdomains { "*." } else { "" })?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl HostGrant {
    pub fn is_any(&self) -> bool {
        self.host.is_none()
    }

    pub fn covers(&self, host: &Host, port: u16) -> bool {
        let named = self.host.as_ref().is_none_or(|granted| match self.subdomains {
            true => host.domains().skip(1).any(|domain| domain == granted.as_str()),
            false => host == granted,
        });
        named && self.port.map_or(matches!(port, 80 | 443), |granted| granted == port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_grant_covers_only_what_it_names() {
        for (grant, host, port, covered) in [
            ("API.test", "api.test", 443, true),
            ("api.test", "api.test", 8443, false),
            ("api.test", "v2.api.test", 443, false),
            ("api.test:8443", "api.test", 443, false),
            ("api.test:8443", "api.test", 8443, true),
            ("*.api.test", "v2.api.test", 80, true),
            ("*.api.test", "api.test", 443, false),
            ("*.api.test", "notapi.test", 443, false),
            ("[::1]:9000", "[::1]", 9000, true),
            ("*", "api.test", 443, true),
            ("*", "api.test", 22, false),
        ] {
            let parsed = HostGrant::try_from(grant.to_owned()).unwrap();
            assert_eq!(
                parsed.covers(&host.parse().unwrap(), port),
                covered,
                "{grant} {host}:{port}"
            );
        }
        for bad in ["*:22", "*.", "", "https://api.test", "api.test:http"] {
            assert!(HostGrant::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }
}
