//! `tollhouse policy test`.

use miette::{Result, miette};
use serde_json::json;

use super::{Folder, count, simulator};
use crate::app::Config;
use crate::base::text;
use crate::cli::output::{json, print};
use crate::policy::author::{TestReport, run_tests};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    folder: Folder,
    /// Also fail if some rule is reached by no case
    #[arg(long)]
    strict: bool,
    /// Print one object for each case, and one for each rule that no case reaches
    #[arg(long)]
    json: bool,
}

pub fn run(config: &Config, args: Args) -> Result<bool> {
    let folder = args.folder.path(config);
    let rules = args.folder.rules(config)?;
    let TestReport { outcomes, unreached } = run_tests(&rules, &simulator(config)?, &folder)?;
    if outcomes.is_empty() {
        let help = "Write some in a file whose name ends in tests.toml: see docs/policy-tools.md.";
        return Err(miette!(help = help, "there are no cases in {}", folder.display()));
    }
    let failed = outcomes.iter().filter(|outcome| !outcome.passed).count();
    if args.json {
        outcomes.iter().try_for_each(json)?;
        unreached.iter().try_for_each(|rule| json(&json!({ "id": rule, "unreached": true })))?;
    } else {
        for outcome in &outcomes {
            if let Some(failure) = &outcome.failure {
                print(text::line(&format!("FAILED {}  {}", outcome.id, outcome.name)));
                print(text::line(&format!("  {failure}")));
            }
        }
        if !unreached.is_empty() {
            print(text::line(&format!("No case reaches: {}", unreached.join(", "))));
        }
        let all = outcomes.len();
        print(format_args!("{}: {} passed, {failed} failed.", count(all, "case"), all - failed));
    }
    Ok(failed == 0 && (unreached.is_empty() || !args.strict))
}
