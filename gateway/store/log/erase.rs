//! Removing content and records, and the legal holds that prevent it.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use sqlx::AssertSqlSafe;

use super::read::{data_key, gaps};
use super::write::insert_all;
use super::{DataKey, Gap};
use crate::store::{Connection, Dialect, Result, Store, holds, time};

/// The actors whose past is kept although it is older than `$1`. A hold's call is recorded a
/// moment before the hold is made, and by another clock.
pub(in crate::store) const EXEMPT_ACTORS: &str = "(SELECT actor FROM legal_holds
    UNION SELECT actor FROM holds WHERE created - 60000 < $1
      AND (state IN ('pending', 'approved', 'rejected', 'running')
           OR result_record IS NOT NULL AND expires > (SELECT now FROM clock)))";

const CHUNKS_PER_STEP: i64 = 512;

#[derive(Debug, serde::Serialize)]
pub struct LegalHold {
    #[serde(rename = "id")]
    pub actor: String,
    pub reason: String,
    pub by: String,
    pub since: Timestamp,
}

/// One erasure at a time, and no legal hold is placed in the middle of one.
pub async fn lock_erasure(db: &mut Connection, dialect: Dialect) -> Result<()> {
    // No actor's id holds a line feed.
    holds::lock(db, dialect, "\nerasure").await
}

/// Forgets those from over a day before, for which no record can still be waiting.
pub async fn note_erasure(db: &mut Connection, actor: &str, time: i64) -> Result<()> {
    let forget = sqlx::query("DELETE FROM erasures WHERE actor = $1 OR time < $2");
    forget.bind(actor).bind(time - 86_400_000).execute(&mut *db).await?;
    let note = sqlx::query("INSERT INTO erasures (actor, time) VALUES ($1, $2)");
    note.bind(actor).bind(time).execute(db).await?;
    Ok(())
}

/// Each actor with the time of its erasure.
pub async fn recent_erasures(db: &mut Connection) -> Result<Vec<(String, i64)>> {
    Ok(sqlx::query_as("SELECT actor, time FROM erasures").fetch_all(db).await?)
}

pub async fn keys_of(db: &mut Connection, actor: &str) -> Result<Vec<DataKey>> {
    let query = "SELECT id, actor, since, expires, wrapped FROM data_keys WHERE actor = $1";
    Ok(sqlx::query_as(query).bind(actor).fetch_all(db).await?.into_iter().map(data_key).collect())
}

pub async fn exempt_actors(db: &mut Connection, before: i64) -> Result<HashSet<String>> {
    let query = format!("SELECT actor FROM {EXEMPT_ACTORS} AS exempt");
    Ok(sqlx::query_scalar(AssertSqlSafe(query))
        .bind(before)
        .fetch_all(db)
        .await?
        .into_iter()
        .collect())
}

/// The next keys to content that retention may remove, oldest first, after a `since` and an id.
pub async fn keys_before(
    db: &mut Connection,
    before: i64,
    after: (i64, i64),
) -> Result<Vec<DataKey>> {
    let query = sqlx::query_as(AssertSqlSafe(format!(
        "SELECT id, actor, since, expires, wrapped FROM data_keys
         WHERE since < $1 AND (since, id) > ($2, $3) AND actor NOT IN {EXEMPT_ACTORS}
         ORDER BY since, id LIMIT 20000"
    )));
    let keys = query.bind(before).bind(after.0).bind(after.1).fetch_all(db).await?;
    Ok(keys.into_iter().map(data_key).collect())
}

/// Its chunks can then no longer be read. [`delete_keyless_chunks`] frees their space.
pub async fn delete_key(db: &mut Connection, id: i64) -> Result<()> {
    sqlx::query("DELETE FROM data_keys WHERE id = $1").bind(id).execute(db).await?;
    Ok(())
}

/// In steps, so that calls are recorded in between.
pub async fn delete_keyless_chunks(store: &Store) -> Result<()> {
    // Steps from one key to the next in the index, rather than read every chunk.
    let keys = sqlx::query_scalar(
        "WITH RECURSIVE used (id) AS (
             SELECT min(data_key) FROM chunks
             UNION ALL
             SELECT (SELECT min(data_key) FROM chunks WHERE data_key > used.id) FROM used
             WHERE id IS NOT NULL)
         SELECT id FROM used
         WHERE id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM data_keys WHERE data_keys.id = used.id)",
    );
    let mut keys: Vec<i64> = keys.fetch_all(&mut *store.connection().await?).await?;
    while !keys.is_empty() {
        let mut db = store.begin().await?;
        let mut room = CHUNKS_PER_STEP;
        while let Some(key) = keys.last().filter(|_| room > 0) {
            let query = sqlx::query(
                "DELETE FROM chunks WHERE data_key = $1
                 AND number IN (SELECT number FROM chunks WHERE data_key = $1 ORDER BY number LIMIT $2)
                 AND NOT EXISTS (SELECT 1 FROM data_keys WHERE id = $1)",
            );
            let deleted =
                query.bind(key).bind(room).execute(&mut *db).await?.rows_affected().cast_signed();
            if deleted < room {
                keys.pop();
            }
            room -= deleted.max(1);
        }
        db.commit().await?;
        tokio::time::sleep(super::STEP_PAUSE).await;
    }
    Ok(())
}

/// Takes out the gaps that could join one between `first` and `last`.
pub async fn take_gaps(db: &mut Connection, log: &str, first: i64, last: i64) -> Result<Vec<Gap>> {
    // A tree has at most 64 levels, so no more neighbours than that can join on either side.
    let query = sqlx::query_as(
        "DELETE FROM gaps WHERE log = $1 AND (seq BETWEEN $2 AND $3
           OR seq IN (SELECT seq FROM gaps WHERE log = $1 AND seq < $2 ORDER BY seq DESC LIMIT 64)
           OR seq IN (SELECT seq FROM gaps WHERE log = $1 AND seq > $3 ORDER BY seq LIMIT 64))
         RETURNING seq, size, hash, tag",
    );
    Ok(gaps(query.bind(log).bind(first).bind(last).fetch_all(db).await?))
}

pub async fn insert_gaps(
    db: &mut Connection,
    dialect: Dialect,
    log: &str,
    all: Vec<Gap>,
) -> Result<()> {
    insert_all(db, dialect, "gaps (log, seq, size, hash, tag)", "", all, |query, gap| {
        query.bind(log).bind(gap.seq).bind(gap.size).bind(gap.hash).bind(gap.tag)
    })
    .await
}

pub async fn delete_holds_of(db: &mut Connection, dialect: Dialect, actor: &str) -> Result<()> {
    holds::lock(db, dialect, actor).await?;
    for delete in ["DELETE FROM grants WHERE actor = $1", "DELETE FROM holds WHERE actor = $1"] {
        sqlx::query(delete).bind(actor).execute(&mut *db).await?;
    }
    Ok(())
}

/// Removes holds that ended before a time, since they carry an approver's reason.
pub async fn delete_holds_before(db: &mut Connection, before: i64) -> Result<()> {
    let query = sqlx::query(AssertSqlSafe(format!(
        "DELETE FROM holds WHERE changed < $1 AND actor NOT IN {EXEMPT_ACTORS}"
    )));
    query.bind(before).execute(&mut *db).await?;
    let orphans =
        "DELETE FROM grants WHERE NOT EXISTS (SELECT 1 FROM holds WHERE id = grants.hold)";
    sqlx::query(orphans).execute(db).await?;
    Ok(())
}

pub async fn legal_holds(db: &mut Connection) -> Result<Vec<LegalHold>> {
    let query = "SELECT actor, reason, placed_by, since FROM legal_holds ORDER BY since";
    let all: Vec<(String, String, String, i64)> = sqlx::query_as(query).fetch_all(db).await?;
    let hold =
        |(actor, reason, by, since)| Ok(LegalHold { actor, reason, by, since: time(since)? });
    all.into_iter().map(hold).collect()
}

pub async fn place_legal_hold(db: &mut Connection, actor: &str, why: &str, by: &str) -> Result<()> {
    let query = sqlx::query(
        "INSERT INTO legal_holds (actor, reason, placed_by, since)
         VALUES ($1, $2, $3, (SELECT now FROM clock))
         ON CONFLICT (actor) DO UPDATE SET reason = $2",
    );
    query.bind(actor).bind(why).bind(by).execute(db).await?;
    Ok(())
}

/// Says whether there was one.
pub async fn lift_legal_hold(db: &mut Connection, actor: &str) -> Result<bool> {
    let query = sqlx::query("DELETE FROM legal_holds WHERE actor = $1").bind(actor);
    Ok(query.execute(db).await?.rows_affected() > 0)
}

pub async fn log_sizes(db: &mut Connection) -> Result<HashMap<String, i64>> {
    Ok(sqlx::query_as("SELECT id, size FROM logs").fetch_all(db).await?.into_iter().collect())
}
