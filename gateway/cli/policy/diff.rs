//! `tollhouse policy diff`.

use std::path::Path;

use miette::{Result, WrapErr};

use super::report::{Answer, Format};
use super::{config_or_defaults, count, revision};
use crate::app::Config;
use crate::policy::Rules;
use crate::policy::proof::Direction;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tollhouse policy diff origin/main
  tollhouse policy diff origin/main HEAD --markdown
  tollhouse policy diff policies learned")]
pub struct Args {
    /// A folder of rules, or a git revision of the config and its policies folder, or REVISION:FOLDER
    old: String,
    /// The same [default: the config's `policies`]
    new: Option<String>,
    #[command(flatten)]
    format: Format,
}

fn load(config: &Config, name: Option<&str>) -> Result<Rules> {
    let snapshot = match name {
        None => config.snapshot(&config.policies()),
        Some(folder) if Path::new(folder).is_dir() => config.snapshot(Path::new(folder)),
        Some(revision) => revision::snapshot(config, revision),
    };
    let name = name.unwrap_or("the policies folder");
    snapshot.and_then(Rules::load).wrap_err_with(|| format!("cannot load the rules of {name}"))
}

pub fn run(config: &Path, Args { old, new, format }: &Args) -> Result<Answer> {
    let config = &config_or_defaults(config)?;
    let (old, new) = (load(config, Some(old))?, load(config, new.as_deref())?);
    let (wider, narrower) = rayon::join(|| new.beyond(&old), || old.beyond(&new));
    let (wider, narrower) = (wider?, narrower?);
    format.show(&wider, Direction::NewIsWider)?;
    format.show(&narrower, Direction::OldIsWider)?;
    let redefined = new.tools_redefined_since(&old);
    for tool in &redefined {
        format.note(&format!(
            "The pinned definition of {tool} has changed. Models read it, so review it too."
        ));
    }
    let [more, fewer] = [&wider, &narrower].map(|it| count(it.differences.len(), "way"));
    let answer = Answer::of(&wider);
    if !redefined.is_empty() {
        format.say("");
    }
    format.say(&match (answer, Answer::of(&narrower)) {
        (Answer::Within, Answer::Within) => "Every call is decided as before.".into(),
        (Answer::Within, Answer::Wider) => {
            format!("Nothing is wider. The new rules are narrower in {fewer}.")
        }
        (Answer::Within, Answer::CannotTell) => "Nothing is wider.".into(),
        (Answer::Wider, Answer::Wider) => {
            format!("The new rules are wider in {more}, and narrower in {fewer}.")
        }
        (Answer::Wider, _) => format!("The new rules are wider in {more}."),
        (Answer::CannotTell, _) => "It cannot be told whether the new rules are wider.".into(),
    });
    Ok(answer)
}
