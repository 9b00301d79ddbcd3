//! Human approval: holds, votes and freezes.

mod digest;
mod freeze;
mod hold;
pub mod legible;
pub mod notify;
pub mod people;
pub mod raw;
mod submit;
mod upkeep;
mod view;
mod vote;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;

use crate::audit::Log;
use crate::call::Call;
use crate::config::{Name, Period, Wait};
use crate::state::State;
use crate::{limits, store};
pub use freeze::{Freeze, FreezeError, Freezes, Frozen, Scope};
pub use hold::{Hold, HoldState, Vote};
pub use submit::{Claim, Submission, Submitted};
pub use view::{Detail, Tally, View, span};
pub use vote::{Ballot, Choice, VoteError, Voter};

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
    remind: Period,
    notify: BTreeMap<Name, notify::ReceiverConfig>,
}

impl Default for Config {
    fn default() -> Self {
        let (expire, lapse) = (Period::seconds(24 * 3600), Period::seconds(3600));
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
    limits: limits::Config,
    digest_key: hmac::Key,
    /// The holds that calls in this process wait on.
    waiting: Mutex<HashMap<String, watch::Sender<()>>>,
    /// The holds whose leases this process renews.
    running: Mutex<HashSet<String>>,
}

impl Holds {
    pub fn new(state: &State, log: &Log, config: &crate::config::Config) -> Arc<Self> {
        Arc::new(Self {
            state: state.clone(),
            log: log.clone(),
            config: config.approval.clone(),
            limits: config.limits.clone(),
            digest_key: state.keys.mac("hold digest"),
            waiting: Mutex::default(),
            running: Mutex::default(),
        })
    }

    pub async fn get(&self, id: &str) -> store::Result<Option<Hold>> {
        let hold = store::holds::get(&mut *self.state.store.connection().await?, id).await?;
        match hold {
            Some(hold) => Ok(Some(hold.explained(&self.state).await?)),
            None => Ok(None),
        }
    }

    pub async fn call(&self, hold: &Hold) -> store::Result<Option<Arc<Call>>> {
        hold.call(&self.state).await
    }
}
