//! The starter keeps what an actor has read from going to outsiders.

mod streams;
mod tools;
mod upgrade;
mod web;

use crate::harness::{Gate, PERMIT_ALL, Setup};

const STARTER: &str = include_str!("../../../policies/starter.cedar");

/// The starter as it ships, one permit, and the organisation's own domain.
pub fn contained() -> Setup {
    Gate::new()
        .policy(STARTER)
        .policy(PERMIT_ALL)
        .file("policies/lists/own.txt", "*.corp.test\ngeneral")
}

async fn assert_replays(gate: &Gate) {
    let replayed = gate.cli(&["replay", "--all"]).await.ok();
    assert!(replayed.contains(" 0 changed"), "{replayed}");
}
