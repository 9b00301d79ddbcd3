//! A person signs in, by the code flow with PKCE, and signs out again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use miette::{IntoDiagnostic, Result, WrapErr, bail, ensure, miette};
use rmcp::transport::auth::{
    InMemoryStateStore, OAuthClientConfig, StateStore, StoredAuthorizationState,
};
use serde::{Deserialize, Serialize};
use url::Url;

use super::OAuth;
use super::discovery::Discovered;
use super::storage::{Provider, Tokens, scopes};
use crate::audit::Log;
use crate::base::text;
use crate::model::Entry;
use crate::net::is_secure;
use crate::pipeline::Clearance;
use crate::store::connections;

/// How long a person has to sign in.
const TIME_TO_CONSENT: Duration = Duration::from_mins(15);

/// A sign-in that awaits its person.
#[derive(Serialize, Deserialize)]
pub struct Consent {
    /// Where they are to go. It is never shown to an agent.
    pub link: Url,
    pub scopes: BTreeSet<String>,
    pub agents: BTreeSet<String>,
    provider: Provider,
    redirect: String,
    state: StoredAuthorizationState,
}

/// What the authorization server sends the person back with.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Callback {
    pub state: String,
    pub code: String,
    pub iss: Option<String>,
    pub error: Option<String>,
}

/// A sign-in as its person sees it.
pub struct Status {
    pub agents: BTreeSet<String>,
    pub scopes: BTreeSet<String>,
    /// The scopes that the server has asked for since.
    pub wanted: BTreeSet<String>,
    pub has_ended: bool,
    pub since: Timestamp,
}

impl Consent {
    pub fn is_answered_by(&self, callback: &Callback) -> bool {
        self.state.csrf_token == callback.state
    }

    /// RFC 9207: an answer from another issuer is not believed, not even its error.
    fn check(&self, callback: &Callback) -> Result<()> {
        ensure!(self.is_answered_by(callback), "the answer belongs to another sign-in");
        let is_own = match &callback.iss {
            Some(said) => self.provider.issuer.as_ref().is_none_or(|issuer| issuer == said),
            None => !self.state.require_issuer,
        };
        ensure!(is_own, "the answer's `iss` is not the authorization server that was asked");
        if let Some(error) = &callback.error {
            bail!("the authorization server said {}", text::line(&text::shorten(error, 100)));
        }
        Ok(())
    }
}

impl OAuth {
    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn callback(&self) -> Option<&Url> {
        self.config.callback.as_ref()
    }

    pub fn needs_person(&self) -> bool {
        self.config.needs_person()
    }

    pub async fn status(&self, person: &str) -> Result<Option<Status>> {
        Ok(self.read(person).await?.map(|(row, tokens)| Status {
            agents: row.agents,
            has_ended: tokens.as_ref().is_none_or(|it| it.has_expired() && it.refresh.is_none()),
            scopes: tokens.map(|tokens| tokens.scopes).unwrap_or_default(),
            wanted: scopes(&row.wanted),
            since: row.created,
        }))
    }

    /// `person` is empty for the gateway's own sign-in.
    pub async fn begin(
        self: &Arc<Self>,
        clearance: Clearance,
        person: &str,
        agents: BTreeSet<String>,
        redirect: &Url,
    ) -> Result<Consent> {
        let mut found = self.discover(clearance).await?;
        ensure!(
            !found.is_published || found.metadata.code_challenge_methods_supported.is_some(),
            "its authorization server does not say that it supports PKCE"
        );
        let mut asked = BTreeSet::from_iter(match &self.config.scopes[..] {
            [] => found.manager.select_initial_scopes(&[]).await,
            configured => configured.to_vec(),
        });
        // More scopes must not cost those that it has.
        if let Some((row, tokens)) =
            self.read(person).await?.filter(|(row, _)| !row.wanted.is_empty())
        {
            asked.extend(scopes(&row.wanted));
            asked.extend(tokens.into_iter().flat_map(|tokens| tokens.scopes));
        }
        let list = Vec::from_iter(asked.iter().map(String::as_str));
        let states = InMemoryStateStore::new();
        found.manager.set_state_store(states.clone());
        let client = self.client(&mut found, redirect, &list).await?;
        let link = found.manager.get_authorization_url(&list).await.into_diagnostic()?;
        let link = Url::parse(&link).into_diagnostic()?;
        ensure!(
            is_secure(&link) || self.named_origins().contains(&link.origin()),
            "its sign-in page does not use TLS"
        );
        let field =
            |name| link.query_pairs().filter(|(key, _)| key == name).last().unwrap_or_default().1;
        let state = states.load(&field("state")).await.into_diagnostic()?;
        Ok(Consent {
            state: state.ok_or_else(|| miette!("the sign-in has no state"))?,
            provider: found.provider(
                client.client_id,
                client.client_secret,
                field("resource").into(),
            )?,
            redirect: redirect.to_string(),
            scopes: asked,
            agents,
            link,
        })
    }

    /// In the specification's order: an id that is registered, a metadata document, registration.
    async fn client(
        &self,
        found: &mut Discovered,
        redirect: &Url,
        scopes: &[&str],
    ) -> Result<OAuthClientConfig> {
        let takes_documents =
            found.field("client_id_metadata_document_supported").is_some_and(|it| it == true);
        let document = self.config.client_metadata.as_ref().filter(|_| takes_documents);
        let id = self.expand(self.config.client_id.as_ref())?.or(document.map(Url::to_string));
        let is_native = redirect.scheme() == "http";
        let mut client =
            OAuthClientConfig::new(id.as_deref().unwrap_or_default(), redirect.as_str())
                .with_application_type(if is_native { "native" } else { "web" });
        client.client_secret = self.expand(self.config.client_secret.as_ref())?;
        // This also sets the kind of application that a registration names.
        found.manager.configure_client(client.clone()).into_diagnostic()?;
        if id.is_some() {
            return Ok(client);
        }
        found.manager.register_client("Tollhouse", redirect.as_str(), scopes).await.map_err(|error| {
            miette!(
                help = format!("Register a client there, with the redirect {redirect}, and set `oauth.client_id`."),
                "its authorization server registers no client: {}",
                text::line(&text::shorten(&error.to_string(), 300))
            )
        })
    }

    /// Keeps it for whichever replica the person comes back to.
    pub async fn remember(&self, person: &str, consent: &Consent) -> Result<()> {
        let (storage, key) = (self.storage(), self.key(person));
        let sealed = storage.seal(key, self.url.as_str(), consent).await?;
        let state = &consent.state.csrf_token;
        Ok(connections::begin_consent(storage.store().await?, key, state, sealed, TIME_TO_CONSENT)
            .await?)
    }

    pub async fn recall(&self, person: &str, callback: &Callback) -> Result<Option<Consent>> {
        let (storage, key) = (self.storage(), self.key(person));
        match connections::take_consent(storage.store().await?, key, &callback.state).await? {
            Some(sealed) => storage.open(key, self.url.as_str(), sealed).await.map(Some),
            None => Ok(None),
        }
    }

    fn entry(
        &self,
        action: &str,
        person: &str,
        by: Option<&str>,
        agents: &BTreeSet<String>,
    ) -> Entry {
        let mut target = self.server.clone();
        if !person.is_empty() {
            target += &format!(" as {person}");
        }
        if !agents.is_empty() {
            target +=
                &format!(" for {}", Vec::from_iter(agents.iter().map(String::as_str)).join(", "));
        }
        Entry::admin(action, by, Some(&target))
    }

    /// Trades the code for tokens, and keeps those. Gives the scopes that were granted.
    pub async fn finish(
        &self,
        log: &Log,
        person: &str,
        consent: Consent,
        callback: &Callback,
    ) -> Result<BTreeSet<String>> {
        consent.check(callback)?;
        let Consent { provider, redirect, state, scopes, agents, .. } = consent;
        let by = Some(person).filter(|it| !it.is_empty());
        let clearance =
            log.append(self.entry("connection_consented", person, by, &agents)).await?.into();
        let fields = [
            ("grant_type", "authorization_code"),
            ("code", &callback.code),
            ("code_verifier", &state.pkce_verifier),
            ("redirect_uri", &redirect),
            ("resource", &provider.resource),
        ];
        let grant =
            self.ask_for_token(clearance, &provider.client, &provider.token_url, &fields).await;
        let tokens = Tokens::new(provider, grant.into_diagnostic()?, scopes);
        self.header(person, &tokens).wrap_err("its token cannot be used")?;
        let (key, url) = (self.key(person), self.url.as_str());
        let sealed = self.storage().seal(key, url, &tokens).await?;
        let replaced = self.read(person).await.ok().flatten().and_then(|(_, old)| old);
        let mut batch = log.begin().await?;
        connections::put(batch.connection(), key, url, &agents, sealed).await?;
        batch.push(self.entry("connect", person, by, &agents));
        batch.commit().await?;
        // Under the same client, some providers would end the new grant with the old.
        if let Some(old) =
            replaced.filter(|old| old.provider.client.id != tokens.provider.client.id)
        {
            self.revoke(clearance, &old).await;
        }
        Ok(tokens.scopes)
    }

    /// Says whether the person has a sign-in.
    pub async fn set_agents(
        &self,
        log: &Log,
        person: &str,
        agents: &BTreeSet<String>,
    ) -> Result<bool> {
        let mut batch = log.begin().await?;
        if !connections::set_agents(batch.connection(), self.key(person), agents).await? {
            return Ok(false);
        }
        batch.push(self.entry("set_connection_agents", person, Some(person), agents));
        batch.commit().await?;
        Ok(true)
    }

    /// Deletes a sign-in. If there was one, says whether its provider has revoked it too.
    pub async fn disconnect(
        &self,
        log: &Log,
        person: &str,
        by: Option<&str>,
    ) -> Result<Option<bool>> {
        let key = self.key(person);
        let mut batch = log.begin().await?;
        let Some((url, sealed)) = connections::remove(batch.connection(), key).await? else {
            return Ok(None);
        };
        batch.push(self.entry("disconnect", person, by, &BTreeSet::new()));
        let proof = batch.commit_with_proofs().await?.into_iter().next();
        let Some((sealed, proof)) = sealed.zip(proof) else { return Ok(Some(false)) };
        let tokens = self.storage().open(key, &url, sealed).await?;
        Ok(Some(self.revoke(proof.into(), &tokens).await))
    }

    /// RFC 7009. Revoking a refresh token ends its access tokens too.
    pub(super) async fn revoke(
        &self,
        clearance: Clearance,
        Tokens { provider, access, refresh, .. }: &Tokens,
    ) -> bool {
        let Some(url) = &provider.revocation_url else { return false };
        let Ok(request) =
            provider.client.request(url, &[("token", refresh.as_ref().unwrap_or(access))])
        else {
            return false;
        };
        let is_taken = async |request| {
            self.send(clearance, request).await.is_ok_and(|answer| answer.status().is_success())
        };
        // The Python SDK's server wants this field even from a client that has no secret.
        let mut with_empty_secret = request.clone();
        with_empty_secret.body_mut().extend(b"&client_secret=");
        is_taken(request).await
            || provider.client.secret.is_none() && is_taken(with_empty_secret).await
    }
}
