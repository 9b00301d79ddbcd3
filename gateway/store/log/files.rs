//! What is done to the database's files rather than to its rows.

use std::path::Path;

use sqlx::{AssertSqlSafe, Connection as _};

use crate::store::{Connection, Dialect, Result, Schema, Store, recovery, sqlite_url};

/// A connection that gives up a lock at once, since writers queue behind whoever waits for it.
async fn connect_with_short_lock_timeout(store: &Store) -> Result<Connection> {
    let mut db = store.connection().await?.detach();
    let setting = match store.dialect {
        Dialect::Sqlite => "PRAGMA busy_timeout = 200",
        Dialect::Postgres => "SET lock_timeout = 200",
    };
    sqlx::raw_sql(setting).execute(&mut db).await?;
    Ok(db)
}

/// Writes the tables of keys and holds anew, so that no page keeps a copy of a deleted row.
pub async fn rewrite_tables(store: &Store) -> Result<()> {
    let mut db = connect_with_short_lock_timeout(store).await?;
    for table in ["holds", "data_keys"] {
        let (begin, empty) = match store.dialect {
            Dialect::Sqlite => ("BEGIN IMMEDIATE".to_owned(), "DELETE FROM"),
            Dialect::Postgres => (format!("BEGIN; LOCK TABLE {table}"), "TRUNCATE"),
        };
        let rewrite = format!(
            "{begin}; CREATE TABLE kept_rows AS SELECT * FROM {table}; {empty} {table};
             INSERT INTO {table} SELECT * FROM kept_rows; DROP TABLE kept_rows; COMMIT"
        );
        sqlx::raw_sql(AssertSqlSafe(rewrite)).execute(&mut db).await?;
    }
    Ok(())
}

/// Gives the space of deleted rows back, and says whether old copies of their pages are gone too.
pub async fn shrink(store: &Store) -> Result<bool> {
    let mut db = store.connection().await?;
    if store.dialect == Dialect::Postgres {
        sqlx::raw_sql("VACUUM (SKIP_LOCKED) records, chunks, holds").execute(&mut *db).await?;
        return Ok(true);
    }
    // In steps, so that calls are recorded in between.
    let free: i64 = sqlx::query_scalar("PRAGMA freelist_count").fetch_one(&mut *db).await?;
    for _ in (0..free).step_by(1000) {
        sqlx::raw_sql("PRAGMA incremental_vacuum(1000)").execute(&mut *db).await?;
        tokio::time::sleep(super::STEP_PAUSE).await;
    }
    drop(db);
    let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
    let busy: i64 =
        checkpoint.fetch_one(&mut connect_with_short_lock_timeout(store).await?).await?;
    Ok(busy == 0)
}

/// Copies SQLite's write-ahead log back now, so that no commit has to before it answers.
pub async fn checkpoint_wal(store: &Store) -> Result<()> {
    if store.dialect == Dialect::Sqlite {
        sqlx::raw_sql("PRAGMA wal_checkpoint(PASSIVE)").execute(&store.writers).await?;
    }
    Ok(())
}

/// Copies the embedded store, as of one moment, into the empty `folder`.
pub async fn copy_into(store: &Store, schema: Schema, folder: &Path) -> Result<()> {
    let file = folder.join(crate::store::SQLITE_FILE).to_string_lossy().replace('\'', "''");
    sqlx::raw_sql(AssertSqlSafe(format!("VACUUM INTO '{file}'"))).execute(&store.pool).await?;
    // However the copy is put back, an approval in it must not run a second time.
    let mut copy = Connection::connect(&sqlite_url(folder)).await?;
    let lapse = "UPDATE holds SET expires = 0 WHERE state IN ('pending', 'approved')";
    sqlx::raw_sql(lapse).execute(&mut copy).await?;
    if schema == Schema::Current {
        recovery::mark_as_backup(&mut copy).await?;
    }
    Ok(copy.close().await?)
}
