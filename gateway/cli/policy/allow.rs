//! `tollhouse policy allow`.

use std::io::IsTerminal;

use miette::{IntoDiagnostic, Result, miette};

use super::{Folder, read_if_present, recorded_decision, simulator, write_files};
use crate::app::Config;
use crate::base::text;
use crate::cli::output::print;
use crate::model::{Content, Verdict};
use crate::policy::Rules;
use crate::policy::author::{Allowance, Denied};
use crate::policy::proof::{self, Direction};

const POLICY: &str = "allowed.cedar";
const TESTS: &str = "allowed.tests.toml";

#[derive(clap::Args)]
pub struct Args {
    /// The record of the denial, from the refusal, the run's account or `tollhouse audit show`
    record: String,
    /// Leave the ids in its path and the values of its arguments open
    #[arg(long)]
    wide: bool,
    /// Write it without asking
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    folder: Folder,
}

/// Says whether it was written.
pub async fn run(config: &Config, args: &Args) -> Result<bool> {
    let rules = args.folder.rules(config)?;
    let denied = denied(config, &args.record).await?;
    let allowance = rules.allowance(&denied, &simulator(config)?, POLICY, args.wide)?;
    if let Some(ceiling) = config.ceiling() {
        allowance.rules.check_within(&Rules::load(config.snapshot(&ceiling)?)?)?;
    }
    show(&rules, &denied, &allowance)?;
    let folder = args.folder.path(config);
    if !args.yes && !confirms(&format!("Add it to {}?", folder.join(POLICY).display()))? {
        print("Nothing was written.");
        return Ok(false);
    }
    let test = allowance.test.as_ref().map(|test| (TESTS, format!("\n{test}")));
    for (name, added) in [(POLICY, allowance.permits)].into_iter().chain(test) {
        let text = (read_if_present(&folder.join(name))? + &added).trim_start().to_owned();
        write_files(&folder, [(&name.to_owned(), &text)])?;
        print(format_args!("wrote  {}", folder.join(name).display()));
    }
    Ok(true)
}

async fn denied(config: &Config, id: &str) -> Result<Denied> {
    let help = "`tollhouse audit show --verdict deny` lists the denials that a permit may lift.";
    let (mut reader, stored) = recorded_decision(config, id, help).await?;
    let Some(Content::Call { actor, call, history, .. }) = reader.content(&stored).await? else {
        return Err(miette!("the content of {id} was erased"));
    };
    let whole = reader.with_body(&stored, &call).await?;
    let (record, time) = (stored.record.id.to_string(), stored.record.time);
    Ok(Denied { record, actor, call: whole.map_or(call, Into::into), history, time })
}

fn show(present: &Rules, denied: &Denied, allowance: &Allowance) -> Result<()> {
    let indented = |text: &str| {
        text::block(text.trim()).lines().for_each(|line| print(format_args!("    {line}")))
    };
    print(text::line(&format!(
        "The agent {} was denied {}",
        denied.actor.agent,
        text::shorten(&denied.call.headline(), 300)
    )));
    print("\nThis would permit it:\n");
    indented(&allowance.permits);
    print("");
    print(text::line(&match allowance.decision.verdict {
        Verdict::Hold => {
            format!("The call would then be held, by {}.", allowance.decision.rules.join(", "))
        }
        _ => "The call would then run at once.".into(),
    }));
    print("\nThe permit also covers:");
    allowance.left_open.iter().for_each(|what| print(text::line(&format!("  - {what}"))));
    if proof::has_solver() {
        let comparison = allowance.rules.beyond(present)?;
        print("\nAll that changes, for an actor with any labels or none:");
        let changes = comparison.differences.iter().map(|it| it.describe(Direction::NewIsWider));
        let doubts = comparison.doubts.iter().map(|it| it.describe(Direction::NewIsWider));
        changes.chain(doubts).for_each(|line| print(text::line(&format!("  - {line}"))));
    }
    match &allowance.test {
        Some(test) => {
            print("\nIts test:\n");
            indented(test);
        }
        None => print(
            "\nIt has no test, since the rules ask for more of this call than the permit holds.",
        ),
    }
    print("");
    Ok(())
}

fn confirms(question: &str) -> Result<bool> {
    if !std::io::stdin().is_terminal() {
        eprintln!("tollhouse: there is no terminal to ask on, so give --yes to write it");
        return Ok(false);
    }
    eprint!("{} [y/N] ", text::line(question));
    let answer = std::io::stdin().lines().next().transpose().into_diagnostic()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&&*answer.trim().to_ascii_lowercase()))
}
