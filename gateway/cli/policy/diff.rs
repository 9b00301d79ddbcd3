//! `tollhouse policy diff`.

use std::collections::BTreeSet;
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

/// A revision comes with the config of its time.
fn load(config: &Config, name: Option<&str>) -> Result<(Rules, Option<Config>)> {
    let in_folder = |folder: &Path| Ok((config.snapshot(folder)?, None));
    let read = match name {
        None => in_folder(&config.policies()),
        Some(folder) if Path::new(folder).is_dir() => in_folder(Path::new(folder)),
        Some(revision) => revision::snapshot(config, revision),
    };
    let loaded = read.and_then(|(snapshot, then)| Ok((Rules::load(snapshot)?, then)));
    loaded.wrap_err_with(|| {
        format!("cannot load the rules of {}", name.unwrap_or("the policies folder"))
    })
}

/// Changes of the config that bear on access, and that no proof covers.
fn uncompared(old: &Config, new: &Config) -> Vec<String> {
    let memberships = |config: &Config| {
        let agents = config.agent_groups().0.into_iter();
        BTreeSet::from_iter(agents.flat_map(|(agent, groups)| {
            groups.into_iter().map(move |group| (agent.clone(), group))
        }))
    };
    let (before, after) = (memberships(old), memberships(new));
    let joined = after
        .difference(&before)
        .map(|(agent, group)| format!("The agent {agent} joins the group {group}."));
    let left = before
        .difference(&after)
        .map(|(agent, group)| format!("The agent {agent} leaves the group {group}."));
    let ceiling = old.ceiling().is_some() && old.ceiling() != new.ceiling();
    joined
        .chain(left)
        .chain(ceiling.then(|| "The config's ceiling is another, or is gone.".into()))
        .collect()
}

pub fn run(config: &Path, Args { old, new, format }: &Args) -> Result<Answer> {
    let config = &config_or_defaults(config)?;
    let ((old, then), (new, now)) = (load(config, Some(old))?, load(config, new.as_deref())?);
    let uncompared = uncompared(then.as_ref().unwrap_or(config), now.as_ref().unwrap_or(config));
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
    uncompared.iter().for_each(|change| format.note(change));
    let answer = match Answer::of(&wider) {
        Answer::Within if !uncompared.is_empty() => Answer::CannotTell,
        answer => answer,
    };
    if !redefined.is_empty() || !uncompared.is_empty() {
        format.say("");
    }
    format.say(&match (answer, Answer::of(&narrower)) {
        (Answer::Within, Answer::Within) => "The rules decide every call as before.".into(),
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
