//! A segment: some neighbouring records of one log, stored as one row.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use sha2::{Digest, Sha256};

use super::Row;
use super::compression::{compress, decompress};
use crate::store::Result;

/// Reading one record unpacks its whole segment, and erasing one rewrites it.
const MAX_RECORDS: usize = 64;
const MAX_BYTES: usize = 256 << 10;
/// No gateway writes nearly so much. It bounds what a damaged row can ask for.
const MAX_UNPACKED: usize = 64 << 20;
pub(super) const MINUTE: i64 = 60_000;
const ACTOR_HASH_LENGTH: usize = 8;

/// What a segment is found by. Removing records from it changes only `actors`.
#[derive(Debug, Clone)]
pub struct Header {
    pub log: String,
    pub first_seq: i64,
    pub last_seq: i64,
    /// Its records' earliest and latest times. They lie in one minute, which bounds a search.
    pub since: i64,
    pub until: i64,
    /// The hash of each actor that has a record in it.
    pub actors: String,
}

#[derive(Debug, Clone)]
pub struct Segment {
    pub header: Header,
    pub leaves: Vec<u8>,
    pub contents: Vec<u8>,
}

#[derive(Message)]
struct Leaves {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Leaf>,
}

/// The part of a record that is not encrypted.
#[derive(Message)]
struct Leaf {
    #[prost(int64, tag = "1")]
    seq_offset: i64,
    #[prost(int64, tag = "2")]
    time_offset: i64,
    #[prost(bytes, optional, tag = "3")]
    actor: Option<Vec<u8>>,
    #[prost(bytes, tag = "4")]
    json: Vec<u8>,
}

#[derive(Message)]
struct Contents {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Content>,
}

#[derive(Message)]
struct Content {
    #[prost(bytes, tag = "1")]
    tag: Vec<u8>,
    #[prost(bytes, optional, tag = "2")]
    sealed: Option<Vec<u8>>,
}

/// The start of the minute that holds this time.
pub(super) fn minute_of(time: i64) -> i64 {
    time.saturating_sub(time.rem_euclid(MINUTE))
}

/// Actors may share one, so whoever searches by it checks each record.
pub(super) fn actor_hash(actor: &[u8]) -> String {
    BASE64_STANDARD.encode(Sha256::digest(actor).split_at(ACTOR_HASH_LENGTH / 4 * 3).0)
}

impl Header {
    pub(super) fn actor_hashes(&self) -> impl Iterator<Item = &str> {
        self.actors.as_bytes().chunks(ACTOR_HASH_LENGTH).flat_map(str::from_utf8)
    }

    /// Whether searches by position, time and actor all come to this record.
    pub(super) fn leads_to(&self, row: &Row) -> bool {
        self.seqs().contains(&row.seq)
            && (self.since..=self.until).contains(&row.time)
            && minute_of(row.time) == minute_of(self.since)
            && row
                .actor
                .as_deref()
                .map(actor_hash)
                .is_none_or(|hash| self.actor_hashes().any(|listed| listed == hash))
    }

    fn seqs(&self) -> RangeInclusive<i64> {
        self.first_seq..=self.last_seq
    }
}

impl Segment {
    /// Packs records that come in the order of their logs and positions.
    pub fn pack(rows: Vec<Row>) -> Result<Vec<Self>> {
        let mut segments = Vec::new();
        let mut rows = rows.into_iter().peekable();
        while let Some(first) = rows.next() {
            let Row { seq, time, .. } = first;
            let mut header = Header {
                log: first.log.clone(),
                first_seq: seq,
                last_seq: seq,
                since: time,
                until: time,
                actors: String::new(),
            };
            let mut bytes = first.weight();
            let mut own = vec![first];
            while own.len() < MAX_RECORDS
                && bytes < MAX_BYTES
                && let Some(row) = rows
                    .next_if(|row| row.log == header.log && minute_of(row.time) == minute_of(time))
            {
                header.last_seq = row.seq;
                header.since = header.since.min(row.time);
                header.until = header.until.max(row.time);
                bytes += row.weight();
                own.push(row);
            }
            segments.push(Self::with_rows(header, own)?);
        }
        Ok(segments)
    }

    pub fn with_rows(mut header: Header, rows: Vec<Row>) -> Result<Self> {
        let actors = BTreeSet::from_iter(rows.iter().filter_map(|row| row.actor.as_deref()));
        header.actors = actors.into_iter().map(actor_hash).collect();
        let split = |row: Row| {
            let seq_offset = row.seq.wrapping_sub(header.first_seq);
            let time_offset = row.time.wrapping_sub(header.since);
            let leaf = Leaf { seq_offset, time_offset, actor: row.actor, json: row.leaf };
            (leaf, Content { tag: row.tag, sealed: row.content })
        };
        let (leaves, contents) = rows.into_iter().map(split).unzip();
        let leaves = compress(&Leaves { all: leaves }.encode_to_vec()).map_err(sqlx::Error::Io)?;
        Ok(Self { header, leaves, contents: Contents { all: contents }.encode_to_vec() })
    }

    /// `None` if it is damaged.
    pub fn unpack(&self) -> Option<Vec<Row>> {
        let mut rows = self.unpack_leaves()?;
        let contents = Contents::decode(&*self.contents).ok()?.all;
        if contents.len() != rows.len() {
            return None;
        }
        for (row, Content { tag, sealed }) in rows.iter_mut().zip(contents) {
            (row.tag, row.content) = (tag, sealed);
        }
        Some(rows)
    }

    /// The same, with no tag or content.
    pub fn unpack_leaves(&self) -> Option<Vec<Row>> {
        let Header { log, first_seq, since, .. } = &self.header;
        let row = |leaf: Leaf| Row {
            log: log.clone(),
            seq: first_seq.wrapping_add(leaf.seq_offset),
            time: since.wrapping_add(leaf.time_offset),
            actor: leaf.actor,
            leaf: leaf.json,
            ..Row::default()
        };
        let leaves = Leaves::decode(&*decompress(&self.leaves, MAX_UNPACKED).ok()?).ok()?;
        Some(leaves.all.into_iter().map(row).collect())
    }

    /// If it is damaged, its records come back empty, so that readers name each as altered.
    pub fn rows(&self) -> Vec<Row> {
        let Header { log, since, .. } = &self.header;
        let empty = |seq| Row { log: log.clone(), seq, time: *since, ..Row::default() };
        self.unpack().unwrap_or_else(|| self.header.seqs().take(MAX_RECORDS).map(empty).collect())
    }

    /// Whether a leaf in it names this actor, whatever its header says.
    pub fn names(&self, actor: &str) -> bool {
        let member = super::actor_member(actor);
        let leaves = decompress(&self.leaves, MAX_UNPACKED).unwrap_or_default();
        memchr::memmem::find(&leaves, member.as_bytes()).is_some()
    }

    pub fn weight(&self) -> usize {
        self.leaves.len() + self.contents.len()
    }
}
