//! `tollhouse audit verify`, `key` and `checkpoint`.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use miette::{IntoDiagnostic, Result, WrapErr};

use super::{Deployment, exit_code, progress};
use crate::audit::{self, PublicKey, Reader, Report, bundle, rotation, sinks};
use crate::base::text;
use crate::cli::output::{self, print};

#[derive(clap::Args)]
pub struct Args {
    /// Check a bundle from `audit export`, which needs no config and no store
    #[arg(requires = "key", conflicts_with = "checkpoints")]
    bundle: Option<PathBuf>,
    /// The gateway's public key, as `audit key` prints it
    #[arg(long, requires = "bundle")]
    key: Option<PublicKey>,
    /// Checkpoints that were kept elsewhere, which show a removed tail or log (repeatable)
    #[arg(long = "checkpoint", value_name = "FILE")]
    checkpoints: Vec<PathBuf>,
    /// Print the result as one object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct KeyArgs {
    /// Make a new key first. Old checkpoints still verify
    #[arg(long)]
    rotate: bool,
    /// Print every key that has signed, oldest first
    #[arg(long)]
    all: bool,
}

pub async fn run(config: &Path, args: Args) -> Result<ExitCode> {
    let (what, report) = match (&args.bundle, args.key) {
        (Some(path), Some(key)) => {
            let file = File::open(path).into_diagnostic();
            let file = file.wrap_err_with(|| format!("cannot read {}", path.display()))?;
            let (actor, report) = bundle::verify(BufReader::new(file), &[key])?;
            (format!(" of actor {}", text::line(&actor)), report)
        }
        _ => (String::new(), in_store(&Deployment::open(config).await?, &args.checkpoints).await?),
    };
    match args.json {
        true => output::json(&report)?,
        false => describe(&report, &what),
    }
    Ok(exit_code(report.findings == 0))
}

async fn in_store(deployment: &Deployment, files: &[PathBuf]) -> Result<Report> {
    // The files come first: a checkpoint exported after the store was read would be ahead of it.
    let mut reader = Reader::open(&deployment.state).await?;
    let mut exported = Vec::new();
    for file in files {
        exported.extend(sinks::read(file, &mut reader).await?);
    }
    Ok(audit::verify(&mut Reader::consistent(&deployment.state).await?, exported, &progress())
        .await?)
}

fn describe(report: &Report, whose: &str) {
    let Report { logs, unsealed, records, erased, removed, checkpoints, damage, findings } = report;
    for damage in damage {
        print(format_args!("DAMAGED  {}", text::line(damage)));
    }
    if *findings > 0 {
        return print(format_args!("Verification failed. Damaged places: {findings}."));
    }
    print(format_args!("Verified {records} records{whose} in {logs} logs."));
    let notes = [
        (checkpoints, "Exported checkpoints met"),
        (unsealed, "Logs with no seal, whose gateway is running or crashed"),
        (erased, "Records whose content was erased"),
        (removed, "Records removed by retention"),
    ];
    for (count, what) in notes.into_iter().filter(|(count, _)| **count > 0) {
        print(format_args!("  {what}: {count}"));
    }
}

pub async fn key(deployment: &Deployment, args: KeyArgs) -> Result<()> {
    if args.rotate {
        deployment.with_log(async |log, by| rotation::replace_signing_key(log, by).await).await?;
    }
    let keys = Reader::open(&deployment.state).await?.public_keys().await?;
    if keys.is_empty() {
        miette::bail!("there is no key yet: the first `tollhouse serve` makes it");
    }
    keys.iter().skip(if args.all { 0 } else { keys.len() - 1 }).for_each(print);
    Ok(())
}

pub async fn checkpoint(deployment: &Deployment) -> Result<()> {
    sinks::current(&mut Reader::open(&deployment.state).await?)
        .await?
        .iter()
        .try_for_each(output::json)
}
