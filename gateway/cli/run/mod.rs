//! `tollhouse run`.

mod connection;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};

use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use secrecy::ExposeSecret;
use tokio::signal::unix::{SignalKind, signal};

use super::token::ActorArgs;
use crate::app::Config;
use crate::identity::{Builtin, Grant};
use crate::keys::State;
use crate::sandbox::terminal::Terminal;
use crate::sandbox::{self, AgentConfig, Plan, Sandbox};
use connection::GatewayConnection;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    who: ActorArgs,
    /// The command and its arguments, after --
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// What bubblewrap starts inside a sandbox.
#[derive(clap::Args)]
pub struct Enter {
    port: u16,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// Returns only if the command cannot start, with a shell's exit code for that.
pub fn enter(Enter { port, command }: &Enter) -> ExitCode {
    let Some((program, arguments)) = command.split_first() else { return ExitCode::FAILURE };
    let Err(error) = sandbox::handover::enter(*port, program, arguments);
    eprintln!(
        "tollhouse: cannot start {} in the sandbox: {error}. If it or its interpreter is installed \
         in an unusual place, add that folder to the sandbox's `read` list.",
        program.display()
    );
    ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 })
}

pub async fn run(config: &Path, args: Args) -> Result<ExitCode> {
    let config = Config::load(config)?;
    let grant = args.who.grant(&config);
    let unlisted = AgentConfig::default();
    let agent = config.agent.get(&grant.agent).unwrap_or(&unlisted);
    let plan = plan(&config, agent, args.command)?;
    sandbox::probe().await?;
    let issuer = Builtin::new(&*State::root(&config.store()).await?)?;
    // A name that no token can carry is reported before anything starts.
    issuer.issue(&grant)?;

    let mut connection = GatewayConnection::open(&config).await?;
    let ended = async {
        supervise(plan.prepare(&config.sandbox())?, &mut connection, &issuer, &grant).await
    }
    .await;
    connection.close().await;
    let status = ended?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn plan(config: &Config, agent: &AgentConfig, command: Vec<OsString>) -> Result<Plan> {
    let folder =
        std::env::current_dir().into_diagnostic().wrap_err("the working folder is gone")?;
    let mut write: Vec<PathBuf> =
        agent.write.iter().map(|mount| mount.resolve(&config.file)).collect();
    let above_home =
        std::env::home_dir().is_some_and(|home| home != folder && home.starts_with(&folder));
    let is_home =
        [".ssh", ".profile", ".bashrc", ".zshrc"].iter().any(|name| folder.join(name).exists());
    if folder.parent().is_none() || (above_home || is_home) && !write.contains(&folder) {
        bail!(
            help = "Run it from a project's folder.",
            "the sandbox could change all of {}, where keys and shell start-up files are kept",
            folder.display()
        );
    }
    write.push(folder.clone());
    let mut variables = sandbox::inherited(&[]);
    variables.extend(sandbox::git_identity());
    for (name, value) in &agent.env {
        variables.insert(name.into(), config.file.expand(value)?.expose_secret().into());
    }
    let read = agent.read.iter().map(|mount| mount.resolve(&config.file)).collect();
    Ok(Plan { command, folder, read, write, variables })
}

async fn supervise(
    sandbox: Sandbox,
    connection: &mut GatewayConnection<'_>,
    issuer: &Builtin,
    grant: &Grant,
) -> Result<ExitStatus> {
    let Sandbox { mut command, mut handover, masks } = sandbox;
    eprintln!("tollhouse: actor {}", grant.actor);
    let mut signals = Signals::new().into_diagnostic()?;
    let mut terminal = Terminal::interpose(&mut command).into_diagnostic()?;
    // In a group of its own, bubblewrap does not die of a Ctrl-C that the command would handle.
    let mut child = command.process_group(0).kill_on_drop(true).spawn().into_diagnostic()?;
    drop(command);
    let attend = async {
        let (listener, pid) = handover.receive().await.into_diagnostic()?;
        drop(handover);
        if let Some(terminal) = &mut terminal {
            terminal.relay_keys().into_diagnostic()?;
        }
        tokio::select! {
            error = connection.keep_attached(&listener, issuer, grant) => Err(error),
            () = signals.forward(pid, terminal.as_ref()) => Ok(()),
            path = masks.uncovered() => Err(miette!(
                help = "Keep the gateway's files outside the working folder to edit them during a run.",
                "ended the run: {} was replaced, which uncovered it to the sandbox",
                path.display()
            )),
        }
    };
    let ended = tokio::select! {
        status = child.wait() => status.into_diagnostic(),
        Err(error) = attend => Err(error),
    };
    let _ = child.kill().await;
    terminal.into_iter().for_each(Terminal::close);
    ended
}

struct Signals(Vec<(Signal, tokio::signal::unix::Signal)>);

impl Signals {
    fn new() -> std::io::Result<Self> {
        let passed = [
            Signal::INT,
            Signal::QUIT,
            Signal::TERM,
            Signal::HUP,
            Signal::USR1,
            Signal::USR2,
            Signal::WINCH,
        ];
        let listen = |which: Signal| Ok((which, signal(SignalKind::from_raw(which.as_raw()))?));
        passed.into_iter().map(listen).collect::<Result<_, _>>().map(Self)
    }

    async fn forward(&mut self, command: Pid, terminal: Option<&Terminal>) {
        loop {
            let received = std::future::poll_fn(|context| {
                let mut signals = self.0.iter_mut();
                let ready = signals
                    .find_map(|(which, s)| s.poll_recv(context).is_ready().then_some(*which));
                ready.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
            });
            match received.await {
                Signal::WINCH => terminal.into_iter().for_each(Terminal::resize),
                // As a terminal would send them. The command makes its group just after it starts.
                key @ (Signal::INT | Signal::QUIT | Signal::HUP) => {
                    let _ =
                        kill_process_group(command, key).or_else(|_| kill_process(command, key));
                }
                other => drop(kill_process(command, other)),
            }
        }
    }
}
