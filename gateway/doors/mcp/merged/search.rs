//! `/mcp?tools=search`: for hundreds of tools, one tool that finds them and one that calls them.

use std::collections::BTreeMap;

use serde_json::json;

use super::Merged;
use crate::base::json::{Json, Object, raw};
use crate::model::{Code, Refusal};
use crate::policy::directory::Entry;

pub const SEARCH: &str = "tollhouse_search";
pub const CALL: &str = "tollhouse_call";

const USUAL_RESULTS: usize = 5;
const MOST_RESULTS: usize = 25;
const LONGEST_QUERY: usize = 1000;

pub fn is_asked_for(query: Option<&str>) -> Result<bool, Refusal> {
    let mut pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
    match pairs.find(|(name, _)| name == "tools") {
        None => Ok(false),
        Some((_, mode)) if mode == "search" => Ok(true),
        Some(_) => Err(slip("The only value of `tools` in the URL is `search`.")),
    }
}

fn slip(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::BadRequest, reason)
}

/// The two tools, for an actor that could call `offered`.
pub fn tools(offered: &[&Entry]) -> [Json; 2] {
    let mut counts = BTreeMap::<&str, usize>::new();
    offered.iter().for_each(|tool| *counts.entry(&tool.server).or_default() += 1);
    let servers =
        Vec::from_iter(counts.iter().map(|(server, count)| format!("{server} ({count})")));
    let search = json!({
        "name": SEARCH,
        "description": format!(
            "Finds tools by keywords, and gives the name, description and input schema of each. \
             Run one with {CALL}. There are tools for: {}.",
            servers.join(", ")
        ),
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "A few words for what you want to do."},
                "limit": {"type": "integer", "minimum": 1, "maximum": MOST_RESULTS, "default": USUAL_RESULTS},
            },
            "required": ["query"],
        },
        "annotations": {"readOnlyHint": true},
    });
    let call = json!({
        "name": CALL,
        "description": format!("Runs a tool that {SEARCH} has found, and returns its result."),
        "inputSchema": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The tool's name."},
                "arguments": {
                    "type": "object",
                    "additionalProperties": true,
                    "description": "Its arguments, as its input schema has them.",
                },
            },
            "required": ["name"],
        },
    });
    [raw(&search), raw(&call)]
}

/// Puts the real tool's arguments in place of the wrapper's, and gives its name.
pub fn unwrap_call(params: &mut Object) -> Result<String, Refusal> {
    let shape =
        || slip(format!("{CALL} takes only `name`, as text, and `arguments`, as an object."));
    let wrapper = params.object("arguments").unwrap_or_default();
    let name: String = wrapper.read("name").ok_or_else(shape)?;
    let arguments =
        wrapper.get("arguments").map_or_else(|| raw(&Object::default()), ToOwned::to_owned);
    if !arguments.get().starts_with('{')
        || wrapper.members().any(|(key, _)| !["name", "arguments"].contains(&key))
    {
        return Err(shape());
    }
    params.set("arguments", &arguments);
    Ok(name)
}

impl Merged<'_> {
    pub fn search(&self, params: &Object) -> Result<Json, Refusal> {
        let arguments = params.object("arguments").unwrap_or_default();
        let query = arguments.text("query").filter(|query| query.len() <= LONGEST_QUERY);
        let query = query.ok_or_else(|| {
            slip(format!("{SEARCH} needs a `query` of up to {LONGEST_QUERY} bytes."))
        })?;
        let limit = arguments.read("limit").unwrap_or(USUAL_RESULTS).clamp(1, MOST_RESULTS);
        let tools = &self.rules.directory().tools;
        let named = tools.get(query.trim());
        let others = tools
            .search(&query)
            .filter(|tool| named.is_none_or(|it| it.full_name != tool.full_name));
        let found = named.into_iter().chain(others).filter(|tool| self.could_call(tool));
        let found = Vec::from_iter(found.take(limit).map(|tool| &tool.listed));
        let text = match found.is_empty() {
            true => "No tool matches. Try other words, or a server's name.".into(),
            false => raw(&found).get().to_owned(),
        };
        Ok(raw(&json!({"content": [{"type": "text", "text": text}]})))
    }
}
