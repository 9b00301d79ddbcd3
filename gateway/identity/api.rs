//! Asking a platform's control plane about an actor, and briefly remembering the answer.

use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use miette::{IntoDiagnostic, Report, Result, WrapErr, ensure, miette};
use url::Url;

use super::settings::{ConfigError, IssuerConfig};
use crate::base::config::Period;
use crate::model::{Code, Refusal};

/// Substrate's tunnel gives up on a CONNECT after 10 s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
/// The files rotate, so they are read again at this age.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough to absorb a flood, and short enough not to delay a new claim or a resume.
const REFUSAL_TTL: Duration = Duration::from_millis(250);
/// Kubernetes stores objects of up to 1.5 MiB.
const MAX_BODY_BYTES: usize = 4 << 20;

pub(super) struct Api {
    url: Url,
    files: Files,
    current: tokio::sync::Mutex<Current>,
}

pub(super) struct Files {
    pub ca: PathBuf,
    pub token: Option<PathBuf>,
    /// Together they hold a client's key and chain, in PEM.
    pub identity: Vec<PathBuf>,
}

struct Current {
    read: Instant,
    content: Content,
    client: reqwest::Client,
}

#[derive(PartialEq)]
struct Content {
    ca: String,
    token: Option<String>,
    identity: Vec<String>,
}

fn read(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path);
    let text = text.map_err(|error| miette!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}

impl Files {
    fn read(&self) -> Result<Content> {
        Ok(Content {
            ca: read(&self.ca)?,
            token: self.token.as_deref().map(read).transpose()?,
            identity: self.identity.iter().map(|path| read(path)).collect::<Result<_>>()?,
        })
    }

    fn open(&self, content: Content) -> Result<Current> {
        let roots = reqwest::Certificate::from_pem_bundle(content.ca.as_bytes());
        let roots = roots.ok().filter(|roots| !roots.is_empty());
        let roots = roots.ok_or_else(|| miette!("{} holds no certificate", self.ca.display()))?;
        let mut client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only(roots)
            .redirect(reqwest::redirect::Policy::none())
            .timeout(REQUEST_TIMEOUT);
        if !content.identity.is_empty() {
            let identity = reqwest::Identity::from_pem(content.identity.join("\n").as_bytes());
            let wrong = "`api_certificate` and `api_key` do not hold a certificate and its key";
            client = client.identity(identity.into_diagnostic().wrap_err(wrong)?);
        }
        Ok(Current { read: Instant::now(), client: client.build().into_diagnostic()?, content })
    }
}

impl Api {
    pub(super) fn new(
        settings: &IssuerConfig,
        default_url: &str,
        files: Files,
    ) -> Result<Self, ConfigError> {
        let url = settings.api.clone().or_else(|| default_url.parse().ok());
        let Some(url) = url.filter(|url| url.scheme() == "https") else {
            return Err(ConfigError("`api` is not an https:// URL".into(), "Change it to one."));
        };
        let current = files.read().and_then(|content| files.open(content)).map_err(|error| {
            let remedy = "Name the files by which the gateway calls the control plane in the \
                          `api_…` keys. docs/identity.md lists them.";
            ConfigError(format!("{error:#}"), remedy)
        })?;
        Ok(Self { url, files, current: current.into() })
    }

    pub(super) async fn request(
        &self,
        method: http::Method,
        path: &[&str],
    ) -> Result<reqwest::RequestBuilder> {
        let mut current = self.current.lock().await;
        if current.read.elapsed() > RELOAD_INTERVAL {
            let content = self.files.read()?;
            if content != current.content {
                *current = self.files.open(content)?;
            }
            current.read = Instant::now();
        }
        let mut url = self.url.clone();
        let no_path = |()| miette!("{} takes no path", self.url);
        url.path_segments_mut().map_err(no_path)?.pop_if_empty().extend(path);
        let request = current.client.request(method, url);
        Ok(match &current.content.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        })
    }
}

pub(super) async fn body(mut response: reqwest::Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.into_diagnostic()? {
        body.extend(chunk);
        ensure!(body.len() <= MAX_BODY_BYTES, "{} is larger than 4 MiB", response.url());
    }
    Ok(body)
}

/// The cause goes to the operator. The agent learns only that it could not be checked.
pub(super) fn control_plane_failed(error: Report) -> Refusal {
    tracing::warn!("cannot ask the control plane about an actor: {error:#}");
    Refusal::new(Code::Unavailable, "The control plane could not be asked about this actor.")
}

/// The control plane's recent answers. Callers that ask together share one request.
pub(super) struct AnswerCache<K>(moka::future::Cache<K, Answer>);

type Answer = Result<String, Refusal>;

struct AnswerExpiry(Duration);

impl<K> moka::Expiry<K, Answer> for AnswerExpiry {
    fn expire_after_create(&self, _: &K, answer: &Answer, _: Instant) -> Option<Duration> {
        Some(if answer.is_ok() { self.0 } else { self.0.min(REFUSAL_TTL) })
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> AnswerCache<K> {
    pub(super) fn new(settings: &IssuerConfig) -> Self {
        let lifetimes = AnswerExpiry(settings.recheck.unwrap_or(Period::seconds(5)).0);
        Self(moka::future::Cache::builder().max_capacity(100_000).expire_after(lifetimes).build())
    }

    pub(super) async fn get(&self, key: &K, fetch: impl Future<Output = Answer>) -> Answer {
        self.0.get_with_by_ref(key, fetch).await
    }
}
