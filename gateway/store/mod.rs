//! All SQL, written once for SQLite and PostgreSQL.
//!
//! Columns are 64-bit integers, text or bytes. Times are milliseconds since 1970, and the
//! one-row view `clock` gives the database's own time on both.

pub mod freezes;
pub mod history;
pub mod holds;
pub mod keys;
pub mod log;
mod migrations;
pub mod outbox;
pub mod people;
pub mod recovery;
pub mod rounds;
#[cfg(test)]
pub mod tests;
mod tls;
pub mod totals;

use std::io::ErrorKind;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use miette::{Diagnostic, miette};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use secrecy::ExposeSecret;
use secrecy::SecretString;
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyPool};
use toml::Spanned;
use url::Url;

use crate::base::config::{ConfigFile, Template};
use crate::model::{Code, Refusal};
pub use migrations::Schema;

pub const SQLITE_FILE: &str = "tollhouse.db";
/// How many connections to PostgreSQL may be in a transaction that writes.
const WRITERS: u32 = 4;

const TLS_HELP: &str = "Name the server's CA with `sslrootcert=FILE` in `database`. A self-signed \
                        certificate must say CA:FALSE. On a network that you trust, \
                        `sslmode=disable` does without TLS.";

/// A connection, usually inside a transaction.
pub type Connection = sqlx::AnyConnection;
pub type Transaction = sqlx::Transaction<'static, Any>;
pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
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
    pool: AnyPool,
    /// For SQLite one connection, whose cache of pages outlasts its own commits but no other's.
    writers: AnyPool,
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
    /// The PostgreSQL URL, or `None` for the embedded store.
    pub fn database(&self) -> miette::Result<Option<SecretString>> {
        let Some(database) = &self.database else { return Ok(None) };
        let error = |message: &str, remedy| self.file.error(database.span(), message, remedy);
        let url = Url::parse(self.file.expand(database)?.expose_secret()).ok();
        let Some(url) = url.filter(|url| ["postgres", "postgresql"].contains(&url.scheme())) else {
            return Err(error(
                "`database` is not a PostgreSQL URL",
                "Write postgres://user@host/name, or remove the key to use the embedded store.",
            ));
        };
        let url = tls::with_tls_mode(url, |name| std::env::var(name).ok())
            .map_err(|why| error(why, "Verify the server with `sslmode=verify-full` instead."))?;
        Ok(Some(String::from(url).into()))
    }
}

impl Store {
    /// Connects, and leaves the schema as it is.
    pub(crate) async fn open(config: &Settings) -> miette::Result<Self> {
        sqlx::any::install_default_drivers();
        let timeout = config.timeout;
        let (dialect, url, setup) = match config.database()? {
            Some(url) => (Dialect::Postgres, url, postgres_setup(timeout)),
            None => (Dialect::Sqlite, sqlite_url(&config.folder).into(), sqlite_setup(timeout)),
        };
        let options = AnyPoolOptions::new()
            .max_connections(8)
            .acquire_timeout(timeout)
            // A dead PostgreSQL connection would otherwise fail one call after a restart.
            .test_before_acquire(dialect == Dialect::Postgres)
            .after_connect(move |connection, _| {
                let setup = sqlx::raw_sql(sqlx::AssertSqlSafe(setup.clone()));
                Box::pin(async move { setup.execute(connection).await.map(drop) })
            });
        let pool = options.clone().connect(url.expose_secret()).await.map_err(|error| {
            let help = match error {
                sqlx::Error::Tls(_) => TLS_HELP,
                sqlx::Error::Io(ref error) if error.kind() == ErrorKind::InvalidData => TLS_HELP,
                _ => "Check `state` and `database` in the config.",
            };
            miette!(help = help, "cannot open the store: {error}")
        })?;
        if dialect == Dialect::Postgres {
            let fsync = sqlx::query_scalar::<_, String>("SELECT current_setting('fsync')");
            miette::ensure!(
                fsync.fetch_one(&pool).await.map_err(Error::from)? == "on",
                help = "Set `fsync = on` in postgresql.conf.",
                "the database runs with fsync off, so a crash could lose records and reopen approvals"
            );
        }

        let writers = options
            .max_connections(if dialect == Dialect::Sqlite { 1 } else { WRITERS })
            .test_before_acquire(false)
            .connect_lazy_with((*pool.connect_options()).clone());
        let address = match dialect {
            Dialect::Sqlite => "embedded".into(),
            Dialect::Postgres => address_hash(&pool.connect_options().database_url).into(),
        };
        Ok(Self { pool, writers, dialect, address, timeout })
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Tells this store's place from another's. It is safe as a file's name.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Begins a transaction that will write. SQLite cannot wait for its lock any later.
    pub async fn begin(&self) -> Result<Transaction> {
        if self.dialect == Dialect::Sqlite {
            return Ok(self.writers.begin_with("BEGIN IMMEDIATE").await?);
        }
        // BEGIN itself finds a connection that has died, which saves a round trip at each commit.
        for _ in 0..WRITERS {
            if let begun @ (Ok(_) | Err(sqlx::Error::PoolTimedOut)) = self.writers.begin().await {
                return Ok(begun?);
            }
        }
        Ok(self.writers.begin().await?)
    }

    pub async fn connection(&self) -> Result<sqlx::pool::PoolConnection<Any>> {
        Ok(self.pool.acquire().await?)
    }

    pub async fn close(&self) {
        self.writers.close().await;
        self.pool.close().await;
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

/// Leaves out what may change while the database stays the same, such as a password.
fn address_hash(url: &Url) -> String {
    const PLACE: [&str; 5] = ["host", "hostaddr", "port", "dbname", "options"];
    let parameters = Vec::from_iter(url.query_pairs().filter(|(name, _)| PLACE.contains(&&**name)));
    let place = serde_json::json!([url.host_str(), url.port(), url.path(), parameters]);
    format!("{:.16}", blake3::hash(place.to_string().as_bytes()).to_hex().as_str())
}

fn sqlite_url(state: &Path) -> String {
    let file = state.join(SQLITE_FILE);
    let file = percent_encode(file.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
    format!("sqlite:{file}?mode=rwc")
}

/// `FULL` syncs each commit, and `secure_delete` overwrites what is erased. The log's writer
/// copies the write-ahead log back before it reaches this length.
fn sqlite_setup(timeout: Duration) -> String {
    format!(
        "PRAGMA busy_timeout = {}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
         PRAGMA cache_size = -8192; PRAGMA wal_autocheckpoint = 2000;",
        timeout.as_millis()
    )
}

/// A commit must be durable whatever the server's default, and a stalled gateway must not keep
/// its row locks. The planner takes a new log or actor to have few records, and with a bitmap scan
/// would sort them all for each page.
fn postgres_setup(timeout: Duration) -> String {
    format!(
        "SELECT set_config('synchronous_commit', 'on', false)
           WHERE current_setting('synchronous_commit') IN ('off', 'local', 'remote_write');
         SET default_transaction_isolation = 'read committed';
         SET enable_bitmapscan = off;
         SET idle_in_transaction_session_timeout = {};",
        (timeout * 12).as_millis()
    )
}
