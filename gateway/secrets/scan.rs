//! Looks through text for secrets, whole or piece by piece.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::formats;
use super::matcher::{MIN_HELD_PREFIX, SecretMatcher};
use super::tokens::has_live_builtin;
use super::vault::Vault;

/// A secret that must not pass, whatever policy says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Leak {
    Credential,
    AgentToken,
}

pub struct Scanner {
    vault: Arc<Vault>,
    token: Option<Arc<SecretMatcher>>,
    /// The kinds of well-known secret seen, if they are looked for.
    kinds: Option<BTreeSet<&'static str>>,
    /// The end of the stream so far, for matches that cross into the next piece.
    tail: Vec<u8>,
}

impl Scanner {
    pub fn new(vault: Arc<Vault>, token: Option<Arc<SecretMatcher>>, formats: bool) -> Self {
        Self { vault, token, kinds: formats.then(BTreeSet::new), tail: Vec::new() }
    }

    pub fn kinds(&self) -> impl Iterator<Item = &'static str> {
        self.kinds.iter().flatten().copied()
    }

    /// Scans a piece, and says how many bytes at the end of the stream are still in doubt.
    pub fn feed(&mut self, piece: &[u8]) -> Result<usize, Leak> {
        let mut text = std::mem::take(&mut self.tail);
        let known = text.len();
        text.extend_from_slice(piece);
        let word = if self.kinds.is_some() { formats::open_word(&text) } else { 0 };
        self.search(&text, known, if word < formats::LONGEST { word } else { 0 })?;
        let needles = self.vault.needles();
        let begun = needles.iter().chain(&self.token).map(|needles| needles.begun(&text)).max();
        let begun = begun.unwrap_or_default();
        let keep = if self.kinds.is_some() { begun.max(3 * formats::LONGEST) } else { begun };
        text.drain(..text.len().saturating_sub(keep));
        self.tail = text;
        Ok(word.max(if begun < MIN_HELD_PREFIX { 0 } else { begun }))
    }

    /// Scans the last piece of a text, which may be all of it. The next piece starts a new one.
    pub fn finish(&mut self, piece: &[u8]) -> Result<(), Leak> {
        match std::mem::take(&mut self.tail) {
            tail if tail.is_empty() => self.search(piece, 0, 0),
            tail => self.search(&[&tail, piece].concat(), tail.len(), 0),
        }
    }

    /// The first `known` bytes were seen before. The last `open` are a word that may go on.
    fn search(&mut self, text: &[u8], known: usize, open: usize) -> Result<(), Leak> {
        self.search_as_is(text, known, open)?;
        let closed = text.get(..text.len() - open).unwrap_or_default();
        if memchr::memmem::find(closed, br"\u00").is_none() {
            return Ok(());
        }
        let known = unescaped(text.get(..known).unwrap_or_default()).len();
        self.search_as_is(&unescaped(closed), known, 0)
    }

    fn search_as_is(&mut self, text: &[u8], known: usize, open: usize) -> Result<(), Leak> {
        if self.vault.needles().as_ref().is_some_and(|needles| needles.occur_in(text)) {
            return Err(Leak::Credential);
        }
        let own = self.token.as_ref();
        if own.is_some_and(|needles| needles.occur_in(text) || has_live_builtin(text)) {
            return Err(Leak::AgentToken);
        }
        if let Some(kinds) = &mut self.kinds {
            // An early match was judged before, when what led up to it was still in view.
            let found = formats::find(text.get(..text.len() - open).unwrap_or_default());
            let new = found.filter(|(_, end)| end + formats::LONGEST >= known);
            kinds.extend(new.map(|(kind, _)| kind));
        }
        Ok(())
    }
}

/// Undoes the escapes by which JSON can spell a plain character in a second way.
fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let mut byte = [0_u8];
        text = match text {
            [] => return plain,
            [b'\\', b'u', b'0', b'0', high, low, rest @ ..] => {
                let decoded = hex::decode_to_slice([*high, *low], &mut byte).is_ok();
                plain.push(if decoded { byte[0] } else { b'?' });
                rest
            }
            [b'\\', same @ (b'\\' | b'/' | b'"'), rest @ ..] | [same, rest @ ..] => {
                plain.push(*same);
                rest
            }
        };
    }
}
