//! Overwrites secrets with `*`, byte for byte, so that no length changes.

use std::sync::Arc;

use bytes::Bytes;

use super::matcher::{MIN_HELD_PREFIX, SecretMatcher};
use super::vault::Vault;

pub struct Masker {
    vault: Arc<Vault>,
    /// The end of the stream so far, as it came, where a secret may be starting.
    begun: Vec<u8>,
    /// As much of that as has not been passed on, masked.
    held: Bytes,
}

/// `None` if there is nothing to mask.
pub fn masked(needles: &SecretMatcher, text: &[u8]) -> Option<Vec<u8>> {
    let mut masked: Option<Vec<u8>> = None;
    for place in needles.places(text) {
        masked.get_or_insert_with(|| text.to_vec()).get_mut(place)?.fill(b'*');
    }
    masked
}

impl Masker {
    pub fn new(vault: Arc<Vault>) -> Self {
        Self { vault, begun: Vec::new(), held: Bytes::new() }
    }

    /// Takes in a piece, and gives what can be passed on.
    pub fn feed(&mut self, piece: Bytes) -> Bytes {
        // Loaded each time, since a long stream may outlive a rotation.
        let needles = self.vault.needles();
        let Some(needles) = needles.as_deref() else { return piece };
        let passed = self.begun.len() - self.held.len();
        let text: Bytes =
            if self.begun.is_empty() { piece } else { [&self.begun, &piece[..]].concat().into() };
        let mut masked = masked(needles, &text);
        if self.held.contains(&b'*') {
            let fresh = masked.get_or_insert_with(|| text.to_vec()).iter_mut().skip(passed);
            fresh.zip(&self.held).filter(|(_, held)| **held == b'*').for_each(|(b, _)| *b = b'*');
        }
        let begun = needles.begun(&text);
        self.begun.clear();
        self.begun.extend(text.slice(text.len() - begun..));
        let mut ready = masked.map_or(text, Bytes::from).slice(passed..);
        let held = if begun < MIN_HELD_PREFIX { 0 } else { begun.min(ready.len()) };
        self.held = ready.split_off(ready.len() - held);
        ready
    }

    /// What was held back when the stream ended.
    pub fn rest(&mut self) -> Bytes {
        self.begun.clear();
        std::mem::take(&mut self.held)
    }
}
