//! The web console and its JSON API, for people.

mod account;
pub mod api;
mod assets;
mod audit;
mod chart;
mod config;
mod exhibit;
mod freezes;
mod guard;
mod hold;
mod listener;
mod overview;
mod page;
mod people;
mod queue;
mod session;
mod show;
mod sign_in;
mod sso;

use std::sync::Arc;

use axum::{Router, middleware};
use miette::IntoDiagnostic;

use crate::approval::notify;
use crate::approval::people::People;
use crate::egress;
use crate::pipeline::Gateway;
pub use config::Config;
use page::Problem;
pub use sign_in::welcome_url;

pub struct Console {
    /// Where people reach the console.
    pub url: String,
    /// A one-time link that makes the first account, while there is none.
    pub first_link: Option<String>,
}

/// What every page can reach.
type App = Arc<Shared>;

struct Shared {
    gateway: Arc<Gateway>,
    people: People,
    url: String,
    sso: Option<sso::Provider>,
    throttle: sign_in::Throttle,
}

/// Starts serving people, and sending notifications until `gateway.stopping` is cancelled.
/// `open` holds the routes that need no sign-in: `/healthz`, `/readyz` and `/metrics`.
pub async fn start(
    listener: tokio::net::TcpListener,
    gateway: Arc<Gateway>,
    open: Router,
) -> miette::Result<Console> {
    let address = listener.local_addr().into_diagnostic()?;
    let url = gateway.config.console.url(address);
    if !address.ip().is_loopback() && !url.starts_with("https:") {
        tracing::warn!("the console takes passwords without TLS; set console.tls or console.url");
    }
    let tls = gateway.config.console.tls.as_ref();
    let tls = tls.map(|files| egress::console_listener(&gateway.config, files)).transpose()?;
    let client = egress::own_client(&gateway.config)?;
    let sso = sso::Provider::new(&gateway.config, &url, &client)?;
    notify::start(&gateway.holds, &gateway.config, &client, &url, &gateway.stopping)?;
    let people = People::new(&gateway.state, &gateway.log);
    let first_link = people.first_link().await?.map(|link| welcome_url(&url, &link));
    let throttle = sign_in::Throttle::default();
    let app = Arc::new(Shared { gateway, people, url: url.clone(), sso, throttle });
    tokio::spawn(listener::serve(listener, tls, routes(app).merge(open)));
    Ok(Console { url, first_link })
}

/// Finds the mistakes in the config that would stop [`start`].
pub fn check(config: &Arc<crate::config::Config>) -> miette::Result<()> {
    config.console.tls.as_ref().map(|files| egress::console_listener(config, files)).transpose()?;
    let url = config.console.url(config.listen.console);
    sso::Provider::new(config, &url, &egress::own_client(config)?)?;
    notify::check(config)
}

fn routes(app: App) -> Router {
    Router::new()
        .merge(account::routes())
        .merge(api::routes())
        .merge(assets::routes())
        .merge(audit::routes())
        .merge(freezes::routes())
        .merge(hold::routes())
        .merge(overview::routes())
        .merge(people::routes())
        .merge(queue::routes())
        .merge(sign_in::routes())
        .merge(sso::routes())
        .fallback(async || Problem::not_found("There is no page at this address."))
        .layer(middleware::from_fn_with_state(app.clone(), guard::guard))
        .with_state(app)
}

impl Shared {
    fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }

    fn store(&self) -> &crate::store::Store {
        &self.gateway.state.store
    }
}
