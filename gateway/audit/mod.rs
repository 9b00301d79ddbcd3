//! The log: what is recorded, how it is committed, and how it is read and proved.

mod entry;

use std::sync::Arc;

use serde::Deserialize;

use crate::policy::Snapshot;
use crate::state::State;
use crate::store;
pub use entry::{Content, Decided, Disposition, Entry, Event, RecordId, Subject, now};

/// `[audit]`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}

/// This process's own log. Clones share one writer.
#[derive(Clone)]
pub struct Log {}

/// Proof of a durable commit. Only the writer makes one.
pub struct Committed(());

/// A transaction in which changes to the store and their records commit together.
///
/// Dropping it, even in the middle of `commit`, leaves the log sound.
pub struct Batch {}

impl Log {
    /// Starts a new log. Commands that change anything open one too, and seal it.
    pub async fn open(_state: &State, _config: &crate::config::Config) -> miette::Result<Self> {
        todo!()
    }

    /// Starts a running gateway's timers: heartbeats, checkpoints and retention.
    pub fn maintain(&self, _config: &Arc<crate::config::Config>) -> miette::Result<()> {
        todo!()
    }

    pub fn id(&self) -> String {
        todo!()
    }

    /// Whether commits are succeeding.
    pub fn is_healthy(&self) -> bool {
        todo!()
    }

    /// Refuses new calls when the disk is nearly full or the actor has stored its hourly share.
    pub fn has_room(&self, _actor: &str) -> Result<(), crate::refusal::Refusal> {
        todo!()
    }

    /// Waits, for at most `limits.commit`, for the group commit that holds `entry`.
    pub async fn append(&self, _entry: Entry) -> store::Result<(RecordId, Committed)> {
        todo!()
    }

    /// Adds `entry` to a later commit, and keeps it through a failure of the store.
    pub fn enqueue(&self, _entry: Entry) {
        todo!()
    }

    pub async fn begin(&self) -> store::Result<Batch> {
        todo!()
    }

    /// Stores the rules under their hash, with a record that they took effect.
    pub async fn record_rules(&self, _snapshot: &Snapshot) -> store::Result<()> {
        todo!()
    }

    /// Commits what is queued and closes the log.
    pub async fn seal(&self) -> store::Result<()> {
        todo!()
    }
}

impl Batch {
    pub fn connection(&mut self) -> &mut store::Connection {
        todo!()
    }

    /// The id is final if the batch commits.
    pub fn push(&mut self, _entry: Entry) -> RecordId {
        todo!()
    }

    pub async fn commit(self) -> store::Result<Committed> {
        todo!()
    }
}

/// A record's content, checked against the record. `None` if it had none or it was erased.
pub async fn content(_state: &State, _record: &RecordId) -> store::Result<Option<Content>> {
    todo!()
}
