//! The upkeep of the view `timelines`, which finds an actor's records.
//!
//! PostgreSQL has a plain index. On SQLite that would write a page for each record, so entries
//! wait in `by_actor_new` and are filed in bulk.

use crate::store::{Dialect, Result, Store};

pub async fn file_by_actor(store: &Store) -> Result<()> {
    if store.dialect == Dialect::Sqlite {
        let mut db = store.begin().await?;
        let file = "INSERT OR IGNORE INTO by_actor
                      SELECT actor, time, log, seq FROM by_actor_new ORDER BY actor, time;
                    DELETE FROM by_actor_new";
        sqlx::raw_sql(file).execute(&mut *db).await?;
        db.commit().await?;
    }
    Ok(())
}

/// Records that their actor's timeline would leave out, or show twice.
pub async fn misfiled(store: &Store, most: i64) -> Result<Vec<(String, i64)>> {
    if store.dialect != Dialect::Sqlite {
        return Ok(Vec::new());
    }
    let query = sqlx::query_as(
        "SELECT log, seq FROM records AS r WHERE actor IS NOT NULL AND
           EXISTS (SELECT 1 FROM by_actor
                   WHERE actor = r.actor AND time = r.time AND log = r.log AND seq = r.seq) =
           EXISTS (SELECT 1 FROM by_actor_new
                   WHERE actor = r.actor AND time = r.time AND log = r.log AND seq = r.seq)
         LIMIT $1",
    );
    Ok(query.bind(most).fetch_all(&store.pool).await?)
}
