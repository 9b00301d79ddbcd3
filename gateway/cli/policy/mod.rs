//! `tollhouse policy`.

mod allow;
mod check;
mod contain;
mod diff;
mod explain;
mod import;
mod learn;
mod prove;
mod report;
mod revision;
mod test;
mod unused;
mod upgrade;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use miette::{IntoDiagnostic, Result, ensure, miette};

use crate::app::Config;
use crate::approval::Voter;
use crate::audit::{Filter, Reader, Stored};
use crate::base::files::{replace_file, write_public};
use crate::base::text::count;
use crate::cli::own_log::with_log;
use crate::keys::State;
use crate::model::RecordId;
use crate::policy::Rules;
use crate::policy::author::Simulator;
use crate::secrets::Secrets;
use crate::workspace::trust::CONFIG_NAME;

/// Top-level commands.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Check, test, explain and draft policies
    #[command(subcommand)]
    Policy(PolicyCommand),
}

#[derive(clap::Subcommand)]
pub enum PolicyCommand {
    /// Find mistakes in the policies, checking them against the pins and the config
    Check(check::Args),
    /// Run the cases in the policies folder's tests.toml files
    Test(test::Args),
    /// Say why a recorded or imagined call gets its verdict, or list what an agent can reach
    Explain(Box<explain::Args>),
    /// Draft a least-privilege policy, with tests, from an actor's recorded calls
    Learn(learn::Args),
    /// Draft the narrowest permit for a call that was denied, with its test
    Allow(allow::Args),
    /// Make permits, effects and tests from the description of an API
    #[command(subcommand)]
    Import(import::Format),
    /// Say what a change of the rules newly allows, holds and denies. Exits 1 if anything is wider
    Diff(diff::Args),
    /// Prove that the rules stay within a ceiling. Exits 1 if they do not, and 2 if it cannot tell
    Prove(prove::Args),
    /// List the permits, tools and credentials that no call needed, and draft rules without them
    Unused(unused::Args),
    /// Write today's packs over unedited copies, and show what edited ones lack
    Upgrade(upgrade::Args),
    /// Add the starter's rules that keep private data from going to outsiders
    Contain(contain::Args),
}

#[derive(clap::Args)]
struct Folder {
    /// Use this folder in place of the config's `policies`
    #[arg(long, value_name = "DIR")]
    policies: Option<PathBuf>,
}

impl Folder {
    fn path(&self, config: &Config) -> PathBuf {
        self.policies.clone().unwrap_or_else(|| config.policies())
    }

    fn rules(&self, config: &Config) -> Result<Rules> {
        Rules::load(config.snapshot(&self.path(config))?)
    }
}

pub async fn run(config: &Path, Command::Policy(command): Command) -> Result<ExitCode> {
    let loaded = || Config::load(config);
    let passed = match command {
        PolicyCommand::Check(args) => check::run(&loaded()?, args).await?,
        PolicyCommand::Upgrade(args) => upgrade::run(&loaded()?, &args)?,
        PolicyCommand::Contain(args) => contain::run(&loaded()?, &args).map(|()| true)?,
        PolicyCommand::Test(args) => test::run(&loaded()?, args)?,
        PolicyCommand::Explain(args) => explain::run(&loaded()?, *args).await.map(|()| true)?,
        PolicyCommand::Learn(args) => learn::run(&loaded()?, args).await.map(|()| true)?,
        PolicyCommand::Allow(args) => allow::run(&loaded()?, &args).await?,
        PolicyCommand::Unused(args) => unused::run(&loaded()?, &args).await.map(|()| true)?,
        PolicyCommand::Import(format) => import::run(config, &format).map(|()| true)?,
        PolicyCommand::Diff(args) => return Ok(report::exit_code(diff::run(config, &args))),
        PolicyCommand::Prove(args) => return Ok(report::exit_code(prove::run(config, &args))),
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Two folders can be compared where there is no config.
fn config_or_defaults(file: &Path) -> Result<Config> {
    match file == Path::new(CONFIG_NAME) && !file.exists() {
        true => Config::parse(std::path::absolute(file).into_diagnostic()?, String::new()),
        false => Config::load(file),
    }
}

/// A folder for a draft. It need not exist yet.
fn check_empty(out: &Path) -> Result<()> {
    let is_used = out.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    ensure!(!is_used, help = "Name another with --out.", "{} is not empty", out.display());
    Ok(())
}

/// Each file appears whole, since a running gateway may read it.
fn write_files<'a>(
    folder: &Path,
    files: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Result<()> {
    files.into_iter().try_for_each(|(path, text)| {
        let file = folder.join(path);
        let write = if file.exists() { replace_file } else { write_public };
        std::fs::create_dir_all(file.parent().unwrap_or(folder))
            .and_then(|()| write(&file, text.as_bytes()))
            .map_err(|error| miette!("cannot write {}: {error}", file.display()))
    })
}

/// Empty if there is no such file.
fn read_if_present(file: &Path) -> Result<String> {
    match std::fs::read_to_string(file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(String::new()),
        read => read.map_err(|error| miette!("cannot read {}: {error}", file.display())),
    }
}

/// The decision with this id, once it is on record that it is being read.
async fn recorded_decision(config: &Config, id: &str, help: &str) -> Result<(Reader, Stored)> {
    let record: RecordId = id.trim().parse().map_err(|why| miette!(help = help, "{why}"))?;
    let state = State::existing(&config.store()).await?;
    let stored = Reader::open(&state).await?.record(&record).await?;
    let stored = stored.ok_or_else(|| miette!(help = help, "there is no record {id:?}"))?;
    ensure!(stored.record.event.decided().is_some(), help = help, "{id} is not a policy decision");
    let actor = stored.record.subject.as_ref().map(|subject| subject.actor.clone());
    Ok((reader(config, &state, actor.as_slice()).await?, stored))
}

/// Policies are also tested where the gateway's secrets are not at hand, as in CI.
fn simulator(config: &Config) -> Result<Simulator> {
    let secrets = config.secrets().or_else(|_| {
        eprintln!("tollhouse: the credentials do not load here, so calls are scanned without them");
        Secrets::without_credentials(&config.network())
    });
    Ok(Simulator { groups: config.agent_groups(), packs: config.pack.clone(), secrets: secrets? })
}

/// A reader of the log, once it is on record that these actors' content is being read.
async fn reader(config: &Config, state: &State, actors: &[String]) -> Result<Reader> {
    with_log(config, state, async |log| {
        for actor in actors {
            log.append(Filter::actor(actor).reading(&Voter::host().name)).await?;
        }
        Ok(())
    })
    .await?;
    Ok(Reader::open(state).await?)
}
