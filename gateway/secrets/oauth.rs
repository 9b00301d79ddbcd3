//! Access tokens by the client credentials grant (RFC 6749, section 4.4).

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderValue;
use http::header::{ACCEPT, AUTHORIZATION};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::Value;

use super::config::{ClientAuth, OAuthConfig};
use super::source::{self, Filled, Reading, fill};
use super::vault::{Owner, Vault};

const PATIENCE: Duration = Duration::from_secs(20);
/// After a failure or a rejected token, the server is left alone for this long.
const COOL_DOWN: Duration = Duration::from_secs(1);
const UNSTATED_LIFETIME: u64 = 300;
/// However long it lasts, a token that was revoked is replaced by then.
const LONGEST_LIFETIME: u64 = 3600;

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

struct Client {
    id: SecretString,
    secret: SecretString,
    basic: HeaderValue,
}

#[derive(Deserialize)]
struct Grant {
    access_token: SecretString,
    /// Some servers send it as a string.
    #[serde(default)]
    expires_in: Value,
}

impl OAuth {
    pub fn new(
        config: &OAuthConfig,
        client: reqwest::Client,
        folder: &Path,
        index: usize,
        vault: Arc<Vault>,
    ) -> Result<Self, String> {
        let (now, failure) = (Instant::now(), "its access token has expired".into());
        let state = State { token: None, last_fetch: now, next_fetch: now, failure }.into();
        let (config, folder, fetching) = (config.clone(), folder.into(), ().into());
        let oauth = Self { config, client, folder, index, vault, state, fetching };
        oauth.read_client()?;
        Ok(oauth)
    }

    pub async fn value(&self) -> Result<HeaderValue, String> {
        // While one call renews a token that still works, the others go on with it.
        let _fetching = match (self.fetching.try_lock(), self.current()) {
            (Ok(turn), _) => turn,
            (Err(_), Ok(value)) => return Ok(value),
            (Err(_), Err(_)) => self.fetching.lock().await,
        };
        let asked = Instant::now();
        if asked < self.state.lock().next_fetch {
            return self.current();
        }
        let fetched = self.fetch().await;
        let mut state = self.state.lock();
        state.last_fetch = Instant::now();
        match fetched {
            Ok((value, lifetime)) => {
                state.token = Some((value.clone(), asked + lifetime));
                state.next_fetch = asked + lifetime * 4 / 5;
                Ok(value)
            }
            Err(failure) => {
                (state.failure, state.next_fetch) = (failure, state.last_fetch + COOL_DOWN);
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
        state.next_fetch = state.next_fetch.min(state.last_fetch + COOL_DOWN);
    }

    fn read_client(&self) -> Result<Client, String> {
        let id = fill(&self.config.client_id, &self.folder)?.text;
        let filled = fill(&self.config.client_secret, &self.folder)?;
        let secret = filled.text.clone();
        let mut secrets = filled.into_secrets()?;
        // Section 2.3.1 has both halves form-encoded first.
        let encoded = |half: &SecretString| {
            let text = form_urlencoded::byte_serialize(half.expose_secret().as_bytes());
            Filled { text: text.collect::<String>().into(), parts: Vec::new() }
        };
        let basic = Reading::basic(encoded(&id), Some(encoded(&secret)))?;
        secrets.extend(basic.secrets);
        self.vault.learn(Owner::Credential(self.index), secrets);
        Ok(Client { id, secret, basic: basic.value })
    }

    /// An error never quotes the answer, which may echo the client's secret.
    async fn fetch(&self) -> Result<(HeaderValue, Duration), String> {
        let OAuthConfig { token_url, scope, audience, client_auth, .. } = &self.config;
        let Client { id, secret, basic } = self.read_client()?;
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(scope.as_deref().map(|scope| ("scope", scope)));
        form.extend(audience.as_deref().map(|audience| ("audience", audience)));
        let mut request = self.client.post(token_url.clone()).header(ACCEPT, "application/json");
        match client_auth {
            ClientAuth::Basic => request = request.header(AUTHORIZATION, basic),
            ClientAuth::Post => form.extend([
                ("client_id", id.expose_secret()),
                ("client_secret", secret.expose_secret()),
            ]),
        }
        let unreachable = |error: reqwest::Error| {
            let causes = miette::Report::from_err(error.without_url());
            format!("no answer from `token_url`: {causes:#}")
        };
        let mut response =
            request.form(&form).timeout(PATIENCE).send().await.map_err(unreachable)?;
        if !response.status().is_success() {
            return Err(format!("`token_url` answered {}", response.status()));
        }
        let mut body = Vec::new();
        while body.len() <= source::LONGEST
            && let Some(chunk) = response.chunk().await.map_err(unreachable)?
        {
            body.extend(chunk);
        }
        let grant: Grant = serde_json::from_slice(&body)
            .map_err(|_| "`token_url` did not answer with an access token")?;
        let stated = grant.expires_in.as_u64().or_else(|| grant.expires_in.as_str()?.parse().ok());
        let lifetime = stated.unwrap_or(UNSTATED_LIFETIME).min(LONGEST_LIFETIME);
        let text = format!("Bearer {}", grant.access_token.expose_secret()).into();
        let Reading { value, secrets } = Reading::header(Filled { text, parts: Vec::new() })?;
        self.vault.learn(Owner::AccessToken(self.index), secrets);
        Ok((value, Duration::from_secs(lifetime)))
    }
}
