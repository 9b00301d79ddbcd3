//! What an issuer publishes: keys that sign tokens, and authorities that sign certificates.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{DecodingKey, Header, Validation};
use miette::{IntoDiagnostic, Result, miette};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, RootCertStore};
use serde::Deserialize;
use serde_json::Value;

use super::{bad_token, unidentified};
use crate::model::{Claims, Refusal};

#[derive(PartialEq)]
pub(super) enum Format {
    Jwks,
    /// A SPIFFE bundle, in which each key has one use; PEM certificates; or spiffe-helper's file
    /// of JWT bundles, from which only this domain's is taken.
    Bundle {
        domain: String,
    },
}

pub(super) struct Keyring {
    keys: Vec<(Option<String>, DecodingKey)>,
    authorities: Option<Arc<dyn ClientCertVerifier>>,
}

impl Keyring {
    pub(super) fn parse(bytes: &[u8], format: &Format) -> Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        if *format != Format::Jwks && memchr::memmem::find(bytes, b"-----BEGIN ").is_some() {
            let roots: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(bytes).collect();
            let authorities = verifier(roots.into_diagnostic()?);
            miette::ensure!(authorities.is_some(), "it holds no certificate");
            return Ok(Self { keys: Vec::new(), authorities });
        }
        if let Format::Bundle { domain } = format
            && let Ok(by_domain) = serde_json::from_slice::<BTreeMap<String, String>>(bytes)
        {
            let own =
                by_domain.iter().find(|(name, _)| name.trim_start_matches("spiffe://") == domain);
            let (_, encoded) = own.ok_or_else(|| miette!("it has no bundle for {domain}"))?;
            return Self::parse(&BASE64_STANDARD.decode(encoded).into_diagnostic()?, &Format::Jwks);
        }
        let Document { keys: entries } = serde_json::from_slice(bytes).into_diagnostic()?;
        let mut keys = Vec::new();
        let mut roots = Vec::new();
        // An entry of a kind that is not understood must not spoil the others.
        for entry in &entries {
            match (format, entry.get("use").and_then(Value::as_str)) {
                (Format::Jwks, None | Some("sig")) | (Format::Bundle { .. }, Some("jwt-svid")) => {
                    keys.extend(key(entry));
                }
                (Format::Bundle { .. }, Some("x509-svid")) => roots.extend(root(entry)),
                _ => {}
            }
        }
        Ok(Self { keys, authorities: verifier(roots) })
    }

    /// `None` if no key here signed the token.
    pub(super) fn decode(
        &self,
        token: &str,
        header: &Header,
        validation: &Validation,
    ) -> Option<Result<Claims, Refusal>> {
        self.keys
            .iter()
            .filter(|(id, _)| header.kid.is_none() || *id == header.kid)
            .filter(|(_, key)| key.family() == header.alg.family())
            .map(|(_, key)| jsonwebtoken::decode(token, key, validation))
            .find(|result| !matches!(result, Err(e) if *e.kind() == ErrorKind::InvalidSignature))
            .map(|result| result.map(|token| token.claims).map_err(bad_token))
    }

    /// `None` if no authority here signed the chain.
    pub(super) fn check_chain(&self, chain: &[CertificateDer<'_>]) -> Option<Result<(), Refusal>> {
        use CertificateError::{BadSignature, ExpiredContext, NotValidYetContext, UnknownIssuer};
        use rustls::Error::InvalidCertificate;
        let (leaf, rest) = chain.split_first()?;
        let violation =
            match self.authorities.as_ref()?.verify_client_cert(leaf, rest, UnixTime::now()) {
                Ok(_) => return Some(Ok(())),
                // A new authority often has the old one's name, and then only its signature differs.
                Err(InvalidCertificate(UnknownIssuer | BadSignature)) => return None,
                Err(InvalidCertificate(ExpiredContext { .. })) => "has expired",
                Err(InvalidCertificate(NotValidYetContext { .. })) => "is not valid yet",
                Err(_) => "has no valid chain",
            };
        Some(Err(unidentified(format!("The client certificate {violation}."))))
    }
}

fn key(entry: &Value) -> Option<(Option<String>, DecodingKey)> {
    let key = Jwk::deserialize(entry).ok()?;
    Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))
}

fn root(entry: &Value) -> Option<CertificateDer<'static>> {
    BASE64_STANDARD.decode(entry.pointer("/x5c/0")?.as_str()?).ok().map(Into::into)
}

fn verifier(certificates: Vec<CertificateDer<'_>>) -> Option<Arc<dyn ClientCertVerifier>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build().ok()
}
