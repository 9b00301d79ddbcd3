//! Figures for `/metrics` that no one process can count, since votes come from anywhere.

use super::{Connection, Result, Store};
use crate::model::HoldState;

/// Counts people's decision on a hold, if it is the first. Call it before the hold changes.
pub async fn decided(db: &mut Connection, hold: &str, state: HoldState) -> Result<()> {
    sqlx::query(
        "UPDATE totals SET count = count + 1
         WHERE name = $1 AND EXISTS (SELECT 1 FROM holds WHERE id = $2 AND decision IS NULL)",
    )
    .bind(state.as_str())
    .bind(hold)
    .execute(db)
    .await?;
    Ok(())
}

/// How many holds are `pending`, and how many were ever `approved` and `rejected`.
pub async fn holds(store: &Store) -> Result<Vec<(String, i64)>> {
    let query = sqlx::query_as(
        "SELECT name, count FROM totals
         UNION ALL SELECT 'pending', count(*) FROM holds WHERE state = 'pending'",
    );
    Ok(query.fetch_all(&mut *store.connection().await?).await?)
}
