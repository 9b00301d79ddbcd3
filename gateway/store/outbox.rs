//! Notifications still to be sent. A row is added with its hold's change, and removed once sent.

use std::time::Duration;

use jiff::Timestamp;

use super::{Connection, Result, Store, millis, time};
use crate::base::random::random_id;
use crate::model::HoldEvent;

pub struct Notification {
    pub id: String,
    pub event: HoldEvent,
    pub hold: String,
    pub happened: Timestamp,
    /// Counting the present one.
    pub attempts: i64,
}

/// Adds a notification that falls due after `delay`.
pub async fn add(
    db: &mut Connection,
    receiver: &str,
    event: HoldEvent,
    hold: &str,
    delay: Duration,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO outbox (id, receiver, event, hold, happened, due, attempts)
         SELECT $1, $2, $3, $4, now + $5, now + $5, 0 FROM clock",
    )
    .bind(format!("msg_{}", random_id::<20>()))
    .bind(receiver)
    .bind(event.as_str())
    .bind(hold)
    .bind(millis(delay))
    .execute(db)
    .await?;
    Ok(())
}

/// Takes the notification that has been due longest. Other replicas leave it alone for `lease`.
pub async fn take(store: &Store, receiver: &str, lease: Duration) -> Result<Option<Notification>> {
    let due = sqlx::query_scalar(
        "SELECT id FROM outbox WHERE receiver = $1 AND due <= (SELECT now FROM clock)
         ORDER BY due, happened LIMIT 1",
    );
    let due: Option<String> =
        due.bind(receiver).fetch_optional(&mut *store.connection().await?).await?;
    let Some(id) = due else { return Ok(None) };
    let taken = sqlx::query_as(
        "UPDATE outbox SET due = (SELECT now FROM clock) + $2, attempts = attempts + 1
         WHERE id = $1 AND due <= (SELECT now FROM clock)
         RETURNING event, hold, happened, attempts",
    );
    let mut db = store.begin().await?;
    let taken: Option<(String, String, i64, i64)> =
        taken.bind(&id).bind(millis(lease)).fetch_optional(&mut *db).await?;
    db.commit().await?;
    let Some((event, hold, happened, attempts)) = taken else { return Ok(None) };
    let event = serde_json::from_value(event.into())?;
    let happened = time(happened)?;
    Ok(Some(Notification { id, event, hold, happened, attempts }))
}

pub async fn postpone(store: &Store, id: &str, delay: Duration) -> Result<()> {
    let query = sqlx::query("UPDATE outbox SET due = (SELECT now FROM clock) + $2 WHERE id = $1");
    let mut db = store.begin().await?;
    query.bind(id).bind(millis(delay)).execute(&mut *db).await?;
    Ok(db.commit().await?)
}

/// Keeps every replica from sending anything that waits for this receiver, for `delay`.
pub async fn pause(store: &Store, receiver: &str, delay: Duration) -> Result<()> {
    let query = sqlx::query(
        "UPDATE outbox SET due = (SELECT now FROM clock) + $2
         WHERE receiver = $1 AND due < (SELECT now FROM clock) + $2",
    );
    let mut db = store.begin().await?;
    query.bind(receiver).bind(millis(delay)).execute(&mut *db).await?;
    Ok(db.commit().await?)
}

/// Returns whether it was still there.
pub async fn remove(db: &mut Connection, id: &str) -> Result<bool> {
    let query = sqlx::query("DELETE FROM outbox WHERE id = $1").bind(id);
    Ok(query.execute(db).await?.rows_affected() > 0)
}
