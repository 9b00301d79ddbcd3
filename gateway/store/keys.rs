//! Secrets, wrapped by the root secret.

use super::{Result, Store};

pub async fn get(store: &Store, name: &str) -> Result<Option<Vec<u8>>> {
    let query = sqlx::query_scalar("SELECT wrapped FROM keys WHERE name = $1").bind(name);
    Ok(query.fetch_optional(&store.pool).await?)
}

/// Stores `wrapped` unless the name is taken, and returns what stands.
pub async fn get_or_insert(store: &Store, name: &str, wrapped: Vec<u8>) -> Result<Vec<u8>> {
    sqlx::query("INSERT INTO keys (name, wrapped) VALUES ($1, $2) ON CONFLICT (name) DO NOTHING")
        .bind(name)
        .bind(wrapped)
        .execute(&store.pool)
        .await?;
    get(store, name).await?.ok_or(sqlx::Error::RowNotFound.into())
}

pub async fn is_empty(store: &Store) -> Result<bool> {
    Ok(sqlx::query("SELECT name FROM keys LIMIT 1").fetch_optional(&store.pool).await?.is_none())
}

/// Makes a change and takes it back.
pub async fn try_writing(store: &Store) -> Result<()> {
    let mut transaction = store.begin().await?;
    sqlx::query("UPDATE keys SET wrapped = wrapped").execute(&mut *transaction).await?;
    Ok(transaction.rollback().await?)
}
