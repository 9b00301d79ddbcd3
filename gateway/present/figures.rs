//! What the gates did in a period, for all agents or for one.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::hold::span;
use crate::base::text::thousands;
use crate::model::{Counts, now};
use crate::store::activity::figures::{Decisions, Ranked, Resumes, Window};
use crate::store::activity::{Ranking, SPANS};
use crate::store::{Connection, Result};

/// How many hosts and rules are ranked.
const TOP: i64 = 8;

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Period {
    #[default]
    Day,
    Week,
    Month,
}

/// One step of a period.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Interval {
    pub since: Timestamp,
    pub until: Timestamp,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Series {
    pub since: Timestamp,
    pub counts: Counts,
    pub intervals: Vec<Interval>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Figures {
    pub decisions: Decisions,
    pub resumes: Resumes,
    pub blocked_hosts: Vec<Ranked>,
    pub holding_rules: Vec<Ranked>,
}

/// One of the four numbers by which a pilot is judged.
pub struct Headline {
    pub name: &'static str,
    pub value: String,
    pub explanation: String,
    /// The verdict to search for.
    pub calls: &'static str,
}

impl Period {
    pub const ALL: [Self; 3] = [Self::Day, Self::Week, Self::Month];

    pub fn label(self) -> &'static str {
        match self {
            Self::Day => "24 hours",
            Self::Week => "7 days",
            Self::Month => "30 days",
        }
    }

    /// The width of its intervals, and their number.
    fn steps(self) -> (i64, i64) {
        let [hour, quarter, day] = SPANS;
        match self {
            Self::Day => (hour, 24),
            Self::Week => (quarter, 28),
            Self::Month => (day, 30),
        }
    }

    /// Intervals begin on whole hours or days in UTC, and the last is still filling.
    pub fn window(self, agent: &str) -> Window<'_> {
        let (span, count) = self.steps();
        Window { agent, span, since: (now().as_millisecond() / span - (count - 1)) * span }
    }
}

impl Series {
    pub async fn load(db: &mut Connection, period: Period, agent: &str) -> Result<Self> {
        let window = period.window(agent);
        let found = window.series(db).await?;
        let time = |millis| Timestamp::from_millisecond(millis).unwrap_or_default();
        let mut series =
            Self { since: time(window.since), counts: Counts::default(), intervals: Vec::new() };
        for since in (0..period.steps().1).map(|step| window.since + step * window.span) {
            let counts = found.iter().find(|it| it.0 == since).map(|it| it.1).unwrap_or_default();
            series.counts += counts;
            series.intervals.push(Interval {
                since: time(since),
                until: time(since + window.span),
                counts,
            });
        }
        Ok(series)
    }
}

impl Figures {
    pub async fn load(db: &mut Connection, window: Window<'_>) -> Result<Self> {
        Ok(Self {
            decisions: window.decisions(db).await?,
            resumes: window.resumes(db).await?,
            blocked_hosts: window.top(db, Ranking::BlockedHost, TOP).await?,
            holding_rules: window.top(db, Ranking::HoldingRule, TOP).await?,
        })
    }

    pub fn headlines(&self, counts: &Counts) -> [Headline; 4] {
        let Self { decisions: Decisions { approved, rejected, .. }, resumes, .. } = self;
        let headline =
            |name, value, explanation, calls| Headline { name, value, explanation, calls };
        let share = |name, part, whole, what, calls| {
            let explanation = format!("{} of {} {what}", thousands(part), thousands(whole));
            headline(name, percent(part, whole), explanation, calls)
        };
        let latency =
            resumes.p95_micros.map_or("–".into(), |it| format!("{:.1} ms", it as f64 / 1e3));
        let released = format!("95th percentile of {} released", thousands(resumes.count));
        [
            headline("Resume latency", latency, released, "released"),
            headline(
                "Blocked egress",
                thousands(counts.blocked),
                "calls stopped on their way out".into(),
                "blocked",
            ),
            share("Rejection rate", *rejected, approved + rejected, "decisions", "rejected"),
            share("Escalated", counts.held, counts.calls(), "calls", "hold"),
        ]
    }

    pub fn median_wait(&self) -> Option<String> {
        self.decisions.median_wait_millis.map(|millis| span((millis + 500) / 1000))
    }
}

fn percent(part: i64, whole: i64) -> String {
    match part as f64 * 100.0 / whole as f64 {
        _ if whole == 0 => "–".into(),
        share if part > 0 && share < 0.1 => "<0.1%".into(),
        share => format!("{share:.1}%"),
    }
}
