//! Stops a gateway in order: first its calls, then the background loops that calls depend on.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Every task of a running gateway is started through this. Clones share one shutdown.
#[derive(Clone, Default)]
pub struct Shutdown {
    draining: CancellationToken,
    cutting: CancellationToken,
    aborting: CancellationToken,
    finishing: CancellationToken,
    calls: TaskTracker,
    loops: TaskTracker,
}

/// How long a call that was cut has to tell its caller, before its task is dropped.
const CUT_GRACE: Duration = Duration::from_secs(1);

impl Shutdown {
    /// Cancelled when the shutdown begins. No new work should be taken after that.
    pub fn draining(&self) -> &CancellationToken {
        &self.draining
    }

    /// Cancelled when the drain has run out, and open calls must end.
    pub fn cutting(&self) -> &CancellationToken {
        &self.cutting
    }

    /// Resolves when a call that was cut must answer its caller at once, or never.
    pub async fn last_chance_to_answer(&self) {
        self.cutting.cancelled().await;
        tokio::time::sleep(CUT_GRACE / 2).await;
    }

    /// Runs `work`, unless the shutdown has begun and `grace` has passed since this call.
    pub async fn unless_draining<T>(
        &self,
        grace: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let spared_until = Instant::now() + grace;
        let stopped = async {
            self.draining.cancelled().await;
            sleep_until(spared_until).await;
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = stopped => None,
        }
    }

    /// Runs a connection or a call. The drain waits for it, and drops it if it outstays that.
    pub fn spawn_call(&self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        let aborting = self.aborting.clone();
        // Boxed, or the task would keep room for the future twice.
        let work = Box::pin(work);
        self.calls.spawn(async move {
            aborting.run_until_cancelled(work).await;
        })
    }

    /// Runs background work that stops when [`Self::pause`] says so. The shutdown waits for it.
    pub fn spawn_loop(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.loops.spawn(work);
    }

    /// Runs background work that is safe to drop at any point, until the last call has ended.
    pub fn spawn_until_finished(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.loops.spawn(self.finishing.clone().run_until_cancelled_owned(work));
    }

    /// Awaits what a loop waits for. Gives `None` when the loop must stop.
    pub async fn unless_finished<T>(&self, next: impl Future<Output = T>) -> Option<T> {
        self.finishing.run_until_cancelled(next).await
    }

    /// Sleeps between two rounds of a loop. Gives false, at once, when the loop must stop.
    pub async fn pause(&self, period: Duration) -> bool {
        self.unless_finished(sleep(period)).await.is_some()
    }

    /// Lets open calls run for `drain`, and then cuts them. Says whether all ended by themselves.
    pub async fn end_calls(&self, drain: Duration) -> bool {
        self.draining.cancel();
        self.calls.close();
        let drained = timeout(drain, self.calls.wait()).await.is_ok();
        self.cutting.cancel();
        let _ = timeout(CUT_GRACE, self.calls.wait()).await;
        self.aborting.cancel();
        self.calls.wait().await;
        drained
    }

    /// Stops the loops, and gives each up to `limit` to finish the round that it is in.
    pub async fn end_loops(&self, limit: Duration) {
        self.finishing.cancel();
        self.loops.close();
        let _ = timeout(limit, self.loops.wait()).await;
    }
}
