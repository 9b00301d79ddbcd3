//! `tollhouse sidecar`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, ensure, miette};
use tokio::net::TcpListener;
use url::Url;

use super::output::print;
use super::serve::interrupted;
use crate::base::config::Period;
use crate::net::capture::{Capture, POD_ADDRESS, WEB_PORTS};
use crate::sidecar::{GatewayClient, Sidecar, TokenSource};

#[derive(clap::Args)]
pub struct Args {
    /// The central gateway's TLS listener, such as https://tollhouse.tollhouse.svc:8700
    #[arg(long, env = "TOLLHOUSE_GATEWAY", value_name = "URL")]
    gateway: Url,
    /// The authority of that listener's certificate [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    gateway_ca: Option<PathBuf>,
    /// The token, which is read again for every request
    #[arg(long, default_value = "/var/run/secrets/tollhouse/token", value_name = "FILE")]
    token: PathBuf,
    /// In a GitHub Actions job, use the job's own tokens for this audience, and keep them renewed
    #[arg(long, value_name = "AUDIENCE", num_args = 0..=1, default_missing_value = "tollhouse")]
    #[arg(conflicts_with = "token")]
    github_actions: Option<String>,
    /// The loopback address that the agent uses as its proxy
    #[arg(long, default_value = "127.0.0.1:8700", value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Fetch the CA certificate that the agent must trust, and write it here
    #[arg(long, value_name = "FILE")]
    write_ca: Option<PathBuf>,
    /// Also catch programs that ignore the proxy variables, on ports 80 and 443 and any named here
    #[arg(long, value_name = "PORT", num_args = 0.., value_delimiter = ',')]
    capture: Option<Vec<u16>>,
    /// How long a call waits for a gateway that is down
    #[arg(long, default_value = "10s", value_name = "DURATION")]
    wait: Period,
}

pub async fn run(args: Args) -> Result<()> {
    let interrupted = interrupted()?;
    ensure!(
        args.listen.ip().is_loopback(),
        "--listen must be a loopback address: whoever reaches the sidecar acts as this pod"
    );
    let client = GatewayClient::new(&args.gateway, args.gateway_ca, args.wait.0)?;
    let token = match &args.github_actions {
        Some(audience) => TokenSource::github_actions(audience)?,
        None => TokenSource::File(args.token),
    };
    let sidecar = Arc::new(Sidecar::new(client, token).await?);
    let listener = TcpListener::bind(args.listen).await;
    let listener =
        listener.map_err(|error| miette!("cannot listen on {}: {error}", args.listen))?;
    let capture = args.capture.as_deref().map(bind_capture).transpose()?;
    let captured = async {
        let Some(capture) = capture else { return std::future::pending().await };
        sidecar.clone().capture(capture).await.into_diagnostic()
    };
    let serve = async {
        if let Some(path) = &args.write_ca {
            sidecar.write_ca(path).await?;
        }
        print(format_args!("The sidecar is ready on {}", listener.local_addr().into_diagnostic()?));
        sidecar.clone().serve(listener).await;
        Ok(())
    };
    tokio::select! {
        served = serve => served,
        failed = captured => failed,
        () = interrupted => Ok(()),
    }
}

fn bind_capture(more: &[u16]) -> Result<Capture> {
    let ports = BTreeSet::from_iter(WEB_PORTS.iter().chain(more).copied());
    Capture::bind(ports.into_iter().map(|port| (POD_ADDRESS, port).into())).map_err(|error| {
        let help = "Give the pod the sysctl net.ipv4.ip_unprivileged_port_start=0.";
        miette!(help = help, "cannot listen for captured traffic: {error}")
    })
}
