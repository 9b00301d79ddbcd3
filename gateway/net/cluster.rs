//! `[egress.kubernetes.<name>]`: a cluster's API server.

use serde::Deserialize;
use toml::Spanned;

use super::Config;
use super::config::Base;
use crate::base::config::{FilePath, Name};
use crate::model::HttpCall;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub url: Base,
    /// The only roots that are trusted for it. They are trusted for nothing else.
    pub ca: Option<Spanned<FilePath>>,
    /// A client certificate and its key, in place of a `[[credential]]`.
    pub cert: Option<Spanned<FilePath>>,
    pub key: Option<Spanned<FilePath>>,
    /// The default in a sandbox's kubeconfig.
    pub namespace: Option<String>,
}

impl Config {
    /// The cluster that a request is for, and its path below that cluster's URL.
    pub fn cluster_of(&self, call: &HttpCall) -> Option<(&Name, String)> {
        let at_address = self.kubernetes.iter().filter(|(_, cluster)| {
            cluster.url.origin.host == call.host && cluster.url.origin.port == call.port
        });
        let below = at_address.filter_map(|(name, cluster)| {
            let base = cluster.url.path.normal();
            let rest = call.path.normal().strip_prefix(base.trim_end_matches('/'))?.to_owned();
            (rest.is_empty() || rest.starts_with('/')).then_some((name, rest))
        });
        below.min_by_key(|(_, rest)| rest.len())
    }
}
