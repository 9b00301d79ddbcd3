//! `tollhouse audit` and `tollhouse replay`.

mod backup;
mod export;
mod keep;
mod play;
mod replay;
mod show;
mod verify;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use miette::{Result, WrapErr, bail};

use crate::app::Config;
use crate::approval::Voter;
use crate::audit::{Filter, Log, Progress, Reader};
use crate::keys::State;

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
    /// Write one actor's records with their proofs, or any records for another system
    Export(Box<export::Args>),
    /// Print the public key that signs checkpoints and bundles
    Key(verify::KeyArgs),
    /// Print every log's latest checkpoint, to keep somewhere else
    Checkpoint,
    /// Erase one actor's content for good. Its records stay, and the log still verifies
    Erase(keep::EraseArgs),
    /// Apply the retention periods now, as a running gateway does every hour
    Prune,
    /// Keep an actor from retention and erasure
    #[command(subcommand)]
    LegalHold(keep::LegalHold),
    /// Copy the embedded store to a new file, even while the gateway runs
    Backup { file: PathBuf },
    /// Put a backup back, and void the holds that were open in it
    Restore {
        /// From `audit backup`. Leave it out after restoring PostgreSQL
        file: Option<PathBuf>,
    },
}

pub async fn run(config: &Path, command: Command) -> Result<ExitCode> {
    let site = Site::open(config);
    let done = match command {
        Command::Replay(args) => return replay::run(site.await?, *args).await,
        Command::Audit(Audit::Show(args)) => return show::run(&site.await?, *args).await,
        Command::Audit(Audit::Verify(args)) => return verify::run(config, args).await,
        Command::Audit(Audit::Export(args)) => export::run(&site.await?, *args).await,
        Command::Audit(Audit::Key(args)) => verify::key(&site.await?, args).await,
        Command::Audit(Audit::Checkpoint) => verify::checkpoint(&site.await?).await,
        Command::Audit(Audit::Erase(args)) => keep::erase(&site.await?, args).await,
        Command::Audit(Audit::Prune) => keep::prune(&site.await?).await,
        Command::Audit(Audit::LegalHold(command)) => keep::legal_hold(&site.await?, command).await,
        Command::Audit(Audit::Backup { file }) => backup::backup(&site.await?, &file).await,
        Command::Audit(Audit::Restore { file }) => backup::restore(config, file.as_deref()).await,
    };
    done.map(|()| ExitCode::SUCCESS)
}

/// A gateway's settings and state, whether or not it runs.
struct Site {
    config: Config,
    state: State,
}

impl Site {
    async fn open(config: &Path) -> Result<Self> {
        let config = Config::load(config)?;
        Ok(Self { state: State::existing(&config.store()).await?, config })
    }

    /// Does `work` with a log of this command's own.
    async fn logged<T>(&self, work: impl AsyncFnOnce(&Log, &str) -> Result<T>) -> Result<T> {
        let log = Log::open(&self.state, &self.config.audit, &self.config.limits);
        let (done, sealed) = (work(&log, &Voter::host().name).await, log.seal().await);
        let done = done?;
        sealed?;
        Ok(done)
    }

    /// A mistyped id must not pass for an actor that did nothing.
    async fn known(&self, actor: &str) -> Result<()> {
        if !Reader::open(&self.state).await?.knows(actor).await? {
            bail!(help = "`tollhouse audit show` lists actors.", "the log has no actor {actor:?}");
        }
        Ok(())
    }

    /// Comes before any content is printed.
    async fn record_reading(&self, filter: &Filter) -> Result<()> {
        let recorded = self.logged(async |log, by| Ok(log.append(filter.reading(by)).await?)).await;
        recorded.map(drop).wrap_err("content is shown only once its reading is on record")
    }
}

impl Progress for ProgressBar {
    fn set_total(&self, records: u64) {
        self.set_length(records);
    }

    fn advance(&self, records: u64) {
        self.inc(records);
    }
}

fn progress() -> ProgressBar {
    drawn("{wide_bar} {human_pos}/{human_len} records, {eta} left")
}

/// For work whose extent is not known beforehand.
fn counter() -> ProgressBar {
    drawn("{spinner} {human_pos} records")
}

/// Progress goes to standard error, and only if that is a terminal.
fn drawn(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

fn exit(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
