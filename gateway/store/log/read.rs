//! Reading the log.

use sqlx::AssertSqlSafe;

use super::by_actor::records_by_actor;
use super::files::REWRITTEN;
use super::{DataKey, Gap, LogRow, Row, SortKey};
use crate::store::postgres::PLANNER;
use crate::store::{Connection, Dialect, ReadConnection, Result, Store};

/// Where the log is read from.
pub struct Source {
    /// `None` behind a pooler, whose sessions and locks a slow reader must not hold on to.
    held: Option<ReadConnection>,
    store: Store,
    pub(super) dialect: Dialect,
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

/// What the database can narrow a search by. The caller checks each row exactly.
#[derive(Debug, Default)]
pub struct Prefilter {
    pub actor: Option<String>,
    pub until: Option<i64>,
    /// A leaf must contain all the pieces of text in one of these lists.
    pub any_of: Vec<Vec<String>>,
}

pub(super) type Columns = (String, i64, i64, Option<Vec<u8>>, Vec<u8>, Vec<u8>, Option<Vec<u8>>);

/// A statement that reads the [`Columns`] of the records that `rest` chooses.
pub(super) fn records_where(dialect: Dialect, rest: &str) -> AssertSqlSafe<String> {
    select(dialect, "records", rest)
}

/// The same, where `rest` names an actor.
pub(super) fn timeline_where(dialect: Dialect, rest: &str) -> AssertSqlSafe<String> {
    select(dialect, &records_by_actor(dialect), rest)
}

fn select(dialect: Dialect, from: &str, rest: &str) -> AssertSqlSafe<String> {
    let text = match dialect {
        Dialect::Sqlite => "CAST(actor AS BLOB), CAST(leaf AS BLOB)",
        Dialect::Postgres => "convert_to(actor, 'UTF8'), convert_to(leaf, 'UTF8')",
    };
    AssertSqlSafe(format!("SELECT log, seq, time, {text}, tag, content FROM {from} WHERE {rest}"))
}

/// The SQL function that gives the place of one text in another, counting from 1, or else 0.
pub(super) fn find_function(dialect: Dialect) -> &'static str {
    if dialect == Dialect::Sqlite { "instr" } else { "strpos" }
}

/// The text by which a leaf names its actor.
pub fn actor_member(actor: &str) -> String {
    format!(r#","actor":{},"#, serde_json::json!(actor))
}

pub(super) fn rows(all: Vec<Columns>) -> Vec<Row> {
    let row = |(log, seq, time, actor, leaf, tag, content)| Row {
        log,
        seq,
        time,
        actor,
        leaf,
        tag,
        content,
    };
    all.into_iter().map(row).collect()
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
    pub async fn live(store: &Store) -> Result<Self> {
        let held = match store.pools().is_behind_pooler() {
            true => None,
            false => Some(store.connection().await?),
        };
        Ok(Self { held, store: store.clone(), dialect: store.dialect })
    }

    /// Every query sees the store as the first one did, whatever gateways write meanwhile.
    pub async fn consistent(store: &Store) -> Result<Self> {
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
        Ok(Self { held, store: store.clone(), dialect: store.dialect })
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
        let query = sqlx::query_scalar(
            "WITH RECURSIVE names (name) AS (
                 SELECT min(log) FROM records
                 UNION ALL
                 SELECT (SELECT min(log) FROM records WHERE log > name) FROM names
                 WHERE name IS NOT NULL)
             SELECT name FROM names WHERE name IS NOT NULL AND name NOT IN (SELECT id FROM logs)",
        );
        Ok(query.fetch_all(self.db().await?.get()).await?)
    }

    /// Up to `limit` of a log's records, from the position `from` on.
    pub async fn records(&mut self, log: &str, from: i64, limit: i64) -> Result<Vec<Row>> {
        let query = records_where(self.dialect, "log = $1 AND seq >= $2 ORDER BY seq LIMIT $3");
        let query = sqlx::query_as(query).bind(log).bind(from).bind(limit);
        Ok(rows(query.fetch_all(self.db().await?.get()).await?))
    }

    /// The same for its gaps.
    pub async fn gaps(&mut self, log: &str, from: i64, limit: i64) -> Result<Vec<Gap>> {
        let query = sqlx::query_as(
            "SELECT seq, size, hash, tag FROM gaps WHERE log = $1 AND seq >= $2
             ORDER BY seq LIMIT $3",
        );
        Ok(gaps(query.bind(log).bind(from).bind(limit).fetch_all(self.db().await?.get()).await?))
    }

    /// Up to `limit` records in time order, starting after `after`.
    pub async fn search(
        &mut self,
        by: &Prefilter,
        after: &SortKey,
        limit: i64,
    ) -> Result<Vec<Row>> {
        let find = find_function(self.dialect);
        let mut texts = Vec::new();
        let mut rest = "(time, log, seq) > ($1, $2, $3)".to_owned();
        let mut mark = |text| {
            texts.push(text);
            texts.len() + 5
        };
        if let Some(actor) = &by.actor {
            rest += &format!(" AND actor = ${}", mark(actor));
        }
        let mut lists = Vec::new();
        for needles in &by.any_of {
            let tests =
                needles.iter().map(|needle| format!(" AND {find}(leaf, ${}) > 0", mark(needle)));
            lists.push(format!("1 = 1{}", tests.collect::<String>()));
        }
        if !lists.is_empty() {
            rest += &format!(" AND ({})", lists.join(" OR "));
        }
        // PostgreSQL's text cannot hold NUL, and no record does.
        if texts.iter().any(|text| text.contains('\0')) || after.1.contains('\0') {
            return Ok(Vec::new());
        }
        rest += " AND time < $4 ORDER BY time, log, seq LIMIT $5";
        let select = if by.actor.is_some() { timeline_where } else { records_where };
        let query = sqlx::query_as(select(self.dialect, &rest));
        let query = query.bind(after.0).bind(&after.1).bind(after.2);
        let query = query.bind(by.until.unwrap_or(i64::MAX)).bind(limit);
        let query = texts.into_iter().fold(query, |query, text| query.bind(text));
        Ok(rows(query.fetch_all(self.db().await?.get()).await?))
    }

    /// The logs that hold an actor's records. It reads every leaf, since an index could be damaged.
    pub async fn logs_of(&mut self, actor: &str) -> Result<Vec<String>> {
        let find = find_function(self.dialect);
        let query = sqlx::query_scalar(AssertSqlSafe(format!(
            "SELECT DISTINCT log FROM records WHERE {find}(leaf, $1) > 0"
        )));
        Ok(query.bind(actor_member(actor)).fetch_all(self.db().await?.get()).await?)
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
