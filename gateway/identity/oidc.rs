//! Issuers whose tokens name the agent and the actor in claims: OpenID Connect and GitHub Actions.

use super::actor;
use super::issuer::Names;
use super::settings::{ConfigError, IssuerConfig, required};
use crate::model::{Claims, Refusal};

const GITHUB: &str = "https://token.actions.githubusercontent.com";

pub(super) fn url(settings: &IssuerConfig) -> Result<&str, ConfigError> {
    let url = required(&settings.url, "url")?;
    if url.starts_with(GITHUB) {
        let message = "every repository on GitHub can get a token from this issuer";
        return Err(ConfigError(
            message.into(),
            "Set kind = \"github\", which checks the repository.",
        ));
    }
    Ok(url)
}

/// A repository's name can be given up and registered by a stranger. Its id cannot.
pub(super) fn github_url(settings: &IssuerConfig) -> Result<&str, ConfigError> {
    if !["repository_id", "repository_owner_id"].iter().any(|id| settings.require.contains_key(*id))
    {
        return Err(ConfigError(
            "this issuer would admit every repository on GitHub".into(),
            "Add require = { repository_id = 123 } or { repository_owner_id = 123 }. \
             `gh api repos/OWNER/NAME --jq .id,.owner.id` prints both.",
        ));
    }
    Ok(settings.url.as_deref().unwrap_or(GITHUB))
}

pub(super) fn names(settings: &IssuerConfig, claims: &Claims) -> Result<Names, Refusal> {
    Ok(Names {
        actor: actor::name(claims, settings.actor.as_deref().unwrap_or("sub"))?,
        agent: actor::name(claims, settings.agent.as_deref().unwrap_or("sub"))?,
        groups: actor::names(claims, settings.groups.as_deref().unwrap_or("groups"))?,
        person: configured_person(settings, claims)?,
    })
}

/// All attempts of a run are one actor, so running a held job again finds its approval.
pub(super) fn github_names(settings: &IssuerConfig, claims: &Claims) -> Result<Names, Refusal> {
    let repository = actor::name(claims, "repository_id")?;
    let run = actor::name(claims, "run_id")?;
    Ok(Names {
        actor: format!("{repository}/{run}"),
        agent: actor::name(claims, settings.agent.as_deref().unwrap_or("repository"))?,
        groups: actor::names(claims, settings.groups.as_deref().unwrap_or("repository_owner"))?,
        person: match configured_person(settings, claims)? {
            None => actor::optional_name(claims, "actor")?,
            named => named,
        },
    })
}

/// A token without the claim is refused, or its person could approve their own agent's calls.
fn configured_person(settings: &IssuerConfig, claims: &Claims) -> Result<Option<String>, Refusal> {
    settings.person.as_ref().map(|claim| actor::name(claims, claim)).transpose()
}
