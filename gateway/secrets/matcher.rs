//! Known secrets, in every spelling that is looked for.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// A shorter secret could not be told from ordinary text.
pub const SHORTEST: usize = 8;

/// A stream waits for more only if it ends in this much of a secret. Any shorter, and one message
/// in a few dozen would stall by chance, which a protocol that awaits an answer cannot survive.
pub const MIN_HELD_PREFIX: usize = 4;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

pub struct SecretMatcher {
    searcher: AhoCorasick,
    /// Sorted.
    spellings: Vec<Vec<u8>>,
    starts: [bool; 256],
}

impl SecretMatcher {
    /// `None` if no secret is long enough to look for.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let secrets = secrets.into_iter().filter(|secret| secret.len() >= SHORTEST);
        let spellings: BTreeSet<_> = secrets.flat_map(spellings).map(String::into_bytes).collect();
        let spellings = Vec::from_iter(spellings);
        spellings.first()?;
        let mut starts = [false; 256];
        for first in spellings.iter().filter_map(|spelling| spelling.first()) {
            *starts.get_mut(usize::from(*first))? = true;
        }
        // Leftmost matching gets the SIMD prefilter, and a DFA of long tokens would take megabytes.
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
        #[expect(clippy::expect_used, reason = "it fails only past two billion states")]
        let searcher = builder.build(&spellings).expect("too many secrets");
        Some(Self { searcher, spellings, starts })
    }

    pub fn occur_in(&self, text: &[u8]) -> bool {
        self.searcher.is_match(text)
    }

    /// Every place where a secret is, even where two overlap.
    pub fn places<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        let from = |start| self.searcher.find(Input::new(text).range(start..));
        std::iter::successors(from(0), move |last| from(last.start() + 1)).map(|hit| hit.range())
    }

    /// The length of the longest end of `text` with which a secret begins, and does not end.
    pub fn begun(&self, text: &[u8]) -> usize {
        let begins = |end: &&[u8]| {
            end.first().and_then(|first| self.starts.get(usize::from(*first))) == Some(&true) && {
                let next = self.spellings.partition_point(|spelling| spelling.as_slice() <= *end);
                self.spellings.get(next).is_some_and(|spelling| spelling.starts_with(end))
            }
        };
        let earliest = text.len().saturating_sub(self.searcher.max_pattern_len());
        let mut ends = (earliest..text.len()).filter_map(|start| text.get(start..));
        ends.find(begins).map_or(0, <[u8]>::len)
    }
}

pub(super) fn spellings(secret: &str) -> Vec<String> {
    let hex = hex::encode(secret);
    let mut all = vec![
        secret.to_owned(),
        // As in a host name or a header's name.
        secret.to_lowercase(),
        form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
        secret.bytes().map(|byte| format!("%{byte:02X}")).collect(),
        secret.bytes().map(|byte| format!("%{byte:02x}")).collect(),
        hex.to_uppercase(),
        hex,
    ];
    for set in [RESERVED, RESERVED_IN_PATH, NON_ALPHANUMERIC] {
        let pieces = || utf8_percent_encode(secret, set);
        let lower = |piece: &str| match piece.starts_with('%') {
            true => piece.to_lowercase(),
            false => piece.to_owned(),
        };
        all.extend([pieces().collect(), pieces().map(lower).collect()]);
    }
    // ASCII in UTF-16 and UTF-32, of either byte order.
    let characters: Vec<String> = secret.chars().map(String::from).collect();
    all.extend([characters.join("\0"), characters.join("\0\0\0")]);
    let html = secret.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    all.push(html.replace('"', "&quot;").replace('\'', "&#39;"));
    all.extend(in_json(secret));
    for base64 in (0..3).map(|offset| base64_at(secret, offset)) {
        all.push(base64.replace('+', "-").replace('/', "_"));
        all.push(utf8_percent_encode(&base64, RESERVED).collect());
        all.extend(in_json(&base64));
    }
    // As the `base64` command and MIME break it into lines.
    let base64 = base64_at(secret, 0);
    let lines: Vec<_> = base64.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
    all.extend(["\n", "\r\n", "\\n"].map(|line_break| lines.join(line_break)));
    all
}

/// As most encoders write it in a string, then as PHP's, Go's and .NET's do.
fn in_json(text: &str) -> [String; 4] {
    let quoted = serde_json::Value::from(text).to_string();
    let plain = quoted.get(1..quoted.len() - 1).unwrap_or_default();
    let go = plain.replace('&', "\\u0026").replace('<', "\\u003c").replace('>', "\\u003e");
    [plain.to_owned(), plain.replace('/', "\\/"), go, plain.replace('+', "\\u002B")]
}

/// The characters of base64 that the secret alone decides, when `offset` bytes come before it.
fn base64_at(secret: &str, offset: usize) -> String {
    let encoded = BASE64_STANDARD_NO_PAD.encode("\0".repeat(offset) + secret);
    let (start, end) = ((offset * 8).div_ceil(6), (offset + secret.len()) * 8 / 6);
    encoded.get(start..end).unwrap_or_default().to_owned()
}
