//! `tollhouse audit show`.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use miette::Result;

use super::{Deployment, exit_code};
use crate::audit::Cursor;
use crate::audit::{Filter, Reader, Search, Stored, Unread};
use crate::base::text;
use crate::cli::output;
use crate::model::{Content, Event};
use crate::present::sections::{self, ContentSection};
use crate::present::timeline;
use crate::present::turns::{self, Seen};
use crate::store;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Beyond this many, prompts are printed whole again.
const MAX_CONVERSATIONS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// Print one object a line, with its content
    #[arg(long)]
    json: bool,
    /// Print each record's prompts, replies, arguments and rules under it
    #[arg(long, conflicts_with_all = ["json", "no_content"])]
    full: bool,
    /// Read no content, and so leave no record of a reading
    #[arg(long, conflicts_with = "text")]
    no_content: bool,
    /// Keep printing records as they are committed
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    filter: Filter,
}

struct Printer<'a> {
    deployment: &'a Deployment,
    args: &'a Args,
    reader: Reader,
    reading_recorded: bool,
    damaged: bool,
    /// By actor.
    seen: HashMap<String, Seen>,
}

pub async fn run(deployment: &Deployment, args: Args) -> Result<ExitCode> {
    Filter::check_period(args.filter.since, args.filter.until).map_err(miette::Report::msg)?;
    let reader = Reader::open(&deployment.state).await?;
    let mut printer = Printer {
        deployment,
        args: &args,
        reader,
        reading_recorded: false,
        damaged: false,
        seen: HashMap::new(),
    };
    // Even a search that finds nothing tells its reader something about the content.
    if args.filter.text.is_some() {
        printer.record_reading().await?;
    }
    let mut cursor = printer.reader.end().await?;
    let mut search = Search::new(args.filter.clone(), sections::mentions);
    while !search.is_done() {
        let found = search.step(&mut printer.reader).await;
        printer.print(found.map(|found| found.filter(|stored| cursor.has_passed(stored)))).await?;
    }
    if !args.follow {
        return Ok(exit_code(!printer.damaged));
    }
    loop {
        match printer.print_new(&mut cursor).await {
            Err(error) if matches!(error.downcast_ref(), Some(store::Error::Database(_))) => {
                eprintln!("{}", text::line(&format!("trying again, since {error}")));
            }
            printed => printed?,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

impl Printer<'_> {
    /// With a new reader, since the database may have failed over or its keys been replaced.
    async fn print_new(&mut self, cursor: &mut Cursor) -> Result<()> {
        let state = &self.deployment.state;
        let filter = self.args.filter.clone();
        let mut sizes = Reader::open(state).await?;
        let mut unread =
            Unread::new(&mut sizes, filter, sections::mentions, cursor.clone()).await?;
        state.keys.refresh(&state.store).await?;
        self.reader = Reader::open(state).await?;
        while let Some(found) = unread.next(&mut self.reader).await.transpose() {
            self.print(found.map(Some)).await?;
            cursor.clone_from(unread.cursor());
        }
        cursor.clone_from(unread.cursor());
        Ok(())
    }

    /// Of a prompt, only what has not been printed for its actor.
    fn new_passages(&mut self, actor: &str, content: &Content) -> Vec<ContentSection> {
        if !matches!(content, Content::Call { .. } | Content::Outcome(_)) {
            return sections::passages(content);
        }
        if self.seen.len() >= MAX_CONVERSATIONS {
            self.seen.clear();
        }
        let (mut request, reply) = (sections::request(content, true), sections::reply(content));
        // The outcome has all of a body that streamed.
        for start in request.iter_mut().filter(|it| it.label == "start of the request") {
            start.text = text::shorten(&start.text, 1000).into();
        }
        if turns::is_conversation(&request) {
            let repeated = self.seen.entry(actor.into()).or_default().keep_new(&mut request);
            let text = format!("{}, printed above", text::count(repeated, "part"));
            request.extend((repeated > 0).then(|| ContentSection::new("repeated", text)));
        }
        if reply
            .iter()
            .any(|section| ["assistant", "thinking", "tokens"].contains(&&*section.label))
            && let Some(seen) = self.seen.get_mut(actor)
        {
            seen.note_reply(&reply);
        }
        request.into_iter().chain(reply).collect()
    }

    async fn record_reading(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.reading_recorded, true) {
            self.deployment.record_reading(&self.args.filter).await?;
        }
        Ok(())
    }

    /// One damaged record must not hide the rest from whoever is looking into it.
    fn tolerate<T>(&mut self, read: store::Result<Option<T>>) -> Result<Option<T>> {
        if let Err(error @ store::Error::Unreadable(_)) = &read {
            eprintln!("{}", text::line(&error.to_string()));
            self.damaged = true;
            return Ok(None);
        }
        Ok(read?)
    }

    async fn print(&mut self, found: store::Result<Option<Stored>>) -> Result<()> {
        let Some(stored) = self.tolerate(found)? else { return Ok(()) };
        let mut content = None;
        if stored.has_content() && !self.args.no_content {
            self.record_reading().await?;
            let read = self.reader.content(&stored).await;
            content = self.tolerate(read)?;
        }
        if self.args.json {
            return output::json(&stored.shown(content.as_ref()));
        }
        let record = &stored.record;
        let routine = matches!(record.event, Event::Heartbeat { .. } | Event::Sealed);
        if routine && self.args.filter.kind.is_none() {
            return Ok(());
        }
        let (label, line) = timeline::headline(&stored, content.as_ref());
        let actor = record.subject.as_ref().map_or("-", |subject| &subject.actor);
        let time = record.time;
        let id = record.id.to_string();
        output::print(text::line(&format!("{time:.3}  {id:21}  {actor}  {label:9}  {line}")));
        if self.args.full {
            let rules = sections::rule_texts(&mut self.reader, record).await?;
            let passages = content.map(|it| self.new_passages(actor, &it)).unwrap_or_default();
            for ContentSection { label, text, .. } in passages.into_iter().chain(rules) {
                output::print_passage("    ", &label, &text);
            }
        }
        Ok(())
    }
}
