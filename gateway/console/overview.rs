//! The overview: what the gates did lately, in figures and charts.

use std::collections::BTreeMap;
use std::time::Duration;

use askama::Template;
use axum::Router;
use axum::extract::{Query, State};
use axum::routing::get;
use jiff::Timestamp;
use miette::IntoDiagnostic;
use serde::Deserialize;

use super::chart::{Bars, Columns};
use super::page::{Layout, Page, render};
use super::session::SignedIn;
use super::{App, show};
use crate::store::holds::queue;
use crate::store::log::totals::{self, Totals};

/// How many hosts and rules are ranked.
const TOP: usize = 8;

/// The page scans the period's records, so one runs at a time, to leave connections for calls.
static SCANNING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

const PERIODS: [Period; 3] = [
    Period { key: "day", label: "24 hours", hours: 1, columns: 24, format: "%H:%M" },
    Period { key: "week", label: "7 days", hours: 6, columns: 28, format: "%b %-d %H:%M" },
    Period { key: "month", label: "30 days", hours: 24, columns: 30, format: "%b %-d" },
];

const WAITS: [(&str, i64); 5] = [
    ("Under a minute", 60),
    ("1 to 10 minutes", 600),
    ("10 to 60 minutes", 3600),
    ("1 to 8 hours", 8 * 3600),
    ("Longer", i64::MAX),
];

pub fn routes() -> Router<App> {
    Router::new().route("/overview", get(page))
}

#[derive(Clone, Copy)]
struct Period {
    key: &'static str,
    label: &'static str,
    /// In each column.
    hours: u32,
    columns: u32,
    format: &'static str,
}

#[derive(Deserialize)]
struct PeriodQuery {
    period: Option<String>,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    layout: Layout,
    period: Period,
    /// The name, value and explanation of each headline figure.
    figures: [(&'static str, String, String); 4],
    calls: Columns,
    rankings: [Bars; 3],
}

async fn page(State(app): State<App>, user: SignedIn, Query(query): Query<PeriodQuery>) -> Page {
    let [day, ..] = PERIODS;
    let period =
        PERIODS.into_iter().find(|p| Some(p.key) == query.period.as_deref()).unwrap_or(day);
    // Columns begin on whole hours or days, and the last is still filling.
    let step = i64::from(period.hours) * 3600;
    let first = Timestamp::now().as_second() / step - i64::from(period.columns - 1);
    let starts = (first..).take(period.columns as usize).map(|n| Timestamp::from_second(n * step));
    let starts: Vec<_> = starts.collect::<Result<_, _>>().into_diagnostic()?;
    let since = starts.first().copied().unwrap_or_default();

    let _permit = SCANNING.lock().await;
    let width = Duration::from_hours(period.hours.into());
    let totals = totals::since(app.store(), since, width).await?;
    let labels = starts.iter().map(|start| start.strftime(period.format).to_string());
    let calls = Columns::new(labels, &totals.verdicts);
    let hosts = totals.blocked_hosts.iter().take(TOP).cloned().collect();
    let mut rules = BTreeMap::new();
    for kind in queue::opened_kinds(app.store(), since).await? {
        for need in kind.needs {
            *rules.entry(need.rule).or_insert(0) += kind.count;
        }
    }
    let mut rules = Vec::from_iter(rules);
    rules.sort_by_key(|(_, count)| -count);
    rules.truncate(TOP);

    render(&Overview {
        layout: user.layout("Overview"),
        figures: headlines(&calls, &totals),
        rankings: [
            Bars::new("Blocked egress by host", "deny", "Nothing was blocked.", hosts),
            Bars::new("Rules that hold most", "hold", "Nothing was held.", rules),
            Bars::new("Time to decision", "cold", "Nobody decided anything.", waits(&totals.waits)),
        ],
        period,
        calls,
    })
}

fn headlines(calls: &Columns, totals: &Totals) -> [(&'static str, String, String); 4] {
    let [allowed, held, denied] = calls.totals();
    let all = allowed + held + denied;
    let (rejected, decided) = (totals.rejected, totals.rejected + totals.approved);
    let of = |part, whole, what| format!("{} of {} {what}", show::count(part), show::count(whole));
    let median = median(&totals.waits).map_or("–".into(), show::span);
    [
        ("Calls", show::count(all), format!("{} denied", show::count(denied))),
        ("Escalated", percent(held, all), of(held, all, "calls")),
        ("Rejection rate", percent(rejected, decided), of(rejected, decided, "decisions")),
        ("Time to decision", median, "median".into()),
    ]
}

fn percent(part: i64, whole: i64) -> String {
    match part as f64 * 100.0 / whole as f64 {
        _ if whole == 0 => "–".into(),
        share if part > 0 && share < 0.1 => "<0.1%".into(),
        share => format!("{share:.1}%"),
    }
}

/// In whole seconds, of milliseconds in order.
fn median(waits: &[i64]) -> Option<i64> {
    let (lower, upper) = (waits.get(waits.len().checked_sub(1)? / 2)?, waits.get(waits.len() / 2)?);
    Some((lower + upper + 1000) / 2000)
}

fn waits(waits: &[i64]) -> Vec<(String, i64)> {
    let mut from = i64::MIN;
    let bands = WAITS.map(|(label, until)| {
        let band = std::mem::replace(&mut from, until)..until;
        (label.into(), waits.iter().map(|wait| i64::from(band.contains(&(wait / 1000)))).sum())
    });
    bands.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(median(&[1500, 1900, 10_800, 11_100]), Some(6));
        assert_eq!((median(&[1500]), median(&[])), (Some(2), None));
    }
}
