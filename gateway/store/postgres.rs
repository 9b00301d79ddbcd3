//! Opening PostgreSQL: finding the primary among its hosts, directly or through a pooler.

use std::cmp::Reverse;
use std::io::ErrorKind;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use miette::{Report, Result, ensure, miette};
use sqlx::any::AnyConnectOptions;
use sqlx::{ConnectOptions, Connection as _, Row};
use url::Url;

use super::pools::{Pools, Setup};
use super::{Connection, Dialect, Error, within};

const RETRY_DELAY: Duration = Duration::from_millis(200);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Every host is asked this seldom while the one in use answers.
const ROUNDS_PER_SEARCH: u32 = 5;
/// How long each of several hosts has to answer.
const HOST_TIMEOUT: Duration = Duration::from_secs(3);

const TLS_HELP: &str = "Name the server's CA with `sslrootcert=FILE` in `database`. A self-signed \
                        certificate must say CA:FALSE. On a network that you trust, \
                        `sslmode=disable` does without TLS.";
const POOLER_HELP: &str = "Set `ignore_startup_parameters = extra_float_digits` in pgbouncer.ini, \
                           and leave `options` out of `database`.";

/// The planner takes a new log or actor to have few records, and with a bitmap scan would sort
/// them all for each page.
pub(super) const PLANNER: &str = "enable_bitmapscan = off";

/// The driver sends `extra_float_digits` as it connects, and a pooler does not pass that on.
/// Neon syncs commits on its safekeepers, and so runs with fsync off.
const PROBE: &str = "SELECT
    NOT pg_is_in_recovery(),
    (SELECT source <> 'client' FROM pg_settings WHERE name = 'extra_float_digits'),
    current_setting('fsync') = 'on' OR coalesce(current_setting('neon.safekeepers', true), '') <> '',
    CASE WHEN pg_is_in_recovery() OR to_regproc('aurora_version') IS NOT NULL THEN ''
         ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END";

struct Server {
    is_primary: bool,
    is_behind_pooler: bool,
    is_durable: bool,
    /// Each promotion raises it. It is eight hex digits, which sort as text.
    timeline: String,
}

/// The hosts of one database. The first is the one in use.
struct Hosts {
    urls: Vec<Url>,
    timeout: Duration,
}

/// With several hosts, the pools are replaced whenever another becomes the primary.
pub(super) async fn open(urls: Vec<Url>, timeout: Duration) -> Result<Arc<ArcSwap<Pools>>> {
    let mut hosts = Hosts { urls, timeout };
    let pools = Arc::new(ArcSwap::from_pointee(hosts.wait_for_primary().await?));
    if hosts.urls.len() > 1 {
        tokio::spawn(hosts.follow_primary(Arc::downgrade(&pools)));
    }
    Ok(pools)
}

impl Hosts {
    /// A server that is starting, or being promoted, is given `limits.commit`.
    async fn wait_for_primary(&mut self) -> Result<Pools> {
        let deadline = tokio::time::Instant::now() + self.timeout;
        loop {
            match self.find_primary().await {
                Ok(server) => return self.pools(&server),
                Err(errors)
                    if errors.iter().any(may_pass) && tokio::time::Instant::now() < deadline =>
                {
                    tokio::time::sleep(RETRY_DELAY).await;
                }
                Err(errors) => return Err(self.report(&errors)),
            }
        }
    }

    /// Moves the primary to the front, or gives each host's error.
    async fn find_primary(&mut self) -> std::result::Result<Server, Vec<Error>> {
        let timeout = if self.urls.len() > 1 { HOST_TIMEOUT } else { self.timeout };
        let probes = self.urls.iter().map(|url| within(timeout, probe_new_connection(url)));
        let mut errors = Vec::new();
        let mut primaries = Vec::new();
        for (position, probed) in futures::future::join_all(probes).await.into_iter().enumerate() {
            match probed {
                Ok(server) if server.is_primary => primaries.push((position, server)),
                Ok(_) => errors.push(Error::Standby),
                Err(error) => errors.push(error),
            }
        }
        // A primary that was replaced may have come back, and not know it.
        let newest =
            primaries.into_iter().min_by_key(|(_, server)| Reverse(server.timeline.clone()));
        let (position, server) = newest.ok_or(errors)?;
        self.urls.rotate_left(position);
        Ok(server)
    }

    async fn follow_primary(mut self, shared: Weak<ArcSwap<Pools>>) {
        for round in (0..ROUNDS_PER_SEARCH).cycle() {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let Some(shared) = shared.upgrade() else { return };
            let pools = shared.load_full();
            let in_use = within(HOST_TIMEOUT, async { probe(&mut *pools.read().await?).await });
            if round > 0 && in_use.await.is_ok_and(|server| server.is_primary) {
                continue;
            }
            let before = self.urls.first().cloned();
            let Ok(server) = self.find_primary().await else { continue };
            if self.urls.first() == before.as_ref() {
                continue;
            }
            match self.pools(&server) {
                Ok(pools) => {
                    tracing::warn!("another of the database's hosts is now its primary");
                    shared.store(Arc::new(pools));
                }
                Err(error) => {
                    tracing::error!("cannot use the database's new primary: {error}");
                    self.urls.sort_by_key(|url| Some(url) != before.as_ref());
                }
            }
        }
    }

    fn pools(&self, server: &Server) -> Result<Pools> {
        ensure!(
            server.is_durable,
            help = "Set `fsync = on` in postgresql.conf.",
            "the database runs with fsync off, so a crash could lose records and reopen approvals"
        );
        let mut url = self.urls.first().cloned().ok_or_else(|| miette!("there is no host"))?;
        if server.is_behind_pooler {
            // A named statement would stay behind on a session that others then get.
            url.query_pairs_mut().append_pair("statement-cache-capacity", "0");
        }
        let target = AnyConnectOptions::from_url(&url).map_err(Error::from)?;
        let [reading, writing] = setups(server.is_behind_pooler, self.timeout);
        Ok(Pools::new(Dialect::Postgres, target, self.timeout, reading, writing))
    }

    fn report(&self, errors: &[Error]) -> Report {
        let help = errors.iter().find_map(|error| match error {
            Error::Database(sqlx::Error::Tls(_)) => Some(TLS_HELP),
            Error::Database(sqlx::Error::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                Some(TLS_HELP)
            }
            _ => error.to_string().contains("unsupported startup parameter").then_some(POOLER_HELP),
        });
        let causes = self.urls.iter().zip(errors).map(|(url, error)| {
            let host = url.query_pairs().find(|(name, _)| name == "host").map(|(_, host)| host);
            let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
            format!("{}{port}: {error}", host.as_deref().or(url.host_str()).unwrap_or("localhost"))
        });
        miette!(
            help = help.unwrap_or("Check `database` in the config, and that the server runs."),
            "cannot open the store at {}",
            Vec::from_iter(causes).join("; ")
        )
    }
}

fn may_pass(error: &Error) -> bool {
    match error {
        Error::Database(sqlx::Error::Io(error)) => error.kind() == ErrorKind::ConnectionRefused,
        Error::Database(sqlx::Error::Database(error)) => error.is_transient_in_connect_phase(),
        other => matches!(other, Error::Standby),
    }
}

async fn probe_new_connection(url: &Url) -> super::Result<Server> {
    let mut db = AnyConnectOptions::from_url(url)?.connect().await?;
    let server = probe(&mut db).await?;
    db.close().await?;
    Ok(server)
}

async fn probe(db: &mut Connection) -> super::Result<Server> {
    let row = sqlx::raw_sql(PROBE).fetch_one(db).await?;
    Ok(Server {
        is_primary: row.try_get(0)?,
        is_behind_pooler: row.try_get(1)?,
        is_durable: row.try_get(2)?,
        timeline: row.try_get(3)?,
    })
}

/// For reading and for writing. A pooler's sessions are shared, so there each transaction has
/// settings of its own.
fn setups(is_behind_pooler: bool, timeout: Duration) -> [Setup; 2] {
    let scope = if is_behind_pooler { "LOCAL" } else { "SESSION" };
    // A stalled gateway must not keep its locks.
    let idle = (timeout * 12).as_millis();
    let common =
        format!("SET {scope} {PLANNER}; SET {scope} idle_in_transaction_session_timeout = {idle}");
    // A commit must be durable, whatever the server's default.
    let durable = format!(
        "SELECT set_config('synchronous_commit', 'on', {is_behind_pooler})
         WHERE current_setting('synchronous_commit') IN ('off', 'local', 'remote_write')"
    );
    [("READ ONLY", ""), ("READ WRITE", &*durable)].map(|(access, more)| {
        let mode = format!("ISOLATION LEVEL READ COMMITTED {access}");
        if is_behind_pooler {
            let begin = format!("BEGIN {mode}; {common}; {more}");
            return Setup { on_connect: "SELECT 1".into(), begin: Some(begin.into()) };
        }
        let session =
            format!("SET SESSION CHARACTERISTICS AS TRANSACTION {mode}; {common}; {more}");
        Setup { on_connect: session.into(), begin: None }
    })
}
