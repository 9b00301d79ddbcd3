//! `tollhouse policy unused`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use miette::{Result, ensure, miette};
use serde_json::json;

use super::{Folder, check_empty, count, simulator, write_files};
use crate::app::Config;
use crate::approval::Voter;
use crate::audit::{Filter, Reader, Search};
use crate::base::text;
use crate::cli::output::{json, print, table};
use crate::cli::own_log::with_log;
use crate::keys::State;
use crate::model::{Content, Verdict};
use crate::policy::Rules;
use crate::policy::author::{Needs, run_tests};
use crate::policy::reach::Resource;
use crate::present::agents::CredentialUse;

#[derive(clap::Args)]
pub struct Args {
    /// From a while ago, a day in UTC (2026-11-01) or an instant
    #[arg(long, value_name = "WHEN", default_value = "30d", value_parser = Filter::since)]
    since: Timestamp,
    /// Draft the rules without them in this new folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one object for each
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folder: Folder,
}

/// How many calls were looked at, and when the first was made.
type Seen = (u64, Option<Timestamp>);

pub async fn run(config: &Config, args: &Args) -> Result<()> {
    let rules = args.folder.rules(config)?;
    if let Some(out) = &args.out {
        check_empty(out)?;
        let [out, live] =
            [out, &args.folder.path(config)].map(|it| std::path::absolute(it).unwrap_or_default());
        ensure!(
            !out.starts_with(&live) || out == live.join("shadow"),
            help = "Name one beside it.",
            "a draft in the policies folder would be in force"
        );
    }
    let (needs, (calls, first)) = needs(config, &rules, args.since).await?;
    let help = "Everything would count as unused. Give an earlier --since.";
    let first = first.ok_or_else(|| {
        miette!(help = help, "no call was allowed or held since {:.0}", args.since)
    })?;

    let mut rows = Vec::from_iter(
        needs.unused_permits().into_iter().map(|(id, place)| ["permit".into(), id.into(), place]),
    );
    rows.extend(needs.unused_tools().into_iter().map(|id| ["tool".into(), id, String::new()]));
    let credentials = config.inventory().credentials;
    let is_used = |one: &CredentialUse| {
        let is_same =
            |it: &&CredentialUse| it.place == one.place || it.host.is_some() && it.host == one.host;
        credentials
            .iter()
            .filter(is_same)
            .any(|it| needs.has_reached(&it.place, one.agents.as_deref()))
    };
    let is_first_listing =
        |it: &&CredentialUse| it.host.is_none() || matches!(it.place, Resource::Host(_));
    let unused = credentials.iter().filter(is_first_listing).filter(|it| !is_used(it));
    rows.extend(
        unused.map(|it| ["credential".into(), it.description.clone(), it.place.to_string()]),
    );
    if args.json {
        rows.iter().try_for_each(|[kind, id, place]| {
            json(&json!({ "id": id, "kind": kind, "where": place }))
        })?;
    } else if !rows.is_empty() {
        table(["UNUSED", "NAME", "WHERE"], rows.iter().cloned());
        print("");
    }
    eprintln!(
        "Looked at {} that were allowed or held, the first at {first:.0}. {} unused.",
        count(calls, "call"),
        if rows.is_empty() {
            "Nothing was".into()
        } else {
            format!("{} went", count(rows.len(), "thing"))
        },
    );
    let Some(out) = &args.out else {
        (!rows.is_empty())
            .then(|| eprintln!("`--out DIR` drafts the rules without those permits and tools."));
        return Ok(());
    };
    let folder = args.folder.path(config);
    let mut draft = needs.draft(&folder)?;
    write_files(out, &draft)?;
    let simulator = simulator(config)?;
    let failing = |rules: &Rules, folder: &Path| -> Result<BTreeSet<String>> {
        Ok(run_tests(rules, &simulator, folder)?
            .outcomes
            .into_iter()
            .filter(|it| !it.passed)
            .map(|it| it.id)
            .collect())
    };
    let of_removed =
        &failing(&Rules::load(config.snapshot(out)?)?, out)? - &failing(&rules, &folder)?;
    draft.iter_mut().for_each(|(path, text)| *text = without_cases(path, text, &of_removed));
    write_files(out, &draft)?;
    let [folder, out] = [&folder, out].map(|it| text::line(&it.display().to_string()).into_owned());
    eprintln!("Wrote {out}. `tollhouse policy diff {folder} {out}` shows what it denies.");
    Ok(())
}

/// `ids` are as in `tests.toml:12`.
fn without_cases(path: &str, text: &str, ids: &BTreeSet<String>) -> String {
    let mut is_kept = true;
    let lines = text.split_inclusive('\n').zip(1..).filter(|(line, number)| {
        if line.trim_start().starts_with("[[case]]") {
            is_kept = !ids.contains(&format!("{path}:{number}"));
        }
        is_kept
    });
    lines.map(|(line, _)| line).collect()
}

async fn needs<'a>(
    config: &Config,
    rules: &'a Rules,
    since: Timestamp,
) -> Result<(Needs<'a>, Seen)> {
    let state = State::existing(&config.store()).await?;
    let filter = Filter { since: Some(since), kind: Some("decision".into()), ..Filter::default() };
    // Calls whose permits have changed since are read, to be decided again.
    with_log(config, &state, async |log| {
        Ok(log.append(filter.reading(&Voter::host().name)).await.map(drop)?)
    })
    .await?;
    let (mut reader, mut search) = (Reader::open(&state).await?, Search::new(filter, |_, _| false));
    let (mut needs, mut calls, mut first) = (Needs::new(rules), 0, None);
    while let Some(stored) = search.next(&mut reader).await? {
        let record = &stored.record;
        let decided =
            record.event.decided().filter(|it| it.verdict != Verdict::Deny && !it.is_routine());
        let (Some(decided), Some(subject)) = (decided, &record.subject) else { continue };
        calls += 1;
        first.get_or_insert(record.time);
        if needs.add_record(&subject.agent, decided, &*reader.rules(&decided.snapshot).await?) {
            continue;
        }
        match reader.content(&stored).await? {
            Some(Content::Call { actor, call, history, .. }) if !call.is_streamed() => {
                needs.add_call(&actor, &call, &history, record.time);
            }
            _ => needs.add_unknown(decided),
        }
    }
    Ok((needs, (calls, first)))
}
