//! Actors' labels, and what budgets have spent.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde_json::{Value, json};
use sqlx::AssertSqlSafe;

use super::json_items;
use super::{Connection, Dialect, Result, millis};
use crate::model::Per;

/// A window is kept as this many slices, so an account has few rows however busy it is. Spending
/// counts from the end of its slice, and so for a little longer than the window, never shorter.
pub const SLICES: u32 = 200;

/// Locks actors or accounts, in this order, against other replicas until the transaction ends.
pub async fn lock_all(db: &mut Connection, dialect: Dialect, names: &[&str]) -> Result<()> {
    if dialect == Dialect::Postgres {
        // The same keys as in `holds::lock`.
        let lock = "SELECT count(pg_advisory_xact_lock(
                hashtextextended(value, 'holds'::regclass::oid::bigint)))
            FROM jsonb_array_elements_text(CAST($1 AS jsonb))";
        sqlx::query(lock).bind(json!(names).to_string()).execute(db).await?;
    }
    Ok(())
}

/// Labels by actor, and spending by account and window.
pub type Remembered = (HashMap<String, BTreeSet<String>>, HashMap<(String, Duration), i64>);

/// These actors' labels, and what each of these accounts has spent within its window.
pub async fn read(
    db: &mut Connection,
    dialect: Dialect,
    actors: &BTreeSet<&str>,
    accounts: &BTreeSet<(String, Duration)>,
) -> Result<Remembered> {
    let (mut by_actor, mut spent) = Remembered::default();
    // Most reads are for one call, and PostgreSQL takes several times as long over a list.
    if let Some(actor) = actors.first().filter(|_| actors.len() == 1 && accounts.is_empty()) {
        by_actor.insert((*actor).into(), labels(db, actor).await?);
        return Ok((by_actor, spent));
    }
    // As subqueries, these use their indexes whatever PostgreSQL takes the tables' sizes to be.
    let (texts, list) = match dialect {
        Dialect::Sqlite => ("json_each", "json_group_array(label)"),
        Dialect::Postgres => ("json_array_elements_text", "CAST(json_agg(label) AS text)"),
    };
    let json = |n| {
        if dialect == Dialect::Postgres { format!("CAST(${n} AS json)") } else { format!("${n}") }
    };
    let query = sqlx::query_as(AssertSqlSafe(format!(
        "SELECT '', CAST(item.value ->> 2 AS BIGINT), '',
                (SELECT CAST(COALESCE(SUM(amount), 0) AS BIGINT) FROM spending
                 WHERE account = item.value ->> 0
                   AND slice > (SELECT now FROM clock) - CAST(item.value ->> 1 AS BIGINT))
         FROM {}
         UNION ALL
         SELECT value, 0, coalesce((SELECT {list} FROM labels WHERE actor = item.value), '[]'), 0
         FROM {texts}({}) AS item",
        json_items(dialect),
        json(2),
    )));
    let accounts = Vec::from_iter(accounts);
    let numbered = accounts.iter().enumerate();
    let wanted =
        Value::from_iter(numbered.map(|(n, (name, window))| json!([name, millis(*window), n])));
    let query = query.bind(wanted.to_string()).bind(json!(actors).to_string());
    let rows: Vec<(String, i64, String, i64)> = query.fetch_all(db).await?;
    for (actor, account, labels, sum) in rows {
        match labels.is_empty() {
            true => spent.extend(accounts.get(account as usize).map(|&it| (it.clone(), sum))),
            false => _ = by_actor.insert(actor, serde_json::from_str(&labels)?),
        }
    }
    Ok((by_actor, spent))
}

/// Takes an actor and a label for each.
pub async fn add_labels(
    db: &mut Connection,
    dialect: Dialect,
    all: &[(String, String)],
) -> Result<()> {
    if !all.is_empty() {
        let query = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO labels (actor, label) SELECT value ->> 0, value ->> 1 FROM {} WHERE true
             ON CONFLICT DO NOTHING",
            json_items(dialect)
        )));
        query.bind(json!(all).to_string()).execute(db).await?;
    }
    Ok(())
}

pub async fn labels(db: &mut Connection, actor: &str) -> Result<BTreeSet<String>> {
    let query = sqlx::query_scalar("SELECT label FROM labels WHERE actor = $1").bind(actor);
    Ok(query.fetch_all(db).await?.into_iter().collect())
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
        json_items(dialect)
    )));
    let charges = Value::from_iter(accounts.iter().map(|(name, (window, amount))| {
        json!([name, amount, millis(*window), (millis(*window) / i64::from(SLICES)).max(1)])
    }));
    Ok(query.bind(charges.to_string()).fetch_all(db).await?)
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
