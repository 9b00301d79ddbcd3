//! `tollhouse policy learn`.

use std::path::PathBuf;

use miette::{Result, miette};

use super::{Folder, check_empty, count, reader, simulator, write_files};
use crate::app::Config;
use crate::audit::{Filter, Search};
use crate::cli::output::print;
use crate::keys::State;
use crate::model::{Content, Disposition, Verdict};
use crate::policy::author::{Draft, Learner};
use crate::present::sections;

#[derive(clap::Args)]
pub struct Args {
    /// The run to learn from (repeatable)
    #[arg(long = "actor", value_name = "ID", required = true)]
    actors: Vec<String>,
    /// A new folder for the draft. The policies folder's `shadow` runs it beside the live rules
    #[arg(long, value_name = "DIR", default_value = "learned")]
    out: PathBuf,
    /// Leave out the calls that were denied for lack of a permit
    #[arg(long)]
    allowed_only: bool,
    #[command(flatten)]
    folder: Folder,
}

pub async fn run(config: &Config, args: Args) -> Result<()> {
    let rules = args.folder.rules(config)?;
    let out = &args.out;
    check_empty(out)?;
    let mut reader = reader(config, &State::existing(&config.store()).await?, &args.actors).await?;
    let mut learner = Learner::default();
    for id in &args.actors {
        let mut search = Search::new(
            Filter { kind: Some("decision".into()), ..Filter::actor(id) },
            sections::mentions,
        );
        while let Some(stored) = search.next(&mut reader).await? {
            let Some(decided) = stored.record.event.decided() else { continue };
            let denied = decided.verdict == Verdict::Deny;
            // What a forbid denied, or a person did not approve, was not meant to run.
            let wanted = decided.disposition == Disposition::Forwarded
                || (denied && !args.allowed_only && decided.rules.is_empty());
            if wanted
                && let Some(Content::Call { actor, call, history, .. }) =
                    reader.content(&stored).await?
            {
                learner.add(&rules, &actor, &call, &history, stored.record.time);
            }
        }
    }
    if learner.is_empty() {
        let help = "`tollhouse audit show` lists the actors and their calls.";
        return Err(miette!(help = help, "{} made no call to learn from", args.actors.join(", ")));
    }
    let draft = learner.draft(&rules, &simulator(config)?)?;
    // A candidate in the shadow folder shares the live pins, lists and effects.
    let shadow = std::path::absolute(args.folder.path(config).join("shadow")).ok();
    let is_shadow = std::path::absolute(out).ok() == shadow;
    write_files(out, draft.files.iter().filter(|(path, _)| !is_shadow || Draft::is_learned(path)))?;
    print(format_args!(
        "Wrote {}, and their tests, to {}.",
        count(draft.permits, "permit"),
        out.display()
    ));
    if draft.unreviewed > 0 {
        let permits = count(draft.unreviewed, "permit");
        print(format_args!("Marked REVIEW, for calls that were denied: {permits}."));
    }
    Ok(())
}
