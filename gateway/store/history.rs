//! Actors' labels, and what budgets have spent.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Connection, Dialect, Result, millis};
use crate::model::Per;

/// A window is kept as this many slices, so an account has few rows however busy it is. Spending
/// counts from the end of its slice, and so for a little longer than the window, never shorter.
const SLICES: i64 = 200;

/// Keeps other replicas from spending until this transaction ends. Lock accounts in sorted order.
pub async fn lock(db: &mut Connection, dialect: Dialect, account: &str) -> Result<()> {
    super::holds::lock(db, dialect, account).await
}

pub async fn labels(db: &mut Connection, actor: &str) -> Result<BTreeSet<String>> {
    let query = sqlx::query_scalar("SELECT label FROM labels WHERE actor = $1").bind(actor);
    Ok(query.fetch_all(db).await?.into_iter().collect())
}

pub async fn add_label(db: &mut Connection, actor: &str, label: &str) -> Result<()> {
    let query =
        sqlx::query("INSERT INTO labels (actor, label) VALUES ($1, $2) ON CONFLICT DO NOTHING");
    query.bind(actor).bind(label).execute(db).await?;
    Ok(())
}

pub async fn spent(db: &mut Connection, account: &str, window: Duration) -> Result<i64> {
    let query = sqlx::query_scalar(
        "SELECT CAST(COALESCE(SUM(amount), 0) AS BIGINT) FROM spending
         WHERE account = $1 AND slice > (SELECT now FROM clock) - $2",
    );
    Ok(query.bind(account).bind(millis(window)).fetch_one(db).await?)
}

/// Gives the slice that it went into.
pub async fn spend(
    db: &mut Connection,
    account: &str,
    window: Duration,
    amount: i64,
) -> Result<i64> {
    let query = sqlx::query_scalar(
        "INSERT INTO spending (account, slice, amount, expires)
         SELECT $1, (now / $2 + 1) * $2, $3, (now / $2 + 1) * $2 + $4 FROM clock WHERE true
         ON CONFLICT (account, slice) DO UPDATE SET amount = spending.amount + excluded.amount
         RETURNING slice",
    );
    let window = millis(window);
    let width = (window / SLICES).max(1);
    Ok(query.bind(account).bind(width).bind(amount).bind(window).fetch_one(db).await?)
}

pub async fn give_back(db: &mut Connection, account: &str, slice: i64, amount: i64) -> Result<()> {
    let query =
        sqlx::query("UPDATE spending SET amount = amount - $3 WHERE account = $1 AND slice = $2");
    query.bind(account).bind(slice).bind(amount).execute(db).await?;
    Ok(())
}

/// Forgets an actor's labels and its own budgets. What it spent of its agent's budgets stays.
pub async fn erase(db: &mut Connection, actor: &str) -> Result<()> {
    sqlx::query("DELETE FROM labels WHERE actor = $1").bind(actor).execute(&mut *db).await?;
    let own = "DELETE FROM spending WHERE substr(account, 1, length($1)) = $1";
    sqlx::query(own).bind(Per::Actor.account_prefix(actor)).execute(db).await?;
    Ok(())
}

/// Removes the spending that has left its window.
pub async fn prune(db: &mut Connection) -> Result<()> {
    sqlx::query("DELETE FROM spending WHERE expires <= (SELECT now FROM clock)")
        .execute(db)
        .await?;
    Ok(())
}
