//! What an operator has frozen.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "scope", content = "name", rename_all = "snake_case")]
pub enum Scope {
    Actor(String),
    Agent(String),
    Everything,
}

#[derive(Serialize, Deserialize)]
pub struct Freeze {
    #[serde(flatten)]
    pub scope: Scope,
    pub by: String,
    pub since: Timestamp,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Actor(id) => write!(f, "actor {id}"),
            Self::Agent(name) => write!(f, "agent {name}"),
            Self::Everything => f.write_str("everything"),
        }
    }
}

impl Scope {
    /// Its kind and its name, as the store and forms spell them.
    pub fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Actor(id) => ("actor", id),
            Self::Agent(name) => ("agent", name),
            Self::Everything => ("everything", ""),
        }
    }

    pub fn from_parts(kind: &str, name: String) -> Option<Self> {
        match kind {
            "actor" => Some(Self::Actor(name)),
            "agent" => Some(Self::Agent(name)),
            "everything" => Some(Self::Everything),
            _ => None,
        }
    }
}
