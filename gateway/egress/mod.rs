//! The agents' listener, the HTTP doors, and the way out to upstreams.
//!
//! A request passes through `listener` and `connection`, is sorted by `doors`, read into a call by
//! `request`, put to the pipeline by `admit`, and carried by `relay` to `upstream`.

mod address;
mod admit;
mod ca;
mod config;
mod connection;
mod dial;
mod doors;
pub mod downstream;
mod exchange;
mod frames;
mod guard;
mod headers;
mod holds;
mod idle;
mod kept;
mod listener;
mod overrides;
mod relay;
mod request;
mod seats;
pub mod secrets;
mod sink;
mod splice;
mod tls;
mod token;
mod tunnel;
mod upload;
mod upstream;
mod watch;
mod wire;

use std::sync::Arc;

use crate::mcp;
use crate::pipeline::Gateway;
pub use config::{Config, KeyFiles, RouteConfig};
pub use doors::Doors;
pub use tls::{console_listener, own_client};
pub use upstream::{Failure, Fetched, McpUrl, Upstreams, Warrant};

/// Finds the mistakes in the listener's certificate that would stop [`start`].
pub fn check(config: &Arc<crate::config::Config>) -> miette::Result<()> {
    config.egress.tls.as_ref().map(|files| console_listener(config, files)).transpose().map(drop)
}

/// Writes `<state>/ca.pem` and starts serving agents. Calls run on `gateway.tasks`; once
/// `gateway.stopping` is cancelled the listener and idle connections close.
pub async fn start(
    listener: tokio::net::TcpListener,
    gateway: Arc<Gateway>,
    upstreams: Arc<Upstreams>,
    mcp: Arc<mcp::Servers>,
) -> miette::Result<Arc<Doors>> {
    let tls = tls::listener(&gateway)?;
    let doors = Doors::new(gateway.clone(), upstreams, mcp).await?;
    gateway.tasks.spawn(doors.clone().listen(listener, tls));
    Ok(doors)
}
