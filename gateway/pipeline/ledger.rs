//! The labels, spending and grants that bear on some calls: read together, and written together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::decide::DecidedCall;
use crate::approval::Holds;
use crate::model::{ActiveGrant, Call, History, Principal};
use crate::policy::Rules;
use crate::store::{self, Connection, Dialect, grants, history};

/// What a ledger is to hold.
#[derive(Default)]
pub(super) struct Names<'a> {
    pub actors: BTreeSet<&'a str>,
    /// Each with its window.
    pub accounts: BTreeSet<(String, Duration)>,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// By actor.
    labels: HashMap<String, BTreeSet<String>>,
    /// By account and window, as the store had it.
    spent: HashMap<(String, Duration), i64>,
    /// By actor, with the calls that each has left. They are read only for a call that needs them.
    grants: HashMap<String, Vec<(ActiveGrant, i64)>>,
    /// By the id of a grant.
    new_grant_uses: BTreeMap<String, i64>,
    new_labels: Vec<(String, String)>,
    /// By account.
    new_spending: BTreeMap<String, (Duration, i64)>,
    refunds: Vec<Charge>,
}

/// By account, the slice of its window that a commit's spending went into.
pub(super) type Slices = HashMap<String, i64>;

/// What was taken from one budget.
pub(super) struct Charge {
    pub account: String,
    pub slice: i64,
    pub amount: i64,
}

impl<'a> Names<'a> {
    /// Adds a shadow policy's accounts too.
    pub fn add(&mut self, DecidedCall { actor, call, rules, .. }: &'a DecidedCall) {
        self.actors.extend(actor.label_holders());
        for rules in [&**rules].into_iter().chain(rules.shadow()) {
            let budgets = rules.budgets(actor, call);
            self.accounts.extend(budgets.iter().map(|it| (it.account(actor), it.window.0)));
        }
    }
}

impl Ledger {
    pub async fn read(
        db: &mut Connection,
        dialect: Dialect,
        names: &Names<'_>,
    ) -> store::Result<Self> {
        let (labels, spent) = history::read(db, dialect, &names.actors, &names.accounts).await?;
        Ok(Self { labels, spent, ..Self::default() })
    }

    /// The same, and keeps other replicas from changing it, or the actors' holds, until the
    /// transaction ends.
    pub async fn lock(
        db: &mut Connection,
        dialect: Dialect,
        names: &Names<'_>,
    ) -> store::Result<Self> {
        // One order of locks rules out a deadlock.
        let accounts = names.accounts.iter().map(|(name, _)| name.as_str());
        let all = Vec::from_iter(names.actors.iter().copied().chain(accounts));
        history::lock_all(db, dialect, &all).await?;
        Self::read(db, dialect, names).await
    }

    /// Says whether that turned up any that were not yet here.
    pub async fn read_grants(
        &mut self,
        db: &mut Connection,
        holds: &Holds,
        actor: &str,
    ) -> store::Result<bool> {
        if self.grants.contains_key(actor) {
            return Ok(false);
        }
        let grants = holds.grants_of(db, actor).await?;
        Ok(!self.grants.entry(actor.into()).or_insert(grants).is_empty())
    }

    /// The actor's grants that have calls left.
    pub fn grants(&self, actor: &str) -> impl Iterator<Item = &ActiveGrant> {
        let all = self.grants.get(actor).into_iter().flatten();
        all.filter(|(grant, left)| {
            *left > self.new_grant_uses.get(&grant.id).copied().unwrap_or_default()
        })
        .map(|(grant, _)| grant)
    }

    /// Its labels and spending.
    pub fn history(&self, rules: &Rules, actor: &Principal, call: &Call) -> History {
        let labels =
            actor.label_holders().filter_map(|id| self.labels.get(id)).flatten().cloned().collect();
        let mut history = History { labels, ..History::default() };
        for budget in rules.budgets(actor, call) {
            history
                .spent
                .insert(budget.rule.clone(), self.spent(budget.account(actor), budget.window.0));
        }
        history
    }

    pub fn spent(&self, account: String, window: Duration) -> i64 {
        let new = self.new_spending.get(&account).map_or(0, |(_, amount)| *amount);
        new + self.spent.get(&(account, window)).copied().unwrap_or_default()
    }

    pub fn spend(&mut self, account: String, window: Duration, amount: i64) {
        self.new_spending.entry(account).or_insert((window, 0)).1 += amount;
    }

    pub fn refund(&mut self, charge: Charge) {
        self.refunds.push(charge);
    }

    /// Adds what a call earns and costs by going ahead.
    pub fn add(&mut self, decided: &DecidedCall) {
        for actor in decided.actor.label_holders() {
            for label in &decided.decision.history_update.labels {
                if self.labels.entry(actor.into()).or_default().insert(label.clone()) {
                    self.new_labels.push((actor.into(), label.clone()));
                }
            }
        }
        for grant in &decided.decision.history_update.grants {
            *self.new_grant_uses.entry(grant.clone()).or_default() += 1;
        }
        costs(decided).for_each(|(account, window, amount)| self.spend(account, window, amount));
    }

    pub async fn write(self, db: &mut Connection, dialect: Dialect) -> store::Result<Slices> {
        history::add_labels(db, dialect, &self.new_labels).await?;
        for (grant, calls) in &self.new_grant_uses {
            grants::spend(db, grant, *calls).await?;
        }
        let mut refunds = BTreeMap::<_, i64>::new();
        for Charge { account, slice, amount } in &self.refunds {
            *refunds.entry((account, *slice)).or_default() += amount;
        }
        for ((account, slice), amount) in refunds {
            history::give_back(db, account, slice, amount).await?;
        }
        Ok(history::spend_all(db, dialect, &self.new_spending).await?.into_iter().collect())
    }
}

impl Charge {
    /// What a call that went ahead was charged.
    pub fn all_of(decided: &DecidedCall, slices: &Slices) -> Vec<Self> {
        let charge =
            |(account, _, amount)| Some(Self { slice: *slices.get(&account)?, account, amount });
        costs(decided).filter_map(charge).collect()
    }

    pub async fn give_back(&self, db: &mut Connection) -> store::Result<()> {
        history::give_back(db, &self.account, self.slice, self.amount).await
    }
}

/// Each account with its window and the amount.
fn costs(decided: &DecidedCall) -> impl Iterator<Item = (String, Duration, i64)> {
    let charges = decided.decision.history_update.charges.iter();
    let unpaid = charges.filter(|charge| !decided.paid.contains_key(&charge.budget.rule));
    unpaid.filter(|charge| charge.amount > 0).map(|charge| {
        let budget = &charge.budget;
        // An approved call may be of any size, and no more is needed to use the budget up.
        (budget.account(&decided.actor), budget.window.0, charge.amount.min(budget.limit + 1))
    })
}
