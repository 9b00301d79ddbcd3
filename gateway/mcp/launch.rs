//! The command that starts a stdio server for one actor.

use std::path::PathBuf;

use secrecy::{ExposeSecret, SecretString};
use tokio::process::Command;
use toml::Spanned;

use super::ServerConfig;
use crate::config::Config;
use crate::identity::Actor;

/// All that a server inherits of the gateway's environment.
const INHERITED: [&str; 4] = ["PATH", "HOME", "LANG", "TMPDIR"];

pub struct Launch {
    program: PathBuf,
    arguments: Vec<String>,
    env: Vec<(String, SecretString)>,
    folder: PathBuf,
}

impl Launch {
    pub fn new(config: &Config, name: &str, entry: &Spanned<ServerConfig>) -> miette::Result<Self> {
        let server = entry.get_ref();
        let Some((program, arguments)) = server.command.as_deref().and_then(<[_]>::split_first)
        else {
            return Err(config.error(
                entry.span(),
                format!("the `command` of the MCP server {name} is empty"),
                "Write command = [\"program\", \"argument\"].",
            ));
        };
        if server.sandbox.as_ref().and_then(|sandbox| sandbox.get_ref().as_bool()) != Some(false) {
            return Err(config.error(
                server.sandbox.as_ref().map_or(entry.span(), Spanned::span),
                format!("the MCP server {name} would run unconfined"),
                "Write `sandbox = false` to run it with the gateway's own access to files and \
                 the network.",
            ));
        }
        let env = server.env.iter().map(|(name, value)| Ok((name.clone(), config.expand(value)?)));
        let folder = config.folder().to_owned();
        Ok(Self {
            program: if program.contains('/') { folder.join(program) } else { program.into() },
            arguments: arguments.to_vec(),
            env: env.collect::<miette::Result<_>>()?,
            folder,
        })
    }

    /// There is no actor under `tollhouse tools`. The supervisor adds the pipes and the group.
    pub fn command(&self, _actor: Option<&Actor>) -> std::io::Result<Command> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).current_dir(&self.folder).env_clear();
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs(self.env.iter().map(|(name, value)| (name, value.expose_secret())));
        Ok(command)
    }
}
