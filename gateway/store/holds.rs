//! Holds. Each change is one conditional update, on the database's clock.

pub mod queue;
pub mod work;

use std::time::Duration;

use jiff::Timestamp;
use sqlx::Row;
use sqlx::any::AnyRow;

use super::{Connection, Dialect, Error, Result, Store, millis, time};
use crate::model::{ApprovalRequirement, Hold, HoldState, Loan, RecordId, Scope, Subject};

/// A statement that yields the columns that [`hold`] reads, where the comma stands.
macro_rules! yielding_holds {
    ($before:literal $(, $after:literal)?) => {
        concat!(
            $before,
            " id, actor, agent, person, digest, state, needs, votes, reason, rejected_by, created,
              changed, expires, call_record, summary_record, result_record, rejection_record,
              outcome_record, evidence_record, evidence_due, run_ended, lent_until, run_by,
              coalesce(call_key, digest) AS call_key, (SELECT now FROM clock) AS now ",
            $($after)?
        )
    };
}

use yielding_holds;

pub struct New<'a> {
    pub id: &'a str,
    pub subject: &'a Subject,
    pub digest: &'a str,
    pub needs: &'a [ApprovalRequirement],
    pub lasts: Duration,
    pub call: &'a RecordId,
    pub summary: &'a RecordId,
    /// How soon its evidence is to be gathered, if there is any to gather.
    pub evidence_in: Option<Duration>,
    /// How long its gateway vouches for a lent credential, if the call needs one.
    pub lent_for: Option<Duration>,
}

fn hold(row: AnyRow) -> Result<Hold> {
    let record = |text: String| text.parse().map_err(Error::Unreadable);
    let state: HoldState = serde_json::from_value(row.try_get::<String, _>("state")?.into())?;
    let expires: i64 = row.try_get("expires")?;
    let now: i64 = row.try_get("now")?;
    let due = expires <= now;
    let optional = |name| row.try_get::<Option<String>, _>(name)?.map(record).transpose();
    let moment = |name| row.try_get::<Option<i64>, _>(name);
    Ok(Hold {
        id: row.try_get("id")?,
        subject: Subject {
            actor: row.try_get("actor")?,
            agent: row.try_get("agent")?,
            person: row.try_get("person")?,
        },
        digest: row.try_get("digest")?,
        call_key: row.try_get("call_key")?,
        state: if due { state.lapsed() } else { state },
        needs: serde_json::from_str(&row.try_get::<String, _>("needs")?)?,
        votes: serde_json::from_str(&row.try_get::<String, _>("votes")?)?,
        // An approval's only reason is that it was given back, which no longer holds once it is due.
        reason: if due && state == HoldState::Approved { None } else { row.try_get("reason")? },
        rejected_by: row.try_get("rejected_by")?,
        rejection: optional("rejection_record")?,
        created: time(row.try_get("created")?)?,
        changed: time(row.try_get("changed")?)?,
        expires: time(expires)?,
        call: record(row.try_get("call_record")?)?,
        summary: record(row.try_get("summary_record")?)?,
        result: optional("result_record")?.filter(|_| !due),
        outcome: optional("outcome_record")?,
        evidence: optional("evidence_record")?,
        awaits_evidence: moment("evidence_due")?.is_some(),
        has_run_ended: moment("run_ended")?.is_some(),
        loan: match moment("lent_until")? {
            None => Loan::NotNeeded,
            Some(until) if now < until => Loan::Kept,
            Some(_) => Loan::Lost,
        },
        run_by: row.try_get("run_by")?,
    })
}

fn holds(rows: Vec<AnyRow>) -> Result<Vec<Hold>> {
    rows.into_iter().map(hold).collect()
}

/// Makes other transactions that lock `name` wait for this one. SQLite has one writer anyway.
pub async fn lock(db: &mut Connection, dialect: Dialect, name: &str) -> Result<()> {
    if dialect == Dialect::Postgres {
        // These locks span the database. The table's id keeps stores in other schemas apart.
        let lock = "SELECT 1 FROM pg_advisory_xact_lock(
            hashtextextended($1, 'holds'::regclass::oid::bigint))";
        sqlx::query(lock).bind(name).execute(db).await?;
    }
    Ok(())
}

pub async fn get(db: &mut Connection, id: &str) -> Result<Option<Hold>> {
    // PostgreSQL's text cannot hold NUL, and the id may be an agent's.
    if id.contains('\0') {
        return Ok(None);
    }
    let query = sqlx::query(yielding_holds!("SELECT", "FROM holds WHERE id = $1"));
    query.bind(id).fetch_optional(db).await?.map(hold).transpose()
}

/// The open hold for a call. Where an upgrade has made several calls the same, `preferred` comes
/// first, and then a rejection. One that the gateway is sending comes last.
pub async fn live(
    db: &mut Connection,
    actor: &str,
    call_key: &str,
    preferred: Option<&str>,
) -> Result<Option<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "SELECT",
        "FROM holds
         WHERE actor = $1 AND call_key = $2
           AND (state IN ('pending', 'approved', 'rejected') OR state = 'running' AND run_by IS NOT NULL)
         ORDER BY state = 'running', id <> $3, state <> 'rejected', state <> 'approved', created LIMIT 1"
    ));
    let query = query.bind(actor).bind(call_key).bind(preferred.unwrap_or_default());
    query.fetch_optional(db).await?.map(hold).transpose()
}

/// Some of the unexpired holds that were made before calls had keys.
pub async fn without_key(store: &Store) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "SELECT",
        "FROM holds WHERE call_key IS NULL AND expires > (SELECT now FROM clock) LIMIT 500"
    ));
    holds(query.fetch_all(&mut *store.connection().await?).await?)
}

pub async fn set_key(db: &mut Connection, id: &str, call_key: &str) -> Result<()> {
    let query = sqlx::query("UPDATE holds SET call_key = $1 WHERE id = $2");
    query.bind(call_key).bind(id).execute(db).await?;
    Ok(())
}

/// The pending holds, oldest first.
pub async fn pending(store: &Store) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "SELECT",
        "FROM holds WHERE state = 'pending' AND expires > (SELECT now FROM clock)
         ORDER BY created, id"
    ));
    holds(query.fetch_all(&mut *store.connection().await?).await?)
}

/// The same for one actor.
pub async fn pending_of(db: &mut Connection, actor: &str) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "SELECT",
        "FROM holds WHERE actor = $1 AND state = 'pending' AND expires > (SELECT now FROM clock)
         ORDER BY created, id"
    ));
    holds(query.bind(actor).fetch_all(db).await?)
}

pub async fn approved_of(db: &mut Connection, actor: &str) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "SELECT",
        "FROM holds WHERE actor = $1 AND state = 'approved' AND expires > (SELECT now FROM clock)"
    ));
    holds(query.bind(actor).fetch_all(db).await?)
}

/// Some of the holds for which [`Hold::is_unsent`] holds, oldest first.
pub async fn unsent(store: &Store) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "SELECT",
        "FROM holds WHERE state = 'approved' AND expires > (SELECT now FROM clock)
           AND (run_ended IS NOT NULL OR reason IS NOT NULL OR run_by IS NOT NULL)
         ORDER BY created, id LIMIT 200"
    ));
    holds(query.fetch_all(&mut *store.connection().await?).await?)
}

/// How many holds are pending for the actor, and for its agent.
pub async fn pending_counts(db: &mut Connection, of: &Subject) -> Result<(i64, i64)> {
    let query = sqlx::query_as(
        "SELECT count(CASE WHEN actor = $1 THEN 1 END), count(*) FROM holds
         WHERE agent = $2 AND state = 'pending' AND expires > (SELECT now FROM clock)",
    );
    Ok(query.bind(&of.actor).bind(&of.agent).fetch_one(db).await?)
}

/// When a call identical to this hold's was last sent for the same actor.
pub async fn last_run(db: &mut Connection, hold: &Hold) -> Result<Option<Timestamp>> {
    let query = sqlx::query_scalar(
        "SELECT changed FROM holds
         WHERE actor = $1 AND call_key = $2 AND id <> $3
           AND state IN ('running', 'done', 'unknown') AND reason IS NULL
         ORDER BY changed DESC LIMIT 1",
    );
    let query = query.bind(&hold.subject.actor).bind(&hold.call_key).bind(&hold.id);
    query.fetch_optional(db).await?.map(time).transpose()
}

/// Whether a held call with this key may have been sent, with no answer so far.
pub async fn is_in_doubt(db: &mut Connection, actor: &str, call_key: &str) -> Result<bool> {
    let query = sqlx::query(
        "SELECT id FROM holds
         WHERE actor = $1 AND call_key = $2 AND state IN ('running', 'unknown') LIMIT 1",
    );
    Ok(query.bind(actor).bind(call_key).fetch_optional(db).await?.is_some())
}

pub async fn insert(db: &mut Connection, new: New<'_>) -> Result<Hold> {
    let query = sqlx::query(yielding_holds!(
        "INSERT INTO holds (id, actor, agent, person, digest, state, needs, votes, created, changed,
                            expires, call_record, summary_record, call_key, evidence_due, lent_until)
         SELECT $1, $2, $3, $4, $5, 'pending', $6, '[]', now, now, now + $7, $8, $9, $5,
                now + $10, now + $11
         FROM clock
         RETURNING"
    ))
    .bind(new.id)
    .bind(&new.subject.actor)
    .bind(&new.subject.agent)
    .bind(&new.subject.person)
    .bind(new.digest)
    .bind(serde_json::to_string(new.needs)?)
    .bind(millis(new.lasts))
    .bind(new.call.to_string())
    .bind(new.summary.to_string())
.bind(new.evidence_in.map(millis))
.bind(new.lent_for.map(millis));
    hold(query.fetch_one(db).await?)
}

/// Writes `to`, provided that the row is still in the state `from` and its time is not up.
pub async fn update(
    db: &mut Connection,
    to: &Hold,
    from: HoldState,
    lasts: Option<Duration>,
    owner: Option<String>,
) -> Result<Hold> {
    let query = sqlx::query(yielding_holds!(
        "UPDATE holds
         SET state = $1, needs = $2, votes = $3, reason = $4, result_record = $5,
             rejected_by = $10, rejection_record = $11, run_by = $12,
             run_due = CASE WHEN run_by IS NULL THEN 0 ELSE run_due END,
             owner = coalesce($6, owner), changed = (SELECT now FROM clock),
             expires = coalesce((SELECT now FROM clock) + $7, expires),
             decision = CASE WHEN state = 'pending' AND $1 <> 'pending' THEN $1 ELSE decision END,
             decided = CASE WHEN state = 'pending' AND $1 <> 'pending'
                            THEN (SELECT now FROM clock) ELSE decided END
         WHERE id = $8 AND state = $9 AND expires > (SELECT now FROM clock)
         RETURNING"
    ))
    .bind(to.state.as_str())
    .bind(serde_json::to_string(&to.needs)?)
    .bind(serde_json::to_string(&to.votes)?)
    .bind(to.reason.clone().filter(|_| to.rejection.is_none()))
    .bind(to.result.as_ref().map(ToString::to_string))
    .bind(owner)
    .bind(lasts.map(millis))
    .bind(&to.id)
    .bind(from.as_str())
    .bind(&to.rejected_by)
    .bind(to.rejection.as_ref().map(ToString::to_string))
    .bind(&to.run_by);
    hold(query.fetch_optional(db).await?.ok_or(Error::Overtaken)?)
}

/// Whether the call that the record `decision` let through still has to end this hold.
pub async fn is_claimed_by(db: &mut Connection, id: &str, decision: &RecordId) -> Result<bool> {
    let query = sqlx::query("SELECT id FROM holds WHERE id = $1 AND owner = $2");
    Ok(query.bind(id).bind(decision.to_string()).fetch_optional(db).await?.is_some())
}

/// Ends a claim with `to`'s state, reason and records, even if its lease has lapsed. The new state
/// lasts for `lasts`: from now, or for a restored approval from when it was given.
pub async fn end_claim(db: &mut Connection, to: &Hold, lasts: Duration) -> Result<Hold> {
    let query = sqlx::query(yielding_holds!(
        "UPDATE holds
         SET state = $1, reason = $2, result_record = $3, owner = NULL,
             outcome_record = $6, run_by = $7,
             changed = (SELECT now FROM clock),
             expires = $4 + CASE WHEN $1 = 'approved' THEN coalesce(decided, created)
                                 ELSE (SELECT now FROM clock) END
         WHERE id = $5 AND state IN ('running', 'unknown')
         RETURNING"
    ))
    .bind(to.state.as_str())
    .bind(&to.reason)
    .bind(to.result.as_ref().map(ToString::to_string))
    .bind(millis(lasts))
    .bind(&to.id)
    .bind(to.outcome.as_ref().map(ToString::to_string))
    .bind(&to.run_by);
    hold(query.fetch_optional(db).await?.ok_or(Error::Overtaken)?)
}

/// Gives out, once, the hold and outcome record of a result that its caller missed.
pub async fn take_result(
    db: &mut Connection,
    actor: &str,
    call_key: &str,
) -> Result<Option<(String, RecordId)>> {
    let waiting: Option<(String, String)> = sqlx::query_as(
        "SELECT id, result_record FROM holds
         WHERE actor = $1 AND call_key = $2 AND result_record IS NOT NULL
           AND expires > (SELECT now FROM clock)
         ORDER BY changed LIMIT 1",
    )
    .bind(actor)
    .bind(call_key)
    .fetch_optional(&mut *db)
    .await?;
    let Some((id, record)) = waiting else { return Ok(None) };
    sqlx::query("UPDATE holds SET result_record = NULL WHERE id = $1")
        .bind(&id)
        .execute(db)
        .await?;
    Ok(Some((id, record.parse().map_err(Error::Unreadable)?)))
}

/// Extends a lease that is half used and has not lapsed.
pub async fn renew(store: &Store, id: &str, lease: Duration) -> Result<()> {
    let query = sqlx::query(
        "UPDATE holds SET expires = (SELECT now FROM clock) + $1
         WHERE id = $2 AND state = 'running' AND expires - (SELECT now FROM clock) BETWEEN 1 AND $1 / 2",
    );
    let mut db = store.begin().await?;
    query.bind(millis(lease)).bind(id).execute(&mut *db).await?;
    Ok(db.commit().await?)
}

pub async fn settled_within(store: &Store, period: Duration) -> Result<Vec<String>> {
    let query = sqlx::query_scalar(
        "SELECT id FROM holds WHERE changed > (SELECT now FROM clock) - $1 AND state <> 'pending'
           AND (run_by IS NULL OR state NOT IN ('approved', 'running'))",
    );
    Ok(query.bind(millis(period)).fetch_all(&mut *store.connection().await?).await?)
}

pub async fn any_due(store: &Store) -> Result<bool> {
    let query = sqlx::query(
        "SELECT id FROM holds WHERE state IN ('pending', 'approved', 'rejected', 'running')
           AND expires <= (SELECT now FROM clock) LIMIT 1",
    );
    Ok(query.fetch_optional(&mut *store.connection().await?).await?.is_some())
}

/// Ends up to 500 holds whose time is up, or only the one named.
pub async fn lapse(db: &mut Connection, only: Option<&str>) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "UPDATE holds
         SET state = CASE state WHEN 'running' THEN 'unknown' ELSE 'expired' END,
             reason = CASE WHEN state <> 'approved' THEN reason END,
             changed = (SELECT now FROM clock)
         WHERE state IN ('pending', 'approved', 'rejected', 'running')
           AND expires <= (SELECT now FROM clock)
           AND id IN (SELECT id FROM holds
                      WHERE state IN ('pending', 'approved', 'rejected', 'running')
                        AND expires <= (SELECT now FROM clock) AND id = coalesce($1, id) LIMIT 500)
         RETURNING"
    ));
    holds(query.bind(only).fetch_all(db).await?)
}

/// Expires the pending and approved holds in a scope.
pub async fn void(db: &mut Connection, scope: &Scope, reason: &str) -> Result<Vec<Hold>> {
    let (scope, name) = scope.parts();
    let query = sqlx::query(yielding_holds!(
        "UPDATE holds SET state = 'expired', reason = $1, changed = (SELECT now FROM clock)
         WHERE state IN ('pending', 'approved')
           AND ($2 = 'everything' OR $2 = 'actor' AND actor = $3 OR $2 = 'agent' AND agent = $3)
         RETURNING"
    ));
    holds(query.bind(reason).bind(scope).bind(name).fetch_all(db).await?)
}

/// Expires one hold, if it is pending or approved.
pub async fn withdraw(db: &mut Connection, id: &str, reason: &str) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "UPDATE holds SET state = 'expired', reason = $1, changed = (SELECT now FROM clock)
         WHERE id = $2 AND state IN ('pending', 'approved') RETURNING"
    ));
    holds(query.bind(reason).bind(id).fetch_all(db).await?)
}

/// Expires every approval that has not been used.
pub async fn void_approved(db: &mut Connection, reason: &str) -> Result<Vec<Hold>> {
    let query = sqlx::query(yielding_holds!(
        "UPDATE holds SET state = 'expired', reason = $1, changed = (SELECT now FROM clock)
         WHERE state = 'approved' RETURNING"
    ));
    holds(query.bind(reason).fetch_all(db).await?)
}
