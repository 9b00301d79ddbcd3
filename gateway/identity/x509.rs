//! Client certificates: the handshake's part, and what the X.509-SVID standard asks of a leaf.

use jiff::Timestamp;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Error};

use super::spiffe::SpiffeId;
use super::unidentified;
use crate::model::Refusal;

/// A leaf of the right shape. Its chain is still to be checked.
pub(super) struct Svid<'a> {
    pub id: SpiffeId,
    pub expires: Timestamp,
    pub certificate: X509Certificate<'a>,
}

fn malformed<E>(_: E) -> Refusal {
    unidentified("The client certificate is malformed.")
}

impl<'a> Svid<'a> {
    pub(super) fn parse(der: &'a [u8]) -> Result<Self, Refusal> {
        let (_, certificate) = X509Certificate::from_der(der).map_err(malformed)?;
        if let Some(violation) = violation(&certificate).map_err(malformed)? {
            return Err(unidentified(format!("The client certificate {violation}.")));
        }
        let names = certificate.subject_alternative_name().map_err(malformed)?;
        let names = names.iter().flat_map(|names| &names.value.general_names);
        let mut uris = names.filter_map(|name| match name {
            GeneralName::URI(uri) => Some(*uri),
            _ => None,
        });
        let (Some(uri), None) = (uris.next(), uris.next()) else {
            return Err(unidentified("The client certificate must name exactly one URI."));
        };
        let id = SpiffeId::parse(uri)?;
        let expires = Timestamp::from_second(certificate.validity().not_after.timestamp());
        Ok(Self { id, expires: expires.unwrap_or(Timestamp::MAX), certificate })
    }
}

fn violation(leaf: &X509Certificate) -> Result<Option<&'static str>, X509Error> {
    let usage = leaf.key_usage()?.map(|usage| *usage.value);
    let signs_others = usage.is_some_and(|usage| usage.key_cert_sign() || usage.crl_sign());
    let purposes = leaf.extended_key_usage()?;
    Ok(if leaf.is_ca() || signs_others {
        Some("is a signing certificate")
    } else if !usage.is_some_and(|usage| usage.digital_signature()) {
        Some("lacks the digitalSignature key usage")
    } else if purposes.is_some_and(|purposes| !purposes.value.client_auth) {
        Some("is not for client authentication")
    } else {
        None
    })
}

/// Proves only that the client holds the key of the certificate that it shows.
///
/// [`super::Identity::verify_chain`] decides whose it is, after the handshake, where a bundle can
/// be fetched and a refusal can be recorded and explained.
#[derive(Debug)]
pub(super) struct KeyPossessionVerifier(WebPkiSupportedAlgorithms);

impl KeyPossessionVerifier {
    pub(super) fn new() -> Self {
        Self(crypto::aws_lc_rs::default_provider().signature_verification_algorithms)
    }
}

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _leaf: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
