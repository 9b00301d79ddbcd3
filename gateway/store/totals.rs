//! Figures for `/metrics` that no one process can count, since votes come from anywhere.

use super::{Connection, Result, Store};
use crate::model::HoldState;

/// Counts a hold that people have approved or rejected.
pub async fn decided(db: &mut Connection, state: HoldState) -> Result<()> {
    sqlx::query("UPDATE totals SET count = count + 1 WHERE name = $1")
        .bind(state.as_str())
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
