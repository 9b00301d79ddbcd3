//! Where the sidecar gets the token that it attaches.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderValue;
use miette::{IntoDiagnostic, Result, miette};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::Url;

/// A token of GitHub Actions lasts five minutes.
const RENEW_AFTER: Duration = Duration::from_mins(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

pub enum TokenSource {
    /// It lies in memory, so reading it each time costs less than knowing when it changed.
    File(PathBuf),
    GithubActions(Box<ActionsTokens>),
}

pub struct ActionsTokens {
    client: reqwest::Client,
    url: Url,
    request_token: String,
    last: Mutex<Option<(Instant, String)>>,
}

impl TokenSource {
    /// The tokens of the job that this process runs in.
    pub fn github_actions(audience: &str) -> Result<Self> {
        let variable = |name| {
            std::env::var(name).map_err(|_| {
                miette!(
                    help = "Give the job `permissions: {{ id-token: write }}`.",
                    "{name} is unset"
                )
            })
        };
        let mut url: Url = variable("ACTIONS_ID_TOKEN_REQUEST_URL")?.parse().into_diagnostic()?;
        url.query_pairs_mut().append_pair("audience", audience);
        Ok(Self::GithubActions(Box::new(ActionsTokens {
            client: reqwest::Client::builder().timeout(FETCH_TIMEOUT).build().into_diagnostic()?,
            url,
            request_token: variable("ACTIONS_ID_TOKEN_REQUEST_TOKEN")?,
            last: Mutex::default(),
        })))
    }

    pub(super) async fn bearer(&self) -> Result<HeaderValue> {
        let token = match self {
            Self::File(path) => std::fs::read_to_string(path).and_then(bearer).map_err(|error| {
                miette!(
                    help = "Mount a projected service-account token there, or name one with --token.",
                    "cannot read a token from {}: {error}",
                    path.display()
                )
            })?,
            Self::GithubActions(tokens) => (tokens.current().await.and_then(bearer))
                .map_err(|error| miette!("cannot get a token from GitHub Actions: {error}"))?,
        };
        Ok(token)
    }
}

impl ActionsTokens {
    async fn current(&self) -> io::Result<String> {
        let mut last = self.last.lock().await;
        if let Some((_, token)) = last.as_ref().filter(|(at, _)| at.elapsed() < RENEW_AFTER) {
            return Ok(token.clone());
        }
        let token = self.fetch().await.map_err(|error| io::Error::other(error.without_url()))?;
        *last = Some((Instant::now(), token.clone()));
        Ok(token)
    }

    async fn fetch(&self) -> reqwest::Result<String> {
        #[derive(Deserialize)]
        struct Answer {
            value: String,
        }
        let request = self.client.get(self.url.clone()).bearer_auth(&self.request_token);
        Ok(request.send().await?.error_for_status()?.json::<Answer>().await?.value)
    }
}

fn bearer(token: String) -> io::Result<HeaderValue> {
    match token.trim_start_matches('\u{feff}').trim() {
        "" => Err(io::Error::other("it is empty")),
        token => format!("Bearer {token}").try_into().map_err(io::Error::other),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test]
    async fn a_jobs_token_is_renewed_before_it_expires() {
        static ISSUED: AtomicUsize = AtomicUsize::new(0);
        let answer = async |headers: http::HeaderMap| {
            assert_eq!(headers["authorization"], "Bearer request");
            format!(r#"{{"value":"t{}"}}"#, ISSUED.fetch_add(1, Ordering::SeqCst))
        };
        let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(axum::serve(socket, axum::Router::new().fallback(answer)).into_future());
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let tokens =
            ActionsTokens { client, url, request_token: "request".into(), last: Mutex::default() };
        assert_eq!([tokens.current().await.unwrap(), tokens.current().await.unwrap()], ["t0"; 2]);
        tokio::time::pause();
        tokio::time::advance(Duration::from_mins(4)).await;
        tokio::time::resume();
        assert_eq!(tokens.current().await.unwrap(), "t1");
    }
}
