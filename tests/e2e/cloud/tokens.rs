//! Short-lived tokens, from endpoints that check what they are sent.

use std::collections::HashMap;

use axum::routing::{get, post};
use axum::{Json, Router};
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::json;

use super::*;
use crate::harness::{PERMIT_ALL, Seen, Upstream, client, problem, server_tls};

const LATER: &str = "2099-01-01T00:00:00Z";
const ISSUED: &str = "issued-token-0123456789";

async fn serving(host: &str, app: Router) -> Upstream {
    Upstream::serve(host, Some(server_tls(host)), app).await
}

fn echoing() -> Router {
    Router::new()
        .fallback(async |headers: http::HeaderMap| headers["authorization"].as_bytes().to_vec())
}

async fn token_endpoint(host: &str) -> Upstream {
    let issue = async |_: String| {
        Json(
            json!({ "access_token": format!("{ISSUED}-{}", rand::random::<u32>()), "expires_in": 600 }),
        )
    };
    serving(host, Router::new().fallback(issue)).await
}

fn form(seen: &Seen) -> HashMap<String, String> {
    form_urlencoded::parse(&seen.body).into_owned().collect()
}

fn authorization(seen: &Seen) -> &str {
    seen.headers["authorization"].to_str().unwrap()
}

/// The private key, and what verifies its signatures.
async fn rsa_key() -> (String, DecodingKey) {
    let both =
        "key=$(openssl genrsa -traditional); echo \"$key\" | openssl rsa -pubout; echo \"|$key\"";
    let printed = run(tools::clean("sh").args(["-ec", both])).await.ok();
    let (public, private) = printed.split_once('|').unwrap();
    (private.into(), DecodingKey::from_rsa_pem(public.as_bytes()).unwrap())
}

fn verified(token: &str, key: &DecodingKey, algorithm: Algorithm, audience: Option<&str>) -> Value {
    let mut validation = Validation::new(algorithm);
    audience.inspect(|it| validation.set_audience(&[it]));
    jsonwebtoken::decode(token, key, &validation).unwrap().claims
}

/// As a token endpoint finds it.
async fn gateways_key(gate: &Gate) -> DecodingKey {
    let web = client(&[]).build().unwrap();
    let found =
        web.get(format!("http://{}/.well-known/openid-configuration", gate.console())).send();
    let found: Value = found.await.unwrap().json().await.unwrap();
    let keys: JwkSet =
        web.get(found["jwks_uri"].as_str().unwrap()).send().await.unwrap().json().await.unwrap();
    DecodingKey::from_jwk(&keys.keys[0]).unwrap()
}

const EXCHANGE: &str = "[[credential]]\nhost = 'api.test'\nexchange = { token_url = 'https://sign-in.test/token', audience = 'api' }";

#[tokio::test]
async fn each_actor_and_person_gets_a_token_for_the_gateways_own_assertion() {
    let (api, endpoint) =
        (serving("api.test", echoing()).await, token_endpoint("sign-in.test").await);
    let gate = Gate::new()
        .policy(PERMIT_ALL)
        .upstream(&api)
        .upstream(&endpoint)
        .config(EXCHANGE)
        .start()
        .await;
    let key = gateways_key(&gate).await;
    for (number, (person, subject)) in
        [(None, "agent:coder"), (Some("approver"), "person:approver")].into_iter().enumerate()
    {
        let named = ["--agent", "coder", "--actor", "run-1"]
            .into_iter()
            .chain(person.into_iter().flat_map(|it| ["--for", it]));
        let own = gate.token_with(&Vec::from_iter(named)).await;
        let agent = gate.proxied(&own).build().unwrap();
        for answer in
            futures::future::join_all([(); 5].map(|()| agent.get(api.url("/")).send())).await
        {
            let echo = answer.unwrap().text().await.unwrap();
            assert!(echo.starts_with("Bearer ") && !echo.contains(ISSUED), "{echo}");
        }
        let asked = endpoint.seen();
        assert_eq!(asked.len(), number + 1);
        let fields = form(&asked[number]);
        assert_eq!(
            [&fields["grant_type"], &fields["audience"]],
            ["urn:ietf:params:oauth:grant-type:token-exchange", "api"]
        );
        let claims = verified(
            &fields["subject_token"],
            &key,
            Algorithm::ES256,
            Some("https://sign-in.test/token"),
        );
        assert_eq!(
            [&claims["sub"], &claims["agent"], &claims["actor"]],
            [subject, "coder", "run-1"]
        );
        assert!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap() <= 300);
        assert!(!format!("{fields:?}").contains(&own));
        // It opens nothing at the gateway.
        let misused =
            gate.direct(&fields["subject_token"]).get(gate.url("/holds/x")).send().await.unwrap();
        assert_eq!(misused.status(), 401);
    }
    let seen = api.seen();
    assert!(
        authorization(&seen[0]).contains(ISSUED)
            && authorization(&seen[0]) != authorization(&seen[9])
    );
    assert!(!whole_log(&gate).await.contains(ISSUED));
}

#[tokio::test]
async fn with_the_token_endpoint_down_or_refusing_nothing_is_sent() {
    let api = Upstream::tls("api.test").await;
    let refuse =
        async || (http::StatusCode::BAD_REQUEST, Json(json!({ "error": "invalid_grant" })));
    let refusing = serving("sign-in.test", Router::new().fallback(refuse)).await;
    let closed = (Gate::new().agents().ip(), 1).into();
    for (address, cause) in
        [(closed, "no answer from the token endpoint"), (refusing.address, "invalid_grant")]
    {
        let gate = Gate::new()
            .policy(PERMIT_ALL)
            .upstream(&api)
            .host("sign-in.test", address)
            .config(EXCHANGE)
            .start()
            .await;
        let refusal =
            problem(gate.agent("coder").await.get(api.url("/")).send().await.unwrap(), 503).await;
        assert_says(&refusal.to_string(), &["token endpoint", "not_sent"]);
        assert_says(&gate.stderr(), &[cause]);
    }
    api.assert_untouched();
}

#[tokio::test]
async fn a_github_apps_token_is_narrowed_and_serves_the_api_and_git() {
    let (private, public) = rsa_key().await;
    let app = echoing().route("/repos/acme/app/installation", get(Json(json!({ "id": 7 })))).route(
        "/app/installations/7/access_tokens",
        post(async |_: String| Json(json!({ "token": ISSUED, "expires_at": LATER }))),
    );
    let (api, site) =
        (serving("api.github.com", app).await, serving("github.com", echoing()).await);
    let credential = |host: &str, repositories: &str| {
        format!(
            "[[credential]]\nhost = '{host}'\n[credential.github_app]\napp_id = 12\nprivate_key = 'app.pem'\n\
         repositories = {repositories}\npermissions = {{ contents = 'write' }}"
        )
    };
    let with_key = || Gate::new().policy(PERMIT_ALL).file("app.pem", private.replace('\n', "\r\n"));
    for (repositories, words) in [
        ("[]", "1 to 500"),
        ("['acme/app', 'other/app']", "one owner"),
        ("['acme/*']", "owner/name"),
    ] {
        assert_says(
            &with_key().config(&credential("github.com", repositories)).refused().await,
            &[words],
        );
    }
    let setup = [&api, &site].into_iter().fold(with_key(), |setup, it| {
        setup.upstream(it).config(&credential(&it.host, "['acme/app', 'acme/docs']"))
    });
    let gate = setup.start().await;
    let agent = gate.agent("coder").await;
    for url in
        [api.url("/repos/acme/app"), site.url("/acme/app.git/info/refs?service=git-upload-pack")]
    {
        assert!(agent.get(url).send().await.unwrap().text().await.unwrap().contains("***"));
    }
    let seen = api.seen();
    let claims = verified(
        authorization(&seen[1]).trim_start_matches("Bearer "),
        &public,
        Algorithm::RS256,
        None,
    );
    assert!(
        claims["iss"] == "12"
            && claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap() <= 600,
        "{claims}"
    );
    let asked: Value = serde_json::from_slice(&seen[1].body).unwrap();
    assert_eq!(
        asked,
        json!({ "repositories": ["app", "docs"], "permissions": { "contents": "write" } })
    );
    assert_eq!(authorization(&seen[2]), format!("Bearer {ISSUED}"));
    let for_git =
        tollhouse::model::call::basic_credentials(&site.seen()[0].headers["authorization"]);
    assert_eq!(for_git.unwrap(), format!("x-access-token:{ISSUED}").as_bytes());
}

#[tokio::test]
async fn googles_sdk_works_by_a_service_accounts_key_and_by_federation() {
    let (private, public) = rsa_key().await;
    let key = json!({ "client_email": "agents@p.iam.gserviceaccount.com", "private_key": private, "token_uri": "https://oauth2.googleapis.com/token" });
    let provider =
        "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/t";
    let (storage, pubsub) = (
        serving("storage.googleapis.com", echoing()).await,
        serving("pubsub.googleapis.com", echoing()).await,
    );
    let (oauth, sts) =
        (token_endpoint("oauth2.googleapis.com").await, token_endpoint("sts.googleapis.com").await);
    let impersonate = Router::new().fallback(async |_: String| {
        Json(json!({ "accessToken": "impersonated-token-1", "expireTime": LATER }))
    });
    let iam = serving("iamcredentials.googleapis.com", impersonate).await;
    let setup =
        [&storage, &pubsub, &oauth, &sts, &iam].into_iter().fold(with_clients(), Setup::upstream);
    let gate = setup.policy(PERMIT_ALL).file("key.json", key.to_string()).config(&format!(
        "[[credential]]\nhost = 'storage.googleapis.com'\ngoogle.key_file = 'key.json'
        [[credential]]\nhost = 'pubsub.googleapis.com'\ngoogle = {{ provider = '{provider}', service_account = 'a@p', scopes = ['pubsub'] }}"
    ));
    let gate = gate.start().await;
    let mut shell = Shell::start(&gate);
    let script = "import google.auth, google.auth.transport.requests as r
session = r.AuthorizedSession(google.auth.default()[0])
for api in 'storage', 'pubsub': print(session.get(f'https://{api}.googleapis.com/').text)";
    let printed = shell.ok(&format!("python -c \"{script}\"; cat ../key.json || true")).await;
    assert!(printed.matches("Bearer *").count() == 2 && !printed.contains("PRIVATE"), "{printed}");

    let claims = verified(
        &form(&oauth.seen()[0])["assertion"],
        &public,
        Algorithm::RS256,
        Some("https://oauth2.googleapis.com/token"),
    );
    assert_eq!(
        [&claims["iss"], &claims["scope"]],
        [&key["client_email"], &json!("https://www.googleapis.com/auth/cloud-platform")]
    );
    assert_says(authorization(&storage.seen()[0]), &[ISSUED]);

    let fields = form(&sts.seen()[0]);
    assert_eq!(fields["audience"], provider);
    let claims = verified(
        &fields["subject_token"],
        &gateways_key(&gate).await,
        Algorithm::ES256,
        Some(&format!("https:{provider}")),
    );
    assert_eq!(claims["sub"], "agent:coder");
    assert_eq!(iam.seen()[0].target, "/v1/projects/-/serviceAccounts/a@p:generateAccessToken");
    assert_eq!(iam.seen()[0].body, br#"{"scope":["pubsub"]}"#);
    assert_eq!(authorization(&pubsub.seen()[0]), "Bearer impersonated-token-1");
}

#[tokio::test]
async fn tools_are_pinned_before_the_first_start_where_only_the_root_secret_was_provided() {
    let server = "[mcp.absent]\ncommand = ['/bin/false']\nsandbox = false";
    let setup = Gate::new().on_embedded_store().config(EXCHANGE).config(server);
    setup.write(".tollhouse/root.key", "ab".repeat(32));
    // It gets as far as asking the server.
    let said = setup.cli(&["tools", "pin"]).await.stderr;
    assert!(said.contains("absent") && !said.contains("no store"), "{said}");
    assert!(setup.path(".tollhouse/tollhouse.db").exists());
}
