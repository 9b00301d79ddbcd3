//! What has had its one answer: rounds of approved calls, and servers' requests.

use jiff::Timestamp;

use super::{Connection, Result};

/// Far more than the clocks of two replicas differ by.
const MARGIN_MS: i64 = 24 * 3600 * 1000;

/// Says whether this is the first answer to the round with this record.
pub async fn spend(connection: &mut Connection, record: &str, expires: Timestamp) -> Result<bool> {
    sqlx::query("DELETE FROM rounds WHERE expires < $1")
        .bind(Timestamp::now().as_millisecond() - MARGIN_MS)
        .execute(&mut *connection)
        .await?;
    let insert = "INSERT INTO rounds (record, expires) VALUES ($1, $2) ON CONFLICT DO NOTHING";
    let insert = sqlx::query(insert).bind(record).bind(expires.as_millisecond());
    Ok(insert.execute(connection).await?.rows_affected() == 1)
}

/// Lets a round be answered again, because the first answer was never sent.
pub async fn give_back(connection: &mut Connection, record: &str) -> Result<()> {
    sqlx::query("DELETE FROM rounds WHERE record = $1").bind(record).execute(connection).await?;
    Ok(())
}
