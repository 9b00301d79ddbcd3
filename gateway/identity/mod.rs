//! Workload identity: who is calling, according to a verified credential.

mod actor;
mod api;
mod builtin;
mod groups;
mod issuer;
mod jwks;
mod keyring;
mod kubernetes;
mod oidc;
mod settings;
mod spiffe;
mod substrate;
mod x509;

use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use rustls::pki_types::CertificateDer;
use rustls::server::NoClientAuth;
use rustls::server::danger::ClientCertVerifier;
use serde::Deserialize;

use crate::keys::Keys;
use crate::model::{Code, Principal, Refusal};
pub use actor::Actor;
pub use actor::find_claim;
pub use builtin::{Builtin, Grant, ISSUER as BUILTIN_ISSUER};
pub use groups::AgentGroups;
pub use issuer::{Issuer, issuers};
pub use settings::IssuerConfig;
use spiffe::SpiffeId;

/// A key that an outside issuer has withdrawn stops working within this time and one refresh.
const CACHE_TTL: std::time::Duration = std::time::Duration::from_secs(60);
const MAX_TOKEN_BYTES: usize = 16 << 10;

pub struct Identity {
    keys: Arc<Keys>,
    issuers: Vec<Issuer>,
    groups: AgentGroups,
    tokens: ActorCache,
    /// Apart from the tokens, since a certificate is public and anyone could send it as one.
    certificates: ActorCache,
}

type ActorCache = moka::sync::Cache<Vec<u8>, Arc<Actor>>;

impl Identity {
    pub fn new(keys: Arc<Keys>, issuers: Vec<Issuer>, groups: AgentGroups) -> Self {
        let cache = || {
            ActorCache::builder()
                .weigher(|credential, _| u32::try_from(credential.len()).unwrap_or(u32::MAX))
                .max_capacity(16 << 20)
                .time_to_live(CACHE_TTL)
                .build()
        };
        Self { keys, issuers, groups, tokens: cache(), certificates: cache() }
    }

    pub fn issuers(&self) -> &[Issuer] {
        &self.issuers
    }

    pub async fn verify(&self, token: &str) -> Result<Arc<Actor>, Refusal> {
        self.cached(&self.tokens, token.as_bytes(), || self.verify_token(token)).await
    }

    /// Verifies the chain that a client showed to [`Self::client_verifier`].
    pub async fn verify_chain(&self, chain: &[CertificateDer<'_>]) -> Result<Arc<Actor>, Refusal> {
        let leaf = chain.first().ok_or_else(|| unidentified("No certificate was presented."))?;
        let verify = || async {
            let svid = x509::Svid::parse(leaf)?;
            self.trust_domain(&svid.id)?.verify_chain(&svid, chain).await
        };
        self.cached(&self.certificates, leaf, verify).await
    }

    /// For a TLS listener. A certificate that passes it means nothing until its chain is verified.
    pub fn client_verifier(&self) -> Arc<dyn ClientCertVerifier> {
        match self.issuers.iter().any(Issuer::is_spiffe) {
            true => Arc::new(x509::KeyPossessionVerifier::new()),
            false => Arc::new(NoClientAuth),
        }
    }

    /// Refuses an actor that its platform has deleted or suspended, though its credential is good.
    pub async fn confirm(&self, actor: &Actor) -> Result<(), Refusal> {
        match self.issuer_of(actor).filter(|_| !actor.is_absent()) {
            Some(issuer) => Box::pin(issuer.confirm(actor)).await,
            None => Ok(()),
        }
    }

    /// The actor that was verified for a recorded call, if its issuer is still trusted.
    pub fn recorded(&self, actor: &Principal, is_run: bool) -> Result<Arc<Actor>, Refusal> {
        let named = actor.claims.get("iss").and_then(serde_json::Value::as_str);
        let is_trusted = match self.issuer_of(actor) {
            Some(issuer) => named == Some(issuer.url()),
            None => named == Some(builtin::ISSUER),
        };
        match is_trusted {
            true => {
                let names_people = self.issuer_of(actor).is_none_or(Issuer::names_people);
                let absent = Actor::absent(actor, is_run).with_known_person(names_people);
                Ok(Arc::new(absent.in_groups(&self.groups)))
            }
            false => {
                Err(unidentified("The actor's issuer is no longer one that this gateway trusts."))
            }
        }
    }

    /// Whether the actor's connections are redirected here, so that its CONNECTs name only an
    /// address and the host must be read from inside the tunnel.
    pub fn is_redirected(&self, actor: &Actor) -> bool {
        self.issuer_of(actor).and_then(Issuer::substrate).is_some()
    }

    /// The host name under which a redirected actor reaches routes and MCP endpoints.
    pub fn own_name(&self, actor: &Actor) -> Option<&str> {
        self.issuer_of(actor)?.substrate()?.own_name()
    }

    async fn cached<F: Future<Output = Result<Actor, Refusal>>>(
        &self,
        cache: &ActorCache,
        credential: &[u8],
        verify: impl FnOnce() -> F,
    ) -> Result<Arc<Actor>, Refusal> {
        if let Some(actor) = cache.get(credential) {
            actor.check_unexpired()?;
            self.confirm(&actor).await.inspect_err(|_| cache.invalidate(credential))?;
            return Ok(actor);
        }
        let actor = Arc::new(Box::pin(verify()).await?.in_groups(&self.groups));
        cache.insert(credential.to_owned(), actor.clone());
        actor.check_unexpired()?;
        Ok(actor)
    }

    async fn verify_token(&self, token: &str) -> Result<Actor, Refusal> {
        #[derive(Deserialize)]
        struct Unverified {
            iss: Option<String>,
            sub: Option<serde_json::Value>,
        }
        if token.len() > MAX_TOKEN_BYTES {
            return Err(unidentified("The token is longer than 16 KiB."));
        }
        let Unverified { iss, sub } =
            jsonwebtoken::dangerous::insecure_decode_claims(token).map_err(bad_token)?;
        let iss = iss.unwrap_or_default();
        if iss == builtin::ISSUER {
            let root = self.keys.root();
            let issuer = Builtin::new(&root).map_err(|error| unidentified(error.to_string()))?;
            return Ok(issuer.verify(token)?.until(root.is_retired.clone()));
        }
        let named = self.issuers.iter().find(|issuer| !issuer.is_spiffe() && issuer.url() == iss);
        let issuer = match (named, sub.as_ref().and_then(|sub| sub.as_str())) {
            (Some(issuer), _) => issuer,
            // A JWT-SVID needs no `iss`, and only its subject's own trust domain can vouch for it.
            (None, Some(sub)) if sub.starts_with("spiffe:") => {
                self.trust_domain(&SpiffeId::parse(sub)?)?
            }
            _ => {
                return Err(unidentified(
                    "The token's issuer is not one that this gateway trusts.",
                ));
            }
        };
        issuer.verify(token).await
    }

    fn trust_domain(&self, id: &SpiffeId) -> Result<&Issuer, Refusal> {
        let issuer =
            self.issuers.iter().find(|issuer| issuer.is_spiffe() && id.is_of(issuer.url()));
        issuer.ok_or_else(|| unidentified("The trust domain is not one that this gateway trusts."))
    }

    fn issuer_of(&self, actor: &Principal) -> Option<&Issuer> {
        let (prefix, _) = actor.id.split_once(':')?;
        self.issuers.iter().find(|issuer| issuer.prefix() == prefix)
    }
}

fn unidentified(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::Unauthenticated, reason)
}

/// Says what is wrong without repeating any of the token.
fn bad_token(error: jsonwebtoken::errors::Error) -> Refusal {
    unidentified(match error.kind() {
        ErrorKind::ExpiredSignature => "The token has expired.".into(),
        ErrorKind::ImmatureSignature => "The token is not valid yet.".into(),
        ErrorKind::InvalidAudience => "The token is meant for another audience.".into(),
        ErrorKind::InvalidSignature => "The token's signature is wrong.".into(),
        ErrorKind::InvalidAlgorithm => "The token's algorithm does not fit its key.".into(),
        ErrorKind::MissingRequiredClaim(claim) => format!("The token has no `{claim}` claim."),
        _ => "The token is not a well-formed JWT.".into(),
    })
}
