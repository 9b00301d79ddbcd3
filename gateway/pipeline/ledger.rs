//! The labels and spending that bear on some calls: read together, and written together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::decide::DecidedCall;
use crate::model::{Call, History, Principal};
use crate::policy::Rules;
use crate::store::{self, Connection, Dialect, history};

#[derive(Default)]
pub(super) struct Ledger {
    /// By actor.
    labels: HashMap<String, BTreeSet<String>>,
    /// By account and window, as the store had it.
    spent: HashMap<(String, Duration), i64>,
    new_labels: Vec<(String, String)>,
    /// By account.
    new_spending: BTreeMap<String, (Duration, i64)>,
}

/// What was taken from one budget.
pub(super) struct Charge {
    account: String,
    slice: i64,
    amount: i64,
}

impl Ledger {
    pub async fn read(
        db: &mut Connection,
        dialect: Dialect,
        calls: &[&DecidedCall],
    ) -> store::Result<Self> {
        let labels = history::labels_of(db, dialect, &actors(calls)).await?;
        let spent = history::spent_by(db, dialect, &accounts(calls)).await?;
        Ok(Self { labels, spent, ..Self::default() })
    }

    /// The same, and keeps other replicas from changing it until the transaction ends.
    pub async fn lock(
        db: &mut Connection,
        dialect: Dialect,
        calls: &[&DecidedCall],
    ) -> store::Result<Self> {
        let accounts = accounts(calls);
        // One order of locks rules out a deadlock.
        let names = actors(calls).into_iter().chain(accounts.iter().map(|(name, _)| name.as_str()));
        history::lock_all(db, dialect, &Vec::from_iter(names)).await?;
        Self::read(db, dialect, calls).await
    }

    pub fn history(&self, rules: &Rules, actor: &Principal, call: &Call) -> History {
        let labels = self.labels.get(&actor.id).cloned().unwrap_or_default();
        let mut history = History { labels, ..History::default() };
        for budget in rules.budgets(actor, call) {
            let account = budget.account(actor);
            let new = self.new_spending.get(&account).map_or(0, |(_, amount)| *amount);
            let stored = self.spent.get(&(account, budget.window.0)).copied().unwrap_or_default();
            history.spent.insert(budget.rule.clone(), stored + new);
        }
        history
    }

    /// Adds what a call earns and costs by going ahead.
    pub fn add(&mut self, DecidedCall { actor, decision, .. }: &DecidedCall) {
        let update = &decision.history_update;
        for label in &update.labels {
            if self.labels.entry(actor.id.clone()).or_default().insert(label.clone()) {
                self.new_labels.push((actor.id.clone(), label.clone()));
            }
        }
        for charge in update.charges.iter().filter(|charge| charge.amount > 0) {
            let budget = &charge.budget;
            let entry = self.new_spending.entry(budget.account(actor));
            // An approved call may be of any size, and no more is needed to use the budget up.
            entry.or_insert((budget.window.0, 0)).1 += charge.amount.min(budget.limit + 1);
        }
    }

    pub async fn write(self, db: &mut Connection, dialect: Dialect) -> store::Result<Vec<Charge>> {
        for (actor, label) in &self.new_labels {
            history::add_label(db, actor, label).await?;
        }
        let slices = history::spend_all(db, dialect, &self.new_spending).await?;
        let charge = |(account, slice): (String, i64)| {
            Some(Charge { amount: self.new_spending.get(&account)?.1, account, slice })
        };
        Ok(slices.into_iter().filter_map(charge).collect())
    }
}

impl Charge {
    pub async fn give_back(&self, db: &mut Connection) -> store::Result<()> {
        history::give_back(db, &self.account, self.slice, self.amount).await
    }
}

fn actors<'a>(calls: &[&'a DecidedCall]) -> BTreeSet<&'a str> {
    calls.iter().map(|call| call.actor.id.as_str()).collect()
}

/// A shadow policy's too.
fn accounts(calls: &[&DecidedCall]) -> BTreeSet<(String, Duration)> {
    let mut accounts = BTreeSet::new();
    for DecidedCall { actor, call, rules, .. } in calls {
        let mut add = |rules: &Rules| {
            accounts.extend(
                rules.budgets(actor, call).iter().map(|it| (it.account(actor), it.window.0)),
            );
        };
        add(rules);
        rules.shadow().into_iter().for_each(add);
    }
    accounts
}
