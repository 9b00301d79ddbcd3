//! `tollhouse run`.

mod connection;
mod finish;
mod plan;
mod signals;
mod supervise;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use miette::{IntoDiagnostic, Result, WrapErr};

use super::token::{ActorArgs, Tokens};
use crate::app::Config;
use crate::model::run::RunEnding;
use crate::sandbox::{self, AgentConfig, enter};
use connection::{Gateway, GatewayConnection};
pub use finish::{Finish, finish};
use supervise::Ended;

/// As `timeout` exits with.
const OUT_OF_TIME: u8 = 124;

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
    #[arg(value_parser = |json: &str| serde_json::from_str::<enter::Setup>(json))]
    setup: enter::Setup,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// Returns only if the command cannot start, with a shell's exit code for that.
pub fn enter(Enter { setup, command }: &Enter) -> ExitCode {
    let Some((program, arguments)) = command.split_first() else { return ExitCode::FAILURE };
    if let Err(error) = setup.carry_out() {
        // Whoever started the sandbox has given up, and says why.
        if error.kind() != std::io::ErrorKind::UnexpectedEof {
            eprintln!("tollhouse: cannot set the sandbox up: {error}");
        }
        return ExitCode::FAILURE;
    }
    let error = enter::exec(program, arguments);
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
    let request = plan::Request::new(&config, agent, args.command)?;
    sandbox::probe().await?;
    let tokens = Tokens::new(&config).await?;
    // A name that no token can carry is reported before anything starts.
    tokens.issue(&grant)?;
    let gateway = Gateway { settings: config.sandbox(), tokens };

    let mut connection = GatewayConnection::open(&gateway).await?;
    let ran = async {
        finish::abandoned_runs(&gateway).await;
        let record = request.record(&grant);
        let (mut workspace, plan) = request.open_workspace(&gateway.settings)?;
        let run = supervise::Run { agent, grant: &grant, record, workspace: &mut workspace };
        match run.supervise(plan, &mut connection).await {
            Ok(ended) => finish::own_run(workspace, ended.ending, &gateway).await.map(|()| ended),
            Err(error) => {
                workspace.abandon().into_diagnostic().wrap_err("cannot tidy up").and(Err(error))
            }
        }
    };
    let ran = ran.await;
    connection.close().await;
    match ran? {
        Ended { cause: Some(cause), .. } => Err(cause),
        Ended { ending: RunEnding::Exited { status }, .. } => Ok(status.into()),
        Ended { .. } => Ok(OUT_OF_TIME.into()),
    }
}
