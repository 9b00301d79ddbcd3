//! What SQLite needs between commits, done while the calls just answered go on their way.
//!
//! A failure loses nothing, and the work is left for the next time.

use super::Log;
use crate::store::{self, log};

/// Each search by actor reads up to so many unfiled entries, and calls wait for their filing.
const FILE_AT: usize = 16_384;
const COPY_BACK_AT: usize = 512;

/// The records since each chore was last done.
#[derive(Default)]
pub struct Chores {
    unfiled: usize,
    uncopied: usize,
}

impl Chores {
    pub async fn after(&mut self, records: usize, log: &Log) {
        self.unfiled += records;
        self.uncopied += records;
        if self.unfiled >= FILE_AT {
            self.unfiled = 0;
            file(log).await;
        } else if self.uncopied >= COPY_BACK_AT {
            self.uncopied = 0;
            let _ = store::within(log.patience(), log::copy_back(&log.state().store)).await;
        }
    }
}

pub async fn file(log: &Log) {
    let filed = store::within(log.patience(), log::file_by_actor(&log.state().store));
    if let Err(error) = filed.await {
        tracing::warn!("cannot file new records by actor: {error}");
    }
}
