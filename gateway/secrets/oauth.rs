//! Keeps an OAuth access token, and renews it before it expires.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use super::config::OAuthConfig;
use super::grant::{Client, Grant};
use super::source::{Expanded, SecretHeader, expand};
use super::vault::{Owner, Vault};

/// After a failure or a rejected token, the server is left alone for this long.
const RETRY_DELAY: Duration = Duration::from_secs(1);
const DEFAULT_LIFETIME: Duration = Duration::from_mins(5);
/// However long it lasts, a token that was revoked is replaced by then.
const MAX_LIFETIME: Duration = Duration::from_hours(1);

pub struct OAuth {
    config: OAuthConfig,
    client: reqwest::Client,
    folder: PathBuf,
    index: usize,
    vault: Arc<Vault>,
    state: parking_lot::Mutex<State>,
    /// Held while a token is fetched, so that many calls make one request.
    fetching: tokio::sync::Mutex<()>,
}

struct State {
    token: Option<(HeaderValue, Instant)>,
    last_fetch: Instant,
    next_fetch: Instant,
    failure: String,
}

impl OAuth {
    pub fn new(
        config: &OAuthConfig,
        client: reqwest::Client,
        folder: &Path,
        index: usize,
        vault: Arc<Vault>,
    ) -> Result<Self, String> {
        let now = Instant::now();
        let failure = "its access token has expired".into();
        let oauth = Self {
            config: config.clone(),
            client,
            folder: folder.into(),
            index,
            vault,
            state: State { token: None, last_fetch: now, next_fetch: now, failure }.into(),
            fetching: ().into(),
        };
        oauth.read_client()?;
        Ok(oauth)
    }

    pub async fn value(&self) -> Result<HeaderValue, String> {
        // While one call renews a token that still works, the others go on with it.
        let _fetching = match (self.fetching.try_lock(), self.current()) {
            (Ok(guard), _) => guard,
            (Err(_), Ok(value)) => return Ok(value),
            (Err(_), Err(_)) => self.fetching.lock().await,
        };
        let started = Instant::now();
        if started < self.state.lock().next_fetch {
            return self.current();
        }
        let fetched = self.fetch().await;
        let mut state = self.state.lock();
        state.last_fetch = Instant::now();
        match fetched {
            Ok((value, lifetime)) => {
                state.token = Some((value.clone(), started + lifetime));
                state.next_fetch = started + lifetime * 4 / 5;
                Ok(value)
            }
            Err(failure) => {
                state.failure = failure;
                state.next_fetch = state.last_fetch + RETRY_DELAY;
                drop(state);
                self.current()
            }
        }
    }

    /// A token that could not be renewed serves until it expires.
    fn current(&self) -> Result<HeaderValue, String> {
        let state = self.state.lock();
        match &state.token {
            Some((value, expires)) if Instant::now() < *expires => Ok(value.clone()),
            _ => Err(state.failure.clone()),
        }
    }

    pub fn renew_soon(&self) {
        let mut state = self.state.lock();
        state.next_fetch = state.next_fetch.min(state.last_fetch + RETRY_DELAY);
    }

    fn read_client(&self) -> Result<Client, String> {
        let id = expand(&self.config.client_id, &self.folder)?.text.expose_secret().into();
        let expanded = expand(&self.config.client_secret, &self.folder)?;
        let secret = Some(expanded.text.expose_secret().into());
        let client = Client { id, secret, auth: self.config.client_auth };
        let mut secrets = expanded.into_secrets()?;
        secrets.extend(client.secrets().map(SecretString::from));
        self.vault.learn(Owner::Credential(self.index), secrets);
        Ok(client)
    }

    /// A new token as a header's value, and how long to use it.
    async fn fetch(&self) -> Result<(HeaderValue, Duration), String> {
        let OAuthConfig { token_url, scope, audience, resource, .. } = &self.config;
        let fields = [("scope", scope), ("audience", audience), ("resource", resource)];
        let mut fields =
            Vec::from(fields.map(|(name, value)| (name, value.as_deref().unwrap_or_default())));
        fields.insert(0, ("grant_type", "client_credentials"));
        let request = self.read_client()?.request(token_url, &fields);
        let grant = async { Grant::ask(&self.client, request?).await }.await;
        let grant = grant.map_err(|error| error.to_string())?;
        let text = format!("Bearer {}", grant.access_token).into();
        let header = SecretHeader::header(Expanded { text, parts: Vec::new() })?;
        self.vault.learn(Owner::AccessToken(self.index), header.secrets);
        Ok((header.value, grant.expires_in.unwrap_or(DEFAULT_LIFETIME).min(MAX_LIFETIME)))
    }
}
