//! Finds known secrets in text, in every spelling.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use super::holdback::{WINDOW, is_line_break};
use super::spellings::spellings;

/// A shorter secret could not be told from ordinary text.
pub const MIN_SECRET_LENGTH: usize = 8;

/// A shorter start of a secret, such as `[default]`, could turn up in ordinary text.
const MIN_FIRST_STEP: usize = 16;

pub struct SecretMatcher {
    /// Finds the first step of each spelling, which for most is all of it.
    searcher: AhoCorasick,
    /// The spellings of more than one step.
    long: Vec<Spelling>,
    longest: usize,
}

/// A stream is passed on at each line break, and beyond the window. So a spelling that spans
/// either is matched in steps, each before it would be passed on.
struct Spelling {
    bytes: Vec<u8>,
    /// Ascending. The last is the spelling's length.
    step_ends: Vec<usize>,
}

impl SecretMatcher {
    /// `None` if no secret is long enough to look for.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let secrets = secrets.into_iter().filter(|secret| secret.len() >= MIN_SECRET_LENGTH);
        let distinct: BTreeSet<_> = secrets.flat_map(spellings).collect();
        let mut all: Vec<_> = distinct.into_iter().map(Spelling::new).collect();
        let longest = all.iter().map(|spelling| spelling.bytes.len()).max()?;
        // Leftmost matching gets the SIMD prefilter, and a DFA of long tokens would take megabytes.
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
        let first_steps = all.iter().filter_map(Spelling::first_step);
        #[expect(clippy::expect_used, reason = "it fails only past two billion states")]
        let searcher = builder.build(first_steps).expect("too many secrets");
        all.retain(|spelling| spelling.step_ends.len() > 1);
        Some(Self { searcher, long: all, longest })
    }

    pub fn is_match(&self, text: &[u8]) -> bool {
        self.searcher.is_match(text)
    }

    /// Every match, even where two overlap.
    pub fn find_all<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        let find_from = |start| self.searcher.find(Input::new(text).range(start..));
        let hits = std::iter::successors(find_from(0), move |last| find_from(last.start() + 1));
        hits.map(|hit| {
            let rest = text.get(hit.start()..).unwrap_or_default();
            let lengths = self.long.iter().filter_map(|spelling| spelling.matched_steps(rest));
            hit.start()..hit.start() + lengths.fold(hit.len(), usize::max)
        })
    }

    /// How much of a stream's end must be searched again with the next piece.
    pub fn overlap(&self) -> usize {
        self.longest - 1
    }
}

impl Spelling {
    fn new(text: String) -> Self {
        let bytes = text.into_bytes();
        let mut step_ends = Vec::new();
        let mut end = 0;
        let mut step_length = 0;
        let lines = bytes.split_inclusive(|byte| is_line_break(*byte));
        for part in lines.flat_map(|line| line.chunks(WINDOW)) {
            end += part.len();
            step_length += distinctive_length(part);
            // A step that is too short could be guessed, so it joins the next.
            let shortest = if step_ends.is_empty() { MIN_FIRST_STEP } else { MIN_SECRET_LENGTH };
            if step_length >= shortest || end == bytes.len() {
                step_ends.push(end);
                step_length = 0;
            }
        }
        Self { bytes, step_ends }
    }

    fn first_step(&self) -> Option<&[u8]> {
        self.bytes.get(..*self.step_ends.first()?)
    }

    /// The length of the whole steps with which `text` starts.
    fn matched_steps(&self, text: &[u8]) -> Option<usize> {
        let common = self.bytes.iter().zip(text).take_while(|(own, other)| own == other).count();
        self.step_ends.iter().copied().rfind(|end| *end <= common)
    }
}

/// Leaves out what many texts share: PEM's `-----BEGIN` line, white space and UTF-16's zeros.
fn distinctive_length(line: &[u8]) -> usize {
    let visible: Vec<_> = line.iter().copied().filter(|byte| *byte > b' ').collect();
    if visible.starts_with(b"-----BEGIN") && visible.ends_with(b"-----") {
        0
    } else {
        visible.len()
    }
}
