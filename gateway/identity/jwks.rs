//! An issuer's public keys, fetched when needed and at most once for each cool-down.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use jsonwebtoken::{Header, Validation};
use miette::{IntoDiagnostic, Result, WrapErr, ensure};
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use tokio::time::Instant;
use url::Url;

use super::api::{self, Api};
pub(super) use super::keyring::Format;
use super::keyring::Keyring;
use super::settings::ConfigError;
use super::unidentified;
use crate::model::{Claims, Code, Refusal};
use crate::net::is_secure;

/// Keys are fetched again in the background at this age, so that on a busy gateway no call waits.
const REFRESH_AFTER: Duration = Duration::from_mins(4);
/// Older keys are not used before a fetch was tried, so that a withdrawn one stops working.
const MAX_UNCHECKED: Duration = Duration::from_mins(5);
/// An issuer may be down for this long before its keys are no longer trusted.
const MAX_STALENESS: Duration = Duration::from_hours(24);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum Source {
    Discovery(String),
    Url(Url, Format),
    File(PathBuf, Format),
    /// A Kubernetes API server, which shows its keys only to those who sign in.
    Cluster(Arc<Api>),
}

#[derive(Clone)]
pub(super) struct KeySet(Arc<Shared>);

struct Shared {
    client: reqwest::Client,
    source: Source,
    cooldown: Duration,
    keys: ArcSwapOption<Fetched>,
    /// When the last fetch ended. Held during a fetch, so that callers share one.
    tried: tokio::sync::Mutex<Option<Instant>>,
}

struct Fetched {
    at: Instant,
    ring: Keyring,
    /// When a fetch last ended, well or not.
    checked: parking_lot::Mutex<Instant>,
}

fn secure(text: &str) -> Result<Url, ConfigError> {
    Url::parse(text).ok().filter(is_secure).ok_or_else(|| {
        let remedy = "Use an https:// URL. Plain http:// is accepted only on loopback.";
        ConfigError(format!("keys cannot be fetched safely from {text:?}"), remedy)
    })
}

impl Source {
    pub(super) fn discovery(issuer: &str) -> Result<Self, ConfigError> {
        secure(issuer).map(|_| Self::Discovery(issuer.into()))
    }

    /// A URL, or a file that must be readable now.
    pub(super) fn at(place: &str, format: Format, folder: &Path) -> Result<Self, ConfigError> {
        if place.contains("://") {
            return Ok(Self::Url(secure(place)?, format));
        }
        let path = folder.join(place);
        let read = std::fs::read(&path).into_diagnostic();
        match read.and_then(|bytes| Keyring::parse(&bytes, &format)) {
            Ok(_) => Ok(Self::File(path, format)),
            Err(error) => Err(ConfigError(
                format!("cannot read keys from {}: {error}", path.display()),
                "Name a JSON key set or, for `bundle`, PEM certificates too.",
            )),
        }
    }
}

impl KeySet {
    pub(super) fn new(client: reqwest::Client, source: Source, cooldown: Duration) -> Self {
        let (keys, tried) = Default::default();
        Self(Arc::new(Shared { client, source, cooldown, keys, tried }))
    }

    pub(super) async fn decode(
        &self,
        token: &str,
        header: &Header,
        validation: &Validation,
    ) -> Result<Claims, Refusal> {
        let verdict = self.with_keys(|ring| ring.decode(token, header, validation)).await?;
        verdict.unwrap_or_else(|| Err(unidentified("None of the issuer's keys signed the token.")))
    }

    pub(super) async fn check_chain(&self, chain: &[CertificateDer<'_>]) -> Result<(), Refusal> {
        let verdict = self.with_keys(|ring| ring.check_chain(chain)).await?;
        let reason = "No authority in the trust domain's bundle signed the client certificate.";
        verdict.unwrap_or_else(|| Err(unidentified(reason)))
    }

    pub(super) async fn probe(&self) -> Result<()> {
        self.0.fetch().await.map(drop)
    }

    /// `check` gives `None` if it lacks the key, and is then asked again with fresh keys.
    async fn with_keys<T>(
        &self,
        check: impl Fn(&Keyring) -> Option<T>,
    ) -> Result<Option<T>, Refusal> {
        // A file costs too little to read for a stale copy to be worth using.
        if !matches!(self.0.source, Source::File(..))
            && let Some(known) = self.usable()
            && known.checked.lock().elapsed() < MAX_UNCHECKED
            && let Some(verdict) = check(&known.ring)
        {
            if known.at.elapsed() > REFRESH_AFTER && self.0.tried.try_lock().is_ok() {
                tokio::spawn(self.clone().refresh());
            }
            return Ok(Some(verdict));
        }
        self.clone().refresh().await;
        let reason = "The keys of the credential's issuer cannot be fetched.";
        let known = self.usable().ok_or_else(|| Refusal::new(Code::Unavailable, reason))?;
        Ok(check(&known.ring))
    }

    fn usable(&self) -> Option<Arc<Fetched>> {
        self.0.keys.load_full().filter(|known| known.at.elapsed() < MAX_STALENESS)
    }

    async fn refresh(self) {
        let mut tried = self.0.tried.lock().await;
        if tried.is_some_and(|at| at.elapsed() < self.0.cooldown) {
            return;
        }
        // Set before as well as after, so that a caller who hangs up cannot force more fetches.
        *tried = Some(Instant::now());
        match self.0.fetch().await {
            Ok(ring) => {
                let at = Instant::now();
                self.0.keys.store(Some(Arc::new(Fetched { at, ring, checked: at.into() })));
            }
            Err(error) => {
                tracing::warn!("cannot fetch an issuer's keys: {error:#}");
                self.0.keys.load().iter().for_each(|known| *known.checked.lock() = Instant::now());
            }
        }
        *tried = Some(Instant::now());
    }
}

impl Shared {
    async fn fetch(&self) -> Result<Keyring> {
        match &self.source {
            Source::Discovery(issuer) => {
                let url = self.discover(issuer).await?;
                Keyring::parse(&document(self.client.get(url)).await?, &Format::Jwks)
            }
            Source::Url(url, format) => {
                Keyring::parse(&document(self.client.get(url.clone())).await?, format)
            }
            Source::File(path, format) => {
                let read = tokio::fs::read(path).await.into_diagnostic();
                let ring = read.and_then(|bytes| Keyring::parse(&bytes, format));
                ring.wrap_err_with(|| path.display().to_string())
            }
            Source::Cluster(api) => {
                let request = api.request(http::Method::GET, &["openid", "v1", "jwks"]).await?;
                Keyring::parse(&document(request).await?, &Format::Jwks)
            }
        }
    }

    async fn discover(&self, issuer: &str) -> Result<Url> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
            jwks_uri: Url,
        }
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let found = document(self.client.get(&url)).await?;
        let found: Discovery =
            serde_json::from_slice(&found).into_diagnostic().wrap_err_with(|| url.clone())?;
        ensure!(found.issuer == issuer, "{url} names the issuer {:?}", found.issuer);
        ensure!(is_secure(&found.jwks_uri), "{url} names a jwks_uri that is not https");
        Ok(found.jwks_uri)
    }
}

async fn document(request: reqwest::RequestBuilder) -> Result<Vec<u8>> {
    let sent = request.timeout(FETCH_TIMEOUT).send().await;
    api::body(sent.and_then(reqwest::Response::error_for_status).into_diagnostic()?).await
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test]
    async fn an_idle_gateway_fetches_old_keys_again_before_it_uses_them() {
        static FETCHES: AtomicUsize = AtomicUsize::new(0);
        let answer = async || {
            FETCHES.fetch_add(1, Ordering::SeqCst);
            r#"{"keys":[]}"#
        };
        let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(axum::serve(socket, axum::Router::new().fallback(answer)).into_future());
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let keys = KeySet::new(client, Source::Url(url, Format::Jwks), Duration::ZERO);
        let fetches_before_use =
            async || keys.with_keys(|_| Some(FETCHES.load(Ordering::SeqCst))).await.unwrap();
        assert_eq!([fetches_before_use().await, fetches_before_use().await], [Some(1); 2]);
        tokio::time::pause();
        tokio::time::advance(MAX_UNCHECKED).await;
        tokio::time::resume();
        assert_eq!(fetches_before_use().await, Some(2));
    }
}
