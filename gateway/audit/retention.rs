//! Removes content and records that are older than the operator wants them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::erase::{STEP_BYTES, begin, erase_content};
use super::progress::Progress;
use super::record::Tags;
use super::tree::Subtree;
use super::{Batch, Config, Log, keyring, snapshots};
use crate::base::config::Period;
use crate::model::{Entry, Erasable, Event, Record, Scope, now};
use crate::store;
use crate::store::log::segments::{self, ByTime};
use crate::store::log::{self as rows, DataKey, Gap, LegalHold, Row, STEP_PAUSE, Segment};
use crate::store::{Connection, Error, Result};

const KEYS_PER_STEP: usize = 200;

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
    async fn commit(&self, mut batch: Batch, what: Erasable, count: u64) -> Result<u64> {
        let by = self.by.map(Into::into);
        let before = Some(self.before);

        if count > 0 {
            batch.push(Entry::new(None, Event::Erased { what, count, by, target: None, before }));
        }
        batch.commit().await?;
        self.progress.advance(count);
        tokio::time::sleep(STEP_PAUSE).await;
        Ok(count)
    }

    /// Looks only at the times that keys still cover, and so never at content erased long ago.
    async fn content(&self) -> Result<u64> {
        let before = self.before.as_millisecond();
        // A commit that began while a key was in use may still be on its way.
        let unused = before.min(now().as_millisecond() - self.log.timeout().as_millis() as i64);
        let mut after = (i64::MIN, i64::MIN);
        let mut swept_until = i64::MIN;
        // The keys of content that is exempt.
        let mut kept = HashSet::new();
        let mut total = 0;
        loop {
            let mut keys =
                rows::keys_before(&mut *self.log.state().store.connection().await?, before, after)
                    .await?;
            let Some(last) = keys.last() else { break };
            after = (last.since, last.id);
            for period in periods(&keys, before) {
                let from = period.start.max(swept_until);
                swept_until = period.end.max(swept_until);
                total += self.content_between(from, swept_until, &mut kept).await?;
            }
            keys.retain(|key| key.expires <= unused && !kept.contains(&key.id));
            for step in keys.chunks(KEYS_PER_STEP).take_while(|_| !self.stop.is_cancelled()) {
                let mut batch = begin(self.log).await?;
                for key in step {
                    rows::delete_key(batch.connection(), key.id).await?;
                }
                self.commit(batch, Erasable::Content, 0).await?;
            }
            if self.stop.is_cancelled() {
                return Ok(total);
            }
        }
        let mut batch = begin(self.log).await?;
        rows::delete_holds_before(batch.connection(), before).await?;
        self.commit(batch, Erasable::Content, 0).await.map(|_| total)
    }

    async fn content_between(
        &self,
        from: i64,
        before: i64,
        kept: &mut HashSet<i64>,
    ) -> Result<u64> {
        let mut by_time = ByTime::new(from, before);
        let mut total = 0;
        while let Some((mut batch, found, exempt)) = self.step(&mut by_time).await? {
            let due = |row: &Row| {
                let is_old = row.time < self.before.as_millisecond();
                let is_exempt = is_old && exempt.covers(row);
                kept.extend(row.content.as_deref().filter(|_| is_exempt).and_then(keyring::key_of));
                is_old && !is_exempt
            };
            let count = erase_content(self.log, &mut batch, found, due).await?;
            total += self.commit(batch, Erasable::Content, count).await?;
        }
        Ok(total)
    }

    async fn records(&self) -> Result<u64> {
        let dialect = self.log.state().store.dialect();
        let before = self.before.as_millisecond();
        let store = &self.log.state().store;
        store::activity::update(store).await?;
        let mut by_time = ByTime::new(i64::MIN, before);
        let mut total = 0;
        while let Some((mut batch, found, exempt)) = self.step(&mut by_time).await? {
            let (mut gone, mut changed) = (Vec::new(), Vec::new());
            for segment in found {
                let mut rows = segment.rows();
                let count = gone.len();
                gone.extend(rows.extract_if(.., |row| row.time < before && !exempt.covers(row)));
                changed.extend((gone.len() > count).then_some((segment.header, rows)));
            }
            self.leave_gaps(&mut batch, &gone).await?;
            segments::rewrite(batch.connection(), dialect, changed).await?;
            rows::unindex(batch.connection(), dialect, &gone).await?;
            total += self.commit(batch, Erasable::Records, gone.len() as u64).await?;
        }
        store::activity::forget_before(store, before).await?;
        Ok(total)
    }

    /// A batch with the next segments. `None` at the end, or if the sweep is to stop.
    async fn step(&self, by_time: &mut ByTime) -> Result<Option<(Batch, Vec<Segment>, Exempt)>> {
        if self.stop.is_cancelled() {
            return Ok(None);
        }
        let mut batch = begin(self.log).await?;
        let found = by_time.up_to(batch.connection(), STEP_BYTES).await?;
        let exempt = Exempt::read(batch.connection(), self.before.as_millisecond()).await?;
        Ok((!found.is_empty()).then_some((batch, found, exempt)))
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

/// The times before `before` that these keys cover, joined where they overlap. They come oldest first.
fn periods(keys: &[DataKey], before: i64) -> Vec<Range<i64>> {
    let mut periods = Vec::<Range<i64>>::new();
    for key in keys {
        let end = key.expires.min(before);
        match periods.last_mut().filter(|last| key.since <= last.end) {
            Some(last) => last.end = last.end.max(end),
            None => periods.push(key.since..end),
        }
    }
    periods
}

/// Whose records stay, however old they are.
struct Exempt {
    actors: HashSet<String>,
    /// How freezes, readings and erasures name the actors that are under a legal hold.
    targets: HashSet<String>,
}

impl Exempt {
    async fn read(db: &mut Connection, before: i64) -> Result<Self> {
        let names = |hold: LegalHold| [Scope::Actor(hold.actor.clone()).to_string(), hold.actor];
        let targets = rows::legal_holds(db).await?.into_iter().flat_map(names).collect();
        Ok(Self { actors: rows::exempt_actors(db, before).await?, targets })
    }

    fn covers(&self, row: &Row) -> bool {
        if let Some(actor) = &row.actor {
            return self.actors.contains(&*String::from_utf8_lossy(actor));
        }
        match serde_json::from_slice::<Record>(&row.leaf) {
            Ok(Record {
                event: Event::Admin { target, .. } | Event::Erased { target, .. },
                ..
            }) => target.is_some_and(|target| self.targets.contains(&target)),
            _ => false,
        }
    }
}
