//! The promises hold while things break, and operators can see what is going on.

mod database;
mod doctor;
mod fairness;
mod faults;
mod large;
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

/// The most that the gateway has had resident, in MiB.
pub fn peak_memory(gate: &Gate) -> usize {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", gate.pid().as_raw_nonzero())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
}
