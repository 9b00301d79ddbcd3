//! Every server's pinned tools and prompts in one list, each named `server__name`.

mod search;

use std::collections::HashMap;
use std::sync::OnceLock;

use serde_json::{Map, Value};

use super::pins::ServerPins;
use super::schema::mend;
use crate::base::json::{Json, raw};

/// Models take names of 64 characters, and clients put `mcp__tollhouse__` in front.
const LONGEST_NAME: usize = 48;
/// How much of a server's name is kept when a name must be shortened.
const LONGEST_PREFIX: usize = 16;
const HASH_LENGTH: usize = 6;

pub struct Directory {
    pub tools: Entries,
    pub prompts: Entries,
}

pub struct Entries {
    /// By server, and then by name.
    all: Vec<Entry>,
    by_name: HashMap<String, usize>,
    index: OnceLock<search::Index>,
}

pub struct Entry {
    pub server: String,
    /// What its server calls it.
    pub name: String,
    /// What clients of `/mcp` call it.
    pub full_name: String,
    /// Its definition under that name.
    pub listed: Json,
}

impl Directory {
    pub(super) fn new<'a>(pins: impl Iterator<Item = (&'a str, &'a ServerPins)>) -> Self {
        let (mut tools, mut prompts) = (Vec::new(), Vec::new());
        for (server, pins) in pins {
            tools.extend(
                pins.tools.iter().map(|(name, pin)| (server, &**name, tool(&pin.definition))),
            );
            prompts.extend(pins.prompts.iter().map(|(name, pin)| (server, &**name, prompt(pin))));
        }
        Self { tools: Entries::new(tools), prompts: Entries::new(prompts) }
    }
}

impl Entries {
    fn new(pinned: Vec<(&str, &str, Map<String, Value>)>) -> Self {
        let plain = count(pinned.iter().filter_map(|(server, name, _)| plain_name(server, name)));
        let entry = |(server, name, mut definition): (&str, &str, Map<String, Value>)| {
            let full_name = plain_name(server, name)
                .filter(|name| plain.get(name) == Some(&1))
                .unwrap_or_else(|| hashed_name(server, name));
            definition.insert("name".into(), full_name.as_str().into());
            Entry { server: server.into(), name: name.into(), full_name, listed: raw(&definition) }
        };
        let mut all = Vec::from_iter(pinned.into_iter().map(entry));
        // Only a name that was made to clash can be left twice. It then means neither.
        let uses = count(all.iter().map(|entry| entry.full_name.clone()));
        all.retain(|entry| uses.get(&entry.full_name) == Some(&1));
        let by_name =
            all.iter().zip(0..).map(|(entry, at)| (entry.full_name.clone(), at)).collect();
        Self { all, by_name, index: OnceLock::new() }
    }

    pub fn all(&self) -> &[Entry] {
        &self.all
    }

    pub fn get(&self, full_name: &str) -> Option<&Entry> {
        self.all.get(*self.by_name.get(full_name)?)
    }

    /// Those that have any of the query's words, the best match first.
    pub fn search(&self, query: &str) -> impl Iterator<Item = &Entry> {
        let index = self.index.get_or_init(|| search::Index::new(&self.all));
        index.ranked(query).into_iter().filter_map(|at| self.all.get(at))
    }
}

fn count(names: impl Iterator<Item = String>) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

/// In the characters that every model's API takes.
fn spelt(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

fn plain_name(server: &str, name: &str) -> Option<String> {
    Some(spelt(&format!("{server}__{name}"))).filter(|name| name.len() <= LONGEST_NAME)
}

/// For a name that is too long, or that another has too.
fn hashed_name(server: &str, name: &str) -> String {
    let hash = blake3::hash(format!("{server}/{name}").as_bytes()).to_hex();
    let mut start = format!("{:.LONGEST_PREFIX$}__{}", spelt(server), spelt(name));
    start.truncate(LONGEST_NAME - HASH_LENGTH - 1);
    format!("{start}_{:.HASH_LENGTH$}", hash.as_str())
}

/// Clients refuse a whole list for one member of the wrong type, so such members are left out.
fn well_typed(definition: &Value) -> Map<String, Value> {
    let mut members = definition.as_object().cloned().unwrap_or_default();
    members.retain(|name, value| match name.as_str() {
        "name" | "title" | "description" => value.is_string(),
        "annotations" | "_meta" | "execution" | "outputSchema" => value.is_object(),
        "icons" => value.as_array().is_some_and(|all| all.iter().all(|it| it["src"].is_string())),
        "arguments" => value.is_array(),
        name if name == "required" || name.ends_with("Hint") => value.is_boolean(),
        _ => !value.is_null(),
    });
    members
}

fn tool(definition: &Value) -> Map<String, Value> {
    let mut tool = well_typed(definition);
    if let Some(annotations) = tool.get_mut("annotations") {
        *annotations = well_typed(annotations).into();
    }
    let input = mend(tool.get("inputSchema").unwrap_or(&Value::Null)).schema;
    tool.insert("inputSchema".into(), input);
    // Older clients take only a schema for an object.
    if let Some(output) = tool.remove("outputSchema").filter(|output| output["type"] == "object") {
        tool.insert("outputSchema".into(), mend(&output).schema);
    }
    tool
}

fn prompt(definition: &Value) -> Map<String, Value> {
    let mut prompt = well_typed(definition);
    if let Some(Value::Array(arguments)) = prompt.get_mut("arguments") {
        let named = arguments.iter().map(well_typed).filter(|it| it.contains_key("name"));
        *arguments = named.map(Value::from).collect();
    }
    prompt
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(pinned: &[(&str, &str)]) -> Vec<String> {
        let entries = Entries::new(pinned.iter().map(|(s, n)| (*s, *n, Map::new())).collect());
        for (entry, (server, name)) in entries.all().iter().zip(pinned) {
            let found = entries.get(&entry.full_name).unwrap();
            assert_eq!((&*found.server, &*found.name), (*server, *name));
        }
        entries.all.into_iter().map(|entry| entry.full_name).collect()
    }

    #[test]
    fn every_name_suits_every_client_and_leads_to_its_own_tool() {
        let long = "x".repeat(128);
        let longer = format!("{long}y");
        let pinned = [
            ("files", "read_file"),
            ("files", "admin.list/all é"),
            ("a", "b__c"),
            ("a__b", "c"),
            ("a", "d.e"),
            ("a", "d_e"),
            (&*"s".repeat(64), "t"),
            ("a", &long),
            ("a", &longer),
        ];
        let names = names(&pinned);
        assert_eq!(names[..2], ["files__read_file", "files__admin_list_all__"]);
        assert_eq!(names.len(), pinned.len());
        let fits = regex::Regex::new("^[A-Za-z0-9_-]{1,48}$").unwrap();
        assert!(names.iter().all(|name| fits.is_match(name) && name.contains("__")), "{names:?}");
    }

    #[test]
    fn a_name_made_to_clash_means_neither_tool() {
        let long = "x".repeat(60);
        let stolen = hashed_name("a", &long);
        let both = [("a", &*long), ("a", stolen.strip_prefix("a__").unwrap())];
        let entries = Entries::new(both.map(|(server, name)| (server, name, Map::new())).into());
        assert!(entries.get(&stolen).is_none());
    }
}
