//! Calls that spend from budgets, decided and committed in groups.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Gateway;
use super::decide::DecidedCall;
use super::ledger::Ledger;
use crate::audit::{Batch, Committed, Prepared};
use crate::model::{Disposition, Verdict};
use crate::store;

/// On PostgreSQL each takes locks, of which a server has a few thousand.
const MAX_GROUP: usize = 256;

#[derive(Default)]
pub(super) struct SpendingQueue {
    waiting: Mutex<VecDeque<Waiting>>,
    /// Held by whoever commits the next group.
    leader: tokio::sync::Mutex<()>,
}

struct Waiting {
    decided: DecidedCall,
    prepared: Option<Prepared>,
    answer: oneshot::Sender<store::Result<Settled>>,
}

/// A call as it was decided with its budgets locked.
pub(super) enum Settled {
    /// It was allowed and charged, or denied.
    Recorded(DecidedCall, Committed),
    Held(DecidedCall),
    NeedsBody,
    Outdated,
}

impl Gateway {
    pub(super) async fn spend(self: &Arc<Self>, decided: DecidedCall) -> store::Result<Settled> {
        let prepared = self.parts.log.prepare(&decided.actor.id, &decided.content()).await;
        let (answer, answered) = oneshot::channel();
        let is_first = {
            let mut waiting = self.spending.waiting.lock();
            waiting.push_back(Waiting { decided, prepared, answer });
            waiting.len() == 1
        };
        if is_first {
            self.shutdown().spawn_loop(self.clone().commit_spending());
        }
        let timeout = self.limits().commit.0;
        self.in_time(async { answered.await.map_err(|_| store::Error::Timeout(timeout))? }).await
    }

    /// Ends once it has taken the last call from the queue.
    async fn commit_spending(self: Arc<Self>) {
        let _leader = self.spending.leader.lock().await;
        loop {
            // More calls join while this waits for the log.
            let batch = self.parts.log.begin().await;
            let (group, is_last) = {
                let mut waiting = self.spending.waiting.lock();
                let count = waiting.len().min(MAX_GROUP);
                (Vec::from_iter(waiting.drain(..count)), waiting.is_empty())
            };
            let group = group.into_iter().filter(|call| !call.answer.is_closed());
            let (calls, answers): (Vec<_>, Vec<_>) =
                group.map(|it| ((it.decided, it.prepared), it.answer)).unzip();
            match self.in_time(async { self.settle(batch?, calls).await }).await {
                // A proof that nobody takes gets its outcome from the log's upkeep.
                Ok(all) => answers.into_iter().zip(all).for_each(|(to, it)| drop(to.send(Ok(it)))),
                Err(error) => answers.into_iter().for_each(|to| {
                    drop(to.send(Err(store::Error::GroupFailed(error.to_string()))));
                }),
            }
            if is_last {
                return;
            }
        }
    }

    async fn settle(
        &self,
        mut batch: Batch,
        calls: Vec<(DecidedCall, Option<Prepared>)>,
    ) -> store::Result<Vec<Settled>> {
        let dialect = self.store().dialect();
        let all = Vec::from_iter(calls.iter().map(|(decided, _)| decided));
        let mut ledger = Ledger::lock(batch.connection(), dialect, &all).await?;
        let mut decisions = Vec::new();
        for (mut decided, prepared) in calls {
            if decided.is_slow_after(&ledger) {
                decisions.push(Err(Settled::Outdated));
            } else if decided.decide_after(&ledger).is_err() {
                decisions.push(Err(Settled::NeedsBody));
            } else if decided.decision.verdict == Verdict::Hold {
                decisions.push(Err(Settled::Held(decided)));
            } else {
                let mut disposition = Disposition::Refused;
                if decided.decision.verdict == Verdict::Allow {
                    ledger.add(&decided);
                    disposition = Disposition::Forwarded;
                }
                batch.offer(prepared);
                batch.push(decided.entry(disposition, None));
                decisions.push(Ok(decided));
            }
        }
        ledger.write(batch.connection(), dialect).await?;
        let mut proofs = batch.commit_with_proofs().await?.into_iter();
        let settled = |recorded| match recorded {
            Ok(decided) => Some(Settled::Recorded(decided, proofs.next()?)),
            Err(unrecorded) => Some(unrecorded),
        };
        Ok(decisions.into_iter().map_while(settled).collect())
    }
}
