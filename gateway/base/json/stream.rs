//! Finds the top-level keys of an object that arrives in pieces and is too long to keep.

use super::keys::Key;

/// As written, with its quotes and escapes. A longer key is passed over.
const MAX_KEY_LENGTH: usize = 64;

/// It validates nothing, so it also finds the keys that only a lenient parser would.
#[derive(Default)]
pub struct TopLevelKeys {
    state: State,
    depth: usize,
    /// The next string is a top-level key, or the open one is.
    at_key: bool,
    key: Vec<u8>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum State {
    #[default]
    Start,
    BetweenStrings,
    InString,
    AfterBackslash,
    /// The object has closed, or the text is no object.
    Done,
}

impl TopLevelKeys {
    /// Calls `found` with each key that ends in this piece.
    pub fn feed(&mut self, mut piece: &[u8], mut found: impl FnMut(&str)) {
        while self.state != State::Done {
            if self.state == State::InString && !self.at_key {
                let plain = memchr::memchr2(b'"', b'\\', piece).unwrap_or(piece.len());
                piece = piece.get(plain..).unwrap_or_default();
            }
            let Some(&byte) = piece.split_off_first() else { return };
            let next = self.step(byte);
            let in_string = |state| matches!(state, State::InString | State::AfterBackslash);
            if self.at_key && (in_string(self.state) || in_string(next)) {
                self.key.extend((self.key.len() < MAX_KEY_LENGTH).then_some(byte));
                if !in_string(next) {
                    if let Ok(Key(key)) = serde_json::from_slice(&self.key) {
                        found(&key);
                    }
                    self.key.clear();
                    self.at_key = false;
                }
            }
            self.state = next;
        }
    }

    fn step(&mut self, byte: u8) -> State {
        match (self.state, byte) {
            (State::Start | State::BetweenStrings, b'{') | (State::BetweenStrings, b'[') => {
                self.depth += 1;
                self.at_key = self.depth == 1;
                State::BetweenStrings
            }
            (State::Start, _) if byte.is_ascii_whitespace() => State::Start,
            (State::Start, _) if "\u{feff}".as_bytes().contains(&byte) => State::Start,
            (State::Start | State::Done, _) => State::Done,
            (State::BetweenStrings, b'}' | b']') => {
                self.depth -= 1;
                if self.depth == 0 { State::Done } else { State::BetweenStrings }
            }
            (State::BetweenStrings, b',') => {
                self.at_key = self.depth == 1;
                State::BetweenStrings
            }
            (State::BetweenStrings, b'"') | (State::AfterBackslash, _) => State::InString,
            (State::BetweenStrings, _) | (State::InString, b'"') => State::BetweenStrings,
            (State::InString, b'\\') => State::AfterBackslash,
            (State::InString, _) => State::InString,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_top_level_keys_are_found_however_the_text_is_cut() {
        let text = br#" {"a":"b\",\"c","d":{"e":1,"f":["g","h"]},"\u0069\\":null} {"j":1}"#;
        for size in 1..=text.len() {
            let mut scanner = TopLevelKeys::default();
            let mut keys = Vec::new();
            for piece in text.chunks(size) {
                scanner.feed(piece, |key| keys.push(key.to_owned()));
            }
            assert_eq!(keys, ["a", "d", "i\\"], "{size}");
        }
    }
}
