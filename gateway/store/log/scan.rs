//! Reads records in time order, either way, although segments overlap in time.

use std::collections::BTreeMap;
use std::ops::Range;

use memchr::memmem::Finder;

use super::backward::{BackByTime, SpansBack};
use super::by_actor::Spans;
use super::segment::Segment;
use super::segments::{ByTime, Columns};
use super::{Row, SortKey, Source, format1, start_of};
use crate::store::{Connection, Dialect, Result};

/// What the store narrows a search by. The caller checks each row exactly.
#[derive(Debug, Default)]
pub struct Prefilter {
    pub actor: Option<String>,
    /// A leaf must contain all the pieces of text in one of these lists.
    pub any_of: Vec<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    OldestFirst,
    /// Not for a store of format 1.
    NewestFirst,
}

pub struct Scan {
    actor: Option<String>,
    any_of: Vec<Vec<Finder<'static>>>,
    order: Order,
    /// The records still to be given lie between its ends.
    left: Range<SortKey>,
    /// Records that were fetched, and that a segment still to come may precede.
    pending: BTreeMap<SortKey, Row>,
    way: Option<Way>,
}

enum Way {
    ByTime(ByTime),
    ByActor(String, Spans),
    BackByTime(BackByTime),
    BackByActor(String, SpansBack),
    Format1(SortKey),
}

impl Scan {
    /// Neither end of `between` is included.
    pub fn new(by: Prefilter, between: Range<SortKey>, order: Order) -> Self {
        let finders =
            |all: Vec<String>| all.iter().map(|it| Finder::new(it).into_owned()).collect();
        let any_of = by.any_of.into_iter().map(finders).collect();
        Self { actor: by.actor, any_of, order, left: between, pending: BTreeMap::new(), way: None }
    }

    pub fn is_done(&self) -> bool {
        self.left.is_empty()
    }

    /// Where another scan could go on from.
    pub fn reached(&self) -> &SortKey {
        match self.order {
            Order::OldestFirst => &self.left.start,
            Order::NewestFirst => &self.left.end,
        }
    }

    /// Asks the store once, and gives the records that are then known to be next. There may be none.
    pub async fn next_rows(&mut self, source: &mut Source) -> Result<Vec<Row>> {
        let (rows, horizon) = self.fetch(source).await?;
        for row in rows {
            if self.wants(&row) {
                self.pending.insert(row.sort_key(), row);
            }
        }
        let Range { start, end } = &mut self.left;
        Ok(match self.order {
            Order::OldestFirst => {
                *start = horizon.map_or(end.clone(), start_of).clamp(start.clone(), end.clone());
                let later = self.pending.split_off(start);
                std::mem::replace(&mut self.pending, later).into_values().collect()
            }
            Order::NewestFirst => {
                let after = |time: i64| start_of(time.saturating_add(1));
                *end = horizon.map_or(start.clone(), after).clamp(start.clone(), end.clone());
                self.pending.split_off(end).into_values().rev().collect()
            }
        })
    }

    async fn begin(&self, db: &mut Connection, dialect: Dialect) -> Result<Way> {
        let (from, to) = (self.left.start.0, self.left.end.0);
        Ok(match (self.actor.clone(), self.order) {
            (None, Order::OldestFirst) => Way::ByTime(ByTime::new(from, to.saturating_add(1))),
            (None, Order::NewestFirst) => Way::BackByTime(BackByTime::new(from, to)),
            (Some(actor), Order::OldestFirst) => {
                let spans = Spans::new(db, dialect, &actor, from).await?;
                Way::ByActor(actor, spans)
            }
            (Some(actor), Order::NewestFirst) => {
                let spans = SpansBack::new(db, dialect, &actor, to).await?;
                Way::BackByActor(actor, spans)
            }
        })
    }

    /// Some records, and a time. Every record ahead of that time has been fetched, or with none, all have.
    async fn fetch(&mut self, source: &mut Source) -> Result<(Vec<Row>, Option<i64>)> {
        if self.is_done() {
            self.left.end = self.left.start.clone();
            return Ok((Vec::new(), None));
        }
        let (dialect, has_segments) = (source.dialect, source.has_segments());
        let mut db = source.db().await?;
        let db = db.get();
        let way = match self.way.take() {
            Some(way) => way,
            None if has_segments => self.begin(db, dialect).await?,
            None => Way::Format1(self.left.start.clone()),
        };
        let (page, horizon) = match self.way.insert(way) {
            Way::ByTime(by_time) => {
                let page = by_time.page(db, Columns::All).await?;
                let horizon = page.last().map(|_| by_time.reached());
                (page, horizon)
            }
            Way::BackByTime(by_time) => by_time.page(db).await?,
            Way::ByActor(actor, spans) => match spans.next(db).await? {
                Some(it) => (it.fetch(db, dialect, actor).await?, Some(it.since)),
                None => (Vec::new(), None),
            },
            Way::BackByActor(actor, spans) => match spans.next(db).await? {
                Some(it) => (it.fetch(db, dialect, actor).await?, Some(it.until)),
                None => (Vec::new(), None),
            },
            Way::Format1(after) => {
                let rows = format1::by_time(db, dialect, self.actor.as_deref(), after).await?;
                let horizon = rows.last().map(|last| last.time);
                return Ok((rows, horizon));
            }
        };
        Ok((page.iter().flat_map(Segment::rows).collect(), horizon))
    }

    fn wants(&self, row: &Row) -> bool {
        let has_all = |all: &Vec<Finder>| all.iter().all(|text| text.find(&row.leaf).is_some());
        let matches = || {
            self.actor.as_ref().is_none_or(|actor| row.actor.as_deref() == Some(actor.as_bytes()))
                && (self.any_of.is_empty() || self.any_of.iter().any(has_all))
        };
        let (key, Range { start, end }) = ((row.time, &row.log, row.seq), &self.left);
        // A damaged record could have been any.
        (row.leaf.is_empty() || matches())
            && key > (start.0, &start.1, start.2)
            && key < (end.0, &end.1, end.2)
    }
}
