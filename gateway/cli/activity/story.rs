//! `tollhouse runs ACTOR`.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use miette::{Result, ensure};

use super::runs::states;
use super::source::Source;
use crate::base::text::{count, line, thousands};
use crate::cli::output::{self, print, print_passage};
use crate::model::RecordId;
use crate::present::story::{Entry, EntryKind, Item, PartKind, Story};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[group(id = "StoryArgs")]
#[command(next_help_heading = "For a story")]
pub struct Args {
    /// Also print routine steps, system prompts, rules and diffs, and cut nothing under 100,000 characters
    #[arg(long, requires = "actor")]
    full: bool,
    /// Keep printing steps as they come. One that changes is printed again
    #[arg(long, short, requires = "actor")]
    follow: bool,
}

struct Printer {
    is_full: bool,
    /// The entries of pages that may yet change, as they were printed.
    printed: HashMap<RecordId, Entry>,
    day: String,
}

pub async fn tell(source: &Source, actor: &str, args: &Args, json: bool) -> Result<()> {
    let mut printer = Printer { is_full: args.full, printed: HashMap::new(), day: String::new() };
    // Each page is named by the place that it follows.
    let (mut pages, mut last_page) = (VecDeque::from([String::new()]), String::new());
    let (mut has_head, mut is_damaged) = (false, false);
    loop {
        let version = source.version(actor).await?;
        let mut unsettled = VecDeque::new();
        while let Some(after) = pages.pop_front() {
            let story = source.story(actor, &after, args.full).await?;
            if json {
                output::json(&story)?;
            } else {
                if !std::mem::replace(&mut has_head, true) {
                    print_head(&story);
                }
                story.items().iter().for_each(|item| printer.item(item));
            }
            story.damage.0.iter().for_each(|why| eprintln!("Damaged: {}", line(why)));
            is_damaged |= !story.damage.0.is_empty();
            if let Some(later) = story.later.clone().filter(|_| after == last_page) {
                last_page.clone_from(&later);
                pages.push_back(later);
            }
            if story.later.is_none() || story.entries.iter().any(|entry| entry.is_open) {
                printer
                    .printed
                    .extend(story.entries.into_iter().map(|entry| (entry.id.clone(), entry)));
                unsettled.push_back(after);
            } else {
                story.entries.iter().for_each(|entry| drop(printer.printed.remove(&entry.id)));
            }
        }
        if !args.follow {
            ensure!(
                !is_damaged,
                help = "Run `tollhouse audit verify`.",
                "some of this run's records are damaged"
            );
            return Ok(());
        }
        pages = unsettled;
        while source.version(actor).await? == version {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn print_head(story: &Story) {
    for run in &story.runs {
        let (subject, counts) = (&run.subject, &run.counts);
        let person =
            subject.person.as_ref().map(|it| format!(", acting for {it}")).unwrap_or_default();
        print(line(&format!(
            "{}: a run of {}{person} ({})",
            subject.actor,
            subject.agent,
            states(run)
        )));
        let (calls, tokens) = (count(counts.calls(), "call"), thousands(counts.tokens()));
        print(format_args!(
            "{calls}, {} held, {} denied, {tokens} tokens",
            counts.held, counts.denied
        ));
    }
    story.erasure.iter().for_each(|erasure| print(line(&erasure.to_string())));
    story.is_cut.then(|| print(Story::CUT));
    for task in &story.task {
        print_passage("", &format!("Its task ({})", task.source.label().1), &task.text);
    }
}

impl Printer {
    fn item(&mut self, item: &Item) {
        let indent = if item.is_nested { "    " } else { "" };
        let new =
            Vec::from_iter(item.entries.iter().filter(|it| self.printed.get(&it.id) != Some(it)));
        if item.is_folded && !self.is_full {
            if new.iter().any(|entry| !self.printed.contains_key(&entry.id)) {
                print(format_args!("\n{indent}({})", item.summary()));
            }
            return;
        }
        new.into_iter().for_each(|entry| self.entry(entry, indent));
    }

    fn entry(&mut self, entry: &Entry, indent: &str) {
        let Entry { id, time, label, title, .. } = entry;
        let day = time.strftime("%Y-%m-%d").to_string();
        if day != self.day {
            print(format_args!("\n{day}, in UTC"));
            self.day = day;
        }
        let label =
            if entry.kind == EntryKind::Turn && label == "allowed" { "turn" } else { label };
        let again = if self.printed.contains_key(id) { ", again" } else { "" };
        print("");
        print(line(&format!(
            "{indent}{}  {label}  {title}  [{id}{again}]",
            time.strftime("%H:%M:%S")
        )));
        let indent = format!("{indent}  ");
        for part in &entry.parts {
            let time =
                part.time.map(|time| time.strftime(" (%H:%M:%S)").to_string()).unwrap_or_default();
            match part.kind {
                PartKind::Fact => {
                    print(line(&format!("{indent}{}: {}{time}", part.label, part.text)))
                }
                PartKind::Background if !self.is_full => {
                    print(line(&format!(
                        "{indent}({}: {}, shown by --full)",
                        part.label,
                        part.size()
                    )));
                }
                PartKind::Content | PartKind::Background => {
                    print_passage(&indent, &format!("[{}]", part.label), &part.text)
                }
            }
        }
    }
}
