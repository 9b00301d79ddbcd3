//! Certificates, tunnels that are not intercepted, and a corporate proxy.

use std::sync::Arc;

use axum::Router;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;

use super::raw::{Raw, RawServer, connect_request, trusting};
use super::{column, open_gate, refusal_codes};
use crate::harness::{
    Gate, PERMIT_ALL, Setup, Upstream, authority_pem, client, eventually, problem, run, server_tls,
    tools,
};

const CA: [&str; 2] = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"];

/// Makes `<name>.pem` and `<name>.key` with openssl, and gives the certificate.
async fn certify(setup: &Setup, name: &str, issuer: Option<&str>, extensions: &[&str]) -> String {
    let mut line = format!(
        "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
         -subj /O=Example/CN={name} -keyout {name}.key -out {name}.pem -addext subjectKeyIdentifier=hash"
    );
    if let Some(issuer) = issuer {
        line +=
            &format!(" -CA {issuer}.pem -CAkey {issuer}.key -addext authorityKeyIdentifier=keyid");
    }
    line.extend(extensions.iter().map(|extension| format!(" -addext {extension}")));
    run(tools::clean("openssl").current_dir(setup.folder()).args(line.split(' '))).await.ok();
    std::fs::read_to_string(setup.path(&format!("{name}.pem"))).unwrap()
}

async fn verify_strictly(gate: &Gate, name: &str, check: &str) {
    let token = gate.token("coder", "coder-1").await;
    let line = format!(
        "s_client -proxy {} -proxy_user agent -proxy_pass pass:{token} -connect {name}:443 \
         -CAfile .tollhouse/ca.pem -x509_strict -purpose sslserver {check} {name} -verify_return_error",
        gate.agents()
    );
    let said = run(tools::clean("openssl").current_dir(gate.folder()).args(line.split(' '))).await;
    assert!(said.ok().contains("Verification: OK"));
}

#[tokio::test]
async fn strict_clients_accept_the_ca_and_it_survives_a_restart() {
    let api = Upstream::tls("api.test").await;
    let mut gate = open_gate(&api).await;
    let before = gate.ca();
    gate.stop().await;
    std::fs::remove_file(gate.ca_file()).unwrap();
    gate.start_again().await;
    assert_eq!(gate.ca(), before);
    verify_strictly(&gate, "api.test", "-verify_hostname").await;
    verify_strictly(&gate, &api.address.ip().to_string(), "-verify_ip").await;
    api.assert_untouched();

    let token = gate.token("coder", "coder-1").await;
    let tunnel = Raw::tunnel(&gate, "api.test:443", &token).await;
    assert!(tunnel.secure(&authority_pem(), "api.test", "h2").await.is_err());
    let recorded = async || Some(refusal_codes(&gate).await).filter(|codes| !codes.is_empty());
    assert_eq!(eventually("the failed handshake's record", recorded).await, ["bad_request"]);
}

#[tokio::test]
async fn an_operators_intermediate_signs_in_its_place() {
    let setup = Gate::new().config("egress.authority = { cert = 'chain.pem', key = 'middle.key' }");
    let root = certify(&setup, "root", None, &CA).await;
    let middle = certify(&setup, "middle", Some("root"), &CA).await;
    let saved = format!("\u{feff}{middle}\n{root}").replace('\n', "\r\n");
    let gate = setup.file("chain.pem", saved).start().await;
    assert_eq!(gate.ca(), root);
    verify_strictly(&gate, "api.test", "-verify_hostname").await;

    for (extensions, key, words) in
        [(&CA[..1], "ca", "keyUsage"), (&CA[..], "other", "does not go with")]
    {
        let setup = Gate::new()
            .config(&format!("egress.authority = {{ cert = 'ca.pem', key = '{key}.key' }}"));
        certify(&setup, "ca", None, extensions).await;
        certify(&setup, "other", None, &CA).await;
        let said = setup.refused().await.replace(['\n', '│'], " ");
        assert!(said.split_whitespace().collect::<Vec<_>>().join(" ").contains(words), "{said}");
    }
}

#[tokio::test]
async fn the_listener_speaks_tls_with_a_certificate_that_renews() {
    let api = Upstream::tls("api.test").await;
    let config =
        "egress.tls = { cert = 'gate.pem', key = 'gate.key' }\nroute.api.url = 'https://api.test'";
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api).config(config);
    let name = format!("subjectAltName=IP:{}", setup.agents().ip());
    certify(&setup, "old", None, &CA).await;
    certify(&setup, "gate", Some("old"), &[&name]).await;
    let gate = setup.start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut curl = gate.sandboxed("curl", &token);
    let proxy = gate.proxy_url(&token).replacen("http", "https", 1);
    curl.args(["-sS", "-x", &proxy, "--proxy-cacert"]).arg(gate.path("old.pem")).arg(api.url("/a"));
    assert_eq!(run(&mut curl).await.ok(), "ok GET /a");

    let renewed = client(&[&certify(&gate, "new", None, &CA).await]).build().unwrap();
    certify(&gate, "gate", Some("new"), &[&name]).await;
    let url = format!("https://{}/route/api/b", gate.agents());
    let get = async || renewed.get(&url).bearer_auth(&token).send().await.ok();
    assert_eq!(eventually("the new certificate", get).await.text().await.unwrap(), "ok GET /b");
}

#[tokio::test]
async fn a_client_certificate_goes_only_to_its_host() {
    let entry =
        "[[egress.client_cert]]\nhost = 'bank.test'\ncert = 'client.pem'\nkey = 'client.key'";
    let setup = Gate::new().policy(PERMIT_ALL).config(entry);
    let mut roots = rustls::RootCertStore::empty();
    let root = certify(&setup, "root", None, &CA).await;
    roots.add(CertificateDer::from_pem_slice(root.as_bytes()).unwrap()).unwrap();
    certify(&setup, "client", Some("root"), &["extendedKeyUsage=clientAuth"]).await;
    let demanding = async |host| {
        let usual = server_tls(host);
        let provider = usual.crypto_provider().clone();
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::new(roots.clone()), provider.clone());
        let tls = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_cert_resolver(usual.cert_resolver);
        Upstream::serve(host, Some(tls), Router::new().fallback("welcome")).await
    };
    let (bank, other) = (demanding("bank.test").await, demanding("other.test").await);
    let gate = setup.upstream(&bank).upstream(&other).start().await;
    let agent = gate.agent("coder").await;
    assert_eq!(agent.get(bank.url("/")).send().await.unwrap().text().await.unwrap(), "welcome");
    problem(agent.get(other.url("/")).send().await.unwrap(), 502).await;
    assert!(other.seen().is_empty());
}

#[tokio::test]
async fn a_listed_host_is_tunnelled_if_its_tls_names_it() {
    let api = Upstream::tls("pinned.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api);
    let gate = setup.config("egress.tunnel = ['pinned.test']").start().await;
    let token = gate.token("coder", "coder-1").await;
    for name in ["other.test", "127.0.0.1"] {
        let tunnel = Raw::tunnel(&gate, "pinned.test:443", &token).await;
        assert!(tunnel.secure(&authority_pem(), name, "http/1.1").await.is_err());
    }
    let mut plain = Raw::tunnel(&gate, "pinned.test:443", &token).await;
    plain.send("GET / HTTP/1.1\r\n\r\n").await;
    assert_eq!(plain.rest().await, "");
    assert_eq!(column(&gate.outcomes(3).await, "ending"), ["blocked"; 3]);
    api.assert_untouched();

    // It trusts the upstream's own certificate, and not the gateway's.
    let proxy = reqwest::Proxy::all(gate.proxy_url(&token)).unwrap();
    let pinned = client(&[&authority_pem()]).proxy(proxy).build().unwrap();
    assert_eq!(pinned.get(api.url("/a")).send().await.unwrap().text().await.unwrap(), "ok GET /a");
    assert_eq!(column(&gate.records("decision").await, "action"), ["tunnel"; 4]);
}

#[tokio::test]
async fn a_hello_sent_with_the_connect_is_not_lost() {
    let api = Upstream::tls("pinned.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api);
    let gate = setup.config("egress.tunnel = ['pinned.test']").start().await;
    let token = gate.token("coder", "coder-1").await;
    for host in ["api.test", "pinned.test"] {
        let mut bytes = connect_request(&format!("{host}:443"), &token).into_bytes();
        let tls =
            rustls::ClientConnection::new(trusting(&gate.ca(), "h2"), host.try_into().unwrap());
        tls.unwrap().write_tls(&mut bytes).unwrap();
        let mut raw = Raw::to(&gate).await;
        raw.send(bytes).await;
        raw.read().await.is(200);
        assert_eq!(raw.take(1).await, [0x16], "a handshake record comes back");
    }
}

#[tokio::test]
async fn a_corporate_proxy_is_asked_only_for_permitted_calls() {
    let (api, corporate) = (Upstream::tls("api.test").await, RawServer::new().await);
    let config = format!(
        "egress.proxy = {{ url = 'http://gate:${{PASSWORD}}@{}', resolves = true }}",
        corporate.address()
    );
    let permit = r#"@id("get") permit (principal, action == Action::"GET", resource);"#;
    let gate = Gate::new().policy(permit).config(&config).env("PASSWORD", "p%40ss").start().await;
    let agent = gate.agent("coder").await;
    problem(agent.post(api.url("/")).send().await.unwrap(), 403).await;

    let (refused, ()) = tokio::join!(agent.get(api.url("/")).send(), async {
        let mut asked = corporate.accept().await;
        asked.read().await;
        asked.send("HTTP/1.1 403 Forbidden\r\n\r\n").await;
    });
    let reason = problem(refused.unwrap(), 502).await["reason"].to_string();
    assert!(reason.contains("egress.proxy: it answered 403"), "{reason}");

    let carry = async {
        let mut asked = corporate.accept().await;
        let basic = "proxy-authorization: basic Z2F0ZTpwQHNz".to_lowercase();
        asked.read().await.says("connect api.test:443 ").says(&basic);
        asked.send("HTTP/1.1 200 OK\r\n\r\n").await;
        let mut onward = tokio::net::TcpStream::connect(api.address).await.unwrap();
        tokio::io::copy_bidirectional(&mut asked.0, &mut onward).await
    };
    tokio::select! {
        ended = carry => panic!("{ended:?}"),
        text = async { agent.get(api.url("/a")).send().await?.text().await } => {
            assert_eq!(text.unwrap(), "ok GET /a");
        }
    }
    corporate.assert_no_more();
}
