//! Logs, records, content and rule snapshots.

mod backward;
mod by_actor;
pub mod compression;
mod erase;
mod files;
pub mod format1;
mod misindexed;
mod read;
mod scan;
mod segment;
pub mod segments;
pub mod snapshots;

mod write;

pub use by_actor::*;
pub use erase::*;
pub use files::*;
pub use misindexed::misindexed;
pub use read::*;
pub use scan::{Order, Prefilter, Scan};
pub use segment::{Header, Segment};
pub use write::*;

/// The pause between the steps of a long job. SQLite's waiting writers poll for its one lock.
pub const STEP_PAUSE: std::time::Duration = std::time::Duration::from_millis(25);

/// One log and its latest checkpoint.
#[derive(Debug, Clone)]
pub struct LogRow {
    pub id: String,
    pub size: i64,
    pub checkpoint: String,
    pub sealed: bool,
}

/// A record as stored. Text is read as bytes, so that damage to it can be named.
#[derive(Debug, Clone, Default)]
pub struct Row {
    pub log: String,
    pub seq: i64,
    pub time: i64,
    pub actor: Option<Vec<u8>>,
    pub leaf: Vec<u8>,
    pub tag: Vec<u8>,
    pub content: Option<Vec<u8>>,
}

/// A whole subtree of records that retention removed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gap {
    pub seq: i64,
    pub size: i64,
    pub hash: Vec<u8>,
    pub tag: Vec<u8>,
}

/// A key to one actor's content in the records from `since` until `expires`.
#[derive(Debug, Clone)]
pub struct DataKey {
    pub id: i64,
    /// Empty for records that are on no actor's timeline.
    pub actor: String,
    pub since: i64,
    pub expires: i64,
    pub wrapped: Vec<u8>,
}

pub struct Chunk {
    pub data_key: i64,
    pub number: i64,
    pub data: Vec<u8>,
}

/// What orders records in time: the time, the log and the position.
pub type SortKey = (i64, String, i64);

/// The place just before every record of this time.
pub fn start_of(time: i64) -> SortKey {
    (time, String::new(), 0)
}

impl Row {
    pub fn sort_key(&self) -> SortKey {
        (self.time, self.log.clone(), self.seq)
    }

    /// Erased content leaves a tag of 16 bytes.
    pub fn has_content(&self) -> bool {
        self.content.as_ref().is_some_and(|content| content.len() > 16)
    }

    fn weight(&self) -> usize {
        self.leaf.len() + self.content.as_ref().map_or(0, Vec::len)
    }
}
