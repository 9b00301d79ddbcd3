//! Where sign-ins are kept: in the store, encrypted.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use miette::Result;
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use url::Url;

use crate::base::random::random;
use crate::keys::{Cipher, ROOT_FILE, State};
use crate::secrets::grant::{Client, Grant};
use crate::store::connections::Key;
use crate::store::{self, Store};

/// A token is renewed this long before it expires, or for the last fifth of a shorter life.
const MARGIN: Duration = Duration::from_mins(1);

/// It is opened at first use, since most commands that reach a server need no store.
pub struct Storage {
    settings: store::Settings,
    state: OnceCell<State>,
    cipher: OnceCell<Cipher>,
}

/// Where a sign-in's tokens come from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Provider {
    pub issuer: Option<String>,
    pub token_url: Url,
    pub revocation_url: Option<Url>,
    /// RFC 8707: what the tokens are for.
    pub resource: String,
    pub client: Client,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tokens {
    pub provider: Provider,
    pub access: String,
    pub refresh: Option<String>,
    pub scopes: BTreeSet<String>,
    renew_at: Timestamp,
    expires: Timestamp,
}

impl Tokens {
    /// A grant that names no scopes has those that were `asked` for.
    pub fn new(provider: Provider, grant: Grant, asked: BTreeSet<String>) -> Self {
        let after = |life: Option<Duration>| {
            life.and_then(|life| Timestamp::now().checked_add(life).ok()).unwrap_or(Timestamp::MAX)
        };
        Self {
            provider,
            access: grant.access_token,
            refresh: grant.refresh_token,
            scopes: grant.scope.as_deref().map_or(asked, scopes),
            renew_at: after(grant.expires_in.map(|life| life - MARGIN.min(life / 5))),
            expires: after(grant.expires_in),
        }
    }

    pub fn is_due(&self) -> bool {
        self.renew_at <= Timestamp::now()
    }

    pub fn has_expired(&self) -> bool {
        self.expires <= Timestamp::now()
    }
}

pub fn scopes(list: &str) -> BTreeSet<String> {
    list.split_whitespace().map(Into::into).collect()
}

pub fn scope_list(scopes: &BTreeSet<String>) -> String {
    Vec::from_iter(scopes.iter().map(String::as_str)).join(" ")
}

impl Storage {
    pub fn new(settings: store::Settings, open: Option<State>) -> Self {
        Self { settings, state: OnceCell::new_with(open), cipher: OnceCell::new() }
    }

    /// Whether there is a store at all, in which a sign-in could be.
    pub fn exists(&self) -> bool {
        self.state.initialized() || self.settings.folder.join(ROOT_FILE).exists()
    }

    pub async fn state(&self) -> Result<&State> {
        self.state.get_or_try_init(|| Box::pin(State::current_or_new(&self.settings))).await
    }

    pub async fn store(&self) -> Result<&Store> {
        Ok(&self.state().await?.store)
    }

    async fn cipher(&self) -> Result<&Cipher> {
        let load = || async {
            let State { keys, store, .. } = self.state().await?;
            let key = keys.stored(store, "connections", || Ok(random::<32>().into())).await?;
            Ok(Cipher::new(key.expose_secret())?)
        };
        self.cipher.get_or_try_init(load).await
    }

    /// It opens only for the same server, person and URL, so a row cannot be moved to another.
    pub async fn seal(&self, key: Key<'_>, url: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        let plain = serde_json::to_vec(value).map_err(store::Error::from)?;
        Ok(self.cipher().await?.seal(context(key, url).as_bytes(), plain)?)
    }

    pub async fn open<T: DeserializeOwned>(
        &self,
        key: Key<'_>,
        url: &str,
        sealed: Vec<u8>,
    ) -> Result<T> {
        let plain = self.cipher().await?.open(context(key, url).as_bytes(), sealed)?;
        Ok(serde_json::from_slice(&plain).map_err(store::Error::from)?)
    }
}

pub fn context(Key { server, person }: Key, url: &str) -> String {
    format!("{server}\n{person}\n{url}")
}
