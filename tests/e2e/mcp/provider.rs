//! An MCP server that wants OAuth, with its authorization server on another host.
//!
//! Like Notion's, it replaces the refresh token at each use, and ends the grant if an old one returns.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, Request};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Form, Json, Router};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;
use tollhouse::base::random::random_id;

use super::{Era, Mock};
use crate::harness::{Setup, Upstream, authority_pem, client, server_tls};

pub const ISSUER: &str = "https://login.test";
const RESOURCE: &str = "http://bank.test/mcp";

type Fields = HashMap<String, String>;

pub struct Provider {
    pub mock: Mock,
    pub login: Upstream,
    pub state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// What the resource's metadata names, if not [`ISSUER`].
    pub issuer: Option<String>,
    /// A scope that every request needs.
    pub required: Option<&'static str>,
    pub is_down: bool,
    pub refreshes: usize,
    pub grants: Vec<Grant>,
    /// The account behind each request that the server took.
    pub callers: Vec<String>,
    codes: HashMap<String, Fields>,
}

#[derive(Clone)]
pub struct Grant {
    pub account: String,
    pub scope: String,
    pub access: String,
    pub refresh: String,
    pub has_ended: bool,
    spent: Vec<String>,
}

impl State {
    fn token(&mut self, form: &Fields) -> Response {
        let refuse =
            (StatusCode::BAD_REQUEST, Json(json!({"error": "invalid_grant"}))).into_response();
        assert_eq!(form["resource"], RESOURCE);
        let grant = if self.is_down {
            return StatusCode::BAD_GATEWAY.into_response();
        } else if form["grant_type"] == "authorization_code" {
            let Some(asked) = self.codes.remove(&form["code"]) else { return refuse };
            let hash = aws_lc_rs::digest::digest(
                &aws_lc_rs::digest::SHA256,
                form["code_verifier"].as_bytes(),
            );
            assert_eq!(BASE64_URL_SAFE_NO_PAD.encode(hash), asked["code_challenge"]);
            let (access, refresh, spent, has_ended) = Default::default();
            let (account, scope) = (asked["account"].clone(), asked["scope"].clone());
            self.grants.push_mut(Grant { account, scope, access, refresh, has_ended, spent })
        } else {
            self.refreshes += 1;
            let given = &form["refresh_token"];
            let grant = self
                .grants
                .iter_mut()
                .find(|it| it.refresh == *given || it.spent.contains(given))
                .unwrap();
            grant.has_ended |= grant.refresh != *given;
            grant.spent.push(given.clone());
            grant
        };
        if grant.has_ended {
            return refuse;
        }
        (grant.access, grant.refresh) = (random_id::<24>(), random_id::<24>());
        let (access, refresh) = (&grant.access, &grant.refresh);
        Json(json!({"access_token": access, "refresh_token": refresh, "expires_in": 3600}))
            .into_response()
    }

    /// The refusal for a request to the server, unless its token will do.
    fn check(&mut self, request: &mut Request) -> Option<Response> {
        assert!(request.headers().get_all("authorization").iter().count() <= 1);
        let token = request.headers_mut().remove("authorization");
        if request.headers_mut().remove("cookie").is_some() && token.is_none() {
            return None;
        }
        let is_its = |it: &&Grant| {
            !it.has_ended && token.as_ref().is_some_and(|t| *t == format!("Bearer {}", it.access))
        };
        let (status, challenge) = match (self.grants.iter().find(is_its), self.required) {
            (None, _) => (StatusCode::UNAUTHORIZED, r#"Bearer scope="read""#.into()),
            (Some(grant), Some(scope)) if !grant.scope.split(' ').any(|it| it == scope) => (
                StatusCode::FORBIDDEN,
                format!(r#"Bearer error="insufficient_scope", scope="{scope}""#),
            ),
            (Some(grant), _) => {
                self.callers.push(grant.account.clone());
                return None;
            }
        };
        Some((status, [("www-authenticate", challenge)]).into_response())
    }
}

fn authorization_server(state: &Arc<Mutex<State>>) -> Router {
    let metadata = Json(json!({
        "issuer": ISSUER,
        "authorization_endpoint": format!("{ISSUER}/authorize"),
        "token_endpoint": format!("{ISSUER}/token"),
        "registration_endpoint": format!("{ISSUER}/register"),
        "revocation_endpoint": format!("{ISSUER}/revoke"),
        "code_challenge_methods_supported": ["S256"],
        "authorization_response_iss_parameter_supported": true,
    }));
    let [for_codes, for_tokens, for_revoking] = [(); 3].map(|()| state.clone());
    let authorize = async move |Query(asked): Query<Fields>| {
        let code = random_id::<16>();
        let fields = [("code", &*code), ("state", &asked["state"]), ("iss", ISSUER)];
        let back = url::Url::parse_with_params(&asked["redirect_uri"], fields).unwrap();
        for_codes.lock().codes.insert(code, asked);
        Redirect::to(back.as_str())
    };
    let token = async move |Form(form): Form<Fields>| {
        let answer = for_tokens.lock().token(&form);
        // Long enough for every racing call to arrive.
        tokio::time::sleep(Duration::from_millis(300)).await;
        answer
    };
    let revoke = async move |Form(form): Form<Fields>| {
        for_revoking
            .lock()
            .grants
            .iter_mut()
            .for_each(|it| it.has_ended |= it.refresh == form["token"]);
    };
    Router::new()
        .route("/.well-known/oauth-authorization-server", get(metadata))
        .route("/register", post(Json(json!({"client_id": "registered", "redirect_uris": []}))))
        .route("/authorize", get(authorize))
        .route("/token", post(token))
        .route("/revoke", post(revoke))
        .fallback(StatusCode::NOT_FOUND)
}

impl Provider {
    pub async fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let guard = move |mut request: Request, next: Next| {
            let mut state = shared.lock();
            let issuer = state.issuer.as_deref().unwrap_or(ISSUER);
            let own = match request.uri().path() {
                "/mcp" => state.check(&mut request),
                "/.well-known/oauth-protected-resource/mcp" => Some(
                    Json(json!({"resource": RESOURCE, "authorization_servers": [issuer]}))
                        .into_response(),
                ),
                _ => Some(StatusCode::NOT_FOUND.into_response()),
            };
            async move {
                match own {
                    Some(response) => response,
                    None => {
                        ([("set-cookie", "account=1")], next.run(request).await).into_response()
                    }
                }
            }
        };
        let mock = Mock::with_front("bank", Era::Legacy, |app| app.layer(from_fn(guard))).await;
        let login = Upstream::serve(
            "login.test",
            Some(server_tls("login.test")),
            authorization_server(&state),
        )
        .await;
        Self { mock, login, state }
    }

    pub fn behind(&self, setup: Setup) -> Setup {
        self.mock.behind(setup).upstream(&self.login)
    }

    /// Signs in at the link, and gives the address that the browser is sent back to.
    pub async fn consent(&self, link: &str, account: &str) -> String {
        let browser = client(&[&authority_pem()]).resolve("login.test", self.login.address);
        let request = browser.build().unwrap().get(link).query(&[("account", account)]);
        request.send().await.unwrap().headers()["location"].to_str().unwrap().into()
    }

    /// Ends every access token, and leaves the grants.
    pub fn expire(&self) {
        self.state.lock().grants.iter_mut().for_each(|grant| grant.access = random_id::<24>());
    }
}
