//! The part of the pipeline that only calls with labels or budgets reach.

use std::time::Duration;

use super::{Admission, Gateway, Judged, Permit};
use crate::audit::Batch;
use crate::model::{Disposition, Ending, History, Outcome, Verdict};
use crate::policy::NeedsBody;
use crate::store::{self, Connection, Store, history};

const PRUNE_EVERY: Duration = Duration::from_mins(10);

/// Removes old spending now and then.
pub(super) fn maintain(store: &Store) {
    let store = store.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(PRUNE_EVERY).await;
            if let Err(error) =
                async { history::prune(&mut *store.connection().await?).await }.await
            {
                tracing::warn!("cannot remove old spending: {error}");
            }
        }
    });
}

impl Judged {
    /// Decides again, after what the store remembers.
    async fn recall(&mut self, db: &mut Connection) -> store::Result<Result<(), NeedsBody>> {
        let labels = history::labels(db, &self.actor.id).await?;
        self.history = History { labels, ..History::default() };
        for budget in self.rules.budgets(&self.actor, &self.call) {
            let spent = history::spent(db, &budget.account(&self.actor), budget.window.0).await?;
            self.history.spent.insert(budget.rule.clone(), spent);
        }
        let decided = self.rules.decide_after(&self.history, &self.actor, &self.call, self.time);
        Ok(decided.map(|decision| self.decision = decision))
    }

    /// Whether letting the call through changes the history.
    pub(super) fn updates_history(&self) -> bool {
        let history_update = &self.decision.history_update;
        !history_update.labels.is_subset(&self.history.labels)
            || history_update.charges.iter().any(|charge| charge.amount > 0)
    }

    async fn mark(&self, db: &mut Connection) -> store::Result<()> {
        let history_update = &self.decision.history_update;
        for label in history_update.labels.difference(&self.history.labels) {
            history::add_label(db, &self.actor.id, label).await?;
        }
        for charge in history_update.charges.iter().filter(|charge| charge.amount > 0) {
            // An approved call may be of any size, and no more is needed to use the budget up.
            let (budget, amount) = (&charge.budget, charge.amount.min(charge.budget.limit + 1));
            history::spend(db, &budget.account(&self.actor), budget.window.0, amount).await?;
        }
        Ok(())
    }
}

impl Gateway {
    /// Takes no lock, so it settles only a call that leaves no mark.
    pub(super) async fn recall(&self, judged: &mut Judged) -> store::Result<Result<(), NeedsBody>> {
        judged.recall(&mut *self.state.store.connection().await?).await
    }

    /// Decides again inside a batch in which no other call or replica spends from these budgets.
    async fn recall_locked(&self, judged: &mut Judged) -> store::Result<Result<Batch, NeedsBody>> {
        let budgets = judged.rules.budgets(&judged.actor, &judged.call);
        let mut accounts: Vec<_> = budgets.iter().map(|one| one.account(&judged.actor)).collect();
        accounts.sort();
        let mut batch = self.log.begin().await?;
        for account in accounts {
            history::lock(batch.connection(), self.state.store.dialect(), &account).await?;
        }
        Ok(judged.recall(batch.connection()).await?.map(|()| batch))
    }

    /// Commits an allowed call's labels and spending together with its record.
    pub(super) async fn allow_and_mark(&self, mut judged: Judged) -> store::Result<Admission> {
        let Ok(mut batch) = self.recall_locked(&mut judged).await? else {
            return Ok(Admission::NeedsBody);
        };
        if judged.decision.verdict == Verdict::Allow {
            judged.mark(batch.connection()).await?;
            let record = batch.push(judged.entry(Disposition::Forwarded, None));
            let committed = batch.commit_with_proof(record.clone()).await?;
            return Ok(Admission::Forward(Permit::new(self, committed, &judged, None)));
        }
        // Another call took what was left.
        drop(batch);
        match judged.decision.verdict {
            Verdict::Hold => self.hold(judged).await,
            Verdict::Allow | Verdict::Deny => self.deny(judged).await,
        }
    }

    /// The same for a call that has just claimed its approval. If other calls used up a budget
    /// meanwhile, the approval is spent and nothing is sent.
    pub(super) async fn mark_claimed(
        &self,
        mut permit: Permit,
        mut judged: Judged,
    ) -> store::Result<Admission> {
        if !judged.updates_history() {
            return Ok(Admission::Forward(permit));
        }
        let why = "Its labels and budgets could not be settled, so it was not sent.";
        permit.if_dropped(Some(Outcome::unanswered(Ending::Blocked, why)));
        let approved = judged.decision.needs.clone();
        let batch = self.recall_locked(&mut judged).await?;
        let decision = &judged.decision;
        let stands = decision.verdict != Verdict::Deny
            && decision.needs.iter().all(|need| approved.contains(need));
        let Some(mut batch) = batch.ok().filter(|_| stands) else { return self.deny(judged).await };
        judged.mark(batch.connection()).await?;
        batch.commit().await?;
        permit.if_dropped(None);
        Ok(Admission::Forward(permit))
    }
}
