//! Charts, drawn on the server as SVG. Lengths are percentages, so they fit any width.

use askama::Template;

use super::show;
use crate::model::Verdict;

/// The class and the name of each part of a column, from the bottom up.
const SERIES: [(&str, &str); 3] = [("allow", "allowed"), ("hold", "held"), ("deny", "denied")];

/// Calls over time, stacked by verdict.
#[derive(Template)]
#[template(path = "columns.html")]
pub struct Columns {
    columns: Vec<(String, [i64; 3])>,
    /// The round number at the top of the scale.
    top: i64,
}

/// A ranking.
#[derive(Template)]
#[template(path = "bars.html")]
pub struct Bars {
    title: &'static str,
    class: &'static str,
    if_empty: &'static str,
    bars: Vec<(String, i64)>,
    most: i64,
}

struct Block {
    class: &'static str,
    x: f64,
    y: f64,
    width: f64,
    height: f64,
    title: String,
}

impl Columns {
    /// Each count names its column by its place among the labels.
    pub fn new(labels: impl Iterator<Item = String>, counts: &[(i64, Verdict, i64)]) -> Self {
        let columns = labels.zip(0..).map(|(label, place)| {
            let count = |verdict| {
                counts.iter().filter(|(at, v, _)| (*at, *v) == (place, verdict)).map(|c| c.2).sum()
            };
            (label, [Verdict::Allow, Verdict::Hold, Verdict::Deny].map(count))
        });
        let columns: Vec<(_, [i64; 3])> = columns.collect();
        let tallest = columns.iter().map(|(_, counts)| counts.iter().sum()).max().unwrap_or(0);
        let mut round = (0..18).flat_map(|power| [2, 4, 6, 10].map(|n| n * 10_i64.pow(power)));
        Self { top: round.find(|top| *top >= tallest).unwrap_or(tallest), columns }
    }

    /// Allowed, held and denied.
    pub fn totals(&self) -> [i64; 3] {
        let add = |[a, h, d]: [i64; 3], (_, [b, i, e]): &(_, [i64; 3])| [a + b, h + i, d + e];
        self.columns.iter().fold([0; 3], add)
    }

    fn legend(&self) -> Vec<(&str, &str, i64)> {
        SERIES.into_iter().zip(self.totals()).map(|((class, name), n)| (class, name, n)).collect()
    }

    /// The labels of the first, the middle and the last column.
    fn axis(&self) -> Vec<&str> {
        let last = self.columns.len().saturating_sub(1);
        [0, last / 2, last]
            .iter()
            .filter_map(|at| Some(self.columns.get(*at)?.0.as_str()))
            .collect()
    }

    fn blocks(&self) -> Vec<Block> {
        let pitch = 100.0 / self.columns.len() as f64;
        let mut blocks = Vec::new();
        for ((label, counts), place) in self.columns.iter().zip(0..) {
            let x = (f64::from(place) + 0.14) * pitch;
            let mut y = 100.0;
            for ((class, name), &count) in SERIES.into_iter().zip(counts).filter(|(_, n)| **n > 0) {
                // One denial among thousands of calls must still show.
                let height = (count as f64 * 100.0 / self.top as f64).max(0.8);
                y -= height;
                let title = format!("{label}: {} {name}", show::count(count));
                blocks.push(Block { class, x, y, width: pitch * 0.72, height, title });
            }
        }
        blocks
    }
}

impl Bars {
    pub fn new(
        title: &'static str,
        class: &'static str,
        if_empty: &'static str,
        bars: Vec<(String, i64)>,
    ) -> Self {
        let most = bars.iter().map(|(_, count)| *count).max().unwrap_or(0);
        Self { title, class, if_empty, bars, most }
    }

    fn length(&self, count: &i64) -> f64 {
        *count as f64 * 100.0 / self.most as f64
    }
}
