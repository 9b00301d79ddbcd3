//! One actor's run, and one record of it.

use std::collections::HashSet;

use askama::Template;
use axum::extract::{Path, Query, State};

use super::form::Asked;
use super::{Line, reader, record_reading, tolerate};
use crate::audit::{Filter, Reader, Search, Stored};
use crate::base::text;
use crate::console::call_view::CallView;
use crate::console::page::{Frame, Page, Problem, render};
use crate::console::session::{Auditor, Signed};
use crate::console::{App, show};
use crate::model::{Call, Content, Event, McpAction, McpCall, RecordId, Subject};
use crate::present::sections;
use crate::present::sections::{ContentSection, passages};

const PAGE: usize = 60;
/// The most passages, and characters of each, on the timeline and on a record's own page.
const GLIMPSE: (usize, usize) = (12, 1500);
const IN_FULL: (usize, usize) = (400, 100_000);

struct Step {
    line: Line,
    passages: Vec<ContentSection>,
    left_out: usize,
    rules: Vec<ContentSection>,
}

#[derive(Template)]
#[template(path = "audit_actor.html")]
struct Timeline {
    frame: Frame,
    subject: Subject,
    damage: Vec<String>,
    steps: Vec<Step>,
    is_first: bool,
    more: Option<String>,
}

#[derive(Template)]
#[template(path = "audit_record.html")]
struct One {
    frame: Frame,
    step: Step,
    damage: Vec<String>,
    /// The call as an approver is shown it.
    exhibit: Option<CallView>,
    is_vote: bool,
    related: Option<(&'static str, String)>,
    /// The query that starts the actor's timeline at this record.
    here: String,
    leaf: String,
}

impl Step {
    async fn of(
        reader: &mut Reader,
        stored: &Stored,
        content: Option<&Content>,
        mut passages: Vec<ContentSection>,
        (most, longest): (usize, usize),
    ) -> Result<Self, Problem> {
        let left_out = passages.drain(..passages.len().saturating_sub(most)).count();
        for passage in &mut passages {
            passage.label = text::shorten(&passage.label, 80).into_owned();
            passage.text = text::shorten(&passage.text, longest).into_owned();
        }
        let rules = sections::rule_texts(reader, &stored.record).await?;
        Ok(Self { line: Line::of(reader, stored, content).await, passages, left_out, rules })
    }
}

fn call_of(content: Option<&Content>) -> Option<&Call> {
    match content? {
        Content::Call { call, .. } => Some(call),
        _ => None,
    }
}

pub async fn actor(
    State(app): State<App>,
    who: Signed<Auditor>,
    Path(actor): Path<String>,
    Query(asked): Query<Asked>,
) -> Page {
    let filter = Filter::actor(&actor);
    record_reading(&app, &who, &filter).await?;
    let (mut reader, _turn) = reader(&app).await?;
    let mut search =
        Search::new(filter, sections::mentions).after(asked.after().unwrap_or_default());
    let (mut steps, mut damage, mut subject) = (Vec::new(), Vec::new(), None);
    // Handshakes and lists, whose content would bury the rest.
    let mut routine = HashSet::new();
    while !search.is_done() && steps.len() < PAGE {
        let Some(stored) = tolerate(search.step(&mut reader).await, &mut damage)? else { continue };
        let content = tolerate(reader.content(&stored).await, &mut damage)?;
        let (record, content) = (&stored.record, content.as_ref());
        subject = subject.or_else(|| record.subject.clone());
        if let Some(Call::Mcp(McpCall { action: McpAction::Housekeeping, .. })) = call_of(content) {
            routine.insert(record.id.clone());
        }
        let mut shown = match (&record.event, content) {
            (Event::Outcome { call, .. }, _) if routine.contains(call) => continue,
            (Event::Decision(_) | Event::Outcome { .. }, Some(content)) => passages(content),
            _ => Vec::new(),
        };
        shown.retain(|passage| !passage.earlier && !routine.contains(&record.id));
        let mut step = Step::of(&mut reader, &stored, content, shown, GLIMPSE).await?;
        if routine.contains(&record.id) {
            (step.line.label, step.line.tone) = ("routine".into(), "");
        }
        steps.push(step);
    }
    let subject = subject.ok_or_else(|| Problem::not_found("The log has no such records."))?;
    let more = (!search.is_done()).then(|| asked.onward(search.reached()));
    let is_first = asked.after().is_none();
    render(&Timeline { frame: who.frame(actor), subject, damage, steps, is_first, more })
}

pub async fn record(State(app): State<App>, who: Signed<Auditor>, Path(id): Path<String>) -> Page {
    let (mut reader, _turn) = reader(&app).await?;
    let (id, mut damage): (RecordId, _) = (id.parse().map_err(Problem::not_found)?, Vec::new());
    let Some(stored) = tolerate(reader.record(&id).await, &mut damage)? else {
        let why = damage.pop().unwrap_or("the log has no such record".into());
        return Err(Problem::not_found(show::sentence(&why)));
    };
    let record = &stored.record;
    let actor = record.subject.as_ref().map(|subject| subject.actor.clone());
    record_reading(&app, &who, &Filter { actor, ..Filter::default() }).await?;
    let content = tolerate(reader.content(&stored).await, &mut damage)?;
    let mut shown = content.as_ref().map(passages).unwrap_or_default();
    let mut exhibit = call_of(content.as_ref()).map(CallView::of);
    // The exhibit lays out any body but a conversation.
    if exhibit.is_some() && shown.first().is_none_or(|passage| passage.label != "model") {
        shown.clear();
    }
    let related = match &record.event {
        Event::Vote { call, .. } => {
            if let Some(call) = tolerate(reader.record(call).await, &mut damage)? {
                let seen = tolerate(reader.content(&call).await, &mut damage)?;
                exhibit = call_of(seen.as_ref()).map(CallView::of);
            }
            Some(("The call", call.to_string()))
        }
        Event::Outcome { call, .. } => Some(("The call", call.to_string())),
        _ => tolerate(reader.outcome(&stored).await, &mut damage)?
            .map(|outcome| ("Its outcome", outcome.record.id.to_string())),
    };
    let (time, log, seq) = stored.place();
    render(&One {
        frame: who.frame(format!("Record {id}")),
        step: Step::of(&mut reader, &stored, content.as_ref(), shown, IN_FULL).await?,
        damage,
        exhibit,
        is_vote: matches!(record.event, Event::Vote { .. }),
        related,
        here: Asked::default().onward(&(time, log, seq - 1)),
        leaf: serde_json::to_string_pretty(record).unwrap_or_default(),
    })
}
