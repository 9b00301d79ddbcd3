//! Finds known secrets in text, in every spelling.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use super::holdback::{WINDOW, is_base64, line_ends};
use super::spellings::spellings;

/// A shorter secret could not be told from ordinary text.
pub const MIN_SECRET_LENGTH: usize = 8;

/// A first step holds this many letters and digits in a row, as a key does. Any other start, such
/// as a JSON file's `"type": "service_account"`, could be guessed or turn up in ordinary text.
const MIN_KEY_RUN: usize = 20;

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
        Self::of_spellings(secrets.flat_map(spellings).collect())
    }

    pub fn of_spellings(distinct: BTreeSet<String>) -> Option<Self> {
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
        let mut step_start = 0;
        for end in places_to_pass_on(&bytes) {
            let step = bytes.get(step_start..end).unwrap_or_default();
            // A step that could be guessed joins the next.
            let is_distinctive = match step_start {
                0 => end >= WINDOW || has_key_run(step),
                _ => step.iter().filter(|byte| **byte > b' ').count() >= MIN_SECRET_LENGTH,
            };
            if is_distinctive || end == bytes.len() {
                step_ends.push(end);
                step_start = end;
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

/// The offsets at which a stream of `bytes` may be passed on: each line's end, and each window's.
fn places_to_pass_on(bytes: &[u8]) -> BTreeSet<usize> {
    let mut places = BTreeSet::new();
    let mut start = 0;
    for end in line_ends(0, bytes, 0).chain([bytes.len()]) {
        places.extend((start + WINDOW..end).step_by(WINDOW).chain([end]));
        start = end;
    }
    places
}

/// Words joined by `-` or `_` are a key only if they have many digits or capitals, as a UUID does.
fn has_key_run(text: &[u8]) -> bool {
    // UTF-16's zeros do not break a run.
    let text = Vec::from_iter(text.iter().copied().filter(|byte| *byte != 0));
    let is_random = |run: &[u8]| {
        let unusual = run.iter().filter(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
        run.len() >= MIN_KEY_RUN && unusual.count() >= MIN_SECRET_LENGTH
    };
    text.split(|byte| !is_base64(*byte)).any(|run| run.len() >= MIN_KEY_RUN)
        || text.split(|byte| !is_base64(*byte) && !b"-_".contains(byte)).any(is_random)
}
