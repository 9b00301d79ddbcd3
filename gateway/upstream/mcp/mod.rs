//! The gateway as a client of its configured MCP servers.

mod affinity;
mod catalog;
mod client;
pub mod config;
mod handshake;
mod housekeeping;
mod http;
mod launch;
mod oauth;
mod process;
mod queue;
mod stdio;
mod survey;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use toml::Spanned;
use url::Url;

use super::Upstreams;
use super::fetch::McpUrl;
use crate::base::config::Name;
use crate::base::limits::Limits;
use crate::model::memory::MemoryBudget;
use crate::model::{Code, Delivery, Refusal};
use crate::sandbox::{self, Need};
use arc_swap::ArcSwapOption;
pub use client::{Client, Connection, Exchange, SendOptions};
pub use config::ServerConfig;
use config::{is_own_header, names_a_secret};
pub use housekeeping::{Answer, Requester, ending_of, recorded};
pub use launch::ConfinedServer;
use launch::Launch;
pub use oauth::{Callback, Consent, OAuth, Status, Storage};
use parking_lot::Mutex;
pub use stdio::Role;
pub use survey::Survey;

/// Every `[mcp.<name>]`.
pub type ServerConfigs = BTreeMap<Name, Spanned<ServerConfig>>;

/// What all servers use.
pub struct Runtime {
    upstreams: Arc<Upstreams>,
    sandbox: sandbox::Settings,
    memory: Arc<MemoryBudget>,
    storage: Storage,
    /// Where confined servers' own requests are served. With none, they have no way out.
    confined: Option<mpsc::Sender<ConfinedServer>>,
    /// What a confined server tried to reach while it had no way out.
    attempts: Arc<Mutex<BTreeSet<Need>>>,
    /// One for each stdio process that may run.
    slots: Arc<Semaphore>,
    supervisors: TaskTracker,
    stopped: CancellationToken,
    ids: AtomicU64,
}

pub struct Server {
    pub name: String,
    pub origins: Vec<url::Origin>,
    endpoint: Endpoint,
    headers: ::http::HeaderMap,
    /// For an HTTP server.
    pub oauth: Option<Arc<OAuth>>,
    recheck: Duration,
    /// The latest reading of its tools, by any actor.
    catalog: ArcSwapOption<catalog::Catalog>,
    /// Rises whenever there is word that an HTTP server's tools have changed.
    changes: AtomicU64,
    /// The drift that is already in the log.
    reported: moka::sync::Cache<String, ()>,
    runtime: Arc<Runtime>,
}

enum Endpoint {
    Http(McpUrl),
    Stdio(Launch),
}

impl Runtime {
    pub fn new(
        upstreams: Arc<Upstreams>,
        sandbox: sandbox::Settings,
        memory: Arc<MemoryBudget>,
        storage: Storage,
        confined: Option<mpsc::Sender<ConfinedServer>>,
    ) -> Arc<Self> {
        // Replicas may share one session with a server, so each counts from a place of its own.
        let first_id = u32::from_be_bytes(crate::base::random::random()) >> 2;
        Arc::new(Self {
            slots: Arc::new(Semaphore::new(upstreams.network.limits.processes.get() as usize)),
            attempts: Arc::default(),
            supervisors: TaskTracker::new(),
            stopped: CancellationToken::new(),
            ids: u64::from(first_id).into(),
            upstreams,
            sandbox,
            memory,
            storage,
            confined,
        })
    }

    /// Stops every stdio server, and waits until each is gone.
    pub async fn stop(&self) {
        self.stopped.cancel();
        self.supervisors.close();
        self.supervisors.wait().await;
    }
}

impl Server {
    pub fn new(
        runtime: &Arc<Runtime>,
        name: &str,
        entry: &Spanned<ServerConfig>,
    ) -> miette::Result<Arc<Self>> {
        let config = &runtime.upstreams.network;
        let server = entry.get_ref();
        let wrong = |fault: &str, remedy: &str| {
            Err(config.file.error(entry.span(), format!("the MCP server {name} {fault}"), remedy))
        };
        let endpoint = match (&server.url, &server.command) {
            (None, Some(_)) => Endpoint::Stdio(Launch::new(&runtime.sandbox, name, entry)?),
            (Some(_), None)
                if server.sandbox.is_some() || !server.env.is_empty() || server.cwd.is_some() =>
            {
                return wrong(
                    "has a `url`, so it takes no `env`, `cwd` or `sandbox`",
                    "Remove them. A [[credential]] adds a header to its requests.",
                );
            }

            (Some(url), None) if url.authority().contains('@') => {
                return wrong("has a user name in its `url`", "Move it to a [[credential]].");
            }
            (Some(url), None) => match McpUrl::new(url) {
                Ok(url) => Endpoint::Http(url),
                Err(why) => {
                    return wrong(
                        &format!("has a `url` that cannot be used: {why}"),
                        "Correct it.",
                    );
                }
            },
            _ => {
                return wrong(
                    "needs either `url` or `command`",
                    "Give `url` for a Streamable HTTP server, or `command` for a stdio server.",
                );
            }
        };
        let mut headers = ::http::HeaderMap::new();
        for (header, value) in &server.headers {
            let plain = server.url.is_some() && !is_own_header(header) && !names_a_secret(header);
            let parsed =
                (header.parse::<::http::HeaderName>(), value.parse::<::http::HeaderValue>());
            match parsed {
                (Ok(header), Ok(parsed)) if plain && !value.contains("${") => {
                    headers.insert(header, parsed);
                }
                _ => {
                    return wrong(
                        &format!("cannot have {header:?} among its `headers`"),
                        "They are for fixed text to a `url`. Give a secret as a [[credential]], \
                         and leave the protocol's own headers to the gateway.",
                    );
                }
            }
        }
        if let Some(oauth) = &server.oauth {
            let fault =
                if server.url.is_none() { Some("is only for a `url`") } else { oauth.fault() };
            if let Some(fault) = fault {
                return wrong(
                    &format!("has an `oauth` that {fault}"),
                    "docs/mcp-sign-in.md lists its keys.",
                );
            }
        }
        let sign_in = |url| OAuth::new(runtime, name, url, &headers, server.oauth.as_ref()).into();
        let oauth = server.url.as_ref().map(sign_in);
        let reported = moka::sync::Cache::builder().max_capacity(256);
        Ok(Arc::new(Self {
            name: name.to_owned(),
            origins: server.origins.iter().map(Url::origin).collect(),
            endpoint,
            headers,
            oauth,
            catalog: ArcSwapOption::empty(),
            recheck: server.recheck.0,
            changes: AtomicU64::new(0),
            reported: reported.time_to_live(Duration::from_hours(1)).build(),
            runtime: runtime.clone(),
        }))
    }

    pub fn is_stdio(&self) -> bool {
        matches!(self.endpoint, Endpoint::Stdio(_))
    }

    /// What it has tried to reach under an operator's command.
    pub fn attempts(&self) -> BTreeSet<Need> {
        self.runtime.attempts.lock().clone()
    }

    /// If each person has an account of their own there.
    pub fn personal_sign_in(&self) -> Option<&Arc<OAuth>> {
        self.oauth.as_ref().filter(|oauth| oauth.is_personal())
    }

    /// Whether one actor's reading of its tools stands for another's.
    fn is_same_for_all(&self) -> bool {
        !self.is_stdio() && self.personal_sign_in().is_none()
    }

    /// An id for a request to the server. Clients' own ids never reach it, since they may clash.
    pub fn next_id(&self) -> u64 {
        self.runtime.ids.fetch_add(1, Ordering::Relaxed)
    }

    fn limits(&self) -> &Limits {
        &self.runtime.upstreams.network.limits
    }
}

fn unreachable(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::Unreachable, reason)
}

/// The request was sent, and no answer came.
fn unanswered(reason: impl Into<String>) -> Refusal {
    Refusal::upstream_failed(reason).with_delivery(Delivery::Unknown)
}

/// An answer came, and it cannot be used.
pub fn unusable(reason: impl Into<String>) -> Refusal {
    Refusal::upstream_failed(reason).with_delivery(Delivery::Sent)
}

pub fn is_unusable(refusal: &Refusal) -> bool {
    // A server that wants a sign-in or a pause has not said which era it speaks.
    refusal.delivery == Some(Delivery::Sent)
        && refusal.code != Code::NotConnected
        && refusal.retry_after.is_none()
}
