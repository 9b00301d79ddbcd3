//! Entries that wait for a commit.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::packing::Draft;
use crate::model::{Entry, RecordId};

/// Calls are refused from half of this on, which leaves room for the outcomes of those in flight.
const MOST_BYTES: usize = 256 << 20;
const GROUP_ENTRIES: usize = 1024;
const GROUP_BYTES: usize = 8 << 20;
/// How long an entry that nobody waits for may wait for a commit to ride on.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(25);
/// How long a busy gateway may go on adding calls to a group.
const GATHER: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Waiting>,
    any: Notify,
    urgent: Notify,
}

#[derive(Default)]
struct Waiting {
    entries: VecDeque<Queued>,
    bytes: usize,
    waiters: usize,
    /// Entries that did not fit, since the last group.
    lost: u64,
}

pub struct Queued {
    pub draft: Draft,
    pub waiter: Option<Waiter>,
}

pub struct Waiter {
    /// The record's id, or why the commit failed.
    pub answer: oneshot::Sender<Result<RecordId, String>>,
    pub deadline: Instant,
}

impl Waiting {
    fn count(&mut self, queued: &Queued) {
        self.bytes += queued.draft.weight();
        self.waiters += usize::from(queued.waiter.is_some());
    }
}

impl Queue {
    pub fn push(&self, queued: Queued) {
        let (urgent, mut waiting) = (queued.waiter.is_some(), self.waiting.lock());
        if waiting.bytes > MOST_BYTES {
            waiting.lost += u64::from(!urgent);
            return tracing::error!("dropping a record: too many wait for the store");
        }
        waiting.count(&queued);
        waiting.entries.push_back(queued);
        drop(waiting);
        if urgent {
            self.urgent.notify_one();
        }
        self.any.notify_one();
    }

    /// Counts memory that an entry takes while it is packed.
    pub fn reserve(&self, bytes: usize) {
        self.waiting.lock().bytes += bytes;
    }

    pub fn release(&self, bytes: usize) {
        self.waiting.lock().bytes -= bytes;
    }

    pub fn is_crowded(&self) -> bool {
        self.waiting.lock().bytes > MOST_BYTES / 2
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.lock().entries.is_empty()
    }

    /// Resolves when it is time to commit.
    pub async fn due(&self) {
        while self.is_empty() {
            self.any.notified().await;
        }
        let urgent = async {
            while self.can_wait() {
                self.urgent.notified().await;
            }
        };
        let _ = tokio::time::timeout(MAX_BATCH_DELAY, urgent).await;
        self.gather().await;
    }

    /// Lets the calls that are ready to run join the group. An idle gateway waits for nothing.
    async fn gather(&self) {
        let (began, mut seen) = (Instant::now(), 0);
        loop {
            let count = self.waiting.lock().entries.len();
            if count == seen || count >= GROUP_ENTRIES || began.elapsed() >= GATHER {
                return;
            }
            seen = count;
            tokio::task::yield_now().await;
        }
    }

    fn can_wait(&self) -> bool {
        let waiting = self.waiting.lock();
        waiting.waiters == 0 && waiting.entries.len() < GROUP_ENTRIES && waiting.bytes < GROUP_BYTES
    }

    /// The next group. It leaves out a call that has already been refused for want of a record.
    pub fn take(&self) -> Vec<Queued> {
        let (now, mut waiting) = (Instant::now(), self.waiting.lock());
        let (mut group, mut bytes) = (Vec::new(), 0);
        while group.len() < GROUP_ENTRIES
            && bytes < GROUP_BYTES
            && let Some(queued) = waiting.entries.pop_front()
        {
            bytes += queued.draft.weight();
            waiting.waiters -= usize::from(queued.waiter.is_some());
            if queued.waiter.as_ref().is_none_or(|waiter| now < waiter.deadline) {
                group.push(queued);
            }
        }
        waiting.bytes -= bytes;
        if waiting.lost > 0 {
            let count = std::mem::take(&mut waiting.lost).to_string();
            let entry = Entry::admin("records_lost", None, Some(&count));
            group.extend(Draft::now(entry).map(|draft| Queued { draft, waiter: None }));
        }
        group
    }

    /// Tells every waiter that the store failed, and keeps the other entries for another try.
    pub fn fail(&self, group: Vec<Queued>, why: &str) {
        let mut waiting = self.waiting.lock();
        group.iter().for_each(|queued| waiting.count(queued));
        for queued in group.into_iter().chain(std::mem::take(&mut waiting.entries)) {
            let Some(waiter) = queued.waiter else {
                waiting.entries.push_back(queued);
                continue;
            };
            waiting.bytes -= queued.draft.weight();
            waiting.waiters -= 1;
            let _ = waiter.answer.send(Err(why.into()));
        }
    }
}
