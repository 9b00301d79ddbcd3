//! The one reading of a body: decoded once and parsed once, for everything that looks into it.

use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use http::HeaderMap;
use parking_lot::Mutex;

use crate::base::coding::{self, Decoded, Encoding, Fault};
use crate::base::json::{Document, Invalid};

/// How far a body is decoded where no setting says.
pub const MAX_DECODED: usize = 64 << 20;

/// A call keeps a reading up to this many times the size of its body, or of `SMALL_BODY`. The
/// memory limit counts only the bytes that were sent.
const MAX_KEPT_RATIO: usize = 8;
const SMALL_BODY: usize = 16 << 10;

pub struct Reading {
    sent: Bytes,
    encoding: Encoding,
    decoded: Decoded,
    json: OnceLock<Result<Document<Bytes>, Invalid>>,
}

/// Holds a call's [`Reading`], which its clones share. It notices if the body or its coding changes.
#[derive(Default)]
pub struct ReadingCache(Mutex<Cached>);

#[derive(Default, Clone)]
struct Cached {
    in_use: Weak<Reading>,
    /// Keeps it alive between uses.
    kept: Option<Arc<Reading>>,
}

impl Reading {
    /// Stops decoding soon after `limit` bytes.
    pub fn new(headers: &HeaderMap, sent: &Bytes, limit: usize) -> Self {
        let encoding = Encoding::of(headers);
        let decoded = coding::decode(encoding, sent, limit);
        Self { sent: sent.clone(), encoding, decoded, json: OnceLock::new() }
    }

    /// As much as could be decoded. With a coding that cannot be undone, the bytes as sent.
    pub fn bytes(&self) -> &Bytes {
        &self.decoded.bytes
    }

    /// Whether [`Self::bytes`] differ from those that were sent.
    pub fn is_decompressed(&self) -> bool {
        self.encoding.is_compressed()
    }

    /// The whole body, if every server would decode the same, to no more than `limit` bytes.
    pub fn whole(&self, limit: usize) -> Result<&Bytes, Fault> {
        if self.is_decompressed() && self.bytes().len() > limit {
            return Err(Fault::TooLong(limit));
        }
        self.decoded.fault.map_or(Ok(self.bytes()), Err)
    }

    /// [`Self::bytes`] as JSON, after any byte order mark.
    pub fn json(&self) -> Result<&Document<Bytes>, &Invalid> {
        let parse = || {
            let text = self.bytes().strip_prefix("\u{feff}".as_bytes());
            Document::parse(self.bytes().slice_ref(text.unwrap_or(self.bytes())))
        };
        self.json.get_or_init(parse).as_ref()
    }

    fn serves(&self, headers: &HeaderMap, sent: &Bytes, limit: usize) -> bool {
        // It holds its bytes, so no others can be at their address.
        std::ptr::eq::<[u8]>(&*self.sent, &**sent)
            && self.encoding == Encoding::of(headers)
            && !matches!(self.decoded.fault, Some(Fault::TooLong(reached)) if reached < limit)
    }
}

impl ReadingCache {
    pub(super) fn get(&self, headers: &HeaderMap, sent: &Bytes, limit: usize) -> Arc<Reading> {
        let mut cached = self.0.lock();
        if let Some(reading) = cached.in_use.upgrade().filter(|r| r.serves(headers, sent, limit)) {
            return reading;
        }
        let reading = Arc::new(Reading::new(headers, sent, limit));
        let is_small = reading.bytes().len() / MAX_KEPT_RATIO <= sent.len().max(SMALL_BODY);
        cached.in_use = Arc::downgrade(&reading);
        cached.kept = is_small.then(|| reading.clone());
        reading
    }

    pub(super) fn release_if_large(&self) {
        let is_large = |reading: &mut Arc<Reading>| {
            reading.is_decompressed() && reading.bytes().len() > MAX_KEPT_RATIO * SMALL_BODY
        };
        self.0.lock().kept.take_if(is_large);
    }

    pub(super) fn release(&self) {
        *self.0.lock() = Cached::default();
    }
}

impl Clone for ReadingCache {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }
}

impl std::fmt::Debug for ReadingCache {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("ReadingCache")
    }
}
