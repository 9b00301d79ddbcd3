//! Finds the rules whose scope holds a call, without looking at the others.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use moka::sync::Cache;

use super::rule::{PrincipalScope, Resource, Role, Rule, Source, action_groups, matching};
use crate::model::{Call, Principal};

/// Agents choose the hosts that they ask for, so the cache is bounded.
const CACHE_BYTES: u64 = 8 << 20;

/// About what the cache spends on an entry, beside its key and value.
const ENTRY_BYTES: usize = 256;

type ByAction = HashMap<Option<String>, HashMap<PrincipalScope, Vec<usize>>>;

pub(super) struct Slices {
    index: HashMap<Resource, ByAction>,
    /// For each permit that only some operations can get, their names.
    operations: HashMap<usize, BTreeSet<String>>,
    cache: Cache<String, Arc<[usize]>>,
}

impl Slices {
    /// `names` are those of all operations.
    pub fn new(rules: &[Rule], names: &BTreeSet<&str>) -> Self {
        let operations = rules.iter().enumerate().filter_map(|(position, rule)| {
            // Other rules count where they fail, too.
            let is_plain = matches!(rule.role, Role::Permit { label: None });
            let patterns = rule.condition.requires(Source::Operation).filter(|_| is_plain)?;
            let matched = patterns.iter().flat_map(|pattern| matching(pattern, names));
            Some((position, matched.map(String::from).collect()))
        });
        let operations = operations.collect();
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
        Self {
            index,
            operations,
            cache: Cache::builder().max_capacity(CACHE_BYTES).weigher(weight).build(),
        }
    }

    /// Whether the rules at these positions are permits for different operations.
    pub fn are_apart(&self, one: usize, other: usize) -> bool {
        self.operations
            .get(&one)
            .zip(self.operations.get(&other))
            .is_some_and(|(one, other)| one.is_disjoint(other))
    }

    /// The positions of the rules that apply, in order. `None` stands for any operation.
    pub fn get(&self, actor: &Principal, call: &Call, operation: Option<&str>) -> Arc<[usize]> {
        let action = call.action();
        let mut key = String::with_capacity(128);
        key.push(if operation.is_some() { '+' } else { '-' });
        for name in [&action, call.resource(), operation.unwrap_or_default(), &actor.agent]
            .into_iter()
            .chain(actor.groups.iter().map(|g| &**g))
        {
            // Lengths keep the names apart, whatever characters they hold.
            key.extend([0, 7, 14, 21].map(|shift| char::from((name.len() >> shift) as u8 & 0x7f)));
            key.push_str(name);
        }
        self.cache.get_with_by_ref(key.as_str(), || {
            let mut slice = self.find(actor, action, call);
            if let Some(name) = operation {
                slice.retain(|at| self.operations.get(at).is_none_or(|names| names.contains(name)));
            }
            slice.into()
        })
    }

    fn find(&self, actor: &Principal, action: String, call: &Call) -> Vec<usize> {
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
        slice
    }
}
