//! sqlx trusts these beside `sslrootcert`, so any public certificate would pass `verify-ca`.
//! With none here, `store::address` names every root that is trusted.

pub const TLS_SERVER_ROOTS: &[rustls_pki_types::TrustAnchor<'static>] = &[];
