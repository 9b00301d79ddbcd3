//! Tells what is new in a prompt, since an agent sends its whole conversation again on each turn.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::sections::ContentSection;

/// How often each part of a conversation has been shown.
#[derive(Default)]
pub struct Seen {
    counts: HashMap<u64, u32>,
    hasher: RandomState,
}

/// Whether these are a prompt's sections.
pub fn is_conversation(sections: &[ContentSection]) -> bool {
    sections.first().is_some_and(|first| first.label == "model")
}

/// What a model is given on each turn, besides the conversation.
pub fn is_setting(section: &ContentSection) -> bool {
    ["system", "developer", "tools", "other fields"].contains(&section.label.as_str())
}

impl Seen {
    /// Drops what a prompt repeats, and says how many parts that was.
    pub fn keep_new(&mut self, sections: &mut Vec<ContentSection>) -> usize {
        if !is_conversation(sections) {
            return 0;
        }
        let before = sections.len();
        let mut here = HashMap::<_, u32>::new();
        sections.retain(|section| {
            let key = self.key(section);
            let occurrence = here.entry(key).or_default();
            *occurrence += 1;
            let seen = self.counts.entry(key).or_default();
            let is_new = *occurrence > *seen;
            *seen = (*occurrence).max(*seen);
            // What follows the model's last turn may be said for the second time.
            is_new || !section.earlier && !is_setting(section)
        });
        before - sections.len()
    }

    /// A model's reply comes back in the next prompt.
    pub fn note_reply(&mut self, sections: &[ContentSection]) {
        for section in sections {
            *self.counts.entry(self.key(section)).or_default() += 1;
        }
    }

    fn key(&self, section: &ContentSection) -> u64 {
        self.hasher.hash_one((&section.label, &section.text))
    }
}
