//! `tollhouse replay`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};
use miette::{IntoDiagnostic, Result, bail};

use super::{Site, exit};
use crate::audit::timeline::word;
use crate::audit::{Filter, Finding, Reader, Replay, Search};
use crate::cli::output::{self, print};
use crate::policy::{Rules, Snapshot};
use crate::text;

#[derive(clap::Args)]
#[command(group(
    clap::ArgGroup::new("which").required(true).multiple(true)
        .args(["all", "actor", "agent", "person", "since", "until"])
))]
pub struct Args {
    /// Every recorded decision
    #[arg(long)]
    all: bool,
    /// Decide by the rules in this folder, in place of those that were in force
    #[arg(long, value_name = "DIR")]
    policies: Option<PathBuf>,
    /// Print one object for each call that differs
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filter: Filter,
}

pub async fn run(site: Site, args: Args) -> Result<ExitCode> {
    let compile = |folder: &PathBuf| Rules::compile(Snapshot::read(&site.config, folder)?);
    let candidate = args.policies.as_ref().map(compile).transpose()?.map(Arc::new);
    let mut reader = Reader::still(&site.state).await?;
    if let Some(actor) = &args.filter.actor
        && Search::new(Filter::actor(actor)).next(&mut reader).await?.is_none()
    {
        bail!(help = "`tollhouse audit show` lists actors.", "the log has no actor {actor:?}");
    }
    let style =
        ProgressStyle::with_template("{spinner} {human_pos} decisions").into_diagnostic()?;
    let progress = ProgressBar::no_length().with_style(style);
    let mut replay = Replay::new(args.filter.clone(), candidate);
    let mut reading_recorded = args.filter.text.is_some();
    if reading_recorded {
        site.record_reading(&args.filter).await?;
    }
    while !replay.is_done() {
        let finding = replay.step(&mut reader).await?;
        progress.set_position(replay.tally.total());
        let Some(finding) = finding else { continue };
        if !std::mem::replace(&mut reading_recorded, true) {
            site.record_reading(&args.filter).await?;
        }
        progress.suspend(|| show(&finding, args.json))?;
    }
    progress.finish_and_clear();
    match args.json {
        true => eprintln!("{}", replay.tally),
        false => print(replay.tally),
    }
    Ok(exit(replay.tally.changed + replay.tally.unread == 0))
}

fn show(finding: &Finding, json: bool) -> Result<()> {
    if json {
        return output::json(finding);
    }
    let Finding { id, time, actor, call, was, now, rules, reason } = finding;
    let (was, now) = (word(was), now.map_or("unknown".into(), word));
    let why = if rules.is_empty() { reason.clone() } else { rules.join(", ") };
    print(text::line(&format!("{time:.3}  {id}  {actor}  {was} -> {now}  {call}  ({why})")));
    Ok(())
}
