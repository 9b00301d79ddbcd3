//! Finds the token that a caller presented, in every spelling.
//!
//! A searcher is slow to build and large to keep for each of many actors. So in short text, each
//! spelling is looked for in turn.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use moka::sync::Cache;

use super::matcher::SecretMatcher;
use super::spellings::spellings;

/// Two pieces of this length lie within the shortest signature of a JWT. The rest of a token is
/// no secret, and base64 that is broken into lines leaves one of the two whole.
const PIECE: usize = 21;
const SEARCHER_FROM: usize = 2 << 10;

/// Both are keyed by the token's end.
pub struct TokenCaches {
    spellings: Cache<String, Arc<Spellings>>,
    searchers: Cache<String, Arc<SecretMatcher>>,
}

/// Shortest first, in one buffer.
struct Spellings {
    bytes: Vec<u8>,
    lengths: Vec<u16>,
}

pub struct OwnToken {
    caches: Arc<TokenCaches>,
    end: String,
    spellings: OnceLock<Arc<Spellings>>,
    searcher: OnceLock<Option<Arc<SecretMatcher>>>,
}

impl TokenCaches {
    pub fn new() -> Arc<Self> {
        let idle = Duration::from_mins(10);
        Arc::new(Self {
            spellings: Cache::builder().max_capacity(50_000).time_to_idle(idle).build(),
            searchers: Cache::builder().max_capacity(4096).time_to_idle(idle).build(),
        })
    }
}

impl OwnToken {
    pub fn new(caches: &Arc<TokenCaches>, token: &str) -> Option<Self> {
        let end = token.get(token.len().saturating_sub(2 * PIECE)..)?.into();
        let (spellings, searcher) = Default::default();
        Some(Self { caches: caches.clone(), end, spellings, searcher })
    }

    pub fn is_in(&self, text: &[u8]) -> bool {
        if text.len() >= SEARCHER_FROM || self.end.len() < 2 * PIECE {
            return self.searcher().is_some_and(|searcher| searcher.is_match(text));
        }
        // No spelling holds any of these marks.
        let words = text.split(|byte| matches!(byte, b' ' | b'"' | b',' | b':'));
        words.filter(|word| word.len() >= PIECE).any(|word| self.spellings().are_in(word))
    }

    /// How much of a stream's end must be searched again with the next piece.
    pub fn overlap(&self) -> usize {
        self.spellings().lengths.last().map_or(0, |longest| usize::from(*longest) - 1)
    }

    fn pieces(&self) -> [&str; 2] {
        self.end.split_at_checked(PIECE).unwrap_or((&self.end, "")).into()
    }

    fn spellings(&self) -> &Spellings {
        let make = || Arc::new(Spellings::of(self.pieces()));
        self.spellings.get_or_init(|| self.caches.spellings.get_with_by_ref(&self.end, make))
    }

    fn searcher(&self) -> Option<&SecretMatcher> {
        let make = || SecretMatcher::new(self.pieces()).map(Arc::new);
        let cached = || self.caches.searchers.optionally_get_with_by_ref(&self.end, make);
        self.searcher.get_or_init(cached).as_deref()
    }
}

impl Spellings {
    fn of(pieces: [&str; 2]) -> Self {
        let all = pieces.into_iter().filter(|piece| !piece.is_empty()).flat_map(spellings);
        let distinct =
            BTreeSet::from_iter(all.filter(|it| !it.is_empty()).map(|it| (it.len() as u16, it)));
        let (lengths, texts): (_, Vec<_>) = distinct.into_iter().unzip();
        Self { bytes: texts.concat().into(), lengths }
    }

    fn are_in(&self, word: &[u8]) -> bool {
        let mut rest = self.bytes.as_slice();
        let lengths =
            self.lengths.iter().map(|it| usize::from(*it)).take_while(|it| *it <= word.len());
        let mut spellings = lengths.map_while(|length| rest.split_off(..length));
        spellings.any(|spelling| memchr::memmem::find(word, spelling).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_long_text_agree_on_every_spelling_and_short_text_builds_no_searcher() {
        let piece = "Qm9vT3Jp-Z2luYWxfU2_n";
        let token =
            OwnToken::new(&TokenCaches::new(), &format!("a.b.{piece}YXR1cmVfRm9yX1Rlc3RzX"))
                .unwrap();
        let texts = |padding: usize| {
            let framed = move |it: &str| format!("{}x{it}y: z", "word ".repeat(padding));
            spellings(piece)
                .into_iter()
                .map(move |it| [framed(&it), framed(it.split_at(it.len() / 2).0)])
        };
        for padding in [1, SEARCHER_FROM] {
            assert!(token.searcher.get().is_none());
            for [whole, half] in texts(padding) {
                assert!(token.is_in(whole.as_bytes()) && !token.is_in(half.as_bytes()), "{whole}");
            }
        }
    }
}
