//! Workload identity: who is calling, by the word of a verified credential.

mod actor;
mod builtin;
mod issuer;
mod jwks;

use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use serde::Deserialize;

use crate::keys::Keys;
use crate::refusal::{Code, Refusal};
pub use actor::{Actor, Claims};
pub use builtin::{Builtin, Grant};
pub use issuer::{Issuer, IssuerConfig, issuers};

/// A key that an outside issuer has withdrawn stops working within this time and one refresh.
const CACHE_FOR: std::time::Duration = std::time::Duration::from_secs(60);
const LONGEST_TOKEN: usize = 16 << 10;

pub struct Identity {
    pub builtin: Builtin,
    issuers: Vec<Issuer>,
    verified: moka::sync::Cache<String, Arc<Actor>>,
}

impl Identity {
    pub fn new(keys: &Keys, issuers: Vec<Issuer>) -> miette::Result<Self> {
        let verified = moka::sync::Cache::builder()
            .weigher(|token: &String, _| u32::try_from(token.len()).unwrap_or(u32::MAX))
            .max_capacity(16 << 20)
            .time_to_live(CACHE_FOR)
            .build();
        Ok(Self { builtin: Builtin::new(keys)?, issuers, verified })
    }

    pub async fn verify(&self, token: &str) -> Result<Arc<Actor>, Refusal> {
        let actor = match self.verified.get(token) {
            Some(actor) => actor,
            None => {
                let actor = Arc::new(Box::pin(self.verify_anew(token)).await?);
                self.verified.insert(token.to_owned(), actor.clone());
                actor
            }
        };
        actor.check_unexpired()?;
        Ok(actor)
    }

    async fn verify_anew(&self, token: &str) -> Result<Actor, Refusal> {
        #[derive(Deserialize)]
        struct Unverified {
            iss: Option<String>,
        }
        if token.len() > LONGEST_TOKEN {
            return Err(unidentified("The token is longer than 16 KiB."));
        }
        let claimed: Unverified =
            jsonwebtoken::dangerous::insecure_decode_claims(token).map_err(bad_token)?;
        let claimed = claimed.iss.unwrap_or_default();
        if claimed == builtin::ISSUER {
            return self.builtin.verify(token);
        }
        match self.issuers.iter().find(|issuer| issuer.url() == claimed) {
            Some(issuer) => issuer.verify(token).await,
            None => Err(unidentified("The token's issuer is not one that this gateway trusts.")),
        }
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
