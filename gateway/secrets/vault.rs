//! Every secret that the gateway holds, or held not long ago.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::matcher::SecretMatcher;

/// A value that was rotated out may still be valid, and a server may still echo it.
const GENERATIONS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    McpServers,
    /// By its place in the config.
    Credential(usize),
    AccessToken(usize),
}

#[derive(Default)]
pub struct Vault {
    generations: Mutex<BTreeMap<Owner, VecDeque<Vec<SecretString>>>>,
    matcher: ArcSwapOption<SecretMatcher>,
}

impl Vault {
    /// Notes the secrets that `owner` now has. It comes before their first use.
    pub fn learn(&self, owner: Owner, secrets: Vec<SecretString>) {
        fn exposed(secrets: &[SecretString]) -> impl Iterator<Item = &str> {
            secrets.iter().map(ExposeSecret::expose_secret)
        }
        let mut all = self.generations.lock();
        let own = all.entry(owner).or_default();
        if own.front().is_some_and(|newest| exposed(newest).eq(exposed(&secrets))) {
            return;
        }
        own.push_front(secrets);
        own.truncate(GENERATIONS);
        let secrets = all.values().flatten().flat_map(|secrets| exposed(secrets));
        self.matcher.store(SecretMatcher::new(secrets).map(Arc::new));
    }

    /// `None` while there is nothing to look for.
    pub fn matcher(&self) -> arc_swap::Guard<Option<Arc<SecretMatcher>>> {
        self.matcher.load()
    }
}
