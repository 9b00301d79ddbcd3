//! `tollhouse policy check`.

use std::collections::BTreeSet;

use miette::Result;

use super::{Folder, count};
use crate::app::Config;
use crate::base::config::Name;
use crate::base::text;
use crate::cli::output::{json, print};
use crate::keys::State;
use crate::policy::{Problem, Rules, Severity, proof};
use crate::store::people;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    folder: Folder,
    /// Also fail on warnings
    #[arg(long)]
    strict: bool,
    /// Print the Cedar schema, for Cedar's own tools
    #[arg(long, conflicts_with_all = ["strict", "json"])]
    schema: bool,
    /// Print one object for each problem
    #[arg(long)]
    json: bool,
}

pub async fn run(config: &Config, args: Args) -> Result<bool> {
    let rules = args.folder.rules(config)?;
    if args.schema {
        print(rules.schema().trim_end());
        return Ok(true);
    }
    let servers: Vec<_> = config.mcp.keys().map(Name::as_str).collect();
    let mut problems =
        rules.check(&args.folder.path(config), &servers, &approvers(config).await)?;
    match proof::has_solver() {
        true => {
            let mut more = rules.lint()?;
            // Such a rule is often dead for the reason that is already given.
            more.retain(|new| problems.iter().all(|known| known.id != new.id));
            problems.extend(more);
        }
        false => eprintln!(
            "tollhouse: dead and shadowed rules were not looked for, since that needs the solver cvc5. {}",
            proof::HOW_TO_INSTALL
        ),
    }
    if let Some(ceiling) = config.ceiling()
        && let Err(error) = rules.check_within(&Rules::load(config.snapshot(&ceiling)?)?)
    {
        let message = error.to_string().lines().next().unwrap_or_default().into();
        let remedy = error.help().map(|help| help.to_string()).unwrap_or_default();
        problems.push(Problem { id: "ceiling".into(), severity: Severity::Error, message, remedy });
    }
    let errors = problems.iter().filter(|problem| problem.severity == Severity::Error).count();
    if args.json {
        problems.iter().try_for_each(json)?;
    } else {
        for Problem { id, severity, message, remedy } in &problems {
            let severity = if *severity == Severity::Error { "error" } else { "warning" };
            print(text::line(&format!("{id}: {severity}: {message}")));
            print(text::line(&format!("  {remedy}")));
        }
        let warnings = count(problems.len() - errors, "warning");
        let errors = count(errors, "error");
        print(format_args!("Checked {}: {errors}, {warnings}.", count(rules.count(), "rule")));
    }
    Ok(errors == 0 && (problems.is_empty() || !args.strict))
}

/// The groups that somebody is in. With no store, as in CI, that is only the terminal's.
async fn approvers(config: &Config) -> BTreeSet<String> {
    let people = async {
        let state = State::existing(&config.store()).await.ok()?;
        people::all(&mut *state.store.connection().await.ok()?).await.ok()
    };
    let groups = people.await.into_iter().flatten().flat_map(|person| person.groups);
    groups.chain(["approvers".to_owned()]).collect()
}
