//! Starts and stops a whole gateway.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use miette::{IntoDiagnostic, Result, miette};
use tokio::net::TcpListener;

use crate::config::Config;
use crate::console::{self, Console};
use crate::egress::{self, Upstreams};
use crate::mcp;
use crate::pipeline::Gateway;

pub struct Server {
    pub gateway: Arc<Gateway>,
    pub agents: SocketAddr,
    pub console: Console,
    mcp: Arc<mcp::Servers>,
}

impl Server {
    pub async fn start(config: Config) -> Result<Self> {
        let (for_agents, agents) = bind("listen.agents", config.listen.agents).await?;
        let (for_people, people) = bind("listen.console", config.listen.console).await?;
        let gateway = Gateway::start(Arc::new(config)).await?;
        let doors = async {
            let upstreams =
                Upstreams::new(&gateway.config, gateway.secrets.clone(), &[agents, people])?;
            let mcp = mcp::Servers::new(gateway.clone(), upstreams.clone())?;
            let console =
                console::start(for_people, gateway.clone(), probes(gateway.clone())).await?;
            egress::start(for_agents, gateway.clone(), upstreams, mcp.clone()).await?;
            Ok((mcp, console))
        };
        match doors.await {
            Ok((mcp, console)) => Ok(Self { gateway, agents, console, mcp }),
            Err(error) => {
                gateway.seal().await?;
                Err(error)
            }
        }
    }

    /// Takes no more calls, lets those in flight end, and seals the log.
    pub async fn stop(self) -> Result<()> {
        let gateway = self.gateway;
        gateway.stopping.cancel();
        gateway.tasks.close();
        let drain = gateway.config.limits.drain;
        if tokio::time::timeout(drain.0, gateway.tasks.wait()).await.is_err() {
            tracing::warn!("cutting the calls still open after {drain} (limits.drain)");
        }
        self.mcp.stop().await;
        gateway.seal().await?;
        Ok(())
    }
}

async fn bind(key: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        miette!(
            help = format!("Stop what is using it, or change `{key}` in the config."),
            "cannot listen on {address}: {error}"
        )
    })?;
    let bound = listener.local_addr().into_diagnostic()?;
    Ok((listener, bound))
}

fn probes(gateway: Arc<Gateway>) -> Router {
    let ready = async |State(gateway): State<Arc<Gateway>>| match gateway.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "stopping, or cannot write to the store\n"),
    };
    let metrics = async |State(gateway): State<Arc<Gateway>>| {
        ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], gateway.telemetry.scrape())
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .with_state(gateway)
}
