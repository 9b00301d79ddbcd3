//! The one writer of a process's log: group commits, and batches that change the store too.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::Either;
use tokio::sync::{Mutex, Notify, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Config;
use super::batch::{self, Batch, HeadGuard};
use super::doubt::Doubts;
use super::head::{Context, Head};
use super::packing::Draft;
use super::proof::{Committed, Inbox, Unacknowledged};
use super::queue::{OnFailure, Queue, Queued, Waiter};
use super::quota::StorageQuota;
use super::rollback::{Purpose, RollbackWatch};
use super::sinks::CheckpointSinks;
use super::snapshots::RecentRules;
use crate::base::heavy;
use crate::base::limits::Limits;
use crate::keys::State;
use crate::model::{Code, Entry, Event, Refusal};
use crate::policy::Rules;
use crate::store::{self, Dialect, Schema};

const RETRY_DELAY: Duration = Duration::from_millis(100);
/// Other actors' large entries may keep coming.
const PACKING_WAIT: Duration = Duration::from_millis(100);
/// After this many commits, SQLite's write-ahead log is copied into the database.
const WAL_CHECKPOINT_COMMITS: usize = 64;

/// This process's own log. Clones share one writer.
#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    context: Context,
    timeout: Duration,
    queue: Arc<Queue>,
    doubts: Doubts,
    rollbacks: RollbackWatch,
    inbox: Arc<Inbox>,
    /// Empty while a commit is under way, and afterwards unless that commit succeeded.
    head: Arc<Mutex<Option<Head>>>,
    id: parking_lot::Mutex<String>,
    failing: AtomicBool,
    index_due: Notify,
    /// Large entries on their way to the queue.
    packing: TaskTracker,
    /// The tasks that commit groups, settle doubts and index, until `sealed` is cancelled.
    tasks: TaskTracker,
    sealed: CancellationToken,
    /// Where a running gateway sends checkpoints.
    sinks: OnceLock<CheckpointSinks>,
}

impl Log {
    /// Starts a new log. Commands that change anything open one too, and seal it.
    pub fn open(state: &State, config: &Config, limits: &Limits) -> Self {
        let embedded = (state.store.dialect() == Dialect::Sqlite).then(|| state.folder.clone());
        let head = Head::new();
        let queue = Arc::new(Queue::default());
        let inbox = Arc::new(Inbox::new(queue.clone()));
        let log = Self(Arc::new(Shared {
            context: Context {
                state: state.clone(),
                rules: RecentRules::default(),
                quota: StorageQuota::new(limits, embedded),
                key_lifetime: config.key_lifetime(),
            },
            timeout: limits.commit.0,
            doubts: Doubts::new(queue.clone(), inbox.clone()),
            rollbacks: RollbackWatch::default(),
            queue,
            inbox,
            id: head.id.clone().into(),
            head: Arc::new(Mutex::new(Some(head))),
            failing: AtomicBool::new(false),
            index_due: Notify::new(),
            packing: TaskTracker::new(),
            tasks: TaskTracker::new(),
            sealed: CancellationToken::new(),
            sinks: OnceLock::new(),
        }));
        log.0.tasks.spawn(log.clone().commit_groups());
        log.0.tasks.spawn(log.clone().settle_doubts());
        log.0.tasks.spawn(log.clone().index_own_log());
        // A closed tracker still takes tasks, and its `wait` ends whenever it has none.
        log.0.tasks.close();
        log.0.packing.close();
        log
    }

    pub fn id(&self) -> String {
        self.0.id.lock().clone()
    }

    pub fn state(&self) -> &State {
        &self.0.context.state
    }

    /// Why no call can be recorded just now, if that is so.
    pub fn fault(&self) -> Option<&'static str> {
        if self.state().keys.is_outdated() {
            Some("the root secret was replaced, and the new one cannot be read from root.key")
        } else if self.0.failing.load(Ordering::Relaxed) {
            Some("cannot write to the store")
        } else if self.0.context.quota.disk_is_full() {
            Some("the store's disk is nearly full (limits.free_disk)")
        } else {
            None
        }
    }

    /// Refuses new calls when the disk is nearly full or the actor has stored its hourly share.
    pub fn has_room(&self, actor: &str) -> Result<(), Refusal> {
        if self.state().keys.is_outdated() {
            return Err(Refusal::new(Code::Unavailable, "The gateway's keys are being replaced."));
        }
        if self.0.queue.is_backlogged() {
            return Err(Refusal::new(Code::Unavailable, "The store is behind with the log."));
        }
        self.0.context.quota.check(actor)
    }

    /// Waits, for at most `limits.commit`, for the group commit that holds `entry`.
    ///
    /// After an error the entry may be stored all the same: see [`Self::next_unacknowledged`].
    pub async fn append(&self, entry: Entry) -> store::Result<Committed> {
        let draft = match entry.weight() < heavy::LARGE {
            true => Draft::pack(entry)?,
            false => Box::pin(self.pack_large(entry)).await?,
        };
        let (answer, answered) = oneshot::channel();
        let deadline = Instant::now() + self.0.timeout;
        let on_failure = OnFailure::Awaited(Waiter { answer, deadline });
        self.0.queue.push(Queued { draft, on_failure })?;
        let late = store::Error::Timeout(self.0.timeout);
        match tokio::time::timeout_at(deadline, answered).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(_)) if Instant::now() < deadline => Err(late),
            // An entry that timed out in the queue is never tried, so no commit would fail.
            _ => {
                self.mark_failing(&late);
                Err(late)
            }
        }
    }

    /// Adds `entry` to a later commit. It is stored once, even through a failure of the store.
    pub fn enqueue(&self, entry: Entry) {
        match (entry.weight() >= heavy::LARGE).then(tokio::runtime::Handle::try_current) {
            Some(Ok(runtime)) => {
                // While it waits, a reply's bytes count against its actor.
                let log = self.clone();
                let pack = async move { log.enqueue_draft(log.pack_large(entry).await) };
                self.0.packing.spawn_on(pack, &runtime);
            }
            _ => self.enqueue_draft(Draft::pack(entry)),
        }
    }

    fn enqueue_draft(&self, draft: store::Result<Draft>) {
        let push = |draft| self.0.queue.push(Queued { draft, on_failure: OnFailure::Retried });
        match draft.map(push) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::error!("dropping a record: {error}"),
            Err(error) => tracing::error!("cannot encode a record: {error}"),
        }
    }

    pub async fn begin(&self) -> store::Result<Batch> {
        store::within(self.0.timeout, self.begin_for(Purpose::Changes)).await
    }

    pub(super) async fn begin_for(&self, purpose: Purpose) -> store::Result<Batch> {
        let batch = self.0.rollbacks.begin(self, purpose).await?;
        if self.0.sealed.is_cancelled() {
            return Err(store::Error::Sealed);
        }
        Ok(batch)
    }

    /// Stores the rules under their hash, with a record that they took effect.
    pub async fn record_rules(&self, rules: &Arc<Rules>) -> store::Result<()> {
        let mut batch = self.begin().await?;
        self.0.context.rules.add(rules.clone());
        batch.push(Entry::new(None, Event::Rules { snapshot: rules.hash().into() }));
        batch.commit().await
    }

    /// Waits for a committed `forwarded` decision whose proof nobody used. It is safe to cancel.
    pub async fn next_unacknowledged(&self) -> Unacknowledged {
        self.0.inbox.next().await
    }

    /// All of those that are known now. Call [`Self::flush`] first to miss none.
    pub fn take_unacknowledged(&self) -> Vec<Unacknowledged> {
        std::iter::from_fn(|| self.0.inbox.pop()).collect()
    }

    /// Commits what is queued now, without waiting for the log to be idle.
    pub async fn commit_queued(&self) -> store::Result<()> {
        let _ = tokio::time::timeout(PACKING_WAIT, self.0.packing.wait()).await;
        if self.0.queue.is_empty() {
            // A commit under way may have taken the last entries.
            drop(self.lock_head().await);
            return Ok(());
        }
        self.commit_group().await
    }

    /// Commits all that is queued, and settles every commit in doubt.
    pub async fn flush(&self) -> store::Result<()> {
        self.0.packing.wait().await;
        loop {
            while !self.0.queue.is_empty() {
                self.commit_group().await?;
            }
            let settle = async {
                // With the head in hand, no commit is under way that could yet fail.
                let _head = self.lock_head().await;
                self.0.doubts.settle(&self.state().store).await?;
                store::Result::Ok(self.0.queue.is_empty())
            };
            if store::within(self.0.timeout, settle).await? {
                return Ok(());
            }
        }
    }

    /// Flushes and closes the log. A log that holds nothing is never stored.
    ///
    /// Whether or not this succeeds, the writer stops and every later write is an error.
    pub async fn seal(&self) -> store::Result<()> {
        self.0.packing.wait().await;
        self.0.queue.close();
        self.0.sealed.cancel();
        self.0.tasks.wait().await;
        self.flush().await?;
        let begin = async {
            if self.lock_head().await.as_ref().is_none_or(|head| head.size() == 0) {
                return Ok(None);
            }
            self.0.rollbacks.begin(self, Purpose::Changes).await.map(Some)
        };
        let Some(mut batch) = store::within(self.0.timeout, begin).await? else { return Ok(()) };
        batch.push(Entry::new(None, Event::Sealed));
        batch.commit().await?;
        self.export_last().await;
        Ok(())
    }

    pub(super) async fn lock_head(&self) -> HeadGuard {
        self.0.head.clone().lock_owned().await
    }

    async fn commit_groups(self) {
        let mut commits = 0_usize;
        while self.0.sealed.run_until_cancelled(self.0.queue.due()).await.is_some() {
            if self.commit_group().await.is_err() {
                tokio::time::sleep(RETRY_DELAY).await;
            }
            commits += 1;
            // The calls just answered are busy upstream. If this fails, a later commit does it.
            if commits.is_multiple_of(WAL_CHECKPOINT_COMMITS) {
                let checkpoint = store::log::checkpoint_wal(&self.state().store);
                let _ = store::within(self.0.timeout, checkpoint).await;
            }
        }
    }

    async fn index_own_log(self) {
        let index = async {
            loop {
                self.0.index_due.notified().await;
                // If this fails, a later round or a heartbeat does it.
                let _ = store::log::index_by_actor(&self.state().store, Some(&self.id())).await;
            }
        };
        self.0.sealed.run_until_cancelled(index).await;
    }

    async fn settle_doubts(self) {
        let watch = self.0.doubts.watch(&self.state().store, self.0.timeout);
        self.0.sealed.run_until_cancelled(watch).await;
    }

    async fn commit_group(&self) -> store::Result<()> {
        let commit = async {
            let state = self.state();
            let begin = async {
                let head = self.lock_head().await;
                let can_append = head.as_ref().is_some_and(Head::has_keys)
                    && state.schema == Schema::Current
                    && state.store.can_autocommit()
                    && self.0.rollbacks.is_settled(state);
                match can_append {
                    true => Ok(Either::Left(head)),
                    false => self
                        .0
                        .rollbacks
                        .begin_with(self, head, Purpose::Records)
                        .await
                        .map(Either::Right),
                }
            };
            let begun = store::within(self.0.timeout, begin).await?;
            let group = self.0.queue.take();
            match begun {
                Either::Left(head) => batch::append_group(self, head, group).await,
                Either::Right(batch) => batch.commit_group(group).await,
            }
        };
        commit.await.inspect_err(|error| {
            self.0.queue.fail_waiters(error);
            self.mark_failing(error);
        })
    }
}

/// What the rest of `audit` needs of the writer.
impl Log {
    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(super) fn doubts(&self) -> &Doubts {
        &self.0.doubts
    }

    pub(super) fn rollbacks(&self) -> &RollbackWatch {
        &self.0.rollbacks
    }

    pub(super) fn index_soon(&self) {
        self.0.index_due.notify_one();
    }

    pub(super) fn inbox(&self) -> &Arc<Inbox> {
        &self.0.inbox
    }

    pub(super) fn sinks(&self) -> &OnceLock<CheckpointSinks> {
        &self.0.sinks
    }

    pub(super) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    pub(super) fn new_head(&self) -> Head {
        let head = Head::new();
        self.0.id.lock().clone_from(&head.id);
        head
    }

    /// The queued record is tried until it commits, so health returns without any traffic.
    pub(super) fn mark_failing(&self, error: &store::Error) {
        if !self.0.failing.swap(true, Ordering::Relaxed) {
            tracing::error!("cannot write the log: {error}");
            self.enqueue(Entry::admin("store_failed", None, None));
        }
    }

    pub(super) fn mark_healthy(&self) {
        if self.0.failing.swap(false, Ordering::Relaxed) {
            tracing::info!("the log is being written again");
        }
    }
}
