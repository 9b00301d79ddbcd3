//! The labels and spending that other rules would have built up over the calls replayed so far.

use std::collections::{BTreeSet, HashMap, VecDeque};

use jiff::Timestamp;

use crate::audit::{Reader, Stored};
use crate::model::{Call, Event, History, Principal};
use crate::policy::Rules;
use crate::policy::history::{HistoryUpdate, Measure};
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
    /// Adds to a decision's recorded history what only the other rules would have known.
    pub fn extend(
        &mut self,
        mut history: History,
        rules: &Rules,
        actor: &Principal,
        call: &Call,
        time: Timestamp,
    ) -> History {
        history.labels.extend(self.labels.get(&actor.id).into_iter().flatten().cloned());
        for budget in rules.budgets(actor, call) {
            let account = self.accounts.entry(budget.account(actor)).or_default();
            let is_old = |at| time.duration_since(at).unsigned_abs() >= budget.window.0;
            while let Some((_, amount)) = account.charges.pop_front_if(|(at, _)| is_old(*at)) {
                account.total -= i128::from(amount);
            }
            let total = i64::try_from(account.total).unwrap_or(i64::MAX);
            history.spent.entry(budget.rule.clone()).or_insert(total);
        }
        history
    }

    /// Remembers a call that went ahead.
    pub async fn add(
        &mut self,
        reader: &mut Reader,
        decision: &Stored,
        actor: &Principal,
        history_update: &HistoryUpdate,
    ) -> store::Result<()> {
        if !history_update.labels.is_empty() {
            self.labels
                .entry(actor.id.clone())
                .or_default()
                .extend(history_update.labels.iter().cloned());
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
