//! What the operator gives a sandbox: `[agent.<name>]`, and a stdio server's `sandbox`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use toml::Spanned;

use crate::base::config::{ConfigFile, FilePath, Period, Size, Template};
use crate::net::HostGrant;

/// `[agent.<name>]`: its groups, and what `tollhouse run` gives it besides its working folder.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    pub groups: Vec<String>,
    pub read: Vec<Mount>,
    pub write: Vec<Mount>,
    /// Protected names, such as `.vscode`, that it may change at any depth.
    pub may_change: Vec<String>,
    pub env: BTreeMap<String, Spanned<Template>>,
    pub time: Option<Period>,
    pub memory: Option<Size>,
    /// Threads count too.
    pub processes: Option<NonZeroU32>,
    /// Whether it may make sandboxes of its own, which Landlock would forbid.
    pub nested_sandboxes: bool,
    /// Whether its profile offers it a search for MCP tools, in place of them all.
    pub search_tools: bool,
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
    /// Variables of the gateway's that the server gets a placeholder for, and may send to `hosts`.
    pub keys: Vec<String>,
}

/// A path to show a sandbox, relative to the config or to `~`.
#[derive(Debug, Clone, Deserialize)]
pub struct Mount(PathBuf);

impl Grants {
    pub const NONE: &Self = &Self {
        manifest: None,
        read: Vec::new(),
        write: Vec::new(),
        env: Vec::new(),
        hosts: Vec::new(),
        keys: Vec::new(),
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
    pub fn resolve(&self, config: &ConfigFile) -> PathBuf {
        match (self.0.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => config.folder().join(&self.0),
        }
    }
}
