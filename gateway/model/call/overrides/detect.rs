//! Finds what any server could take for a `_method` field, in a body or in a stream of pieces.
//!
//! It is more lenient than the parsers that read the field's value. What it finds and they do not
//! is ambiguous.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::base::json::TopLevelKeys;

/// How much of a stream is searched again with the next piece. No pattern needs more to match.
const OVERLAP: usize = 512;

const DISPOSITION: &str = "content-disposition:";

/// A syntax in which frameworks look for the field.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Form,
    Multipart,
    Json,
}

pub struct Detector {
    syntax: Syntax,
    /// The end of what has been fed.
    tail: Vec<u8>,
    keys: TopLevelKeys,
}

/// PHP reads `.` in a field's name as `_`.
pub fn is_override_field(name: &[u8]) -> bool {
    matches!(name, [b'_' | b'.', rest @ ..] if rest.eq_ignore_ascii_case(b"method"))
}

#[expect(clippy::expect_used, reason = "the patterns are constants")]
fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i-u){text}")).expect("a valid pattern")
}

/// The field's name, with any character percent-encoded, and `escape` before each.
fn spellings(escape: &str) -> String {
    let letters = "method".bytes().map(|letter| {
        let capital = letter.to_ascii_uppercase();
        format!("{escape}(?:{}|%{letter:x}|%{capital:x})", char::from(letter))
    });
    format!("{escape}(?:[_.]|%5f|%2e){}", letters.collect::<String>())
}

/// Servers drop spaces and brackets around a name. A long run may have begun before the overlap.
static FORM_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    let padding = r"(?:[ +\[\]]|%20|%5b|%5d)";
    let end = r"(?:[=\[\]\x00]|%5b|%5d|%00)";
    pattern(&format!("(?:(?:^|[&;]){padding}*|{padding}{{64}}){}{end}", spellings("")))
});

/// From a header that can name a part to the blank line after it.
static PART_HEAD: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"content-(?:disposition|id)[ \t]?:(?:[^\n]|\n[^\r\n])*"));

/// Rack names a part by its `Content-ID` if nothing else does.
static PART_NAME: LazyLock<Regex> = LazyLock::new(|| {
    let lead =
        r#"(?:[;:\s]name\*?\s*=|content-id[ \t]?:|\s{64}=?)\s*(?:[\w-]{1,20}'[\w-]{0,20}')?"#;
    let whole = format!(r#"{lead}["']?[ \[\]]*{}["';\s\[\]\x00]"#, spellings(r"\\?"));
    // RFC 2231 gives a name in numbered pieces, which could spell anything.
    pattern(&format!(r"{whole}|[;:\s]name\*[0-9]"))
});

/// Most JSON cannot spell the key, and needs no walking.
static JSON_HINT: LazyLock<Regex> = LazyLock::new(|| pattern(r#""[_.]method"|\\u00(?:2e|[4-7])"#));

impl Syntax {
    /// How many such fields a whole body may have.
    pub fn count(self, body: &[u8]) -> usize {
        match self {
            Self::Json if !JSON_HINT.is_match(body) => 0,
            Self::Json => count_keys(&mut TopLevelKeys::default(), body),
            Self::Form => FORM_FIELD.find_iter(body).count(),
            Self::Multipart => {
                let heads = PART_HEAD.find_iter(body);
                // A name may end with the line.
                let heads = heads
                    .map(|head| body.get(head.start()..=head.end()).unwrap_or(head.as_bytes()));
                heads.filter(|head| PART_NAME.is_match(head)).count()
            }
        }
    }
}

fn count_keys(keys: &mut TopLevelKeys, piece: &[u8]) -> usize {
    let mut count = 0;
    keys.feed(piece, |key| count += usize::from(is_override_field(key.as_bytes())));
    count
}

impl Detector {
    pub fn new(syntax: Syntax) -> Self {
        Self { syntax, tail: Vec::new(), keys: TopLevelKeys::default() }
    }

    /// Whether such a field's name ends in this piece. Its value cannot have come before.
    pub fn feed(&mut self, piece: &[u8]) -> bool {
        if self.syntax == Syntax::Json {
            return count_keys(&mut self.keys, piece) > 0;
        }
        let window: Cow<[u8]> =
            if self.tail.is_empty() { piece.into() } else { [&self.tail, piece].concat().into() };
        let (dropped, kept) = window.split_at(window.len().saturating_sub(OVERLAP));
        // What stands for the dropped bytes keeps the tail from passing for the body's start, or
        // from leaving the head that it lies in.
        let stand_in = match self.syntax {
            _ if dropped.is_empty() => "",
            Syntax::Multipart if head_spans(&window, dropped.len()) => DISPOSITION,
            _ => "x",
        };
        self.tail = [stand_in.as_bytes(), kept].concat();
        self.syntax.count(&window) > 0
    }
}

fn head_spans(window: &[u8], at: usize) -> bool {
    let last_begun = PART_HEAD.find_iter(window).take_while(|head| head.start() < at).last();
    last_begun.is_some_and(|head| head.end() > at)
}
