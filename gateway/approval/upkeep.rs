//! A running gateway's timers for holds: waking waiters, renewing leases and expiring.
//!
//! They poll, because a vote may come from a terminal or another replica.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::Holds;
use crate::base::shutdown::Shutdown;
use crate::store::{self, holds};

const WAKE_EVERY: Duration = Duration::from_millis(100);
const SWEEP_EVERY: Duration = Duration::from_secs(1);

impl Holds {
    pub fn maintain(self: &Arc<Self>, shutdown: &Shutdown) {
        shutdown.spawn_loop(self.clone().keep_waking(shutdown.clone()));
        shutdown.spawn_loop(self.clone().keep_sweeping(shutdown.clone()));
    }

    async fn keep_waking(self: Arc<Self>, shutdown: Shutdown) {
        while shutdown.pause(WAKE_EVERY).await {
            if let Err(error) = store::within(self.limits.commit.0, self.wake()).await {
                tracing::debug!("cannot look for decided holds: {error}");
            }
        }
    }

    async fn keep_sweeping(self: Arc<Self>, shutdown: Shutdown) {
        while shutdown.pause(SWEEP_EVERY.min(self.config.lease.0 / 4)).await {
            if let Err(error) = store::within(self.limits.commit.0, self.sweep()).await {
                tracing::debug!("cannot renew or expire holds: {error}");
            }
        }
    }

    /// Waits for a hold that was just seen pending to leave that state. Safe to cancel.
    pub async fn settled(&self, id: &str, limit: Duration) -> bool {
        let mut settled = self
            .waiting
            .lock()
            .entry(id.into())
            .or_insert_with(|| watch::Sender::new(()))
            .subscribe();
        // The sender is dropped to wake its receivers.
        tokio::time::timeout(limit, settled.changed()).await.is_ok()
    }

    async fn wake(&self) -> store::Result<()> {
        {
            let mut waiting = self.waiting.lock();
            waiting.retain(|_, waiters| !waiters.is_closed());
            if waiting.is_empty() {
                return Ok(());
            }
        }
        // A change becomes visible up to one commit after the time that it bears.
        let lately = self.limits.commit.0 * 2;
        let settled = holds::settled_within(&self.state.store, lately).await?;
        let mut waiting = self.waiting.lock();
        for id in settled {
            waiting.remove(&id);
        }
        Ok(())
    }

    async fn sweep(&self) -> store::Result<()> {
        let running = self.running.lock().clone();
        for id in running {
            holds::renew(&self.state.store, &id, self.config.lease.0).await?;
        }
        while holds::any_due(&self.state.store).await? {
            let mut batch = self.log.begin().await?;
            for hold in holds::lapse(batch.connection(), None).await? {
                self.announce(&mut batch, &hold).await?;
            }
            batch.commit().await?;
        }
        Ok(())
    }
}
