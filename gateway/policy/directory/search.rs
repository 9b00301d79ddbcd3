//! Ranks tools for a query, by BM25 over their names and descriptions.

use std::collections::{BTreeSet, HashMap};

use heck::ToSnakeCase;

use super::Entry;
use crate::base::json::Object;

/// BM25's usual constants: how soon repeats stop counting, and how much length matters.
const K1: f64 = 1.2;
const B: f64 = 0.75;
/// A word in a name counts as this many in a description.
const NAME_WEIGHT: f64 = 3.0;

pub(super) struct Index {
    /// By word, each entry that has it and how often.
    postings: HashMap<String, HashMap<usize, f64>>,
    lengths: Vec<f64>,
}

/// `listIssues` and "list issue" have the same words.
fn words(text: &str) -> Vec<String> {
    let singular = |word: &str| word.strip_suffix('s').unwrap_or(word).to_owned();
    text.to_snake_case().split('_').map(singular).filter(|word| !word.is_empty()).collect()
}

impl Index {
    pub fn new(entries: &[Entry]) -> Self {
        let mut postings = HashMap::<_, HashMap<_, _>>::new();
        let mut lengths = Vec::new();
        for (at, entry) in entries.iter().enumerate() {
            let listed = Object::of(&entry.listed).unwrap_or_default();
            let said = |member| (listed.text(member).unwrap_or_default(), 1.0);
            let name = (format!("{} {}", entry.server, entry.name).into(), NAME_WEIGHT);
            let mut length = 0.0;
            for (text, weight) in [name, said("title"), said("description")] {
                for word in words(&text) {
                    *postings.entry(word).or_default().entry(at).or_default() += weight;
                    length += weight;
                }
            }
            lengths.push(length);
        }
        Self { postings, lengths }
    }

    pub fn ranked(&self, query: &str) -> Vec<usize> {
        let total = self.lengths.len() as f64;
        let mean_length = self.lengths.iter().sum::<f64>() / total;
        let mut scores = HashMap::<usize, f64>::new();
        for having in
            BTreeSet::from_iter(words(query)).iter().filter_map(|it| self.postings.get(it))
        {
            let rarity = ((total + 1.0) / (having.len() as f64 + 0.5)).ln();
            for (at, count) in having {
                let length = self.lengths.get(*at).map_or(1.0, |length| length / mean_length);
                *scores.entry(*at).or_default() +=
                    rarity * count * (K1 + 1.0) / (count + K1 * (1.0 - B + B * length));
            }
        }
        let mut ranked = Vec::from_iter(scores);
        ranked.sort_by(|(a, of_a), (b, of_b)| of_b.total_cmp(of_a).then(a.cmp(b)));
        ranked.into_iter().map(|(at, _)| at).collect()
    }
}
