//! What the console asks of the log's records around holds: totals, and an actor's last calls.
//!
//! The patterns match a leaf's own members only, since JSON escapes a quote inside a string.

use std::time::Duration;

use jiff::Timestamp;
use sqlx::AssertSqlSafe;

use super::by_actor::records_by_actor;
use crate::model::{Record, Verdict};
use crate::store::{Dialect, Result, Store, millis};

/// How many calls had each verdict in each `bucket` since a time, by the bucket's place.
/// A held call counts once, however often it is retried.
pub async fn verdict_counts(
    store: &Store,
    since: Timestamp,
    bucket: Duration,
) -> Result<Vec<(i64, Verdict, i64)>> {
    let query = sqlx::query_as(
        r#"SELECT (time - $1) / $2,
                  CASE WHEN leaf LIKE '%"verdict":"allow"%' THEN 'allow'
                       WHEN leaf LIKE '%"verdict":"deny"%' THEN 'deny'
                       WHEN leaf LIKE '%"state":"pending"%' THEN 'hold' ELSE '' END, count(*)
           FROM records WHERE time >= $1 GROUP BY 1, 2"#,
    );
    let query = query.bind(since.as_millisecond()).bind(millis(bucket));
    let rows: Vec<(i64, String, i64)> = query.fetch_all(&mut *store.connection().await?).await?;
    let rows = rows.into_iter().filter(|(_, verdict, _)| !verdict.is_empty());
    rows.map(|(place, verdict, n)| Ok((place, serde_json::from_value(verdict.into())?, n)))
        .collect()
}

/// The hosts with most HTTP calls that policy denied, or that a check beneath it stopped.
pub async fn blocked_hosts(
    store: &Store,
    since: Timestamp,
    limit: i64,
) -> Result<Vec<(String, i64)>> {
    // PostgreSQL's JSON operators fail on a leaf with an escaped NUL anywhere in it.
    let member = |leaf: &str, name: &str| match store.dialect {
        Dialect::Sqlite => format!("({leaf} ->> '{name}')"),
        Dialect::Postgres => format!(r#"substring({leaf} FROM '"{name}":"([^"]*)"')"#),
    };
    let host = member("leaf", "resource");
    let call = member("outcome.leaf", "call");
    let query = sqlx::query_as(AssertSqlSafe(format!(
        r#"SELECT {host}, count(*) FROM (
               SELECT leaf FROM records
               WHERE time >= $1 AND (leaf LIKE '%"verdict":"deny"%' OR leaf LIKE '%"code":"blocked"%')
               UNION ALL
               SELECT decision.leaf FROM records AS outcome JOIN records AS decision
                 ON decision.log = outcome.log
                AND decision.seq = CAST(substr({call}, length(outcome.log) + 2) AS BIGINT)
               WHERE outcome.time >= $1 AND outcome.leaf LIKE '%"ending":"blocked"%'
           ) AS blocked WHERE leaf NOT LIKE '%"door":"mcp"%' AND {host} IS NOT NULL
           GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT $2"#
    )));
    Ok(query
        .bind(since.as_millisecond())
        .bind(limit)
        .fetch_all(&mut *store.connection().await?)
        .await?)
}

pub async fn has_actor(store: &Store, actor: &str) -> Result<bool> {
    let query =
        format!("SELECT seq FROM {} WHERE actor = $1 LIMIT 1", records_by_actor(store.dialect));
    let query = sqlx::query(AssertSqlSafe(query)).bind(actor);
    Ok(query.fetch_optional(&mut *store.connection().await?).await?.is_some())
}

/// An actor's newest decisions, apart from those on one hold.
pub async fn latest(store: &Store, actor: &str, hold: &str, limit: i64) -> Result<Vec<Record>> {
    let query = sqlx::query_scalar(AssertSqlSafe(format!(
        r#"SELECT leaf, time, log, seq FROM {}
           WHERE actor = $1 AND leaf LIKE '%"kind":"decision"%' AND leaf NOT LIKE $2
           ORDER BY time DESC, log DESC, seq DESC LIMIT $3"#,
        records_by_actor(store.dialect)
    )));
    let query = query.bind(actor).bind(format!(r#"%"hold":"{hold}"%"#)).bind(limit);
    let leaves: Vec<String> = query.fetch_all(&mut *store.connection().await?).await?;
    leaves.iter().map(|leaf| Ok(serde_json::from_str(leaf)?)).collect()
}

/// Whether an agent is in the newest records. No index covers agents, so the search is bounded.
pub async fn has_recent_agent(store: &Store, agent: &str) -> Result<bool> {
    // SQLite's LIKE would ignore letter case.
    let query = sqlx::query(
        "SELECT seq FROM (SELECT seq, leaf FROM records ORDER BY time DESC LIMIT 100000) AS newest
         WHERE replace(leaf, $1, '') <> leaf LIMIT 1",
    );
    let member = format!(r#""agent":{}"#, serde_json::to_string(agent)?);
    Ok(query.bind(member).fetch_optional(&mut *store.connection().await?).await?.is_some())
}
