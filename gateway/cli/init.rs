//! `tollhouse init`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, WrapErr};

use super::output::print;
use crate::config::Config;
use crate::policy;

const TEMPLATE: &str = include_str!("tollhouse.toml");

#[derive(clap::Args)]
pub struct Args {
    /// Also write these packs of rules, such as github,anthropic,pypi
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pack: Vec<String>,
}

/// Never overwrites a file, so it can be run again to add a pack.
pub fn run(file: &Path, args: Args) -> Result<()> {
    let starter = policy::starter_files(&args.pack)?;
    write_new(file, TEMPLATE)?;
    let policies = Config::load(file)?.policies();
    for (name, content) in starter {
        write_new(&policies.join(name), content.as_ref())?;
    }
    print(format_args!(
        "\nNothing is permitted until a rule in {}/ says so. Next:\n  \
         tollhouse serve\n  tollhouse token --agent NAME",
        shown(&policies).display()
    ));
    Ok(())
}

fn write_new(path: &Path, content: &str) -> Result<()> {
    if path.exists() {
        print(format_args!("kept   {}", shown(path).display()));
        return Ok(());
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(folder)
        .and_then(|()| fs::File::create_new(path)?.write_all(content.as_bytes()))
        .into_diagnostic()
        .wrap_err_with(|| format!("cannot write {}", path.display()))?;
    print(format_args!("wrote  {}", shown(path).display()));
    Ok(())
}

fn shown(path: &Path) -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(path).to_owned()
}
