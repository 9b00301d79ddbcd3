//! Every secret that the gateway holds, or held not long ago.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::matcher::{MIN_SECRET_LENGTH, SecretMatcher};
use super::spellings::{common_spellings, spellings};
use crate::base::heavy;

/// A value that was rotated out may still be valid, and a server may still echo it.
const GENERATIONS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    McpServers,
    /// By its place in the config.
    Credential(usize),
    AccessToken(usize),
    /// A token that was issued for one actor, by the hash of whose it is.
    ActorsToken([u8; 32]),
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
    /// Held while the matcher is brought up to date, which takes long with many secrets.
    rebuilding: Mutex<()>,
    retired: Mutex<Vec<Owner>>,
    matcher: ArcSwapOption<SecretMatcher>,
}

impl Vault {
    /// Notes the secrets that `owner` now has. It comes before their first use.
    pub fn learn(&self, owner: Owner, secrets: Vec<SecretString>) {
        let is_newest = |own: &VecDeque<Vec<_>>| {
            own.front().is_some_and(|newest| exposed(newest).eq(exposed(&secrets)))
        };
        if self.generations.lock().get(&owner).is_some_and(is_newest) {
            return;
        }
        self.change(|all| {
            let own = all.entry(owner).or_default();
            if !is_newest(own) {
                own.push_front(secrets.clone());
                // An actor's tokens expire soon after the next is issued.
                own.truncate(if matches!(owner, Owner::ActorsToken(_)) { 2 } else { GENERATIONS });
            }
        });
    }

    pub fn forget(&self, owners: &[Owner]) {
        self.change(|all| all.retain(|owner, _| !owners.contains(owner)));
    }

    /// Its secrets are dropped with the next change.
    pub fn retire(&self, owner: Owner) {
        self.retired.lock().push(owner);
    }

    /// Nothing counts as known until the matcher has it.
    fn change(&self, change: impl FnOnce(&mut Generations)) {
        heavy::off_worker(heavy::HUGE, || {
            let _rebuilding = self.rebuilding.lock();
            let mut all = self.generations.lock().clone();
            for owner in std::mem::take(&mut *self.retired.lock()) {
                all.remove(&owner);
            }
            change(&mut all);
            let each = all.iter().flat_map(|(owner, own)| {
                own.iter().flat_map(|it| exposed(it)).map(move |it| (owner, it))
            });
            // With hundreds of actors, every spelling of each long token would take too much.
            let spelt = each.filter(|(_, secret)| secret.len() >= MIN_SECRET_LENGTH).flat_map(
                |(owner, secret)| match owner {
                    Owner::ActorsToken(_) => common_spellings(secret),
                    _ => spellings(secret),
                },
            );
            self.matcher.store(SecretMatcher::of_spellings(spelt.collect()).map(Arc::new));
            *self.generations.lock() = all;
        });
    }

    /// `None` while there is nothing to look for.
    pub fn matcher(&self) -> arc_swap::Guard<Option<Arc<SecretMatcher>>> {
        self.matcher.load()
    }
}
