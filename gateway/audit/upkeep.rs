//! A running gateway's timers, and the change of its signing key.

use std::sync::Arc;
use std::time::Duration;

use super::checkpoint::Signer;
use super::outlets::Outlets;
use super::{Checkpoint, Entry, Event, Log, PublicKey, Reader, retention};
use crate::config::Config;
use crate::store::log::LogRow;
use crate::store::{self, within};

impl Log {
    /// Starts a running gateway's timers: heartbeats, checkpoints and retention.
    pub fn maintain(&self, config: &Arc<Config>) -> miette::Result<()> {
        let outlets = Outlets::new(config)?;
        self.outlets().get_or_init(|| outlets);
        let (log, every) = (self.clone(), config.audit.heartbeat.0);
        tokio::spawn(async move {
            loop {
                if let Err(error) = log.beat().await {
                    tracing::warn!("cannot record a heartbeat: {error}");
                }
                tokio::time::sleep(every).await;
            }
        });
        let Some(period) = config.audit.content_period() else { return Ok(()) };
        let (log, config) = (self.clone(), config.clone());
        tokio::spawn(async move {
            loop {
                let unseen = indicatif::ProgressBar::hidden();
                if let Err(error) = retention::apply(&log, &config.audit, None, &unseen).await {
                    tracing::warn!("cannot apply retention: {error}");
                }
                let every = period.clamp(Duration::from_secs(1), Duration::from_hours(1));
                tokio::time::sleep(every).await;
            }
        });
        Ok(())
    }

    /// Genuine checkpoints that no other log has recorded yet, which it also exports.
    async fn news(&self) -> store::Result<Vec<Checkpoint>> {
        let read = async {
            let mut reader = Reader::open(self.state()).await?;
            store::Result::Ok((reader.source.unwitnessed().await?, reader.public_keys().await?))
        };
        let (logs, keys) = within(self.patience(), read).await?;
        let open = |log: LogRow| Some((Checkpoint::open(&log.checkpoint, &keys)?, log));
        let (seen, logs): (Vec<_>, Vec<_>) = logs.into_iter().filter_map(open).unzip();
        if let Some(outlets) = self.outlets().get() {
            outlets.send(&logs).await;
        }
        Ok(seen)
    }

    pub(super) async fn export_last(&self) {
        if self.outlets().get().is_some_and(Outlets::any)
            && let Err(error) = self.news().await
        {
            tracing::warn!("cannot export the last checkpoint: {error}");
        }
    }

    /// Records that the gateway runs, with other logs' checkpoints so that none vanishes unseen.
    async fn beat(&self) -> store::Result<()> {
        let (own, mut witnessed) = (self.id(), self.news().await?);
        witnessed.retain(|seen| seen.log != own);
        self.append(Entry::new(None, Event::Heartbeat { witnessed: witnessed.clone() })).await?;
        // Outside the commit, where two gateways that witness each other would deadlock.
        for seen in witnessed {
            within(self.patience(), async {
                let mut db = self.state().store.connection().await?;
                store::log::mark_witnessed(&mut db, &seen.log, seen.size.cast_signed()).await
            })
            .await?;
        }
        Ok(())
    }
}

/// Makes a new signing key. Every gateway signs with it from its next commit on.
pub async fn rotate_key(log: &Log, by: &str) -> store::Result<PublicKey> {
    let (state, mut batch) = (log.state(), log.begin().await?);
    store::log::lock_erasure(batch.connection(), state.store.dialect()).await?;
    let old = Signer::current(batch.connection(), &state.keys).await?;
    let new = Signer::create(batch.connection(), &state.keys, old.generation + 1).await?;
    store::log::next_epoch(batch.connection()).await?;
    batch.push(Entry::admin("rotate_key", Some(by), Some(&new.public.to_string())));
    batch.commit().await?;
    Ok(new.public)
}
