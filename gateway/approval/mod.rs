//! Human approval: holds and votes.

mod claim;
mod digest;
pub mod grants;
pub mod notify;
mod stored;
mod submit;
pub mod unattended;
mod upkeep;
mod vote;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;

use crate::audit::{Batch, Log};
use crate::base::config::{Name, Period, Wait};
use crate::base::limits::Limits;
use crate::keys::HOLD_DIGESTS;
use crate::keys::State;
use crate::model::{Call, GrantScope, Hold, Scope, Voiding};
use crate::store;
pub use claim::Lease;
pub use stored::{drop_lapsed_votes, held_call, notes, stored_call, with_reason};
pub use submit::{Opening, Submission, Submitted};
pub use vote::{Approve, Ballot, Choice, VoteError, Voter};

const SCOPE_CACHE_TTL: Duration = Duration::from_secs(60);

/// `[approval]`.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    wait: Option<Wait>,
    /// How long a hold stays pending, or a rejection stands.
    pub expire: Period,
    /// How long an approval, or a result that its caller missed, waits to be claimed.
    pub lapse: Period,
    /// How long after a gateway falls silent its running calls count as unknown.
    pub lease: Period,
    /// How often receivers are reminded of a pending hold.
    pub remind: Period,
    pub notify: BTreeMap<Name, notify::ReceiverConfig>,
}

impl Default for Config {
    fn default() -> Self {
        let expire = Period::seconds(24 * 3600);
        let lapse = Period::seconds(3600);
        Self {
            wait: None,
            expire,
            lapse,
            lease: Period::seconds(30),
            remind: Period::seconds(3600),
            notify: BTreeMap::new(),
        }
    }
}

impl Config {
    /// How long a held call waits on its connection. Common clients give up at five seconds.
    pub fn wait(&self) -> Duration {
        self.wait.map_or(Duration::from_secs(3), |wait| wait.0)
    }

    /// The same for an MCP call with a progress token, whose client expects to wait.
    pub fn wait_with_progress(&self) -> Duration {
        self.wait.map_or(Duration::from_secs(25), |wait| wait.0)
    }
}

/// The state machine of holds. Every change commits together with its record.
pub struct Holds {
    state: State,
    log: Log,
    config: Config,
    limits: Limits,
    digest_key: hmac::Key,
    /// The holds that calls in this process wait on.
    waiting: Mutex<HashMap<String, watch::Sender<()>>>,
    /// The holds whose leases this process renews.
    running: Mutex<Vec<String>>,
    /// By the id of a grant.
    scopes: moka::sync::Cache<String, Arc<GrantScope>>,
}

impl Holds {
    pub fn new(state: &State, log: &Log, config: &Config, limits: &Limits) -> Arc<Self> {
        Arc::new(Self {
            state: state.clone(),
            log: log.clone(),
            config: config.clone(),
            limits: limits.clone(),
            digest_key: state.keys.root().mac(HOLD_DIGESTS),
            waiting: Mutex::default(),
            running: Mutex::default(),
            scopes: moka::sync::Cache::builder()
                .max_capacity(1000)
                .time_to_live(SCOPE_CACHE_TTL)
                .build(),
        })
    }

    pub async fn get(&self, id: &str) -> store::Result<Option<Hold>> {
        let hold = store::holds::get(&mut *self.state.store.connection().await?, id).await?;
        match hold {
            Some(hold) => Ok(Some(with_reason(&self.state, hold).await?)),
            None => Ok(None),
        }
    }

    /// Ends the grants in a scope, and expires its pending and approved holds. Counts the holds.
    pub async fn void(&self, batch: &mut Batch, scope: &Scope, by: &str) -> store::Result<usize> {
        for grant in store::grants::end_all(batch.connection(), scope).await? {
            batch.push(grant.revoked_by(by));
        }
        let voided =
            store::holds::void(batch.connection(), scope, Voiding::Freeze.reason()).await?;
        for hold in &voided {
            self.announce(batch, hold).await?;
        }
        Ok(voided.len())
    }

    pub async fn withdraw(&self, hold: &Hold) -> store::Result<()> {
        let mut batch = self.begin(&hold.subject.actor).await?;
        let why = Voiding::Withdrawal.reason();
        for hold in store::holds::withdraw(batch.connection(), &hold.id, why).await? {
            self.announce(&mut batch, &hold).await?;
        }
        batch.commit().await
    }

    pub async fn call(&self, hold: &Hold) -> store::Result<Option<Arc<Call>>> {
        stored_call(&self.state, hold).await
    }
}
