//! Whom, what and where a rule applies to.

use std::collections::BTreeSet;

use cedar_policy_core::ast::{
    ActionConstraint, EntityReference, PrincipalOrResourceConstraint as Constraint, Template,
};

use super::RuleError;
use super::literals::{check_entity, check_single_action};
use crate::base::config::Name;

pub(super) const GROUP_HTTP: &str = "http";
pub(super) const GROUP_MCP: &str = "mcp";

/// The methods that a rule can name. Any other is still in `Action::"http"`.
pub const METHODS: [&str; 20] = [
    "GET",
    "HEAD",
    "OPTIONS",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "QUERY",
    "TRACE",
    "PURGE",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "MKCOL",
    "PROPFIND",
    "PROPPATCH",
    "REPORT",
    "SEARCH",
    "MERGE",
];

pub const OTHER_ACTIONS: [(&str, Kind); 10] = [
    ("websocket", Kind::Websocket),
    ("tunnel", Kind::Tunnel),
    ("tcp", Kind::Tunnel),
    ("read_resource", Kind::Resource),
    ("subscribe_resource", Kind::Resource),
    ("get_prompt", Kind::Prompt),
    ("complete", Kind::Prompt),
    ("sample", Kind::Tool),
    ("elicit", Kind::Tool),
    ("list_roots", Kind::Tool),
];

/// Actions of one kind have the same attributes in their context.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Http,
    Websocket,
    Tunnel,
    /// Any MCP request with just `args`.
    Tool,
    Resource,
    Prompt,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum PrincipalScope {
    Any,
    Agent(String),
    Group(String),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Any,
    AnyHost,
    AnyServer,
    Host(String),
    Domain(String),
    Server(String),
}

#[derive(Debug, Clone)]
pub struct Scope {
    pub principal: PrincipalScope,
    /// Actions and groups of actions. Empty means any.
    pub actions: Vec<String>,
    pub resource: Resource,
}

impl Kind {
    pub(super) const ALL: [Self; 6] =
        [Self::Http, Self::Websocket, Self::Tunnel, Self::Tool, Self::Resource, Self::Prompt];

    /// The kinds in an action or a group of actions. None if there is no such action.
    pub fn of_action(id: &str) -> Vec<Self> {
        match id.split_once('/') {
            Some((server, tool)) => {
                let valid = Name::try_from(server.to_owned()).is_ok()
                    && (tool == "*" || !(tool.is_empty() || tool.contains('*')));
                valid.then_some(Self::Tool).into_iter().collect()
            }
            None if id == GROUP_MCP => vec![Self::Tool, Self::Resource, Self::Prompt],
            None if id == GROUP_HTTP || METHODS.contains(&id) => vec![Self::Http],
            None => OTHER_ACTIONS.iter().filter(|(name, _)| *name == id).map(|a| a.1).collect(),
        }
    }

    pub fn is_mcp(self) -> bool {
        matches!(self, Self::Tool | Self::Resource | Self::Prompt)
    }
}

/// The groups that a call's action is in.
pub fn action_groups(action: &str) -> Vec<String> {
    match (action.split_once('/'), Kind::of_action(action).first()) {
        (Some((server, _)), _) => vec![format!("{server}/*"), GROUP_MCP.into()],
        (None, Some(Kind::Websocket | Kind::Tunnel)) => Vec::new(),
        (None, Some(Kind::Http) | None) => vec![GROUP_HTTP.into()],
        (None, Some(_)) => vec![GROUP_MCP.into()],
    }
}

/// A principal or resource constraint.
struct Parts {
    /// The type after `is`.
    is: Option<String>,
    /// Whether it is `==`, rather than `in`.
    equal: bool,
    /// The entity's type and id.
    entity: Option<(String, String)>,
}

fn parts(constraint: &Constraint) -> Result<Parts, RuleError> {
    let (is, entity) = match constraint {
        Constraint::Any => (None, None),
        Constraint::Eq(entity) | Constraint::In(entity) => (None, Some(entity)),
        Constraint::Is(ty) => (Some(ty), None),
        Constraint::IsIn(ty, entity) => (Some(ty), Some(entity)),
    };
    let equal = matches!(constraint, Constraint::Eq(_));
    let entity = match entity {
        None => None,
        Some(EntityReference::EUID(uid)) => {
            check_entity(uid)?;
            let id: &str = uid.eid().as_ref();
            Some((uid.entity_type().to_string(), id.to_owned()))
        }
        Some(EntityReference::Slot(_)) => {
            return Err(RuleError::new("a template can never match", "Fill in its ?slots."));
        }
    };
    Ok(Parts { is: is.map(ToString::to_string), equal, entity })
}

impl Scope {
    pub(super) fn of(template: &Template) -> Result<Self, RuleError> {
        let scope = Self {
            principal: principal(template.principal_constraint().as_inner())?,
            actions: actions(template.action_constraint())?,
            resource: resource(template.resource_constraint().as_inner())?,
        };
        match scope.actions.iter().find(|action| !scope.resource.takes(action)) {
            Some(action) => Err(RuleError::new(
                format!("`Action::\"{action}\"` can never match with this resource"),
                "HTTP actions go with a Host or Domain, and MCP actions with their own Server.",
            )),
            None => Ok(scope),
        }
    }

    pub fn kinds(&self) -> BTreeSet<Kind> {
        match self.actions.as_slice() {
            [] => Kind::ALL.into_iter().filter(|kind| self.resource.fits(*kind)).collect(),
            actions => actions.iter().flat_map(|action| Kind::of_action(action)).collect(),
        }
    }

    pub fn covers_action(&self, action: &str) -> bool {
        let groups = action_groups(action);
        let covers = |own: &String| own == action || groups.contains(own);
        self.resource.takes(action) && (self.actions.is_empty() || self.actions.iter().any(covers))
    }

    /// Whether some action on some resource is in both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let within = |a: &Self, b: &Self| a.actions.iter().any(|action| b.covers_action(action));
        let both_open = self.actions.is_empty() && other.actions.is_empty();
        let own = &self.resource;
        let others = &other.resource;
        (own.contains(others) || others.contains(own))
            && (both_open || within(self, other) || within(other, self))
    }
}

impl Resource {
    fn fits(&self, kind: Kind) -> bool {
        *self == Self::Any || kind.is_mcp() == matches!(self, Self::AnyServer | Self::Server(_))
    }

    fn takes(&self, action: &str) -> bool {
        match (self, action.split_once('/')) {
            (Self::Server(name), Some((server, _))) => name == server,
            _ => Kind::of_action(action).iter().all(|kind| self.fits(*kind)),
        }
    }

    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _)
            | (Self::AnyHost, Self::Host(_) | Self::Domain(_))
            | (Self::AnyServer, Self::Server(_)) => true,
            (Self::Domain(domain), Self::Host(name) | Self::Domain(name)) => {
                name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }
            _ => self == other,
        }
    }
}

fn principal(constraint: &Constraint) -> Result<PrincipalScope, RuleError> {
    let Parts { is, equal, entity } = parts(constraint)?;
    match (is.as_deref(), entity) {
        (None | Some("Agent"), None) => Ok(PrincipalScope::Any),
        (None | Some("Agent"), Some((ty, id))) if ty == "Agent" => Ok(PrincipalScope::Agent(id)),
        (None | Some("Agent"), Some((ty, id))) if ty == "Group" && !equal => {
            Ok(PrincipalScope::Group(id))
        }
        _ => Err(RuleError::new(
            "this principal can never match",
            "Write `principal == Agent::\"NAME\"` or `principal in Group::\"NAME\"`.",
        )),
    }
}

fn resource(constraint: &Constraint) -> Result<Resource, RuleError> {
    let Parts { is, equal, entity } = parts(constraint)?;
    let entity = entity.as_ref().map(|(ty, id)| (ty.as_str(), id.clone()));
    match (is.as_deref(), entity) {
        (None, None) => Ok(Resource::Any),
        (Some("Host"), None) => Ok(Resource::AnyHost),
        (Some("Server"), None) => Ok(Resource::AnyServer),
        (None | Some("Host"), Some(("Host", id))) => Ok(Resource::Host(id)),
        (None | Some("Host"), Some(("Domain", id))) if !equal => Ok(Resource::Domain(id)),
        (None | Some("Server"), Some(("Server", id))) => Ok(Resource::Server(id)),
        _ => Err(RuleError::new(
            "this resource can never match",
            "Write `resource == Host::\"NAME\"`, `resource in Domain::\"NAME\"` or \
             `resource == Server::\"NAME\"`.",
        )),
    }
}

fn actions(constraint: &ActionConstraint) -> Result<Vec<String>, RuleError> {
    match constraint {
        ActionConstraint::Eq(uid) => check_single_action(uid)?,
        ActionConstraint::In(uids) if uids.is_empty() => {
            return Err(RuleError::new("`action in []` can never match", "List some actions."));
        }
        _ => {}
    }
    let id = |uid| check_entity(uid).map(|()| AsRef::<str>::as_ref(uid.eid()).to_owned());
    constraint.iter_euids().map(id).collect()
}
