//! Lists runs, and the agents that have any.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row};

use super::{COUNT_COLUMNS, counts, equals, sum};
use crate::model::{Counts, RecordId, Subject, now};
use crate::store::log::Order;
use crate::store::{Connection, Dialect, Result, json_items, time};

/// A run that has made no call for this many milliseconds is idle.
const LIVE_FOR: i64 = 5 * 60_000;

/// A run is live, idle or ended, and may be any of the rest besides.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RunState {
    /// It made a call in the last five minutes
    Live,
    /// It has been quiet for longer, and has reported no end
    Idle,
    /// `tollhouse run` has reported its end
    Ended,
    /// It has a pending hold
    Waiting,
    /// A freeze names it, or covers it while it is live
    Frozen,
    /// Its content was erased
    Erased,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    #[serde(flatten)]
    pub subject: Subject,
    pub states: Vec<RunState>,
    pub began: Timestamp,
    pub latest: Timestamp,
    pub counts: Counts,
    #[serde(skip)]
    pub first: FirstRecords,
}

#[derive(Debug, Clone, Default)]
pub struct FirstRecords {
    pub start: Option<RecordId>,
    pub call: Option<RecordId>,
    pub prompt: Option<RecordId>,
    pub long_prompt: Option<RecordId>,
}

/// An empty name stands for any.
#[derive(Debug, Default)]
pub struct RunFilter<'a> {
    pub actor: &'a str,
    pub agent: &'a str,
    pub person: &'a str,
    /// A run matches if any part of it lies between these.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub state: Option<RunState>,
}

/// What orders runs: when one began, and its actor.
pub type RunKey = (i64, String);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentRuns {
    pub name: String,
    pub runs: i64,
    pub live: i64,
    /// `None` if it has never been seen.
    pub latest: Option<Timestamp>,
}

impl RunState {
    pub const ALL: [Self; 6] =
        [Self::Live, Self::Idle, Self::Ended, Self::Waiting, Self::Frozen, Self::Erased];

    /// `quiet_since` is the parameter with the time before which a run's last call leaves it idle.
    fn condition(self, quiet_since: &str) -> String {
        let frozen = |scope| format!("(SELECT name FROM freezes WHERE scope = '{scope}')");
        match self {
            Self::Live => format!("ended < latest AND latest >= {quiet_since}"),
            Self::Idle => format!("ended < latest AND latest < {quiet_since}"),
            Self::Ended => "ended >= latest".into(),
            Self::Waiting => "actor IN (SELECT actor FROM holds WHERE state = 'pending')".into(),
            Self::Frozen => format!(
                "(actor IN {} OR {} AND (agent IN {} OR EXISTS {}))",
                frozen("actor"),
                Self::Live.condition(quiet_since),
                frozen("agent"),
                frozen("everything")
            ),
            Self::Erased => {
                "actor IN (SELECT about FROM related WHERE kind = 'erased_actor')".into()
            }
        }
    }

    fn flag(self, quiet_since: &str) -> String {
        format!("CAST(CASE WHEN {} THEN 1 ELSE 0 END AS BIGINT)", self.condition(quiet_since))
    }
}

impl Run {
    pub fn is(&self, state: RunState) -> bool {
        self.states.contains(&state)
    }

    /// In milliseconds. Its end may lie ahead. It counts as live while a hold of its waited.
    pub(super) fn time_live(&self, waited_until: Option<i64>) -> RangeInclusive<i64> {
        let after = if self.is(RunState::Ended) { 0 } else { LIVE_FOR };
        let end = self.latest.as_millisecond() + after;
        self.began.as_millisecond()..=waited_until.map_or(end, |it| end.max(it + LIVE_FOR))
    }

    fn read(row: &AnyRow) -> Result<Self> {
        let record = |name| {
            let timed = row.try_get::<Option<String>, _>(name)?;
            Result::Ok(timed.and_then(|it| it.split_once(' ')?.1.parse().ok()))
        };
        let mut states = Vec::new();
        for (column, state) in (COUNT_COLUMNS.len()..).zip(RunState::ALL) {
            states.extend((row.try_get::<i64, _>(column)? != 0).then_some(state));
        }
        let person = Some(row.try_get::<String, _>("person")?).filter(|it| !it.is_empty());
        let began = time(row.try_get("began")?)?;
        Ok(Self {
            subject: Subject { actor: row.try_get("actor")?, agent: row.try_get("agent")?, person },
            states,
            began,
            latest: time(row.try_get("latest")?)?.max(began),
            counts: counts(row, 0)?,
            first: FirstRecords {
                start: record("start_record")?,
                call: record("call_record")?,
                prompt: record("prompt_record")?,
                long_prompt: record("long_prompt_record")?,
            },
        })
    }
}

impl RunFilter<'_> {
    /// The runs that follow `from` in this order, or else the first.
    pub async fn page(
        &self,
        db: &mut Connection,
        from: Option<&RunKey>,
        order: Order,
        limit: i64,
    ) -> Result<Vec<Run>> {
        let (beyond, direction, edge) = match order {
            Order::OldestFirst => (">", "ASC", i64::MIN),
            Order::NewestFirst => ("<", "DESC", i64::MAX),
        };
        let conditions = [
            equals("actor", "$1", self.actor),
            equals("agent", "$2", self.agent),
            if self.person.is_empty() { "$3 = ''" } else { "lower(person) = lower($3)" }.into(),
            self.state.map_or("true".into(), |state| state.condition("$4")),
        ];
        let query = sqlx::query(AssertSqlSafe(format!(
            "SELECT {}, {}, agent, actor, person, began, latest,
                 start_record, call_record, prompt_record, long_prompt_record
             FROM runs WHERE {} AND latest >= $5 AND began + 0 < $6 AND (began + 0, actor) {beyond} ($7, $8)
             ORDER BY began {direction}, actor {direction} LIMIT $9",
            COUNT_COLUMNS.join(", "),
            RunState::ALL.map(|state| state.flag("$4")).join(", "),
            conditions.join(" AND "),
        )));
        let (began, actor) = from.cloned().unwrap_or((edge, String::new()));
        let query = query.bind(self.actor).bind(self.agent).bind(self.person).bind(quiet_since());
        let query = query.bind(self.since.map_or(i64::MIN, |it| it.as_millisecond()));
        let query = query.bind(self.until.map_or(i64::MAX, |it| it.as_millisecond()));
        let rows = query.bind(began).bind(actor).bind(limit).fetch_all(db).await?;
        rows.iter().map(Run::read).collect()
    }

    pub async fn newest(&self, db: &mut Connection, limit: i64) -> Result<Vec<Run>> {
        self.page(db, None, Order::NewestFirst, limit).await
    }
}

fn quiet_since() -> i64 {
    now().as_millisecond() - LIVE_FOR
}

/// The agents that have runs or are `configured`, or `only` one of them. The last seen come first.
pub async fn agents(
    db: &mut Connection,
    dialect: Dialect,
    configured: &BTreeSet<String>,
    only: &str,
    skipped: i64,
    limit: i64,
) -> Result<Vec<AgentRuns>> {
    let query = sqlx::query_as(AssertSqlSafe(format!(
        "SELECT agent, {}, {}, max(latest) FROM (
             SELECT agent, count(*) AS runs, sum({}) AS live, max(latest) AS latest
             FROM runs WHERE {} GROUP BY agent
             UNION ALL SELECT item.value ->> 0, 0, 0, 0 FROM {}) AS known
         WHERE $3 = '' OR agent = $3 GROUP BY agent ORDER BY 4 DESC, agent LIMIT $4 OFFSET $5",
        sum("runs"),
        sum("live"),
        RunState::Live.flag("$2"),
        equals("agent", "$3", only),
        json_items(dialect),
    )));
    let configured = Value::from_iter(configured.iter().map(|name| json!([name]))).to_string();
    let query = query.bind(configured).bind(quiet_since()).bind(only).bind(limit).bind(skipped);
    let agent = |(name, runs, live, latest)| {
        Ok(AgentRuns { name, runs, live, latest: (latest > 0).then(|| time(latest)).transpose()? })
    };
    query.fetch_all(db).await?.into_iter().map(agent).collect()
}
