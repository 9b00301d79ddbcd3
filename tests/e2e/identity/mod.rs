//! No verified identity, no passage.

pub mod authority;
mod issuers;
mod kinds;
pub mod signer;
mod spiffe;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Gate, PATIENCE, PERMIT_ALL, Upstream, eventually, problem};

/// Over plain HTTP, where a client can read the proxy's refusal.
async fn get(gate: &Gate, token: &str) -> reqwest::Response {
    gate.proxied(token).build().unwrap().get("http://api.test/").send().await.unwrap()
}

async fn why_refused(gate: &Gate, token: &str) -> String {
    problem(get(gate, token).await, 407).await["reason"].as_str().unwrap().to_owned()
}

/// `<actor> as <agent>` for each decision in the log.
pub async fn callers(gate: &Gate) -> Vec<String> {
    let text = |record: &Value, key| record[key].as_str().unwrap().to_owned();
    let records = gate.records("decision").await;
    records.iter().map(|it| format!("{} as {}", text(it, "actor"), text(it, "agent"))).collect()
}

#[tokio::test]
async fn forged_tokens_are_refused_and_recorded() {
    let api = Upstream::plain("api.test").await;
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).start().await;
    let token = gate.token("reader", "reader-1").await;
    let [header, claims, signature] = token.split('.').collect::<Vec<_>>()[..] else { panic!() };
    let mut forged: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap()).unwrap();
    forged["actor"] = "someone-else".into();
    let forged = BASE64_URL_SAFE_NO_PAD.encode(forged.to_string());
    let unsigned = BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#);
    let foreign = Gate::new().cli(&["token", "--agent", "reader"]).await.ok();

    let cases = [
        (format!("{header}.{forged}.{signature}"), "signature is wrong"),
        (foreign.trim().to_owned(), "signature is wrong"),
        (format!("{unsigned}.{claims}."), "not a well-formed JWT"),
        ("nonsense".to_owned(), "not a well-formed JWT"),
    ];
    for (token, cause) in &cases {
        let reason = why_refused(&gate, token).await;
        assert!(reason.contains(cause), "{reason}");
    }
    api.assert_untouched();
    let records = gate.records("refused").await;
    assert_eq!(records.len(), cases.len());
    assert!(records.iter().all(|record| record["code"] == "unauthenticated"));
}

#[tokio::test]
async fn a_token_stops_at_its_expiry_though_cached_and_inside_an_open_tunnel() {
    let api = Upstream::plain("api.test").await;
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).start().await;
    let (token, mut tunnel) = eventually("a tunnel within the token's life", async || {
        let token = gate.token_with(&["--agent", "reader", "--ttl", "3s"]).await;
        let mut tunnel = TcpStream::connect(gate.agents()).await.unwrap();
        let head = format!("Host: api.test:80\r\nProxy-Authorization: Bearer {token}\r\n\r\n");
        tunnel
            .write_all(format!("CONNECT api.test:80 HTTP/1.1\r\n{head}").as_bytes())
            .await
            .unwrap();
        let mut status = [0; 12];
        tunnel.read_exact(&mut status).await.unwrap();
        (&status == b"HTTP/1.1 200").then_some((token, tunnel))
    })
    .await;
    let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(&token).unwrap();
    let expired = || jiff::Timestamp::now().as_second() >= claims["exp"].as_i64().unwrap();
    eventually("the expiry", async || expired().then_some(())).await;

    let mut inside = String::new();
    tunnel.write_all(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").await.unwrap();
    tokio::time::timeout(PATIENCE, tunnel.read_to_string(&mut inside)).await.unwrap().unwrap();
    assert!(inside.contains("The token has expired."), "{inside}");
    assert_eq!(why_refused(&gate, &token).await, "The token has expired.");
    api.assert_untouched();
}

#[tokio::test]
async fn policy_sees_the_tokens_groups_and_claims() {
    let api = Upstream::plain("api.test").await;
    let rule = r#"permit (principal in Group::"coders", action, resource)
        when { principal.claims has tier && principal.claims.tier >= 2 };"#;
    let gate = Gate::new().policy(rule).upstream(&api).start().await;
    for (group, tier, status) in
        [("coders", "tier=1", 403), ("others", "tier=2", 403), ("coders", "tier=2", 200)]
    {
        let token = gate.token_with(&["--agent", "a", "--group", group, "--claim", tier]).await;
        assert_eq!(get(&gate, &token).await.status(), status, "{group} {tier}");
    }
    assert_eq!(api.seen().len(), 1);
    let actors = gate.records("decision").await;
    assert_ne!(actors[0]["actor"], actors[1]["actor"], "each token without --actor is a new actor");
}

#[tokio::test]
async fn a_token_cannot_be_made_for_a_misleading_name() {
    let setup = Gate::new();
    for (args, cause) in [
        (["--actor", "idp.test:run-1"], "outside issuers"),
        (["--actor", "a\u{202e}b"], "invisible"),
        (["--group", ""], "1 to 512 bytes"),
        (["--claim", "actor=other"], "set by the issuer"),
    ] {
        let said = setup.cli(&["token", "--agent", "a", args[0], args[1]]).await.failed();
        assert!(said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn floods_are_throttled_and_recorded_as_counts() {
    let api = Upstream::plain("api.test").await;
    let limits = "limits = { rate = 1, burst = 3 }";
    let mut gate = Gate::new().policy(PERMIT_ALL).upstream(&api).config(limits).start().await;
    let (flooder, stranger) = (gate.agent("flooder").await, gate.proxied("bad").build().unwrap());
    let statuses = async |client: &reqwest::Client| {
        let send = async |_| client.get(api.url("/")).send().await.unwrap().status().as_u16();
        let all = futures::StreamExt::map(futures::stream::iter(0..400), send);
        futures::StreamExt::collect::<Vec<_>>(futures::StreamExt::buffered(all, 40)).await
    };

    let passed = statuses(&flooder).await.iter().filter(|status| **status == 200).count();
    assert!(statuses(&stranger).await.iter().all(|status| *status == 407));
    assert_eq!(api.seen().len(), passed);
    assert_eq!(gate.agent("other").await.get(api.url("/")).send().await.unwrap().status(), 200);
    gate.stop().await;

    let records = gate.records("refused").await;
    for (code, total) in [("throttled", 400 - passed), ("unauthenticated", 400)] {
        let counts: Vec<_> = records.iter().filter(|record| record["code"] == code).collect();
        let sum: u64 = counts.iter().map(|record| record["count"].as_u64().unwrap()).sum();
        assert_eq!(sum, total as u64, "{code}");
        assert!(counts.len() < total, "{code} took {} records", counts.len());
    }
}
