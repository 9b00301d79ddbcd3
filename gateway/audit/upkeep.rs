//! A running gateway's timers.

use std::sync::Arc;

use super::{Checkpoint, Entry, Event, Log, Reader};
use crate::config::Config;
use crate::store;

impl Log {
    /// Starts a running gateway's timers: heartbeats, checkpoints and retention.
    pub fn maintain(&self, config: &Arc<Config>) -> miette::Result<()> {
        let (log, config) = (self.clone(), config.clone());
        tokio::spawn(async move {
            loop {
                if let Err(error) = store::within(config.limits.commit.0 * 2, log.beat()).await {
                    tracing::warn!("cannot record a heartbeat: {error}");
                }
                tokio::time::sleep(config.audit.heartbeat.0).await;
            }
        });
        Ok(())
    }

    /// Records that the gateway runs, with the checkpoints that no other log has recorded yet.
    async fn beat(&self) -> store::Result<()> {
        let (own, mut reader) = (self.id(), Reader::open(self.state()).await?);
        let (logs, keys) = (reader.source.unwitnessed().await?, reader.public_keys().await?);
        drop(reader);
        let witnessed = logs.iter().filter_map(|log| Checkpoint::open(&log.checkpoint, &keys));
        let witnessed = Vec::from_iter(witnessed.filter(|seen| seen.log != own));
        self.append(Entry::new(None, Event::Heartbeat { witnessed: witnessed.clone() })).await?;
        // Outside the commit, where two gateways that witness each other would deadlock.
        let mut db = self.state().store.connection().await?;
        for seen in witnessed {
            store::log::mark_witnessed(&mut db, &seen.log, seen.size.cast_signed()).await?;
        }
        Ok(())
    }
}
