//! Confining a stdio MCP server, and governing the requests that it makes itself.

use miette::Result;
use rustix::process::PidfdFlags;
use tokio::net::unix::pipe;

use super::handover::Handover;
use super::{Grants, Masks, Outlet, Plan, Sandbox, Variables, attach, inherited, manifest};
use crate::call::Call;
use crate::config::Config;

use crate::identity::Actor;

use crate::refusal::{Code, Refusal};

/// The claim that marks a server's own requests, which are made as the actor that it serves.
const VIA: &str = "via_server";

impl Grants {
    /// The sandbox for a server's command, unless the grants go beyond its manifest.
    pub fn confine(
        &self,
        config: &Config,
        command: &[String],
        variables: Variables,
    ) -> Result<Sandbox> {
        if let Some(file) = &self.manifest {
            manifest::check(&config.resolve(file), self, !variables.is_empty())?;
        }
        let plan = Plan {
            command: command.iter().map(Into::into).collect(),
            folder: config.folder().to_owned(),
            read: self.read.iter().map(|mount| mount.resolve(config)).collect(),
            write: self.write.iter().map(|mount| mount.resolve(config)).collect(),
            variables: inherited(&self.env).into_iter().chain(variables).collect(),
        };
        plan.prepare(config)
    }
}

/// Whose calls a confined server's requests count as.
pub struct Caller {
    pub outlet: Outlet,
    pub server: String,
    pub actor: Actor,
}

/// Looks after a confined server until it exits. With no caller it has no way out at all.
pub async fn attend(
    mut handover: Handover,
    masks: Masks,
    caller: Option<Caller>,
) -> std::io::Result<()> {
    let (listener, pid) =
        tokio::time::timeout(std::time::Duration::from_mins(1), handover.receive()).await??;
    drop(handover);
    let process = rustix::process::pidfd_open(pid, PidfdFlags::NONBLOCK)?;
    // A pidfd becomes readable at its process's exit, so it can be awaited like a pipe.
    let process = pipe::Receiver::from_owned_fd_unchecked(process)?;
    let served = async {
        if let Some(Caller { outlet, server, mut actor }) = caller {
            actor.claims.insert(VIA.into(), server.into());
            attach::serve(listener, actor, &outlet).await?;
        } else {
            drop(listener);
        }
        std::future::pending().await
    };
    tokio::select! {
        failed = served => failed,
        _ = process.readable() => Ok(()),
        path = masks.uncovered() => {
            tracing::warn!("stopping a server, because {} was replaced inside its sandbox", path.display());
            Ok(rustix::process::pidfd_send_signal(&process, rustix::process::Signal::KILL)?)
        }
    }
}

/// Keeps a confined server's own requests to the hosts that it was granted. Policy then decides
/// them like any other call of the actor's.
pub fn check_reach(config: &Config, actor: &Actor, call: &Call) -> Result<(), Refusal> {
    let Some(server) = actor.claims.get(VIA).and_then(|server| server.as_str()) else {
        return Ok(());
    };
    let grants = config.mcp.get(server).and_then(|server| server.get_ref().grants());
    let granted =
        |host, port| grants.is_some_and(|grants| grants.hosts.iter().any(|g| g.covers(host, port)));
    let allowed = match call {
        Call::Http(http) => granted(&http.host, http.port),
        Call::Tunnel(tunnel) => granted(&tunnel.host, tunnel.port),
        Call::Mcp(_) => false,
    };
    if allowed {
        return Ok(());
    }
    let reason = format!(
        "The server {server} was not granted {} (mcp.{server}.sandbox.hosts).",
        call.resource()
    );
    Err(Refusal::new(Code::Blocked, reason))
}
