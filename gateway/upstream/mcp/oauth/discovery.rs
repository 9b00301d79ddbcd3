//! Finds a server's authorization server. Every URL on the way is that server's choice.

use std::sync::Arc;

use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Request, Response};
use miette::{IntoDiagnostic, Report, Result, WrapErr, miette};
use parking_lot::Mutex;
use rmcp::transport::auth::{
    AuthorizationManager, AuthorizationMetadata, OAuthHttpClient, OAuthHttpClientFuture,
    OAuthHttpRequest,
};
use secrecy::ExposeSecret;
use serde_json::Value;
use url::Url;

use super::OAuth;
use super::storage::Provider;
use crate::base::config::Template;
use crate::model::{Code, Refusal};
use crate::pipeline::Clearance;
use crate::secrets::grant::{Client, ClientAuth, Grant, GrantError};

/// Many servers let anyone through the handshake, so this is what draws their challenge.
const PROBE: &str = r#"{"jsonrpc":"2.0","id":0,"method":"tools/list"}"#;

/// The library's only way out.
struct Guarded {
    oauth: Arc<OAuth>,
    clearance: Clearance,
    /// The library passes over a URL that fails, and the operator must hear why it did.
    blocked: Mutex<Option<String>>,
}

pub struct Discovered {
    pub manager: AuthorizationManager,
    pub metadata: AuthorizationMetadata,
    /// Otherwise the endpoints are the defaults of version 2025-03-26.
    pub is_published: bool,
}

impl OAuthHttpClient for Guarded {
    fn execute(&self, asked: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async move {
            self.oauth.send(self.clearance, asked.request).await.map_err(|refusal| {
                if refusal.code == Code::Blocked {
                    self.blocked.lock().get_or_insert(refusal.reason.clone());
                }
                refusal.reason.clone().into()
            })
        })
    }
}

impl OAuth {
    /// The origins that the operator wrote.
    pub(super) fn named_origins(&self) -> Vec<url::Origin> {
        let issuer = self.config.issuer.as_deref().and_then(|issuer| Url::parse(issuer).ok());
        let idp = self.config.idp.as_ref().map(|idp| &idp.token_url);
        [&self.url].into_iter().chain(&issuer).chain(idp).map(Url::origin).collect()
    }

    pub(super) async fn send(
        &self,
        clearance: Clearance,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Vec<u8>>, Refusal> {
        self.runtime.upstreams.ask_discovered(clearance, &self.named_origins(), request).await
    }

    pub(super) async fn ask_for_token(
        &self,
        clearance: Clearance,
        client: &Client,
        url: &Url,
        fields: &[(&str, &str)],
    ) -> Result<Grant, GrantError> {
        let sent = self.send(clearance, client.request(url, fields)?).await;
        Grant::read(&sent.map_err(|refusal| GrantError::Unreachable(refusal.reason.clone()))?)
    }

    pub(super) async fn discover(self: &Arc<Self>, clearance: Clearance) -> Result<Discovered> {
        let mut probe = Request::post(self.url.as_str())
            .header(ACCEPT, "application/json, text/event-stream")
            .header(CONTENT_TYPE, "application/json")
            .body(PROBE.into())
            .into_diagnostic()?;
        probe.headers_mut().extend(self.headers.clone());
        let answer =
            self.send(clearance, probe).await.map_err(|refusal| miette!("{}", refusal.reason))?;
        let challenges = answer.headers().get_all(WWW_AUTHENTICATE).iter();
        let challenge = Vec::from_iter(challenges.filter_map(|it| it.to_str().ok())).join(", ");

        let http = Arc::new(Guarded { oauth: self.clone(), clearance, blocked: Mutex::default() });
        let manager =
            AuthorizationManager::new_with_oauth_http_client(self.url.clone(), http.clone());
        let mut manager = manager.await.into_diagnostic()?;
        // The specification wants `iss` only from a server that says it sends one.
        manager.set_allow_missing_response_issuer(true);
        if let Some(issuer) = &self.config.issuer {
            manager.set_expected_issuer(issuer).into_diagnostic()?;
        }
        let challenge = Some(&*challenge).filter(|it| !it.is_empty());
        let found = manager.resolve_metadata_from_challenge(challenge).await.into_diagnostic();
        let is_published = found.as_ref().is_ok_and(|found| found.source.is_discovered());
        if let Some(why) = http.blocked.lock().take().filter(|_| !is_published) {
            let help = "If you trust that authorization server, name it as `oauth.issuer`.";
            return Err(miette!(help = help, "the network guard stopped its discovery. {why}"));
        }
        let metadata = found.wrap_err("its authorization server cannot be found")?.metadata;
        manager.set_metadata(metadata.clone());
        Ok(Discovered { manager, metadata, is_published })
    }

    pub(super) fn expand(&self, template: Option<&Template>) -> Result<Option<String>> {
        let folder = self.runtime.sandbox.file.folder();
        let expanded = template.map(|it| crate::secrets::expand(it, folder)).transpose();
        Ok(expanded.map_err(Report::msg)?.map(|it| it.text.expose_secret().to_owned()))
    }
}

impl Discovered {
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.metadata.additional_fields.get(name)
    }

    pub fn provider(
        &self,
        id: String,
        secret: Option<String>,
        resource: String,
    ) -> Result<Provider> {
        let methods = self.field("token_endpoint_auth_methods_supported").and_then(Value::as_array);
        let lists = |method: &str| methods.is_some_and(|all| all.iter().any(|it| it == method));
        let (has_basic, has_post) = (lists("client_secret_basic"), lists("client_secret_post"));
        let auth = if has_post && !has_basic { ClientAuth::Post } else { ClientAuth::Basic };
        let secret = secret.filter(|_| has_basic || has_post || !lists("none"));
        Ok(Provider {
            issuer: self.metadata.issuer.clone(),
            token_url: self
                .metadata
                .token_endpoint
                .parse()
                .into_diagnostic()
                .wrap_err("its token endpoint is no URL")?,
            revocation_url: self
                .field("revocation_endpoint")
                .and_then(|it| it.as_str()?.parse().ok()),
            resource,
            client: Client { id, secret, auth },
        })
    }
}
