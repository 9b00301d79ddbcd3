//! What the console asks of the log's records around holds: an actor's last calls.
//!
//! The patterns match a leaf's own members only, since JSON escapes a quote inside a string.

use std::collections::BTreeMap;

use jiff::Timestamp;
use memchr::memmem;

use super::by_actor::newest_spans;
use super::segments::{ByTime, Columns};
use super::{Row, Segment};
use crate::model::Record;
use crate::store::{Result, Store};

/// How many of an actor's spans are searched for its last calls.
const RECENT_SPANS: i64 = 1000;
/// How many of the newest segments are searched for an agent.
const RECENT_SEGMENTS: i64 = 20_000;

pub(super) fn leaves(page: &[Segment]) -> impl Iterator<Item = Row> {
    page.iter().filter_map(Segment::unpack_leaves).flatten()
}

fn has(row: &Row, text: &str) -> bool {
    memmem::find(&row.leaf, text.as_bytes()).is_some()
}

pub async fn has_actor(store: &Store, actor: &str) -> Result<bool> {
    Ok(!newest(store, actor, i64::MAX, 1, |_| true).await?.is_empty())
}

/// An actor's last decisions up to a time, apart from those on one hold.
pub async fn latest(
    store: &Store,
    actor: &str,
    hold: &str,
    until: Timestamp,
    limit: usize,
) -> Result<Vec<Record>> {
    let hold = format!(r#""hold":"{hold}""#);
    let wanted = |row: &Row| has(row, r#""kind":"decision""#) && !has(row, &hold);
    let rows = newest(store, actor, until.as_millisecond(), limit, wanted).await?;
    rows.iter().map(|row| Ok(serde_json::from_slice(&row.leaf)?)).collect()
}

async fn newest(
    store: &Store,
    actor: &str,
    until: i64,
    limit: usize,
    wanted: impl Fn(&Row) -> bool,
) -> Result<Vec<Row>> {
    let db = &mut *store.connection().await?;
    let mut found = BTreeMap::new();
    for span in newest_spans(db, store.dialect, actor, until, RECENT_SPANS).await? {
        if found.keys().nth_back(limit - 1).is_some_and(|(time, _, _)| span.until < *time) {
            break;
        }
        let page = span.fetch(db, store.dialect, Columns::Leaves, actor).await?;
        let own = leaves(&page).filter(|row| row.actor.as_deref() == Some(actor.as_bytes()));
        found.extend(
            own.filter(|row| row.time <= until && wanted(row)).map(|row| (row.sort_key(), row)),
        );
    }
    Ok(found.into_values().rev().take(limit).collect())
}

/// Whether an agent is in the newest records. No index covers agents, so the search is bounded.
pub async fn has_recent_agent(store: &Store, agent: &str) -> Result<bool> {
    let db = &mut *store.connection().await?;
    let oldest =
        sqlx::query_scalar("SELECT since FROM segments ORDER BY since DESC LIMIT 1 OFFSET $1");
    let oldest = oldest.bind(RECENT_SEGMENTS).fetch_optional(&mut *db).await?;
    let member = format!(r#""agent":{}"#, serde_json::to_string(agent)?);
    let mut by_time = ByTime::new(oldest.unwrap_or(i64::MIN), i64::MAX);
    loop {
        let page = by_time.page(db, Columns::Leaves).await?;
        if page.is_empty() || leaves(&page).any(|row| has(&row, &member)) {
            return Ok(!page.is_empty());
        }
    }
}
