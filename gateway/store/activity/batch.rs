//! Reads the next records to count, and parses as few of them as it can.

use std::sync::LazyLock;

use foldhash::HashMap;
use memchr::memmem::{Finder, FinderRev};

use super::tally::{Repeats, Tally};
use super::{HOUR, Uncounted};
use crate::model::{Ending, Event, HoldState, Record, RecordId};
use crate::store::log::segments::{self, Columns};
use crate::store::log::{Row, Segment};
use crate::store::{Result, Store};

/// A batch ends at either. The first bounds how long other writers wait for it.
const MAX_PARSED: usize = 10_000;
const MAX_RECORDS: usize = 250_000;

#[derive(Default)]
pub(super) struct Batch {
    tally: Tally,
    /// Most decisions differ from others only in their id, time and commitment. By hour and the rest.
    alike: HashMap<i64, HashMap<Vec<u8>, (Record, Repeats)>>,
    parsed: usize,
    records: usize,
}

/// These match a leaf's own members only, since JSON escapes a quote inside a string.
struct Members {
    actor: Finder<'static>,
    kind: Finder<'static>,
    commitment: FinderRev<'static>,
    counted_in_outcomes: [Finder<'static>; 3],
}

static MEMBERS: LazyLock<Members> = LazyLock::new(|| Members {
    actor: Finder::new(r#","actor":"#),
    kind: Finder::new(r#","kind":"#),
    commitment: FinderRev::new(r#","commitment":"#),
    counted_in_outcomes: [r#""ending":"blocked""#, r#""tokens":"#, r#""resume_micros":"#]
        .map(Finder::new),
});

fn leaves(page: &[Segment]) -> Vec<Row> {
    page.iter().filter_map(Segment::unpack_leaves).flatten().collect()
}

/// A damaged record is not counted. `audit verify` names it.
fn parse(row: &Row) -> Option<Record> {
    serde_json::from_slice(&row.leaf).ok()
}

impl Batch {
    /// Takes logs from the end of the list, and gives the position that it reached in each.
    pub async fn read(
        store: &Store,
        logs: &mut Vec<Uncounted>,
    ) -> Result<(Tally, Vec<(Uncounted, i64)>)> {
        let (mut batch, mut steps) = (Self::default(), Vec::new());
        while let Some(log) = logs.pop_if(|_| batch.has_room()) {
            let mut reached = log.counted;
            while reached < log.size && batch.has_room() {
                reached = batch.add_page(store, &log, reached).await?;
            }
            let is_open = !log.is_sealed;
            steps.push((log, reached));
            // An erasure locks the rows of all open logs, so locking two could deadlock.
            if is_open {
                break;
            }
        }
        let Self { mut tally, alike, .. } = batch;
        for (record, repeats) in alike.into_values().flat_map(HashMap::into_values) {
            tally.add(&record, repeats, None);
        }
        Ok((tally, steps))
    }

    fn has_room(&self) -> bool {
        self.parsed < MAX_PARSED && self.records < MAX_RECORDS
    }

    async fn add_page(&mut self, store: &Store, log: &Uncounted, from: i64) -> Result<i64> {
        let page = {
            let db = &mut *store.connection().await?;
            segments::of_log(db, Columns::Leaves, &log.log, from, segments::PAGE).await?
        };
        let rows = leaves(&page);
        self.records += rows.len();
        for row in rows.iter().filter(|row| row.seq >= from) {
            let Some(record) = self.set_apart(row) else { continue };
            let cause = cause(store, &rows, &record).await?;
            self.tally.add(&record, Repeats { count: 1, latest: row.time }, cause.as_ref());
        }
        Ok(page
            .last()
            .map_or(log.size, |last| last.header.last_seq.saturating_add(1).max(from + 1)))
    }

    /// Gives the record, unless it changes no count or has joined others like it.
    fn set_apart(&mut self, row: &Row) -> Option<Record> {
        let Members { actor, kind, commitment, counted_in_outcomes } = &*MEMBERS;
        let event = row.leaf.get(kind.find(&row.leaf)? + kind.needle().len()..)?;
        if event.starts_with(br#""outcome""#)
            && counted_in_outcomes.iter().all(|member| member.find(event).is_none())
        {
            return None;
        }
        let shared = || row.leaf.get(actor.find(&row.leaf)?..commitment.rfind(&row.leaf)?);
        let Some(shared) = event.starts_with(br#""decision""#).then(shared).flatten() else {
            self.parsed += 1;
            return parse(row);
        };
        let alike = self.alike.entry(row.time.div_euclid(HOUR)).or_default();
        if let Some((_, repeats)) = alike.get_mut(shared) {
            *repeats = Repeats { count: repeats.count + 1, latest: repeats.latest.max(row.time) };
            return None;
        }
        self.parsed += 1;
        let record = parse(row)?;
        // Each release of a held call is listed under its hold.
        if record.event.decided().is_some_and(|it| it.hold.is_some() && !it.is_attempt()) {
            return Some(record);
        }
        alike.insert(shared.into(), (record, Repeats { count: 1, latest: row.time }));
        None
    }
}

/// The earlier record without which this one cannot be counted: an outcome's call, the call that
/// opened a hold, or the vote that approved one.
async fn cause(store: &Store, page: &[Row], record: &Record) -> Result<Option<Record>> {
    let back = |count| RecordId { seq: record.id.seq.saturating_sub(count), ..record.id.clone() };
    match &record.event {
        Event::Outcome { call, ending, resume_micros, .. }
            if *ending == Ending::Blocked || resume_micros.is_some() =>
        {
            find(store, page, call).await
        }
        // One that returns to pending has no content.
        Event::Hold { state: HoldState::Pending, .. } if record.commitment.is_some() => {
            find(store, page, &back(1)).await
        }
        // An order to send the call may stand in between.
        Event::Hold { state: HoldState::Approved, .. } => {
            match find(store, page, &back(1)).await? {
                Some(Record { event: Event::Admin { .. }, .. }) => {
                    find(store, page, &back(2)).await
                }
                other => Ok(other),
            }
        }
        _ => Ok(None),
    }
}

async fn find(store: &Store, page: &[Row], id: &RecordId) -> Result<Option<Record>> {
    let seq = id.seq.cast_signed();
    let among = |rows: &[Row]| {
        let row = rows.get(rows.binary_search_by_key(&seq, |row| row.seq).ok()?)?;
        parse(row).filter(|_| row.log == id.log)
    };
    if let Some(record) = among(page) {
        return Ok(Some(record));
    }
    let db = &mut *store.connection().await?;
    Ok(among(&leaves(&segments::of_log(db, Columns::Leaves, &id.log, seq, 1).await?)))
}
