//! What text must look like for a comparison with a path to mean what it seems to.

use cedar_policy_core::ast::{Expr, Pattern};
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
    /// A path with no `//`, and no dot segments beyond those that the rule itself spells out.
    RelativePath {
        dots: usize,
    },
    /// Text that may be no path, and so is refused a `..` only where it matches the pattern.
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
            Self::RelativePath { dots: dot_segments(&text).all }
        } else if text.contains(SEPARATORS) || (is_anchored && !text.contains(' ')) {
            Self::PathIfMatching(pattern.clone())
        } else {
            Self::Free
        }
    }

    /// For text that is compared with `other`.
    pub(super) fn beside(other: &Expr) -> Self {
        let texts = literals::strings(other);
        let relative = texts.iter().filter(|text| is_relative_path(text));
        match relative.map(|text| dot_segments(text).all).max() {
            Some(dots) => Self::RelativePath { dots },
            None if texts.iter().any(|text| text.starts_with('/')) => Self::PathIfAbsolute,
            None => Self::Free,
        }
    }

    pub fn fits(&self, text: &str) -> bool {
        let is_plain = |path: &str, dots| {
            !path.contains("//") && !path.contains('\0') && dot_segments(path).all <= dots
        };
        match self {
            Self::Free => true,
            Self::Path => text.starts_with('/') && is_plain(text, 0),
            Self::PathIfAbsolute => !text.starts_with('/') || is_plain(text, 0),
            Self::RelativePath { dots } if has_scheme(text) => dot_segments(text).all <= *dots,
            Self::RelativePath { dots } => is_plain(text, *dots),
            Self::PathIfMatching(pattern) => {
                dot_segments(text).parents == 0 || !pattern.wildcard_match(text)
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
