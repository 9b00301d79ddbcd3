//! `tollhouse audit`.

use std::path::Path;
use std::process::ExitCode;

use miette::Result;

/// Top-level commands.
#[derive(clap::Subcommand)]
pub enum Command {}

pub async fn run(_config: &Path, command: Command) -> Result<ExitCode> {
    match command {}
}
