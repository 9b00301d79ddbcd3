//! Outside issuers, by discovery and by key set.

use std::sync::Arc;

use axum::routing::get as route;
use axum::{Json, Router};
use http::StatusCode;
use jsonwebtoken::{Algorithm, EncodingKey};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::signer::Signer;
use super::{get, why_refused};
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually, problem, server_tls};

const URL: &str = "https://idp.test";

/// It is down while it has no keys.
async fn provider(keys: &Arc<Mutex<Vec<Value>>>) -> Upstream {
    let keys = keys.clone();
    let jwks = async move || match keys.lock().clone() {
        keys if keys.is_empty() => Err(StatusCode::BAD_GATEWAY),
        keys => Ok(Json(json!({ "keys": keys }))),
    };
    let discovery = Json(json!({ "issuer": URL, "jwks_uri": format!("{URL}/keys") }));
    let app = Router::new()
        .route("/.well-known/openid-configuration", route(discovery))
        .route("/keys", route(jwks));
    Upstream::serve("idp.test", Some(server_tls("idp.test")), app).await
}

fn run(id: &str) -> Value {
    json!({ "iss": URL, "sub": "builder", "run_id": id })
}

#[tokio::test]
async fn the_gateway_follows_an_issuer_through_an_outage_and_a_rotation() {
    let keys = Arc::default();
    let (idp, api) = (provider(&keys).await, Upstream::plain("api.test").await);
    let issuer = format!("[[issuer]]\nurl = '{URL}'\nactor = 'run_id'\ncooldown = '200ms'");
    let gate =
        Gate::new().policy(PERMIT_ALL).config(&issuer).upstream(&idp).upstream(&api).start().await;
    let (old, new) = (Signer::rsa("old"), Signer::ec("new"));
    let accepted = async |token: String| {
        let passes = async || (get(&gate, &token).await.status() == 200).then_some(());
        eventually("the key to be fetched", passes).await;
    };

    problem(get(&gate, &old.sign(run("1"))).await, 503).await;
    api.assert_untouched();
    *keys.lock() = vec![json!({ "kty": "unheard-of" }), old.jwk()];
    accepted(old.sign(run("1"))).await;
    *keys.lock() = vec![new.jwk()];
    accepted(new.sign(run("2"))).await;
    assert!(why_refused(&gate, &old.sign(run("3"))).await.contains("None of the issuer's keys"));

    let actors: Vec<_> =
        gate.records("decision").await.iter().map(|r| r["actor"].clone()).collect();
    assert_eq!(actors, ["idp.test:1", "idp.test:2"]);
}

#[tokio::test]
async fn unknown_key_ids_cause_one_fetch_for_each_cooldown() {
    let keys = Arc::new(Mutex::new(vec![Signer::ec("known").jwk()]));
    let (idp, api) = (provider(&keys).await, Upstream::plain("api.test").await);
    let issuer = format!("[[issuer]]\nurl = '{URL}'\njwks = '{URL}/keys'\ncooldown = '1h'");
    let gate =
        Gate::new().policy(PERMIT_ALL).config(&issuer).upstream(&idp).upstream(&api).start().await;

    let tokens: Vec<_> = (0..100).map(|n| Signer::ec(&format!("key-{n}")).sign(run("1"))).collect();
    futures::future::join_all(tokens.iter().map(|token| why_refused(&gate, token))).await;
    assert_eq!(idp.seen().len(), 1);
    api.assert_untouched();
}

#[tokio::test]
async fn a_token_must_fit_its_issuer_in_every_way() {
    let api = Upstream::plain("api.test").await;
    let key = Signer::ec("key");
    let issuer = format!(
        "[[issuer]]\nurl = '{URL}'\nname = 'ci'\njwks = 'keys.json'\nactor = '/run/id'\n\
         person = 'owner'\nrequire = {{ tenant = '7' }}"
    );
    let setup = Gate::new().file("keys.json", json!({ "keys": [key.jwk()] }).to_string());
    let gate = setup.policy(PERMIT_ALL).config(&issuer).upstream(&api).start().await;
    let claims = |name: &str, value: Value| {
        let mut claims = json!({ "iss": URL, "sub": "builder", "run": { "id": 5 }, "tenant": 7 });
        claims["owner"] = json!("team-lead");
        claims[name] = value;
        claims
    };
    let now = jiff::Timestamp::now().as_second();

    for (name, value, cause) in [
        ("aud", json!("another"), "another audience"),
        ("aud", json!(null), "no `aud` claim"),
        ("exp", json!(null), "no `exp` claim"),
        ("exp", json!(now - 1), "expired"),
        ("nbf", json!(now + 3000), "not valid yet"),
        ("iss", json!("https://other.test"), "not one that this gateway trusts"),
        ("iss", json!("tollhouse"), "algorithm"),
        ("run", json!({}), "no `/run/id` claim"),
        ("sub", json!("a\nb"), "control or invisible"),
        ("groups", json!([1]), "not a list of names"),
        ("owner", json!(null), "no `owner` claim"),
        ("tenant", json!(8), "not the required one"),
    ] {
        let reason = why_refused(&gate, &key.sign(claims(name, value))).await;
        assert!(reason.contains(cause), "{name}: {reason}");
    }
    let good = claims("owner", json!("team-lead"));
    let public = EncodingKey::from_secret(key.jwk().to_string().as_bytes()).unwrap();
    let confused = Signer::new("key", Algorithm::HS256, public).sign(good.clone());
    assert!(why_refused(&gate, &confused).await.contains("shared-key"));
    api.assert_untouched();

    assert_eq!(get(&gate, &key.sign(good)).await.status(), 200);
    let record = &gate.records("decision").await[0];
    assert_eq!(
        [&record["actor"], &record["agent"], &record["person"]],
        ["ci:5", "builder", "team-lead"]
    );
}
