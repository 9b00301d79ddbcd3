//! Erasing one actor's content, and the legal holds that prevent it.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use miette::{Result, WrapErr, bail, miette};

use super::progress::Progress;
use super::record::Tags;
use super::tree::Subtree;
use super::{Batch, Log, snapshots};
use crate::model::{Entry, Erasable, Event};
use crate::store::log::{self as rows, Row, STEP_PAUSE};
use crate::store::{self, Store, recovery};

/// How many records one transaction changes, while every writer waits.
pub(super) const BATCH_RECORDS: usize = 1000;
/// How often to try for a moment at which nobody reads the store.
const SCRUB_RETRIES: usize = 60;
const SCRUB_DELAY: Duration = Duration::from_millis(500);

/// A batch that may erase, beside which no other erasure runs.
pub(super) async fn begin(log: &Log) -> store::Result<Batch> {
    let mut batch = lock(log).await?;
    if !recovery::legal_holds_are_confirmed(batch.connection()).await? {
        return Err(store::Error::LegalHoldsUnconfirmed);
    }
    Ok(batch)
}

pub(super) async fn lock(log: &Log) -> store::Result<Batch> {
    let mut batch = log.begin().await?;
    rows::lock_erasure(batch.connection(), log.state().store.dialect()).await?;
    Ok(batch)
}

/// Replaces these records' content with a tag that says it was erased.
pub(super) async fn erase_content(
    log: &Log,
    batch: &mut Batch,
    mut all: Vec<Row>,
) -> store::Result<()> {
    if all.is_empty() {
        return Ok(());
    }
    let dialect = log.state().store.dialect();
    let tags = Tags::new(&log.state().keys.root());
    for row in &mut all {
        row.content = Some(tags.erased(&row.log, &Subtree::leaf(0, &row.leaf).hash));
    }
    // SQLite frees no page for rows that shrink where they are.
    rows::delete_records(batch.connection(), &all).await?;
    rows::insert_records(batch.connection(), dialect, all).await?;
    rows::merge_actor_index(batch.connection(), dialect).await
}

async fn begin_for(log: &Log, actor: &str) -> Result<Batch> {
    let mut batch = begin(log).await?;
    let holds = rows::legal_holds(batch.connection()).await?;
    if let Some(hold) = holds.iter().find(|hold| hold.actor == actor) {
        bail!(
            help = "`tollhouse audit legal-hold lift` ends it.",
            "this actor is under a legal hold: {}",
            crate::base::text::line(&hold.reason)
        );
    }
    Ok(batch)
}

/// Fails as [`actor`] would for a legal hold, and changes nothing.
pub async fn check_allowed(log: &Log, actor: &str) -> Result<()> {
    begin_for(log, actor).await.map(drop)
}

/// Erases an actor's content, keys, holds and history. Gives the number of records it touched.
pub async fn actor(log: &Log, actor: &str, by: &str, progress: &dyn Progress) -> Result<u64> {
    let indexed = by_index(log, actor, by, progress).await?;
    let unindexed = past_index(log, actor, by).await?;
    snapshots::erase_unused_lists(log, Some(by)).await?;
    scrub(&log.state().store).await.wrap_err("the content is erased").map(|()| indexed + unindexed)
}

fn erased(actor: &str, by: &str, count: u64) -> Entry {
    let (by, target) = (Some(by.into()), Some(actor.into()));
    Entry::new(None, Event::Erased { what: Erasable::Content, count, by, target, before: None })
}

async fn by_index(log: &Log, actor: &str, by: &str, progress: &dyn Progress) -> Result<u64> {
    let store = &log.state().store;
    let mut after = None;
    let mut total = 0;
    loop {
        let mut batch = begin_for(log, actor).await?;
        let db = batch.connection();
        rows::delete_holds_of(db, store.dialect(), actor).await?;
        store::history::erase(db, actor).await?;
        rows::note_erasure(db, actor, crate::model::now().as_millisecond()).await?;
        // The first stops the writers that there are. The second reaches one that began meanwhile.
        rows::next_epoch(db).await?;
        let keys = rows::keys_of(db, actor).await?;
        rows::next_epoch(db).await?;
        let from = after.clone().unwrap_or(rows::start_of(i64::MIN));
        let found =
            rows::with_content(db, store.dialect(), actor, &from, i64::MAX, BATCH_RECORDS).await?;
        // The keys go only after a look from the start, since records can commit out of order.
        let count = found.len() as u64;
        let done = found.len() < BATCH_RECORDS && after.is_none();
        after = found.get(BATCH_RECORDS - 1).map(Row::sort_key);
        for key in keys.iter().filter(|_| done) {
            rows::delete_key(db, key.id).await?;
        }
        erase_content(log, &mut batch, found).await?;
        batch.push(erased(actor, by, count));
        batch.commit().await?;
        total += count;
        progress.advance(count);
        if done {
            return Ok(total);
        }
        tokio::time::sleep(STEP_PAUSE).await;
    }
}

/// Erases what a damaged index hid. It reads the whole log, with no writer kept waiting.
async fn past_index(log: &Log, actor: &str, by: &str) -> Result<u64> {
    let mut total = 0;
    loop {
        let found = rows::unindexed_with_content(&log.state().store, actor, BATCH_RECORDS).await?;
        let is_last = found.len() < BATCH_RECORDS;
        if !found.is_empty() {
            let mut batch = begin_for(log, actor).await?;
            let found = rows::still_stored(batch.connection(), found).await?;
            let count = found.len() as u64;
            erase_content(log, &mut batch, found).await?;
            batch.push(erased(actor, by, count));
            batch.commit().await?;
            total += count;
        }
        if is_last {
            return Ok(total);
        }
    }
}

/// Removes the copies of deleted keys and holds that the database still has in its files.
pub async fn scrub(store: &Store) -> Result<()> {
    let backoff = ConstantBuilder::new().with_delay(SCRUB_DELAY).with_max_times(SCRUB_RETRIES);
    let rewrite = || async { rows::rewrite_tables(store).await.map_err(|error| error.to_string()) };
    let shrink = || async {
        match rows::shrink(store).await {
            Ok(true) => Ok(()),
            Ok(false) => Err("another process is reading the store".to_owned()),
            Err(error) => Err(error.to_string()),
        }
    };
    let scrubbed = async {
        rewrite.retry(backoff).await?;
        shrink.retry(backoff).await
    };
    scrubbed.await.map_err(|cause| {
        miette!(
            help = "Run the same command again once no backup, export or verification is running.",
            "old keys may still be in the database's files: {cause}"
        )
    })
}

/// Keeps an actor's records and content from retention and from erasure.
pub async fn place_legal_hold(log: &Log, actor: &str, why: &str, by: &str) -> store::Result<()> {
    let mut batch = lock(log).await?;
    rows::place_legal_hold(batch.connection(), actor, why, by).await?;
    let entry = Entry::admin("place_legal_hold", Some(by), Some(actor));
    batch.push(entry.with(crate::model::Content::Text(why.into())));
    batch.commit().await
}

/// Says whether there was one.
pub async fn lift_legal_hold(log: &Log, actor: &str, by: &str) -> store::Result<bool> {
    let mut batch = lock(log).await?;
    if !rows::lift_legal_hold(batch.connection(), actor).await? {
        return Ok(false);
    }
    batch.push(Entry::admin("lift_legal_hold", Some(by), Some(actor)));
    batch.commit().await.map(|_| true)
}

/// Lets erasure and retention go on after a restore or a failover.
pub async fn confirm_legal_holds(log: &Log, by: &str) -> store::Result<()> {
    let mut batch = lock(log).await?;
    recovery::confirm_legal_holds(batch.connection()).await?;
    batch.push(Entry::admin("confirm_legal_holds", Some(by), None));
    batch.commit().await
}
