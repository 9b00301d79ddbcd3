//! The gateway's CA in the forms that programs with stores of their own read.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use yasna::models::ObjectIdentifier;
use yasna::{DERWriter, Tag, construct_der};

pub const JAVA_FILE: &str = "truststore.p12";
pub const CHROMIUM_FILE: &str = "chromium-policy.json";

const DATA: &[u64] = &[1, 2, 840, 113_549, 1, 7, 1];
const CERTIFICATE_BAG: &[u64] = &[1, 2, 840, 113_549, 1, 12, 10, 1, 3];
const X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113_549, 1, 9, 22, 1];
/// Java trusts only the certificates that have this attribute.
const TRUSTED_FOR: &[u64] = &[2, 16, 840, 1, 113_894, 746_875, 1, 1];
const ANY_USE: &[u64] = &[2, 5, 29, 37, 0];

fn certificates(pem: &[u8]) -> impl Iterator<Item = CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten()
}

/// A managed policy that adds these roots.
pub fn for_chromium(pem: &[u8]) -> Vec<u8> {
    let roots = Vec::from_iter(certificates(pem).map(|der| BASE64_STANDARD.encode(der)));
    serde_json::json!({ "CACertificates": roots }).to_string().into()
}

/// PKCS #12 (RFC 7292) with no password, as Java's own `cacerts` is.
pub fn for_java(pem: &[u8]) -> Vec<u8> {
    let bags = construct_der(|out| {
        out.write_sequence(|bags| certificates(pem).for_each(|der| trusted_bag(bags.next(), &der)));
    });
    let safe =
        construct_der(|out| out.write_sequence(|parts| typed_bytes(parts.next(), DATA, &bags)));
    construct_der(|out| {
        out.write_sequence(|store| {
            store.next().write_u8(3);
            typed_bytes(store.next(), DATA, &safe);
        });
    })
}

fn trusted_bag(out: DERWriter, certificate: &[u8]) {
    out.write_sequence(|bag| {
        write_id(bag.next(), CERTIFICATE_BAG);
        bag.next()
            .write_tagged(Tag::context(0), |it| typed_bytes(it, X509_CERTIFICATE, certificate));
        bag.next().write_set_of(|attributes| {
            attributes.next().write_sequence(|attribute| {
                write_id(attribute.next(), TRUSTED_FOR);
                attribute.next().write_set_of(|uses| write_id(uses.next(), ANY_USE));
            });
        });
    });
}

fn typed_bytes(out: DERWriter, kind: &[u64], bytes: &[u8]) {
    out.write_sequence(|value| {
        write_id(value.next(), kind);
        value.next().write_tagged(Tag::context(0), |it| it.write_bytes(bytes));
    });
}

fn write_id(out: DERWriter, id: &[u64]) {
    out.write_oid(&ObjectIdentifier::from_slice(id));
}
