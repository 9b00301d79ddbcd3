//! Writes Cedar schemas: the base, with the actions and fields that the rules name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::scope::{GROUP_HTTP, GROUP_MCP, OTHER_ACTIONS};
use super::{Field, Kind, METHODS, Source, Type, action_groups};

const BASE: &str = include_str!("../../../policies/base.cedarschema");

pub type Fields = BTreeMap<Field, Type>;

/// The actions that exist whatever the pins say.
pub fn fixed_actions() -> impl Iterator<Item = (&'static str, Kind)> {
    METHODS.into_iter().map(|method| (method, Kind::Http)).chain(OTHER_ACTIONS)
}

/// A schema in which each action has its own fields, and the principal has those of `claims`.
pub fn text<'a>(
    claims: &Fields,
    actions: impl IntoIterator<Item = (&'a str, Kind, &'a Fields)>,
) -> String {
    let claims = format!("type Claims = {};", record(claims, Source::Claims, &[]));
    let mut schema = BASE.replace("type Claims = {};", &claims);
    let mut servers = BTreeSet::new();
    for (id, kind, fields) in actions {
        let group = match id.split_once('/') {
            Some(_) => action_groups(id).into_iter().next().inspect(|all| {
                servers.insert(all.clone());
            }),
            None if kind.is_mcp() => Some(GROUP_MCP.into()),
            None => (kind == Kind::Http).then(|| GROUP_HTTP.into()),
        };
        let group = group.map(|group| format!(" in [{group:?}]")).unwrap_or_default();
        let resource = if kind.is_mcp() { "Server" } else { "Host" };
        let _ = writeln!(
            schema,
            "action {id:?}{group} appliesTo {{\n  principal: Agent,\n  resource: {resource},\n  \
             context: {{ {} }}\n}};",
            context(kind, fields)
        );
    }
    for all in servers {
        let _ = writeln!(schema, "action {all:?} in [{GROUP_MCP:?}];");
    }
    schema
}

fn context(kind: Kind, fields: &Fields) -> String {
    let own = match kind {
        Kind::Http | Kind::Websocket => ", scheme: String, port: Long",
        Kind::Tunnel => ", port: Long",
        Kind::Tool => "",
        Kind::Resource => ", uri: String",
        Kind::Prompt => ", name: String",
    };
    let [args, query, headers] =
        [Source::Args, Source::Query, Source::Headers].map(|source| record(fields, source, &[]));
    format!(
        "effect: Effect, time: datetime, findings: Names, history: Names, destinations: Names, \
         redacted: Names, strangers: Names, outsiders: Names, named: Names, received: Names, \
         composed: Names, has_card_number: Bool, git?: Git, github?: Github, graphql?: Graphql, path: String, \
         operation: String, aws?: Aws, kubernetes?: Kubernetes, \
         args: {args}, \
         query: {query}, headers: {headers}{own}"
    )
}

fn record(fields: &Fields, source: Source, at: &[String]) -> String {
    let members = fields.iter().filter_map(|(field, ty)| {
        let (name, parent) = field.steps.split_last()?;
        (field.source == source && parent == at).then(|| match ty {
            Type::Record => format!("{name:?}?: {}", record(fields, source, &field.steps)),
            _ => format!("{name:?}?: {}", cedar_type(ty)),
        })
    });
    format!("{{{}}}", members.collect::<Vec<_>>().join(", "))
}

pub fn cedar_type(ty: &Type) -> String {
    match ty {
        Type::Bool => "Bool".into(),
        Type::Long => "Long".into(),
        Type::Decimal => "decimal".into(),
        Type::Ip => "ipaddr".into(),
        Type::Datetime => "datetime".into(),
        Type::Duration => "duration".into(),
        Type::Set(element) => format!("Set<{}>", cedar_type(element)),
        Type::String | Type::Any | Type::Record | Type::Entity => "String".into(),
    }
}

/// Adds the fields of `more`. Rules that apply together agree, so either type will do.
pub fn merge(fields: &mut Fields, more: &Fields) {
    for (field, ty) in more {
        let known = fields.entry(field.clone()).or_insert(Type::Any);
        *known = super::infer::common(known, ty).unwrap_or(known.clone());
    }
}
