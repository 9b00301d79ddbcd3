//! Where the permits could let an agent go, whatever its calls say. Forbids are not looked at.

use std::collections::BTreeSet;

use super::Rules;
use super::facts::RequestEntities;
pub use super::rule::Resource;
use super::rule::{METHODS, OTHER_ACTIONS, PrincipalScope, Role, Rule};
use crate::model::{Host, Principal};

/// Stands for every host or server that a rule does not name.
const UNNAMED: &str = "unnamed.invalid";

/// A permit that could apply to an agent.
pub struct Permit<'a> {
    rule: &'a Rule,
    /// None is [`Resource::Any`].
    pub places: Vec<Resource>,
}

impl Permit<'_> {
    pub fn id(&self) -> &str {
        &self.rule.id
    }

    /// Its file and line.
    pub fn source(&self) -> String {
        self.rule.place()
    }

    /// Empty for any.
    pub fn actions(&self) -> &[String] {
        &self.rule.scope.actions
    }

    pub fn has_conditions(&self) -> bool {
        !self.rule.condition.is_absent()
    }

    /// Such a permit does its work even where another is the one that lets the call through.
    pub fn gives_label(&self) -> bool {
        matches!(self.rule.role, Role::Permit { label: Some(_) })
    }

    pub fn reaches(&self, place: &Resource) -> bool {
        self.places.iter().any(|own| own.contains(place))
    }

    /// Whether it could have let this action through to this host or server.
    pub fn could_cover(&self, action: &str, resource: &str) -> bool {
        let places = [Resource::Host(resource.into()), Resource::Server(resource.into())];
        self.rule.scope.covers_action(action) && places.iter().any(|place| self.reaches(place))
    }
}

impl std::fmt::Display for Resource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Any => f.write_str("anything"),
            Self::AnyHost => f.write_str("any host"),
            Self::AnyServer => f.write_str("any MCP server"),
            Self::Host(name) => f.write_str(name),
            Self::Domain(name) => write!(f, "{name} and its subdomains"),
            Self::Server(name) => write!(f, "the MCP server {name}"),
        }
    }
}

impl Rules {
    /// The agents that permits name.
    pub fn agents_named(&self) -> BTreeSet<String> {
        self.permits().flat_map(Rule::agents_named).collect()
    }

    pub fn groups_named(&self) -> BTreeSet<String> {
        let in_conditions = self.rules.iter().flat_map(|rule| rule.condition.entities());
        let in_conditions = in_conditions.filter(|(ty, _)| ty == "Group").map(|(_, name)| name);
        self.rules.iter().filter_map(|rule| self.group_of(&rule.id)).chain(in_conditions).collect()
    }

    /// The group that a rule is for.
    pub fn group_of(&self, id: &str) -> Option<String> {
        match &self.rules.get(*self.positions.get(id)?)?.scope.principal {
            PrincipalScope::Group(name) => Some(name.clone()),
            PrincipalScope::Any | PrincipalScope::Agent(_) => None,
        }
    }

    pub fn permits_for(&self, actor: &Principal) -> Vec<Permit<'_>> {
        let own = self.permits().filter(|rule| match &rule.scope.principal {
            PrincipalScope::Any => true,
            PrincipalScope::Agent(name) => *name == actor.agent,
            PrincipalScope::Group(group) => actor.groups.contains(group),
        });
        let all = own.map(|rule| Permit { rule, places: self.places(rule, actor) });
        all.filter(|permit| !permit.places.is_empty()).collect()
    }

    fn permits(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(|rule| matches!(rule.role, Role::Permit { .. }))
    }

    fn places(&self, rule: &Rule, actor: &Principal) -> Vec<Resource> {
        let scope = &rule.scope.resource;
        let mut places = BTreeSet::from([Resource::AnyHost, Resource::AnyServer, scope.clone()]);
        places.extend(self.tools.0.keys().cloned().map(Resource::Server));
        for (ty, id) in rule.condition.entities() {
            places.extend(match ty.as_str() {
                "Host" => Some(Resource::Host(id)),
                "Domain" => Some(Resource::Domain(id)),
                "Server" => Some(Resource::Server(id)),
                _ => None,
            });
        }
        places.retain(|place| scope.contains(place) && self.could_reach(rule, actor, place));
        let is_widest =
            |place: &&Resource| places.iter().all(|it| it == *place || !it.contains(place));
        places.iter().filter(is_widest).cloned().collect()
    }

    fn could_reach(&self, rule: &Rule, actor: &Principal, place: &Resource) -> bool {
        let (name, is_server) = match place {
            Resource::Any => return false,
            Resource::AnyHost => (UNNAMED.into(), false),
            Resource::AnyServer => (UNNAMED.into(), true),
            Resource::Host(name) => (name.clone(), false),
            Resource::Domain(name) => (format!("{UNNAMED}.{name}"), false),
            Resource::Server(name) => (name.clone(), true),
        };
        let host = name.parse::<Host>().ok().filter(|_| !is_server);
        let others = OTHER_ACTIONS.iter().filter(|(_, kind)| kind.is_mcp() == is_server);
        let mut actions = Vec::from_iter(others.map(|(action, _)| action.to_string()));
        if is_server {
            let tools = self.tools.0.get(&name).into_iter().flat_map(|it| it.tools.keys());
            actions.extend(tools.map(|tool| format!("{name}/{tool}")));
        } else {
            actions.extend(METHODS.map(String::from));
        }
        actions.iter().filter(|action| rule.scope.covers_action(action)).any(|action| {
            let parties = RequestEntities::new(actor, action, &name, host.as_ref());
            parties.and_then(|parties| parties.settle(&rule.condition)) != Ok(false)
        })
    }
}
