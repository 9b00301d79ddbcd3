//! Looks through text for secrets, whole or piece by piece.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::formats;
use super::own_token::OwnToken;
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
    token: Option<OwnToken>,
    /// The kinds of well-known secret seen, if they are looked for.
    kinds: Option<BTreeSet<&'static str>>,
    /// The end of the stream so far, for matches that cross into the next piece.
    tail: Vec<u8>,
}

impl Scanner {
    /// Looks for the gateway's secrets.
    pub fn new(vault: Arc<Vault>) -> Self {
        Self { vault, token: None, kinds: None, tail: Vec::new() }
    }

    /// Looks for the agent's token too, if it has one.
    pub fn with_token(self, token: Option<OwnToken>) -> Self {
        Self { token, ..self }
    }

    /// Looks for well-known formats too.
    pub fn with_formats(self) -> Self {
        Self { kinds: Some(BTreeSet::new()), ..self }
    }

    pub fn kinds(&self) -> impl Iterator<Item = &'static str> {
        self.kinds.iter().flatten().copied()
    }

    /// Scans a piece. A word at its end may go on, so its format is judged later.
    pub fn feed(&mut self, piece: &[u8]) -> Result<(), Leak> {
        let text = [&self.tail, piece].concat();
        let word = if self.kinds.is_some() { formats::trailing_word(&text) } else { 0 };
        let unfinished = if word < formats::MAX_LENGTH { word } else { 0 };
        self.search(&text, self.tail.len(), unfinished)?;
        self.tail = text.get(text.len().saturating_sub(self.overlap())..).unwrap_or(&text).into();
        Ok(())
    }

    /// Judges the word at the stream's end as it stands. The stream may still go on.
    pub fn flush(&mut self) -> Result<(), Leak> {
        let tail = self.tail.clone();
        self.search(&tail, tail.len(), 0)
    }

    /// Scans a whole text, which is no part of the stream.
    pub fn scan(&mut self, text: &[u8]) -> Result<(), Leak> {
        self.search(text, 0, 0)
    }

    /// How much of the stream's end must be searched again with the next piece.
    fn overlap(&self) -> usize {
        let for_formats = if self.kinds.is_some() { 3 * formats::MAX_LENGTH } else { 0 };
        let for_vault = self.vault.matcher().as_ref().map_or(0, |matcher| matcher.overlap());
        for_formats.max(for_vault).max(self.token.as_ref().map_or(0, OwnToken::overlap))
    }

    /// The first `seen` bytes were searched before. The last `unfinished` are a word that may go on.
    fn search(&mut self, text: &[u8], seen: usize, unfinished: usize) -> Result<(), Leak> {
        self.search_as_is(text, seen, unfinished)?;
        let finished = text.get(..text.len() - unfinished).unwrap_or_default();
        // Secrets are ASCII, or else UTF-8, which no other escape spells.
        let spells_ascii = |at: usize| matches!(finished.get(at + 4), Some(b'0'..=b'7') | None);
        if !memchr::memmem::find_iter(finished, br"\u00").any(spells_ascii) {
            return Ok(());
        }
        let seen = unescaped(text.get(..seen).unwrap_or_default()).len();
        self.search_as_is(&unescaped(finished), seen, 0)
    }

    fn search_as_is(&mut self, text: &[u8], seen: usize, unfinished: usize) -> Result<(), Leak> {
        if self.vault.matcher().as_ref().is_some_and(|matcher| matcher.is_match(text)) {
            return Err(Leak::Credential);
        }
        let token = self.token.as_ref();
        if token.is_some_and(|token| token.is_in(text) || has_live_builtin(text)) {
            return Err(Leak::AgentToken);
        }
        if let Some(kinds) = &mut self.kinds {
            // An early match was judged before, when what led up to it was still in view.
            let found = formats::find(text.get(..text.len() - unfinished).unwrap_or_default());
            let new = found.filter(|(_, end)| end + formats::MAX_LENGTH >= seen);
            kinds.extend(new.map(|(kind, _)| kind));
        }
        Ok(())
    }
}

/// Undoes the escapes by which JSON can spell a plain character in a second way.
fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let literal = memchr::memchr(b'\\', text).unwrap_or(text.len());
        plain.extend_from_slice(text.split_off(..literal).unwrap_or_default());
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
