//! `[[issuer]]`: the keys of an entry, and which kinds of issuer take them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use url::Url;

use crate::base::config::{ConfigFile, FilePath, Name, Period};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    #[default]
    Oidc,
    Github,
    Kubernetes,
    Spiffe,
    Substrate,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IssuerConfig {
    pub(super) kind: Kind,
    /// The prefix of its actors, agents and groups.
    pub(super) name: Option<Name>,
    /// Leaves the prefix off agents and groups.
    pub(super) bare: Option<bool>,
    /// Claims that must have one of these values.
    pub(super) require: BTreeMap<String, AllowedValues>,
    /// The least time between two fetches of its keys.
    pub(super) cooldown: Option<Period>,
    /// The tokens' `iss`, exactly.
    pub(super) url: Option<String>,
    pub(super) audience: Option<String>,
    /// Where its keys are, if it has no discovery document: a URL or a file.
    pub(super) jwks: Option<String>,
    pub(super) agent: Option<String>,
    pub(super) actor: Option<String>,
    pub(super) groups: Option<String>,
    pub(super) person: Option<String>,
    /// Whether that claim is a name in the console, whose connected accounts its agents may use.
    pub(super) names_people: Option<bool>,
    pub(super) trust_domain: Option<String>,
    pub(super) bundle: Option<String>,
    pub(super) agent_segments: Option<std::num::NonZeroUsize>,
    /// The control plane, and what the gateway needs to call it.
    pub(super) api: Option<Url>,
    pub(super) api_ca: Option<FilePath>,
    pub(super) api_token: Option<FilePath>,
    pub(super) api_certificate: Option<FilePath>,
    pub(super) api_key: Option<FilePath>,
    /// How long the control plane's answer about an actor is cached.
    pub(super) recheck: Option<Period>,
    pub(super) extension: Option<String>,
    pub(super) own_name: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected text, a whole number or a list of them")]
pub(super) enum AllowedValues {
    Text(String),
    Number(u64),
    AnyOf(Vec<AllowedValues>),
}

impl AllowedValues {
    pub(super) fn allows(&self, value: &str) -> bool {
        match self {
            Self::Text(text) => text == value,
            Self::Number(number) => number.to_string() == value,
            Self::AnyOf(all) => all.iter().any(|one| one.allows(value)),
        }
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.trim().is_empty(),
            Self::Number(_) => false,
            Self::AnyOf(all) => all.is_empty() || all.iter().any(Self::is_empty),
        }
    }
}

/// What is wrong with an entry, and its remedy.
pub(super) struct ConfigError(pub String, pub &'static str);

pub(super) fn required<'a, T>(value: &'a Option<T>, key: &str) -> Result<&'a T, ConfigError> {
    let remedy = "Add it. docs/identity.md has an example of each kind.";
    value.as_ref().ok_or_else(|| ConfigError(format!("this issuer has no `{key}`"), remedy))
}

impl IssuerConfig {
    /// The files that it names as plain text, since a URL may stand in their place.
    pub fn files(&self, config: &ConfigFile) -> Vec<PathBuf> {
        let places = [&self.jwks, &self.bundle].into_iter().flatten();
        places
            .filter(|place| !place.contains("://"))
            .map(|file| config.folder().join(file))
            .collect()
    }

    /// A platform's names are chosen by its tenants, so only a plain issuer's lack a prefix by default.
    pub(super) fn is_bare(&self) -> bool {
        self.bare.unwrap_or(self.kind == Kind::Oidc)
    }

    /// A key that its kind would ignore is a mistake: the operator expects it to restrict.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        use Kind::{Github, Kubernetes, Oidc, Spiffe, Substrate};
        let texts: [(_, _, &[Kind]); 11] = [
            ("url", &self.url, &[Oidc, Github, Kubernetes]),
            ("audience", &self.audience, &[Oidc, Github, Kubernetes, Spiffe]),
            ("jwks", &self.jwks, &[Oidc, Github, Kubernetes]),
            ("agent", &self.agent, &[Oidc, Github]),
            ("actor", &self.actor, &[Oidc]),
            ("groups", &self.groups, &[Oidc, Github]),
            ("person", &self.person, &[Oidc, Github]),
            ("trust_domain", &self.trust_domain, &[Spiffe, Substrate]),
            ("bundle", &self.bundle, &[Spiffe, Substrate]),
            ("extension", &self.extension, &[Substrate]),
            ("own_name", &self.own_name, &[Substrate]),
        ];
        let others: [(_, _, &[Kind]); 8] = [
            ("names_people", self.names_people.is_some(), &[Oidc, Github]),
            ("agent_segments", self.agent_segments.is_some(), &[Spiffe]),
            ("api", self.api.is_some(), &[Kubernetes, Substrate]),
            ("api_ca", self.api_ca.is_some(), &[Kubernetes, Substrate]),
            ("api_token", self.api_token.is_some(), &[Kubernetes]),
            ("api_certificate", self.api_certificate.is_some(), &[Substrate]),
            ("api_key", self.api_key.is_some(), &[Substrate]),
            ("recheck", self.recheck.is_some(), &[Kubernetes, Substrate]),
        ];
        let mut given =
            texts.iter().map(|&(key, text, kinds)| (key, text.is_some(), kinds)).chain(others);
        if let Some((key, ..)) = given.find(|(_, set, kinds)| *set && !kinds.contains(&self.kind)) {
            let kind = format!("{:?}", self.kind).to_lowercase();
            let message = format!("an issuer of kind \"{kind}\" takes no `{key}`");
            return Err(ConfigError(message, "Remove the key, or set `kind`."));
        }
        let blank = |text: &Option<String>| text.as_ref().is_some_and(|t| t.trim().is_empty());
        if let Some((key, ..)) = texts.iter().find(|(_, text, _)| blank(text)) {
            return Err(ConfigError(format!("this issuer's `{key}` is empty"), "Give it a value."));
        }
        match self.require.iter().find(|(_, wanted)| wanted.is_empty()) {
            Some((claim, _)) => {
                Err(ConfigError(format!("`require.{claim}` is empty"), "Give it a value."))
            }
            None => Ok(()),
        }
    }
}
