//! Edited rules, short enough for a URL: compressed with the rules that they started from as the dictionary.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use zstd::bulk::{Compressor, Decompressor};

use crate::policy::Snapshot;

/// Proxies commonly refuse a request line of 8 KiB.
const MAX_LENGTH: usize = 6000;
const MAX_UNPACKED: usize = 4 << 20;
/// No file has this name, so it replaces none.
pub const ADDED: &str = "<added rules>.cedar";

/// The new text of each file that differs, by its name.
#[derive(Default)]
pub struct Edits(pub BTreeMap<String, String>);

fn dictionary(base: &Snapshot) -> String {
    base.editable_files().map(|(_, text)| text).collect()
}

/// A browser sends a box's line ends as CRLF, whatever they were.
fn normal(text: &str) -> String {
    text.replace("\r\n", "\n")
}

impl Edits {
    /// `typed` has the text in each file's box, by the file's name.
    pub fn of(base: &Snapshot, typed: impl Fn(&str) -> Option<String>) -> Self {
        let differs = |(name, old): (&str, &str)| {
            let new = normal(&typed(name)?);
            (new.trim() != normal(old).trim()).then(|| (name.to_owned(), new))
        };
        Self(base.editable_files().chain([(ADDED, "")]).filter_map(differs).collect())
    }

    pub fn encode(&self, base: &Snapshot) -> Result<String, String> {
        if self.0.is_empty() {
            return Ok(String::new());
        }
        let plain = postcard::to_allocvec(&self.0).map_err(|error| error.to_string())?;
        let packed = Compressor::with_dictionary(12, dictionary(base).as_bytes())
            .and_then(|mut zstd| zstd.compress(&plain))
            .map_err(|error| error.to_string())?;
        Some(BASE64_URL_SAFE_NO_PAD.encode(packed)).filter(|text| text.len() <= MAX_LENGTH).ok_or(
            "these edits are too long for the console. Save them in a folder, and run `tollhouse replay --policies`".into(),
        )
    }

    pub fn decode(text: &str, base: &Snapshot) -> Result<Self, String> {
        let read = || {
            let packed = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
            let mut zstd = Decompressor::with_dictionary(dictionary(base).as_bytes()).ok()?;
            postcard::from_bytes(&zstd.decompress(&packed, MAX_UNPACKED).ok()?).ok()
        };
        match text.is_empty() {
            true => Ok(Self::default()),
            false => {
                read().map(Self).ok_or("the edits in this address are cut short or damaged".into())
            }
        }
    }
}
