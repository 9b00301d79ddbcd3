//! `[console]`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::Deserialize;
use toml::Spanned;
use url::Url;

use crate::base::config::{Period, Template};
use crate::model::Role;
use crate::net::KeyFiles;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    url: Option<Origin>,
    pub(super) tls: Option<KeyFiles>,
    /// How long a sign-in lasts.
    pub(super) session: Period,
    pub(super) sso: Option<Spanned<Sso>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sso {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<Spanned<Template>>,
    /// Besides `openid`.
    #[serde(default = "default_scopes")]
    pub scopes: Vec<String>,
    #[serde(default = "default_name_claim")]
    pub name_claim: String,
    #[serde(default = "default_groups_claim")]
    pub groups_claim: String,
    /// The provider's groups that give each role.
    pub roles: BTreeMap<Role, Vec<String>>,
    /// The provider's groups that make up each approver group. Unset, names pass through.
    pub groups: Option<BTreeMap<String, Vec<String>>>,
}

fn default_scopes() -> Vec<String> {
    vec!["email".into(), "profile".into()]
}

fn default_name_claim() -> String {
    "email".into()
}

fn default_groups_claim() -> String {
    "groups".into()
}

/// A scheme, a host and a port, as a browser's `Origin` header spells them.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Url")]
struct Origin(String);

impl TryFrom<Url> for Origin {
    type Error = &'static str;

    fn try_from(url: Url) -> Result<Self, Self::Error> {
        let origin = url.origin().ascii_serialization();
        if matches!(url.scheme(), "http" | "https") && url.as_str() == format!("{origin}/") {
            Ok(Self(origin))
        } else {
            Err("the console's URL has no path: write it like https://tollhouse.example.com")
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self { url: None, tls: None, session: Period::seconds(12 * 3600), sso: None }
    }
}

impl Config {
    /// Where people reach a console that listens on `address`, with no slash at the end.
    pub fn url(&self, address: SocketAddr) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        match &self.url {
            Some(Origin(url)) => url.clone(),
            None if address.ip().is_unspecified() => {
                format!("{scheme}://localhost:{}", address.port())
            }
            None => format!("{scheme}://{address}"),
        }
    }
}
