//! Freezes in force.

use super::{Connection, Result, Store, time};
use crate::model::{Freeze, Scope};

pub async fn all(store: &Store) -> Result<Vec<Freeze>> {
    let rows: Vec<(String, String, String, i64)> =
        sqlx::query_as("SELECT scope, name, frozen_by, since FROM freezes ORDER BY since")
            .fetch_all(&mut *store.connection().await?)
            .await?;
    rows.into_iter()
        .map(|(scope, name, by, since)| {
            let scope = Scope::from_parts(&scope, name).unwrap_or(Scope::Everything);
            Ok(Freeze { scope, by, since: time(since)? })
        })
        .collect()
}

pub async fn add(db: &mut Connection, scope: &Scope, by: &str) -> Result<()> {
    let (scope, name) = scope.parts();
    sqlx::query(
        "INSERT INTO freezes (scope, name, frozen_by, since)
         VALUES ($1, $2, $3, (SELECT now FROM clock)) ON CONFLICT (scope, name) DO NOTHING",
    )
    .bind(scope)
    .bind(name)
    .bind(by)
    .execute(db)
    .await?;
    Ok(())
}

pub async fn remove(db: &mut Connection, scope: &Scope) -> Result<bool> {
    let (scope, name) = scope.parts();
    let query = sqlx::query("DELETE FROM freezes WHERE scope = $1 AND name = $2");
    Ok(query.bind(scope).bind(name).execute(db).await?.rows_affected() > 0)
}
