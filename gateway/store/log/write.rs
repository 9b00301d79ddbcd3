//! What a commit writes.

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::{Chunk, DataKey, LogRow, Segment};
use crate::store::{Connection, Dialect, Error, Result, Store, millis};

pub(in crate::store) type Statement = Query<'static, Any, AnyArguments>;

/// Each count of rows is a statement to prepare and keep, so larger counts go in steps.
const MAX_ROWS_PER_INSERT: usize = 128;
const STEP: usize = 16;

/// Inserts many rows with few statements. `into` is a table with its list of columns, and `end`
/// follows the values.
pub(in crate::store) async fn insert_all<T>(
    db: &mut Connection,
    dialect: Dialect,
    into: &str,
    end: &str,
    rows: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    bind: impl Fn(Statement, T) -> Statement,
) -> Result<()> {
    // A failure ends the whole transaction, so SQLite need not copy pages to undo one statement.
    let insert = if dialect == Dialect::Postgres { "INSERT" } else { "INSERT OR FAIL" };
    let mut rows = rows.into_iter();
    while rows.len() > 0 {
        let count = match rows.len().min(MAX_ROWS_PER_INSERT) {
            few @ ..STEP => few,
            many => many - many % STEP,
        };
        let values = values(dialect, into.split(',').count(), count);
        let statement = sqlx::query(AssertSqlSafe(format!("{insert} INTO {into} {values} {end}")));
        rows.by_ref().take(count).fold(statement, &bind).execute(&mut *db).await?;
    }
    Ok(())
}

/// SQLite finds a numbered placeholder by a linear search, at every execution.
fn placeholder(dialect: Dialect, index: usize) -> String {
    if dialect == Dialect::Postgres { format!("${}", index + 1) } else { "?".into() }
}

fn values(dialect: Dialect, columns: usize, rows: usize) -> String {
    let mark = |index| placeholder(dialect, index);
    let row = |row| Vec::from_iter((row * columns..(row + 1) * columns).map(mark)).join(", ");
    format!("VALUES ({})", Vec::from_iter((0..rows).map(row)).join("), ("))
}

fn bind_segment(query: Statement, Segment { header, leaves, contents }: &Segment) -> Statement {
    let query = query.bind(&header.log).bind(header.first_seq).bind(header.last_seq);
    query.bind(header.since).bind(header.until).bind(&header.actors).bind(leaves).bind(contents)
}

pub async fn insert_segments(
    db: &mut Connection,
    dialect: Dialect,
    all: Vec<Segment>,
) -> Result<()> {
    let into = "segments (log, first_seq, last_seq, since, until, actors, leaves, contents)";
    insert_all(db, dialect, into, "", &all, bind_segment).await
}

/// Adds segments to a log of the size `from`, and commits, all in one exchange with the database.
///
/// It changes nothing, and says so, if the log's epoch is no longer `epoch`.
pub async fn append(
    store: &Store,
    from: i64,
    epoch: i64,
    to: &LogRow,
    all: &[Segment],
) -> Result<bool> {
    let bind_log =
        |query: Statement| query.bind(to.size).bind(&to.checkpoint).bind(from).bind(epoch);
    let writers = &store.pools().writers;
    if store.dialect == Dialect::Sqlite {
        let statement = format!("INSERT INTO appends {}", values(store.dialect, 12, all.len()));
        let query = sqlx::query(AssertSqlSafe(statement));
        let query = all.iter().fold(query, |query, segment| bind_log(bind_segment(query, segment)));
        return match query.execute(writers).await {
            Err(sqlx::Error::Database(error)) if error.message() == "the log has changed" => {
                Ok(false)
            }
            appended => Ok(appended.map(|_| true)?),
        };
    }
    let values = values(store.dialect, 8, all.len());
    let [size, checkpoint, old_size, old_epoch] =
        std::array::from_fn(|n| placeholder(store.dialect, 8 * all.len() + n));
    let query = sqlx::query(AssertSqlSafe(format!(
        "WITH moved AS (UPDATE logs SET size = {size}, checkpoint = {checkpoint}
                        WHERE id = $1 AND size = {old_size} AND epoch = {old_epoch} RETURNING 1)
         INSERT INTO segments SELECT added.* FROM moved, ({values}) AS added"
    )));
    let query = bind_log(all.iter().fold(query, bind_segment));
    Ok(query.execute(writers).await?.rows_affected() > 0)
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
    // Unlike SELECT FOR UPDATE, this also waits for a row whose insertion has yet to commit. The
    // new epoch voids an `append` that is still on its way.
    let probe = sqlx::query_scalar(
        "INSERT INTO logs (id, size, checkpoint, sealed, witnessed, epoch)
         VALUES ($1, 0, '', 0, 0, 0)
         ON CONFLICT (id) DO UPDATE SET epoch = logs.epoch + 1 RETURNING size",
    );
    let size = probe.bind(log).fetch_one(&mut *db).await?;
    if size == 0 {
        db.rollback().await?
    } else {
        db.commit().await?
    }
    Ok(size)
}

pub async fn insert_keys(db: &mut Connection, dialect: Dialect, keys: Vec<DataKey>) -> Result<()> {
    let into = "data_keys (id, actor, since, expires, wrapped)";
    insert_all(db, dialect, into, "", keys, |query, key| {
        query.bind(key.id).bind(key.actor).bind(key.since).bind(key.expires).bind(key.wrapped)
    })
    .await
}

pub async fn insert_chunks(db: &mut Connection, dialect: Dialect, all: Vec<Chunk>) -> Result<()> {
    insert_all(db, dialect, "chunks (data_key, number, data)", "", all, |query, chunk| {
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

/// Like [`advance`], for a log that stays as it is.
pub async fn lock(db: &mut Connection, log: &str) -> Result<i64> {
    let query = sqlx::query_scalar("UPDATE logs SET epoch = epoch WHERE id = $1 RETURNING epoch");
    Ok(query.bind(log).fetch_one(db).await?)
}
