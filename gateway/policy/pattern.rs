//! The path patterns of `[[effect]]` entries: `{name}` is one segment, and `*` is any text.

use std::cmp::Reverse;
use std::sync::OnceLock;

use percent_encoding::{CONTROLS, utf8_percent_encode};
use regex::Regex;

use super::rule::{RuleError, check_path};

pub(super) struct PathPattern {
    pub text: String,
    /// For each segment: whether it has a `*`, whether it has a `{name}`, and how much fixed text.
    pub looseness: Vec<(bool, bool, Reverse<usize>)>,
    /// What every match starts with.
    prefix: String,
    expression: String,
    names: Vec<String>,
    /// Built at first use, since packs bring many patterns and most are never needed.
    regex: OnceLock<Option<Regex>>,
    /// The pattern as a lenient server reads it, if that differs.
    lenient: Option<Box<Self>>,
}

/// Splits `a{b}c` into the text before each `{…}` and what is inside it; the last has none.
pub(super) fn placeholders(mut text: &str) -> Result<Vec<(&str, Option<&str>)>, RuleError> {
    let mut parts = Vec::new();
    while let Some((before, rest)) = text.split_once('{') {
        let unclosed = || RuleError::new("a { has no closing }", "Write a placeholder as {name}.");
        let (inside, after) = rest.split_once('}').ok_or_else(unclosed)?;
        parts.push((before, Some(inside)));
        text = after;
    }
    parts.push((text, None));
    Ok(parts)
}

pub(super) const NEAR_MISS: &str = "matches only as some servers read it: without regard to \
    capitals, a trailing slash, ;parameters or %2F";

/// Other paths that a lenient server would take this one for, the plainest first.
pub(super) fn lenient_spellings(path: &str) -> Vec<String> {
    if !path.ends_with('/')
        && !path.contains(|c: char| matches!(c, '%' | ';' | 'A'..='Z' | '\u{80}'..))
    {
        return Vec::new();
    }
    let escaped = utf8_percent_encode(path, CONTROLS).to_string();
    let slashed = escaped.replace("%2F", "/").replace("%5C", "/");
    let segments = slashed.split('/').filter_map(|segment| segment.split(';').next());
    let plain: String =
        segments.filter(|name| !name.is_empty()).flat_map(|name| ["/", name]).collect();
    let mut spellings = vec![plain.to_ascii_lowercase(), plain];
    spellings.dedup();
    spellings.retain(|spelling| spelling != path && !spelling.is_empty());
    spellings
}

/// A pattern with no capitals or trailing slash, to match against a path's plainest spelling.
/// `None` if it has neither.
pub(super) fn lenient_pattern(pattern: &str) -> Option<String> {
    // Without its slash, `/a/*/` would match everything below `/a`.
    let trimmed =
        pattern.strip_suffix('/').filter(|rest| !rest.is_empty() && !rest.ends_with(['*', '/']));
    Some(trimmed.unwrap_or(pattern).to_ascii_lowercase()).filter(|lenient| lenient != pattern)
}

impl PathPattern {
    pub fn parse(text: &str) -> Result<Self, RuleError> {
        let never = |remedy| RuleError::new(format!("the path {text:?} can never match"), remedy);
        check_path(text).map_err(never)?;
        if text.len() > 1000 {
            return Err(RuleError::new("the path is over 1,000 bytes long", "Shorten it with *."));
        }
        let lenient =
            lenient_pattern(text).and_then(|plain| Self::build(&plain).ok().map(Box::new));
        Ok(Self { lenient, ..Self::build(text)? })
    }

    fn build(text: &str) -> Result<Self, RuleError> {
        let mut expression = String::from("^");
        let mut names = Vec::new();
        for (literal, name) in placeholders(text)? {
            expression += &literal.split('*').map(regex::escape).collect::<Vec<_>>().join(".*");
            if let Some(name) = name {
                expression += "([^/]+)";
                names.push(name.to_owned());
            }
        }
        let prefix = text.split(['{', '*']).next().unwrap_or_default().to_owned();
        let looseness = text.split('/').map(|segment| {
            let parts = placeholders(segment).unwrap_or_default();
            let fixed = parts.iter().map(|(literal, _)| literal.len()).sum();
            (segment.contains('*'), parts.len() > 1, Reverse(fixed))
        });
        // After a `*`, the end is looser than any segment, so `/a/*/b` goes before `/a/*`.
        let end = text.contains('*').then_some((true, true, Reverse(0)));
        Ok(Self {
            text: text.into(),
            looseness: looseness.chain(end).collect(),
            prefix,
            expression: expression + "$",
            names,
            regex: OnceLock::new(),
            lenient: None,
        })
    }

    /// With no capitals and no trailing slash.
    pub fn plainest(&self) -> &Self {
        self.lenient.as_deref().unwrap_or(self)
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    fn regex(&self, path: &str) -> Option<&Regex> {
        let build = || self.regex.get_or_init(|| Regex::new(&self.expression).ok()).as_ref();
        path.starts_with(&self.prefix).then(build)?
    }

    pub fn matches(&self, path: &str) -> bool {
        self.regex(path).is_some_and(|regex| regex.is_match(path))
    }

    /// Whether a lenient server would match `path`, whose [`lenient_spellings`] are `others`.
    pub fn nearly_matches(&self, path: &str, others: &[String]) -> bool {
        let plainest = others.first().map_or(path, String::as_str);
        others.iter().any(|other| self.matches(other))
            || self.lenient.as_ref().is_some_and(|lenient| lenient.matches(plainest))
    }

    /// The segment of `path` that `{name}` stands for.
    pub fn segment<'p>(&self, path: &'p str, name: &str) -> Option<&'p str> {
        let group = self.names.iter().position(|own| own == name)? + 1;
        Some(self.regex(path)?.captures(path)?.get(group)?.as_str())
    }
}

/// False only if no path matches both, even without regard to capitals.
pub fn may_overlap(one: &PathPattern, other: &PathPattern) -> bool {
    let [mut one, mut other] = [one, other].map(|it| it.plainest().text.split('/'));
    loop {
        match (one.next(), other.next()) {
            (None, None) => return true,
            (Some(open), _) | (_, Some(open)) if open.contains('*') => return true,
            (Some(a), Some(b)) if a == b || a.contains('{') || b.contains('{') => {}
            _ => return false,
        }
    }
}
