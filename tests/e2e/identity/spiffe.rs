//! JWT-SVIDs and X.509-SVIDs.

use aws_lc_rs::signature::Ed25519KeyPair;
use base64::prelude::{BASE64_STANDARD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey};
use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose};
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use super::authority::{Authority, Leaf, over_tls, svid, tls_url, uri, with_tls};
use super::signer::Signer;
use super::{callers, get, why_refused};
use crate::harness::{Gate, PERMIT_ALL, Setup, Upstream, eventually, run, tools};

const ID: &str = "spiffe://a.test/coder/one";

/// Trusts `a.test` and `b.test`, each by its own bundle.
fn two_domains(a: &[Value], b: impl AsRef<[u8]>) -> Setup {
    let issuer = |domain| {
        format!(
            "[[issuer]]\nkind = 'spiffe'\ntrust_domain = '{domain}'\nbundle = '{domain}'\n\
             agent_segments = 1\ncooldown = '50ms'\n"
        )
    };
    let setup = Gate::new().config(&issuer("a.test")).config(&issuer("b.test"));
    setup.file("a.test", bundle(a)).file("b.test", b)
}

fn bundle(entries: &[Value]) -> String {
    json!({ "spiffe_sequence": 1, "keys": entries }).to_string()
}

fn entry(signer: &Signer, purpose: &str) -> Value {
    let mut key = signer.jwk();
    key["use"] = purpose.into();
    key
}

#[tokio::test]
async fn a_jwt_svid_is_held_to_the_standard_and_to_its_own_domains_bundle() {
    let api = Upstream::plain("api.test").await;
    let (good, other_use, other_domain) = (Signer::ec("a"), Signer::ec("x"), Signer::ec("b"));
    let edwards = Ed25519KeyPair::generate().unwrap().to_pkcs8v1().unwrap();
    let edwards = Signer::new("ed", Algorithm::EdDSA, EncodingKey::from_ed_der(edwards.as_ref()));
    let keys = [entry(&good, "jwt-svid"), entry(&edwards, "jwt-svid"), entry(&other_use, "sig")];
    let rule = r#"permit (principal in Group::"a.test:*", action, resource)
        when { principal.claims has iss && principal.claims.iss == "spiffe://a.test" };"#;
    let setup = two_domains(&keys, bundle(&[entry(&other_domain, "jwt-svid")]));
    let gate = setup.policy(rule).upstream(&api).start().await;
    let with_header = |change: fn(&mut jsonwebtoken::Header)| {
        let mut signer = good.clone();
        change(&mut signer.header);
        signer.sign(json!({ "sub": ID }))
    };

    for (token, cause) in [
        (other_domain.sign(json!({ "sub": ID })), "None of the issuer's keys"),
        (other_use.sign(json!({ "sub": ID })), "None of the issuer's keys"),
        (edwards.sign(json!({ "sub": ID })), "a JWT-SVID may not"),
        (with_header(|header| header.typ = Some("at+jwt".into())), "a JWT-SVID may not"),
        (with_header(|header| header.cty = Some("json".into())), "a JWT-SVID may not"),
        (good.sign(json!({ "sub": ID, "aud": "another" })), "another audience"),
        (good.sign(json!({ "sub": ID, "aud": null })), "no `aud`"),
        (good.sign(json!({ "sub": ID, "exp": null })), "no `exp`"),
        (good.sign(json!({ "sub": "spiffe://a.test" })), "no valid SPIFFE ID"),
        (good.sign(json!({ "sub": "spiffe://a.test/x/../y" })), "no valid SPIFFE ID"),
        (good.sign(json!({ "sub": "spiffe://c.test/coder" })), "trust domain is not"),
    ] {
        let reason = why_refused(&gate, &token).await;
        assert!(reason.contains(cause), "{cause}: {reason}");
    }
    assert_eq!(gate.records("refused").await.len(), 11);
    let posing = json!({ "sub": "spiffe://b.test/coder/one", "iss": "spiffe://a.test" });
    assert_eq!(get(&gate, &other_domain.sign(posing)).await.status(), 403);
    api.assert_untouched();

    assert_eq!(get(&gate, &good.sign(json!({ "sub": ID, "iss": "any" }))).await.status(), 200);
    let expected = ["b.test:coder/one as b.test:coder", "a.test:coder/one as a.test:coder"];
    assert_eq!(callers(&gate).await, expected);
}

#[tokio::test]
async fn spiffe_helpers_file_gives_each_domain_only_its_own_keys() {
    let api = Upstream::plain("api.test").await;
    let (own, federated) = (Signer::ec("b"), Signer::ec("c"));
    let encoded = |signer: &Signer| BASE64_STANDARD.encode(bundle(&[signer.jwk()]));
    let file = json!({ "b.test": encoded(&own), "c.test": encoded(&federated) }).to_string();
    let gate = two_domains(&[], file).policy(PERMIT_ALL).upstream(&api).start().await;
    let claims = json!({ "sub": "spiffe://b.test/coder/one" });
    assert!(why_refused(&gate, &federated.sign(claims.clone())).await.contains("None of"));
    api.assert_untouched();
    assert_eq!(get(&gate, &own.sign(claims)).await.status(), 200);
}

/// What curl gets through the TLS listener with this certificate.
async fn curl(gate: &Gate, leaf: &Leaf, args: &[&str]) -> String {
    gate.write("client.pem", leaf.both());
    let mut curl = tools::clean("curl");
    curl.current_dir(gate.folder()).args(["-sS", "--proxy", &tls_url(gate)]);
    curl.args(["--proxy-cacert", "listener-ca.pem", "--proxy-cert", "client.pem", "--cacert"]);
    run(curl.arg(gate.ca_file()).args(args)).await.ok()
}

#[tokio::test]
async fn an_x509_svid_is_held_to_the_standard_and_to_its_own_domains_bundle() {
    let api = Upstream::tls("api.test").await;
    let (a, b) = (Authority::root(), Authority::root());
    let saved_on_windows = format!("\u{feff}{}", b.pem().replace('\n', "\r\n"));
    let setup = with_tls(two_domains(&[a.bundle_entry()], saved_on_windows));
    let gate = setup.policy(PERMIT_ALL).upstream(&api).start().await;
    let with = |change: fn(&mut CertificateParams)| {
        let mut params = svid(ID);
        change(&mut params);
        a.sign(&params)
    };
    fn now() -> OffsetDateTime {
        OffsetDateTime::now_utc()
    }

    let cases = [
        (b.sign(&svid(ID)), "No authority"),
        (a.sign(&svid("spiffe://c.test/coder")), "trust domain is not"),
        (a.sign(&svid("spiffe://a.test")), "no valid SPIFFE ID"),
        (a.sign(&svid("https://a.test/coder")), "no valid SPIFFE ID"),
        (with(|p| p.subject_alt_names.push(uri("spiffe://a.test/admin"))), "exactly one URI"),
        (with(|p| p.subject_alt_names.clear()), "exactly one URI"),
        (with(|p| p.is_ca = IsCa::Ca(BasicConstraints::Unconstrained)), "signing certificate"),
        (with(|p| p.key_usages.push(KeyUsagePurpose::KeyCertSign)), "signing certificate"),
        (with(|p| p.key_usages.push(KeyUsagePurpose::CrlSign)), "signing certificate"),
        (with(|p| p.key_usages.clear()), "digitalSignature"),
        (
            with(|p| p.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]),
            "client auth",
        ),
        (with(|p| p.not_after = now() - Duration::minutes(1)), "has expired"),
        (with(|p| p.not_before = now() + Duration::minutes(30)), "not valid yet"),
    ];
    for (leaf, cause) in &cases {
        let said = curl(&gate, leaf, &["http://api.test/"]).await;
        assert!(said.contains(cause), "{cause}: {said}");
    }
    api.assert_untouched();
    assert_eq!(gate.records("refused").await.len(), cases.len());

    // A token beside a certificate does not choose the actor.
    let token = format!("Proxy-Authorization: Bearer {}", gate.token("admin", "admin-1").await);
    for leaf in [a.intermediate().sign(&svid(ID)), b.sign(&svid("spiffe://b.test/coder/one"))] {
        let said = curl(&gate, &leaf, &["--proxy-header", &token, &api.url("/x")]).await;
        assert_eq!(said, "ok GET /x");
    }
    let expected = ["a.test:coder/one as a.test:coder", "b.test:coder/one as b.test:coder"];
    assert_eq!(callers(&gate).await, expected);
}

#[tokio::test]
async fn a_bundle_is_replaced_without_a_restart() {
    let api = Upstream::plain("api.test").await;
    let (old, new, key) = (Authority::root(), Authority::root(), Signer::ec("new"));
    let setup = with_tls(two_domains(&[old.bundle_entry()], bundle(&[])));
    let gate = setup.policy(PERMIT_ALL).upstream(&api).start().await;
    let passes = async |authority: &Authority| {
        curl(&gate, &authority.sign(&svid(ID)), &["http://api.test/"]).await == "ok GET /"
    };
    assert_eq!([passes(&old).await, passes(&new).await], [true, false]);

    gate.write("a.test", bundle(&[new.bundle_entry(), entry(&key, "jwt-svid")]));
    eventually("the old root to go", async || (!passes(&old).await).then_some(())).await;
    assert!(passes(&new).await);
    let by_token = over_tls(&gate, &key.sign(json!({ "sub": ID }))).get(api.url("/")).send().await;
    assert_eq!(by_token.unwrap().status(), 200);

    gate.write("a.test", "{\"keys\": [");
    eventually("the half-written bundle to be noticed", async || {
        assert!(passes(&new).await);
        gate.stderr().contains("cannot fetch an issuer's keys").then_some(())
    })
    .await;
}
