//! The promises hold while things break, and operators can see what is going on.

mod database;
mod doctor;
mod faults;
mod overload;
pub mod postgres;
mod restarts;
mod telemetry;
mod upgrades;

use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Setup, Upstream};

/// A gateway with a route to `bank`, that allows reads and holds the rest.
fn routing_to(bank: &Upstream) -> Setup {
    let route = format!("route.bank.url = '{}'", bank.url(""));
    Gate::new().policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE).upstream(bank).config(&route)
}
