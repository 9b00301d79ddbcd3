//! Removes content and records that are older than the operator wants them.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::erase::{BATCH_RECORDS, begin, erase_content};
use super::progress::Progress;
use super::record::Tags;
use super::tree::Subtree;
use super::{Batch, Config, Log, snapshots};
use crate::base::config::Period;
use crate::model::{Entry, Erasable, Event, Record, Scope, now};
use crate::store::log::{self as rows, Gap, LegalHold, Row, STEP_PAUSE};
use crate::store::{Error, Result};

/// A value of `keep_content` or `keep_records`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct RetentionPeriod(pub Duration);

impl TryFrom<String> for RetentionPeriod {
    type Error = String;

    /// Whoever writes `18m` here most likely means months, and what is erased stays erased.
    fn try_from(text: String) -> std::result::Result<Self, String> {
        if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "m") {
            return Err(format!(
                "{text:?} could be minutes or months: write \"min\" or \"months\""
            ));
        }
        Period::try_from(text).map(|period| Self(period.0))
    }
}

/// How many records lost their content, and how many went altogether.
#[derive(Debug, Default)]
pub struct Removed {
    pub content: u64,
    pub records: u64,
}

struct Sweep<'a> {
    log: &'a Log,
    by: Option<&'a str>,
    before: Timestamp,
    progress: &'a dyn Progress,
    stop: &'a CancellationToken,
}

/// Applies `audit.keep_content` and `audit.keep_records` once. `by` is whoever asked for it.
///
/// After `stop` it ends at the next commit, and leaves the rest to a later run.
pub async fn apply(
    log: &Log,
    config: &Config,
    by: Option<&str>,
    progress: &dyn Progress,
    stop: &CancellationToken,
) -> Result<Removed> {
    let now = now();
    let sweep = |period| Sweep {
        log,
        by,
        progress,
        stop,
        before: now.checked_sub(period).unwrap_or(Timestamp::MIN),
    };
    let mut removed = Removed::default();
    if let Some(period) = config.content_period() {
        removed.content = sweep(period).content().await?;
    }
    if let Some(period) = config.keep_records {
        removed.records = sweep(period.0).records().await?;
    }
    let lists = snapshots::erase_unused_lists(log, by).await?;
    if removed.content + removed.records + lists > 0 && !stop.is_cancelled() {
        rows::shrink(&log.state().store).await?;
    } else if !stop.is_cancelled() {
        // A key may go a sweep later than its records.
        rows::delete_keyless_chunks(&log.state().store).await?;
    }
    Ok(removed)
}

impl Sweep<'_> {
    async fn commit(&self, mut batch: Batch, what: Erasable, count: usize) -> Result<u64> {
        let by = self.by.map(Into::into);
        let before = Some(self.before);
        let count = count as u64;
        if count > 0 {
            batch.push(Entry::new(None, Event::Erased { what, count, by, target: None, before }));
        }
        batch.commit().await?;
        self.progress.advance(count);
        tokio::time::sleep(STEP_PAUSE).await;
        Ok(count)
    }

    /// Goes key by key, so that content erased long ago is never looked at again.
    async fn content(&self) -> Result<u64> {
        let dialect = self.log.state().store.dialect();
        let before = self.before.as_millisecond();
        // A commit that began while a key was in use may still be on its way.
        let unused = before.min(now().as_millisecond() - self.log.timeout().as_millis() as i64);
        let mut next_key = 0;
        let mut resume = None;
        let mut key_in_use = None;
        let mut total = 0;
        while !self.stop.is_cancelled() {
            let mut batch = begin(self.log).await?;
            let keys = rows::keys_before(batch.connection(), before, next_key).await?;
            if keys.is_empty() {
                rows::delete_holds_before(batch.connection(), before).await?;
                return self.commit(batch, Erasable::Content, 0).await.map(|_| total);
            }
            let mut count = 0;
            for key in keys {
                let resumed = resume.take().filter(|_| key.id == next_key);
                let from = resumed.clone().unwrap_or(rows::start_of(key.since));
                let until = key.expires.min(before);
                let remaining = BATCH_RECORDS - count;
                let db = batch.connection();
                let found =
                    rows::with_content(db, dialect, &key.actor, &from, until, remaining).await?;
                resume = found.get(remaining - 1).map(Row::sort_key);
                let (due, spared) = set_apart(&mut batch, found).await?;
                if !spared.is_empty() {
                    key_in_use = Some(key.id);
                }
                count += due.len();
                erase_content(self.log, &mut batch, due).await?;
                next_key = key.id;
                if resume.is_none() && key_in_use == Some(key.id) {
                    next_key = key.id.saturating_add(1);
                    continue;
                }
                // The key goes only after a look from its start, in this same transaction.
                if resume.is_some() || resumed.is_some() {
                    break;
                }
                if key.expires <= unused {
                    rows::delete_key(batch.connection(), key.id).await?;
                }
                next_key = key.id.saturating_add(1);
            }
            total += self.commit(batch, Erasable::Content, count).await?;
        }
        Ok(total)
    }

    async fn records(&self) -> Result<u64> {
        let dialect = self.log.state().store.dialect();
        let before = self.before.as_millisecond();
        let mut after = rows::start_of(i64::MIN);
        let mut total = 0;
        while !self.stop.is_cancelled() {
            let mut batch = begin(self.log).await?;
            let found =
                rows::records_before(batch.connection(), dialect, before, &after, BATCH_RECORDS)
                    .await?;
            let Some(last) = found.last() else { return Ok(total) };
            after = last.sort_key();
            let (found, _spared) = set_apart(&mut batch, found).await?;
            self.leave_gaps(&mut batch, &found).await?;
            rows::delete_records(batch.connection(), &found).await?;
            total += self.commit(batch, Erasable::Records, found.len()).await?;
        }
        Ok(total)
    }

    /// Keeps the hashes of the largest whole subtrees, from which the rest still verifies.
    async fn leave_gaps(&self, batch: &mut Batch, found: &[Row]) -> Result<()> {
        let state = self.log.state();
        let tags = Tags::new(&state.keys.root());
        // Removing it would remove the evidence.
        let damaged = |log: &str, seq| {
            Error::Unreadable(format!(
                "record {log}-{seq} is damaged; run `tollhouse audit verify`"
            ))
        };
        let mut by_log = BTreeMap::<_, BTreeMap<_, _>>::new();
        for row in found {
            let leaf = Subtree::leaf(row.seq.cast_unsigned(), &row.leaf);
            let record = serde_json::from_slice::<Record>(&row.leaf).ok();
            let is_due = record.is_some_and(|record| {
                record.time < self.before
                    && record.subject.map(|subject| subject.actor.into_bytes()) == row.actor
            });
            if !is_due || tags.record(&row.log, &leaf.hash) != row.tag {
                return Err(damaged(&row.log, row.seq));
            }
            by_log.entry(&row.log).or_default().insert(row.seq, leaf);
        }
        for (log, mut subtrees) in by_log {
            let (Some(&first), Some(&last)) = (subtrees.keys().next(), subtrees.keys().next_back())
            else {
                continue;
            };
            for gap in rows::take_gaps(batch.connection(), log, first, last).await? {
                let subtree = tags.open_gap(log, &gap).ok_or_else(|| damaged(log, gap.seq))?;
                subtrees.insert(gap.seq, subtree);
            }
            let mut joined: Vec<Subtree> = Vec::new();
            for mut next in subtrees.into_values() {
                while let Some(parent) = joined.last().and_then(|left| left.join(&next)) {
                    joined.pop();
                    next = parent;
                }
                joined.push(next);
            }
            let gaps = joined.iter().map(|gap| Gap {
                seq: gap.start.cast_signed(),
                size: gap.size.cast_signed(),
                hash: gap.hash.into(),
                tag: tags.gap(log, gap),
            });
            let gaps = gaps.collect();
            rows::insert_gaps(batch.connection(), state.store.dialect(), log, gaps).await?;
        }
        Ok(())
    }
}

/// Divides records into those that may go, and those about an actor under a legal hold. Its own
/// records are never among them, but its freezes, readings and erasures name it only as a target.
async fn set_apart(batch: &mut Batch, found: Vec<Row>) -> Result<(Vec<Row>, Vec<Row>)> {
    if found.iter().all(|row| row.actor.is_some()) {
        return Ok((found, Vec::new()));
    }
    let holds = rows::legal_holds(batch.connection()).await?;
    let names = |hold: LegalHold| [Scope::Actor(hold.actor.clone()).to_string(), hold.actor];
    let held: HashSet<_> = holds.into_iter().flat_map(names).collect();
    let is_spared = |row: &Row| match serde_json::from_slice::<Record>(&row.leaf) {
        Ok(Record {
            event: Event::Admin { target, .. } | Event::Erased { target, .. }, ..
        }) => target.is_some_and(|target| held.contains(&target)),
        _ => false,
    };
    Ok(found.into_iter().partition(|row| row.actor.is_some() || !is_spared(row)))
}
