//! Finds the characters in an agent's text that are not what they seem.

use std::fmt::Write;

use crate::base::text;

/// Punctuation of ordinary prose, which resembles ASCII and deceives nobody.
const TYPOGRAPHY: &str = "‘’“”—…×";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Glyph {
    Plain(char),
    /// It draws nothing, or moves its neighbours.
    Hidden(char),
    /// It passes for ASCII, in a word that does.
    Lookalike(char),
}

pub fn glyphs(text: &str) -> impl Iterator<Item = Glyph> {
    text.split_inclusive([' ', '\n', '\t']).flat_map(|word| {
        let suspect = !word.is_ascii() && passes_for_ascii(word);
        word.chars().map(move |c| match c {
            c if text::is_hidden(c) => Glyph::Hidden(c),
            c if suspect && imitates_ascii(c) => Glyph::Lookalike(c),
            c => Glyph::Plain(c),
        })
    })
}

/// For a place without markup: each look-alike is followed by its code point. Hidden characters
/// are left to [`text::line`] or [`text::block`].
pub fn annotated(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for glyph in glyphs(text) {
        match glyph {
            Glyph::Plain(c) | Glyph::Hidden(c) => shown.push(c),
            Glyph::Lookalike(c) => drop(write!(shown, "{c}<U+{:04X}>", u32::from(c))),
        }
    }
    shown
}

fn imitates_ascii(c: char) -> bool {
    const FULL_WIDTH: std::ops::RangeInclusive<char> = '\u{ff01}'..='\u{ff5e}';
    !c.is_ascii()
        && !TYPOGRAPHY.contains(c)
        && (FULL_WIDTH.contains(&c)
            || unicode_security::skeleton(c.encode_utf8(&mut [0; 4])).all(|c| c.is_ascii()))
}

/// Words of Greek or Russian prose have look-alike letters too, but rarely nothing else.
fn passes_for_ascii(word: &str) -> bool {
    let foreign = || word.chars().filter(|c| !c.is_ascii() && !text::is_hidden(*c));
    word.contains(|c: char| c.is_ascii_alphanumeric())
        || foreign().count() >= 3 && foreign().all(imitates_ascii)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imitations_of_ascii_are_named() {
        assert_eq!(annotated("p\u{430}ypal.com"), "p\u{430}<U+0430>ypal.com");
        assert_eq!(annotated("1\u{41e}0"), "1\u{41e}<U+041E>0");
        assert_eq!(annotated("\u{ff11}00").matches("<U+").count(), 1);
        assert_eq!(annotated("to \u{430}\u{441}\u{435}").matches("<U+").count(), 3);
    }

    #[test]
    fn honest_prose_is_left_alone() {
        for prose in ["Don’t — café, naïve", "Привет, как дела с заказом?", "返金をお願いします"]
        {
            assert_eq!(annotated(prose), prose);
        }
    }
}
