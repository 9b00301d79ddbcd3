//! The auditor's pages. Each view that reads content is recorded before it reads.

mod edits;
mod form;
mod record;
mod replay;
mod search;
mod story;

use askama::Template;
use axum::Router;
use axum::routing::get;

use super::{App, show};
use crate::present::story::{Entry, PartKind};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/audit", get(search::page))
        .route("/audit/actors/{actor}", get(story::page))
        .route("/audit/actors/{actor}/version", get(story::version_text))
        .route("/audit/records/{id}", get(record::page))
        .route("/audit/records/{id}/raw", get(record::raw_page))
        .route("/audit/records/{id}/download", get(record::download))
        .route("/audit/replay", get(replay::page).post(replay::submit))
        .route("/api/v1/runs/{actor}", get(story::json))
        .route("/api/v1/runs/{actor}/version", get(story::version_json))
}

/// What an entry says below its title.
#[derive(Template)]
#[template(path = "audit_parts.html")]
struct PartsView<'a> {
    entry: &'a Entry,
}

fn parts(entry: &Entry) -> PartsView<'_> {
    PartsView { entry }
}
