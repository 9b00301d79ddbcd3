//! What agents did, added up from the log: counts over time, rankings, runs and holds.
//!
//! Adding to these at each commit would write several pages for each call, so records are counted
//! in bulk. Whoever reads a figure first counts what is left, with [`update`].

mod batch;
pub mod figures;
pub mod holds;
pub mod runs;
mod tally;
mod write;

use std::time::Duration;

use tokio::sync::Mutex;

use super::{Result, Store};
use crate::model::Counts;
use batch::Batch;
pub use write::forget_before;

const HOUR: i64 = 3_600_000;
/// The widths of a chart's columns, in milliseconds. Counts are kept at each.
pub const SPANS: [i64; 3] = [HOUR, 6 * HOUR, 24 * HOUR];
/// How often a gateway counts its own records.
pub const COUNT_INTERVAL: Duration = Duration::from_secs(5);

const COUNT_COLUMNS: [&str; 6] =
    ["allowed", "held", "denied", "blocked", "tokens_in", "tokens_out"];

/// Pages that load together would otherwise count the same records.
static COUNTING: Mutex<()> = Mutex::const_new(());

/// What a ranking's names are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Ranking {
    BlockedHost,
    HoldingRule,
    /// This and the rest are kept for all time, and not by period.
    Permit,
    /// An action, a space and the host or server that it was sent to.
    Used,
    /// The same for a held call whose record is too old to name its permit.
    HeldUnderSomePermit,
    Person,
    Issuer,
}

/// What a record in the table `related` is about.
#[derive(Debug, Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum About {
    Hold,
    /// Its freezes and legal holds.
    Actor,
    ErasedActor,
    /// The freezes of an agent or of everything, under the scope's own words.
    Scope,
}

/// A log that has records yet to be counted.
#[derive(Clone)]
struct Uncounted {
    log: String,
    counted: i64,
    size: i64,
    is_sealed: bool,
}

/// Counts every record that has been committed. It may be cut short, or run twice at once.
pub async fn update(store: &Store) -> Result<()> {
    count(store, None, |_, _| {}).await
}

/// The same for `only` one log. After each step, `report` gets the records done and their total.
pub async fn count(
    store: &Store,
    only: Option<&str>,
    mut report: impl FnMut(i64, i64),
) -> Result<()> {
    let _turn = COUNTING.lock().await;
    let query = sqlx::query_as(
        "SELECT id, counted, size, sealed FROM logs WHERE counted < size AND ($1 = '' OR id = $1)
         ORDER BY id DESC",
    );
    let query = query.bind(only.unwrap_or_default());
    let all: Vec<(String, i64, i64, i64)> =
        query.fetch_all(&mut *store.connection().await?).await?;
    let log =
        |(log, counted, size, sealed)| Uncounted { log, counted, size, is_sealed: sealed != 0 };
    let mut logs = Vec::from_iter(all.into_iter().map(log));
    let left = |logs: &[Uncounted]| logs.iter().map(|it| it.size - it.counted).sum::<i64>();
    let total = left(&logs);
    while !logs.is_empty() {
        let (tally, steps) = Batch::read(store, &mut logs).await?;
        let reached = write::commit(store, tally, &steps).await?;
        let steps = steps.into_iter().zip(reached).rev();
        logs.extend(
            steps
                .map(|((log, _), counted)| Uncounted { counted, ..log })
                .filter(|log| log.counted < log.size),
        );
        report(total - left(&logs), total);
    }
    Ok(())
}

/// The six counts of a row, from the column `at` on.
fn counts(row: &sqlx::any::AnyRow, at: usize) -> Result<Counts> {
    let get = |n| sqlx::Row::try_get::<i64, _>(row, at + n);
    Ok(Counts {
        allowed: get(0)?,
        held: get(1)?,
        denied: get(2)?,
        blocked: get(3)?,
        tokens_in: get(4)?,
        tokens_out: get(5)?,
    })
}

/// PostgreSQL's own sum is of a type that the driver cannot read.
fn sum(expression: &str) -> String {
    format!("CAST(coalesce(sum({expression}), 0) AS BIGINT)")
}

/// The condition that `column` equals the parameter, or one that always holds if that is empty.
fn equals(column: &str, parameter: &str, value: &str) -> String {
    if value.is_empty() { format!("{parameter} = ''") } else { format!("{column} = {parameter}") }
}
