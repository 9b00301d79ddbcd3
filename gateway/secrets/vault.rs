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
    Loan(u64),
    /// A sign-in to an MCP server, by the hash of whose it is.
    Connection([u8; 32]),
}

type Generations = BTreeMap<Owner, VecDeque<Vec<SecretString>>>;

fn exposed(secrets: &[SecretString]) -> impl Iterator<Item = &str> {
    secrets.iter().map(ExposeSecret::expose_secret)
}

#[derive(Default)]
pub struct Vault {
    generations: Mutex<Generations>,
    matcher: ArcSwapOption<SecretMatcher>,
}

impl Vault {
    /// Notes the secrets that `owner` now has. It comes before their first use.
    pub fn learn(&self, owner: Owner, secrets: Vec<SecretString>) {
        let mut all = self.generations.lock();
        let own = all.entry(owner).or_default();
        if own.front().is_some_and(|newest| exposed(newest).eq(exposed(&secrets))) {
            return;
        }
        own.push_front(secrets);
        own.truncate(GENERATIONS);
        self.rebuild(&all);
    }

    pub fn forget(&self, owners: &[Owner]) {
        let mut all = self.generations.lock();
        all.retain(|owner, _| !owners.contains(owner));
        self.rebuild(&all);
    }

    fn rebuild(&self, all: &Generations) {
        let secrets = all.values().flatten().flat_map(|secrets| exposed(secrets));
        self.matcher.store(SecretMatcher::new(secrets).map(Arc::new));
    }

    /// `None` while there is nothing to look for.
    pub fn matcher(&self) -> arc_swap::Guard<Option<Arc<SecretMatcher>>> {
        self.matcher.load()
    }
}
