//! Finds the rules whose scope holds a call, without looking at the others.

use std::collections::HashMap;
use std::sync::Arc;

use moka::sync::Cache;

use super::rule::{PrincipalScope, Resource, Rule, action_groups};
use crate::model::{Call, Principal};

/// Agents choose the hosts that they ask for, so the cache is bounded.
const CACHE_BYTES: u64 = 8 << 20;

/// About what the cache spends on an entry, beside its key and value.
const ENTRY_BYTES: usize = 256;

type ByAction = HashMap<Option<String>, HashMap<PrincipalScope, Vec<usize>>>;

pub(super) struct Slices {
    index: HashMap<Resource, ByAction>,
    cache: Cache<String, Arc<[usize]>>,
}

impl Slices {
    pub fn new(rules: &[Rule]) -> Self {
        let mut index: HashMap<_, ByAction> = HashMap::new();
        for (position, Rule { scope, .. }) in rules.iter().enumerate() {
            let by_action = index.entry(scope.resource.clone()).or_default();
            let any = scope.actions.is_empty().then_some(None);
            for action in scope.actions.iter().cloned().map(Some).chain(any) {
                let by_principal = by_action.entry(action).or_default();
                by_principal.entry(scope.principal.clone()).or_default().push(position);
            }
        }
        let weight = |key: &String, slice: &Arc<[usize]>| {
            u32::try_from(ENTRY_BYTES + key.len() + size_of_val(&**slice)).unwrap_or(u32::MAX)
        };
        Self { index, cache: Cache::builder().max_capacity(CACHE_BYTES).weigher(weight).build() }
    }

    /// The positions of the rules that apply, in order.
    pub fn get(&self, actor: &Principal, call: &Call) -> Arc<[usize]> {
        let action = call.action();
        let mut key = String::with_capacity(128);
        for name in [&action, call.resource(), &actor.agent]
            .into_iter()
            .chain(actor.groups.iter().map(|g| &**g))
        {
            // Lengths keep the names apart, whatever characters they hold.
            key.extend([0, 7, 14, 21].map(|shift| char::from((name.len() >> shift) as u8 & 0x7f)));
            key.push_str(name);
        }
        self.cache.get_with_by_ref(key.as_str(), || self.find(actor, action, call))
    }

    fn find(&self, actor: &Principal, action: String, call: &Call) -> Arc<[usize]> {
        let name = call.resource().to_owned();
        let host = call.host();
        let mut resources = match host {
            Some(_) => vec![Resource::Any, Resource::AnyHost, Resource::Host(name)],
            None => vec![Resource::Any, Resource::AnyServer, Resource::Server(name)],
        };
        resources.extend(
            host.iter().flat_map(|host| host.domains()).map(|d| Resource::Domain(d.into())),
        );
        let groups = action_groups(&action).into_iter().map(Some);
        let actions: Vec<_> = groups.chain([Some(action), None]).collect();
        let mut principals = vec![PrincipalScope::Any, PrincipalScope::Agent(actor.agent.clone())];
        principals.extend(actor.groups.iter().cloned().map(PrincipalScope::Group));

        let mut slice: Vec<usize> = (resources.iter().filter_map(|key| self.index.get(key)))
            .flat_map(|by_action| actions.iter().filter_map(|key| by_action.get(key)))
            .flat_map(|by_principal| principals.iter().filter_map(|key| by_principal.get(key)))
            .flatten()
            .copied()
            .collect();
        slice.sort_unstable();
        slice.dedup();
        slice.into()
    }
}
