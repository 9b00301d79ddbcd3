//! One call in full, by any of its records, and its request and reply as they were sent.

use askama::Template;
use axum::extract::{Path, State};

use super::parts;
use crate::audit::{Damage, Filter, Reader, Stored};
use crate::base::{heavy, text};
use crate::console::call_view::CallView;
use crate::console::hold::{MAX_RAW_CHARS, as_download};
use crate::console::page::{Layout, Page, Problem, render};
use crate::console::reading::{self, Turn};
use crate::console::session::{Auditor, SignedIn};
use crate::console::{App, show};
use crate::model::{Content, Event, RecordId, Verdict};
use crate::present::sections;
use crate::present::story::{Depth, Entry, Erasure, Group, Narrator, Place};

#[derive(Template)]
#[template(path = "audit_record.html")]
struct RecordPage {
    layout: Layout,
    entry: Entry,
    damage: Damage,
    erasure: Option<Erasure>,
    /// The call as an approver is shown it.
    call_view: Option<CallView>,
    /// The name and the record of each thing that has a raw view.
    raw: Vec<(&'static str, RecordId)>,
    /// Where the run's story goes on from it.
    place: Place,
    leaves: String,
    /// It was denied for lack of a permit, and one can be drafted from it.
    lacks_permit: bool,
}

#[derive(Template)]
#[template(path = "audit_raw.html")]
struct RawPage<'a> {
    layout: Layout,
    id: &'a str,
    text: &'a str,
}

/// Records the reading too.
async fn open(
    app: &App,
    user: &SignedIn<Auditor>,
    id: &str,
) -> Result<(Stored, Reader, Turn), Problem> {
    let id: RecordId = id.parse().map_err(Problem::not_found)?;
    let (mut reader, turn) = reading::counted(app).await?;
    let mut damage = Damage::default();
    let Some(stored) = damage.tolerate(reader.record(&id).await)? else {
        let why = damage.0.pop().unwrap_or("the log has no such record".into());
        return Err(Problem::not_found(show::sentence(&why)));
    };
    let actor = stored.record.subject.as_ref().map(|subject| subject.actor.clone());
    reading::record(app, &user.person, &Filter { actor, ..Filter::default() }).await?;
    Ok((stored, reader, turn))
}

pub async fn page(State(app): State<App>, user: SignedIn<Auditor>, Path(id): Path<String>) -> Page {
    let (stored, mut reader, _turn) = open(&app, &user, &id).await?;
    let mut narrator = Narrator::new(Depth::Whole);
    let group = Group::around(&mut reader, stored.clone(), true).await.map(Some);
    let group = narrator.damage.tolerate(group)?.unwrap_or(Group::alone(stored));
    let entry = narrator.entry(&mut reader, &group).await?;
    let call_view = match narrator.damage.tolerate(reader.content(&group.first).await)? {
        // A prompt's turns leave out ids, signatures and images, in which anything could be sent.
        Some(Content::Call { call, .. }) => {
            Some(heavy::off_worker(call.weight(), || CallView::of(&call)))
        }
        _ => None,
    };
    let raw = group.stored().filter(|it| it.has_content()).filter_map(|it| match it.record.event {
        Event::Decision(_) if it.record.id == entry.id => Some(("Raw request", entry.id.clone())),
        Event::Outcome { .. } => Some(("Raw reply", it.record.id.clone())),
        _ => None,
    });
    let erasure = match entry.actor.as_ref().filter(|_| group.first.erased) {
        Some(actor) => Erasure::of(&mut reader, actor).await?,
        None => None,
    };
    render(&RecordPage {
        layout: user.layout(format!("Record {id}")),
        raw: raw.collect(),
        lacks_permit: group.first.has_content()
            && group.first.record.event.decided().is_some_and(|it| {
                it.verdict == Verdict::Deny && it.rules.is_empty() && !it.is_routine()
            }),
        entry,
        damage: narrator.damage,
        erasure,
        call_view,
        place: Place::just_before(group.first.sort_key()),
        leaves: serde_json::to_string_pretty(&Vec::from_iter(group.records())).unwrap_or_default(),
    })
}

async fn raw_text(app: &App, user: &SignedIn<Auditor>, id: &str) -> Result<String, Problem> {
    let (stored, mut reader, _turn) = open(app, user, id).await?;
    let content = reader.content(&stored).await?;
    let text = content.and_then(|it| heavy::off_worker(it.weight(), || sections::raw(&it)));
    text.ok_or_else(|| Problem::not_found("This record has no request or reply, or it was erased."))
}

pub async fn raw_page(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Path(id): Path<String>,
) -> Page {
    let whole = raw_text(&app, &user, &id).await?;
    render(&RawPage {
        layout: user.layout("As it was sent"),
        id: &id,
        text: &text::shorten(&whole, MAX_RAW_CHARS),
    })
}

pub async fn download(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Path(id): Path<String>,
) -> Page {
    Ok(as_download(&id, &raw_text(&app, &user, &id).await?))
}
