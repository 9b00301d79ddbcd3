//! Reading the log.

use sqlx::AssertSqlSafe;

use super::files::REWRITTEN;
use super::segments::{self, Columns};
use super::{DataKey, Gap, LogRow, Row, Segment, format1};
use crate::store::postgres::PLANNER;
use crate::store::{Connection, Dialect, ReadConnection, Result, Schema, Store};

/// Where the log is read from.
pub struct Source {
    /// `None` behind a pooler, whose sessions and locks a slow reader must not hold on to.
    held: Option<ReadConnection>,
    store: Store,
    pub(super) dialect: Dialect,
    schema: Schema,
}

/// The connection for one query.
pub enum Lent<'a> {
    Held(&'a mut ReadConnection),
    Own(ReadConnection),
}

impl Lent<'_> {
    pub fn get(&mut self) -> &mut Connection {
        match self {
            Self::Held(connection) => connection,
            Self::Own(connection) => connection,
        }
    }
}

/// The SQL function that gives the place of one text in another, counting from 1, or else 0.
pub(super) fn find_function(dialect: Dialect) -> &'static str {
    if dialect == Dialect::Sqlite { "instr" } else { "strpos" }
}

/// The text by which a leaf names its actor.
pub fn actor_member(actor: &str) -> String {
    format!(r#","actor":{},"#, serde_json::json!(actor))
}

pub(super) fn gaps(all: Vec<(i64, i64, Vec<u8>, Vec<u8>)>) -> Vec<Gap> {
    all.into_iter().map(|(seq, size, hash, tag)| Gap { seq, size, hash, tag }).collect()
}

pub(super) fn data_key(
    (id, actor, since, expires, wrapped): (i64, String, i64, i64, Vec<u8>),
) -> DataKey {
    DataKey { id, actor, since, expires, wrapped }
}

/// Wrapped signing keys by generation, oldest first.
pub async fn signing_keys(db: &mut Connection) -> Result<Vec<(i64, Vec<u8>)>> {
    let query = sqlx::query_as("SELECT generation, wrapped FROM signing_keys ORDER BY generation");
    Ok(query.fetch_all(db).await?)
}

impl Source {
    /// Each query sees the latest commits.
    pub async fn live(store: &Store, schema: Schema) -> Result<Self> {
        let held = match store.pools().is_behind_pooler() {
            true => None,
            false => Some(store.connection().await?),
        };
        Ok(Self { held, store: store.clone(), dialect: store.dialect, schema })
    }

    /// Every query sees the store as the first one did, whatever gateways write meanwhile.
    pub async fn consistent(store: &Store, schema: Schema) -> Result<Self> {
        let begin = match store.dialect {
            Dialect::Sqlite => "BEGIN".into(),
            // An erasure rewrites those tables, and an older snapshot would then see them empty.
            Dialect::Postgres => format!(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL {PLANNER};
                 LOCK TABLE {} IN ACCESS SHARE MODE",
                REWRITTEN.join(", ")
            ),
        };
        let held = Some(store.pools().read_after(begin.into()).await?);
        Ok(Self { held, store: store.clone(), dialect: store.dialect, schema })
    }

    pub(super) fn has_segments(&self) -> bool {
        self.schema != Schema::Format1
    }

    pub async fn db(&mut self) -> Result<Lent<'_>> {
        Ok(match &mut self.held {
            Some(connection) => Lent::Held(connection),
            None => Lent::Own(self.store.connection().await?),
        })
    }

    /// Every log, oldest first.
    pub async fn logs(&mut self) -> Result<Vec<LogRow>> {
        self.logs_by("SELECT id, size, checkpoint, sealed FROM logs ORDER BY id").await
    }

    /// Logs that have grown since another log last recorded their checkpoint.
    pub async fn unwitnessed(&mut self) -> Result<Vec<LogRow>> {
        let query = "SELECT id, size, checkpoint, sealed FROM logs WHERE witnessed < size
                     ORDER BY id LIMIT 1000";
        self.logs_by(query).await
    }

    async fn logs_by(&mut self, query: &'static str) -> Result<Vec<LogRow>> {
        let all: Vec<(String, i64, String, i64)> =
            sqlx::query_as(query).fetch_all(self.db().await?.get()).await?;
        let log =
            |(id, size, checkpoint, sealed)| LogRow { id, size, checkpoint, sealed: sealed != 0 };
        Ok(all.into_iter().map(log).collect())
    }

    /// The names of logs that have records and no checkpoint.
    pub async fn stray_logs(&mut self) -> Result<Vec<String>> {
        // Steps from one name to the next in the index, rather than read every record.
        let table = if self.has_segments() { "segments" } else { "records" };
        let query = sqlx::query_scalar(AssertSqlSafe(format!(
            "WITH RECURSIVE names (name) AS (
                 SELECT min(log) FROM {table}
                 UNION ALL
                 SELECT (SELECT min(log) FROM {table} WHERE log > name) FROM names
                 WHERE name IS NOT NULL)
             SELECT name FROM names WHERE name IS NOT NULL AND name NOT IN (SELECT id FROM logs)",
        )));
        Ok(query.fetch_all(self.db().await?.get()).await?)
    }

    /// A page of a log's records from the position `from` on, and where the next page starts.
    pub async fn records(&mut self, log: &str, from: i64) -> Result<(Vec<Row>, Option<i64>)> {
        self.records_in(segments::PAGE, log, from).await
    }

    pub async fn record(&mut self, log: &str, seq: i64) -> Result<Option<Row>> {
        Ok(self.neighbours(log, seq).await?.into_iter().find(|row| row.seq == seq))
    }

    /// The time of the oldest record that is stored.
    pub async fn oldest(&mut self) -> Result<Option<i64>> {
        let query = sqlx::query_scalar("SELECT min(since) FROM segments");
        Ok(query.fetch_one(self.db().await?.get()).await?)
    }

    /// A record, and the later ones that are stored with it.
    pub async fn neighbours(&mut self, log: &str, seq: i64) -> Result<Vec<Row>> {
        Ok(self.records_in(1, log, seq).await?.0)
    }

    /// The same, from this many segments.
    pub async fn records_in(
        &mut self,
        segments: i64,
        log: &str,
        from: i64,
    ) -> Result<(Vec<Row>, Option<i64>)> {
        let (dialect, has_segments) = (self.dialect, self.has_segments());
        let mut db = self.db().await?;
        let (rows, last) = if has_segments {
            let page = segments::of_log(db.get(), Columns::All, log, from, segments).await?;
            let rows = page.iter().flat_map(Segment::rows).filter(|row| row.seq >= from);
            (rows.collect(), page.last().map(|last| last.header.last_seq))
        } else {
            let rows = format1::of_log(db.get(), dialect, log, from, segments).await?;
            let last = rows.last().map(|last| last.seq);
            (rows, last)
        };
        Ok((rows, last.and_then(|last| last.checked_add(1))))
    }

    /// Up to `limit` of a log's gaps, from the position `from` on.
    pub async fn gaps(&mut self, log: &str, from: i64, limit: i64) -> Result<Vec<Gap>> {
        let query = sqlx::query_as(
            "SELECT seq, size, hash, tag FROM gaps WHERE log = $1 AND seq >= $2
             ORDER BY seq LIMIT $3",
        );
        Ok(gaps(query.bind(log).bind(from).bind(limit).fetch_all(self.db().await?.get()).await?))
    }

    /// The logs that hold an actor's records. It reads every leaf, since an index could be damaged.
    pub async fn logs_of(&mut self, actor: &str) -> Result<Vec<String>> {
        let dialect = self.dialect;
        if !self.has_segments() {
            return format1::logs_of(self.db().await?.get(), dialect, actor).await;
        }
        let (mut logs, mut place) = <(Vec<_>, _)>::default();
        loop {
            let page = segments::after(self.db().await?.get(), Columns::Leaves, &mut place).await?;
            if page.is_empty() {
                return Ok(logs);
            }
            logs.extend(page.into_iter().filter(|it| it.names(actor)).map(|it| it.header.log));
            logs.dedup();
            if logs.last() == Some(&place.0) {
                place.1 = i64::MAX;
            }
        }
    }

    pub async fn data_key(&mut self, id: i64) -> Result<Option<DataKey>> {
        let query = sqlx::query_as(
            "SELECT id, actor, since, expires, wrapped FROM data_keys WHERE id = $1",
        );
        Ok(query.bind(id).fetch_optional(self.db().await?.get()).await?.map(data_key))
    }

    pub async fn chunks(&mut self, key: i64, from: i64, count: i64) -> Result<Vec<(i64, Vec<u8>)>> {
        let query = sqlx::query_as(
            "SELECT number, data FROM chunks WHERE data_key = $1 AND number >= $2 AND number < $3",
        );
        Ok(query.bind(key).bind(from).bind(from + count).fetch_all(self.db().await?.get()).await?)
    }

    pub async fn snapshot(&mut self, hash: &str) -> Result<Option<Vec<u8>>> {
        let query = sqlx::query_scalar("SELECT files FROM snapshots WHERE hash = $1").bind(hash);
        Ok(query.fetch_optional(self.db().await?.get()).await?)
    }
}
