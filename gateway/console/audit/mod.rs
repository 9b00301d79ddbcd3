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
use super::session::{Auditor, Signed};
use crate::audit::{self, Content, Filter, Reader, Stored};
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
    fn of(stored: &Stored, content: Option<&Content>) -> Self {
        let (record, (label, text)) = (&stored.record, audit::timeline::headline(stored, content));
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
    let turn = tokio::time::timeout(app.gateway.config.limits.commit.0, READERS.acquire()).await;
    let turn = turn.ok().and_then(Result::ok).ok_or_else(|| {
        let advice = "Other searches are running. Reload in a moment.";
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, advice)
    })?;
    Ok((Reader::open(&app.gateway.state).await?, turn))
}

async fn record_reading(app: &App, who: &Signed<Auditor>, filter: &Filter) -> Result<(), Problem> {
    // An id from the address bar may be of any length, and a record is kept for good.
    if filter.actor.as_ref().is_some_and(|actor| actor.len() > 1024) {
        return Err(Problem::bad_request("No actor has so long an id."));
    }
    app.gateway.log.append(filter.reading(&who.person.name)).await?;
    Ok(())
}

/// Damage is shown beside the other records, which the auditor then needs all the more.
fn tolerate<T>(
    read: store::Result<Option<T>>,
    damage: &mut Vec<String>,
) -> store::Result<Option<T>> {
    let Err(store::Error::Unreadable(why)) = read else { return read };
    if damage.len() < 10 {
        damage.push(why);
    }
    Ok(None)
}
