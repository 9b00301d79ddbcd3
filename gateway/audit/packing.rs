//! Turns an entry's content into what is stored: hashed, compressed and cut into chunks.
//!
//! This needs no key and no place in the log, so it happens before the writer is reached.

use std::io;

use fastcdc::v2020::FastCDC;

use super::queue::ENTRY_OVERHEAD;
use super::record::Unplaced;
use super::tree::{Hash, sha256};
use crate::base::text;
use crate::model::{Captured, Content, Disposition, Entry, Event, Record, Subject};
use crate::store;

pub const SALT: usize = 16;
/// Below this, compressing costs more time than the space is worth.
const COMPRESS_FROM: usize = 1536;
/// Cuts depend on the bytes around them, so a conversation that is sent again with one more turn
/// is cut in the same places.
const AVERAGE_CHUNK: usize = 4 << 10;
const MIN_CHUNK: usize = 2 << 10;
const MAX_CHUNK: usize = 32 << 10;
const CHUNK_FROM: usize = 8 << 10;
/// From this size on, packing would hold up other calls on the same thread.
const HEAVY: usize = 64 << 10;
/// A tool's name is the agent's text, and unlike content it cannot be erased.
const MAX_ACTION_LENGTH: usize = 256;

/// An entry that lacks only its position in the log.
pub struct Draft {
    /// In milliseconds.
    pub time: i64,
    pub subject: Option<Subject>,
    /// The hold that a decision names.
    pub hold: Option<String>,
    /// The hash of the rules that it names.
    pub snapshot: Option<String>,
    pub is_forwarded: bool,
    pub is_seal: bool,
    pub is_heartbeat: bool,
    pub leaf: Unplaced,
    pub packed: Option<Packed>,
}

pub struct Packed {
    pub salt: [u8; SALT],
    pub body: Body,
}

pub enum Body {
    Plain(Vec<u8>),
    Compressed(Vec<u8>),
    /// Each chunk's hash, and the chunk compressed.
    Chunks(Vec<(Hash, Vec<u8>)>),
}

pub fn commitment(salt: &[u8], content: &[u8]) -> String {
    hex::encode(sha256(&[salt, content]))
}

pub fn decompress(compressed: &[u8]) -> io::Result<Vec<u8>> {
    zstd::bulk::decompress(compressed, MAX_CHUNK)
}

impl Entry {
    /// About how many bytes of bodies its content holds.
    pub(super) fn weight(&self) -> usize {
        let kept = |body: &Captured| body.kept.0.len();
        match &self.content {
            None | Some(Content::Run(_) | Content::Account(_)) => 0,
            Some(Content::Files(files)) => files
                .iter()
                .map(|file| file.path.len() + file.diff.as_ref().map_or(0, String::len))
                .sum(),
            Some(Content::Text(text)) => text.len(),
            Some(Content::Call { call, .. }) => call.weight(),
            Some(Content::Outcome(outcome)) => {
                outcome.sent.as_ref().map_or(0, kept)
                    + outcome.reply.as_ref().map_or(0, |reply| kept(&reply.body))
            }
        }
    }

    pub(super) fn is_heavy(&self) -> bool {
        self.weight() >= HEAVY
    }
}

impl Draft {
    /// Packs the entry, on another thread if it is large.
    pub async fn pack_async(entry: Entry) -> store::Result<Self> {
        let draft = match entry.is_heavy() {
            true => {
                tokio::task::spawn_blocking(|| Self::pack(entry)).await.map_err(io::Error::from)
            }
            false => Ok(Self::pack(entry)),
        };
        draft.flatten().map_err(|error| sqlx::Error::Encode(error.into()).into())
    }

    pub fn pack(mut entry: Entry) -> io::Result<Self> {
        if let Event::Decision(decided) = &mut entry.event
            && decided.action.len() > MAX_ACTION_LENGTH
        {
            decided.action = text::shorten(&decided.action, MAX_ACTION_LENGTH).into_owned();
        }
        let mut hash = None;
        let mut packed = None;
        if let Some(content) = &entry.content {
            let mut json = Vec::with_capacity(entry.weight() + 640);
            serde_json::to_writer(&mut json, content)?;
            let salt = rand::random::<[u8; SALT]>();
            hash = Some(commitment(&salt, &json));
            packed = Some(Packed { salt, body: Body::of(json)? });
        }
        let Entry { time, subject, event, .. } = entry;
        let record = Record { id: Unplaced::BLANK_ID, time, subject, event, commitment: hash };
        let decided = record.event.decided();
        Ok(Self {
            time: time.as_millisecond(),
            is_seal: matches!(record.event, Event::Sealed),
            is_heartbeat: matches!(record.event, Event::Heartbeat { .. }),
            is_forwarded: decided.is_some_and(|it| it.disposition == Disposition::Forwarded),
            hold: decided.and_then(|decided| decided.hold.clone()),
            leaf: Unplaced::new(&record)?,
            subject: record.subject,
            packed,
            snapshot: match record.event {
                Event::Decision(decided) => Some(decided.snapshot),
                Event::Rules { snapshot } => Some(snapshot),
                _ => None,
            },
        })
    }

    pub fn actor(&self) -> Option<&str> {
        self.subject.as_ref().map(|subject| subject.actor.as_str())
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        ENTRY_OVERHEAD
            + self.packed.as_ref().map_or(0, |packed| match &packed.body {
                Body::Plain(bytes) | Body::Compressed(bytes) => bytes.len(),
                Body::Chunks(chunks) => chunks.iter().map(|(_, chunk)| chunk.len()).sum(),
            })
    }
}

impl Body {
    fn of(json: Vec<u8>) -> io::Result<Self> {
        if json.len() < COMPRESS_FROM {
            return Ok(Self::Plain(json));
        }
        let mut zstd = zstd::bulk::Compressor::new(1)?;
        if json.len() < CHUNK_FROM {
            return zstd.compress(&json).map(Self::Compressed);
        }
        let pack = |cut: fastcdc::v2020::Chunk| {
            let chunk = json.get(cut.offset..cut.offset + cut.length).unwrap_or_default();
            let mut compressed = zstd.compress(chunk)?;
            compressed.shrink_to_fit();
            Ok((sha256(&[chunk]), compressed))
        };
        let chunks = FastCDC::new(&json, MIN_CHUNK, AVERAGE_CHUNK, MAX_CHUNK).map(pack);
        chunks.collect::<io::Result<_>>().map(Self::Chunks)
    }
}
