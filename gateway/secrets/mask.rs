//! Overwrites secrets with `*`, byte for byte, so that no length changes.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::holdback::{Holdback, is_line_break};
use super::matcher::SecretMatcher;
use super::vault::Vault;

/// Masks a stream, piece by piece.
pub struct Masker {
    vault: Arc<Vault>,
    holdback: Holdback,
    /// The end of the stream so far, unmasked, for matches that cross into the next piece.
    tail: Vec<u8>,
    /// What has not been passed on, masked.
    held: Vec<u8>,
}

/// `None` if there is nothing to mask.
pub fn masked(matcher: &SecretMatcher, text: &[u8]) -> Option<Vec<u8>> {
    let mut masked: Option<Vec<u8>> = None;
    for found in matcher.find_all(text) {
        overwrite(masked.get_or_insert_with(|| text.to_vec()), found);
    }
    masked
}

/// Line breaks and UTF-16's zeros stay, since a stream's may have been passed on already.
pub(super) fn overwrite(text: &mut [u8], range: Range<usize>) {
    for byte in text.get_mut(range).unwrap_or_default() {
        if *byte != 0 && !is_line_break(*byte) {
            *byte = b'*';
        }
    }
}

impl Masker {
    pub fn new(vault: Arc<Vault>, holdback: Holdback) -> Self {
        Self { vault, holdback, tail: Vec::new(), held: Vec::new() }
    }

    /// Takes in a piece, and gives what can be passed on.
    pub fn feed(&mut self, piece: Bytes) -> Bytes {
        self.holdback.advance(&piece);
        // Loaded each time, since a long stream may outlive a rotation.
        let matcher = self.vault.matcher();
        let Some(matcher) = matcher.as_deref() else {
            let held = self.release();
            return if held.is_empty() { piece } else { [held, piece].concat().into() };
        };
        let piece_start = self.held.len();
        let mut output = [&self.held, &piece[..]].concat();
        for found in matcher.find_all(&piece) {
            overwrite(&mut output, piece_start + found.start..piece_start + found.end);
        }
        if !self.tail.is_empty() {
            // A match may begin in bytes that were passed on. The rest of it is still masked.
            let in_output = |offset: usize| (piece_start + offset).saturating_sub(self.tail.len());
            let seam = [&self.tail, piece.get(..matcher.overlap()).unwrap_or(&piece)].concat();
            for found in matcher.find_all(&seam) {
                overwrite(&mut output, in_output(found.start)..in_output(found.end));
            }
        }
        self.keep_tail(&piece, matcher.overlap());
        self.held = output.split_off(output.len() - self.holdback.held());
        output.into()
    }

    /// Gives what has been held back for a whole pause.
    pub fn release_waited(&mut self) -> Bytes {
        self.holdback.release_waited();
        self.held.drain(..self.held.len().saturating_sub(self.holdback.held())).collect()
    }

    /// Gives all that is held back.
    pub fn release(&mut self) -> Bytes {
        self.holdback.release();
        std::mem::take(&mut self.held).into()
    }

    pub fn holdback(&mut self) -> &mut Holdback {
        &mut self.holdback
    }

    fn keep_tail(&mut self, piece: &[u8], length: usize) {
        self.tail.extend(piece.get(piece.len().saturating_sub(length)..).unwrap_or_default());
        self.tail.drain(..self.tail.len().saturating_sub(length));
    }
}
