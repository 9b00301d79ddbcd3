//! The log: what is recorded, how it is committed, and how it is read and proved.

mod batch;
pub mod bundle;
mod checkpoint;
mod chunks;
mod doubt;
pub mod erase;
mod filter;
mod head;
mod keyring;
mod large;
mod packing;
mod progress;
mod proof;
mod queue;
mod quota;
mod reader;
mod record;
pub mod retention;
pub mod rollback;
pub mod rotation;
mod search;
pub mod sinks;
pub mod snapshots;
#[cfg(test)]
mod tests;
pub mod tree;
mod upkeep;
mod verify;
mod walk;
mod writer;

use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use crate::base::config::{FilePath, Period, Template};
pub use batch::Batch;
pub use checkpoint::PublicKey;
pub use filter::Filter;
pub use packing::Prepared;
pub use progress::{NoProgress, Progress};
pub use proof::{Committed, Unacknowledged};
pub use queue::gather;
pub use reader::{Damage, Reader, Stored, content};
pub use search::{Cursor, Search, Unread};

pub use verify::{Report, verify};
pub use writer::Log;

/// `[audit]`.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How often a gateway records that it runs, and exports checkpoints.
    heartbeat: Period,
    /// Where checkpoints are appended and posted, out of reach of whoever can change the store.
    checkpoint_file: Option<Spanned<FilePath>>,
    checkpoint_url: Option<Spanned<Template>>,
    keep_content: Option<retention::RetentionPeriod>,
    keep_records: Option<retention::RetentionPeriod>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            heartbeat: Period::seconds(60),
            checkpoint_file: None,
            checkpoint_url: None,
            keep_content: None,
            keep_records: None,
        }
    }
}

impl Config {
    /// Content never outlasts its record.
    pub fn content_period(&self) -> Option<Duration> {
        self.keep_content.into_iter().chain(self.keep_records).min().map(|period| period.0)
    }

    /// A key and its chunks go only with the last content under it, so it is not used for long.
    fn key_lifetime(&self) -> Duration {
        self.content_period().unwrap_or(Duration::MAX).min(Duration::from_hours(1))
    }
}
