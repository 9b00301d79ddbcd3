//! What a commit writes.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::{Chunk, DataKey, LogRow, Row};
use crate::store::{Connection, Dialect, Error, Result, Store, millis};

pub(super) type Statement = Query<'static, Any, AnyArguments>;

/// Each count of rows is a statement to prepare and keep, so larger counts go in steps.
const MAX_ROWS_PER_INSERT: usize = 128;
const STEP: usize = 16;

/// Inserts many rows with few statements. `into` is a table with its list of columns.
pub(super) async fn insert_all<T>(
    db: &mut Connection,
    dialect: Dialect,
    into: &'static str,
    rows: Vec<T>,
    bind: impl Fn(Statement, T) -> Statement,
) -> Result<()> {
    let mut rows = rows.into_iter();
    while rows.len() > 0 {
        let count = match rows.len().min(MAX_ROWS_PER_INSERT) {
            few @ ..STEP => few,
            many => many - many % STEP,
        };
        let statement = sqlx::query(AssertSqlSafe(insert_statement(dialect, into, count)));
        rows.by_ref().take(count).fold(statement, &bind).execute(&mut *db).await?;
    }
    Ok(())
}

fn insert_statement(dialect: Dialect, into: &'static str, rows: usize) -> Arc<str> {
    type Shape = (bool, &'static str, usize);
    static STATEMENTS: LazyLock<Mutex<HashMap<Shape, Arc<str>>>> = LazyLock::new(Mutex::default);
    // SQLite finds a numbered placeholder by a linear search, at every execution.
    let numbered = dialect == Dialect::Postgres;
    // A failure ends the whole transaction, so SQLite need not copy pages to undo one statement.
    let insert = if numbered { "INSERT" } else { "INSERT OR FAIL" };
    let make = || {
        let columns = into.split(',').count();
        let mark = |n: usize| if numbered { format!("${}", n + 1) } else { "?".into() };
        let row = |row| Vec::from_iter((row * columns..(row + 1) * columns).map(mark)).join(", ");
        let values = Vec::from_iter((0..rows).map(row)).join("), (");
        format!("{insert} INTO {into} VALUES ({values})").into()
    };
    STATEMENTS.lock().entry((numbered, into, rows)).or_insert_with(make).clone()
}

/// Moves a log on from the size `from`, and returns its epoch. The log's row stays locked, so an
/// erasure comes wholly before this transaction or wholly after it.
pub async fn advance(db: &mut Connection, from: i64, to: &LogRow) -> Result<i64> {
    let query = sqlx::query_scalar(match from {
        0 => {
            "INSERT INTO logs (size, checkpoint, sealed, id, witnessed, epoch)
             VALUES ($1, $2, $3, $4, $5, 0) RETURNING epoch"
        }
        _ => {
            "UPDATE logs SET size = $1, checkpoint = $2, sealed = $3
             WHERE id = $4 AND size = $5 RETURNING epoch"
        }
    });
    let query = query.bind(to.size).bind(&to.checkpoint).bind(i64::from(to.sealed)).bind(&to.id);
    let epoch = query.bind(from).fetch_all(db).await?.pop();
    epoch.ok_or_else(|| Error::Unreadable(format!("log {} is not as it was left", to.id)))
}

/// The size of a log that nobody writes any more, once any transaction still open on it has ended.
/// It is 0 if the log was never stored.
pub async fn final_size(store: &Store, log: &str) -> Result<i64> {
    // On SQLite, this alone waits for the last writer.
    let mut db = store.begin().await?;
    if store.dialect == Dialect::Postgres {
        // A caller that gave up would otherwise leave this connection waiting.
        let limit = format!("SET LOCAL lock_timeout = {}", millis(store.timeout));
        sqlx::raw_sql(AssertSqlSafe(limit)).execute(&mut *db).await?;
    }
    // Unlike SELECT FOR UPDATE, this also waits for a row whose insertion has yet to commit.
    let probe = sqlx::query_scalar(
        "INSERT INTO logs (id, size, checkpoint, sealed, witnessed, epoch)
         VALUES ($1, 0, '', 0, 0, 0)
         ON CONFLICT (id) DO UPDATE SET size = logs.size RETURNING size",
    );
    let size = probe.bind(log).fetch_one(&mut *db).await?;
    db.rollback().await?;
    Ok(size)
}

pub async fn insert_records(db: &mut Connection, dialect: Dialect, rows: Vec<Row>) -> Result<()> {
    let into = "records (log, seq, time, actor, leaf, tag, content)";
    // The lossy conversion is slow even where nothing is lost.
    let text = |bytes: Vec<u8>| {
        String::from_utf8(bytes)
            .unwrap_or_else(|damaged| String::from_utf8_lossy(damaged.as_bytes()).into())
    };
    insert_all(db, dialect, into, rows, |query, row| {
        let query = query.bind(row.log).bind(row.seq).bind(row.time).bind(row.actor.map(text));
        query.bind(text(row.leaf)).bind(row.tag).bind(row.content)
    })
    .await
}

pub async fn insert_keys(db: &mut Connection, dialect: Dialect, keys: Vec<DataKey>) -> Result<()> {
    let into = "data_keys (id, actor, since, expires, wrapped)";
    insert_all(db, dialect, into, keys, |query, key| {
        query.bind(key.id).bind(key.actor).bind(key.since).bind(key.expires).bind(key.wrapped)
    })
    .await
}

pub async fn insert_chunks(db: &mut Connection, dialect: Dialect, all: Vec<Chunk>) -> Result<()> {
    insert_all(db, dialect, "chunks (data_key, number, data)", all, |query, chunk| {
        query.bind(chunk.data_key).bind(chunk.number).bind(chunk.data)
    })
    .await
}

/// Of two processes that add the same generation, the first wins.
pub async fn insert_signing_key(db: &mut Connection, generation: i64, key: Vec<u8>) -> Result<()> {
    let query = "INSERT INTO signing_keys (generation, wrapped) VALUES ($1, $2)
                 ON CONFLICT (generation) DO NOTHING";
    sqlx::query(query).bind(generation).bind(key).execute(db).await?;
    Ok(())
}

/// Makes every writer drop the keys that it holds, and wait for this transaction.
pub async fn next_epoch(db: &mut Connection) -> Result<()> {
    sqlx::query("UPDATE logs SET epoch = epoch + 1 WHERE sealed = 0").execute(db).await?;
    Ok(())
}

pub async fn mark_witnessed(db: &mut Connection, log: &str, size: i64) -> Result<()> {
    let query = sqlx::query("UPDATE logs SET witnessed = $1 WHERE id = $2 AND witnessed < $1");
    query.bind(size).bind(log).execute(db).await?;
    Ok(())
}

/// Takes out the keys with the next few ids after `after`, to be put back under another secret.
pub async fn take_keys(db: &mut Connection, after: i64) -> Result<Vec<DataKey>> {
    let query = sqlx::query_as(
        "DELETE FROM data_keys
         WHERE id IN (SELECT id FROM data_keys WHERE id > $1 ORDER BY id LIMIT 1024)
         RETURNING id, actor, since, expires, wrapped",
    );
    Ok(query.bind(after).fetch_all(db).await?.into_iter().map(super::read::data_key).collect())
}

pub async fn take_signing_keys(db: &mut Connection) -> Result<Vec<(i64, Vec<u8>)>> {
    let query = sqlx::query_as("DELETE FROM signing_keys RETURNING generation, wrapped");
    Ok(query.fetch_all(db).await?)
}

/// The greatest of the logs' ids, which sort by age.
pub async fn newest_log(db: &mut Connection) -> Result<String> {
    Ok(sqlx::query_scalar("SELECT coalesce(max(id), '') FROM logs").fetch_one(db).await?)
}
