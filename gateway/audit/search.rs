//! Walks the records that match a filter: in time order, or onward from a cursor.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::{Filter, Reader, Stored};
use crate::model::{Body, Call, Content, Disposition, Ending, Event, HttpCall, Record, RecordId};
use crate::store::Result;
use crate::store::log::{Order, Prefilter, Row, Scan, SortKey, start_of};

/// How many times the store is asked for an outcome that need not be found.
const NEARBY: usize = 6;

/// Whether content holds a text. That depends on how content is shown, so the caller says.
pub type Mentions = fn(&Content, &str) -> bool;

/// Records in time order. After an error about one record, it can go on with the next.
pub struct Search {
    filter: Filter,
    mentions: Mentions,
    scan: Scan,
    /// The last record looked at.
    last: Option<SortKey>,
    rows: VecDeque<Row>,
}

/// How far each log has been read. A record can commit later than the time that it bears, so
/// only positions in logs say for certain what is new.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Cursor(BTreeMap<String, i64>);

/// The records that were committed after a cursor, log by log.
pub struct Unread {
    filter: Filter,
    mentions: Mentions,
    cursor: Cursor,
    /// Logs with unread records, and their sizes.
    logs: VecDeque<(String, i64)>,
    rows: VecDeque<Row>,
    /// In each log, the walk ends before the first record of this time or later.
    stop_at: Option<Timestamp>,
}

impl Reader {
    async fn matching(
        &mut self,
        filter: &Filter,
        mentions: Mentions,
        row: Row,
    ) -> Result<Option<Stored>> {
        let stored = self.parse(row)?;
        if !filter.covers(&stored.record) {
            return Ok(None);
        }
        let event = &stored.record.event;
        if let (Event::Vote { call, .. }, Some(_)) = (event, &filter.approver) {
            let is_match = self.vote_matches(filter, mentions, &stored, call).await?;
            return Ok(is_match.then_some(stored));
        }
        let Some(text) = &filter.text else { return Ok(filter.describes(event).then_some(stored)) };
        // Text in a reply is found under the host, tool or rule of its call.
        let described = filter.describes(event)
            || match event {
                Event::Outcome { call, .. } => {
                    self.record(call).await?.is_some_and(|c| filter.describes(&c.record.event))
                }
                _ => false,
            };
        let content = if described { self.content(&stored).await? } else { None };
        Ok(content.filter(|content| mentions(content, text)).map(|_| stored))
    }

    /// A person's vote is found under the host, tool, verdict and text of its call.
    async fn vote_matches(
        &mut self,
        filter: &Filter,
        mentions: Mentions,
        vote: &Stored,
        call: &RecordId,
    ) -> Result<bool> {
        let of_vote = Filter { host: None, tool: None, verdict: None, ..filter.clone() };
        if !of_vote.describes(&vote.record.event) {
            return Ok(false);
        }
        let call = self.record(call).await?;
        let of_call = Filter { approver: None, rule: None, ..filter.clone() };
        if !of_call.describes(&call.as_ref().unwrap_or(vote).record.event) {
            return Ok(false);
        }
        let Some(text) = &filter.text else { return Ok(true) };
        for stored in call.iter().chain([vote]) {
            if self.content(stored).await?.is_some_and(|content| mentions(&content, text)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What became of the call that a decision let through, if that was recorded.
    pub async fn outcome(&mut self, decision: &Stored) -> Result<Option<Stored>> {
        self.outcome_within(decision, usize::MAX).await
    }

    /// The same, unless the actor did much else before the call ended.
    pub async fn outcome_nearby(&mut self, decision: &Stored) -> Result<Option<Stored>> {
        self.outcome_within(decision, NEARBY).await
    }

    async fn outcome_within(
        &mut self,
        decision: &Stored,
        fetches: usize,
    ) -> Result<Option<Stored>> {
        let Record { id, time, subject, event, .. } = &decision.record;
        if event.decided().is_none_or(|decided| decided.disposition != Disposition::Forwarded) {
            return Ok(None);
        }
        let member = format!(r#""kind":"outcome","call":"{id}""#);
        // Most calls end within a few commits.
        let (next, _) = self.source.records_in(4, &id.log, id.seq.cast_signed()).await?;
        let mut found =
            next.into_iter().find(|row| memmem::find(&row.leaf, member.as_bytes()).is_some());
        let actor = subject.as_ref().map(|subject| subject.actor.clone());
        let later = start_of(time.as_millisecond())..start_of(i64::MAX);
        let by = Prefilter { actor, any_of: vec![vec![member]] };
        let mut scan = Scan::new(by, later, Order::OldestFirst);
        for _ in 0..fetches {
            if found.is_some() || scan.is_done() {
                break;
            }
            found = scan.next_rows(&mut self.source).await?.into_iter().next();
        }
        found.map(|row| self.parse(row)).transpose()
    }

    /// The time of the oldest record, in milliseconds.
    pub async fn oldest(&mut self) -> Result<Option<i64>> {
        self.source.oldest().await
    }

    /// A decision's call with the body that streamed after it, if all of that was kept.
    pub async fn with_body(&mut self, decision: &Stored, call: &Call) -> Result<Option<Call>> {
        let (Call::Http(http), Some(outcome)) = (call, self.outcome(decision).await?) else {
            return Ok(None);
        };
        let Some(Content::Outcome(outcome)) = self.content(&outcome).await? else {
            return Ok(None);
        };
        // An exchange that broke off may have seen only the start of the body.
        let completed = outcome.ending == Ending::Completed;
        let sent = outcome.sent.as_ref().filter(|sent| completed && sent.is_whole());
        Ok(sent.map(|sent| {
            Call::Http(HttpCall { body: Body::Whole(sent.kept.clone()), ..http.clone() })
        }))
    }

    /// Whether any record is on this actor's timeline.
    pub async fn has_actor(&mut self, actor: &str) -> Result<bool> {
        let is_indexed = Search::of_actor(actor).next(self).await?.is_some();
        Ok(is_indexed || !self.source.logs_of(actor).await?.is_empty())
    }

    /// A cursor past every record that this reader can see.
    pub async fn end(&mut self) -> Result<Cursor> {
        Ok(Cursor(self.source.logs().await?.into_iter().map(|log| (log.id, log.size)).collect()))
    }
}

impl Search {
    /// All of one actor's records.
    pub fn of_actor(actor: &str) -> Self {
        Self::new(Filter::actor(actor), |_, _| false)
    }

    pub fn new(filter: Filter, mentions: Mentions) -> Self {
        let scan = Scan::new(filter.prefilter(), filter.period(), Order::OldestFirst);
        Self { filter, mentions, scan, last: None, rows: VecDeque::new() }
    }

    /// Starts beyond a place, or else at the first record in this order. It looks only at leaves
    /// that have one of the `members`, if any are given. The filter must have no text.
    pub fn beyond(filter: Filter, place: Option<SortKey>, order: Order, members: &[&str]) -> Self {
        let mut between = filter.period();
        match (place, order) {
            (Some(place), Order::OldestFirst) => between.start = place.max(between.start),
            (Some(place), Order::NewestFirst) => between.end = place.min(between.end),
            (None, _) => {}
        }
        let mut by = filter.prefilter();
        if let Some(all) = by.any_of.pop_if(|_| !members.is_empty()) {
            by.any_of
                .extend(members.iter().map(|one| [vec![one.to_string()], all.clone()].concat()));
        }
        Self { scan: Scan::new(by, between, order), ..Self::new(filter, |_, _| false) }
    }

    /// Where another search could go on from.
    pub fn reached(&self) -> &SortKey {
        self.last.as_ref().filter(|_| !self.rows.is_empty()).unwrap_or(self.scan.reached())
    }

    pub fn is_done(&self) -> bool {
        self.scan.is_done() && self.rows.is_empty()
    }

    /// Asks the store at most once for records, looks at one, and gives it if it matches.
    pub async fn step(&mut self, reader: &mut Reader) -> Result<Option<Stored>> {
        if self.rows.is_empty() {
            self.rows = self.scan.next_rows(&mut reader.source).await?.into();
        }
        let Some(row) = self.rows.pop_front() else { return Ok(None) };
        self.last = Some(row.sort_key());
        reader.matching(&self.filter, self.mentions, row).await
    }

    pub async fn next(&mut self, reader: &mut Reader) -> Result<Option<Stored>> {
        while !self.is_done() {
            if let Some(found) = self.step(reader).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

impl Cursor {
    pub fn has_passed(&self, stored: &Stored) -> bool {
        let id = &stored.record.id;
        self.0.get(&id.log).is_some_and(|next| id.seq.cast_signed() < *next)
    }

    fn at(&self, log: &str) -> i64 {
        self.0.get(log).copied().unwrap_or_default()
    }
}

impl Unread {
    pub async fn new(
        reader: &mut Reader,
        filter: Filter,
        mentions: Mentions,
        cursor: Cursor,
    ) -> Result<Self> {
        let logs = reader.end().await?.0.into_iter();
        let logs = logs.filter(|(log, size)| cursor.at(log) < *size).collect();
        Ok(Self { filter, mentions, cursor, logs, rows: VecDeque::new(), stop_at: None })
    }

    /// For a cursor that is kept: it must not pass records that are too new for the filter.
    pub fn leaving_newer_records(self) -> Self {
        Self { stop_at: self.filter.until, ..self }
    }

    /// How many records are still to be looked at.
    pub fn left(&self) -> u64 {
        self.logs.iter().map(|(log, size)| (size - self.cursor.at(log)).cast_unsigned()).sum()
    }

    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    pub async fn next(&mut self, reader: &mut Reader) -> Result<Option<Stored>> {
        while let Some((log, size)) = self.logs.front() {
            if self.rows.is_empty() {
                self.rows = reader.source.records(log, self.cursor.at(log)).await?.0.into();
            }
            let Some(row) = self.rows.pop_front().filter(|row| row.seq < *size) else {
                self.cursor.0.extend(self.logs.pop_front());
                self.rows.clear();
                continue;
            };
            let is_too_new =
                |until| Timestamp::from_millisecond(row.time).is_ok_and(|t| t >= until);
            if self.stop_at.is_some_and(is_too_new) {
                self.logs.pop_front();
                self.rows.clear();
                continue;
            }
            self.cursor.0.insert(log.clone(), row.seq + 1);
            if let Some(found) = reader.matching(&self.filter, self.mentions, row).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}
