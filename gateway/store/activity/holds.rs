//! Finds the records of a hold, and those about an actor.

use super::About;
use crate::model::RecordId;
use crate::store::{Connection, Error, Result};

/// What is known of a hold even after an erasure.
#[derive(Debug, Clone)]
pub struct CountedHold {
    pub actor: String,
    /// The decision that opened it.
    pub call: RecordId,
    /// How often its agent asked again and was not let through.
    pub retries: i64,
    /// When people first decided it, and whether they approved.
    pub decided: Option<(i64, bool)>,
}

pub async fn get(db: &mut Connection, id: &str) -> Result<Option<CountedHold>> {
    let query = sqlx::query_as(
        "SELECT actor, call_record, attempts, decided, approved FROM counted_holds
         WHERE id = $1 AND call_record IS NOT NULL",
    );
    type Row = (String, String, i64, Option<i64>, Option<i64>);
    let found: Option<Row> = query.bind(id).fetch_optional(db).await?;
    let Some((actor, call, attempts, decided, approved)) = found else { return Ok(None) };
    Ok(Some(CountedHold {
        actor,
        call: call.parse().map_err(Error::Unreadable)?,
        retries: attempts - 1,
        decided: decided.zip(approved.map(|approved| approved != 0)),
    }))
}

/// Oldest first.
pub async fn related(db: &mut Connection, kind: About, name: &str) -> Result<Vec<RecordId>> {
    let query = sqlx::query_as(
        "SELECT log, seq FROM related WHERE kind = $1 AND about = $2 ORDER BY time, log, seq",
    );
    let all: Vec<(String, i64)> = query.bind(<&str>::from(kind)).bind(name).fetch_all(db).await?;
    Ok(all.into_iter().map(|(log, seq)| RecordId { log, seq: seq.cast_unsigned() }).collect())
}
