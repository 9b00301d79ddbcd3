//! The labels and spending that one set of rules builds up over the calls replayed so far.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use jiff::Timestamp;

use crate::audit::{Reader, Stored};
use crate::model::{Call, Event, Principal};
use crate::policy::Rules;
use crate::policy::history::{Budget, HistoryUpdate, Measure};
use crate::store;

#[derive(Default)]
pub struct SimulatedHistory {
    labels: HashMap<String, BTreeSet<String>>,
    accounts: HashMap<String, Account>,
}

#[derive(Default)]
struct Account {
    charges: VecDeque<(Timestamp, i64)>,
    total: i128,
}

impl SimulatedHistory {
    /// What each budget for this call has been charged, by its rule.
    pub fn spent(
        &mut self,
        rules: &Rules,
        actor: &Principal,
        call: &Call,
        time: Timestamp,
    ) -> HashMap<String, i64> {
        let total = |budget: Arc<Budget>| {
            let account = self.accounts.entry(budget.account(actor)).or_default();
            let is_old = |at| time.duration_since(at).unsigned_abs() >= budget.window.0;
            while let Some((_, amount)) = account.charges.pop_front_if(|(at, _)| is_old(*at)) {
                account.total -= i128::from(amount);
            }
            (budget.rule.clone(), i64::try_from(account.total).unwrap_or(i64::MAX))
        };
        rules.budgets(actor, call).into_iter().map(total).collect()
    }

    pub fn labels(&self, actor: &Principal) -> impl Iterator<Item = &String> {
        let own = Vec::from_iter(actor.label_holders().filter_map(|id| self.labels.get(id)));
        own.into_iter().flatten()
    }

    pub fn add_labels(&mut self, holder: &str, labels: impl IntoIterator<Item = String>) {
        self.labels.entry(holder.into()).or_default().extend(labels);
    }

    /// Remembers a call that went ahead.
    pub async fn add(
        &mut self,
        reader: &mut Reader,
        decision: &Stored,
        actor: &Principal,
        history_update: &HistoryUpdate,
    ) -> store::Result<()> {
        for holder in actor.label_holders().filter(|_| !history_update.labels.is_empty()) {
            self.add_labels(holder, history_update.labels.iter().cloned());
        }
        for charge in &history_update.charges {
            let mut amount = charge.amount;
            if matches!(charge.budget.measure, Measure::Bytes)
                && let Some(outcome) = reader.outcome(decision).await?
                && let Event::Outcome { bytes, .. } = outcome.record.event
            {
                amount = bytes.cast_signed();
            }
            let account = self.accounts.entry(charge.budget.account(actor)).or_default();
            account.charges.push_back((decision.record.time, amount));
            account.total += i128::from(amount);
        }
        Ok(())
    }
}
