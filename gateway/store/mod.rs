//! All SQL, written once for SQLite and PostgreSQL.
//!
//! Columns are 64-bit integers, text or bytes. Times are milliseconds since 1970, and the
//! one-row view `clock` gives the database's own time on both.

pub mod activity;
mod address;
pub mod connections;
pub mod forms;
pub mod freezes;
pub mod grants;
pub mod history;
pub mod holds;
pub mod keys;
pub mod log;
mod migrations;
pub mod outbox;
pub mod people;
mod pools;
mod postgres;
pub mod recovery;
pub mod rounds;
mod sqlite;
#[cfg(test)]
pub mod tests;
pub mod totals;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use miette::{Diagnostic, WrapErr};
use secrecy::ExposeSecret;
use sqlx::Any;
use toml::Spanned;
use url::Url;

use crate::base::config::{ConfigFile, Template};
use crate::model::{Code, Refusal};
pub use migrations::Schema;
use pools::Pools;
pub use pools::ReadConnection;
pub use sqlite::SQLITE_FILE;

/// A connection, usually inside a transaction.
pub type Connection = sqlx::AnyConnection;
pub type Transaction = sqlx::Transaction<'static, Any>;
pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

impl Dialect {
    /// Ends a `SELECT` whose rows must stay as they are. SQLite has one writer anyway.
    fn for_share(self) -> &'static str {
        if self == Self::Postgres { "FOR SHARE" } else { "" }
    }
}

/// Where the store is.
pub struct Settings {
    pub file: Arc<ConfigFile>,
    /// The state folder, which holds the embedded store.
    pub folder: PathBuf,
    pub database: Option<Spanned<Template>>,
    /// `limits.commit`.
    pub timeout: Duration,
}

#[derive(Clone)]
pub struct Store {
    pools: Arc<ArcSwap<Pools>>,
    dialect: Dialect,
    address: Arc<str>,
    timeout: Duration,
}

#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum Error {
    #[error("the store failed: {0}")]
    Database(sqlx::Error),
    #[error("the store did not answer within {0:?}")]
    Timeout(Duration),
    #[error("it is a standby, which takes no writes")]
    Standby,
    #[error("the root secret was replaced, and the new one cannot be read from root.key")]
    RootReplaced,
    #[error("a gateway began to migrate the store meanwhile, so run this again")]
    Migrated,
    #[error("the store holds something unreadable: {0}")]
    Unreadable(String),
    #[error("the hold expired or was voided at the same moment")]
    Overtaken,
    /// Why the group commit that held an entry failed.
    #[error("{0}")]
    GroupFailed(String),
    #[error("too many records wait for the store")]
    QueueFull,
    #[error("the log is sealed")]
    Sealed,
    #[error("nothing is erased, since a restore or a failover may have lost legal holds")]
    #[diagnostic(help(
        "Place any that are missing, and run `tollhouse audit legal-hold confirm`."
    ))]
    LegalHoldsUnconfirmed,
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

/// The cause goes to the operator. The agent learns only that nothing was sent.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        tracing::error!("refusing a call: {error}");
        Self::new(Code::Unavailable, "The call could not be recorded.")
    }
}

impl Settings {
    pub fn is_embedded(&self) -> bool {
        self.database.is_none()
    }

    /// A URL for each of PostgreSQL's hosts. They may hold a password.
    fn hosts(&self, database: &Spanned<Template>) -> miette::Result<Vec<Url>> {
        let error = |message: &str, remedy| self.file.error(database.span(), message, remedy);
        let Some(hosts) = address::each_host(self.file.expand(database)?.expose_secret()) else {
            return Err(error(
                "`database` is not a PostgreSQL URL",
                "Write postgres://user@host/name, or remove the key to use the embedded store.",
            ));
        };
        let secured = |url| {
            address::with_tls_mode(url, |name| std::env::var(name).ok())
                .map(address::with_system_roots)
                .map_err(|why| error(why, "Verify the server with `sslmode=verify-full` instead."))
        };
        hosts.into_iter().map(secured).collect()
    }
}

impl Store {
    /// Connects, and leaves the schema as it is.
    pub(crate) async fn open(config: &Settings) -> miette::Result<Self> {
        sqlx::any::install_default_drivers();
        let timeout = config.timeout;
        let Some(database) = &config.database else {
            let pools = sqlite::pools(&config.folder, timeout)?;
            // The writer sets a new file up.
            if config.folder.join(SQLITE_FILE).metadata().is_ok_and(|file| file.len() > 0) {
                pools.read().await.wrap_err("cannot open the store")?;
            } else {
                pools.write().await.wrap_err("cannot open the store")?;
            }
            let pools = Arc::new(ArcSwap::from_pointee(pools));
            return Ok(Self {
                pools,
                dialect: Dialect::Sqlite,
                address: "embedded".into(),
                timeout,
            });
        };
        let hosts = config.hosts(database)?;
        let address = address::fingerprint(&hosts).into();
        let pools = postgres::open(hosts, timeout).await?;
        Ok(Self { pools, dialect: Dialect::Postgres, address, timeout })
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Tells this store's place from another's. It is safe as a file's name.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Whether a statement on its own has the settings that make its commit durable.
    pub fn can_autocommit(&self) -> bool {
        !self.pools().is_behind_pooler()
    }

    /// Begins a transaction. Only [`log::append`] writes without one.
    pub async fn begin(&self) -> Result<Transaction> {
        self.pools().write().await
    }

    /// For reading.
    pub async fn connection(&self) -> Result<ReadConnection> {
        self.pools().read().await
    }

    pub async fn close(&self) {
        self.pools().close().await;
    }

    fn pools(&self) -> Arc<Pools> {
        self.pools.load_full()
    }
}

/// Gives up on `work` after `timeout`.
pub async fn within<T, E: From<Error>>(
    timeout: Duration,
    work: impl Future<Output = std::result::Result<T, E>>,
) -> std::result::Result<T, E> {
    tokio::time::timeout(timeout, work)
        .await
        .unwrap_or_else(|_| Err(Error::Timeout(timeout).into()))
}

fn time(millis: i64) -> Result<jiff::Timestamp> {
    jiff::Timestamp::from_millisecond(millis).map_err(|error| Error::Unreadable(error.to_string()))
}

fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

/// A table of the JSON list in `$1`, so that one statement serves any number of items.
fn json_items(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Sqlite => "json_each($1) AS item",
        Dialect::Postgres => "jsonb_array_elements(CAST($1 AS jsonb)) AS item",
    }
}
