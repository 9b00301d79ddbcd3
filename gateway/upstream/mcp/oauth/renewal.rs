//! Gets a sign-in's next token, once for all calls and replicas.
//!
//! Providers replace a refresh token at each use, and some end the sign-in if an old one comes
//! back. So one caller claims the renewal in the store, and saves the new token before any use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use miette::{IntoDiagnostic, Result, WrapErr, miette};
use serde_json::json;

use super::OAuth;
use super::config::{GrantKind, IdentityProvider};
use super::storage::{Provider, Tokens, scope_list};
use crate::base::random::random_id;
use crate::base::text;
use crate::pipeline::Clearance;
use crate::secrets::grant::{Client, ClientAuth, GrantError};
use crate::store::connections::{self, Row};

/// A claim outlasts its gateway by this long at most. Asking and saving each get under half of it.
pub const LEASE: Duration = Duration::from_mins(1);
const TIME_TO_ASK: Duration = Duration::from_secs(25);
/// After a failure, the provider is left alone for this long.
const PAUSE: Duration = Duration::from_secs(2);

const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";

impl OAuth {
    /// Does nothing if another has claimed it. Either way, the store then says how it stands.
    pub(super) async fn renew(
        self: &Arc<Self>,
        clearance: Clearance,
        person: &str,
        row: &Row,
        old: Option<Tokens>,
    ) -> Result<()> {
        let (oauth, person, version) = (self.clone(), person.to_owned(), row.version);
        // In a task of its own, since a caller that left midway would lose the new refresh token.
        let renewal = async move { oauth.claim_and_renew(clearance, &person, version, old).await };
        self.runtime.supervisors.spawn(renewal).await.into_diagnostic()?
    }

    async fn claim_and_renew(
        self: &Arc<Self>,
        clearance: Clearance,
        person: &str,
        version: i64,
        old: Option<Tokens>,
    ) -> Result<()> {
        let (storage, key) = (self.storage(), self.key(person));
        let store = storage.store().await?;
        if !connections::claim(store, key, version, LEASE).await? {
            return Ok(());
        }
        let asked = async {
            match old.filter(|_| self.config.needs_person()) {
                Some(old) => self.refresh(clearance, old).await,
                None => self.obtain(clearance).await.map(Some),
            }
        };
        let asked = tokio::time::timeout(TIME_TO_ASK, asked).await;
        let tokens =
            match asked.unwrap_or_else(|_| Err(miette!("its provider did not answer in time"))) {
                Ok(tokens) => tokens,
                Err(error) => {
                    let why = self.runtime.upstreams.secrets.mask_text(&format!("{error:#}"));
                    let why = text::line(&text::shorten(&why, 500)).into_owned();
                    tracing::warn!(server = self.server, "cannot get a token: {why}");
                    return Ok(connections::fail(store, key, version, &why, PAUSE).await?);
                }
            };
        let sealed = match &tokens {
            Some(tokens) => Some(storage.seal(key, self.url.as_str(), tokens).await?),
            None => None,
        };
        let save = || connections::renew(store, key, version, sealed.clone());
        let patience =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(7);
        let is_saved = save.retry(patience).await?;
        // Its person has signed out meanwhile, and revoked only the old token.
        if let Some(tokens) = tokens.filter(|_| !is_saved)
            && self.read(person).await?.is_none()
        {
            self.revoke(clearance, &tokens).await;
        }
        Ok(())
    }

    /// `None` if the provider has ended the sign-in.
    async fn refresh(
        &self,
        clearance: Clearance,
        Tokens { provider, refresh, scopes, .. }: Tokens,
    ) -> Result<Option<Tokens>> {
        let fields = [
            ("grant_type", "refresh_token"),
            ("refresh_token", refresh.as_deref().unwrap_or_default()),
            ("resource", &provider.resource),
        ];
        // The operator may have replaced the secret since.
        let is_configured = self.config.issuer.is_some()
            && self.config.issuer == provider.issuer
            && self.expand(self.config.client_id.as_ref())?.as_ref() == Some(&provider.client.id);
        let mut client = provider.client.clone();
        if is_configured && client.secret.is_some() {
            client.secret = self.expand(self.config.client_secret.as_ref())?;
        }
        match self.ask_for_token(clearance, &client, &provider.token_url, &fields).await {
            Ok(mut grant) => {
                grant.refresh_token = grant.refresh_token.or(refresh);
                Ok(Some(Tokens::new(Provider { client, ..provider }, grant, scopes)))
            }
            Err(GrantError::Refused("invalid_grant")) => Ok(None),
            // Providers forget the clients that registered themselves.
            Err(GrantError::Refused("invalid_client" | "unauthorized_client"))
                if self.config.client_id.is_none() =>
            {
                Ok(None)
            }
            Err(error) => Err(error).into_diagnostic(),
        }
    }

    /// By a grant that needs no person.
    async fn obtain(self: &Arc<Self>, clearance: Clearance) -> Result<Tokens> {
        let found = self.discover(clearance).await?;
        let id = self.expand(self.config.client_id.as_ref())?.unwrap_or_default();
        let provider = found.provider(
            id,
            self.expand(self.config.client_secret.as_ref())?,
            self.url.to_string(),
        )?;
        let scopes = BTreeSet::from_iter(self.config.scopes.iter().cloned());
        let mut assertion = self.expand(self.config.assertion.as_ref())?.unwrap_or_default();
        if let Some(idp) = &self.config.idp {
            assertion = self.exchange(clearance, idp, &provider, &assertion).await?;
        }
        let proof = self.client_assertion(&provider)?;
        let kind = proof.as_ref().map(|_| "urn:ietf:params:oauth:client-assertion-type:jwt-bearer");
        let fields = [
            (
                "grant_type",
                if self.config.grant == GrantKind::JwtBearer {
                    JWT_BEARER
                } else {
                    "client_credentials"
                },
            ),
            ("assertion", &assertion),
            ("client_assertion_type", kind.unwrap_or_default()),
            ("client_assertion", proof.as_deref().unwrap_or_default()),
            ("scope", &scope_list(&scopes)),
            ("resource", &provider.resource),
        ];
        let grant =
            self.ask_for_token(clearance, &provider.client, &provider.token_url, &fields).await;
        Ok(Tokens::new(provider, grant.into_diagnostic()?, scopes))
    }

    /// RFC 8693: an ID token for an assertion that this one authorization server takes.
    async fn exchange(
        &self,
        clearance: Clearance,
        idp: &IdentityProvider,
        provider: &Provider,
        id_token: &str,
    ) -> Result<String> {
        let client = Client {
            id: self.expand(Some(&idp.client_id))?.unwrap_or_default(),
            secret: self.expand(idp.client_secret.as_ref())?,
            auth: ClientAuth::Basic,
        };
        let fields = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("subject_token", id_token),
            ("subject_token_type", "urn:ietf:params:oauth:token-type:id_token"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:id-jag"),
            ("audience", provider.issuer.as_deref().unwrap_or_default()),
            ("resource", &provider.resource),
            ("scope", &self.config.scopes.join(" ")),
        ];
        let grant = self.ask_for_token(clearance, &client, &idp.token_url, &fields).await;
        Ok(grant.into_diagnostic().wrap_err("at `idp`")?.access_token)
    }

    /// RFC 7523: the client proves who it is with its private key, if it has one.
    fn client_assertion(
        &self,
        Provider { client, issuer, .. }: &Provider,
    ) -> Result<Option<String>> {
        let Some(file) = &self.config.private_key else { return Ok(None) };
        let file = self.runtime.sandbox.file.resolve(file);
        let (algorithm, key) =
            signing_key(&file).wrap_err_with(|| format!("cannot use {}", file.display()))?;
        let now = jiff::Timestamp::now().as_second();
        let claims = json!({
            "iss": client.id, "sub": client.id, "aud": issuer,
            "iat": now, "exp": now + 60, "jti": random_id::<16>(),
        });
        jsonwebtoken::encode(&Header::new(algorithm), &claims, &key).map(Some).into_diagnostic()
    }
}

/// A P-256 key in PKCS #8, or an RSA key in that or PKCS #1.
fn signing_key(file: &std::path::Path) -> Result<(Algorithm, EncodingKey)> {
    let pem = std::fs::read(file).into_diagnostic()?;
    let ec = EncodingKey::from_ec_pem(&pem).map(|key| (Algorithm::ES256, key));
    ec.or_else(|_| EncodingKey::from_rsa_pem(&pem).map(|key| (Algorithm::RS256, key)))
        .into_diagnostic()
}
