//! `[mcp.<name>]`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;
use url::Url;

use super::oauth::Account;
use super::oauth::OAuthConfig;
use super::variables::IN_COMMAND;
use crate::base::config::{ConfigFile, Period, Template};
use crate::sandbox::{Grants, Mount, Setting};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerConfig {
    pub url: Option<Url>,
    /// Sent with each request to an HTTP server. None of them is a secret.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    pub oauth: Option<OAuthConfig>,
    pub command: Option<Vec<String>>,
    /// Where a stdio server starts, if not in the config's folder.
    pub cwd: Option<Mount>,
    #[serde(default)]
    pub env: BTreeMap<String, Spanned<Template>>,
    pub sandbox: Option<Spanned<Setting>>,
    /// Web pages that may call it, besides those on loopback.
    #[serde(default)]
    pub origins: Vec<Url>,
    /// How long a reading of its tools is trusted while it announces no change.
    #[serde(default = "recheck")]
    pub recheck: Period,
}

fn recheck() -> Period {
    Period::seconds(60)
}

impl ServerConfig {
    /// The URL of a Streamable HTTP server.
    pub fn url(&self) -> Option<&Url> {
        self.url.as_ref()
    }

    /// For a playback, which starts no server and reaches none, and so needs none of their keys.
    pub fn forget_secrets(&mut self) {
        self.env.clear();
        self.oauth = None;
        self.command.iter_mut().flatten().for_each(|word| *word = word.replace(IN_COMMAND, "{"));
        if let Some(Setting::Confined(grants)) = self.sandbox.as_mut().map(Spanned::get_mut) {
            grants.keys.clear();
        }
    }

    /// For drafting a manifest: it is confined whatever it says, and no manifest limits its grants.
    pub fn confine_for_trial(&mut self) {
        let grants = Grants { manifest: None, ..self.grants().cloned().unwrap_or_default() };
        let span = self.sandbox.as_ref().map(Spanned::span).unwrap_or_default();
        self.sandbox = Some(Spanned::new(span, Setting::Confined(grants)));
    }

    pub fn folder(&self, config: &ConfigFile) -> PathBuf {
        self.cwd.as_ref().map_or_else(|| config.folder().into(), |cwd| cwd.resolve(config))
    }

    /// What it is given to prove who is calling, without the values.
    pub fn describe_credentials(&self) -> Vec<String> {
        let sign_in = self.oauth.iter().map(|oauth| match oauth.account {
            Account::Gateway => "the gateway's OAuth sign-in".to_owned(),
            Account::Person => "each person's own OAuth sign-in".to_owned(),
        });
        let passed =
            self.env.keys().chain(self.grants().into_iter().flat_map(|grants| &grants.env));
        let keys = self.grants().into_iter().flat_map(|grants| &grants.keys);
        let variables = BTreeSet::from_iter(passed.filter(|name| names_a_secret(name)).chain(keys));
        sign_in.chain(variables.into_iter().map(|name| format!("the variable {name}"))).collect()
    }

    /// A stdio server's program and arguments.
    pub fn command(&self) -> Option<&[String]> {
        self.command.as_deref()
    }

    /// What a stdio server's sandbox is given, unless it runs with `sandbox = false`.
    pub fn grants(&self) -> Option<&Grants> {
        match self.sandbox.as_ref().map(Spanned::get_ref) {
            Some(Setting::Unconfined) => None,
            Some(Setting::Confined(grants)) => Some(grants),
            None => Some(Grants::NONE),
        }
    }
}

/// Whether a variable or a header of this name usually holds a credential.
pub fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let ends = ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASS", "PAT", "AUTH", "AUTHORIZATION"];
    let last = name.rsplit(['_', '-']).next().unwrap_or_default();
    let words = ["PASSWD", "PWD", "COOKIE", "HEADERS", "DSN"];
    ends.iter().any(|end| last.ends_with(end)) || (words.contains(&last) && name != "PWD")
}

/// Whether the gateway writes this header itself.
pub fn is_own_header(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let own =
        ["host", "connection", "transfer-encoding", "last-event-id", "accept", "accept-encoding"];
    own.contains(&name.as_str()) || name.starts_with("content-") || name.starts_with("mcp-")
}
