//! What a gateway does as it starts, in the background, and as it stops.

use std::sync::Arc;
use std::time::Duration;

use super::Gateway;
use crate::audit;
use crate::model::Content;
use crate::store::{self, history, holds};

const COUNT_EVERY: Duration = Duration::from_secs(1);
const PRUNE_EVERY: Duration = Duration::from_mins(10);

impl Gateway {
    /// Gives the open holds of an older store the keys by which their calls will look for them.
    pub(super) async fn add_missing_call_keys(&self) -> store::Result<()> {
        let rules = self.rules();
        loop {
            let unkeyed = holds::without_key(self.store()).await?;
            if unkeyed.is_empty() {
                return Ok(());
            }
            for hold in unkeyed {
                let key = match audit::content(self.parts.log.state(), &hold.call).await {
                    Ok(Some(Content::Call { actor, call, .. })) => self.parts.holds.digest(
                        &hold.subject,
                        &call,
                        &rules.headers_read(&actor, &call),
                    ),
                    // A call that is erased or damaged can never run, so nothing need find it.
                    Ok(_) | Err(store::Error::Unreadable(_)) => hold.digest,
                    Err(error) => return Err(error),
                };
                let mut db = self.store().begin().await?;
                holds::set_key(&mut db, &hold.id, &key).await?;
                db.commit().await?;
            }
        }
    }

    pub(super) fn start_upkeep(self: &Arc<Self>) {
        self.parts.holds.maintain(self.shutdown());
        self.shutdown().spawn_loop(self.clone().keep_counting_refusals());
        self.shutdown().spawn_loop(self.clone().keep_pruning_spending());
        self.shutdown().spawn_loop(self.clone().keep_ending_unacknowledged());
    }

    async fn keep_ending_unacknowledged(self: Arc<Self>) {
        while let Some(call) =
            self.shutdown().unless_finished(self.parts.log.next_unacknowledged()).await
        {
            self.end_unacknowledged(call).await;
        }
    }

    async fn keep_counting_refusals(self: Arc<Self>) {
        while self.shutdown().pause(COUNT_EVERY).await {
            self.refusals.flush(&self.parts.log);
        }
    }

    async fn keep_pruning_spending(self: Arc<Self>) {
        while self.shutdown().pause(PRUNE_EVERY).await {
            let prune = async {
                let mut db = self.store().begin().await?;
                history::prune(&mut db).await?;
                store::Result::Ok(db.commit().await?)
            };
            if let Err(error) = prune.await {
                tracing::warn!("cannot remove old spending: {error}");
            }
        }
    }

    /// Takes no more calls, and ends those that are open within `limits.drain`.
    pub async fn end_calls(&self) {
        let drain = self.limits().drain;
        if !self.shutdown().end_calls(drain.0).await {
            tracing::warn!("cut the calls still open after {drain} (limits.drain)");
        }
    }

    /// Stops every background loop, commits what is still queued, and closes the log.
    pub async fn seal(self: &Arc<Self>) -> store::Result<()> {
        let log = &self.parts.log;
        self.shutdown().end_loops(self.limits().commit.0 * 2).await;
        self.refusals.flush(log);
        let sealed = async {
            log.flush().await?;
            for call in log.take_unacknowledged() {
                self.end_unacknowledged(call).await;
            }
            log.seal().await
        };
        let sealed = sealed.await;
        self.parts.telemetry.flush().await;
        sealed
    }
}
