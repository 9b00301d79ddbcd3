//! A running gateway's timers.

use std::time::Duration;

use super::sinks::CheckpointSinks;
use super::{Config, Log, NoProgress, Reader, retention, rollback};
use crate::base::shutdown::Shutdown;
use crate::keys::ROOT_CHECK_INTERVAL;
use crate::model::{Checkpoint, Entry, Event};
use crate::store::log::LogRow;
use crate::store::{self, Dialect, activity, within};

impl Log {
    /// Starts a running gateway's timers: heartbeats, checkpoints and retention.
    pub fn maintain(&self, config: &Config, sinks: CheckpointSinks, shutdown: &Shutdown) {
        self.sinks().get_or_init(|| sinks);
        shutdown.spawn_loop(self.clone().send_heartbeats(config.heartbeat.0, shutdown.clone()));
        shutdown.spawn_until_finished(self.clone().index_all_logs(config.heartbeat.0));
        shutdown.spawn_until_finished(self.clone().count_own_log());
        shutdown.spawn_until_finished(self.clone().watch_root_secret());
        if self.state().store.dialect() == Dialect::Postgres {
            shutdown.spawn_until_finished(self.clone().watch_for_rollbacks());
        }
        if let Some(period) = config.content_period() {
            let interval = period.clamp(Duration::from_secs(1), Duration::from_hours(1));
            shutdown.spawn_loop(self.clone().apply_retention(
                config.clone(),
                interval,
                shutdown.clone(),
            ));
        }
    }

    /// This reaches what commands, quiet gateways and crashed ones have left unindexed.
    async fn index_all_logs(self, interval: Duration) {
        loop {
            if let Err(error) = store::log::index_by_actor(&self.state().store, None).await {
                tracing::warn!("cannot index the log: {error}");
            }
            if let Err(error) = activity::update(&self.state().store).await {
                tracing::warn!("cannot count the log's calls: {error}");
            }
            tokio::time::sleep(interval).await;
        }
    }

    async fn count_own_log(self) {
        loop {
            tokio::time::sleep(activity::COUNT_INTERVAL).await;
            // If this fails, a later round or a heartbeat does it.
            let _ = activity::count(&self.state().store, Some(&self.id()), |_, _| {}).await;
        }
    }

    async fn watch_root_secret(self) {
        let state = self.state();
        loop {
            tokio::time::sleep(ROOT_CHECK_INTERVAL).await;
            let was_outdated = state.keys.is_outdated();
            let refreshed = within(self.timeout(), state.keys.refresh(&state.store)).await;
            if let Err(error @ store::Error::RootReplaced) = refreshed
                && !was_outdated
            {
                tracing::error!("calls are refused, since {error}");
            }
        }
    }

    /// An idle replica may be the only one that knows of a lost commit.
    async fn watch_for_rollbacks(self) {
        loop {
            tokio::time::sleep(rollback::CHECK_INTERVAL).await;
            // Beginning is what checks. If the store is away, the next round tries again.
            drop(self.begin().await);
        }
    }

    async fn send_heartbeats(self, interval: Duration, shutdown: Shutdown) {
        loop {
            if let Err(error) = self.record_heartbeat().await {
                tracing::warn!("cannot record a heartbeat: {error}");
            }
            if !shutdown.pause(interval).await {
                return;
            }
        }
    }

    async fn apply_retention(self, config: Config, interval: Duration, shutdown: Shutdown) {
        loop {
            if let Err(error) =
                retention::apply(&self, &config, None, &NoProgress, shutdown.draining()).await
            {
                tracing::warn!("cannot apply retention: {error}");
            }
            if !shutdown.pause(interval).await {
                return;
            }
        }
    }

    /// Genuine checkpoints that no other log has recorded yet, which it also exports.
    async fn export_new_checkpoints(&self) -> store::Result<Vec<Checkpoint>> {
        let read = async {
            let mut reader = Reader::open(self.state()).await?;
            store::Result::Ok((reader.source.unwitnessed().await?, reader.public_keys().await?))
        };
        let (logs, keys) = within(self.timeout(), read).await?;
        let open = |log: LogRow| Some((Checkpoint::open(&log.checkpoint, &keys)?, log));
        let (seen, logs): (Vec<_>, Vec<_>) = logs.into_iter().filter_map(open).unzip();
        if let Some(sinks) = self.sinks().get() {
            sinks.send(&logs).await;
        }
        Ok(seen)
    }

    pub(super) async fn export_last(&self) {
        if self.sinks().get().is_some_and(CheckpointSinks::any)
            && let Err(error) = self.export_new_checkpoints().await
        {
            tracing::warn!("cannot export the last checkpoint: {error}");
        }
    }

    /// Records that the gateway runs, with other logs' checkpoints so that none vanishes unseen.
    async fn record_heartbeat(&self) -> store::Result<()> {
        let own = self.id();
        let mut witnessed = self.export_new_checkpoints().await?;
        witnessed.retain(|seen| seen.log != own);
        self.append(Entry::new(None, Event::Heartbeat { witnessed: witnessed.clone() })).await?;
        // Outside the commit, where two gateways that witness each other would deadlock.
        for seen in witnessed {
            within(self.timeout(), async {
                let mut db = self.state().store.begin().await?;
                store::log::mark_witnessed(&mut db, &seen.log, seen.size.cast_signed()).await?;
                store::Result::Ok(db.commit().await?)
            })
            .await?;
        }
        Ok(())
    }
}
