//! What the operator gives a sandbox: `[agent.<name>]`, and a stdio server's `sandbox`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use toml::Spanned;

use crate::call::Host;
use crate::config::{Config, FilePath, Template};

/// `[agent.<name>]`: what `tollhouse run` gives this agent besides its working folder.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    pub groups: Vec<String>,
    pub read: Vec<Mount>,
    pub write: Vec<Mount>,
    pub env: BTreeMap<String, Spanned<Template>>,
}

/// A stdio server's `sandbox` key.
#[derive(Debug, Clone)]
pub enum Setting {
    Unconfined,
    Confined(Grants),
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grants {
    /// An AgentBound manifest, which the other keys may not exceed.
    pub manifest: Option<FilePath>,
    pub read: Vec<Mount>,
    pub write: Vec<Mount>,
    /// Variables passed on from the gateway's environment.
    pub env: Vec<String>,
    pub hosts: Vec<HostGrant>,
}

/// A path to show a sandbox, relative to the config or to `~`.
#[derive(Debug, Clone, Deserialize)]
pub struct Mount(PathBuf);

/// `example.com` or `*.example.com`, on ports 80 and 443 unless it ends in `:port`.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct HostGrant {
    host: Host,
    subdomains: bool,
    port: Option<u16>,
}

impl Grants {
    pub const NONE: &Self = &Self {
        manifest: None,
        read: Vec::new(),
        write: Vec::new(),
        env: Vec::new(),
        hosts: Vec::new(),
    };
}

// An untagged enum would hide which key is wrong.
impl<'de> Deserialize<'de> for Setting {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct FlagOrTable;
        impl<'de> Visitor<'de> for FlagOrTable {
            type Value = Setting;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("false, or a table such as { read = [\"/srv/data\"] }")
            }

            fn visit_bool<E: de::Error>(self, confined: bool) -> Result<Setting, E> {
                Ok(if confined {
                    Setting::Confined(Grants::default())
                } else {
                    Setting::Unconfined
                })
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Setting, A::Error> {
                Grants::deserialize(de::value::MapAccessDeserializer::new(table))
                    .map(Setting::Confined)
            }
        }
        from.deserialize_any(FlagOrTable)
    }
}

impl Mount {
    pub fn resolve(&self, config: &Config) -> PathBuf {
        match (self.0.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => config.folder().join(&self.0),
        }
    }
}

impl TryFrom<String> for HostGrant {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let bad = || {
            format!("{text:?} is not a host such as example.com, *.example.com or example.com:8443")
        };
        let name = text.strip_prefix("*.").unwrap_or(&text);
        let (host, port) = match name.rsplit_once(':').filter(|_| !name.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| bad())?)),
            None => (name, None),
        };
        Ok(Self { host: host.parse().map_err(|_| bad())?, subdomains: name != text, port })
    }
}

impl HostGrant {
    pub fn covers(&self, host: &Host, port: u16) -> bool {
        let named = match self.subdomains {
            true => host.domains().skip(1).any(|domain| domain == self.host.as_str()),
            false => *host == self.host,
        };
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
        ] {
            let parsed = HostGrant::try_from(grant.to_owned()).unwrap();
            assert_eq!(
                parsed.covers(&host.parse().unwrap(), port),
                covered,
                "{grant} {host}:{port}"
            );
        }
        for bad in ["*", "", "https://api.test", "api.test:http"] {
            assert!(HostGrant::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }
}
