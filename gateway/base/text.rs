//! Keeps an agent's text as text.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;
use unicode_general_category::{GeneralCategory, get_general_category};

/// Whether `c` takes no visible form of its own, or changes how its neighbours are shown.
pub fn is_hidden(c: char) -> bool {
    use GeneralCategory::{
        Control, Format, LineSeparator, ParagraphSeparator, PrivateUse, SpaceSeparator, Unassigned,
    };
    if c.is_ascii() {
        return c.is_ascii_control();
    }
    match get_general_category(c) {
        Control | Format | LineSeparator | ParagraphSeparator | PrivateUse | SpaceSeparator
        | Unassigned => true,
        // Fillers, joiners and variation selectors count as letters or marks, but draw nothing.
        _ => matches!(c,
            '\u{34f}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}'
            | '\u{2800}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{ffa0}'
            | '\u{e0100}'..='\u{e01ef}'),
    }
}

/// One line for a terminal, with hidden characters and line breaks spelt out as `<U+202E>`.
pub fn line(text: &str) -> Cow<'_, str> {
    spell_out(text, is_hidden)
}

/// Like [`line`], but it keeps line feeds and tabs.
pub fn block(text: &str) -> Cow<'_, str> {
    spell_out(text, |c| is_hidden(c) && c != '\n' && c != '\t')
}

fn spell_out(text: &str, hidden: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.chars().any(&hidden) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if hidden(c) {
            let _ = write!(shown, "<U+{:04X}>", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    shown.into()
}

/// [`escape_bytes`] for each line.
pub fn escape_lines(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.split(|byte| *byte == b'\n').map(escape_bytes)).join("\n")
}

/// About how many bytes of a page it takes, where each hidden character is a badge.
pub fn shown_size(text: &str) -> usize {
    text.len() + 40 * text.chars().filter(|c| is_hidden(*c) && !matches!(c, '\t' | '\n')).count()
}

/// What a mailer could take for an address, in any script.
pub fn email_addresses(text: &str) -> impl Iterator<Item = &str> {
    #[expect(clippy::expect_used, reason = "the pattern is a constant")]
    static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[\w+%!][\w.+'%!-]*@(?:[\w-]+\.)+\p{L}[\w-]+").expect("a valid pattern")
    });
    ADDRESS.find_iter(text).map(|found| found.as_str())
}

/// An enum's name as JSON spells it.
pub fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

/// The first `most` characters, and a count of those left out.
pub fn shorten(text: &str, most: usize) -> Cow<'_, str> {
    match text.char_indices().nth(most).and_then(|(at, _)| text.split_at_checked(at)) {
        Some((kept, cut)) => format!("{kept}… ({} more characters)", cut.chars().count()).into(),
        None => text.into(),
    }
}

/// Text as it is, and anything else with `\xNN` for its bytes.
pub fn escape_bytes(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string().into(), Cow::from)
}

/// "1 case" or "2 cases".
pub fn count<N: std::fmt::Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    format!("{number} {noun}{}", if number == N::from(1) { "" } else { "s" })
}

/// A count with its thousands set apart.
pub fn thousands(count: impl std::fmt::Display) -> String {
    let digits: Vec<_> = count.to_string().chars().collect();
    let groups: Vec<String> = digits.rchunks(3).rev().map(String::from_iter).collect();
    groups.join(",")
}

/// An error's message with a capital and a full stop.
pub fn sentence(message: &impl std::fmt::Display) -> String {
    let message = message.to_string();
    let mut rest = message.trim_end_matches('.').chars();
    let first: String = rest.next().into_iter().flat_map(char::to_uppercase).collect();
    format!("{first}{}.", rest.as_str())
}

#[expect(clippy::expect_used, reason = "the patterns are fixed, and tests use each")]
pub fn pattern(text: &'static str) -> regex::Regex {
    regex::Regex::new(text).expect("the pattern is valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_marks_are_spelt_out() {
        assert_eq!(line("a\u{1b}[2J\u{202e}b\n"), "a<U+001B>[2J<U+202E>b<U+000A>");
        assert_eq!(block("é\t\r\n\u{3164}"), "é\t<U+000D>\n<U+3164>");
    }

    #[test]
    fn shortening_says_how_much_is_gone() {
        assert_eq!(shorten("ééééé", 2), "éé… (3 more characters)");
        assert_eq!(shorten("éé", 2), "éé");
    }
}
