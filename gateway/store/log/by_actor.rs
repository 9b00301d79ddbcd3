//! The index that finds an actor's records.
//!
//! PostgreSQL has a plain index. On SQLite that would write a page for each record, so entries
//! wait in `by_actor_new` and are merged in bulk.

use crate::store::{Connection, Dialect, Result, Store};

/// What to select from where an actor is named. It is no view, which could be changed unnoticed.
/// An entry that disagrees with its record finds nothing.
pub(super) fn records_by_actor(dialect: Dialect) -> String {
    let through = |index| {
        format!(
            "SELECT i.log, i.seq, i.time, i.actor, leaf, tag, content
             FROM {index} AS i CROSS JOIN records AS r
             ON (r.log, r.seq) = (i.log, i.seq) AND +r.time = +i.time AND +r.actor = +i.actor"
        )
    };
    match dialect {
        Dialect::Sqlite => {
            format!("({} UNION ALL {})", through("by_actor"), through("by_actor_new"))
        }
        Dialect::Postgres => "records".into(),
    }
}

/// Whoever inserts many records must call this, since each search by actor reads all that is
/// unmerged.
pub async fn merge_actor_index(db: &mut Connection, dialect: Dialect) -> Result<()> {
    if dialect == Dialect::Sqlite {
        let file = "INSERT OR IGNORE INTO by_actor
                      SELECT actor, time, log, seq FROM by_actor_new ORDER BY actor, time;
                    DELETE FROM by_actor_new";
        sqlx::raw_sql(file).execute(db).await?;
    }
    Ok(())
}

/// Records that their actor's timeline would leave out, or show twice.
pub async fn misindexed(store: &Store, limit: i64) -> Result<Vec<(String, i64)>> {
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
    Ok(query.bind(limit).fetch_all(&mut *store.connection().await?).await?)
}
