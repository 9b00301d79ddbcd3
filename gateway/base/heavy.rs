//! Work that takes time in proportion to a body: decoding, scanning, parsing and packing.
//!
//! It runs off the async workers, and actors take turns at it, so one actor's large bodies delay
//! no other actor's small calls.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{OwnedMutexGuard, Semaphore, SemaphorePermit};

/// Less than this takes under a millisecond, and is done on the spot.
pub const LARGE: usize = 128 << 10;
/// These have places of their own, so that an ordinary prompt never waits behind them.
pub const HUGE: usize = 4 << 20;

type ActorLock = tokio::sync::Mutex<()>;

/// Both kinds of lock serve their waiters in order, and an actor has one waiter at a semaphore.
struct Places {
    actors: Mutex<HashMap<String, Weak<ActorLock>>>,
    large: Semaphore,
    /// Few, since each may take several times `limits.body` of memory.
    huge: Semaphore,
}

static PLACES: LazyLock<Places> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (large, huge) = (Semaphore::new(2 * cores), Semaphore::new((cores / 4).max(2)));
    Places { actors: Mutex::default(), large, huge }
});

/// An actor's right to do heavy work. It must not take a second while it has one.
pub struct Turn {
    bytes: usize,
    _place: Option<(OwnedMutexGuard<()>, Option<SemaphorePermit<'static>>)>,
}

impl Turn {
    pub async fn take(actor: &str, bytes: usize) -> Self {
        if bytes < LARGE {
            return Self { bytes, _place: None };
        }
        let wait = async {
            let own = lock_of(actor).lock_owned().await;
            let places = if bytes < HUGE { &PLACES.large } else { &PLACES.huge };
            (own, places.acquire().await.ok())
        };
        Self { bytes, _place: Some(Box::pin(wait).await) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        off_worker(self.bytes, work)
    }
}

/// Does `work` in the actor's turn.
pub async fn run<T>(actor: &str, bytes: usize, work: impl FnOnce() -> T) -> T {
    Turn::take(actor, bytes).await.run(work)
}

/// Does `work` at once, for a caller that has a turn, or a lock under which it must not wait.
pub fn off_worker<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let has_workers = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::MultiThread;
    match bytes >= LARGE && Handle::try_current().is_ok_and(has_workers) {
        true => tokio::task::block_in_place(work),
        false => work(),
    }
}

fn lock_of(actor: &str) -> Arc<ActorLock> {
    let mut actors = PLACES.actors.lock();
    if let Some(lock) = actors.get(actor).and_then(Weak::upgrade) {
        return lock;
    }
    // Sweeping only when the map would grow keeps the cost constant for each call.
    if actors.len() == actors.capacity() {
        actors.retain(|_, lock| lock.strong_count() > 0);
        let room = actors.len();
        actors.reserve(room);
    }
    let lock = Arc::default();
    actors.insert(actor.into(), Arc::downgrade(&lock));
    lock
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_actors_backlog_keeps_only_itself_waiting() {
        let first = Turn::take("busy", HUGE).await;
        let mut backlog = Vec::from_iter((0..100).map(|_| Box::pin(Turn::take("busy", HUGE))));
        assert!(backlog.iter_mut().all(|turn| turn.now_or_never().is_none()));
        assert!(Turn::take("busy", LARGE - 1).now_or_never().is_some());
        Turn::take("other", HUGE).await;
        drop(first);
        backlog.remove(0).await;
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_during_heavy_work() {
        let work = async {
            let (sender, receiver) = std::sync::mpsc::channel();
            tokio::spawn(async move { sender.send("ran") });
            run("waits", LARGE, move || receiver.recv()).await
        };
        assert_eq!(tokio::spawn(work).await.unwrap(), Ok("ran"));
    }
}
