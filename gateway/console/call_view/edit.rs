//! A pair of arguments that replaces one text with another, shown as a diff.

use std::time::Duration;

use similar::{ChangeTag, TextDiff};

use super::fields::Field;

/// The names that editing tools give to the text before and after.
const PAIRS: [(&str, &str); 5] = [
    ("oldText", "newText"),
    ("old_text", "new_text"),
    ("old_string", "new_string"),
    ("old_str", "new_str"),
    ("old_content", "new_content"),
];

/// A longer pair stays among the arguments, where cuts are marked.
const MAX_LENGTH: usize = 50_000;

pub struct Edit {
    pub title: String,
    pub lines: Vec<(ChangeTag, String)>,
}

/// Takes every such pair out of `fields`.
pub fn take(fields: &mut Vec<Field>) -> Vec<Edit> {
    let mut edits = Vec::new();
    let mut remaining = MAX_LENGTH;
    while let Some((old, new)) = next_pair(fields, remaining) {
        let later = fields.remove(old.max(new));
        let earlier = fields.remove(old.min(new));
        let (old, new) = if old < new { (earlier, later) } else { (later, earlier) };
        remaining -= old.value.len() + new.value.len();
        let diff = TextDiff::configure()
            .timeout(Duration::from_millis(200))
            .diff_lines(&old.value, &new.value);
        let lines = diff.iter_all_changes().map(|change| {
            let line = change.value();
            (change.tag(), line.strip_suffix('\n').unwrap_or(line).to_owned())
        });
        edits.push(Edit {
            title: format!("{} → {}", old.name(), new.key), lines: lines.collect()
        });
    }
    edits
}

fn next_pair(fields: &[Field], remaining: usize) -> Option<(usize, usize)> {
    fields.iter().enumerate().filter(|(_, old)| old.is_text).find_map(|(at, old)| {
        let (_, partner) = PAIRS.iter().find(|(name, _)| *name == old.key)?;
        let fits = |new: &Field| new.is_text && old.value.len() + new.value.len() <= remaining;
        let is_partner = |new: &Field| new.parent == old.parent && new.key == *partner && fits(new);
        Some((at, fields.iter().position(is_partner)?))
    })
}
