//! `tollhouse agents` and `tollhouse runs`.

mod agents;
mod runs;
mod source;
mod story;

use std::path::Path;

use miette::Result;

use super::approvals::remote::Address;
use source::Source;

/// Top-level commands.
#[derive(clap::Subcommand)]
pub enum Command {
    /// List every agent that is configured or has been seen, or show what one can reach and has used
    Agents {
        #[command(flatten)]
        args: agents::Args,
        #[command(flatten)]
        address: Address,
    },
    /// List runs with their tasks, or tell one run's story
    Runs {
        #[command(flatten)]
        args: Box<runs::Args>,
        #[command(flatten)]
        address: Address,
    },
}

pub async fn run(config: &Path, command: Command) -> Result<()> {
    match command {
        Command::Agents { args, address } => {
            agents::run(&Source::open(config, address).await?, args).await
        }
        Command::Runs { args, address } => {
            runs::run(&Source::open(config, address).await?, *args).await
        }
    }
}
