//! Every end-to-end test, in one binary. Run it through `tests/run`, which sets up what it needs.

#![expect(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing,
    reason = "a test fails by panicking"
)]

mod agents;
mod approvals;
mod audit;
mod cloud;
mod cluster;
mod commands;
mod console;
mod containment;
mod egress;
pub mod harness;
mod holds;
mod identity;
mod layers;
mod mcp;
mod operations;
mod pipeline;
mod policy;
mod sandbox;
mod secrets;
