//! One actor's run, and one record of it.

use std::collections::HashSet;

use askama::Template;
use axum::extract::{Path, Query, State};

use super::form::FilterForm;
use super::{Line, collect_damage, reader, record_reading};
use crate::audit::{Filter, Reader, Search, Stored};
use crate::base::text;
use crate::console::call_view::CallView;
use crate::console::page::{Layout, Page, Problem, render};
use crate::console::session::{Auditor, SignedIn};
use crate::console::{App, show};
use crate::model::{Call, Content, Event, McpAction, McpCall, RecordId, Subject};
use crate::present::sections;
use crate::present::sections::{ContentSection, passages};

const PAGE: usize = 60;
const TIMELINE_LIMITS: ContentLimits = ContentLimits { sections: 12, chars_each: 1500 };
const RECORD_LIMITS: ContentLimits = ContentLimits { sections: 400, chars_each: 100_000 };

/// How much of a record's content a page shows.
struct ContentLimits {
    sections: usize,
    chars_each: usize,
}

struct Step {
    line: Line,
    sections: Vec<ContentSection>,
    left_out: usize,
    rules: Vec<ContentSection>,
}

#[derive(Template)]
#[template(path = "audit_actor.html")]
struct Timeline {
    layout: Layout,
    subject: Subject,
    damage: Vec<String>,
    steps: Vec<Step>,
    is_first: bool,
    more: Option<String>,
}

#[derive(Template)]
#[template(path = "audit_record.html")]
struct RecordPage {
    layout: Layout,
    step: Step,
    damage: Vec<String>,
    /// The call as an approver is shown it.
    call_view: Option<CallView>,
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
        mut sections: Vec<ContentSection>,
        limits: ContentLimits,
    ) -> Result<Self, Problem> {
        let left_out = sections.drain(..sections.len().saturating_sub(limits.sections)).count();
        for section in &mut sections {
            section.label = text::shorten(&section.label, 80).into_owned();
            section.text = text::shorten(&section.text, limits.chars_each).into_owned();
        }
        let rules = sections::rule_texts(reader, &stored.record).await?;
        Ok(Self { line: Line::of(reader, stored, content).await, sections, left_out, rules })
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
    user: SignedIn<Auditor>,
    Path(actor): Path<String>,
    Query(form): Query<FilterForm>,
) -> Page {
    let filter = Filter::actor(&actor);
    record_reading(&app, &user, &filter).await?;
    let (mut reader, _permit) = reader(&app).await?;
    let mut search =
        Search::new(filter, sections::mentions).after(form.after().unwrap_or_default());
    let mut steps = Vec::new();
    let mut damage = Vec::new();
    let mut subject = None;
    // Handshakes and lists, whose content would bury the rest.
    let mut routine = HashSet::new();
    while !search.is_done() && steps.len() < PAGE {
        let Some(stored) = collect_damage(search.step(&mut reader).await, &mut damage)? else {
            continue;
        };
        let content = collect_damage(reader.content(&stored).await, &mut damage)?;
        let record = &stored.record;
        let content = content.as_ref();
        subject = subject.or_else(|| record.subject.clone());
        if let Some(Call::Mcp(McpCall { action: McpAction::Housekeeping, .. })) = call_of(content) {
            routine.insert(record.id.clone());
        }
        let mut shown = match (&record.event, content) {
            (Event::Outcome { call, .. }, _) if routine.contains(call) => continue,
            (Event::Decision(_) | Event::Outcome { .. }, Some(content)) => passages(content),
            (Event::RunStart | Event::RunEnd(_), Some(content)) => passages(content),
            // The diffs are on the record's own page.
            (Event::Files { .. }, Some(content)) => passages(content).into_iter().take(1).collect(),
            _ => Vec::new(),
        };
        shown.retain(|section| !section.earlier && !routine.contains(&record.id));
        let mut step = Step::of(&mut reader, &stored, content, shown, TIMELINE_LIMITS).await?;
        if routine.contains(&record.id) {
            step.line.label = "routine".into();
            step.line.tone = "";
        }
        steps.push(step);
    }
    let subject = subject.ok_or_else(|| Problem::not_found("The log has no such records."))?;
    let more = (!search.is_done()).then(|| form.query_after(search.reached()));
    let is_first = form.after().is_none();
    render(&Timeline { layout: user.layout(actor), subject, damage, steps, is_first, more })
}

pub async fn record(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Path(id): Path<String>,
) -> Page {
    let (mut reader, _permit) = reader(&app).await?;
    let id: RecordId = id.parse().map_err(Problem::not_found)?;
    let mut damage = Vec::new();
    let Some(stored) = collect_damage(reader.record(&id).await, &mut damage)? else {
        let why = damage.pop().unwrap_or("the log has no such record".into());
        return Err(Problem::not_found(show::sentence(&why)));
    };
    let record = &stored.record;
    let actor = record.subject.as_ref().map(|subject| subject.actor.clone());
    record_reading(&app, &user, &Filter { actor, ..Filter::default() }).await?;
    let content = collect_damage(reader.content(&stored).await, &mut damage)?;
    let mut shown = content.as_ref().map(passages).unwrap_or_default();
    let mut call_view = call_of(content.as_ref()).map(CallView::of);
    // The call view lays out any body but a conversation.
    if call_view.is_some() && shown.first().is_none_or(|section| section.label != "model") {
        shown.clear();
    }
    let related = match &record.event {
        Event::Vote { call, .. } => {
            if let Some(call) = collect_damage(reader.record(call).await, &mut damage)? {
                let seen = collect_damage(reader.content(&call).await, &mut damage)?;
                call_view = call_of(seen.as_ref()).map(CallView::of);
            }
            Some(("The call", call.to_string()))
        }
        Event::Outcome { call, .. } => Some(("The call", call.to_string())),
        _ => collect_damage(reader.outcome(&stored).await, &mut damage)?
            .map(|outcome| ("Its outcome", outcome.record.id.to_string())),
    };
    let (time, log, seq) = stored.sort_key();
    render(&RecordPage {
        layout: user.layout(format!("Record {id}")),
        step: Step::of(&mut reader, &stored, content.as_ref(), shown, RECORD_LIMITS).await?,
        damage,
        call_view,
        is_vote: matches!(record.event, Event::Vote { .. }),
        related,
        here: FilterForm::default().query_after(&(time, log, seq - 1)),
        leaf: serde_json::to_string_pretty(record).unwrap_or_default(),
    })
}
