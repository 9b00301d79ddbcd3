//! A record as it is hashed and stored.

use aws_lc_rs::hmac;

use super::tree::{Hash, Subtree};
use crate::keys::Root;
use crate::model::{Record, RecordId};
use crate::store;

/// The JSON of a [`Record`] that has yet to be given its id.
pub(super) struct Unplaced(Vec<u8>);

impl Unplaced {
    pub const BLANK_ID: RecordId = RecordId { log: String::new(), seq: 0 };
    const BLANK_START: &[u8] = br#"{"id":"-0"#;

    /// The record's id must be [`Self::BLANK_ID`].
    pub fn new(record: &Record) -> serde_json::Result<Self> {
        let mut json = Vec::with_capacity(448);
        serde_json::to_writer(&mut json, record)?;
        debug_assert!(json.starts_with(Self::BLANK_START));
        Ok(Self(json))
    }

    /// The leaf. A log's id is letters and digits, which need no escaping.
    pub fn at(&self, log: &str, seq: u64) -> Vec<u8> {
        let rest = self.0.get(Self::BLANK_START.len()..).unwrap_or_default();
        [br#"{"id":""#, log.as_bytes(), b"-", seq.to_string().as_bytes(), rest].concat()
    }
}

/// MACs under a key that is derived from the root secret.
///
/// A checkpoint shows that a log is damaged. These show where, and tell what the gateway removed
/// from what somebody else did.
#[derive(Clone)]
pub(super) struct Tags {
    /// The keys of replaced root secrets, each with the last log that it serves.
    earlier: Vec<(String, hmac::Key)>,
    current: hmac::Key,
}

impl Tags {
    pub fn new(root: &Root) -> Self {
        let (earlier, current) = root.tag_keys();
        Self { earlier, current }
    }

    fn tag(&self, log: &str, parts: &[&[u8]]) -> Vec<u8> {
        let earlier = self.earlier.iter().find(|(last, _)| log <= last.as_str());
        let key = earlier.map_or(&self.current, |(_, key)| key);
        hmac::sign(key, &parts.concat()).as_ref().iter().take(16).copied().collect()
    }

    pub fn record(&self, log: &str, leaf: &Hash) -> Vec<u8> {
        self.tag(log, &[b"r", leaf])
    }

    /// What stands in place of a record's erased content.
    pub fn erased(&self, log: &str, leaf: &Hash) -> Vec<u8> {
        self.tag(log, &[b"e", leaf])
    }

    pub fn gap(&self, log: &str, gap: &Subtree) -> Vec<u8> {
        let start = gap.start.to_be_bytes();
        let size = gap.size.to_be_bytes();
        self.tag(log, &[b"g", &start, &size, &gap.hash, log.as_bytes()])
    }

    /// A stored gap, if the gateway made it.
    pub fn open_gap(&self, log: &str, gap: &store::log::Gap) -> Option<Subtree> {
        let start = gap.seq.cast_unsigned();
        let size = gap.size.cast_unsigned();
        let subtree = Subtree { start, size, hash: gap.hash.as_slice().try_into().ok()? };
        (self.gap(log, &subtree) == gap.tag).then_some(subtree)
    }
}
