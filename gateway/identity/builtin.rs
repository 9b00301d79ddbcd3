//! The gateway's own issuer. Only the gateway verifies its tokens, so a shared key serves.

use std::time::Duration;

use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use miette::{IntoDiagnostic, Result, bail, miette};
use secrecy::ExposeSecret;
use serde_json::json;

use super::actor::{self, Actor};
use super::bad_token;
use crate::base::random::{random, random_id};
use crate::keys::Root;
use crate::model::{Claims, Principal, Refusal};

pub const ISSUER: &str = "tollhouse";

pub struct Builtin {
    signing: EncodingKey,
    verifying: DecodingKey,
    validation: Validation,
}

/// What a new token says.
#[derive(Debug, Clone)]
pub struct Grant {
    pub agent: String,
    pub actor: String,
    pub groups: Vec<String>,
    pub person: Option<String>,
    /// Further claims, for policies to read.
    pub claims: Claims,
    pub lifetime: Duration,
}

impl Grant {
    /// An hour for a new actor of this agent.
    pub fn new(agent: &str) -> Self {
        Self {
            agent: agent.into(),
            actor: format!("{}-{}", agent.replace(':', "-"), random_id::<10>()),
            groups: Vec::new(),
            person: None,
            claims: Claims::new(),
            lifetime: Duration::from_hours(1),
        }
    }

    fn check(&self) -> Result<()> {
        let named = [("an agent's name", &self.agent), ("an actor's id", &self.actor)];
        let groups = self.groups.iter().map(|group| ("a group's name", group));
        let person = self.person.iter().map(|person| ("a person's name", person));
        for (what, name) in named.into_iter().chain(groups).chain(person) {
            actor::check_name(what, name).map_err(|error| miette!("{error}"))?;
        }
        if self.actor.contains(':') {
            bail!("an actor's id cannot contain `:`, which marks the ids of outside issuers");
        }
        Ok(())
    }
}

impl Builtin {
    pub fn new(root: &Root) -> Result<Self> {
        Self::with_secret(root.derive("tokens").expose_secret())
    }

    /// The actor that a token for `grant` would name. Its token is signed by a key that is
    /// thrown away, so no gateway accepts it.
    pub fn imagine(grant: &Grant) -> Result<Actor> {
        let issuer = Self::with_secret(&random::<32>())?;
        issuer.verify(&issuer.issue(grant)?).map_err(|refusal| miette!("{}", refusal.reason))
    }

    fn with_secret(secret: &[u8]) -> Result<Self> {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.set_audience(&[ISSUER]);
        validation.leeway = 0;
        Ok(Self {
            signing: EncodingKey::from_secret(secret).into_diagnostic()?,
            verifying: DecodingKey::from_secret(secret).into_diagnostic()?,
            validation,
        })
    }

    pub fn issue(&self, grant: &Grant) -> Result<String> {
        grant.check()?;
        let now = Timestamp::now().as_second().unsigned_abs();
        let lifetime = grant.lifetime.as_secs_f64().ceil() as u64;
        let own = [
            ("iss", json!(ISSUER)),
            ("aud", json!(ISSUER)),
            ("sub", json!(grant.agent)),
            ("actor", json!(grant.actor)),
            ("groups", json!(grant.groups)),
            ("person", json!(grant.person)),
            ("iat", json!(now)),
            ("exp", json!(now + lifetime)),
        ];
        let mut claims = grant.claims.clone();
        for (name, value) in own {
            if claims.contains_key(name) {
                bail!("the claim `{name}` is set by the issuer, and cannot be given by hand");
            }
            if !value.is_null() {
                claims.insert(name.into(), value);
            }
        }
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &self.signing)
            .into_diagnostic()
    }

    pub(super) fn verify(&self, token: &str) -> Result<Actor, Refusal> {
        let decoded = jsonwebtoken::decode::<Claims>(token, &self.verifying, &self.validation);
        let claims = decoded.map_err(bad_token)?.claims;
        let principal = Principal {
            id: actor::name(&claims, "actor")?,
            agent: actor::name(&claims, "sub")?,
            groups: actor::names(&claims, "groups")?,
            person: actor::optional_name(&claims, "person")?,
            parent: actor::optional_name(&claims, actor::PARENT)?,
            expires: actor::expiry(&claims)?,
            claims,
        };
        Ok(Actor::new(principal, Some(token)).with_known_person(true))
    }
}
