//! Secrets, wrapped by the root secret.

use super::{Result, Store};

pub async fn get(store: &Store, name: &str) -> Result<Option<Vec<u8>>> {
    let query = sqlx::query_scalar("SELECT wrapped FROM keys WHERE name = $1").bind(name);
    Ok(query.fetch_optional(&store.pool).await?)
}

/// Stores `wrapped` unless the name is taken, and returns what stands.
pub async fn first(store: &Store, name: &str, wrapped: Vec<u8>) -> Result<Vec<u8>> {
    sqlx::query("INSERT INTO keys (name, wrapped) VALUES ($1, $2) ON CONFLICT (name) DO NOTHING")
        .bind(name)
        .bind(wrapped)
        .execute(&store.pool)
        .await?;
    get(store, name).await?.ok_or(sqlx::Error::RowNotFound.into())
}
