//! `[[credential]]`, as it is written.

use std::num::NonZeroU16;
use std::path::PathBuf;

use http::HeaderName;
use serde::Deserialize;

use super::issued::{Source, github_app, google, oauth};
use super::{aws, source};
use crate::base::config::{ConfigFile, Template};
use crate::model::call::aws::DOMAINS;
use crate::model::{Host, Path};

const GOOGLE_MINTS: [&str; 3] =
    ["iamcredentials.googleapis.com", "oauth2.googleapis.com", "sts.googleapis.com"];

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
    oauth: Option<oauth::ClientConfig>,
    exchange: Option<oauth::ExchangeConfig>,
    github_app: Option<github_app::Config>,
    google: Option<google::Config>,
    aws: Option<aws::Config>,
}

pub(super) enum Kind {
    Value(Template),
    Basic(Template, Option<Template>),
    Issued(Box<Source>),
    Aws(Box<aws::Config>),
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

    pub(super) fn kind(&self) -> Result<Kind, [&'static str; 2]> {
        let sources = [
            self.oauth.clone().map(Source::ClientCredentials),
            self.exchange.clone().map(Source::Exchange),
            self.github_app.clone().map(Source::GithubApp),
            self.google.clone().map(Source::Google),
        ];
        let others = [
            self.value.clone().map(Kind::Value),
            self.username.clone().map(|user| Kind::Basic(user, self.password.clone())),
            self.aws.clone().map(|config| Kind::Aws(config.into())),
        ];
        let kinds = sources
            .into_iter()
            .flatten()
            .map(|it| Kind::Issued(it.into()))
            .chain(others.into_iter().flatten());
        match <[Kind; 1]>::try_from(Vec::from_iter(kinds)) {
            _ if self.google.is_some() && GOOGLE_MINTS.contains(&self.host().as_str()) => Err([
                "this host would give agents tokens and keys of their own",
                "Name the host of the API that they use.",
            ]),
            Ok([Kind::Aws(_)]) if self.header.is_some() => {
                Err(["a signature takes no `header`", "Remove it."])
            }
            Ok([kind]) if self.password.is_none() || self.username.is_some() => Ok(kind),
            _ => Err([
                "it must have exactly one kind of secret",
                "Give one of `value`, `username` with `password`, `oauth`, `exchange`, `github_app`, `google` or `aws`.",
            ]),
        }
    }

    /// Whether it is for all of AWS's endpoints below its `host`.
    pub fn covers_domain(&self) -> bool {
        self.aws.is_some() && DOMAINS.contains(&self.host().as_str())
    }

    pub fn needs_assertion(&self) -> bool {
        matches!(self.kind(), Ok(Kind::Issued(source)) if source.needs_assertion())
    }

    /// What an SDK wants in its environment before it makes a call. `{gateway}` is a host and port.
    pub fn placeholders(&self) -> Vec<(&'static str, String)> {
        let of_google = [
            ("GCE_METADATA_HOST", "{gateway}"),
            ("GCE_METADATA_IP", "{gateway}"),
            ("CLOUDSDK_AUTH_ACCESS_TOKEN", "placeholder"),
            ("GOOGLE_OAUTH_ACCESS_TOKEN", "placeholder"),
        ];
        let of_google =
            self.google.iter().flat_map(|_| of_google.map(|(name, value)| (name, value.into())));
        self.aws.iter().flat_map(aws::Config::placeholders).chain(of_google).collect()
    }

    /// What kind it is and where it goes, without its value.
    pub fn describe(&self) -> String {
        let header = self.header.as_ref().map_or("authorization", |Header(name)| name.as_str());
        let kind = match self.kind() {
            Ok(Kind::Aws(config)) => return config.describe(),
            Ok(Kind::Issued(source)) => match *source {
                Source::ClientCredentials(_) => "an OAuth client's token",
                Source::Exchange(_) => "a token for the agent and its person",
                Source::GithubApp(_) => "a GitHub App's token",
                Source::Google(_) => "a token of Google's",
            },
            Ok(Kind::Basic(_, Some(_))) => "a name and password",
            _ => "a key",
        };
        let path = self.path.as_ref().map(|Prefix(path)| format!(", under {path}/"));
        format!("{kind} in the header {header}{}", path.unwrap_or_default())
    }

    /// The files that its secrets are read from, which no sandbox may see.
    pub fn files(&self, config: &ConfigFile) -> Vec<PathBuf> {
        let templates = [&self.value, &self.username, &self.password]
            .into_iter()
            .flatten()
            .chain(self.oauth.iter().flat_map(oauth::ClientConfig::templates))
            .chain(self.exchange.iter().flat_map(oauth::ExchangeConfig::templates))
            .chain(self.aws.iter().flat_map(aws::Config::templates));
        let keys = self
            .github_app
            .iter()
            .map(|it| &it.private_key)
            .chain(self.google.iter().flat_map(|it| &it.key_file));
        let files = templates.flat_map(source::files).map(|file| config.folder().join(file));
        files.chain(keys.map(|key| config.resolve(key))).collect()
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
