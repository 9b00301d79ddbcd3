//! The connections to one database, and how a transaction begins on them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::pool::PoolConnection;
use sqlx::{Any, AnyPool, AssertSqlSafe};

use super::{Connection, Dialect, Result, Transaction};

const READERS: u32 = 8;
/// How many connections to PostgreSQL may be in a transaction that writes.
const WRITERS: u32 = 4;

/// The statements that set up a connection or a transaction for one use.
pub(super) struct Setup {
    pub on_connect: Arc<str>,
    /// `None` for a reader that needs no transaction.
    pub begin: Option<Arc<str>>,
}

pub(super) struct Pools {
    readers: AnyPool,
    /// For SQLite one connection, whose cache of pages outlasts its own commits but no other's.
    pub writers: AnyPool,
    begin_reading: Option<Arc<str>>,
    begin_writing: Option<Arc<str>>,
    dead_writers_to_skip: u32,
}

/// A connection for reading. Behind a pooler, only a transaction keeps it on one server session.
pub enum ReadConnection {
    Session(PoolConnection<Any>),
    Transaction(Transaction),
}

impl Pools {
    /// Connects only when a connection is needed.
    pub fn new(
        dialect: Dialect,
        target: AnyConnectOptions,
        timeout: Duration,
        reading: Setup,
        writing: Setup,
    ) -> Self {
        let options = |setup: Arc<str>| {
            AnyPoolOptions::new().acquire_timeout(timeout).after_connect(move |connection, _| {
                let setup = sqlx::raw_sql(AssertSqlSafe(setup.clone()));
                Box::pin(async move { setup.execute(connection).await.map(drop) })
            })
        };
        let readers = options(reading.on_connect)
            .max_connections(READERS)
            // A dead PostgreSQL connection would otherwise fail one call after a restart.
            .test_before_acquire(dialect == Dialect::Postgres);
        let writers = options(writing.on_connect)
            .max_connections(if dialect == Dialect::Sqlite { 1 } else { WRITERS })
            .test_before_acquire(false);
        Self {
            readers: readers.connect_lazy_with(target.clone()),
            writers: writers.connect_lazy_with(target),
            begin_reading: reading.begin,
            begin_writing: writing.begin,
            dead_writers_to_skip: if dialect == Dialect::Sqlite { 0 } else { WRITERS },
        }
    }

    pub fn is_behind_pooler(&self) -> bool {
        self.begin_reading.is_some()
    }

    pub async fn read(&self) -> Result<ReadConnection> {
        Ok(match &self.begin_reading {
            Some(begin) => self.read_after(begin.clone()).await?,
            None => ReadConnection::Session(self.readers.acquire().await?),
        })
    }

    /// Reads in the transaction that `begin` starts.
    pub async fn read_after(&self, begin: Arc<str>) -> Result<ReadConnection> {
        Ok(ReadConnection::Transaction(self.readers.begin_with(AssertSqlSafe(begin)).await?))
    }

    pub async fn write(&self) -> Result<Transaction> {
        let begin = async || match &self.begin_writing {
            Some(begin) => self.writers.begin_with(AssertSqlSafe(begin.clone())).await,
            None => self.writers.begin().await,
        };
        // BEGIN itself finds a connection that has died, which saves a round trip at each commit.
        for _ in 0..self.dead_writers_to_skip {
            if let begun @ (Ok(_) | Err(sqlx::Error::PoolTimedOut)) = begin().await {
                return Ok(begun?);
            }
        }
        Ok(begin().await?)
    }

    pub async fn close(&self) {
        self.writers.close().await;
        self.readers.close().await;
    }
}

impl Deref for ReadConnection {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        match self {
            Self::Session(connection) => connection,
            Self::Transaction(transaction) => transaction,
        }
    }
}

impl DerefMut for ReadConnection {
    fn deref_mut(&mut self) -> &mut Connection {
        match self {
            Self::Session(connection) => connection,
            Self::Transaction(transaction) => transaction,
        }
    }
}
