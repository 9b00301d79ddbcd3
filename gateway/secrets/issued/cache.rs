//! Keeps what a token endpoint issued, and renews it before it expires.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::policy::EvictionPolicy;

use crate::identity::Actor;
use crate::secrets::vault::{Owner, Vault};

/// After a failure or a rejected token, the server is left alone for this long.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// However long it lasts, a token that was revoked is replaced by then.
const MAX_LIFETIME: Duration = Duration::from_hours(1);
/// Each one's token is searched for in all traffic.
const MAX_ACTORS: u64 = 500;

/// One value for the credential, or one for each actor.
pub struct Cache<T>(moka::sync::Cache<Owner, Arc<Entry<T>>>);

struct Entry<T> {
    state: parking_lot::Mutex<State<T>>,
    /// Held while a token is fetched, so that many calls make one request.
    fetching: tokio::sync::Mutex<()>,
}

struct State<T> {
    token: Option<(T, Instant)>,
    last_fetch: Instant,
    next_fetch: Instant,
    failure: String,
}

/// Whose token it is: the credential's at `index`, or that of one actor, agent and person.
pub fn owner(index: usize, actor: Option<&Actor>) -> Owner {
    actor.map_or(Owner::AccessToken(index), |actor| {
        let who =
            format!("{:?}", (index, &actor.id, &actor.agent, &actor.person, actor.known_person()));
        Owner::ActorsToken(blake3::hash(who.as_bytes()).into())
    })
}

impl<T: Clone + Send + 'static> Cache<T> {
    pub fn new(vault: &Arc<Vault>) -> Self {
        let vault = vault.clone();
        let entries = moka::sync::Cache::builder()
            .max_capacity(MAX_ACTORS)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(MAX_LIFETIME * 2)
            .eviction_listener(move |owner: Arc<Owner>, _, _| vault.retire(*owner));
        Self(entries.build())
    }

    /// `fetch` gives a new value and how long it lasts. It is run only when one is due.
    pub async fn get(
        &self,
        owner: Owner,
        fetch: impl Future<Output = Result<(T, Duration), String>>,
    ) -> Result<T, String> {
        let entry = self.0.get_with(owner, || Entry::new().into());
        // While one call renews a token that still works, the others go on with it.
        let _fetching = match (entry.fetching.try_lock(), entry.current()) {
            (Ok(guard), _) => guard,
            (Err(_), Ok(value)) => return Ok(value),
            (Err(_), Err(_)) => entry.fetching.lock().await,
        };
        let started = Instant::now();
        if started < entry.state.lock().next_fetch {
            return entry.current();
        }
        let fetched = Box::pin(fetch).await;
        let mut state = entry.state.lock();
        state.last_fetch = Instant::now();
        match fetched {
            Ok((value, lifetime)) => {
                let lifetime = lifetime.min(MAX_LIFETIME);
                state.token = Some((value.clone(), started + lifetime));
                state.next_fetch = started + lifetime * 4 / 5;
                Ok(value)
            }
            Err(failure) => {
                state.failure = failure;
                state.next_fetch = state.last_fetch + RETRY_DELAY;
                drop(state);
                entry.current()
            }
        }
    }

    pub fn renew_soon(&self, owner: Owner) {
        if let Some(entry) = self.0.get(&owner) {
            let mut state = entry.state.lock();
            state.next_fetch = state.next_fetch.min(state.last_fetch + RETRY_DELAY);
        }
    }
}

impl<T: Clone> Entry<T> {
    fn new() -> Self {
        let (now, failure) = (Instant::now(), "its access token has expired".into());
        Self {
            state: State { token: None, last_fetch: now, next_fetch: now, failure }.into(),
            fetching: ().into(),
        }
    }

    /// A token that could not be renewed serves until it expires.
    fn current(&self) -> Result<T, String> {
        let state = self.state.lock();
        match &state.token {
            Some((value, expires)) if Instant::now() < *expires => Ok(value.clone()),
            _ => Err(state.failure.clone()),
        }
    }
}
