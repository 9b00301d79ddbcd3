//! Looks through all of a call's arguments, whatever their names.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::value::RawValue;

use super::node::Node;
use super::{Facts, Known, failed, json};
use crate::base::json::Kind;
use crate::policy::rule::Source;

const MAX_PATH_BYTES: usize = 200;

#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static CARD_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)\b[2-6](?:[ .-]?[0-9]){13,18}\b").expect("a valid pattern"));

impl<'a, 'c: 'a> Facts<'a, 'c> {
    /// Gives `look` each text in the body, the arguments and the query, and the URI of a resource.
    pub(super) fn each_text(&mut self, mut look: impl FnMut(&str)) -> Known<()> {
        self.question
            .call
            .as_mcp()
            .and_then(|mcp| mcp.action.uri())
            .into_iter()
            .for_each(&mut look);
        for source in [Source::Args, Source::Query] {
            match self.root(source)?.map(|root| self.tree.node(root)) {
                Some(Node::Json(json)) => {
                    for text in json.strings().map(json::string) {
                        look(&text.map_err(|flaw| failed("args", flaw))?);
                    }
                }
                Some(Node::Form(pairs)) => {
                    for pair in pairs.iter() {
                        pair.path.iter().for_each(|name| look(name));
                        look(&pair.value);
                        // Some APIs take JSON in a field.
                        if let Ok(json) = serde_json::from_str::<&RawValue>(&pair.value) {
                            crate::base::json::Value::of(json)
                                .strings()
                                .for_each(|text| look(&text.to_text()));
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn has_card_number(&mut self) -> Known<bool> {
        let mut has_one = false;
        self.each_text(|text| {
            has_one |= CARD_NUMBER.find_iter(text).any(|it| has_check_digit(it.as_str()))
        })?;
        Ok(has_one)
    }

    /// How many of a tool's arguments are more than a number, a flag or nothing.
    pub(super) fn count_texts(&mut self) -> Known<usize> {
        let Some(Node::Json(json)) = self.root(Source::Args)?.map(|root| self.tree.node(root))
        else {
            return Ok(0);
        };
        let values = json.members().map(|(_, value)| value);
        Ok(values.map(|value| value.strings().filter(|text| text.text() != "\"\"").count()).sum())
    }

    /// The top-level members of the arguments or the query that are neither lists nor objects.
    pub fn single_values(&mut self, source: Source) -> Vec<(String, serde_json::Value)> {
        match self.root(source).ok().flatten().map(|root| self.tree.node(root)) {
            Some(Node::Json(json)) => {
                let single = json
                    .members()
                    .filter(|(_, it)| !matches!(it.kind(), Kind::List | Kind::Object));
                single
                    .filter_map(|(name, it)| {
                        Some((name.to_text().into(), serde_json::from_str(it.text()).ok()?))
                    })
                    .collect()
            }
            Some(Node::Form(pairs)) => {
                let single = pairs.iter().filter(|pair| pair.path.len() == 1);
                single.map(|pair| (pair.path.concat(), pair.value.as_ref().into())).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The operation and the name of each top-level field of a GraphQL request.
    pub fn graphql_selections(&mut self) -> Known<Vec<(String, String)>> {
        let Some(Node::Json(json)) = self.root(Source::Graphql)?.map(|root| self.tree.node(root))
        else {
            return Ok(Vec::new());
        };
        let each = json.get("each").into_iter().flat_map(|all| all.elements());
        let pairs = each.filter_map(|it| {
            Some((it.get("operation")?.to_text().into(), it.get("field")?.to_text().into()))
        });
        Ok(Vec::from_iter(BTreeSet::from_iter(pairs)))
    }

    /// The path of each value in the body, the arguments and the query. `None` past `most` of them.
    pub fn argument_names(&mut self, most: usize) -> Option<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for source in [Source::Args, Source::Query] {
            match self.root(source).ok()?.map(|root| self.tree.node(root)) {
                Some(Node::Json(json)) => add_paths("", *json, &mut names, most)?,
                Some(Node::Form(pairs)) => {
                    names.extend(pairs.iter().map(|pair| pair.path.join(".")))
                }
                _ => {}
            }
        }
        Some(names)
    }
}

/// Luhn's check.
fn has_check_digit(number: &str) -> bool {
    let digits = number.chars().rev().filter_map(|c| c.to_digit(10)).enumerate();
    let weighted = digits
        .map(|(place, digit)| if place % 2 == 0 { digit } else { digit * 2 % 10 + digit / 5 });
    weighted.sum::<u32>() % 10 == 0
}

fn add_paths(
    path: &str,
    json: crate::base::json::Value,
    paths: &mut BTreeSet<String>,
    most: usize,
) -> Option<()> {
    if paths.len() > most || path.len() > MAX_PATH_BYTES {
        return None;
    }
    match json.kind() {
        Kind::Object => json.members().try_for_each(|(name, value)| {
            let dot = if path.is_empty() { "" } else { "." };
            let name = Some(name.to_text()).filter(|name| !name.is_empty())?;
            add_paths(&format!("{path}{dot}{name}"), value, paths, most)
        }),
        // A list in a list lengthens the path, which bounds the depth.
        Kind::List => json.elements().try_for_each(|item| match item.kind() {
            Kind::List => add_paths(&format!("{path}[]"), item, paths, most),
            _ => add_paths(path, item, paths, most),
        }),
        _ => {
            paths.insert(path.into());
            Some(())
        }
    }
}
