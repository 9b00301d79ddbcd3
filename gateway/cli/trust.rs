//! `tollhouse trust`.

use std::path::Path;

use miette::{IntoDiagnostic, Result, WrapErr};

use super::output::print;
use crate::base::text;
use crate::workspace::{kept, trust};

#[derive(clap::Args)]
pub struct Args {
    /// In place of the config: put back the protected files that were taken from this run's folders
    #[arg(long, value_name = "ID")]
    actor: Option<String>,
}

pub fn run(config: &Path, args: Args) -> Result<()> {
    if let Some(actor) = args.actor {
        return restore(&actor);
    }
    let path = std::path::absolute(config).into_diagnostic()?;
    let read = std::fs::read_to_string(&path).into_diagnostic();
    let content = read.wrap_err_with(|| format!("cannot read {}", path.display()))?;
    trust::grant(&path, &content).into_diagnostic().wrap_err("cannot note that")?;
    print(text::line(&format!("{} is trusted as it now stands.", path.display())));
    Ok(())
}

fn restore(actor: &str) -> Result<()> {
    let results = kept::restore(actor).into_diagnostic();
    let results = results.wrap_err_with(|| format!("cannot find what was kept from {actor}"))?;
    for (path, result) in &results {
        print(text::line(&match result {
            Ok(()) => format!("Put in place: {}", path.display()),
            Err(error) => format!("Not put in place: {}: {error}", path.display()),
        }));
    }
    miette::ensure!(results.iter().all(|(_, result)| result.is_ok()), "some files are still kept");
    Ok(())
}
