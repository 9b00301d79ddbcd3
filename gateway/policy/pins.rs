//! Tool pins: `tools/<server>.json` in the policies folder.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::Effect;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerPins {
    /// What the server tells the model about itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    pub tools: BTreeMap<String, ToolPin>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolPin {
    pub effect: Effect,
    /// The arguments that say where the effect goes. The operator writes these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub destinations: Vec<String>,
    /// A template for the approver's one-line summary. The operator writes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    /// The tool as the server listed it.
    pub definition: Value,
}

/// A server's pin file, relative to the policies folder.
pub fn file_name(server: &str) -> String {
    format!("tools/{server}.json")
}
