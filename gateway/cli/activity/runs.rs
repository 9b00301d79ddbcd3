//! `tollhouse runs`.

use jiff::Timestamp;
use miette::Result;

use super::source::Source;
use super::story;
use crate::base::text::thousands;
use crate::cli::output::{self, print, table};
use crate::present::hold::span;
use crate::present::runs::{RunQuery, RunView};
use crate::store::activity::runs::{Run, RunState};

#[derive(clap::Args)]
pub struct Args {
    /// Tell this run's story
    #[arg(conflicts_with = "ListArgs")]
    actor: Option<String>,
    /// Print one JSON object a line: a run, or a page of the story
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    story: story::Args,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For the list")]
struct ListArgs {
    /// The runs of this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The runs on this person's behalf
    #[arg(long, value_name = "NAME")]
    person: Option<String>,
    /// Active since a day in UTC (2026-11-01), an instant or a while ago (2h)
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Begun by the end of a day, an instant or a while ago
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// The runs in this state
    #[arg(long, ignore_case = true)]
    state: Option<RunState>,
    /// How many to list, the last to begin first
    #[arg(long, value_name = "COUNT", default_value = "50")]
    limit: std::num::NonZeroUsize,
}

pub async fn run(source: &Source, args: Args) -> Result<()> {
    if let Some(actor) = &args.actor {
        return story::tell(source, actor, &args.story, args.json).await;
    }
    let ListArgs { agent, person, since, until, state, limit } = args.list;
    let [agent, person, since, until, state] =
        [agent, person, since, until, state.map(|it| it.to_string())]
            .map(Option::unwrap_or_default);
    let mut query = RunQuery { agent, person, since, until, state, ..RunQuery::default() };
    let (mut runs, limit) = (Vec::new(), limit.get());
    let has_more = loop {
        let page = source.runs(&query).await?;
        runs.extend(page.runs);
        match page.older {
            Some(older) if runs.len() < limit => query.before = older,
            older => break older.is_some() || runs.len() > limit,
        }
    };
    runs.truncate(limit);
    match args.json {
        true => runs.iter().try_for_each(|it| output::json_with_id(&it.run.subject.actor, it))?,
        false if runs.is_empty() => print("No run matches."),
        false => print_runs(&runs),
    }
    if has_more {
        eprintln!("There are older runs. --limit lists more.");
    }
    Ok(())
}

pub fn ago(time: Timestamp) -> String {
    format!("{} ago", span(Timestamp::now().duration_since(time).as_secs().max(0)))
}

pub fn states(run: &Run) -> String {
    Vec::from_iter(run.states.iter().map(RunState::to_string)).join(", ")
}

pub fn print_runs(runs: &[RunView]) {
    let row = |RunView { run, task }: &RunView| {
        let task = task.as_ref().map(|task| format!("[{}] {}", task.source.label().1, task.line()));
        [
            run.subject.actor.clone(),
            run.subject.agent.clone(),
            run.subject.person.clone().unwrap_or_default(),
            format!("{:.0}", run.began),
            states(run),
            thousands(run.counts.calls()),
            thousands(run.counts.held),
            thousands(run.counts.denied),
            task.unwrap_or_default(),
        ]
    };
    table(
        ["RUN", "AGENT", "FOR", "BEGAN", "STATE", "CALLS", "HELD", "DENIED", "TASK"],
        runs.iter().map(row),
    );
}
