//! Commits in doubt: `COMMIT` was sent, and no success came back.
//!
//! Their entries are held until the store says whether the log grew. Only then is it known which
//! to write again, and which forwarded calls lack an outcome.

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::proof::{Committed, Inbox};
use super::queue::{Queue, Queued};
use crate::model::RecordId;
use crate::store::{self, Store};

const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Doubts {
    /// A log is never written after a commit in doubt, so each has at most one.
    commits: Mutex<Vec<InDoubt>>,
    added: Notify,
    queue: Arc<Queue>,
    inbox: Arc<Inbox>,
}

struct InDoubt {
    first: RecordId,
    entries: Vec<Queued>,
}

impl InDoubt {
    fn weight(&self) -> usize {
        self.entries.iter().map(|queued| queued.draft.weight()).sum()
    }
}

impl Doubts {
    pub fn new(queue: Arc<Queue>, inbox: Arc<Inbox>) -> Self {
        Self { commits: Mutex::default(), added: Notify::new(), queue, inbox }
    }

    /// `first` is the id that the first of `entries` has if the commit landed.
    pub fn add(&self, first: RecordId, entries: Vec<Queued>) {
        let commit = InDoubt { first, entries };
        self.queue.reserve(commit.weight());
        self.commits.lock().push(commit);
        self.added.notify_one();
    }

    /// Settles each commit as soon as the store can answer. It never ends, and is safe to drop.
    pub async fn watch(&self, store: &Store, timeout: Duration) {
        loop {
            self.added.notified().await;
            let settle = || store::within(timeout, self.settle(store));
            let forever = ConstantBuilder::new().with_delay(RETRY_DELAY).without_max_times();
            let _ = settle.retry(forever).await;
        }
    }

    /// Settles every commit that is in doubt now. It is safe to drop, and to run twice at once.
    pub async fn settle(&self, store: &Store) -> store::Result<()> {
        let logs = Vec::from_iter(self.commits.lock().iter().map(|one| one.first.log.clone()));
        for log in logs {
            let size = store::log::final_size(store, &log).await?;
            self.resolve(&log, size.cast_unsigned());
        }
        Ok(())
    }

    fn resolve(&self, log: &str, size: u64) {
        // Locked to the end, so that nobody finds the entries in neither place.
        let mut commits = self.commits.lock();
        for commit in commits.extract_if(.., |commit| commit.first.log == log) {
            self.queue.release(commit.weight());
            if size <= commit.first.seq {
                self.queue.put_back(commit.entries);
                continue;
            }
            for (seq, queued) in (commit.first.seq..).zip(commit.entries) {
                // Its caller was told that the commit failed, so the proof goes unused.
                drop(Committed::new(RecordId { log: log.into(), seq }, queued.draft, &self.inbox));
            }
        }
    }
}
