//! Freezes in force.

use jiff::Timestamp;

use super::{Connection, Result, Store, time};
use crate::approval::Scope;

pub struct Freeze {
    pub scope: Scope,
    pub by: String,
    pub since: Timestamp,
}

pub(super) fn columns(scope: &Scope) -> (&'static str, &str) {
    match scope {
        Scope::Actor(id) => ("actor", id),
        Scope::Agent(name) => ("agent", name),
        Scope::Everything => ("everything", ""),
    }
}

pub async fn all(store: &Store) -> Result<Vec<Freeze>> {
    let rows: Vec<(String, String, String, i64)> =
        sqlx::query_as("SELECT scope, name, frozen_by, since FROM freezes ORDER BY since")
            .fetch_all(&store.pool)
            .await?;
    rows.into_iter()
        .map(|(scope, name, by, since)| {
            let scope = match scope.as_str() {
                "actor" => Scope::Actor(name),
                "agent" => Scope::Agent(name),
                _ => Scope::Everything,
            };
            Ok(Freeze { scope, by, since: time(since)? })
        })
        .collect()
}

pub async fn add(db: &mut Connection, scope: &Scope, by: &str) -> Result<()> {
    let (scope, name) = columns(scope);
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
    let (scope, name) = columns(scope);
    let query = sqlx::query("DELETE FROM freezes WHERE scope = $1 AND name = $2");
    Ok(query.bind(scope).bind(name).execute(db).await?.rows_affected() > 0)
}
