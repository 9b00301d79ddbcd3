//! Sandboxes in a cluster, and what `deploy/` holds.

pub mod api_server;
mod chart;
mod kubernetes;
mod packages;
mod sidecar;
mod substrate;

use tokio::process::Command;

use crate::harness::tools;

/// A program of `tests/tools/cluster`.
fn tool(name: &str) -> Command {
    tools::clean(tools::installed("cluster").join("conda/bin").join(name))
}

/// The id of the hold in a pending reply.
async fn hold_of(response: reqwest::Response) -> String {
    crate::harness::problem(response, 428).await["hold"].as_str().unwrap().to_owned()
}
