//! The log's parts, and its writer on a temporary SQLite store.

mod packing;
mod queue;
mod quota;
mod tree;
mod writer;

use serde_json::json;

use crate::model::{Entry, Subject};

const RULES: &[u8] = b"{}";

fn rules_hash() -> String {
    hex::encode(super::tree::sha256(&[RULES]))
}

fn subject() -> Subject {
    Subject { actor: "actor".into(), agent: "agent".into(), person: Some("person".into()) }
}

/// An entry that can be told from others by its name.
fn named(name: &str) -> Entry {
    Entry::admin(name, None, None)
}

/// A decision that names the hold `h`.
fn decision(action: &str, disposition: &str) -> Entry {
    let event = json!({
        "kind": "decision", "door": "proxy", "action": action, "resource": "example.com",
        "effect": "read", "verdict": "allow", "rules": [], "snapshot": rules_hash(),
        "disposition": disposition, "hold": "h",
    });
    Entry::new(Some(subject()), serde_json::from_value(event).unwrap())
}
