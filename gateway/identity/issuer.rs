//! Outside issuers of JWTs: `[[issuer]]`.

use std::collections::BTreeMap;

use jsonwebtoken::{AlgorithmFamily, Validation};
use serde::Deserialize;
use url::Url;

use super::actor::{self, Actor, Claims};
use super::jwks::{KeySet, Source};
use super::{bad_token, unidentified};
use crate::config::{Config, Name, Period};
use crate::refusal::Refusal;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IssuerConfig {
    /// The tokens' `iss`, to the letter.
    url: String,
    /// The prefix of its actors' ids. By default, its host, port and path.
    name: Option<Name>,
    #[serde(default = "tollhouse")]
    audience: String,
    /// Where its keys are, if it has no discovery document: a URL or a file.
    jwks: Option<String>,
    #[serde(default = "sub")]
    agent: String,
    #[serde(default = "sub")]
    actor: String,
    #[serde(default = "groups")]
    groups: String,
    person: Option<String>,
    /// Claims that must have these values.
    #[serde(default)]
    require: BTreeMap<String, String>,
    /// The least time between two fetches of its keys.
    #[serde(default = "cooldown")]
    cooldown: Period,
}

fn tollhouse() -> String {
    "tollhouse".into()
}

fn sub() -> String {
    "sub".into()
}

fn groups() -> String {
    "groups".into()
}

fn cooldown() -> Period {
    Period::seconds(5)
}

pub struct Issuer {
    config: IssuerConfig,
    prefix: String,
    keys: KeySet,
}

/// Checks the `[[issuer]]` entries. Keys are fetched later, so an issuer may be down at start.
pub fn issuers(config: &Config) -> miette::Result<Vec<Issuer>> {
    let mut issuers = Vec::<Issuer>::new();
    for entry in &config.issuer {
        let fail = |(message, remedy): (String, &str)| config.error(entry.span(), message, remedy);
        let settings = entry.get_ref().clone();
        let source = settings.source(config).map_err(fail)?;
        let prefix = settings.prefix();
        if issuers.iter().any(|other| other.url() == settings.url || other.prefix == prefix) {
            let remedy = "Remove one of them, or give each its own `url` and `name`.";
            return Err(fail((format!("two issuers are both {prefix}"), remedy)));
        }
        let keys = KeySet::new(crate::egress::own_client(config)?, source, settings.cooldown.0);
        issuers.push(Issuer { config: settings, prefix, keys });
    }
    Ok(issuers)
}

impl IssuerConfig {
    fn source(&self, config: &Config) -> Result<Source, (String, &'static str)> {
        let keys = [
            ("url", &self.url),
            ("audience", &self.audience),
            ("agent", &self.agent),
            ("actor", &self.actor),
        ];
        if let Some((key, _)) = keys.iter().find(|(_, value)| value.trim().is_empty()) {
            return Err((format!("this issuer's `{key}` is empty"), "Give it a value."));
        }
        if self.url == super::builtin::ISSUER {
            return Err((
                "`url` names the built-in issuer".into(),
                "It needs no entry; remove this.",
            ));
        }
        let secure = |text: &str| {
            Url::parse(text).ok().filter(super::jwks::is_secure).ok_or((
                format!("keys cannot be fetched safely from {text:?}"),
                "Use an https:// URL. Plain http:// is accepted only on loopback.",
            ))
        };
        Ok(match &self.jwks {
            Some(url) if url.contains("://") => Source::Url(secure(url)?),
            Some(file) => Source::File(config.folder().join(file)),
            None => {
                secure(&self.url)?;
                Source::Discovery(self.url.clone())
            }
        })
    }

    /// It holds no `:`, so the first `:` of an actor's id ends it and ids never collide.
    fn prefix(&self) -> String {
        let address = self.url.split_once("://").map_or(self.url.as_str(), |(_, rest)| rest);
        let name = self.name.as_ref().map_or(address.trim_end_matches('/'), Name::as_str);
        name.replace(':', "_")
    }
}

impl Issuer {
    pub fn url(&self) -> &str {
        &self.config.url
    }

    pub(super) async fn verify(&self, token: &str) -> Result<Actor, Refusal> {
        let header = jsonwebtoken::decode_header(token).map_err(bad_token)?;
        if header.alg.family() == AlgorithmFamily::Hmac || header.crit.is_some() {
            return Err(unidentified("The token uses a shared-key algorithm or an extension."));
        }
        let mut validation = Validation::new(header.alg);
        validation.set_audience(&[&self.config.audience]);
        validation.set_required_spec_claims(&["exp", "aud"]);
        // The leeway is for `nbf` and a clock that runs ahead. Expiry is checked exactly, later.
        validation.validate_nbf = true;
        let claims: Claims = self.keys.decode(token, &header, &validation).await?;
        for (claim, wanted) in &self.config.require {
            if actor::optional_name(&claims, claim)?.as_ref() != Some(wanted) {
                return Err(unidentified(format!(
                    "The token's `{claim}` is not the required one."
                )));
            }
        }
        let person = self.config.person.as_ref();
        Ok(Actor {
            id: format!("{}:{}", self.prefix, actor::name(&claims, &self.config.actor)?),
            agent: actor::name(&claims, &self.config.agent)?,
            groups: actor::names(&claims, &self.config.groups)?,
            person: person.map(|claim| actor::optional_name(&claims, claim)).transpose()?.flatten(),
            expires: actor::expiry(&claims)?,
            token: Some(token.into()),
            claims,
        })
    }
}
