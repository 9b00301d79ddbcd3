//! `tollhouse replay`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use miette::{Result, bail};

use super::{Deployment, counter, exit_code, play};
use crate::audit::{Filter, Reader};
use crate::base::text::{self, word};
use crate::cli::output::{self, OutputFormat, print};
use crate::policy::Rules;
use crate::replay::{Finding, Replay};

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
    /// Answer an agent's calls from the actor's recorded run, and contact no upstream
    #[arg(long, requires = "actor", conflicts_with_all = ["all", "policies", "json"])]
    serve: bool,
    /// Where --serve listens for the agent
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0", requires = "serve")]
    listen: SocketAddr,
    /// Print one object for each call that differs
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filter: Filter,
}

pub async fn run(deployment: Deployment, args: Args) -> Result<ExitCode> {
    if let Some(actor) = &args.filter.actor {
        deployment.require_actor(actor).await?;
        if args.serve {
            return play::run(deployment, actor, args.listen).await;
        }
    }
    let compile = |folder: &PathBuf| Rules::load(deployment.config.snapshot(folder)?);
    let candidate = args.policies.as_ref().map(compile).transpose()?.map(Arc::new);
    let mut reader = Reader::consistent(&deployment.state).await?;
    let progress = counter();
    let mut replay = Replay::new(args.filter.clone(), candidate);
    let mut reading_recorded = args.filter.text.is_some();
    if reading_recorded {
        deployment.record_reading(&args.filter).await?;
    }
    while !replay.is_done() {
        let finding = replay.step(&mut reader).await?;
        progress.set_position(replay.tally.total());
        let Some(finding) = finding else { continue };
        if !std::mem::replace(&mut reading_recorded, true) {
            deployment.record_reading(&args.filter).await?;
        }
        progress.suspend(|| show(&finding, OutputFormat::from_flag(args.json)))?;
    }
    progress.finish_and_clear();
    // A mistyped name or date must not pass for a check that found nothing wrong.
    let is_narrowed = args.filter != Filter::default() || args.policies.is_some();
    if is_narrowed && replay.tally.total() == replay.tally.erased {
        bail!(
            help = "`tollhouse audit show` with the same filters lists what there is.",
            "nothing was replayed: no decision with content matches. {}",
            replay.tally
        );
    }
    match args.json {
        true => eprintln!("{}", replay.tally),
        false => print(replay.tally),
    }
    Ok(exit_code(replay.tally.changed + replay.tally.unread == 0))
}

fn show(finding: &Finding, format: OutputFormat) -> Result<()> {
    if format == OutputFormat::Json {
        return output::json(finding);
    }
    let Finding { id, time, actor, call, was, now, rules, reason, other_approvers, due_to_upgrade } =
        finding;
    let was = word(was);
    let mut now = now.map_or("unknown".into(), word);
    now.extend(other_approvers.iter().map(|people| format!(" for {people}")));
    let why = if rules.is_empty() { reason.clone() } else { rules.join(", ") };
    let label = if *due_to_upgrade { "  [due to an upgrade]" } else { "" };
    print(text::line(&format!("{time:.3}  {id}  {actor}  {was} -> {now}  {call}  ({why}){label}")));
    Ok(())
}
