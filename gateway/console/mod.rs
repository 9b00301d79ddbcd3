//! The web console and its JSON API, for people.

mod account;
mod agents;
pub mod api;
mod assets;
mod audit;
mod call_view;
mod chart;
mod config;
mod connections;
mod freezes;
mod grants;
mod guard;
mod hold;
mod links;
mod listener;
mod notice;
mod notify;
mod once;
mod overview;
mod page;
mod people;
mod queue;
mod reading;
mod rejecting;
mod runs;
mod session;
mod show;
mod sign_in;
mod sso;
mod sso_claims;
mod throttle;
mod voting;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::{Router, middleware};
use miette::{IntoDiagnostic, Result};
use rustls::server::NoClientAuth;
use tokio_rustls::TlsAcceptor;

use crate::accounts::People;
use crate::approval::{self, Holds};
use crate::audit::Log;
use crate::base::shutdown::Shutdown;
use crate::freeze::Freezes;
use crate::keys::State;
use crate::net::{self, tls};
use crate::pipeline::LiveRules;
use crate::present::agents::Inventory;
use crate::upstream::mcp::OAuth;
pub use config::Config;
use page::Problem;
pub use sign_in::welcome_url;

pub struct Console {
    /// Where people reach the console.
    pub url: String,
    /// A one-time link that makes the first account, while there is none.
    pub first_link: Option<String>,
}

pub struct Settings<'a> {
    pub console: &'a Config,
    pub approval: &'a approval::Config,
    pub network: Arc<net::Settings>,
    pub inventory: Arc<Inventory>,
}

/// The parts of a running gateway that people look at and act on.
#[derive(Clone)]
pub struct Services {
    pub state: State,
    pub log: Log,
    pub holds: Arc<Holds>,
    pub freezes: Freezes,
    pub rules: LiveRules,
    /// The MCP servers at which each person connects an account.
    pub sign_ins: Vec<Arc<OAuth>>,
}

/// What every page can reach.
type App = Arc<Shared>;

struct Shared {
    services: Services,
    config: Config,
    store_timeout: Duration,
    people: People,
    inventory: Arc<Inventory>,
    url: String,
    sso: Option<sso::Provider>,
    throttle: throttle::Throttle,
}

/// Starts serving people and sending notifications.
/// `open` holds the routes that need no sign-in: `/healthz`, `/readyz` and `/metrics`.
pub async fn start(
    listener: tokio::net::TcpListener,
    settings: &Settings<'_>,
    services: Services,
    open: Router,
    shutdown: &Shutdown,
) -> Result<Console> {
    let address = listener.local_addr().into_diagnostic()?;
    let url = settings.console.url(address);
    if !address.ip().is_loopback() && !url.starts_with("https:") {
        tracing::warn!("the console takes passwords without TLS; set console.tls or console.url");
    }
    let tls = settings.acceptor()?;
    let client = settings.network.own_client()?;
    let sso = sso::Provider::new(settings.console, &settings.network.file, &url, &client)?;
    notify::start(settings, &services, &client, &url, shutdown)?;
    let people = People::new(&services.state, &services.log);
    let first_link = people.first_link().await?.map(|link| welcome_url(&url, &link));
    let app = Arc::new(Shared {
        services,
        config: settings.console.clone(),
        store_timeout: settings.network.limits.commit.0,
        people,
        inventory: settings.inventory.clone(),
        url: url.clone(),
        sso,
        throttle: throttle::Throttle::default(),
    });
    shutdown.spawn_until_finished(listener::serve(listener, tls, routes(app).merge(open)));
    Ok(Console { url, first_link })
}

impl Settings<'_> {
    /// Finds the mistakes that would stop [`start`] on `address`.
    pub fn check(&self, address: SocketAddr) -> Result<()> {
        self.acceptor()?;
        let url = self.console.url(address);
        sso::Provider::new(self.console, &self.network.file, &url, &self.network.own_client()?)?;
        notify::check(self)
    }

    fn acceptor(&self) -> Result<Option<TlsAcceptor>> {
        let protocols = [tls::H1, b"http/1.0"];
        let load =
            |files| tls::listener(&self.network.file, files, Arc::new(NoClientAuth), protocols);
        self.console.tls.as_ref().map(load).transpose()
    }
}

fn routes(app: App) -> Router {
    Router::new()
        .merge(account::routes())
        .merge(agents::routes())
        .merge(api::routes())
        .merge(assets::routes())
        .merge(audit::routes())
        .merge(connections::routes())
        .merge(freezes::routes())
        .merge(grants::routes())
        .merge(hold::routes())
        .merge(rejecting::routes())
        .merge(voting::routes())
        .merge(overview::routes())
        .merge(people::routes())
        .merge(queue::routes())
        .merge(runs::routes())
        .merge(sign_in::routes())
        .merge(sso::routes())
        .fallback(async || Problem::not_found("There is no page at this address."))
        .layer(middleware::from_fn_with_state(app.clone(), once::once))
        .layer(middleware::from_fn_with_state(app.clone(), notice::forget_once_shown))
        .layer(middleware::from_fn_with_state(app.clone(), guard::guard))
        .with_state(app)
}

impl Shared {
    fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }

    fn store(&self) -> &crate::store::Store {
        &self.services.state.store
    }
}
