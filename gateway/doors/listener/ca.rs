//! The certificate authority that lets the gateway read TLS.

use std::fs::{self};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use miette::{IntoDiagnostic, Result, WrapErr, miette};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::NoClientAuth;
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use secrecy::ExposeSecret;
use time::{Duration, OffsetDateTime};
use tokio_rustls::TlsAcceptor;
use x509_parser::oid_registry::{
    OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER, OID_X509_EXT_SUBJECT_KEY_IDENTIFIER,
};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::base::config::ConfigFile;
use crate::keys::State;
use crate::model::Host;
use crate::net;
use crate::net::config::KeyFiles;
use crate::net::tls::{self, H1, H2, PROVIDER};

pub struct Ca {
    issuer: Issuer<'static, KeyPair>,
    /// The signing certificate first, and the one that agents trust last.
    chain: Vec<CertificateDer<'static>>,
    /// Every host's certificate is for this one key.
    leaf_key: KeyPair,
    signer: Arc<dyn SigningKey>,
    minted: moka::sync::Cache<Host, TlsAcceptor>,
}

impl Ca {
    /// Loads the operator's CA or the gateway's own, and writes `<state>/ca.pem`.
    pub async fn open(config: &net::Settings, state: &State) -> Result<Self> {
        let ca = match &config.egress.authority {
            Some(files) => Self::supplied(&config.file, files)?,
            None => {
                let stored = state.keys.stored(&state.store, "ca", generate).await?;
                let stored = stored.expose_secret();
                let certificate = CertificateDer::from_pem_slice(stored).into_diagnostic()?;
                let key = PrivateKeyDer::from_pem_slice(stored).into_diagnostic()?;
                Self::new(vec![certificate], &key)?
            }
        };
        let file = state.folder.join("ca.pem");
        let pem = ca.pem();
        if fs::read_to_string(&file).ok().as_ref() != Some(&pem) {
            crate::base::files::write_public(&file, pem.as_bytes())
                .into_diagnostic()
                .wrap_err_with(|| format!("cannot write {}", file.display()))?;
        }
        Ok(ca)
    }

    fn new(chain: Vec<CertificateDer<'static>>, key: &PrivateKeyDer) -> Result<Self> {
        let own = chain.first().ok_or_else(|| miette!("there is no certificate"))?;
        let key = KeyPair::try_from(key).into_diagnostic()?;
        let leaf_key = new_key()?;
        let der = PrivateKeyDer::Pkcs8(leaf_key.serialize_der().into());
        let minted = moka::sync::Cache::builder()
            .max_capacity(2_000)
            .time_to_live(std::time::Duration::from_hours(24));
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(own, key).into_diagnostic()?,
            signer: PROVIDER.key_provider.load_private_key(der).into_diagnostic()?,
            chain,
            leaf_key,
            minted: minted.build(),
        })
    }

    fn supplied(config: &ConfigFile, files: &KeyFiles) -> Result<Self> {
        let chain = tls::certificates(config, &files.cert)?;
        let key = tls::private_key(config, &files.key)?;
        Self::new(chain, &key).and_then(|ca| ca.check().map(|()| ca)).map_err(|error| {
            config.error(
                files.cert.span(),
                format!("clients would refuse this CA: {error}"),
                "Supply a current certificate with critical basicConstraints CA:TRUE, keyUsage \
                 keyCertSign and key identifiers, followed by its issuers, and its own key.",
            )
        })
    }

    /// Holds the chain to what strict clients, such as Python 3.13, demand.
    fn check(&self) -> Result<()> {
        let leaf = self.certify(&"example.test".parse::<Host>().into_diagnostic()?)?;
        let mut below = parse(&leaf)?;
        for (place, der) in self.chain.iter().enumerate() {
            let certificate = parse(der)?;
            let has = |oid| certificate.extensions().iter().any(|extension| extension.oid == oid);
            let constraints = certificate.basic_constraints().ok().flatten();
            let usage = certificate.key_usage().ok().flatten();
            let key = certificate.public_key().subject_public_key.data.clone();
            let is_root = certificate.subject().as_raw() == certificate.issuer().as_raw();
            let fault = if !constraints.is_some_and(|basic| basic.critical && basic.value.ca) {
                "has no critical basicConstraints with CA:TRUE"
            } else if !usage.is_some_and(|usage| usage.value.key_cert_sign()) {
                "has no keyUsage with keyCertSign"
            } else if !has(OID_X509_EXT_SUBJECT_KEY_IDENTIFIER) {
                "has no subjectKeyIdentifier"
            } else if !is_root && !has(OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER) {
                "has no authorityKeyIdentifier"
            } else if !certificate.validity().is_valid() {
                "has expired or is not valid yet"
            } else if below.issuer().as_raw() != certificate.subject().as_raw() {
                "is out of order, or has a name that repeats an attribute"
            } else if place == 0 && *key != *self.issuer.key().public_key_raw() {
                "does not go with the key"
            } else {
                below = certificate;
                continue;
            };
            return Err(miette!("\"{}\" {fault}", certificate.subject()));
        }
        Ok(())
    }

    /// The certificate that agents must trust.
    pub fn pem(&self) -> String {
        self.chain.last().map(pem).unwrap_or_default()
    }

    /// TLS settings for answering as `host`.
    pub fn acceptor(&self, host: &Host) -> Result<TlsAcceptor> {
        if let Some(acceptor) = self.minted.get(host) {
            return Ok(acceptor);
        }
        let chain = [self.certify(host)?].into_iter().chain(self.chain.iter().cloned()).collect();
        let key = SingleCertAndKey::from(CertifiedKey::new(chain, self.signer.clone()));
        let acceptor =
            tls::server(Arc::new(key), Arc::new(NoClientAuth), [H2, H1]).into_diagnostic()?;
        self.minted.insert(host.clone(), acceptor.clone());
        Ok(acceptor)
    }

    fn certify(&self, host: &Host) -> Result<CertificateDer<'static>> {
        let mut params = params("Intercepted by Tollhouse", Duration::days(7));
        let name = host.as_str().trim_matches(['[', ']']).to_owned();
        params.subject_alt_names =
            CertificateParams::new([name]).into_diagnostic()?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.leaf_key, &self.issuer).into_diagnostic()?.into())
    }
}

/// A new CA's certificate and key, as PEM.
fn generate() -> Result<Vec<u8>> {
    let name = format!("Tollhouse CA {}", crate::base::random::random_id::<8>());
    let mut params = params(&name, Duration::days(20 * 365));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = new_key()?;
    Ok((params.self_signed(&key).into_diagnostic()?.pem() + &key.serialize_pem()).into_bytes())
}

fn params(name: &str, life: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    let now = OffsetDateTime::now_utc();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // A sandbox that was suspended may have a clock that is behind.
    params.not_before = now - Duration::days(7);
    params.not_after = now + life;
    params.serial_number = Some(crate::base::random::random::<16>().to_vec().into());
    params
}

fn new_key() -> Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).into_diagnostic()
}

fn parse<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>> {
    Ok(X509Certificate::from_der(der).into_diagnostic()?.1)
}

fn pem(der: &CertificateDer) -> String {
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
