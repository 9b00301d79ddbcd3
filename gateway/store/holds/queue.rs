//! Reading holds in bulk: the queue, and the figures of the overview.

use std::fmt::Write;

use jiff::Timestamp;

use super::{Result, Store, holds, yielding_holds};
use crate::model::{ApprovalRequirement, Hold};

/// Holds that share an agent and their rules. There are few such kinds, however many holds.
pub struct Kind {
    pub agent: String,
    pub needs: Vec<ApprovalRequirement>,
    pub count: i64,
    /// When the newest opened, in milliseconds.
    pub newest: i64,
    /// `needs` as the store spells it.
    stored: String,
}

fn kinds(rows: Vec<(String, String, i64, i64)>) -> Result<Vec<Kind>> {
    let kind = |(agent, stored, count, newest): (_, String, _, _)| {
        Ok(Kind { agent, needs: serde_json::from_str(&stored)?, count, newest, stored })
    };
    rows.into_iter().map(kind).collect()
}

/// The kinds of pending hold, of one actor or of all.
pub async fn pending_kinds(store: &Store, actor: Option<&str>) -> Result<Vec<Kind>> {
    let query = sqlx::query_as(
        "SELECT agent, needs, count(*), max(created) FROM holds
         WHERE state = 'pending' AND expires > (SELECT now FROM clock) AND actor = coalesce($1, actor)
         GROUP BY agent, needs",
    );
    kinds(query.bind(actor).fetch_all(&mut *store.connection().await?).await?)
}

pub struct Page<'a> {
    /// Only holds with the rules of one of these.
    pub kinds: &'a [&'a Kind],
    pub agent: Option<&'a str>,
    pub actor: Option<&'a str>,
    /// The id of the last hold on the page before.
    pub after: Option<&'a str>,
    pub most: usize,
}

/// Pending holds, oldest first.
pub async fn pending(store: &Store, page: Page<'_>) -> Result<Vec<Hold>> {
    let needs: std::collections::BTreeSet<_> = page.kinds.iter().map(|k| &k.stored).collect();
    let mut sql = String::from(yielding_holds!(
        "SELECT",
        "FROM holds WHERE state = 'pending' AND expires > (SELECT now FROM clock)
           AND agent = coalesce($1, agent) AND actor = coalesce($2, actor)
           AND (created, id) > (coalesce((SELECT created FROM holds WHERE id = $3), 0), $3)
           AND needs IN (''"
    ));
    for place in 4..needs.len() + 4 {
        let _ = write!(sql, ", ${place}");
    }
    let _ = write!(sql, ") ORDER BY created, id LIMIT {}", page.most);
    let query = sqlx::query(sqlx::AssertSqlSafe(sql)).bind(page.agent).bind(page.actor);
    let query = query.bind(page.after.unwrap_or_default());
    let query = needs.into_iter().fold(query, |query, needs| query.bind(needs));
    holds(query.fetch_all(&mut *store.connection().await?).await?)
}

/// The kinds of hold opened since a time.
pub async fn opened_kinds(store: &Store, since: Timestamp) -> Result<Vec<Kind>> {
    let query = sqlx::query_as(
        "SELECT agent, needs, count(*), max(created) FROM holds WHERE changed >= $1 AND created >= $1
         GROUP BY agent, needs",
    );
    kinds(query.bind(since.as_millisecond()).fetch_all(&mut *store.connection().await?).await?)
}
