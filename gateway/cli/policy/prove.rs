//! `tollhouse policy prove`.

use std::path::{Path, PathBuf};

use miette::{Result, WrapErr, miette};

use super::report::{Answer, Format};
use super::{Folder, config_or_defaults};
use crate::policy::Rules;
use crate::policy::proof::Direction;

#[derive(clap::Args)]
pub struct Args {
    /// The folder of rules to stay within [default: the config's `ceiling`]
    #[arg(long, value_name = "CEILING")]
    within: Option<PathBuf>,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    format: Format,
}

pub fn run(config: &Path, args: &Args) -> Result<Answer> {
    let config = &config_or_defaults(config)?;
    let ceiling = args.within.clone().or(config.ceiling());
    let help = "Name its folder with --within, or as `ceiling` in the config.";
    let ceiling = ceiling.ok_or_else(|| miette!(help = help, "there is no ceiling"))?;
    let ceiling =
        config.snapshot(&ceiling).and_then(Rules::load).wrap_err("the ceiling does not load")?;
    let comparison = args.folder.rules(config)?.beyond_ceiling(&ceiling)?;
    args.format.show(&comparison, Direction::BeyondCeiling)?;
    let answer = Answer::of(&comparison);
    args.format.say(match answer {
        Answer::Within => "Proved: the rules stay within the ceiling.",
        Answer::Wider => "The rules go beyond the ceiling.",
        Answer::CannotTell => "It cannot be told whether the rules stay within the ceiling.",
    });
    Ok(answer)
}
