//! Confining a stdio MCP server.

use std::os::fd::OwnedFd;

use miette::Result;
use rustix::process::PidfdFlags;
use tokio::net::unix::pipe;

use super::handover::Handover;
use super::{Grants, Masks, Plan, Sandbox, Settings, Variables, inherited, manifest};

impl Grants {
    /// The sandbox for a server's command, unless the grants go beyond its manifest.
    pub fn confine(
        &self,
        config: &Settings,
        command: &[String],
        variables: Variables,
    ) -> Result<Sandbox> {
        if let Some(file) = &self.manifest {
            manifest::check(&config.file.resolve(file), self, &variables)?;
        }
        let plan = Plan {
            command: command.iter().map(Into::into).collect(),
            folder: config.file.folder().to_owned(),
            read: self.read.iter().map(|mount| mount.resolve(&config.file)).collect(),
            write: self.write.iter().map(|mount| mount.resolve(&config.file)).collect(),
            variables: inherited(&self.env).into_iter().chain(variables).collect(),
        };
        plan.prepare(config)
    }
}

/// Looks after a confined server until it exits. `serve` is given the listener that is its only way out.
pub async fn supervise<F: Future<Output = std::io::Result<()>>>(
    mut handover: Handover,
    masks: Masks,
    serve: impl FnOnce(OwnedFd) -> F,
) -> std::io::Result<()> {
    let (listener, pid) =
        tokio::time::timeout(std::time::Duration::from_mins(1), handover.receive()).await??;
    drop(handover);
    let process = rustix::process::pidfd_open(pid, PidfdFlags::NONBLOCK)?;
    // A pidfd becomes readable at its process's exit, so it can be awaited like a pipe.
    let process = pipe::Receiver::from_owned_fd_unchecked(process)?;
    let served = async {
        serve(listener).await?;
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
