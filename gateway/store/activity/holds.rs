//! Finds the records of a hold, and those about an actor.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::About;
use super::runs::Run;
use crate::model::{RecordId, Scope, Voiding};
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
    related_within(db, kind, name, i64::MIN..=i64::MAX).await
}

/// An actor's own freezes and legal holds, and the wider freezes that came while its runs were live.
pub async fn notes(db: &mut Connection, actor: &str, runs: &[Run]) -> Result<HashSet<RecordId>> {
    let mut notes = HashSet::from_iter(related(db, About::Actor, actor).await?);
    // A run that waits for a person may have been idle for long when a freeze voids its hold.
    let last_voided = "SELECT max(changed) FROM holds WHERE actor = $1 AND reason = $2";
    let last_voided = sqlx::query_scalar(last_voided).bind(actor).bind(Voiding::Freeze.reason());
    let last_voided: Option<i64> = last_voided.fetch_one(&mut *db).await?;
    for run in runs {
        for scope in [Scope::Agent(run.subject.agent.clone()), Scope::Everything] {
            notes.extend(
                related_within(db, About::Scope, &scope.to_string(), run.time_live(last_voided))
                    .await?,
            );
        }
    }
    Ok(notes)
}

async fn related_within(
    db: &mut Connection,
    kind: About,
    name: &str,
    time: RangeInclusive<i64>,
) -> Result<Vec<RecordId>> {
    let query = sqlx::query_as(
        "SELECT log, seq FROM related WHERE kind = $1 AND about = $2 AND time BETWEEN $3 AND $4
         ORDER BY time, log, seq",
    );
    let query = query.bind(<&str>::from(kind)).bind(name).bind(*time.start()).bind(*time.end());
    let all: Vec<(String, i64)> = query.fetch_all(db).await?;
    Ok(all.into_iter().map(|(log, seq)| RecordId { log, seq: seq.cast_unsigned() }).collect())
}
