//! A certificate authority for workloads and for the servers that they call.

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
    KeyUsagePurpose, SanType,
};
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use crate::harness::{Gate, Setup, client};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    intermediate: bool,
}

/// A chain and its key, in PEM.
pub struct Leaf {
    pub chain: String,
    pub key: String,
}

fn key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn signing(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

pub fn uri(uri: &str) -> SanType {
    SanType::URI(uri.try_into().unwrap())
}

/// A valid X.509-SVID that lasts an hour.
pub fn svid(id: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.subject_alt_names = vec![uri(id)];
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ClientAuth, ServerAuth];
    params.not_before = OffsetDateTime::now_utc() - Duration::minutes(5);
    params.not_after = OffsetDateTime::now_utc() + Duration::hours(1);
    params
}

impl Authority {
    /// All roots have one name, as the roots of a rotation often do.
    pub fn root() -> Self {
        let issuer = CertifiedIssuer::self_signed(signing("Test root"), key()).unwrap();
        Self { issuer, intermediate: false }
    }

    pub fn intermediate(&self) -> Self {
        let issuer = CertifiedIssuer::signed_by(signing("Test intermediate"), key(), &self.issuer);
        Self { issuer: issuer.unwrap(), intermediate: true }
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub fn bundle_entry(&self) -> Value {
        json!({ "use": "x509-svid", "kty": "EC", "x5c": [BASE64_STANDARD.encode(self.issuer.der())] })
    }

    pub fn sign(&self, params: &CertificateParams) -> Leaf {
        let key = key();
        let leaf = params.signed_by(&key, &self.issuer).unwrap().pem();
        let chain = if self.intermediate { leaf + &self.pem() } else { leaf };
        Leaf { chain, key: key.serialize_pem() }
    }

    pub fn server(&self, name: &str) -> Leaf {
        self.sign(&CertificateParams::new([name.to_owned()]).unwrap())
    }
}

impl Leaf {
    pub fn both(&self) -> String {
        format!("{}{}", self.key, self.chain)
    }
}

/// Makes the agents' listener speak TLS, under the authority in `listener-ca.pem`.
pub fn with_tls(setup: Setup) -> Setup {
    let authority = Authority::root();
    let leaf = authority.server(&setup.agents().ip().to_string());
    setup
        .file("listener-ca.pem", authority.pem())
        .file("listener.pem", leaf.chain)
        .file("listener.key", leaf.key)
        .config("egress.tls = { cert = 'listener.pem', key = 'listener.key' }")
}

pub fn tls_url(setup: &Setup) -> String {
    format!("https://{}", setup.agents())
}

/// A client of the forward proxy on such a listener.
pub fn over_tls(gate: &Gate, token: &str) -> reqwest::Client {
    let listener = std::fs::read_to_string(gate.path("listener-ca.pem")).unwrap();
    let proxy = reqwest::Proxy::all(tls_url(gate)).unwrap().basic_auth("agent", token);
    client(&[&listener, &gate.ca()]).proxy(proxy).build().unwrap()
}
