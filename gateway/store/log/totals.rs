//! Counts the calls and decisions of a period. It reads only leaves, which erasure does not change.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use memchr::memmem::Finder;

use super::Row;
use super::calls::leaves;
use super::segments::{self, ByTime, Columns};
use crate::model::{
    Code, Decided, Disposition, Door, Ending, Event, HoldState, Record, RecordId, Verdict,
};
use crate::store::{Result, Store, millis};

const VERDICTS: [Verdict; 3] = [Verdict::Allow, Verdict::Hold, Verdict::Deny];

pub struct Totals {
    /// By the place of a bucket of time. A held call counts once, however often it is retried.
    pub verdicts: Vec<(i64, Verdict, i64)>,
    /// The hosts of HTTP calls that policy denied or a check beneath it stopped, most calls first.
    pub blocked_hosts: Vec<(String, i64)>,
    pub approved: i64,
    pub rejected: i64,
    /// How long each of those waited, in milliseconds, quickest first.
    pub waits: Vec<i64>,
}

/// What the period's records say of one hold. Replicas' records are not read in order of time.
#[derive(Default)]
struct HoldRecords {
    opened: Option<i64>,
    /// The record of its call, which its votes name.
    call: Option<RecordId>,
    /// When it last became pending, approved or rejected, and which.
    last: Option<(i64, HoldState)>,
}

#[derive(Default)]
struct Counter {
    since: i64,
    bucket: i64,
    counts: BTreeMap<i64, [i64; 3]>,
    hosts: BTreeMap<String, i64>,
    holds: HashMap<String, HoldRecords>,
}

/// What an agent met, unless it is no call of its own, or is counted with its hold.
fn counted_as(decided: &Decided) -> Option<Verdict> {
    let is_housekeeping = decided.verdict == Verdict::Allow && decided.rules.is_empty();
    match decided.disposition {
        _ if is_housekeeping || decided.hold.is_some() => None,
        Disposition::Forwarded => Some(Verdict::Allow),
        Disposition::Refused => Some(Verdict::Deny),
        _ => None,
    }
}

async fn record(store: &Store, RecordId { log, seq }: &RecordId) -> Result<Option<Record>> {
    let (db, seq) = (&mut *store.connection().await?, seq.cast_signed());
    let holding = segments::of_log(db, Columns::Leaves, log, seq, 1).await?;
    let row = leaves(&holding).find(|row| row.seq == seq);
    Ok(row.and_then(|row| serde_json::from_slice(&row.leaf).ok()))
}

impl Counter {
    fn count(&mut self, time: i64, verdict: Verdict, count: i64) {
        let counts = self.counts.entry((time - self.since) / self.bucket).or_default();
        let own = counts.iter_mut().zip(VERDICTS).filter(|(_, it)| *it == verdict);
        own.for_each(|(total, _)| *total += count);
    }

    fn block(&mut self, door: Door, host: Option<String>, count: i64) {
        if let Some(host) = host.filter(|_| door != Door::Mcp) {
            *self.hosts.entry(host).or_default() += count;
        }
    }

    async fn add(&mut self, store: &Store, row: &Row, event: Event) -> Result<()> {
        let time = row.time;
        match event {
            Event::Decision(decided) => match counted_as(&decided) {
                Some(Verdict::Deny) => {
                    let host = Some(decided.resource).filter(|_| decided.verdict != Verdict::Hold);
                    self.count(time, Verdict::Deny, 1);
                    self.block(decided.door, host, 1);
                }
                Some(verdict) => self.count(time, verdict, 1),
                None => {}
            },
            // With no actor it is mostly the challenge that asks a client for its token.
            Event::Refused { door, code, resource, count } if row.actor.is_some() => {
                let host = resource.filter(|_| code == Code::Blocked);
                self.count(time, Verdict::Deny, count.cast_signed());
                self.block(door, host, count.cast_signed());
            }
            Event::Outcome { call, ending: Ending::Blocked, .. } => {
                if let Some(Record { time, event: Event::Decision(decided), .. }) =
                    record(store, &call).await?
                {
                    let time = time.as_millisecond();
                    if time >= self.since && counted_as(&decided) == Some(Verdict::Allow) {
                        self.count(time, Verdict::Allow, -1);
                        self.count(time, Verdict::Deny, 1);
                    }
                    self.block(decided.door, Some(decided.resource), 1);
                }
            }
            Event::Hold {
                hold,
                state: state @ (HoldState::Pending | HoldState::Approved | HoldState::Rejected),
            } => {
                let hold = self.holds.entry(hold).or_default();
                if state == HoldState::Pending {
                    hold.opened = Some(hold.opened.map_or(time, |first| first.min(time)));
                }
                if hold.last.is_none_or(|(last, _)| last <= time) {
                    hold.last = Some((time, state));
                }
            }
            Event::Vote { hold, call, .. } => self.holds.entry(hold).or_default().call = Some(call),
            _ => {}
        }
        Ok(())
    }

    async fn finish(mut self, store: &Store) -> Result<Totals> {
        let (mut approved, mut rejected, mut waits) = (0, 0, Vec::new());
        for HoldRecords { mut opened, call, last } in std::mem::take(&mut self.holds).into_values()
        {
            if let Some(opened) = opened {
                self.count(opened, Verdict::Hold, 1);
            }
            // One that a grant released has no vote, and nobody decided it.
            let Some(((decided, state), call)) = last.zip(call) else { continue };
            match state {
                HoldState::Approved => approved += 1,
                HoldState::Rejected => rejected += 1,
                _ => continue,
            }
            if opened.is_none() {
                opened = record(store, &call).await?.map(|call| call.time.as_millisecond());
            }
            waits.extend(opened.map(|opened| (decided - opened).max(0)));
        }
        waits.sort_unstable();
        let mut blocked_hosts = Vec::from_iter(self.hosts);
        blocked_hosts.sort_by_key(|(_, count)| -count);
        let each = |(place, counts): (i64, [i64; 3])| {
            VERDICTS.into_iter().zip(counts).map(move |(verdict, count)| (place, verdict, count))
        };
        let verdicts = self.counts.into_iter().flat_map(each).filter(|(.., count)| *count > 0);
        Ok(Totals { verdicts: verdicts.collect(), blocked_hosts, approved, rejected, waits })
    }
}

pub async fn since(store: &Store, since: Timestamp, bucket: Duration) -> Result<Totals> {
    let since = since.as_millisecond();
    let mut counter = Counter { since, bucket: millis(bucket), ..Counter::default() };
    // Half of all records are outcomes that change no count, and they are not parsed.
    let [outcome, blocked] = [r#""kind":"outcome""#, r#""ending":"blocked""#].map(Finder::new);
    let counts = |leaf: &[u8]| outcome.find(leaf).is_none() || blocked.find(leaf).is_some();
    // Nor are most of the others: calls that a rule let through with no hold.
    let [forwarded, held, no_rule] =
        [r#""disposition":"forwarded""#, r#""hold":""#, r#""rules":[]"#].map(Finder::new);
    let is_plain = |leaf: &[u8]| {
        forwarded.find(leaf).is_some() && held.find(leaf).or(no_rule.find(leaf)).is_none()
    };
    let mut by_time = ByTime::new(since, i64::MAX);
    loop {
        let page = by_time.page(&mut *store.connection().await?, Columns::Leaves).await?;
        if page.is_empty() {
            return counter.finish(store).await;
        }
        for row in leaves(&page).filter(|row| row.time >= since && counts(&row.leaf)) {
            if is_plain(&row.leaf) {
                counter.count(row.time, Verdict::Allow, 1);
            } else if let Ok(event) = serde_json::from_slice(&row.leaf) {
                counter.add(store, &row, event).await?;
            }
        }
    }
}
