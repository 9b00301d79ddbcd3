//! What text must look like for a comparison with a path to mean what it seems to.

use cedar_policy_core::ast::{Expr, Pattern, PatternElem};
use percent_encoding::percent_decode_str;

use super::literals;

const SEPARATORS: [char; 2] = ['/', '\\'];

#[derive(Debug, Clone)]
pub enum Shape {
    Free,
    /// An absolute path with no `.`, `..` or `//`.
    Path,
    /// The same, if it starts with `/` at all.
    PathIfAbsolute,
    /// Text that matches these patterns as it is only if it does so as a resolved path, and the
    /// reverse. At least one is a relative path.
    RelativePath(Vec<Pattern>),
    /// Text that may be no path, and so is refused dot segments only where the pattern matches,
    /// as it is or once resolved.
    PathIfMatching(Pattern),
    /// A URL with no `.`, `..` or `//` in its path.
    Url,
}

impl Shape {
    pub(super) fn of_pattern(pattern: &Pattern) -> Self {
        let text = literals::pattern_text(pattern);
        let is_anchored = !text.starts_with('*');
        if text.starts_with('/') {
            Self::Path
        } else if is_anchored && text.contains("://") {
            Self::Url
        } else if is_anchored && is_relative_path(&text) {
            Self::RelativePath(vec![pattern.clone()])
        } else if text.contains(SEPARATORS) || (is_anchored && !text.contains(' ')) {
            Self::PathIfMatching(pattern.clone())
        } else {
            Self::Free
        }
    }

    /// For text that is compared with `other`.
    pub(super) fn beside(other: &Expr) -> Self {
        let texts = literals::strings(other);
        if texts.iter().any(|text| is_relative_path(text)) {
            let exactly =
                |text: &&str| Pattern::from(Vec::from_iter(text.chars().map(PatternElem::Char)));
            Self::RelativePath(texts.iter().map(exactly).collect())
        } else if texts.iter().any(|text| text.starts_with('/')) {
            Self::PathIfAbsolute
        } else {
            Self::Free
        }
    }

    pub fn fits(&self, text: &str) -> bool {
        match self {
            Self::Free => true,
            Self::Path => text.starts_with('/') && is_plain(text, 0),
            Self::PathIfAbsolute => !text.starts_with('/') || is_plain(text, 0),
            Self::RelativePath(patterns) => is_plain(text, 0) || compares_alike(text, patterns),
            Self::PathIfMatching(pattern) => {
                match (dot_segments(text), pattern.wildcard_match(text)) {
                    (dots, true) => dots.parents == 0,
                    (dots, false) => dots.all == 0 || !pattern.wildcard_match(&resolve(text)),
                }
            }
            Self::Url => text.split_once("://").is_none_or(|(_, rest)| {
                // URL parsers drop tabs and line breaks before they resolve dots.
                let path = rest.split(['?', '#']).next().unwrap_or(rest).trim_end();
                !path.contains(char::is_control)
                    && is_plain(&percent_decode_str(path).decode_utf8_lossy(), 0)
            }),
        }
    }

    /// What is asked of text that does not fit. It follows the field's name.
    pub fn demand(&self) -> &'static str {
        match self {
            Self::Path | Self::PathIfAbsolute => {
                "must be an absolute path with no `.`, `..` or `//` in it"
            }
            _ => "must have no `.`, `..` or `//` in its path",
        }
    }
}

/// Whether it has no empty segment, and at most this many dot segments.
fn is_plain(path: &str, dots: usize) -> bool {
    !path.contains("//") && !path.contains('\0') && dot_segments(path).all <= dots
}

fn compares_alike(text: &str, patterns: &[Pattern]) -> bool {
    let matching = |text: &str| patterns.iter().find(|pattern| pattern.wildcard_match(text));
    if let Some(pattern) = matching(text) {
        // It may have the dot segments that the rule itself spells out.
        let dots = dot_segments(&literals::pattern_text(pattern)).all;
        return if has_scheme(text) {
            dot_segments(text).all <= dots
        } else {
            is_plain(text, dots)
        };
    }
    let resolved = resolve(text);
    // A path that leaves its folder could come back into it by name.
    let escapes = resolved.starts_with("../") && !text.contains(' ');
    let spellings = [format!("./{resolved}"), format!("{resolved}/"), resolved];
    !escapes && !text.contains('\0') && spellings.iter().all(|one| matching(one).is_none())
}

/// Without empty segments and dot segments, but for the `..` with which a relative path starts.
fn resolve(text: &str) -> String {
    let decoded = percent_decode_str(text).decode_utf8_lossy();
    let is_absolute = decoded.starts_with(SEPARATORS);
    let mut segments = Vec::new();
    for segment in decoded.split(SEPARATORS) {
        match segment.split(';').next().unwrap_or_default() {
            "" | "." => {}
            ".." if is_absolute || segments.last().is_some_and(|last| *last != "..") => {
                segments.pop();
            }
            ".." => segments.push(".."),
            _ => segments.push(segment),
        }
    }
    format!("{}{}", if is_absolute { "/" } else { "" }, segments.join("/"))
}

fn is_relative_path(text: &str) -> bool {
    text.contains(SEPARATORS)
        && !text.starts_with('/')
        && !text.contains(' ')
        && !text.contains("://")
}

/// In a URL or a `data:` URI, `//` is no empty segment.
fn has_scheme(text: &str) -> bool {
    text.split('/').next().is_some_and(|first| first.contains(':'))
}

#[derive(Default)]
struct DotSegments {
    all: usize,
    /// Those that are `..`.
    parents: usize,
}

/// A server may put the text in a URL, where escapes are decoded and `;parameters` dropped.
fn dot_segments(text: &str) -> DotSegments {
    let mut found = DotSegments::default();
    if memchr::memchr2(b'.', b'%', text.as_bytes()).is_none() {
        return found;
    }
    let decoded = percent_decode_str(text).decode_utf8_lossy();
    for name in decoded.split(SEPARATORS).filter_map(|segment| segment.split(';').next()) {
        found.all += usize::from(matches!(name, "." | ".."));
        found.parents += usize::from(name == "..");
    }
    found
}
