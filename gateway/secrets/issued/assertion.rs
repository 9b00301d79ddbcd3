//! The gateway's own word on who is calling, signed for one token endpoint.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use miette::{IntoDiagnostic, Result};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::base::random::random_id;
use crate::identity::Actor;
use crate::keys::State;

const LIFETIME_SECONDS: i64 = 120;

pub struct Assertions {
    pub issuer: String,
    /// The public key, as a JSON Web Key Set.
    pub key_set: Value,
    key: EncodingKey,
    key_id: String,
}

impl Assertions {
    /// The key is made on first use, and replicas share it.
    pub async fn open(state: &State, issuer: String) -> Result<Self> {
        let generate = || {
            Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
                .into_diagnostic()?
                .serialize_pem()
                .into_bytes())
        };
        let stored = state.keys.stored(&state.store, "assertions", generate).await?;
        let pem = str::from_utf8(stored.expose_secret()).into_diagnostic()?;
        let pair = KeyPair::from_pem(pem).into_diagnostic()?;
        // One byte of format, and then both coordinates.
        let point = pair.public_key_raw();
        let [x, y] = [1..33, 33..65]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(point.get(part).unwrap_or_default()));
        let key_id: String = blake3::hash(point).to_hex().chars().take(16).collect();
        let public = json!({ "kty": "EC", "crv": "P-256", "alg": "ES256", "use": "sig", "kid": key_id, "x": x, "y": y });
        let key = EncodingKey::from_ec_pem(pem.as_bytes()).into_diagnostic()?;
        Ok(Self { issuer, key_set: json!({ "keys": [public] }), key, key_id })
    }

    /// With no actor it names the gateway, as when tools are pinned.
    pub(super) fn sign(&self, actor: Option<&Actor>, audience: &str) -> Result<String, String> {
        let now = Timestamp::now().as_second();
        let mut claims = json!({
            "iss": self.issuer, "aud": audience, "sub": "gateway:tollhouse",
            "iat": now, "exp": now + LIFETIME_SECONDS, "jti": random_id::<24>(),
        });
        if let (Some(actor), Some(claims)) = (actor, claims.as_object_mut()) {
            // Neither prefix can pass for the other.
            let agent = format!("agent:{}", actor.agent);
            let person = actor.known_person();
            claims.insert(
                "sub".into(),
                person.map_or(agent.clone(), |name| format!("person:{name}")).into(),
            );
            claims.insert("agent".into(), actor.agent.clone().into());
            claims.insert("actor".into(), actor.id.clone().into());
            claims.extend(person.map(|name| ("person".into(), name.into())));
            claims.extend(person.map(|_| ("act".into(), json!({ "sub": agent }))));
        }
        let header = Header { kid: Some(self.key_id.clone()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &claims, &self.key).map_err(|error| error.to_string())
    }
}
