//! Actors' labels, and what budgets have spent.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde_json::{Value, json};
use sqlx::AssertSqlSafe;

use super::{Connection, Dialect, Result, millis};
use crate::model::Per;

/// A window is kept as this many slices, so an account has few rows however busy it is. Spending
/// counts from the end of its slice, and so for a little longer than the window, never shorter.
const SLICES: i64 = 200;

/// A table of the JSON list in `$1`, so that one statement serves any number of items.
fn items(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Sqlite => "json_each($1) AS item",
        Dialect::Postgres => "jsonb_array_elements(CAST($1 AS jsonb)) AS item",
    }
}

/// Locks actors or accounts, in this order, against other replicas until the transaction ends.
pub async fn lock_all(db: &mut Connection, dialect: Dialect, names: &[&str]) -> Result<()> {
    if dialect == Dialect::Postgres {
        let lock = "SELECT count(pg_advisory_xact_lock(hashtextextended(value, 0)))
            FROM jsonb_array_elements_text(CAST($1 AS jsonb))";
        sqlx::query(lock).bind(json!(names).to_string()).execute(db).await?;
    }
    Ok(())
}

pub async fn labels_of(
    db: &mut Connection,
    dialect: Dialect,
    actors: &BTreeSet<&str>,
) -> Result<HashMap<String, BTreeSet<String>>> {
    // Most reads are for one call, and PostgreSQL takes several times as long over a list.
    if let Some(actor) = actors.first().filter(|_| actors.len() == 1) {
        return Ok([((*actor).into(), labels(db, actor).await?)].into());
    }
    let query = sqlx::query_as(AssertSqlSafe(format!(
        "SELECT actor, label FROM {}
         CROSS JOIN labels WHERE actor = item.value ->> 0",
        items(dialect)
    )));
    let actors = Value::from_iter(actors.iter().map(|actor| json!([actor])));
    let mut labels = HashMap::<_, BTreeSet<_>>::new();
    for (actor, label) in query.bind(actors.to_string()).fetch_all(db).await? {
        labels.entry(actor).or_default().insert(label);
    }
    Ok(labels)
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

/// What each account has spent within its window.
pub async fn spent_by(
    db: &mut Connection,
    dialect: Dialect,
    accounts: &BTreeSet<(String, Duration)>,
) -> Result<HashMap<(String, Duration), i64>> {
    if accounts.is_empty() {
        return Ok(HashMap::new());
    }
    let query = sqlx::query_scalar(AssertSqlSafe(format!(
        "SELECT (SELECT CAST(COALESCE(SUM(amount), 0) AS BIGINT) FROM spending
                 WHERE account = item.value ->> 0
                 AND slice > (SELECT now FROM clock) - CAST(item.value ->> 1 AS BIGINT))
         FROM {} ORDER BY CAST(item.value ->> 2 AS BIGINT)",
        items(dialect)
    )));
    let numbered = accounts.iter().enumerate();
    let wanted =
        Value::from_iter(numbered.map(|(n, (name, window))| json!([name, millis(*window), n])));
    let sums: Vec<i64> = query.bind(wanted.to_string()).fetch_all(db).await?;
    Ok(accounts.iter().cloned().zip(sums).collect())
}

pub async fn spent(
    db: &mut Connection,
    dialect: Dialect,
    account: &str,
    window: Duration,
) -> Result<i64> {
    Ok(spent_by(db, dialect, &[(account.into(), window)].into()).await?.into_values().sum())
}

/// Takes each account's window and amount. Gives the slice that each went into.
pub async fn spend_all(
    db: &mut Connection,
    dialect: Dialect,
    accounts: &BTreeMap<String, (Duration, i64)>,
) -> Result<Vec<(String, i64)>> {
    if accounts.is_empty() {
        return Ok(Vec::new());
    }
    let query = sqlx::query_as(AssertSqlSafe(format!(
        "INSERT INTO spending (account, slice, amount, expires)
         SELECT name, (now / width + 1) * width, cost, (now / width + 1) * width + span
         FROM clock, (SELECT value ->> 0 AS name, CAST(value ->> 1 AS BIGINT) AS cost,
                             CAST(value ->> 2 AS BIGINT) AS span, CAST(value ->> 3 AS BIGINT) AS width
                      FROM {}) AS charges WHERE true
         ON CONFLICT (account, slice) DO UPDATE SET amount = spending.amount + excluded.amount
         RETURNING account, slice",
        items(dialect)
    )));
    let charges = Value::from_iter(accounts.iter().map(|(name, (window, amount))| {
        json!([name, amount, millis(*window), (millis(*window) / SLICES).max(1)])
    }));
    Ok(query.bind(charges.to_string()).fetch_all(db).await?)
}

/// Gives the slice that it went into.
pub async fn spend(
    db: &mut Connection,
    dialect: Dialect,
    account: &str,
    window: Duration,
    amount: i64,
) -> Result<i64> {
    let slices = spend_all(db, dialect, &[(account.into(), (window, amount))].into()).await?;
    Ok(slices.first().ok_or(sqlx::Error::RowNotFound)?.1)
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
