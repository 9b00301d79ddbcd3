//! The web console and its JSON API, for people.

use std::sync::Arc;

use serde::Deserialize;

use crate::pipeline::Gateway;

/// `[console]`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}

pub struct Console {
    /// Where people reach the console.
    pub url: String,
    /// A one-time link that makes the first account, while there is none.
    pub first_link: Option<String>,
}

/// Starts serving people and sending notifications, until `gateway.stopping` is cancelled.
/// `open` holds the routes that need no sign-in: `/healthz`, `/readyz` and `/metrics`.
pub async fn start(
    listener: tokio::net::TcpListener,
    _gateway: Arc<Gateway>,
    open: axum::Router,
) -> miette::Result<Console> {
    tokio::spawn(axum::serve(listener, open).into_future());
    Ok(Console { url: String::new(), first_link: None })
}
