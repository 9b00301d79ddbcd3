//! Tollhouse, a governance gateway for AI agents. `docs/architecture.md` is the map.

pub mod approval;
pub mod audit;
pub mod call;
pub mod cli;
pub mod config;
pub mod console;
pub mod egress;
pub mod identity;
pub mod keys;
pub mod limits;
pub mod mcp;
pub mod pipeline;
pub mod policy;
mod probes;
pub mod refusal;
pub mod sandbox;
pub mod server;
pub mod sidecar;
pub mod state;
pub mod store;
pub mod telemetry;
pub mod text;
