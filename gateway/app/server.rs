//! Starts and stops a whole gateway.

use std::net::SocketAddr;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, WrapErr, miette};
use tokio::net::TcpListener;

use super::{Config, probes};
use crate::console::{self, Console};
use crate::doors::listener::sandboxes::{Attachments, Outlet};
use crate::doors::{self, mcp};
use crate::pipeline::Gateway;
use crate::upstream::Upstreams;

pub struct Server {
    pub gateway: Arc<Gateway>,
    pub agents: SocketAddr,
    pub console: Console,
    pub runs: Attachments,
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
            let console = console::start(
                for_people,
                &gateway.config.console(),
                console::Services {
                    state: gateway.state.clone(),
                    log: gateway.log.clone(),
                    holds: gateway.holds.clone(),
                    freezes: gateway.freezes.clone(),
                    rules: gateway.rules.clone(),
                },
                probes::routes(&gateway),
                &Default::default(),
            )
            .await?;
            let doors = doors::start(for_agents, gateway.clone(), upstreams, mcp.clone()).await?;
            let outlet = Outlet { gateway: gateway.clone(), doors };
            mcp.lead_out(outlet.clone());
            let runs = Attachments::listen(outlet)
                .into_diagnostic()
                .wrap_err("cannot make a socket in the state folder")?;
            Ok((mcp, console, runs))
        };
        match doors.await {
            Ok((mcp, console, runs)) => Ok(Self { gateway, agents, console, runs, mcp }),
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
