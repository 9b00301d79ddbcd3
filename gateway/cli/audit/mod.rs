//! `tollhouse audit` and `tollhouse replay`.

mod replay;
mod show;
mod verify;

use std::path::Path;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use miette::{Result, WrapErr};

use crate::approval::Voter;
use crate::audit::{Filter, Log};
use crate::config::Config;
use crate::state::State;

/// Top-level commands.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Read, prove, export and erase the log
    #[command(subcommand)]
    Audit(Audit),
    /// Decide a past run again, or play it back to an agent
    Replay(Box<replay::Args>),
}

#[derive(clap::Subcommand)]
pub enum Audit {
    /// List records, oldest first
    Show(Box<show::Args>),
    /// Check the log, and exit with 1 if it is damaged
    Verify(verify::Args),
}

pub async fn run(config: &Path, command: Command) -> Result<ExitCode> {
    match command {
        Command::Replay(args) => replay::run(Site::open(config).await?, *args).await,
        Command::Audit(Audit::Show(args)) => show::run(&Site::open(config).await?, *args).await,
        Command::Audit(Audit::Verify(args)) => verify::run(config, args).await,
    }
}

/// A gateway's settings and state, whether or not it runs.
struct Site {
    config: Config,
    state: State,
}

impl Site {
    async fn open(config: &Path) -> Result<Self> {
        let config = Config::load(config)?;
        Ok(Self { state: State::existing(&config).await?, config })
    }

    /// Does `work` with a log of this command's own.
    async fn logged<T>(&self, work: impl AsyncFnOnce(&Log, &str) -> Result<T>) -> Result<T> {
        let log = Log::open(&self.state, &self.config).await?;
        let (done, sealed) = (work(&log, &Voter::host().name).await, log.seal().await);
        let done = done?;
        sealed?;
        Ok(done)
    }

    /// Comes before any content is printed.
    async fn record_reading(&self, filter: &Filter) -> Result<()> {
        let recorded = self.logged(async |log, by| Ok(log.append(filter.reading(by)).await?)).await;
        recorded.map(drop).wrap_err("content is shown only once its reading is on record")
    }
}

/// A bar on standard error, drawn only on a terminal.
fn progress() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} records, {eta}");
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

fn exit(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
