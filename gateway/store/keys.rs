//! Secrets, wrapped by the root secret.

use sqlx::AssertSqlSafe;

use super::{Connection, Dialect, Result, Store};

pub async fn get(store: &Store, name: &str) -> Result<Option<Vec<u8>>> {
    let query = sqlx::query_scalar("SELECT wrapped FROM keys WHERE name = $1").bind(name);
    Ok(query.fetch_optional(&mut *store.connection().await?).await?)
}

/// Stores `wrapped` unless the name is taken, and returns what stands.
pub async fn get_or_insert(store: &Store, name: &str, wrapped: Vec<u8>) -> Result<Vec<u8>> {
    let mut db = store.begin().await?;
    let insert = "INSERT INTO keys (name, wrapped) VALUES ($1, $2) ON CONFLICT (name) DO NOTHING";
    sqlx::query(insert).bind(name).bind(wrapped).execute(&mut *db).await?;
    db.commit().await?;
    get(store, name).await?.ok_or(sqlx::Error::RowNotFound.into())
}

pub async fn is_empty(store: &Store) -> Result<bool> {
    Ok(sqlx::query("SELECT name FROM keys LIMIT 1")
        .fetch_optional(&mut *store.connection().await?)
        .await?
        .is_none())
}

/// Makes a change and takes it back.
pub async fn try_writing(store: &Store) -> Result<()> {
    let mut transaction = store.begin().await?;
    sqlx::query("UPDATE keys SET wrapped = wrapped").execute(&mut *transaction).await?;
    Ok(transaction.rollback().await?)
}

/// It stays as it is until this transaction ends.
pub async fn share(db: &mut Connection, dialect: Dialect, name: &str) -> Result<Option<Vec<u8>>> {
    let query = format!("SELECT wrapped FROM keys WHERE name = $1 {}", dialect.for_share());
    Ok(sqlx::query_scalar(AssertSqlSafe(query)).bind(name).fetch_optional(db).await?)
}

/// Every name and value. It waits for the transactions that [`share`] one.
pub async fn lock_all(db: &mut Connection) -> Result<Vec<(String, Vec<u8>)>> {
    let query = sqlx::query_as("UPDATE keys SET name = name RETURNING name, wrapped");
    Ok(query.fetch_all(db).await?)
}

pub async fn replace(db: &mut Connection, name: &str, wrapped: Vec<u8>) -> Result<()> {
    let query = sqlx::query("UPDATE keys SET wrapped = $2 WHERE name = $1");
    query.bind(name).bind(wrapped).execute(db).await?;
    Ok(())
}
