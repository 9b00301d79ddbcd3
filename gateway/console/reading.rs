//! What pages that read the log share: a turn at the store, and the record that content was read.

use axum::http::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::App;
use super::page::Problem;
use crate::audit::{Filter, Reader};
use crate::model::{Person, Role};
use crate::store::activity;

/// A reader holds one of the few connections that calls are decided through.
static READERS: Semaphore = Semaphore::const_new(3);

pub type Turn = SemaphorePermit<'static>;

pub async fn reader(app: &App) -> Result<(Reader, Turn), Problem> {
    let turn = tokio::time::timeout(app.store_timeout, READERS.acquire()).await;
    let turn = turn.ok().and_then(Result::ok).ok_or_else(|| {
        let advice = "Other searches are running. Reload in a moment.";
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, advice)
    })?;
    let mut reader = Reader::open(&app.services.state).await?;
    reader.remember(app.services.rules.current());
    Ok((reader, turn))
}

/// The same, once every record so far has been counted.
pub async fn counted(app: &App) -> Result<(Reader, Turn), Problem> {
    activity::update(app.store()).await?;
    reader(app).await
}

/// Comes before any content is read.
pub async fn record(app: &App, person: &Person, filter: &Filter) -> Result<(), Problem> {
    // An id from the address bar may be of any length, and a record is kept for good.
    if filter.actor.as_ref().is_some_and(|actor| actor.len() > 1024) {
        return Err(Problem::bad_request("No actor has so long an id."));
    }
    app.services.log.append(filter.reading(&person.name)).await?;
    Ok(())
}

/// Whether this person is shown runs' tasks, which are content. If so, that is recorded.
pub async fn may_read_tasks(app: &App, person: &Person) -> Result<bool, Problem> {
    if person.has(Role::Auditor) {
        record(app, person, &Filter::default()).await?;
    }
    Ok(person.has(Role::Auditor))
}
