//! Notices that the store has gone back in time, and withdraws what it can no longer vouch for.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::batch::HeadGuard;
use super::{Batch, Log, erase};
use crate::keys::{Mark, State};
use crate::model::{Entry, Scope, Voiding, now};
use crate::store::recovery::{self, Lineage, Status};
use crate::store::{self, Connection, Dialect, Schema, Transaction};

/// No failover is as quick, so the first group commit after one is checked.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Time for this gateway to read the freeze, before it records another call.
const FREEZE_DELAY: Duration = Duration::from_millis(500);

/// Who a freeze after a loss is by.
const GATEWAY: &str = "tollhouse";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Rollback {
    /// The server has restarted, as it must when a snapshot of its disk is put back.
    Restart,
    /// The database may have lost commits: it is on another timeline, or restarted unseen.
    Failover,
    /// A commit that was confirmed is not there.
    LostCommits,
    Restore,
}

/// What a transaction is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Records,
    /// It may rely on approvals, labels, budgets or legal holds.
    Changes,
}

/// One writer's timers.
#[derive(Default)]
pub(super) struct RollbackWatch {
    checked: Mutex<Option<Instant>>,
    paused_until: Mutex<Option<Instant>>,
}

impl RollbackWatch {
    /// Begins a transaction on a store in which any rollback has been dealt with.
    pub async fn begin(&self, log: &Log, purpose: Purpose) -> store::Result<Batch> {
        self.begin_with(log, log.lock_head().await, purpose).await
    }

    /// Whether records can be committed to a log in use with no look at the store.
    pub fn is_settled(&self, state: &State) -> bool {
        self.paused_until.lock().is_none_or(|end| end <= Instant::now())
            && !self.is_due(state, false, Purpose::Records)
    }

    /// For records that already have their places, after which no rollback can be dealt with.
    pub async fn begin_late(&self, state: &State) -> store::Result<Transaction> {
        let mut db = state.store.begin().await?;
        if self.is_due(state, false, Purpose::Records) && look(state, &mut db).await?.is_some() {
            return Err(store::Error::GroupFailed(
                "the database has restarted or failed over".into(),
            ));
        }
        Ok(db)
    }

    pub async fn begin_with(
        &self,
        log: &Log,
        mut head: HeadGuard,
        purpose: Purpose,
    ) -> store::Result<Batch> {
        loop {
            let paused_until = *self.paused_until.lock();
            if let Some(end) = paused_until.filter(|end| Instant::now() < *end) {
                tokio::time::sleep_until(end).await;
            }
            // A log starts anew after any failed commit, and so after any failover that cut one.
            let is_new = head.as_ref().is_none_or(|head| head.size() == 0);
            let mut batch = Batch::begin(log, head).await?;
            if !self.is_due(log.state(), is_new, purpose) {
                return Ok(batch);
            }
            let Some(rollback) = detect(log.state(), &mut batch).await? else {
                *self.checked.lock() = Some(Instant::now());
                return Ok(batch);
            };
            respond(log.state(), &mut batch, rollback, GATEWAY).await?;
            if rollback.is_loss() {
                *self.paused_until.lock() = Some(Instant::now() + FREEZE_DELAY);
            }
            batch.commit().await?;
            tracing::error!("{}", rollback.advice());
            head = log.lock_head().await;
        }
    }

    fn is_due(&self, state: &State, is_new_log: bool, purpose: Purpose) -> bool {
        let is_stale = || self.checked.lock().is_none_or(|at| at.elapsed() >= CHECK_INTERVAL);
        match state.store.dialect() {
            _ if state.schema != Schema::Current => false,
            Dialect::Sqlite => is_new_log,
            Dialect::Postgres => is_new_log || purpose == Purpose::Changes || is_stale(),
        }
    }
}

impl Rollback {
    fn is_loss(self) -> bool {
        matches!(self, Self::LostCommits | Self::Restore)
    }

    fn action(self) -> &'static str {
        match self {
            Self::Restart => "database_restart",
            Self::Failover => "failover",
            Self::LostCommits => "commits_lost",
            Self::Restore => "restore",
        }
    }

    fn advice(self) -> String {
        let cause = match self {
            Self::Restart => {
                return "The database has restarted, so unused approvals are void.".into();
            }
            Self::Failover => {
                return format!(
                    "The database has failed over, or restarted unseen, so open holds are void. {CONFIRM}"
                );
            }
            Self::LostCommits => "has lost commits",
            Self::Restore => "was restored from a backup",
        };
        format!("The store {cause}, so open holds are void. {THAW} {CONFIRM}")
    }
}

pub const THAW: &str = "Everything is frozen, since freezes, labels and spending may be lost: freeze \
                        the actors that should not go on, then run `tollhouse thaw --all`.";
pub const CONFIRM: &str = "Nothing is erased until you run `tollhouse audit legal-hold confirm`.";

async fn detect(state: &State, batch: &mut Batch) -> store::Result<Option<Rollback>> {
    if look(state, batch.connection()).await?.is_none() {
        return Ok(None);
    }
    // Another replica may be dealing with it.
    store::log::lock_erasure(batch.connection(), state.store.dialect()).await?;
    look(state, batch.connection()).await
}

async fn look(state: &State, db: &mut Connection) -> store::Result<Option<Rollback>> {
    // A mark is written after its commit, so it must be read before the store is.
    let mark = Mark::of(state);
    let has_mark = mark.is_some();
    let (status, is_lost) = compare(state, db, mark).await?;
    let is_first_use = status.recorded == Lineage::default();
    if !is_first_use && status.recorded.copy != status.actual.copy {
        return Ok(Some(Rollback::Restore));
    }
    if is_lost {
        return Ok(Some(Rollback::LostCommits));
    }
    if is_first_use {
        recovery::record_lineage(db, &status.actual).await?;
        return Ok(None);
    }
    if status.recorded == status.actual {
        return Ok(None);
    }
    // A mark vouches only for this folder's commits, and another replica may have spent an approval.
    if status.recorded.server == status.actual.server && has_mark {
        return Ok(Some(Rollback::Restart));
    }
    // The standby may have another address than the server that it took over from.
    for mark in Mark::all(&state.folder) {
        if let (_, true) = compare(state, db, Some(mark)).await? {
            return Ok(Some(Rollback::LostCommits));
        }
    }
    Ok(Some(Rollback::Failover))
}

/// Gives the store's status, and whether it has lost the commit that `mark` names.
async fn compare(
    state: &State,
    db: &mut Connection,
    mark: Option<Mark>,
) -> store::Result<(Status, bool)> {
    let log = mark.as_ref().map_or("", |mark| &mark.record.log);
    let status = recovery::status(db, state.store.dialect(), log).await?;
    // A mark from before the last loss tells of that one.
    let is_lost = mark.is_some_and(|mark| {
        mark.record.seq.cast_signed() >= status.log_size && mark.time > status.last_loss
    });
    Ok((status, is_lost))
}

/// Gives the number of holds that it voided.
async fn respond(
    state: &State,
    batch: &mut Batch,
    rollback: Rollback,
    by: &str,
) -> store::Result<usize> {
    let db = batch.connection();
    let status = recovery::status(db, state.store.dialect(), "").await?;
    recovery::record_lineage(db, &status.actual).await?;
    // An approval that is open here may have been spent in what is gone.
    let voided = if rollback == Rollback::Restart {
        store::holds::void_approved(db, Voiding::Restart.reason()).await?
    } else {
        recovery::doubt_legal_holds(db).await?;
        store::holds::void(db, &Scope::Everything, Voiding::Restore.reason()).await?
    };
    let grants = store::grants::end_all(batch.connection(), &Scope::Everything).await?;
    batch.push(Entry::admin(rollback.action(), Some(by), None));
    for grant in &grants {
        batch.push(grant.revoked_by(by));
    }
    for hold in &voided {
        batch.push(hold.entry());
    }
    if rollback.is_loss() {
        recovery::record_loss(batch.connection(), now().as_millisecond()).await?;
        store::freezes::add(batch.connection(), &Scope::Everything, by).await?;
        batch.push(Entry::admin("freeze", Some(by), Some(&Scope::Everything.to_string())));
    }
    Ok(voided.len())
}

/// Takes an operator's word that the store was restored. Gives the number of holds voided.
pub async fn declare_restore(log: &Log, by: &str) -> store::Result<usize> {
    let mut batch = Batch::begin(log, log.lock_head().await).await?;
    let voided = respond(log.state(), &mut batch, Rollback::Restore, by).await?;
    batch.commit().await.map(|()| voided)
}

/// Deals with the loss of any commit that an exported checkpoint covers.
pub async fn compare_with_exported(log: &Log, exported: Vec<Mark>) -> store::Result<()> {
    for mark in exported {
        let mut batch = erase::lock(log).await?;
        if let (_, true) = compare(log.state(), batch.connection(), Some(mark)).await? {
            respond(log.state(), &mut batch, Rollback::LostCommits, GATEWAY).await?;
            tracing::error!("{}", Rollback::LostCommits.advice());
            return batch.commit().await;
        }
    }
    Ok(())
}
