//! Reads the counts of a period, for all agents or for one.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Row};

use super::{COUNT_COLUMNS, Ranking, counts, equals, sum};
use crate::model::Counts;
use crate::store::{Connection, Result, time};

/// Whose counts are wanted, from when, and in which of the spans. Times are in milliseconds.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    /// Empty for all.
    pub agent: &'a str,
    pub span: i64,
    pub since: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ranked {
    /// Empty for those that have none on record, or are too rare to be kept apart.
    pub name: String,
    pub count: i64,
    pub latest: Timestamp,
}

/// The holds that people decided in a period, each by its first decision.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Decisions {
    pub approved: i64,
    pub rejected: i64,
    /// How many waited less than each of [`WAITS`], and no less than the one before.
    pub waits: Vec<i64>,
    pub median_wait_millis: Option<i64>,
}

/// From an agent's retry to the release of its approved call.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Resumes {
    pub count: i64,
    pub p95_micros: Option<i64>,
}

/// In seconds.
pub const WAITS: [i64; 5] = [60, 600, 3600, 8 * 3600, u32::MAX as i64];

impl<'a> Window<'a> {
    pub fn all_time(agent: &'a str) -> Self {
        Self { agent, span: 0, since: 0 }
    }

    fn of_agent(&self) -> String {
        equals("agent", "$1", self.agent)
    }

    /// By the start of each span that has any.
    pub async fn series(&self, db: &mut Connection) -> Result<Vec<(i64, Counts)>> {
        let query = sqlx::query(AssertSqlSafe(format!(
            "SELECT since, {} FROM counts WHERE {} AND span = $2 AND since >= $3 GROUP BY since",
            COUNT_COLUMNS.map(sum).join(", "),
            self.of_agent()
        )));
        let rows = query.bind(self.agent).bind(self.span).bind(self.since).fetch_all(db).await?;
        rows.iter().map(|row| Ok((row.try_get(0)?, counts(row, 1)?))).collect()
    }

    /// The table and the condition for a ranking, whose kind is `$4`.
    fn ranking(&self) -> String {
        // All time has one start, and only equality lets the key find the agent.
        let since = if self.span == 0 { "since = $3" } else { "since >= $3" };
        format!("rankings WHERE {} AND span = $2 AND {since} AND kind = $4", self.of_agent())
    }

    /// The most frequent first.
    pub async fn top(&self, db: &mut Connection, kind: Ranking, limit: i64) -> Result<Vec<Ranked>> {
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT name, {}, max(latest) FROM {} GROUP BY name HAVING sum(count) > 0
             ORDER BY 2 DESC, name LIMIT $5",
            sum("count"),
            self.ranking()
        )));
        let query = query.bind(self.agent).bind(self.span).bind(self.since);
        let rows = query.bind(<&str>::from(kind)).bind(limit).fetch_all(db).await?;
        let ranked = |(name, count, latest)| Ok(Ranked { name, count, latest: time(latest)? });
        rows.into_iter().map(ranked).collect()
    }

    /// Some names of one agent's ranking of all time. Unlike [`Self::top`], it reads no others.
    pub async fn names(
        &self,
        db: &mut Connection,
        kind: Ranking,
        limit: i64,
    ) -> Result<Vec<String>> {
        let names = format!("SELECT name FROM {} ORDER BY name LIMIT $5", self.ranking());
        let query = sqlx::query_scalar(AssertSqlSafe(names));
        let query = query.bind(self.agent).bind(self.span).bind(self.since);
        Ok(query.bind(<&str>::from(kind)).bind(limit).fetch_all(db).await?)
    }

    /// How many it has.
    pub async fn size(&self, db: &mut Connection, kind: Ranking) -> Result<i64> {
        let count = format!("SELECT count(*) FROM {} AND count > 0", self.ranking());
        let query = sqlx::query_scalar(AssertSqlSafe(count));
        let query = query.bind(self.agent).bind(self.span).bind(self.since);
        Ok(query.bind(<&str>::from(kind)).fetch_one(db).await?)
    }

    pub async fn decisions(&self, db: &mut Connection) -> Result<Decisions> {
        let decided = format!("counted_holds WHERE {} AND decided >= $2", self.of_agent());
        let under = |seconds| sum(&format!("CASE WHEN decided - opened < {seconds}000 THEN 1 END"));
        let query = sqlx::query(AssertSqlSafe(format!(
            "SELECT count(*), {}, {} FROM {decided}",
            sum("approved"),
            WAITS.map(under).join(", ")
        )));
        let row = query.bind(self.agent).bind(self.since).fetch_one(&mut *db).await?;
        let (all, approved): (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
        let (mut waits, mut timed) = (Vec::new(), 0);
        for column in (2..).take(WAITS.len()) {
            let so_far: i64 = row.try_get(column)?;
            waits.push(so_far - std::mem::replace(&mut timed, so_far));
        }
        let timed_holds = format!("{decided} AND opened IS NOT NULL");
        let (skipped, taken) = ((timed - 1).max(0) / 2, 2 - timed % 2);
        let middle = self.sorted(db, "decided - opened", &timed_holds, skipped, taken).await?;
        let median_wait_millis =
            middle.first().zip(middle.last()).map(|(lower, upper)| lower.midpoint(*upper).max(0));
        Ok(Decisions { approved, rejected: all - approved, waits, median_wait_millis })
    }

    pub async fn resumes(&self, db: &mut Connection) -> Result<Resumes> {
        let resumed = format!("counted_holds WHERE {} AND resumed >= $2", self.of_agent());
        let query = sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {resumed}")));
        let count: i64 = query.bind(self.agent).bind(self.since).fetch_one(&mut *db).await?;
        let below = ((count * 95 + 99) / 100 - 1).max(0);
        let p95_micros = self.sorted(db, "resume_micros", &resumed, below, 1).await?.pop();
        Ok(Resumes { count, p95_micros })
    }

    /// Some neighbours among the values, least first.
    async fn sorted(
        &self,
        db: &mut Connection,
        value: &str,
        from: &str,
        skipped: i64,
        taken: i64,
    ) -> Result<Vec<i64>> {
        let query = format!("SELECT {value} FROM {from} ORDER BY 1 LIMIT $3 OFFSET $4");
        let query = sqlx::query_scalar(AssertSqlSafe(query)).bind(self.agent).bind(self.since);
        Ok(query.bind(taken).bind(skipped).fetch_all(db).await?)
    }
}
