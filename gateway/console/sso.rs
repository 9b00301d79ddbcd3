//! Single sign-on: OpenID Connect's code flow with PKCE.
//!
//! What a sign-in must remember lies in a sealed cookie, so any replica can finish it.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use axum::routing::get;
use axum_extra::extract::CookieJar;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures::future::BoxFuture;
use jiff::Timestamp;
use miette::{IntoDiagnostic, Report, Result, WrapErr, ensure, miette};
use openidconnect::core::{CoreAuthenticationFlow, CoreClient, CoreProviderMetadata};
use openidconnect::{
    AsyncHttpClient, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet,
    EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IssuerUrl, Nonce, OAuth2TokenResponse,
    PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope, TokenResponse,
};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use super::App;
use super::config::Sso;
use super::page::{Page, Problem};
use super::{sign_in, sso_claims};
use crate::base::config::ConfigFile;
use crate::base::text;
use crate::identity::find_claim;
use crate::model::{Claims, Entry};
use crate::net::is_secure;

const COOKIE: &str = "tollhouse-sso";
const ATTEMPT_LIFETIME: Duration = Duration::from_secs(600);
const TIMEOUT: Duration = Duration::from_secs(15);

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

pub fn routes() -> Router<App> {
    Router::new().route("/sso/start", get(start)).route("/sso/callback", get(callback))
}

pub struct Provider {
    config: Sso,
    issuer: IssuerUrl,
    secret: Option<ClientSecret>,
    callback: RedirectUrl,
    http: reqwest::Client,
}

#[derive(Serialize, Deserialize)]
struct Attempt {
    state: CsrfToken,
    nonce: Nonce,
    verifier: PkceCodeVerifier,
    next: String,
    began: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Params {
    next: String,
    state: String,
    code: String,
    error: Option<String>,
    /// Whether the provider is to ask who it is again.
    switch: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("the provider names an endpoint that is not https")]
    Insecure,
    #[error(transparent)]
    Failed(#[from] reqwest::Error),
}

impl Provider {
    pub fn new(
        section: &super::Config,
        config: &ConfigFile,
        console: &str,
        http: &reqwest::Client,
    ) -> Result<Option<Self>> {
        let Some(spanned) = &section.sso else { return Ok(None) };
        let sso = spanned.get_ref();
        let issuer = IssuerUrl::new(sso.issuer.clone()).ok().filter(|url| is_secure(url.url()));
        let issuer = issuer.ok_or_else(|| {
            let remedy =
                "Write it as the provider does. Plain http:// is accepted only on loopback.";
            config.error(spanned.span(), "the issuer is not an https:// URL", remedy)
        })?;
        if sso.roles.values().all(Vec::is_empty) {
            let remedy = "Name the provider's groups, as in roles.approver = [\"support\"].";
            return Err(config.error(spanned.span(), "nobody would get a role", remedy));
        }
        let secret = sso.client_secret.as_ref().map(|secret| config.expand(secret)).transpose()?;
        Ok(Some(Self {
            config: sso.clone(),
            issuer,
            secret: secret.map(|secret| ClientSecret::new(secret.expose_secret().into())),
            callback: RedirectUrl::new(format!("{console}/sso/callback")).into_diagnostic()?,
            http: http.clone(),
        }))
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut request = reqwest::Request::try_from(request)?;
        if !is_secure(request.url()) {
            return Err(HttpError::Insecure);
        }
        *request.timeout_mut() = Some(TIMEOUT);
        let response = self.http.execute(request).await?;
        let status = response.status();
        let headers = response.headers().clone();
        let mut answer = HttpResponse::new(response.bytes().await?.into());
        *answer.status_mut() = status;
        *answer.headers_mut() = headers;
        Ok(answer)
    }

    /// Asks afresh each time, so that the provider may rotate its keys.
    async fn client(&self) -> Result<Client> {
        let found = CoreProviderMetadata::discover_async(self.issuer.clone(), self).await;
        let found = found.into_diagnostic().wrap_err("discovery failed")?;
        let id = ClientId::new(self.config.client_id.clone());
        let client = CoreClient::from_provider_metadata(found, id, self.secret.clone());
        Ok(client.set_redirect_uri(self.callback.clone()))
    }

    /// Trades the code for verified claims.
    async fn claims(&self, code: String, attempt: Attempt) -> Result<Claims> {
        let client = self.client().await?;
        let exchange = client.exchange_code(AuthorizationCode::new(code)).into_diagnostic()?;
        let tokens = exchange.set_pkce_verifier(attempt.verifier).request_async(self).await;
        let tokens = tokens.into_diagnostic()?;
        let token = tokens.id_token().ok_or_else(|| miette!("the provider sent no ID token"))?;
        let verifier = client.id_token_verifier().set_other_audience_verifier_fn(|_| true);
        let verified = token.claims(&verifier, &attempt.nonce).into_diagnostic()?;
        // Some providers add audiences, and then say whom the token was issued to.
        let is_ours = verified.authorized_party().is_some_and(|it| **it == self.config.client_id);
        ensure!(
            verified.audiences().len() == 1 || is_ours,
            "the ID token has other audiences, and its `azp` is not this client"
        );
        // The library's typed claims leave out those that the config names.
        let token = token.to_string();
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap_or_default());
        let claims: Claims =
            serde_json::from_slice(&payload.into_diagnostic()?).into_diagnostic()?;
        let is_whole = [&self.config.name_claim, &self.config.groups_claim]
            .iter()
            .all(|it| find_claim(&claims, it).is_some());
        let is_whole = is_whole
            && (claims.contains_key("email_verified")
                || !sso_claims::reads_addresses(&self.config));
        let url = client.user_info_url().map(|url| url.url()).filter(|url| is_secure(url));
        match url {
            Some(url) if !is_whole => {
                let request =
                    self.http.get(url.clone()).bearer_auth(tokens.access_token().secret());
                let more = async {
                    request.timeout(TIMEOUT).send().await?.error_for_status()?.json().await
                };
                let more: Claims = more.await.into_diagnostic().wrap_err("UserInfo failed")?;
                ensure!(more.get("sub") == claims.get("sub"), "UserInfo is about someone else");
                Ok(sso_claims::merged(claims, more))
            }
            _ => Ok(claims),
        }
    }
}

impl<'c> AsyncHttpClient<'c> for Provider {
    type Error = HttpError;
    type Future = BoxFuture<'c, Result<HttpResponse, HttpError>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(self.send(request))
    }
}

fn provider(app: &App, peer: SocketAddr) -> Result<&Provider, Problem> {
    app.throttle.visit(peer)?;
    app.sso.as_ref().ok_or_else(|| Problem::not_found("Single sign-on is not set up here."))
}

/// Anyone can see this page, so the cause goes only to the operator.
fn failed(error: Report) -> Problem {
    tracing::warn!("single sign-on failed: {}", text::line(&format!("{error:#}")));
    let advice = "Single sign-on failed. Try again; the gateway's own output says why.";
    Problem::new(StatusCode::BAD_GATEWAY, advice)
}

async fn start(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Query(Params { next, switch, .. }): Query<Params>,
) -> Page {
    let provider = provider(&app, peer)?;
    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let client = provider.client().await.map_err(failed)?;
    let flow = CoreAuthenticationFlow::AuthorizationCode;
    let (mut url, state, nonce) = client
        .authorize_url(flow, CsrfToken::new_random, Nonce::new_random)
        .add_scopes(provider.config.scopes.iter().cloned().map(Scope::new))
        .set_pkce_challenge(challenge)
        .url();
    if switch {
        url.query_pairs_mut().append_pair("prompt", "login");
    }
    let name = cookie_for(state.secret());
    let attempt = Attempt { state, nonce, verifier, next, began: Timestamp::now() };
    let attempt = serde_json::to_vec(&attempt).into_diagnostic()?;
    let sealed = app.services.state.keys.root().wrap(COOKIE, &attempt).into_diagnostic()?;
    let cookie = app.cookie(&name, BASE64_URL_SAFE_NO_PAD.encode(sealed), ATTEMPT_LIFETIME);
    Ok((cookie, Redirect::to(url.as_str())).into_response())
}

/// One for each attempt, since several tabs may sign in at once.
fn cookie_for(state: &str) -> String {
    format!("{COOKIE}-{:.12}", blake3::hash(state.as_bytes()).to_string())
}

fn attempt(app: &App, jar: &CookieJar, state: &str) -> Option<Attempt> {
    let sealed = BASE64_URL_SAFE_NO_PAD
        .decode(jar.get(&app.cookie_name(&cookie_for(state)))?.value())
        .ok()?;
    let opened = app.services.state.keys.root().unwrap(COOKIE, sealed).ok()?;
    let attempt: Attempt = serde_json::from_slice(opened.expose_secret()).ok()?;
    let is_fresh = Timestamp::now().duration_since(attempt.began).unsigned_abs() < ATTEMPT_LIFETIME;
    let ours = attempt.state.secret().as_bytes();
    let is_ours = aws_lc_rs::constant_time::verify_slices_are_equal(ours, state.as_bytes()).is_ok();
    (is_fresh && is_ours).then_some(attempt)
}

async fn callback(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    jar: CookieJar,
    Query(params): Query<Params>,
) -> Page {
    let provider = provider(&app, peer)?;
    let attempt = attempt(&app, &jar, &params.state).ok_or_else(|| {
        let advice = "This sign-in took too long, or began elsewhere. Start again at";
        Problem::bad_request(format!("{advice} {}", app.url))
    })?;
    let spent = app.cookie(&cookie_for(&params.state), String::new(), Duration::ZERO);
    let next = attempt.next.clone();
    let mut who = None;
    let session = async {
        if let Some(error) = params.error {
            let error = text::shorten(&error, 100);
            return Err(Problem::forbidden(format!("The provider did not sign you in: {error}")));
        }
        let claims = provider.claims(params.code, attempt).await.map_err(failed)?;
        let named = find_claim(&claims, &provider.config.name_claim).or(claims.get("sub"));
        who = named.and_then(|it| it.as_str()).map(|it| text::shorten(it, 254).into_owned());
        let identity = sso_claims::identity(&provider.config, &claims)?;
        Ok(app.people.sign_in_sso(identity, app.session_length()).await?)
    };
    match session.await {
        Ok(session) => Ok((spent, app.redirect_signed_in(session, &next)).into_response()),
        Err(problem) => {
            let who = who.map(|name| format!(" as {name}")).unwrap_or_default();
            let target = format!("single sign-on{who}: {}", problem.detail);
            let entry = Entry::admin("sign_in_failed", None, Some(&text::line(&target)));
            app.services.log.append(entry).await?;
            Ok((spent, sign_in::sso_refused(&app, next, &problem)?).into_response())
        }
    }
}
