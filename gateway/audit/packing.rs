//! Turns an entry's content into what is stored: hashed, compressed and cut into chunks.
//!
//! This needs no key and no place in the log, so it happens before the writer is reached.

use std::io::{self, Write};
use std::sync::Arc;

use super::chunks::{Chunk, Cutter};
use super::queue::ENTRY_OVERHEAD;
use super::record::Unplaced;
use super::tree::sha256;
use crate::base::heavy;
use crate::base::random::random_id;
use crate::base::text;
use crate::model::{self, Call, History, HttpCall, Payload};
use crate::model::{Captured, Content, Disposition, Entry, Event, Record, Subject};
use crate::store;
use crate::store::log::compression;

pub const SALT: usize = 16;
/// Below this, compressing costs more time than the space is worth.
const COMPRESS_FROM: usize = 256;
const CHUNK_FROM: usize = 8 << 10;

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
    pub is_outcome: bool,
    pub is_seal: bool,

    pub leaf: Unplaced,
    pub packed: Option<Packed>,
}

pub struct Packed {
    pub salt: [u8; SALT],
    pub body: Body,
    /// Its chunks are in the store, and kept here only in case their key is replaced.
    is_stored_ahead: bool,
}

/// Large content that is packed but for a call's history, which only its transaction knows.
pub struct Prepared {
    of: Content,
    salt: [u8; SALT],
    cutter: Cutter,
    pub(super) is_stored_ahead: bool,
}

pub enum Body {
    Small {
        /// The start of a call's content, which describes its actor and so is stored once.
        start: Option<Chunk>,
        rest: Vec<u8>,
        is_compressed: bool,
    },
    Chunks(Vec<Chunk>),
}

pub fn commitment(salt: &[u8], content: &[u8]) -> String {
    hex::encode(sha256(&[salt, content]))
}

impl Content {
    /// About how many bytes of bodies it holds.
    pub fn weight(&self) -> usize {
        let kept = |body: &Captured| body.kept.0.len();
        match self {
            Self::Run(_) | Self::Account(_) => 0,
            Self::Files(files) => files
                .iter()
                .map(|file| file.path.len() + file.diff.as_ref().map_or(0, String::len))
                .sum(),
            Self::Text(text) => text.len(),
            Self::Held(held) => held.new_destinations.iter().map(String::len).sum(),
            Self::Evidence(evidence) => {
                let refs = evidence.push.iter().flat_map(|push| &push.refs);
                let files = refs.flat_map(|change| &change.files).flat_map(|files| &files.listed);
                let excerpts =
                    evidence.sources.iter().flat_map(|one| &one.excerpt).map(String::len);
                files.map(|file| file.path.len() + file.diff.size()).chain(excerpts).sum()
            }
            Self::Call { call, .. } => call.weight(),
            Self::Outcome(outcome) => {
                outcome.sent.as_ref().map_or(0, kept)
                    + outcome.reply.as_ref().map_or(0, |reply| kept(&reply.body))
            }
        }
    }
}

impl Entry {
    pub(super) fn weight(&self) -> usize {
        self.content.as_ref().map_or(0, Content::weight)
    }

    pub(super) fn actor(&self) -> &str {
        self.subject.as_ref().map_or("", |subject| &subject.actor)
    }
}

impl Prepared {
    pub(super) fn new(actor: &str, content: &Content) -> io::Result<Self> {
        let mut of = content.clone();
        if let Content::Call { history, gains, .. } = &mut of {
            (*history, *gains) = (History::default(), Vec::new());
        }
        let salt = rand::random::<[u8; SALT]>();
        let mut cutter = Cutter::new(actor, &salt);
        write_json(&mut cutter, &of)?;
        Ok(Self { of, salt, cutter, is_stored_ahead: false })
    }

    pub(super) fn chunks(&self) -> &[Chunk] {
        &self.cutter.chunks
    }

    pub(super) fn is_of(&self, entry: &Entry) -> bool {
        match (&self.of, &entry.content) {
            (
                Content::Call { call, actor, .. },
                Some(Content::Call { call: other, actor: by, .. }),
            ) => Arc::ptr_eq(call, other) && Arc::ptr_eq(actor, by),
            (Content::Outcome(outcome), Some(Content::Outcome(other))) => {
                Arc::ptr_eq(outcome, other)
            }
            _ => false,
        }
    }

    fn finish(mut self, content: &Content) -> io::Result<(String, Packed)> {
        if let Content::Call { history, gains, .. } = content {
            // These are the last members of the inner of two objects.
            let end = &mut self.cutter.pending;
            end.truncate(end.len() - 2);
            if !history.is_empty() {
                write!(end, r#","history":{}"#, serde_json::to_string(history)?)?;
            }
            if !gains.is_empty() {
                write!(end, r#","gains":{}"#, serde_json::to_string(gains)?)?;
            }
            end.extend(b"}}");
        }
        let (commitment, chunks) = self.cutter.finish()?;
        let Self { salt, is_stored_ahead, .. } = self;
        Ok((commitment, Packed { salt, body: Body::Chunks(chunks), is_stored_ahead }))
    }
}

impl Packed {
    /// Gives its commitment too.
    fn of(actor: &str, content: &Content) -> io::Result<(String, Self)> {
        if content.weight() >= CHUNK_FROM {
            return Prepared::new(actor, content)?.finish(content);
        }
        let mut json = Vec::with_capacity(content.weight() + 640);
        serde_json::to_writer(&mut json, content)?;
        if json.len() >= CHUNK_FROM {
            return Prepared::new(actor, content)?.finish(content);
        }
        let salt = rand::random::<[u8; SALT]>();
        let commitment = commitment(&salt, &json);
        // Content is only joined again, so a cut in another place would do no harm.
        let cut = memchr::memmem::find(&json, br#""call":{"type":"#)
            .filter(|_| matches!(content, Content::Call { .. }));
        let (start, rest) = json.split_at(cut.unwrap_or_default());
        let is_compressed = rest.len() >= COMPRESS_FROM;
        let body = Body::Small {
            start: cut.map(|_| Chunk::new(start)).transpose()?,
            rest: if is_compressed { compression::compress(rest)? } else { rest.into() },
            is_compressed,
        };
        Ok((commitment, Self { salt, body, is_stored_ahead: false }))
    }
}

impl Draft {
    pub fn pack(entry: Entry) -> store::Result<Self> {
        Self::pack_prepared(entry, None)
    }

    /// `prepared` must be of this entry's content.
    pub fn pack_prepared(entry: Entry, prepared: Option<Prepared>) -> store::Result<Self> {
        let work = if prepared.is_some() { 0 } else { entry.weight() };
        let draft = heavy::off_worker(work, || Self::new(entry, prepared));
        draft.map_err(|error| sqlx::Error::Encode(error.into()).into())
    }

    fn new(mut entry: Entry, prepared: Option<Prepared>) -> io::Result<Self> {
        if let Event::Decision(decided) = &mut entry.event
            && decided.action.len() > MAX_ACTION_LENGTH
        {
            decided.action = text::shorten(&decided.action, MAX_ACTION_LENGTH).into_owned();
        }
        let packed = entry.content.as_ref().map(|content| match prepared {
            Some(prepared) => prepared.finish(content),
            None => Packed::of(entry.actor(), content),
        });
        let (hash, packed) = packed.transpose()?.unzip();
        let Entry { time, subject, event, .. } = entry;
        let record = Record { id: Unplaced::BLANK_ID, time, subject, event, commitment: hash };
        let decided = record.event.decided();
        Ok(Self {
            time: time.as_millisecond(),
            is_outcome: matches!(record.event, Event::Outcome { .. }),
            is_seal: matches!(record.event, Event::Sealed),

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
                Body::Small { start, rest, .. } => {
                    start.as_ref().map_or(0, Chunk::weight) + rest.len()
                }
                Body::Chunks(chunks) if packed.is_stored_ahead => chunks.len() * size_of::<Chunk>(),
                Body::Chunks(chunks) => chunks.iter().map(Chunk::weight).sum(),
            })
    }
}

/// Writes what `serde_json` would. A body of text is most of a prompt, and is escaped with SIMD.
fn write_json(to: &mut impl Write, content: &Content) -> io::Result<()> {
    const PIECE: usize = 16 << 10;
    let Content::Call { actor, call, history, gains } = content else {
        return Ok(serde_json::to_writer(to, content)?);
    };
    let http = call.as_http().filter(|http| !http.body.is_streamed());
    let Some((http, Ok(mut text))) = http.map(|it| (it, str::from_utf8(it.body.bytes()))) else {
        return Ok(serde_json::to_writer(to, content)?);
    };
    let stand_in = random_id::<32>();
    let body = model::Body::Whole(Payload(stand_in.clone().into()));
    let call = Arc::new(Call::Http(HttpCall { body, ..http.clone() }));
    let (actor, history, gains) = (actor.clone(), history.clone(), gains.clone());
    let frame = Content::Call { actor, call, history, gains };
    let frame = serde_json::to_string(&frame)?;
    let (before, after) = frame.split_once(&stand_in).ok_or(io::ErrorKind::InvalidData)?;
    to.write_all(before.as_bytes())?;
    let mut quoted = Vec::new();
    while !text.is_empty() {
        let piece;
        (piece, text) = text.split_at(text.floor_char_boundary(PIECE));
        quoted.clear();
        json_escape_simd::escape_into(piece, &mut quoted);
        to.write_all(quoted.get(1..quoted.len() - 1).unwrap_or_default())?;
    }
    to.write_all(after.as_bytes())
}
