//! The command line.

mod activity;
mod approvals;
mod audit;
mod demo;
mod doctor;
mod init;
mod keys;
mod output;
mod own_config;
mod own_log;
mod policy;
mod run;
mod serve;
mod sidecar;
mod token;
mod tools;
mod trust;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use miette::{IntoDiagnostic, Result};

use crate::workspace::trust::CONFIG_NAME;

/// A governance gateway for AI agents.
#[derive(Parser)]
#[command(name = "tollhouse", version)]
struct Cli {
    /// The configuration file [default: tollhouse.toml, here or else in ~/.config/tollhouse]
    #[arg(long, global = true, env = "TOLLHOUSE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The form of diagnostics on standard error
    #[arg(
        long,
        global = true,
        default_value = "text",
        env = "TOLLHOUSE_LOG_FORMAT",
        value_name = "FORM"
    )]
    log_format: output::LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a real gateway with example traffic, with no set-up and no network
    Demo(demo::Args),
    /// Write a commented tollhouse.toml and the starter policies
    Init(init::Args),
    /// Run the gateway
    Serve(serve::Args),
    /// Run a coding agent, or any command, in a sandbox whose only way out is the gateway
    Run(run::Args),
    #[command(hide = true)]
    EnterSandbox(run::Enter),
    #[command(hide = true)]
    FinishRun(run::Finish),
    /// Obey a config that appeared or changed while a sandbox could write there. Read it first
    Trust(trust::Args),
    /// Print a short-lived token from the built-in issuer
    Token(token::Args),
    /// Manage the root secret
    #[command(subcommand)]
    Keys(keys::Command),
    /// Attach a pod's identity to its agent's calls, and relay them to a central gateway
    Sidecar(sidecar::Args),
    /// Check the config, keys, store, issuers, servers and sandbox
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(flatten)]
    Activity(activity::Command),
    #[command(flatten)]
    Approvals(approvals::Command),
    #[command(flatten)]
    Audit(audit::Command),
    #[command(flatten)]
    Policy(policy::Command),
    #[command(flatten)]
    Tools(tools::Command),
}

pub fn main() -> ExitCode {
    // An inherited folder would lead a sandbox to every file of the host.
    close_fds::set_fds_cloexec(3, &[]);
    let cli = Cli::parse();
    // Pingora would otherwise install ring.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    output::install(cli.log_format);
    // One runs in every pod or sandbox, where a thread for each of the node's cores would be waste.
    let mut runtime = match cli.command {
        Command::Sidecar(_) | Command::EnterSandbox(_) | Command::FinishRun(_) => {
            tokio::runtime::Builder::new_current_thread()
        }
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let ran = runtime.enable_all().build().into_diagnostic().and_then(|runtime| {
        let ran = runtime.block_on(run(cli));
        // A task that reads standard input would keep the runtime from ending.
        runtime.shutdown_background();
        ran
    });
    ran.unwrap_or_else(|error| {
        eprintln!("{error:?}");
        ExitCode::FAILURE
    })
}

async fn run(Cli { config, command, .. }: Cli) -> Result<ExitCode> {
    let done = |()| ExitCode::SUCCESS;
    let config = config.unwrap_or_else(|| match &command {
        Command::Run(args) => own_config::default_path(args.names_a_profile()),
        // These read no config, or are about the one in this folder.
        Command::Demo(_)
        | Command::Init(_)
        | Command::Trust(_)
        | Command::EnterSandbox(_)
        | Command::FinishRun(_)
        | Command::Sidecar(_)
        | Command::Completions { .. } => CONFIG_NAME.into(),
        _ => own_config::default_path(false),
    });
    match command {
        Command::Demo(args) => demo::run(args).await.map(done),
        Command::Init(args) => init::run(&config, args).map(done),
        Command::Serve(args) => serve::run(&config, args).await.map(done),
        Command::Run(args) => run::run(&config, args).await,
        Command::EnterSandbox(args) => Ok(run::enter(&args)),
        Command::FinishRun(args) => run::finish(args).await.map(done),
        Command::Trust(args) => trust::run(&config, args).map(done),
        Command::Token(args) => token::run(&config, args).await.map(done),
        Command::Keys(command) => keys::run(&config, command).await.map(done),
        Command::Doctor(args) => doctor::run(&config, args).await,
        Command::Sidecar(args) => sidecar::run(args).await.map(done),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tollhouse", &mut script);
            output::print(String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
        Command::Activity(command) => activity::run(&config, command).await.map(done),
        Command::Approvals(command) => approvals::run(&config, command).await,
        Command::Audit(command) => audit::run(&config, command).await,
        Command::Policy(command) => policy::run(&config, command).await,
        Command::Tools(command) => tools::run(&config, command).await,
    }
}
