//! The effects, permits and tests for operations, as text that a person goes on to edit.

use std::fmt::Write;

use heck::ToSnakeCase;

use super::operations::{Operation, Server};
use super::{Grouping, Settings};
use crate::base::text;
use crate::model::Effect;

/// Some APIs do these by GET.
const CHANGING_VERBS: [&str; 35] = [
    "accept",
    "activate",
    "add",
    "approve",
    "cancel",
    "clear",
    "create",
    "deactivate",
    "delete",
    "destroy",
    "disable",
    "enable",
    "execute",
    "flush",
    "invite",
    "kill",
    "logout",
    "purge",
    "reboot",
    "reject",
    "remove",
    "reset",
    "restart",
    "revoke",
    "rotate",
    "send",
    "set",
    "shutdown",
    "start",
    "stop",
    "terminate",
    "trigger",
    "unsubscribe",
    "update",
    "wipe",
];
const READING_VERBS: [&str; 9] =
    ["check", "describe", "download", "fetch", "get", "list", "read", "retrieve", "search"];

/// An operation with the name that rules know it by, `API/TAG/OPERATION`.
pub struct Named<'a> {
    pub name: String,
    pub operation: &'a Operation,
}

pub fn effects_heading(api: &str) -> String {
    format!(
        "# What each operation of {api} does. Importing again only adds to this file.\n\
         # A change is held while it is \"irreversible\". To let one pass that can be undone, write\n\
         # is = \"write\", and add audience = \"own\" if no outsider can read what it sends.\n"
    )
}

pub fn policy_heading(api: &str) -> String {
    format!(
        "// The operations of {api} that agents may call. Delete a permit to deny its operation, or\n\
         // add a `when` to narrow it. Importing again only adds to this file.\n"
    )
}

fn toml(value: impl Into<toml::Value>) -> String {
    value.into().to_string()
}

impl Operation {
    pub fn effect(&self) -> Effect {
        let words = |text: &str| Vec::from_iter(text.to_snake_case().split('_').map(String::from));
        let in_id = words(self.id.as_deref().unwrap_or_default());
        let last = self.path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let in_path = words(last.rsplit(['.', ':', '}']).next().unwrap_or_default());
        let is_one_of = |verbs: &[&str], word: &String| verbs.contains(&word.as_str());
        let (in_query, in_summary) =
            (words(&self.query), words(self.summary.as_deref().unwrap_or_default()));
        let changes = |word: &String| {
            is_one_of(&CHANGING_VERBS, word) || is_one_of(&CHANGING_VERBS, &word.replace("all", ""))
        };
        // The first verb decides, as in `deleteList` and `getStartDate`.
        let first_verb = in_id.iter().find(|word| changes(word) || is_one_of(&READING_VERBS, word));
        let mut others = in_path.first().into_iter().chain(in_summary.first()).chain(&in_query);
        let says_it_changes = first_verb.map_or_else(|| others.any(changes), changes);
        if ["GET", "HEAD", "OPTIONS"].contains(&&*self.method) && !says_it_changes {
            Effect::Read
        } else {
            Effect::Irreversible
        }
    }

    /// The fullest first, since the first that can be filled in is used.
    fn summaries(&self) -> Vec<String> {
        let said = self.summary.as_deref().or(self.id.as_deref()).unwrap_or(&self.method);
        let said = said.replace(['{', '}'], "").replace(text::is_hidden, " ");
        let said: String =
            Vec::from_iter(said.split_whitespace()).join(" ").chars().take(80).collect();
        // The words are the document's, so the approver also sees what is really sent.
        let what = format!("{} ({} {{path}})", said.trim_end_matches('.'), self.method);
        let with = |only_required: bool| {
            let shown =
                self.body.shown.iter().filter(|(_, is_required)| *is_required || !only_required);
            let shown = Vec::from_iter(shown.map(|(name, _)| format!("{name} {{args.{name}}}")));
            if shown.is_empty() { what.clone() } else { format!("{what}: {}", shown.join(", ")) }
        };
        let mut all = vec![with(false), with(true), what.clone()];
        all.dedup();
        all
    }
}

impl Named<'_> {
    pub fn effect_entry(&self) -> String {
        let Self { name, operation } = self;
        let Operation { server, method, path, body, .. } = operation;
        let [name, host, method, path] =
            [name, &server.host, method, path].map(|it| toml(it.as_str()));
        let effect = operation.effect();
        let mut entry = format!(
            "\n[[effect]]\noperation = {name}\nhost = {host}\nmethod = {method}\npath = {path}\nis = \"{}\"\n",
            effect.as_str()
        );
        let _ = match effect {
            Effect::Read => writeln!(entry, "audience = \"addressed\""),
            _ => writeln!(entry, "summary = {}", toml(operation.summaries())),
        };
        if effect != Effect::Read && !body.destinations.is_empty() {
            let _ = writeln!(
                entry,
                "destinations = {}",
                toml(Vec::from_iter(body.destinations.iter().cloned()))
            );
        }
        entry
    }

    /// The id of the permit that covers it.
    pub fn permit_id(&self, settings: &Settings) -> String {
        let Server { host, .. } = &self.operation.server;
        match (settings.by, self.name.rsplit_once('/')) {
            (Grouping::Tag, Some((tag, _))) => format!("{tag} on {host}"),
            _ => self.name.clone(),
        }
    }

    pub fn permit(&self, settings: &Settings) -> String {
        let Operation { server: Server { scheme, host, port, .. }, method, path, .. } =
            self.operation;
        let principal = match (&settings.agent, &settings.group) {
            (Some(agent), _) => format!("principal == Agent::{agent:?}"),
            (None, Some(group)) => format!("principal in Group::{group:?}"),
            (None, None) => "principal".into(),
        };
        let (comment, action, test) = match (settings.by, self.name.rsplit_once('/')) {
            (Grouping::Tag, Some((tag, _))) => {
                (String::new(), "in Action::\"http\"".into(), format!("like \"{tag}/*\""))
            }
            _ => (
                format!("// {method} {path}\n"),
                format!("== Action::{method:?}"),
                format!("== {:?}", self.name),
            ),
        };
        format!(
            "\n{comment}@id({:?})\npermit ({principal}, action {action}, resource == Host::{host:?})\n\
             when {{ context.operation {test} && context.scheme == {scheme:?} && context.port == {port} }};\n",
            self.permit_id(settings)
        )
    }
}

/// So that its changes wait for a person, whatever else the folder has.
pub fn hold(id: &str, host: &str) -> String {
    format!(
        "\n@id({id:?})\n@approval(\"approvers\")\n@reason(\"This cannot be undone.\")\n\
         forbid (principal, action in Action::\"http\", resource == Host::{host:?})\n\
         when {{ context.effect == Effect::\"irreversible\" }};\n"
    )
}
