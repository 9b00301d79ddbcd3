//! Charts, drawn on the server as SVG. Lengths are percentages, so they fit any width.

use askama::Template;

use super::links::Links;
use super::show::{self, Markup};
use crate::model::Counts;
use crate::present::figures::{Interval, Period, Series};

/// One part of each column.
pub struct Measure {
    class: &'static str,
    name: &'static str,
    /// The verdict that finds its calls.
    calls: &'static str,
    of: fn(&Counts) -> i64,
}

/// From the bottom up.
pub const CALLS: &[Measure] = &[
    Measure { class: "allow", name: "allowed", calls: "unheld", of: |it| it.allowed },
    Measure { class: "hold", name: "held", calls: "hold", of: |it| it.held },
    Measure { class: "deny", name: "denied", calls: "deny", of: |it| it.denied },
];
pub const TOKENS: &[Measure] = &[
    Measure { class: "read", name: "in", calls: "prompt", of: |it| it.tokens_in },
    Measure { class: "written", name: "out", calls: "prompt", of: |it| it.tokens_out },
];

/// Counts over time, stacked.
#[derive(Template)]
#[template(path = "columns.html")]
pub struct Columns<'a> {
    pub title: &'static str,
    pub measures: &'static [Measure],
    pub series: &'a Series,
    pub period: Period,
    pub links: Links,
}

/// A ranking.
#[derive(Template)]
#[template(path = "bars.html")]
pub struct Bars {
    pub title: &'static str,
    pub class: &'static str,
    pub if_empty: &'static str,
    pub note: Option<String>,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub label: String,
    pub count: i64,
    pub shown: Markup,
}

pub struct Block {
    pub class: &'static str,
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
    pub title: String,
}

impl Columns<'_> {
    /// The round number at the top of the scale.
    fn top(&self) -> i64 {
        let height = |it: &Interval| self.measures.iter().map(|part| (part.of)(&it.counts)).sum();
        let tallest = self.series.intervals.iter().map(height).max().unwrap_or(0);
        let mut round = (0..18).flat_map(|power| [2, 4, 6, 10].map(|n| n * 10_i64.pow(power)));
        round.find(|top| *top >= tallest).unwrap_or(tallest)
    }

    fn label(&self, interval: &Interval) -> String {
        let format = match self.period {
            Period::Day => "%H:%M",
            Period::Week => "%b %-d %H:%M",
            Period::Month => "%b %-d",
        };
        interval.since.strftime(format).to_string()
    }

    fn total(&self, measure: &Measure) -> Markup {
        self.links.count(measure.calls, (measure.of)(&self.series.counts))
    }

    fn cell(&self, interval: &Interval, measure: &Measure) -> Markup {
        let links =
            self.links.since(&interval.since).with("until", format_args!("{:.0}", interval.until));
        links.count(measure.calls, (measure.of)(&interval.counts))
    }

    /// The labels of the first, the middle and the last column.
    fn axis(&self) -> Vec<String> {
        let all = &self.series.intervals;
        let last = all.len().saturating_sub(1);
        [0, last / 2, last].iter().filter_map(|at| Some(self.label(all.get(*at)?))).collect()
    }

    pub fn blocks(&self) -> Vec<Block> {
        let (top, pitch) = (self.top(), 100.0 / self.series.intervals.len() as f64);
        let mut blocks = Vec::new();
        for (interval, place) in self.series.intervals.iter().zip(0..) {
            let x = (f64::from(place) + 0.14) * pitch;
            let mut y = 100.0;
            for Measure { class, name, of, .. } in self.measures {
                let count = of(&interval.counts);
                if count > 0 {
                    // One denial among thousands of calls must still show.
                    let height = (count as f64 * 100.0 / top as f64).max(0.8);
                    y -= height;
                    let title = format!("{}: {} {name}", self.label(interval), show::count(count));
                    blocks.push(Block { class, x, y, width: pitch * 0.72, height, title });
                }
            }
        }
        blocks
    }
}

impl Bars {
    fn most(&self) -> i64 {
        self.bars.iter().map(|bar| bar.count).max().unwrap_or(0)
    }

    fn length(&self, bar: &Bar) -> f64 {
        bar.count as f64 * 100.0 / self.most() as f64
    }
}
