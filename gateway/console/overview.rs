//! The overview: what the gates did lately, in figures and charts. An agent's page has the same.

use askama::Template;
use axum::Router;
use axum::extract::{Query, State};
use axum::routing::get;
use serde::Deserialize;

use super::App;
use super::chart::{Bar, Bars, CALLS, Columns, TOKENS};
use super::links::Links;
use super::page::{Layout, Page, render};
use super::session::{Auditor, SignedIn};
use crate::present::figures::{Figures, Period, Series};
use crate::store::activity;
use crate::store::activity::figures::{Ranked, WAITS};

const WAIT_LABELS: [&str; WAITS.len()] =
    ["Under a minute", "1 to 10 minutes", "10 to 60 minutes", "1 to 8 hours", "Longer"];

pub fn routes() -> Router<App> {
    Router::new().route("/overview", get(page))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PeriodQuery {
    pub period: Period,
    /// How many agents are on earlier pages.
    pub skip: u32,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    layout: Layout,
    period: Period,
    figures: FiguresView<'a>,
}

#[derive(Template)]
#[template(path = "figures.html")]
pub struct FiguresView<'a> {
    pub period: Period,
    pub series: &'a Series,
    pub figures: &'a Figures,
    pub links: Links,
}

async fn page(State(app): State<App>, user: SignedIn, Query(query): Query<PeriodQuery>) -> Page {
    let period = query.period;
    activity::update(app.store()).await?;
    let db = &mut *app.store().connection().await?;
    let series = &Series::load(db, period, "").await?;
    let figures = &Figures::load(db, period.window("")).await?;
    let links = Links::new(user.is::<Auditor>()).since(&series.since);
    let figures = FiguresView { period, series, figures, links };
    render(&Overview { layout: user.layout("Overview"), period, figures })
}

impl FiguresView<'_> {
    fn charts(&self) -> Vec<Columns<'_>> {
        let Self { period, series, links, .. } = self;
        let chart = |(title, measures)| Columns {
            title,
            measures,
            series,
            period: *period,
            links: links.clone(),
        };
        let tokens = (series.counts.tokens() > 0).then_some(("Model tokens", TOKENS));
        [("Calls by verdict", CALLS)].into_iter().chain(tokens).map(chart).collect()
    }

    fn rankings(&self) -> [Bars; 3] {
        let Figures { blocked_hosts, holding_rules, decisions, .. } = self.figures;
        let bars = |all: &[Ranked], field, verdict| {
            let bar = |Ranked { name, count, .. }: &Ranked| Bar {
                label: if name.is_empty() { "unnamed or rare".into() } else { name.clone() },
                count: *count,
                shown: self.links.with(field, name).count(verdict, count),
            };
            all.iter().map(bar).collect()
        };
        let bounds = [0].into_iter().chain(WAITS).zip(WAITS);
        let waits = WAIT_LABELS.into_iter().zip(bounds).zip(&decisions.waits).map(
            |((label, (from, to)), count)| {
                let links = self.links.with("waited", format_args!("{from}-{to}"));
                Bar { label: label.into(), count: *count, shown: links.count("decided", count) }
            },
        );
        let ranking =
            |title, class, if_empty, bars| Bars { title, class, if_empty, note: None, bars };
        let note = self.figures.median_wait().map(|median| format!("The median is {median}."));
        [
            ranking(
                "Blocked egress by host",
                "deny",
                "Nothing was blocked.",
                bars(blocked_hosts, "host", "blocked"),
            ),
            ranking(
                "Rules that hold most",
                "hold",
                "Nothing was held.",
                bars(holding_rules, "rule", "hold"),
            ),
            Bars {
                note,
                ..ranking("Time to decision", "cold", "Nobody decided anything.", waits.collect())
            },
        ]
    }
}
