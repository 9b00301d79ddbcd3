//! bubblewrap sandboxes whose only way out is the gateway, for agents and for stdio servers.
//!
//! A sandbox has a network namespace with nothing but loopback. Its first process opens a
//! listening socket there and hands it out, and the gateway serves what connects to it as one
//! actor. No token ever enters the sandbox, and nothing relays.

pub mod attach;
mod environment;
mod grants;
pub mod handover;
mod manifest;
mod mounts;
mod program;
pub mod server;
pub mod terminal;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};
use tokio::process::Command;

use crate::base::config::ConfigFile;
use crate::net;
pub use environment::{Variables, git_identity, inherited};
pub use grants::{AgentConfig, Grants, Mount, Setting};
use handover::Handover;
pub use mounts::Masks;

/// Where the sandbox finds the gateway's binary, its CA and the socket for the handover.
const RUNTIME_FOLDER: &str = "/run/tollhouse";

const ISOLATION: [&str; 8] = [
    "--unshare-all",
    "--unshare-user",
    "--die-with-parent",
    // Without a session of its own it could type into the terminal that started it.
    "--new-session",
    // Started by root, bubblewrap would keep root's capabilities.
    "--cap-drop",
    "ALL",
    "--hostname",
    "sandbox",
];

/// What a sandbox must know of the gateway: what to hide, what to lock, and how to reach it.
pub struct Settings {
    pub file: Arc<ConfigFile>,
    pub state: PathBuf,
    pub policies: PathBuf,
    /// Every file and folder that the config names for the gateway's own use.
    pub named_files: Vec<PathBuf>,
    pub servers: Vec<ServerProgram>,
    /// What any `[agent]` section grants.
    pub agent_mounts: Vec<Mount>,
    /// The agents' listener.
    pub gateway: SocketAddr,
    pub egress: net::Config,
}

/// An MCP server. One that is reached over HTTP has no command.
pub struct ServerProgram {
    pub name: String,
    pub command: Vec<String>,
    /// `None` if it runs unconfined.
    pub grants: Option<Grants>,
}

/// What to run, and all that it may see besides the system's programs.
pub struct Plan {
    pub command: Vec<OsString>,
    pub folder: PathBuf,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub variables: Variables,
}

/// A sandbox that is ready to start.
pub struct Sandbox {
    pub command: Command,
    pub handover: Handover,
    pub masks: Masks,
}

impl Plan {
    pub fn prepare(self, config: &Settings) -> Result<Sandbox> {
        let handover = Handover::new().into_diagnostic().wrap_err("cannot prepare the sandbox")?;
        let (mounts, masks) = mounts::arguments(config, &self)?;
        let binary = std::env::current_exe().into_diagnostic()?;
        environment::write_files(config, handover.folder()).into_diagnostic()?;

        let mut command = Command::new(bubblewrap()?);
        command.args(ISOLATION).args(mounts);
        command.arg("--ro-bind").arg(binary).arg(format!("{RUNTIME_FOLDER}/tollhouse"));
        for (name, inside) in [
            (handover::SOCKET, format!("{RUNTIME_FOLDER}/{}", handover::SOCKET)),
            (environment::CA_FILE, format!("{RUNTIME_FOLDER}/{}", environment::CA_FILE)),
            (environment::HOSTS_FILE, "/etc/hosts".into()),
        ] {
            command.arg("--ro-bind").arg(handover.folder().join(name)).arg(inside);
        }
        command
            .args(["--remount-ro", "/", "--chdir"])
            .arg(self.folder.canonicalize().into_diagnostic()?);
        command.arg(format!("{RUNTIME_FOLDER}/tollhouse")).arg("enter-sandbox");
        command.arg(environment::port(config).to_string()).arg("--").args(&self.command);
        // By the environment and not by arguments, which every user of the machine can list.
        command.env_clear().envs(self.variables).envs(environment::routing(config));
        Ok(Sandbox { command, handover, masks })
    }
}

fn bubblewrap() -> Result<PathBuf> {
    // Not by PATH first, which may lead through a folder that an agent has written to.
    which::which_in_global("bwrap", Some("/usr/bin:/usr/local/bin:/bin"))
        .ok()
        .and_then(|mut found| found.next())
        .or_else(|| which::which_global("bwrap").ok())
        .ok_or_else(|| {
            miette!(
                help = "Install it, for example with `apt-get install bubblewrap`. It needs Linux.",
                "no sandbox can be made: bubblewrap (bwrap) is not installed"
            )
        })
}

/// Makes an empty sandbox, to say why none can be made.
pub async fn probe() -> Result<()> {
    let mut command = Command::new(bubblewrap()?);
    command.args(ISOLATION).args(["--ro-bind", "/", "/", "--proc", "/proc", "/bin/sh", "-c", ":"]);
    let output = command.stdin(Stdio::null()).output().await.into_diagnostic()?;
    if !output.status.success() {
        bail!(
            help = "bubblewrap needs user namespaces. Containers, the sysctl \
                    user.max_user_namespaces and AppArmor can each forbid them.",
            "no sandbox can be made: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
    }
    Ok(())
}
