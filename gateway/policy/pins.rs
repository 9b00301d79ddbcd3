//! Tool pins: `tools/<server>.json` in the policies folder.

mod infer;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::Effect;
use crate::model::flow::{Audience, ResultKind};
pub use infer::{amounts, infer};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerPins {
    /// What the server tells the model about itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    pub tools: BTreeMap<String, ToolPin>,
    /// Each as the server listed it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prompts: BTreeMap<String, Value>,
    /// Whether it has any. They come and go, so they are not pinned.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resources: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolPin {
    pub effect: Effect,
    /// The arguments that say where the effect goes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub destinations: Vec<String>,
    /// The arguments that name an existing thing which it changes, and which others may read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<String>,
    /// With none, a read is `addressed` and anything else `open`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audience: Option<Audience>,
    /// With none, it is of every kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<BTreeSet<ResultKind>>,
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

impl ToolPin {
    pub fn audience(&self) -> Audience {
        self.audience.unwrap_or(if self.effect == Effect::Read {
            Audience::Addressed
        } else {
            Audience::Open
        })
    }

    pub fn result(&self) -> BTreeSet<ResultKind> {
        self.result.clone().unwrap_or_else(|| ResultKind::ALL.into())
    }

    /// The pin of a tool whose definition has changed. A server cannot make it milder in that way.
    pub fn tightened_by(&self, new: Self) -> Self {
        let union = |old: &[String], new: &[String]| {
            Vec::from_iter(old.iter().chain(new.iter().filter(|it| !old.contains(it))).cloned())
        };
        Self {
            effect: self.effect.max(new.effect),
            destinations: union(&self.destinations, &new.destinations),
            changes: union(&self.changes, &new.changes),
            audience: Some(self.audience().max(new.audience())),
            result: Some(&self.result() | &new.result()),
            summary: self.summary.clone(),
            definition: new.definition,
        }
    }

    /// Fills in what a pin that has no `audience` does not say.
    pub fn completed_by(&self, inferred: Self) -> Self {
        if self.audience.is_some() {
            return self.clone();
        }
        let Self { audience, result, changes, destinations, .. } = inferred;
        match self.destinations.is_empty() {
            true => Self {
                audience,
                result: self.result.clone().or(result),
                changes,
                destinations,
                ..self.clone()
            },
            false => self.clone(),
        }
    }
}
