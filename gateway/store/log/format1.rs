//! The table `records` of store format 1, with a row for each record.
//!
//! A gateway moves it into segments. Until then, commands read it and add to it as it is.

use sqlx::AssertSqlSafe;

use super::read::{actor_member, find_function};
use super::segment::Segment;
use super::write::{insert_all, insert_segments};
use super::{Row, SortKey};
use crate::store::migrations::SEGMENTS;
use crate::store::{Connection, Dialect, Error, Result};

const PAGE: i64 = 1024;

type Columns = (String, i64, i64, Option<Vec<u8>>, Vec<u8>, Vec<u8>, Option<Vec<u8>>);

/// Text is read as bytes, so that damage to it can be named.
fn select(dialect: Dialect, rest: &str) -> AssertSqlSafe<String> {
    let text = match dialect {
        Dialect::Sqlite => "CAST(actor AS BLOB), CAST(leaf AS BLOB)",
        Dialect::Postgres => "convert_to(actor, 'UTF8'), convert_to(leaf, 'UTF8')",
    };
    AssertSqlSafe(format!("SELECT log, seq, time, {text}, tag, content FROM records {rest}"))
}

fn rows(all: Vec<Columns>) -> Vec<Row> {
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

/// Follows each read, which may have missed records if a gateway has begun to move them.
async fn check_unmoved(db: &mut Connection) -> Result<()> {
    let query = sqlx::query("SELECT 1 FROM _sqlx_migrations WHERE version = $1").bind(SEGMENTS);
    query.fetch_optional(db).await?.map_or(Ok(()), |_| Err(Error::Migrated))
}

pub(super) async fn of_log(
    db: &mut Connection,
    dialect: Dialect,
    log: &str,
    from: i64,
    limit: i64,
) -> Result<Vec<Row>> {
    let query =
        sqlx::query_as(select(dialect, "WHERE log = $1 AND seq >= $2 ORDER BY seq LIMIT $3"));
    let page = rows(query.bind(log).bind(from).bind(limit).fetch_all(&mut *db).await?);
    check_unmoved(db).await.map(|()| page)
}

/// The next page after the place `after`, which it moves on.
pub(super) async fn by_time(
    db: &mut Connection,
    dialect: Dialect,
    actor: Option<&str>,
    after: &mut SortKey,
) -> Result<Vec<Row>> {
    let of_actor = if actor.is_some() { "actor = $5" } else { "$5 = ''" };
    let rest = format!(
        "WHERE (time, log, seq) > ($1, $2, $3) AND {of_actor} ORDER BY time, log, seq LIMIT $4"
    );
    let query = sqlx::query_as(select(dialect, &rest)).bind(after.0).bind(&after.1).bind(after.2);
    let page = rows(query.bind(PAGE).bind(actor.unwrap_or_default()).fetch_all(&mut *db).await?);
    check_unmoved(db).await?;
    if let Some(last) = page.last() {
        *after = last.sort_key();
    }
    Ok(page)
}

pub(super) async fn logs_of(
    db: &mut Connection,
    dialect: Dialect,
    actor: &str,
) -> Result<Vec<String>> {
    let find = find_function(dialect);
    let query = format!("SELECT DISTINCT log FROM records WHERE {find}(leaf, $1) > 0");
    let query = sqlx::query_scalar(AssertSqlSafe(query)).bind(actor_member(actor));
    let logs = query.fetch_all(&mut *db).await?;
    check_unmoved(db).await.map(|()| logs)
}

pub async fn insert(db: &mut Connection, dialect: Dialect, segments: &[Segment]) -> Result<()> {
    let rows = Vec::from_iter(segments.iter().flat_map(Segment::rows));
    let into = "records (log, seq, time, actor, leaf, tag, content)";
    insert_all(db, dialect, into, "", &rows, |query, row| {
        let actor = row.actor.as_deref().map(String::from_utf8_lossy).map(String::from);
        let query = query.bind(&row.log).bind(row.seq).bind(row.time).bind(actor);
        query
            .bind(String::from_utf8_lossy(&row.leaf).into_owned())
            .bind(&row.tag)
            .bind(&row.content)
    })
    .await
}

/// Moves the next records after the position `after` into segments. Says how many.
pub(in crate::store) async fn move_some(
    db: &mut Connection,
    dialect: Dialect,
    after: &mut (String, i64),
) -> Result<i64> {
    let query = select(dialect, "WHERE (log, seq) > ($1, $2) ORDER BY log, seq LIMIT $3");
    let query = sqlx::query_as(query).bind(&after.0).bind(after.1).bind(4 * PAGE);
    let page = rows(query.fetch_all(&mut *db).await?);
    let Some(last) = page.last().map(|last| (last.log.clone(), last.seq)) else { return Ok(0) };
    let delete =
        sqlx::query("DELETE FROM records WHERE (log, seq) > ($1, $2) AND (log, seq) <= ($3, $4)");
    delete.bind(&after.0).bind(after.1).bind(&last.0).bind(last.1).execute(&mut *db).await?;
    *after = last;
    let count = page.len() as i64;
    insert_segments(db, dialect, Segment::pack(page)?).await.map(|()| count)
}
