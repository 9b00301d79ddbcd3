//! Goes through segments from the newest back, although they are indexed by their earliest times.

use super::by_actor::{Span, span, unindexed_spans};
use super::segment::{MINUTE, Segment, actor_hash, minute_of};
use super::segments::{self, Columns, PAGE};
use super::{SortKey, start_of};
use crate::store::{Connection, Dialect, Result};

pub(super) struct BackByTime {
    from: i64,
    before: SortKey,
    /// A minute, and the longest time that one of its segments covers.
    longest: Option<(i64, i64)>,
}

/// An actor's spans, those that end latest first.
pub(super) struct SpansBack {
    hash: String,
    /// The next is at the end.
    loaded: Vec<Span>,
    /// The index has been read back to this time. `None` once all of it has.
    floor: Option<i64>,
}

impl BackByTime {
    /// Both times are included.
    pub fn new(from: i64, to: i64) -> Self {
        Self { from: minute_of(from), before: start_of(to.saturating_add(1)), longest: None }
    }

    /// The next segments, and a time after which those still to come have no record.
    pub async fn page(&mut self, db: &mut Connection) -> Result<(Vec<Segment>, Option<i64>)> {
        let query = segments::select(
            Columns::All,
            "(since, log, last_seq) < ($1, $2, $3) AND since >= $4
             ORDER BY since DESC, log DESC, last_seq DESC LIMIT $5",
        );
        let (since, log, seq) = &self.before;
        let query = query.bind(since).bind(log).bind(seq).bind(self.from).bind(PAGE);
        let page = segments::fetch(db, query).await?;
        let Some(Segment { header, .. }) = page.get(PAGE as usize - 1) else {
            return Ok((page, None));
        };
        let since = header.since;
        self.before = (since, header.log.clone(), header.last_seq);
        let minute = minute_of(since);
        let longest = match self.longest.filter(|(known, _)| *known == minute) {
            Some((_, longest)) => longest,
            None => {
                let query = "SELECT max(until - since) FROM segments WHERE since BETWEEN $1 AND $2";
                let query = sqlx::query_scalar::<_, Option<i64>>(query).bind(minute).bind(since);
                query.fetch_one(db).await?.unwrap_or(0).clamp(0, MINUTE)
            }
        };
        self.longest = Some((minute, longest));
        Ok((page, Some(since.saturating_add(longest))))
    }
}

impl SpansBack {
    pub async fn new(db: &mut Connection, dialect: Dialect, actor: &str, to: i64) -> Result<Self> {
        let hash = actor_hash(actor.as_bytes());
        let mut loaded = unindexed_spans(db, dialect, &hash).await?;
        loaded.retain(|span| span.since <= to);
        let mut spans = Self { hash, loaded, floor: None };
        spans.load(db, to.saturating_add(1)).await?;
        Ok(spans)
    }

    pub async fn next(&mut self, db: &mut Connection) -> Result<Option<Span>> {
        let may_have_later = |floor: &i64| self.loaded.last().is_none_or(|it| it.until < *floor);
        if let Some(floor) = self.floor.filter(may_have_later) {
            self.load(db, floor).await?;
        }
        Ok(self.loaded.pop())
    }

    /// Reads whole minutes, since a span never leaves the minute in which it begins.
    async fn load(&mut self, db: &mut Connection, before: i64) -> Result<()> {
        let query = sqlx::query_scalar(
            "SELECT since FROM timelines WHERE actor = $1 AND since < $2
             ORDER BY since DESC LIMIT 1 OFFSET $3",
        );
        let query = query.bind(&self.hash).bind(before).bind(PAGE);
        self.floor = query.fetch_optional(&mut *db).await?.map(minute_of);
        let query = sqlx::query_as(
            "SELECT since, log, from_seq, to_seq, until FROM timelines
             WHERE actor = $1 AND since >= $2 AND since < $3",
        );
        let query = query.bind(&self.hash).bind(self.floor.unwrap_or(i64::MIN)).bind(before);
        self.loaded.extend(query.fetch_all(db).await?.into_iter().map(span));
        self.loaded.sort_by_key(|span| span.until);
        Ok(())
    }
}
