//! An outside issuer's signing key.

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Signer {
    pub header: Header,
    key: EncodingKey,
}

impl Signer {
    pub fn ec(id: &str) -> Self {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Self::new(id, Algorithm::ES256, EncodingKey::from_ec_der(&key.serialize_der()))
    }

    pub fn rsa(id: &str) -> Self {
        let script = "openssl genrsa 2048 | openssl rsa -traditional -outform DER";
        let der = std::process::Command::new("sh").args(["-c", script]).output().unwrap().stdout;
        Self::new(id, Algorithm::RS256, EncodingKey::from_rsa_der(&der))
    }

    pub fn new(id: &str, algorithm: Algorithm, key: EncodingKey) -> Self {
        Self { header: Header { kid: Some(id.into()), ..Header::new(algorithm) }, key }
    }

    pub fn jwk(&self) -> Value {
        let mut jwk = json!(Jwk::from_encoding_key(&self.key, self.header.alg).unwrap());
        jwk["kid"] = json!(self.header.kid);
        jwk
    }

    /// A token for the gateway that lasts an hour, unless `claims` say otherwise. Null removes one.
    pub fn sign(&self, claims: Value) -> String {
        let mut all =
            json!({ "aud": "tollhouse", "exp": jiff::Timestamp::now().as_second() + 3600 });
        let all = all.as_object_mut().unwrap();
        all.extend(claims.as_object().unwrap().clone());
        all.retain(|_, value| !value.is_null());
        jsonwebtoken::encode(&self.header, all, &self.key).unwrap()
    }
}
