//! `tollhouse tools` and `tollhouse stdio`.

mod bridge;
mod draft;
pub mod import;
mod login;
mod manifest;
mod review;
mod stdio;

use std::path::Path;
use std::process::ExitCode;

use miette::{Result, bail};

use crate::app::Config;
use crate::pipeline::Operator;
use review::Review;

/// Top-level commands.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Review and pin the tools of MCP servers
    #[command(subcommand)]
    Tools(Tools),
    /// Serve the MCP servers of a running gateway on standard input and output
    Stdio(stdio::Args),
}

#[derive(clap::Subcommand)]
pub enum Tools {
    /// Show each tool, its effect, and how it differs from its pin
    List {
        /// The server's name [default: every server]
        server: Option<String>,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        operator: Operator,
    },
    /// Write each tool's present definition to policies/tools/, for review
    Pin {
        /// The server's name [default: every server]
        server: Option<String>,
        #[command(flatten)]
        operator: Operator,
    },
    /// Sign the gateway in to a remote server, with OAuth
    Login {
        /// The server's name
        server: String,
        #[command(flatten)]
        operator: Operator,
    },
    /// Delete a sign-in to a remote server, and have its provider revoke it
    Logout {
        /// The server's name
        server: String,
        /// That person's own account [default: the gateway's]
        #[arg(long, value_name = "NAME")]
        person: Option<String>,
    },
    /// Draft a stdio server's AgentBound manifest and its grants, for review
    Manifest {
        /// The server's name
        server: String,
        #[command(flatten)]
        operator: Operator,
    },
}

pub async fn run(config: &Path, command: Command) -> Result<ExitCode> {
    match command {
        Command::Stdio(args) => stdio::run(config, args).await.map(|()| ExitCode::SUCCESS),
        Command::Tools(Tools::List { server, json, operator }) => {
            each(&operator, config, server, |review| review.list(json)).await
        }
        Command::Tools(Tools::Login { server, operator }) => {
            login::login(&operator, &Config::load(config)?, &server)
                .await
                .map(|()| ExitCode::SUCCESS)
        }
        Command::Tools(Tools::Logout { server, person }) => {
            login::logout(&Config::load(config)?, &server, person.as_deref())
                .await
                .map(|()| ExitCode::SUCCESS)
        }
        Command::Tools(Tools::Manifest { server, operator }) => {
            manifest::run(&operator, Config::load(config)?, &server)
                .await
                .map(|()| ExitCode::SUCCESS)
        }
        Command::Tools(Tools::Pin { server, operator }) => {
            each(&operator, config, server, Review::pin).await
        }
    }
}

/// A server that cannot be reached does not keep the others from their turn.
async fn each(
    operator: &Operator,
    config: &Path,
    server: Option<String>,
    act: impl Fn(Review) -> Result<()>,
) -> Result<ExitCode> {
    let config = Config::load(config)?;
    let all = || config.mcp.keys().map(ToString::to_string).collect();
    let servers: Vec<_> = server.map_or_else(all, |server| vec![server]);
    if servers.is_empty() {
        bail!(help = "Add an [mcp.NAME] section to it.", "the config has no MCP server");
    }
    let mut code = ExitCode::SUCCESS;
    for server in servers {
        if let Err(error) = Review::of(operator, &config, server).await.and_then(&act) {
            eprintln!("{error:?}");
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
