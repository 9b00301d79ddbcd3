//! Charges a response to its byte budgets before each piece is released.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::decide::DecidedCall;
use crate::model::{Code, Refusal};
use crate::policy::history::{Budget, Measure};
use crate::store::{self, Store, history};

/// Meters queue here and not for a connection, where the log would wait behind them all.
static CONNECTIONS: Semaphore = Semaphore::const_new(2);

pub(super) struct Meter {
    store: Store,
    /// Sorted by name, the order in which they are locked.
    accounts: Vec<Account>,
    released: i64,
    /// Charged but not yet released.
    credit: i64,
}

struct Account {
    name: String,
    budget: Arc<Budget>,
    /// An approver let this call exceed it, so it is charged but never cuts.
    excused: bool,
    /// Where the credit was charged.
    slice: i64,
}

impl Meter {
    /// `None` if no byte budget applies to the call.
    pub fn of(decided: &DecidedCall, store: &Store) -> Option<Self> {
        let charges = decided.decision.history_update.charges.iter();
        let mut accounts: Vec<_> = charges
            .filter(|charge| matches!(charge.budget.measure, Measure::Bytes))
            .map(|charge| Account {
                name: charge.budget.account(&decided.actor),
                budget: charge.budget.clone(),
                excused: charge.excused,
                slice: 0,
            })
            .collect();
        accounts.sort_by(|one, other| one.name.cmp(&other.name));
        (!accounts.is_empty()).then(|| Self {
            store: store.clone(),
            accounts,
            released: 0,
            credit: 0,
        })
    }

    pub async fn release(&mut self, bytes: usize) -> Result<(), Refusal> {
        let bytes = i64::try_from(bytes).unwrap_or(i64::MAX);
        if bytes > self.credit {
            self.charge(bytes - self.credit).await?;
        }
        self.credit -= bytes;
        self.released += bytes;
        Ok(())
    }

    /// Charges ahead by a quarter of what has passed, so that a long stream makes few commits and
    /// a short one keeps nothing from the calls beside it.
    async fn charge(&mut self, needed: i64) -> Result<(), Refusal> {
        let _place = CONNECTIONS.acquire().await;
        let mut db = self.store.begin().await?;
        let dialect = self.store.dialect();
        let mut amount = needed.max(self.released / 4);
        for Account { name, budget, .. } in self.accounts.iter().filter(|account| !account.excused)
        {
            history::lock_all(&mut db, dialect, &[name]).await?;
            let spent = history::spent(&mut db, dialect, name, budget.window.0).await?;
            amount = amount.min(budget.limit - spent);
            if amount < needed {
                // A cut uses the budget up, or the same call could run again and again.
                history::spend(
                    &mut db,
                    dialect,
                    name,
                    budget.window.0,
                    (budget.limit - spent).max(0),
                )
                .await?;
                db.commit().await.map_err(store::Error::from)?;
                self.credit = 0;
                let reason =
                    format!("The call ran, and its reply was cut. {}", budget.describe(spent));
                return Err(Refusal::new(Code::Denied, reason).by_rule(Some(&budget.rule)));
            }
        }
        for Account { name, budget, slice, .. } in &mut self.accounts {
            *slice = history::spend(&mut db, dialect, name, budget.window.0, amount).await?;
        }
        db.commit().await.map_err(store::Error::from)?;
        self.credit += amount;
        Ok(())
    }

    /// Gives back what was charged ahead and not used.
    pub async fn close(self) -> store::Result<()> {
        for account in self.accounts.iter().filter(|_| self.credit > 0) {
            let _place = CONNECTIONS.acquire().await;
            let mut db = self.store.begin().await?;
            history::give_back(&mut db, &account.name, account.slice, self.credit).await?;
            db.commit().await?;
        }
        Ok(())
    }
}
