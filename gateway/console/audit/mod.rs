//! The auditor's pages. Each view that reads content is recorded before it reads.

mod form;
mod replay;
mod search;
mod timeline;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use jiff::Timestamp;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::App;
use super::page::Problem;
use super::session::{Auditor, SignedIn};
use crate::audit::{Filter, Reader, Stored};
use crate::model::{Content, Decided, Event};
use crate::present::timeline::headline;
use crate::store;

/// A reader holds one of the few connections that calls are recorded through.
static READERS: Semaphore = Semaphore::const_new(3);

pub fn routes() -> Router<App> {
    Router::new()
        .route("/audit", get(search::page))
        .route("/audit/actors/{actor}", get(timeline::actor))
        .route("/audit/records/{id}", get(timeline::record))
        .route("/audit/replay", get(replay::form).post(replay::run))
}

/// A record in one line.
struct Line {
    id: String,
    time: Timestamp,
    actor: Option<String>,
    label: String,
    tone: &'static str,
    text: String,
}

impl Line {
    async fn of(reader: &mut Reader, stored: &Stored, content: Option<&Content>) -> Self {
        let record = &stored.record;
        let (label, mut text) = headline(stored, content);
        // A page links to the call, and so can name it in words rather than by its id.
        if let Event::Outcome { call, .. } = &record.event
            && let Ok(Some(decision)) = reader.record(call).await
            && let Some(Decided { action, resource, .. }) = decision.record.event.decided()
        {
            text = text.replacen(&format!("call {call}"), &format!("{action} at {resource}"), 1);
        }
        let tone = match label.as_str() {
            "allowed" | "released" => "allow",
            "held" | "hold" | "vote" | "unknown" | "aborted" => "hold",
            "denied" | "refused" | "rejected" | "blocked" => "deny",
            _ => "",
        };
        let actor = record.subject.as_ref().map(|subject| subject.actor.clone());
        Self { id: record.id.to_string(), time: record.time, actor, label, tone, text }
    }
}

async fn reader(app: &App) -> Result<(Reader, SemaphorePermit<'static>), Problem> {
    let turn = tokio::time::timeout(app.store_timeout, READERS.acquire()).await;
    let turn = turn.ok().and_then(Result::ok).ok_or_else(|| {
        let advice = "Other searches are running. Reload in a moment.";
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, advice)
    })?;
    Ok((Reader::open(&app.services.state).await?, turn))
}

async fn record_reading(
    app: &App,
    user: &SignedIn<Auditor>,
    filter: &Filter,
) -> Result<(), Problem> {
    // An id from the address bar may be of any length, and a record is kept for good.
    if filter.actor.as_ref().is_some_and(|actor| actor.len() > 1024) {
        return Err(Problem::bad_request("No actor has so long an id."));
    }
    app.services.log.append(filter.reading(&user.person.name)).await?;
    Ok(())
}

/// Damage is shown beside the other records, which the auditor then needs all the more.
fn collect_damage<T>(
    read: store::Result<Option<T>>,
    damage: &mut Vec<String>,
) -> store::Result<Option<T>> {
    let Err(store::Error::Unreadable(why)) = read else { return read };
    if damage.len() < 10 {
        damage.push(why);
    }
    Ok(None)
}
