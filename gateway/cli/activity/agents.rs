//! `tollhouse agents`.

use miette::Result;

use super::runs::{ago, print_runs};
use super::source::Source;
use crate::base::text::{line, thousands};
use crate::cli::output::{self, print, table};
use crate::present::agents::{AgentDetail, AgentView, PermitUse};
use crate::present::figures::Period;

#[derive(clap::Args)]
pub struct Args {
    /// Show this agent
    name: Option<String>,
    /// Count calls and tokens over the last 24 hours, 7 days or 30 days
    #[arg(long, default_value = "day")]
    period: Period,
    /// Print one JSON object a line, with the counts over time
    #[arg(long)]
    json: bool,
}

pub async fn run(source: &Source, Args { name, period, json }: Args) -> Result<()> {
    if let Some(name) = name {
        let detail = source.agent(&name, period).await?;
        if json {
            return output::json(&detail);
        }
        print_detail(&detail, period);
        return Ok(());
    }
    let (mut agents, mut next) = (Vec::new(), Some(0));
    while let Some(skip) = next {
        let page = source.agents(period, skip).await?;
        agents.extend(page.agents);
        next = page.next;
    }
    match json {
        true => return agents.iter().try_for_each(|it| output::json_with_id(&it.known.name, it)),
        false if agents.is_empty() => print("No agent is configured, and none has been seen."),
        false => print_agents(&agents, period),
    }
    Ok(())
}

fn print_agents(agents: &[AgentView], period: Period) {
    let row = |agent: &AgentView| {
        let (known, counts) = (&agent.known, &agent.series.counts);
        [
            format!("{}{}", known.name, if agent.is_frozen { " (frozen)" } else { "" }),
            agent.issuers.join(", "),
            known.latest.map_or("never".into(), ago),
            thousands(known.live),
            thousands(known.runs),
            thousands(counts.calls()),
            thousands(counts.held),
            thousands(counts.denied),
            thousands(counts.tokens()),
            agent.acts_for(),
        ]
    };
    let titles = [
        "AGENT", "ISSUER", "SEEN", "LIVE", "RUNS", "CALLS", "HELD", "DENIED", "TOKENS", "ACTS FOR",
    ];
    table(titles, agents.iter().map(row));
    print(format_args!("Calls and tokens are those of the last {}.", period.label()));
}

fn print_detail(detail: &AgentDetail, period: Period) {
    print_agents(std::slice::from_ref(&detail.agent), period);
    print("");
    for headline in detail.figures.headlines(&detail.agent.series.counts) {
        print(format_args!("{}: {} ({})", headline.name, headline.value, headline.explanation));
    }
    if !detail.groups.is_empty() {
        print(line(&format!(
            "Groups: {}",
            Vec::from_iter(detail.groups.iter().cloned()).join(", ")
        )));
    }
    let reach = detail.reach.iter();
    section(
        ["CAN REACH", "WITH", "CREDENTIALS", "BY THE PERMITS"],
        reach.map(|it| {
            [it.place.clone(), it.actions.clone(), it.credentials.join("; "), it.permits.join(", ")]
        }),
    );
    let used = detail.used.iter().map(|it| [it.name(), thousands(it.calls), ago(it.latest)]);
    section(["HAS USED", "CALLS", "LAST"], used);
    if detail.used_count > detail.used.len() as i64 {
        print(format_args!(
            "Those are the most frequent of {} kinds.",
            thousands(detail.used_count)
        ));
    }
    let in_use = |it: &PermitUse| [it.id.clone(), thousands(it.calls), it.allows.clone()];
    section(["PERMIT IN USE", "CALLS", "ALLOWS"], detail.in_use().into_iter().map(in_use));
    let unused = |it: &PermitUse| [it.id.clone(), it.source.clone(), it.allows.clone()];
    section(["PERMIT NEVER USED", "FILE", "ALLOWS"], detail.unused().into_iter().map(unused));
    if !detail.newest_runs.is_empty() {
        print("");
        print_runs(&detail.newest_runs);
    }
}

fn section<const N: usize>(titles: [&str; N], rows: impl ExactSizeIterator<Item = [String; N]>) {
    let none = (rows.len() == 0)
        .then(|| std::array::from_fn(|at| if at == 0 { "none" } else { "" }.into()));
    print("");
    table(titles, rows.chain(none));
}
