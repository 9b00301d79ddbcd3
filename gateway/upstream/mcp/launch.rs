//! The command that starts a stdio server for one actor.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::oneshot;
use toml::Spanned;

use super::Runtime;
use super::ServerConfig;
use super::variables::Filler;
use crate::identity::Actor;
use crate::model::Host;
use crate::net::HostGrant;
use crate::net::address::is_web_port;
use crate::sandbox::Settings;
use crate::sandbox::handover::Sockets;
use crate::sandbox::server::{self};
use crate::sandbox::steady_variables;
use crate::sandbox::{Grants, Need, Sandbox, Variables};

/// All that an unconfined server inherits of the gateway's environment.
const INHERITED: [&str; 4] = ["PATH", "HOME", "LANG", "TMPDIR"];

const MOST_NEEDS: usize = 8;
const MOST_ATTEMPTS: usize = 64;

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
    folder: PathBuf,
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
        let file = &config.file;
        let wrong = |fault: String, remedy| {
            Err(file.error(entry.span(), format!("the MCP server {name} {fault}"), remedy))
        };
        let folder = server.folder(file);
        if !folder.is_dir() {
            return wrong(
                format!("starts in {}, which is no folder", folder.display()),
                "Correct its `cwd`.",
            );
        }
        if server
            .grants()
            .is_some_and(|it| !it.keys.is_empty() && it.hosts.iter().any(HostGrant::is_any))
        {
            return wrong(
                "could send its `keys` to any host".into(),
                "In `hosts`, name those that are to get them.",
            );
        }
        let mut filler = Filler::new(server, file);
        let unset = |span, error| file.error(span, error, "Set it in the gateway's environment.");
        let command =
            command.iter().map(|word| filler.word(word).map_err(|it| unset(entry.span(), it)));
        let command = command.collect::<miette::Result<_>>()?;
        let env = server.env.iter().map(|(name, value)| {
            Ok((
                name.clone(),
                filler.variable(name, value.get_ref()).map_err(|it| unset(value.span(), it))?,
            ))
        });
        let launch = Self {
            name: name.to_owned(),
            command,
            folder,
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
            return Ok(self.unconfined());
        };
        let Sandbox { command, handover, masks } = sandbox.map_err(|error| {
            tracing::error!(server = self.name, "cannot confine the MCP server: {error}");
            std::io::Error::other("its sandbox cannot be made")
        })?;
        let hosts = self.grants.as_ref().map_or(&[][..], |grants| &grants.hosts);
        let caller = caller
            .map(|caller| Actor::of_server(caller, &self.name, hosts))
            .zip(runtime.confined.clone());
        let attempts = runtime.attempts.clone();
        tokio::spawn(server::supervise(handover, masks, async move |sockets: Sockets| {
            let Some((actor, listener)) = caller else {
                return note_hosts(sockets.proxy, &attempts).await;
            };
            let (running, served) = oneshot::channel();
            if listener.send(ConfinedServer { sockets, actor, running }).await.is_ok() {
                let _ = served.await;
            }
            Ok(())
        }));
        Ok(command)
    }

    /// The grants that it lacks, by its arguments and by what it printed.
    pub fn lacks<'a>(
        &'a self,
        config: &Settings,
        printed: impl Iterator<Item = &'a str>,
    ) -> Vec<Need> {
        let Some(grants) = &self.grants else { return Vec::new() };
        let arguments = self.command.iter().skip(1).map(String::as_str);
        // Its script is there without a grant.
        let script = self.command.get(1).map(PathBuf::from).filter(|path| path.is_file());
        let is_given =
            |need: &Need| matches!(need, Need::Read(path) if Some(path) == script.as_ref());
        let needs = Need::in_output(arguments.chain(printed)).into_iter();
        needs
            .filter(|need| !grants.covers(need, &config.file) && !is_given(need))
            .take(MOST_NEEDS)
            .collect()
    }

    fn sandbox(&self, config: &Settings) -> Option<miette::Result<Sandbox>> {
        Some(self.grants.as_ref()?.confine(
            config,
            &self.command,
            self.folder.clone(),
            self.variables(),
        ))
    }

    fn unconfined(&self) -> Command {
        let folder = &self.folder;
        let mut words = self.command.iter();
        let program = words.next().map_or("", String::as_str);
        let mut command =
            Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
        command.args(words).current_dir(folder).env_clear();
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs(steady_variables()).envs(self.variables());
        command
    }

    fn variables(&self) -> Variables {
        self.env.iter().map(|(name, value)| (name.into(), value.expose_secret().into())).collect()
    }
}

/// Refuses each request to the sandbox's proxy, and notes where it was for.
async fn note_hosts(
    proxy: std::net::TcpListener,
    attempts: &Mutex<BTreeSet<Need>>,
) -> std::io::Result<()> {
    proxy.set_nonblocking(true)?;
    let proxy = TcpListener::from_std(proxy)?;
    loop {
        let (mut connection, _) = proxy.accept().await?;
        let mut line = String::new();
        let mut reader = BufReader::new((&mut connection).take(4096));
        let _ = tokio::time::timeout(Duration::from_secs(1), reader.read_line(&mut line)).await;
        let target = line.split(' ').nth(1).and_then(|target| target.parse::<http::Uri>().ok());
        let host = target
            .as_ref()
            .and_then(|target| Some((target.host()?.parse::<Host>().ok()?, target.port_u16())));
        if let Some((host, port)) = host.filter(|_| attempts.lock().len() < MOST_ATTEMPTS) {
            let port = port.filter(|port| !is_web_port(*port)).map(|port| format!(":{port}"));
            attempts.lock().insert(Need::Host(format!("{host}{}", port.unwrap_or_default())));
        }
        let _ = connection.write_all(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n").await;
    }
}
