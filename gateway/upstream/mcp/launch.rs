//! The command that starts a stdio server for one actor.

use std::sync::Arc;

use arc_swap::ArcSwap;
use secrecy::{ExposeSecret, SecretString};
use tokio::process::Command;
use tokio::sync::oneshot;
use toml::Spanned;

use super::Runtime;
use super::ServerConfig;
use crate::identity::Actor;
use crate::sandbox::Settings;
use crate::sandbox::handover::Sockets;
use crate::sandbox::server::{self};
use crate::sandbox::{Grants, Sandbox, Variables};

/// All that an unconfined server inherits of the gateway's environment.
const INHERITED: [&str; 4] = ["PATH", "HOME", "LANG", "TMPDIR"];

/// The only way out of a confined server, for the listener to serve.
pub struct ConfinedServer {
    pub sockets: Sockets,
    pub actor: Actor,
    /// Closed when the server has exited.
    pub running: oneshot::Sender<()>,
}

pub struct Launch {
    name: String,
    command: Vec<String>,
    env: Vec<(String, SecretString)>,
    /// `None` for `sandbox = false`.
    grants: Option<Grants>,
}

impl Launch {
    pub fn new(
        config: &Settings,
        name: &str,
        entry: &Spanned<ServerConfig>,
    ) -> miette::Result<Self> {
        let server = entry.get_ref();
        let Some(command) = server.command().filter(|command| !command.is_empty()) else {
            return Err(config.file.error(
                entry.span(),
                format!("the `command` of the MCP server {name} is empty"),
                "Write command = [\"program\", \"argument\"].",
            ));
        };
        let env =
            server.env.iter().map(|(name, value)| Ok((name.clone(), config.file.expand(value)?)));
        let launch = Self {
            name: name.to_owned(),
            command: command.to_vec(),
            env: env.collect::<miette::Result<_>>()?,
            grants: server.grants().cloned(),
        };
        if let Some(Err(error)) = launch.sandbox(config) {
            let remedy =
                error.help().map_or("Correct its `sandbox`.".into(), |help| help.to_string());
            return Err(config.file.error(
                server.sandbox.as_ref().map_or(entry.span(), Spanned::span),
                format!("the MCP server {name} cannot be confined: {error}"),
                remedy,
            ));
        }
        Ok(launch)
    }

    /// Under `tollhouse tools` there is no actor, and a confined server has no network. The
    /// supervisor adds the pipes and the group.
    pub fn command(
        &self,
        caller: Option<&Arc<ArcSwap<Actor>>>,
        runtime: &Runtime,
    ) -> std::io::Result<Command> {
        let Some(sandbox) = self.sandbox(&runtime.sandbox) else {
            return Ok(self.unconfined(&runtime.sandbox));
        };
        let Sandbox { command, handover, masks } = sandbox.map_err(|error| {
            tracing::error!(server = self.name, "cannot confine the MCP server: {error}");
            std::io::Error::other("its sandbox cannot be made")
        })?;
        let hosts = self.grants.as_ref().map_or(&[][..], |grants| &grants.hosts);
        let caller = caller
            .map(|caller| Actor::of_server(caller, &self.name, hosts))
            .zip(runtime.confined.clone());
        tokio::spawn(server::supervise(handover, masks, async move |sockets| {
            let Some((actor, listener)) = caller else { return Ok(()) };
            let (running, served) = oneshot::channel();
            if listener.send(ConfinedServer { sockets, actor, running }).await.is_ok() {
                let _ = served.await;
            }
            Ok(())
        }));
        Ok(command)
    }

    fn sandbox(&self, config: &Settings) -> Option<miette::Result<Sandbox>> {
        Some(self.grants.as_ref()?.confine(config, &self.command, self.variables()))
    }

    fn unconfined(&self, config: &Settings) -> Command {
        let folder = config.file.folder();
        let mut words = self.command.iter();
        let program = words.next().map_or("", String::as_str);
        let mut command =
            Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
        command.args(words).current_dir(folder).env_clear();
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs(self.variables());
        command
    }

    fn variables(&self) -> Variables {
        self.env.iter().map(|(name, value)| (name.into(), value.expose_secret().into())).collect()
    }
}
