//! bubblewrap sandboxes whose only way out is the gateway, for agents and for stdio servers.
//!
//! A sandbox has a network namespace with nothing but loopback. Its first process opens
//! listening sockets there and hands them out, and the gateway serves what connects to them as one
//! actor. No token ever enters the sandbox, and nothing relays.

pub mod attach;
pub mod cgroups;
pub mod enter;
mod environment;
mod grants;
pub mod handover;
mod home;
mod host_files;
mod kubeconfig;
mod manifest;
mod mounts;
mod needs;
mod notifications;
mod private;
pub mod process;
mod program;
pub mod server;
mod server_code;
pub mod terminal;
mod tree;

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};
use tokio::process::Command;

use crate::base::config::ConfigFile;
use crate::net;
use crate::workspace::Protection;
use environment::OwnFile;
pub use environment::{Variables, gateway_url, git_identity, inherited, steady_variables};
pub use grants::{AgentConfig, Grants, Mount, Setting};
use handover::Handover;
pub use home::Home;
pub use manifest::draft as draft_manifest;
pub use mounts::Masks;
pub use needs::Need;
use tree::Tree;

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

/// What `enter` needs, within the sandbox's own namespaces, and gives up before the command starts.
const SETUP_CAPABILITIES: [&str; 4] =
    ["CAP_SYS_ADMIN", "CAP_NET_ADMIN", "CAP_NET_BIND_SERVICE", "CAP_SETPCAP"];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/proc/self/fd", "/dev/fd"),
    ("/proc/self/fd/0", "/dev/stdin"),
    ("/proc/self/fd/1", "/dev/stdout"),
    ("/proc/self/fd/2", "/dev/stderr"),
    ("pts/ptmx", "/dev/ptmx"),
];

/// What a sandbox must know of the gateway: what to hide, what to lock, and how to reach it.
pub struct Settings {
    pub file: Arc<ConfigFile>,
    pub state: PathBuf,
    pub policies: PathBuf,
    /// Every file and folder that the config names for the gateway's own use.
    pub named_files: Vec<PathBuf>,
    /// Those that credentials are read from.
    pub secret_files: Vec<PathBuf>,
    pub servers: Vec<ServerProgram>,
    /// What any `[agent]` section grants.
    pub agent_mounts: Vec<Mount>,
    /// The agents' listener.
    pub gateway: SocketAddr,
    pub egress: net::Config,
    /// Variables that SDKs want before they make a call to which the gateway adds the credential.
    pub placeholders: Vec<(&'static str, String)>,
}

/// An MCP server. One that is reached over HTTP has no command.
pub struct ServerProgram {
    pub name: String,
    pub command: Vec<String>,
    /// Where it starts.
    pub folder: PathBuf,
    /// Where its variables send its interpreter to look for code.
    pub code_folders: Vec<PathBuf>,
    pub has_secrets: bool,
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
    pub occupant: Occupant,
    pub protection: Protection,
    /// The device of a terminal that is its own.
    pub terminal: Option<PathBuf>,
    pub home: Home,
    /// Folders of the host, each with the place where it stands in for another.
    pub copies: Vec<(PathBuf, PathBuf)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occupant {
    Agent,
    /// An agent that makes sandboxes of its own.
    NestingAgent,
    Server,
}

/// A sandbox that is ready to start.
pub struct Sandbox {
    pub command: Command,
    pub handover: Handover,
    pub masks: Masks,
}

impl Plan {
    /// Fails as [`Self::prepare`] would for a grant or for the gateway's files.
    pub fn check(&self, config: &Settings) -> Result<()> {
        mounts::arrange(config, self, false).map(drop)
    }

    pub fn prepare(self, config: &Settings) -> Result<Sandbox> {
        let handover = Handover::new().into_diagnostic().wrap_err("cannot prepare the sandbox")?;
        let restricts_sockets =
            self.occupant != Occupant::NestingAgent && enter::can_restrict_sockets();
        let (tree, masks) = mounts::arrange(config, &self, !restricts_sockets)?;
        let setup = enter::Setup {
            port: environment::port(config),
            captured: environment::captured(config)?,
            git_configs: self.protection.git_configs.clone(),
            sockets: restricts_sockets.then(|| mounts::granted_sockets(&self)),
            home: self.home.clone(),
        };

        let mut command = Command::new(bubblewrap()?);
        command.args(ISOLATION).args(SETUP_CAPABILITIES.iter().flat_map(|it| ["--cap-add", it]));
        command.args(tree.arguments()).args(["--proc", "/proc"]);
        for (from, to) in self.copies.iter().chain(&self.home.kept) {
            command.arg("--bind").arg(from).arg(to);
        }
        self.add_devices(&mut command);
        self.add_own_files(&mut command, config, &tree, handover.folder()).into_diagnostic()?;
        command
            .args(["--remount-ro", "/", "--chdir"])
            .arg(self.folder.canonicalize().into_diagnostic()?);
        command.arg(format!("{RUNTIME_FOLDER}/tollhouse")).arg("enter-sandbox");
        command.arg(serde_json::to_string(&setup).into_diagnostic()?).arg("--").args(&self.command);

        let mut variables = self.variables;
        environment::add_trust(&mut variables);
        environment::add_placeholders(&mut variables, config);
        variables.extend(
            environment::routing(config)
                .into_iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
        // By the environment and not by arguments, which every user of the machine can list.
        let prefixed = |(name, value): (OsString, _)| {
            (format!("{}{}", enter::VARIABLE_PREFIX, name.display()), value)
        };
        command.env_clear().envs(variables.into_iter().map(prefixed));
        Ok(Sandbox { command, handover, masks })
    }

    /// Not by `--dev`, with which the first process would have no say over its own namespaces.
    fn add_devices(&self, command: &mut Command) {
        command
            .args(["--tmpfs", "/dev", "--dir", "/dev/pts", "--perms", "1777", "--dir", "/dev/shm"]);
        for device in DEVICES.map(|name| format!("/dev/{name}")) {
            command.args(["--dev-bind", &device, &device]);
        }
        command.args(DEVICE_LINKS.iter().flat_map(|(target, link)| ["--symlink", target, link]));
        if let Some(terminal) = &self.terminal {
            command.arg("--dev-bind").arg(terminal).arg("/dev/console");
        }
    }

    fn add_own_files(
        &self,
        command: &mut Command,
        config: &Settings,
        tree: &Tree,
        outside: &Path,
    ) -> io::Result<()> {
        let inside = |name: &str| Path::new(RUNTIME_FOLDER).join(name);
        command.arg("--ro-bind").arg(std::env::current_exe()?).arg(inside("tollhouse"));
        command.arg("--ro-bind").arg(outside.join(handover::SOCKET)).arg(inside(handover::SOCKET));
        if let Some(copies) = &self.protection.git_copies {
            command.arg("--bind").arg(copies).arg(enter::GIT_COPIES);
        }
        for (number, OwnFile { name, bytes, places }) in
            environment::files(config).into_iter().enumerate()
        {
            let file = outside.join(number.to_string());
            std::fs::write(&file, bytes)?;
            command.arg("--ro-bind").arg(&file).arg(inside(name));
            for place in places.iter().map(Path::new) {
                if !tree.shows(place) {
                    command.arg("--symlink").arg(inside(name)).arg(place);
                } else if place.symlink_metadata().is_ok_and(|it| it.is_file()) {
                    command.arg("--ro-bind").arg(&file).arg(place);
                }
            }
        }
        Ok(())
    }
}

/// What to try where no sandbox can be made.
pub fn remedy() -> &'static str {
    let restricted =
        std::fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    if restricted.is_ok_and(|setting| setting.trim() == "1") {
        return "AppArmor restricts user namespaces here. Install the .deb, or copy \
                deploy/apparmor/tollhouse to /etc/apparmor.d/ and load it with `apparmor_parser -r`. \
                It covers /usr/bin/tollhouse and /usr/local/bin/tollhouse.";
    }
    "bubblewrap needs user namespaces. Containers, the sysctl user.max_user_namespaces and \
     AppArmor can each forbid them: see docs/sandbox.md."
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
            help = remedy(),
            "no sandbox can be made: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
    }
    Ok(())
}
