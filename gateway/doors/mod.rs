//! The ways in. A door turns its protocol into a call, and the answer back into its protocol.

pub mod http;
pub mod listener;
pub mod mcp;

use std::sync::Arc;

use crate::net::tls::{self, H1, H2};
use crate::pipeline::Gateway;
use crate::upstream::Upstreams;
pub use listener::router::Doors;

pub async fn start(
    listener: tokio::net::TcpListener,
    gateway: Arc<Gateway>,
    upstreams: Arc<Upstreams>,
    mcp: Arc<mcp::Servers>,
) -> miette::Result<Arc<Doors>> {
    let secure = |files| {
        tls::listener(&gateway.config.file, files, gateway.identity.client_verifier(), [H1, H2])
    };
    let tls = gateway.config.egress.tls.as_ref().map(secure).transpose()?;
    let doors = Doors::new(gateway.clone(), upstreams, mcp).await?;
    gateway.tasks.spawn(doors.clone().listen(listener, tls));
    Ok(doors)
}
