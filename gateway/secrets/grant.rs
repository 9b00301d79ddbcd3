//! Requests to an OAuth token endpoint (RFC 6749), and its answers as real servers give them.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Request, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use super::source::MAX_VALUE_LENGTH;

const TIMEOUT: Duration = Duration::from_secs(20);
/// More than servers take in a header. Each token is searched for in all traffic.
pub const LONGEST_TOKEN: usize = 16 << 10;

/// RFC 6749's and RFC 8707's. Other words might echo a secret.
const ERRORS: [&str; 7] = [
    "invalid_client",
    "invalid_grant",
    "invalid_request",
    "invalid_scope",
    "invalid_target",
    "unauthorized_client",
    "unsupported_grant_type",
];

/// How a client says who it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Client {
    pub id: String,
    pub secret: Option<String>,
    pub auth: ClientAuth,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuth {
    #[default]
    Basic,
    Post,
}

pub struct Grant {
    pub access_token: String,
    pub refresh_token: Option<String>,
    pub expires_in: Option<Duration>,
    pub scope: Option<String>,
}

/// None of these quotes the answer, which may echo the client's secret.
#[derive(Debug, thiserror::Error)]
pub enum GrantError {
    #[error("no answer from the token endpoint: {0}")]
    Unreachable(String),
    #[error("the token endpoint answered {0}")]
    Status(StatusCode),
    #[error("the token endpoint answered {0}")]
    Refused(&'static str),
    #[error("the token endpoint did not answer with an access token")]
    NoToken,
    #[error("the token endpoint gave a token of more than 16 KiB")]
    TooLong,
}

impl From<reqwest::Error> for GrantError {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable(format!("{:#}", miette::Report::from_err(error.without_url())))
    }
}

impl Client {
    /// What goes in a Basic header. Both halves are form-encoded first.
    pub fn basic(&self) -> Option<String> {
        let encoded =
            |half: &str| form_urlencoded::byte_serialize(half.as_bytes()).collect::<String>();
        Some(BASE64_STANDARD.encode(format!(
            "{}:{}",
            encoded(&self.id),
            encoded(self.secret.as_ref()?)
        )))
    }

    /// All of it that an upstream must never be seen to echo.
    pub fn secrets(&self) -> impl Iterator<Item = String> {
        self.secret
            .clone()
            .into_iter()
            .chain(self.basic().map(|it| it.trim_end_matches('=').into()))
    }

    pub fn request(
        &self,
        url: &Url,
        fields: &[(&str, &str)],
    ) -> Result<Request<Vec<u8>>, GrantError> {
        request(Some(self), url, fields)
    }
}

/// Fields with no value are left out. Some grants need no client.
pub fn request(
    client: Option<&Client>,
    url: &Url,
    fields: &[(&str, &str)],
) -> Result<Request<Vec<u8>>, GrantError> {
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.extend_pairs(fields.iter().filter(|(_, value)| !value.is_empty()));
    let mut request = Request::post(url.as_str())
        .header(ACCEPT, "application/json")
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
    match client.map(|it| (it, it.auth, it.basic())) {
        Some((_, ClientAuth::Basic, Some(pair))) => {
            request = request.header(AUTHORIZATION, format!("Basic {pair}"))
        }
        Some((client, ..)) => {
            form.append_pair("client_id", &client.id);
            form.extend_pairs(client.secret.iter().map(|secret| ("client_secret", secret)));
        }
        None => {}
    }
    request
        .body(form.finish().into_bytes())
        .map_err(|error| GrantError::Unreachable(error.to_string()))
}

/// Reads little more than `limit` bytes of the answer.
async fn send(
    http: &reqwest::Client,
    mut request: reqwest::Request,
    limit: usize,
) -> Result<Response<Vec<u8>>, GrantError> {
    *request.timeout_mut() = Some(TIMEOUT);
    let mut sent = http.execute(request).await?;
    let mut response = Response::new(Vec::new());
    *response.status_mut() = sent.status();
    while response.body().len() <= limit
        && let Some(chunk) = sent.chunk().await?
    {
        response.body_mut().extend(chunk);
    }
    Ok(response)
}

/// For a token endpoint with a format of its own.
pub(super) async fn successful_body(
    request: reqwest::RequestBuilder,
) -> Result<Vec<u8>, GrantError> {
    // GitHub describes each repository that a token is for.
    const MAX_BYTES: usize = 8 << 20;
    let (http, request) = request.build_split();
    let response = send(&http, request?, MAX_BYTES).await?;
    match response.status() {
        status if status.is_success() => Ok(response.into_body()),
        status => Err(GrantError::Status(status)),
    }
}

impl Grant {
    pub fn read(response: &Response<Vec<u8>>) -> Result<Self, GrantError> {
        let answer: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let text = |name| answer.get(name)?.as_str().filter(|it| !it.is_empty()).map(str::to_owned);
        let status = response.status();
        // GitHub and Slack give their errors with a 200.
        let error = ERRORS.into_iter().find(|known| text("error").as_deref() == Some(known));
        let is_too_long = |name| text(name).is_some_and(|it| it.len() > LONGEST_TOKEN);
        if is_too_long("access_token") || is_too_long("refresh_token") {
            return Err(GrantError::TooLong);
        }
        match (text("access_token"), error) {
            (Some(access_token), _) if status.is_success() => {
                let seconds = answer.get("expires_in").and_then(Value::as_f64);
                let seconds = seconds.or_else(|| text("expires_in")?.parse().ok());
                Ok(Self {
                    access_token,
                    refresh_token: text("refresh_token"),
                    expires_in: seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()),
                    scope: text("scope"),
                })
            }
            (_, Some(error)) if !status.is_server_error() => Err(GrantError::Refused(error)),
            _ if status.is_success() => Err(GrantError::NoToken),
            _ => Err(GrantError::Status(status)),
        }
    }

    /// Asks an endpoint that the operator has named.
    pub async fn ask(
        http: &reqwest::Client,
        request: Request<Vec<u8>>,
    ) -> Result<Self, GrantError> {
        Self::read(&send(http, request.try_into()?, MAX_VALUE_LENGTH).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: &str) -> Result<Grant, GrantError> {
        Grant::read(&Response::new(body.into()))
    }

    #[test]
    fn answers_that_bend_the_standard_are_understood() {
        for (body, seconds) in [
            (r#"{"access_token":"t","token_type":"Bearer","expires_in":60}"#, Some(60)),
            (r#"{"access_token":"t","expires_in":"60","scope":["a","b"]}"#, Some(60)),
            (r#"{"access_token":"t","token_type":null,"expires_in":"soon"}"#, None),
            (r#"{"access_token":"t"}"#, None),
        ] {
            let grant = read(body).unwrap();
            assert_eq!(grant.access_token, "t");
            assert_eq!(grant.expires_in, seconds.map(Duration::from_secs), "{body}");
        }
    }

    #[test]
    fn a_huge_token_is_refused() {
        let body = format!(r#"{{"access_token":"t","refresh_token":"{}"}}"#, "a".repeat(17 << 10));
        assert!(matches!(read(&body), Err(GrantError::TooLong)));
    }

    #[test]
    fn an_error_is_named_only_in_the_standards_words() {
        assert!(matches!(
            read(r#"{"error":"invalid_client"}"#),
            Err(GrantError::Refused("invalid_client"))
        ));
        assert!(matches!(read(r#"{"error":"s3cret is wrong"}"#), Err(GrantError::NoToken)));
    }
}
