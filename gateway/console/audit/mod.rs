//! The auditor's pages.

use axum::Router;

use super::App;

pub fn routes() -> Router<App> {
    Router::new()
}
