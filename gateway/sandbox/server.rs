//! Confining a stdio MCP server.

use std::path::{Path, PathBuf};

use miette::Result;

use super::handover::{Handover, Sockets};
use super::process::Process;
use super::{
    Grants, Masks, Occupant, Plan, Sandbox, Settings, Variables, inherited, manifest,
    steady_variables,
};
use crate::workspace::{Protection, top_protected};

impl Grants {
    /// The sandbox for a server's command, unless the grants go beyond its manifest.
    pub fn confine(
        &self,
        config: &Settings,
        command: &[String],
        folder: PathBuf,
        variables: Variables,
    ) -> Result<Sandbox> {
        if let Some(file) = &self.manifest {
            manifest::check(&config.file.resolve(file), self, &variables)?;
        }
        let write = Vec::from_iter(self.write.iter().map(|mount| mount.resolve(&config.file)));
        let folders = write.iter().filter_map(|path| path.canonicalize().ok());
        let git_config = |folder: &Path| folder.join(".git/config").canonicalize().ok();
        let locked = folders.flat_map(|it| top_protected(&it).into_iter().chain(git_config(&it)));
        let locked = locked.filter(|path| !write.contains(path)).collect();
        let plan = Plan {
            command: command.iter().map(Into::into).collect(),
            folder,
            read: self.read.iter().map(|mount| mount.resolve(&config.file)).collect(),
            write,
            variables: steady_variables()
                .into_iter()
                .chain(inherited(&self.env))
                .chain(variables)
                .collect(),
            occupant: Occupant::Server,
            protection: Protection { locked, ..Protection::default() },
            terminal: None,
            home: Default::default(),
            copies: Vec::new(),
        };
        plan.prepare(config)
    }
}

/// Looks after a confined server until it exits. `serve` is given its only ways out.
pub async fn supervise<F: Future<Output = std::io::Result<()>>>(
    handover: Handover,
    masks: Masks,
    serve: impl FnOnce(Sockets) -> F,
) -> std::io::Result<()> {
    let (sockets, waiting) =
        tokio::time::timeout(std::time::Duration::from_mins(1), handover.receive()).await??;
    let process = Process::init_of(waiting.pid)?;
    waiting.let_go().await?;
    let served = async {
        serve(sockets).await?;
        std::future::pending().await
    };
    tokio::select! {
        failed = served => failed,
        () = process.ended() => Ok(()),
        path = masks.uncovered() => {
            tracing::warn!("stopping a server, because {} was replaced inside its sandbox", path.display());
            process.kill().await;
            Ok(())
        }
    }
}
