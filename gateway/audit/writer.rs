//! The one writer of a process's log: group commits, and batches that change the store too.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::Config;
use super::head::{Context, Head};
use super::packing::Draft;
use super::queue::{Queue, Queued, Waiter};
use super::quota::StorageQuota;
use super::record::Tags;
use super::sinks::CheckpointSinks;
use crate::base::limits::Limits;
use crate::keys::State;
use crate::model::{Code, Entry, Event, RecordId, Refusal};
use crate::policy::Snapshot;
use crate::store::{self, Dialect, Transaction};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const COPY_BACK_AT: usize = 512;

/// This process's own log. Clones share one writer.
#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    context: Context,
    patience: Duration,
    queue: Queue,
    /// Empty while a commit is under way, and for good if that commit's fate is not known.
    head: Arc<Mutex<Option<Head>>>,
    id: parking_lot::Mutex<String>,
    failing: AtomicBool,
    /// Large entries on their way to the queue.
    packing: TaskTracker,
    /// Where a running gateway sends checkpoints.
    sinks: OnceLock<CheckpointSinks>,
}

/// Proof that one record is durably committed. Only the writer makes one.
pub struct Committed(RecordId);

impl Committed {
    pub fn into_record(self) -> RecordId {
        self.0
    }
}

/// A transaction in which changes to the store and their records commit together.
///
/// Dropping it, even in the middle of `commit`, leaves the log sound.
pub struct Batch {
    db: Transaction,
    head: OwnedMutexGuard<Option<Head>>,
    log: Log,
    first: RecordId,
    entries: Vec<Entry>,
}

impl Log {
    /// Starts a new log. Commands that change anything open one too, and seal it.
    pub fn open(state: &State, config: &Config, limits: &Limits) -> Self {
        let embedded = (state.store.dialect() == Dialect::Sqlite).then(|| state.folder.clone());
        let head = Head::new();
        let log = Self(Arc::new(Shared {
            context: Context {
                state: state.clone(),
                tags: Tags::new(&state.keys),
                room: StorageQuota::new(limits, embedded),
                key_lifetime: config.key_lifetime(),
            },
            patience: limits.commit.0,
            queue: Queue::default(),
            id: head.id.clone().into(),
            head: Arc::new(Mutex::new(Some(head))),
            failing: AtomicBool::new(false),
            packing: TaskTracker::new(),
            sinks: OnceLock::new(),
        }));
        tokio::spawn(log.clone().write());
        log
    }

    pub fn id(&self) -> String {
        self.0.id.lock().clone()
    }

    pub fn state(&self) -> &State {
        &self.0.context.state
    }

    pub(super) fn sinks(&self) -> &OnceLock<CheckpointSinks> {
        &self.0.sinks
    }

    pub(super) fn patience(&self) -> Duration {
        self.0.patience
    }

    /// Whether commits are succeeding.
    pub fn is_healthy(&self) -> bool {
        !self.0.failing.load(Ordering::Relaxed)
    }

    /// Refuses new calls when the disk is nearly full or the actor has stored its hourly share.
    pub fn has_room(&self, actor: &str) -> Result<(), Refusal> {
        if self.0.queue.is_crowded() {
            return Err(Refusal::new(Code::Unavailable, "The store is behind with the log."));
        }
        self.0.context.room.check(actor)
    }

    /// Waits, for at most `limits.commit`, for the group commit that holds `entry`.
    pub async fn append(&self, entry: Entry) -> store::Result<Committed> {
        let draft = Draft::of(entry).await?;
        let (answer, answered) = oneshot::channel();
        let deadline = Instant::now() + self.0.patience;
        self.0.queue.push(Queued { draft, waiter: Some(Waiter { answer, deadline }) });
        let answer = tokio::time::timeout_at(deadline, answered).await;
        match answer.ok().and_then(Result::ok) {
            Some(Ok(record)) => Ok(Committed(record)),
            Some(Err(why)) => Err(sqlx::Error::Io(io::Error::other(why)).into()),
            None => Err(store::Error::Timeout(self.0.patience)),
        }
    }

    /// Adds `entry` to a later commit, and keeps it through a failure of the store.
    pub fn enqueue(&self, entry: Entry) {
        match entry.is_heavy().then(tokio::runtime::Handle::try_current) {
            Some(Ok(runtime)) => {
                let (log, weight) = (self.clone(), entry.weight());
                log.0.queue.reserve(weight);
                let pack = move || {
                    let draft = Draft::now(entry);
                    log.0.queue.release(weight);
                    log.queue_draft(draft);
                };
                self.0.packing.spawn_blocking_on(pack, &runtime);
            }
            _ => self.queue_draft(Draft::now(entry)),
        }
    }

    fn queue_draft(&self, draft: io::Result<Draft>) {
        match draft {
            Ok(draft) => self.0.queue.push(Queued { draft, waiter: None }),
            Err(error) => tracing::error!("cannot encode a record: {error}"),
        }
    }

    pub async fn begin(&self) -> store::Result<Batch> {
        store::within(self.0.patience, async {
            let mut head = self.0.head.clone().lock_owned().await;
            let db = self.state().store.begin().await?;
            let at = head.get_or_insert_with(|| {
                let head = Head::new();
                self.0.id.lock().clone_from(&head.id);
                head
            });
            let first = RecordId { log: at.id.clone(), seq: at.size() };
            Ok(Batch { db, head, log: self.clone(), first, entries: Vec::new() })
        })
        .await
    }

    /// Stores the rules under their hash, with a record that they took effect.
    pub async fn record_rules(&self, snapshot: &Snapshot) -> store::Result<()> {
        let (hash, mut batch) = (snapshot.hash(), self.begin().await?);
        let insert = store::log::insert_snapshot(batch.connection(), &hash, snapshot.to_bytes());
        store::within(self.0.patience, insert).await?;
        batch.push(Entry::new(None, Event::Rules { snapshot: hash }));
        batch.commit().await
    }

    /// Commits what is queued and closes the log. A log that holds nothing is never stored.
    pub async fn seal(&self) -> store::Result<()> {
        self.0.packing.close();
        self.0.packing.wait().await;
        while !self.0.queue.is_empty() {
            self.commit_group().await?;
        }
        if self.0.head.lock().await.as_ref().is_none_or(|head| head.size() == 0) {
            return Ok(());
        }
        let mut batch = self.begin().await?;
        batch.push(Entry::new(None, Event::Sealed));
        batch.commit().await?;
        self.export_last().await;
        Ok(())
    }

    async fn write(self) {
        let mut uncopied = 0;
        loop {
            self.0.queue.due().await;
            match self.commit_group().await {
                Ok(records) => uncopied += records,
                Err(_) => tokio::time::sleep(RETRY_AFTER).await,
            }
            // While the calls just answered go on their way. If it fails, a later commit does it.
            if uncopied >= COPY_BACK_AT {
                uncopied = 0;
                let _ = store::within(self.0.patience, store::log::copy_back(&self.state().store))
                    .await;
            }
        }
    }

    /// Gives the number of records.
    async fn commit_group(&self) -> store::Result<usize> {
        let mut group = Vec::new();
        let commit = async {
            let batch = self.begin().await?;
            group = self.0.queue.take();
            let first = batch.first.clone();
            batch.finish(&Vec::from_iter(group.iter().map(|queued| &queued.draft))).await?;
            Ok(first)
        };
        let committed: store::Result<RecordId> = commit.await;
        match committed {
            Ok(first) => {
                let count = group.len();
                for (seq, queued) in (first.seq..).zip(group) {
                    if let Some(waiter) = queued.waiter {
                        let _ = waiter.answer.send(Ok(RecordId { log: first.log.clone(), seq }));
                    }
                }
                Ok(count)
            }
            Err(error) => {
                self.0.queue.fail(group, &error.to_string());
                self.failed(&error);
                Err(error)
            }
        }
    }

    /// The queued record is tried until it commits, so health returns without any traffic.
    fn failed(&self, error: &store::Error) {
        if !self.0.failing.swap(true, Ordering::Relaxed) {
            tracing::error!("cannot write the log: {error}");
            self.enqueue(Entry::admin("store_failed", None, None));
        }
    }
}

impl Batch {
    pub fn connection(&mut self) -> &mut store::Connection {
        &mut self.db
    }

    /// The id is final if the batch commits.
    pub fn push(&mut self, entry: Entry) -> RecordId {
        let seq = self.first.seq + self.entries.len() as u64;
        self.entries.push(entry);
        RecordId { log: self.first.log.clone(), seq }
    }

    /// Commits, and gives proof of `record`, which [`Self::push`] must have given.
    pub async fn commit_with_proof(self, record: RecordId) -> store::Result<Committed> {
        let pushed = self.first.seq..self.first.seq + self.entries.len() as u64;
        if record.log != self.first.log || !pushed.contains(&record.seq) {
            return Err(store::Error::Unreadable(format!("record {record} is not in this commit")));
        }
        self.commit().await.map(|()| Committed(record))
    }

    pub async fn commit(mut self) -> store::Result<()> {
        let mut drafts = Vec::new();
        for entry in std::mem::take(&mut self.entries) {
            drafts.push(Draft::of(entry).await?);
        }
        self.finish(&Vec::from_iter(&drafts)).await
    }

    async fn finish(self, drafts: &[&Draft]) -> store::Result<()> {
        let Self { db, mut head, log, .. } = self;
        let Shared { context, patience, failing, .. } = &*log.0;
        let Some(last) = drafts.last() else {
            return store::within(*patience, async { Ok(db.commit().await?) }).await;
        };
        let at = head.take().unwrap_or_else(Head::new);
        let moved = store::within(*patience, at.commit(context, db, drafts)).await;
        let moved = moved.inspect_err(|error| log.failed(error))?;
        *head = (!last.seals).then_some(moved);
        if failing.swap(false, Ordering::Relaxed) {
            tracing::info!("the log is being written again");
        }
        Ok(())
    }
}
