//! Makes a pack from an OpenAPI document: effects that name each operation, permits, and tests.
//!
//! Importing again only appends. `import.toml` lists what was imported before, so what a person has
//! edited stays as it is, and what they have deleted stays deleted.

mod document;
mod fields;
mod operations;
mod text;

use std::collections::{BTreeMap, BTreeSet};

use heck::ToKebabCase;
use miette::{IntoDiagnostic, Result};
use serde::{Deserialize, Serialize};
use url::Url;

use super::author::{Simulator, TestCase};
use super::compile::from_toml;
use super::pattern::{PathPattern, may_overlap};
use super::{Rules, Snapshot};
use crate::model::{Effect, Verdict};
pub use document::{Document, MAX_BYTES};
pub use operations::Server;
use operations::{Operation, Operations};
use text::Named;

/// In the order in which they are written: no permit comes before its effect.
pub const FILES: [&str; 4] = ["effects.toml", "policy.cedar", "tests.toml", "import.toml"];
const MAX_NAME_CHARS: usize = 60;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    #[default]
    Operation,
    Tag,
}

/// What the first import was told, and later ones go by.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub url: Option<Url>,
    pub by: Grouping,
    pub agent: Option<String>,
    pub group: Option<String>,
}

/// `import.toml`.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Imported {
    pub settings: Settings,
    /// Each one's name, by its method, host and path.
    operations: BTreeMap<String, String>,
    /// The id of each rule that covers several operations.
    rules: BTreeSet<String>,
}

pub struct Pack {
    /// The whole new text of each of [`FILES`].
    pub files: [String; 4],
    pub rules: Rules,
    /// The name, the request and the verdict of each operation that is new.
    pub added: Vec<(String, String, Option<Verdict>)>,
    /// The names of those that the document no longer has.
    pub gone: Vec<String>,
    pub servers: BTreeSet<Server>,
    pub notes: BTreeSet<String>,
}

impl Imported {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        from_toml(text).map_err(|mistake| mistake.report(file, text))
    }
}

/// Fit for a folder, an id and a pattern.
fn plain_name(text: &str) -> String {
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c))
        .filter(|it| !it.is_empty());
    Vec::from_iter(words).join("-").chars().take(MAX_NAME_CHARS).collect()
}

impl Document {
    /// From its title.
    pub fn name(&self) -> Option<String> {
        let title = self.root().get("info")?.text("title").ok()??;
        Some(plain_name(&title.to_kebab_case())).filter(|name| !name.is_empty())
    }

    /// The header that its first security scheme puts a key in, and what goes before the key.
    pub fn key_header(&self) -> Option<(String, &'static str)> {
        let root = self.root();
        let schemes = root
            .get("components")
            .map_or(root.members("securityDefinitions"), |it| it.members("securitySchemes"));
        schemes.ok()?.into_iter().find_map(|(_, scheme)| match scheme.value["type"].as_str()? {
            "apiKey" if scheme.value["in"] == "header" => {
                Some((plain_name(scheme.value["name"].as_str()?), ""))
            }
            "http" if scheme.value["scheme"].as_str()?.eq_ignore_ascii_case("basic") => None,
            "http" | "oauth2" | "openIdConnect" => Some(("Authorization".into(), "Bearer ")),
            _ => None,
        })
    }
}

fn unused_name(api: &str, operation: &Operation, taken: &mut BTreeSet<String>) -> String {
    let first_segment =
        operation.path.strip_prefix(&operation.server.base).and_then(|it| it.split('/').nth(1));
    let tag =
        operation.tag.as_deref().or(first_segment).map(plain_name).filter(|it| !it.is_empty());
    let tag = tag.unwrap_or("other".into());
    let id = operation
        .id
        .as_deref()
        .map(|id| plain_name(id.strip_prefix(&format!("{tag}/")).unwrap_or(id)));
    let id = id.filter(|id| !id.is_empty());
    let id = id.unwrap_or(plain_name(&format!(
        "{} {}",
        operation.method.to_lowercase(),
        operation.path
    )));
    let numbered = (1..).map(|number| {
        if number == 1 { format!("{api}/{tag}/{id}") } else { format!("{api}/{tag}/{id}-{number}") }
    });
    numbered.into_iter().find(|name| taken.insert(name.clone())).unwrap_or_default()
}

/// A request has one operation, so an overlap would take calls, and their holds, from another pack.
fn check_apart(rules: &Rules, api: &str, new: &[Named]) -> Result<()> {
    let prefix = format!("{api}/");
    if rules.effects.operation_names().all(|name| name.starts_with(&prefix)) {
        return Ok(());
    }
    let mut others = BTreeMap::new();
    for Named { operation: Operation { server, method, path, .. }, .. } in new {
        let (Ok(host), Ok(own)) = (server.host.parse(), PathPattern::parse(path)) else { continue };
        let others: &Vec<_> = others.entry((&server.host, method)).or_insert_with(|| {
            let entries = rules.effects.at(&host, method, false, None).into_iter();
            entries
                .filter(|it| it.operation.as_ref().is_some_and(|name| !name.starts_with(&prefix)))
                .collect()
        });
        if let Some(other) =
            others.iter().find(|it| it.paths.iter().any(|path| may_overlap(path, &own)))
        {
            miette::bail!(
                help = "To update that pack, give its name with --name. Another API needs a host name or paths of its own: a port is not enough.",
                "{method} {path} on {host} overlaps the operation at {}",
                other.place
            );
        }
    }
    Ok(())
}

/// `present` is the policies folder, in which the pack has the folder `folder` and the texts `files`.
pub fn import(
    document: &Document,
    api: &str,
    mut imported: Imported,
    (folder, files): (&str, [String; 4]),
    mut present: Snapshot,
    simulator: &Simulator,
) -> Result<Pack> {
    let settings = imported.settings.clone();
    let Operations { mut all, mut notes } =
        Operations::read(&document.root(), settings.url.as_ref())?;
    let keys = BTreeSet::from_iter(all.iter().map(Operation::key));
    let gone = Vec::from_iter(
        imported.operations.iter().filter(|(key, _)| !keys.contains(*key)).map(|it| it.1.clone()),
    );
    // Of several that no request can tell apart, the strictest stands for all.
    let changing = BTreeSet::from_iter(
        all.iter().filter(|it| it.effect() != Effect::Read).map(Operation::key),
    );
    all.retain(|it| it.effect() != Effect::Read || !changing.contains(&it.key()));

    let [mut effects, mut policy, mut tests, _] = files;
    for (text, heading) in
        [(&mut effects, text::effects_heading(api)), (&mut policy, text::policy_heading(api))]
    {
        *text = if text.trim().is_empty() {
            heading
        } else {
            format!("{}\n", text.trim_start_matches('\u{feff}').trim_end())
        };
    }
    let mut taken = BTreeSet::from_iter(imported.operations.values().cloned());
    let mut new = Vec::new();
    for operation in &all {
        if imported.operations.contains_key(&operation.key()) {
            continue;
        }
        let named = Named { name: unused_name(api, operation, &mut taken), operation };
        imported.operations.insert(operation.key(), named.name.clone());
        effects += &named.effect_entry();
        let hold = format!("{api} holds changes on {}", operation.server.host);
        if imported.rules.insert(hold.clone()) {
            policy += &text::hold(&hold, &operation.server.host);
        }
        if settings.by == Grouping::Operation || imported.rules.insert(named.permit_id(&settings)) {
            policy += &named.permit(&settings);
        }
        new.push(named);
    }
    for (name, text) in FILES.into_iter().zip([&effects, &policy]) {
        present.files.insert(format!("{folder}/{name}"), text.clone());
    }
    let rules = Rules::load(present)?;
    check_apart(&rules, api, &new)?;

    let mut added = Vec::new();
    for Named { name, operation } in new {
        let wanted =
            if operation.effect() == Effect::Read { Verdict::Allow } else { Verdict::Hold };
        let case = TestCase {
            name: Some(name.clone()),
            agent: settings.agent.clone(),
            groups: settings.group.clone().map(|group| vec![group]),
            request: Some(format!("{} {}", operation.method, operation.sample_url())),
            expect: Some(wanted.into()),
            ..TestCase::default()
        };
        let verdict = simulator
            .simulate(&case)
            .ok()
            .and_then(|it| it.decide(&rules, &case))
            .map(|it| it.verdict);
        if verdict == Some(wanted) {
            tests += &format!("\n{}", case.to_toml());
        } else {
            notes.insert(format!(
                "{name} has no test, since other rules do not {} it.",
                wanted.as_str()
            ));
        }
        added.push((name, format!("{} {}", operation.method, operation.path), verdict));
    }
    let record = "# Written by `tollhouse policy import`, which goes by it to tell what is new.\n\n"
        .to_owned() + &toml::to_string(&imported).into_diagnostic()?;
    let servers = all.into_iter().map(|it| Server { base: String::new(), ..it.server }).collect();
    Ok(Pack {
        files: [effects, policy, tests.trim_start().into(), record],
        rules,
        added,
        gone,
        servers,
        notes,
    })
}
