//! The index that finds an actor's segments.
//!
//! Keeping it up at each commit would write a page for each actor, so it is made later and in bulk.
//! Until then a segment is found by its own list of actors.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::{Value, json};
use sqlx::AssertSqlSafe;

use super::Row;
use super::read::find_function;
use super::segment::{Header, Segment, actor_hash, minute_of};
use super::segments::{self, Columns};
use super::write::insert_all;
use crate::store::{Connection, Dialect, Result, Store, json_items};

/// How many segments are indexed at once. A writer leaves no more than that unindexed.
pub const INDEX_SEGMENTS: usize = 512;
/// How many of its actor's segments one entry covers, and so one query fetches.
const SPAN_SEGMENTS: usize = 16;
/// How many entries one transaction adds, while SQLite's other writers wait.
const ENTRIES_PER_STEP: usize = 256;
const SPANS_PER_PAGE: i64 = 64;

/// A stretch of one log, within one minute, in which an actor has records.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub since: i64,
    pub log: String,
    /// The last positions of its first and last segments.
    pub from_seq: i64,
    pub to_seq: i64,
    pub until: i64,
}

/// Goes through an actor's spans from a time on, by their earliest times.
pub(super) struct Spans {
    hash: String,
    from: i64,
    unindexed: VecDeque<Span>,
    indexed: VecDeque<Span>,
    /// Where the next page of the index starts, if there is one.
    after: Option<Span>,
}

/// Joins one actor's segments, which come in the order of their logs and positions.
fn spans<'a>(headers: impl IntoIterator<Item = &'a Header>) -> Vec<Span> {
    let mut spans = Vec::<Span>::new();
    let mut count = 0;
    for Header { log, last_seq, since, until, .. } in headers {
        let joins = |span: &&mut Span| {
            count < SPAN_SEGMENTS && span.log == *log && minute_of(span.since) == minute_of(*since)
        };
        if let Some(span) = spans.last_mut().filter(joins) {
            span.since = span.since.min(*since);
            span.until = span.until.max(*until);
            span.to_seq = *last_seq;
            count += 1;
        } else {
            let (since, until, seq) = (*since, *until, *last_seq);
            spans.push(Span { since, log: log.clone(), from_seq: seq, to_seq: seq, until });
            count = 1;
        }
    }
    spans
}

pub(super) fn span((since, log, from_seq, to_seq, until): (i64, String, i64, i64, i64)) -> Span {
    Span { since, log, from_seq, to_seq, until }
}

/// Each log that is not wholly indexed, with the position that its index has reached and its size.
async fn unindexed_logs(db: &mut Connection) -> Result<Vec<(String, i64, i64)>> {
    let query = sqlx::query_as("SELECT id, indexed, size FROM logs WHERE indexed < size");
    Ok(query.fetch_all(db).await?)
}

/// Read these before the index, or a segment that is indexed in between is in neither.
pub(super) async fn unindexed_spans(
    db: &mut Connection,
    dialect: Dialect,
    hash: &str,
) -> Result<Vec<Span>> {
    let find = find_function(dialect);
    let rest = format!("log = $1 AND last_seq >= $2 AND {find}(actors, $3) > 0 ORDER BY last_seq");
    let mut all = Vec::new();
    for (log, indexed, _) in unindexed_logs(db).await? {
        let query = segments::select(Columns::Header, &rest).bind(log).bind(indexed).bind(hash);
        all.extend(spans(segments::fetch(db, query).await?.iter().map(|it| &it.header)));
    }
    all.sort();
    Ok(all)
}

impl Span {
    pub async fn fetch(
        &self,
        db: &mut Connection,
        dialect: Dialect,
        actor: &str,
    ) -> Result<Vec<Segment>> {
        let find = find_function(dialect);
        let rest = format!("log = $1 AND last_seq BETWEEN $2 AND $3 AND {find}(actors, $4) > 0");
        let query = segments::select(Columns::All, &rest).bind(&self.log);
        let query = query.bind(self.from_seq).bind(self.to_seq).bind(actor_hash(actor.as_bytes()));
        segments::fetch(db, query).await
    }
}

impl Spans {
    pub async fn new(
        db: &mut Connection,
        dialect: Dialect,
        actor: &str,
        from: i64,
    ) -> Result<Self> {
        let hash = actor_hash(actor.as_bytes());
        let mut unindexed = VecDeque::from(unindexed_spans(db, dialect, &hash).await?);
        unindexed.retain(|span| span.until >= from);
        let after = Some(Span { since: minute_of(from), ..Span::default() });
        Ok(Self { hash, from, unindexed, indexed: VecDeque::new(), after })
    }

    pub async fn next(&mut self, db: &mut Connection) -> Result<Option<Span>> {
        if let Some(after) = self.after.take_if(|_| self.indexed.is_empty()) {
            let query = sqlx::query_as(
                "SELECT since, log, from_seq, to_seq, until FROM timelines
                 WHERE actor = $1 AND (since, log, from_seq, to_seq) > ($2, $3, $4, $5) AND until >= $6
                 ORDER BY since, log, from_seq, to_seq LIMIT $7",
            );
            let query = query.bind(&self.hash).bind(after.since).bind(after.log);
            let query = query.bind(after.from_seq).bind(after.to_seq).bind(self.from);
            self.indexed
                .extend(query.bind(SPANS_PER_PAGE).fetch_all(db).await?.into_iter().map(span));
            self.after = self.indexed.get(SPANS_PER_PAGE as usize - 1).cloned();
        }
        let indexed = self.indexed.front();
        let earlier =
            self.unindexed.pop_front_if(|span| indexed.is_none_or(|other| *span < *other));
        Ok(earlier.or_else(|| self.indexed.pop_front()))
    }
}

/// Indexes what is new in one log, or in all. It may be cut short, or run twice at once.
pub async fn index_by_actor(store: &Store, only: Option<&str>) -> Result<()> {
    let logs = unindexed_logs(&mut *store.connection().await?).await?;
    for (log, mut from, size) in logs.into_iter().filter(|log| only.is_none_or(|id| log.0 == id)) {
        while from < size {
            let limit = INDEX_SEGMENTS as i64;
            let mut db = store.connection().await?;
            let page = segments::of_log(&mut db, Columns::Header, &log, from, limit).await?;
            drop(db);
            add_entries(store, &page).await?;
            from = page.last().map_or(size, |last| last.header.last_seq.saturating_add(1));
            let mut db = store.begin().await?;
            let reached =
                sqlx::query("UPDATE logs SET indexed = $1 WHERE id = $2 AND indexed < $1");
            reached.bind(from).bind(&log).execute(&mut *db).await?;
            db.commit().await?;
        }
    }
    Ok(())
}

async fn add_entries(store: &Store, page: &[Segment]) -> Result<()> {
    let mut by_actor = BTreeMap::<_, Vec<_>>::new();
    for Segment { header, .. } in page {
        header.actor_hashes().for_each(|hash| by_actor.entry(hash).or_default().push(header));
    }
    let mut entries = Vec::new();
    for (hash, headers) in by_actor {
        entries.extend(spans(headers).into_iter().map(|span| (hash, span)));
    }
    // In the index's order, so that two gateways cannot deadlock.
    entries.sort();
    for step in entries.chunks(ENTRIES_PER_STEP) {
        let mut db = store.begin().await?;
        let into = "timelines (actor, since, log, from_seq, to_seq, until)";
        insert_all(&mut db, store.dialect, into, "ON CONFLICT DO NOTHING", step, |query, entry| {
            let (hash, Span { since, log, from_seq, to_seq, until }) = entry;
            query.bind(hash).bind(since).bind(log).bind(from_seq).bind(to_seq).bind(until)
        })
        .await?;
        db.commit().await?;
    }
    Ok(())
}

/// Drops the entries that led only to these records, which are now gone.
pub async fn unindex(db: &mut Connection, dialect: Dialect, gone: &[Row]) -> Result<()> {
    let actors = gone.iter().filter_map(|row| Some((row.actor.as_deref()?, minute_of(row.time))));
    let actors = BTreeSet::from_iter(actors).into_iter();
    let wanted = Value::from_iter(actors.map(|(actor, minute)| json!([actor_hash(actor), minute])));
    let latest = gone.iter().map(|row| row.time).max().unwrap_or(i64::MIN);
    let still_used = format!(
        "SELECT 1 FROM segments WHERE log = t.log AND last_seq BETWEEN from_seq AND to_seq
         AND {}(actors, t.actor) > 0 LIMIT 1",
        find_function(dialect)
    );
    let unused = entries_of(dialect, &format!("since <= $2 AND ({still_used}) IS NULL"));
    let key = "actor, since, log, from_seq, to_seq";
    let query = format!("DELETE FROM timelines WHERE ({key}) IN (SELECT {key} FROM {unused})");
    let query = sqlx::query(AssertSqlSafe(query));
    query.bind(wanted.to_string()).bind(latest).execute(db).await?;
    Ok(())
}

/// What to select entries from, where `$1` is a JSON list of an actor's hash and a minute for each.
pub(super) fn entries_of(dialect: Dialect, condition: &str) -> String {
    let items = json_items(dialect);
    let minute = "CAST(item.value ->> 1 AS BIGINT)";
    let entries = format!(
        "timelines AS t WHERE actor = item.value ->> 0
         AND since >= {minute} AND since < {minute} + 60000 AND {condition}"
    );
    match dialect {
        Dialect::Sqlite => format!("{items} CROSS JOIN {entries}"),
        // `OFFSET 0` keeps the planner from joining whole tables.
        Dialect::Postgres => format!("{items}, LATERAL (SELECT * FROM {entries} OFFSET 0) AS t"),
    }
}
