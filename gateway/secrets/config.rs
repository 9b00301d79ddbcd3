//! `[[credential]]`, as it is written.

use std::num::NonZeroU16;
use std::path::PathBuf;

use http::HeaderName;
use serde::Deserialize;

use super::grant::ClientAuth;
use super::source;
use crate::base::config::{ConfigFile, Template};
use crate::model::{Host, Path};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CredentialConfig {
    pub(super) host: HostAndPort,
    pub(super) port: Option<NonZeroU16>,
    pub(super) path: Option<Prefix>,
    pub agents: Option<Vec<String>>,
    #[serde(default)]
    pub(super) ranges: bool,
    pub(super) header: Option<Header>,
    pub(super) value: Option<Template>,
    pub(super) username: Option<Template>,
    pub(super) password: Option<Template>,
    pub(super) oauth: Option<OAuthConfig>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OAuthConfig {
    pub token_url: url::Url,
    pub client_id: Template,
    pub client_secret: Template,
    pub scope: Option<String>,
    pub audience: Option<String>,
    /// RFC 8707.
    pub resource: Option<String>,
    #[serde(default)]
    pub client_auth: ClientAuth,
}

/// A host, perhaps with a port.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct HostAndPort {
    pub host: Host,
    pub port: Option<NonZeroU16>,
}

/// A path and all below it, kept without a final `/`.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Prefix(String);

/// A header that goes to the upstream as it is.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Header(pub HeaderName);

impl CredentialConfig {
    pub fn host(&self) -> &Host {
        &self.host.host
    }

    /// What kind it is and where it goes, without its value.
    pub fn describe(&self) -> String {
        let header = self.header.as_ref().map_or("authorization", |Header(name)| name.as_str());
        let kind = match (&self.oauth, &self.password) {
            (Some(_), _) => "an OAuth client's token",
            (None, Some(_)) => "a name and password",
            (None, None) => "a key",
        };
        let path = self.path.as_ref().map(|Prefix(path)| format!(", under {path}/"));
        format!("{kind} in the header {header}{}", path.unwrap_or_default())
    }

    /// The files that its secrets are read from, which no sandbox may see.
    pub fn files(&self, config: &ConfigFile) -> Vec<PathBuf> {
        let oauth = self.oauth.iter().flat_map(|oauth| [&oauth.client_id, &oauth.client_secret]);
        let templates = [&self.value, &self.username, &self.password].into_iter().flatten();
        let files = templates.chain(oauth).flat_map(source::files);
        files.map(|file| config.folder().join(file)).collect()
    }
}

impl TryFrom<String> for HostAndPort {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let split = text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = split.map_or((text.as_str(), None), |(host, port)| (host, Some(port)));
        match host.parse() {
            Ok(host) => Ok(Self { host, port }),
            Err(_) => Err(format!("{text:?} is not one host, such as \"api.example.com\"")),
        }
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path: Path = text
            .strip_suffix("/*")
            .map_or(text.clone(), |path| format!("{path}/"))
            .try_into()
            .map_err(|error| format!("{error}"))?;
        if path.raw().contains(['*', '{']) {
            return Err("this path takes no pattern: it covers all that lies below it".into());
        }
        Ok(Self(path.normal().trim_end_matches('/').to_owned()))
    }
}

impl Prefix {
    pub fn covers(&self, path: &Path) -> bool {
        let path = path.normal();
        path.strip_prefix(&self.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl TryFrom<String> for Header {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const FRAMING: [&str; 8] = [
            "connection",
            "content-encoding",
            "content-length",
            "host",
            "proxy-authorization",
            "te",
            "transfer-encoding",
            "upgrade",
        ];
        match text.parse::<HeaderName>() {
            Ok(name) if !FRAMING.contains(&name.as_str()) => Ok(Self(name)),
            _ => Err(format!("{text:?} is not the name of a header that can carry a credential")),
        }
    }
}
