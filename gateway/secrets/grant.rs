//! Asks for an access token by the client credentials grant (RFC 6749, section 4.4).

use std::time::Duration;

use oauth2::basic::{BasicClient, BasicTokenResponse, BasicTokenType};
use oauth2::{
    AccessToken, AuthType, ClientId, ClientSecret, EmptyExtraTokenFields, HttpRequest,
    HttpResponse, RequestTokenError, Scope, TokenResponse, TokenUrl,
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::Value;

use super::config::{ClientAuth, OAuthConfig};
use super::source::MAX_VALUE_LENGTH;

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct ClientCredentials {
    pub id: SecretString,
    pub secret: SecretString,
}

pub struct Grant {
    pub access_token: SecretString,
    pub expires_in: Option<Duration>,
}

/// None of these quotes the answer, which may echo the client's secret.
#[derive(Debug, thiserror::Error)]
pub enum GrantError {
    #[error("no answer from `token_url`: {0}")]
    Unreachable(String),
    #[error("`token_url` answered {0}")]
    Status(http::StatusCode),
    #[error("`token_url` did not answer with an access token")]
    NoToken,
}

/// What real servers send, where `oauth2` takes only what the standard says.
#[derive(Deserialize)]
struct LenientAnswer {
    access_token: AccessToken,
    /// Some servers send it as a string.
    #[serde(default)]
    expires_in: Value,
}

impl From<reqwest::Error> for GrantError {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable(format!("{:#}", miette::Report::from_err(error.without_url())))
    }
}

pub async fn request(
    http: &reqwest::Client,
    config: &OAuthConfig,
    credentials: &ClientCredentials,
) -> Result<Grant, GrantError> {
    let client = BasicClient::new(ClientId::new(credentials.id.expose_secret().into()))
        .set_client_secret(ClientSecret::new(credentials.secret.expose_secret().into()))
        .set_token_uri(TokenUrl::from_url(config.token_url.clone()))
        .set_auth_type(match config.client_auth {
            ClientAuth::Basic => AuthType::BasicAuth,
            ClientAuth::Post => AuthType::RequestBody,
        });
    let mut request =
        client.exchange_client_credentials().add_scopes(config.scope.clone().map(Scope::new));
    if let Some(audience) = &config.audience {
        request = request.add_extra_param("audience", audience);
    }
    let transport = |request| send(http.clone(), request);
    match request.request_async(&transport).await {
        Ok(token) => Ok(Grant {
            access_token: token.access_token().secret().as_str().into(),
            expires_in: token.expires_in(),
        }),
        Err(RequestTokenError::Request(error)) => Err(error),
        Err(_) => Err(GrantError::NoToken),
    }
}

async fn send(http: reqwest::Client, request: HttpRequest) -> Result<HttpResponse, GrantError> {
    let mut request = reqwest::Request::try_from(request)?;
    *request.timeout_mut() = Some(TIMEOUT);
    let mut response = http.execute(request).await?;
    if !response.status().is_success() {
        return Err(GrantError::Status(response.status()));
    }
    let mut body = Vec::new();
    while body.len() <= MAX_VALUE_LENGTH
        && let Some(chunk) = response.chunk().await?
    {
        body.extend(chunk);
    }
    standard_answer(&body).map(HttpResponse::new).map_err(|_| GrantError::NoToken)
}

/// Rewrites an answer as the standard has it, with nothing but the token and its lifetime.
fn standard_answer(body: &[u8]) -> serde_json::Result<Vec<u8>> {
    let LenientAnswer { access_token, expires_in } = serde_json::from_slice(body)?;
    let seconds = expires_in.as_u64().or_else(|| expires_in.as_str()?.parse().ok());
    let mut answer =
        BasicTokenResponse::new(access_token, BasicTokenType::Bearer, EmptyExtraTokenFields {});
    answer.set_expires_in(seconds.map(Duration::from_secs).as_ref());
    serde_json::to_vec(&answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_that_bend_the_standard_are_understood() {
        for (body, seconds) in [
            (r#"{"access_token":"t","token_type":"Bearer","expires_in":60}"#, Some(60)),
            (r#"{"access_token":"t","expires_in":"60","scope":["a","b"]}"#, Some(60)),
            (r#"{"access_token":"t","token_type":null,"expires_in":"soon"}"#, None),
            (r#"{"access_token":"t"}"#, None),
        ] {
            let standard = standard_answer(body.as_bytes()).unwrap();
            let token: BasicTokenResponse = serde_json::from_slice(&standard).unwrap();
            assert_eq!(token.access_token().secret(), "t");
            assert_eq!(token.expires_in(), seconds.map(Duration::from_secs), "{body}");
        }
        assert!(standard_answer(br#"{"error":"invalid_client"}"#).is_err());
    }
}
