//! Goes through one log in order: its records, and the gaps that retention left between them.

use std::collections::VecDeque;

use crate::store::Result;
use crate::store::log::{Gap, Row, Source};

const PAGE: i64 = 2048;

pub enum LogItem {
    Record(Row),
    Gap(Gap),
}

pub struct Walk<'a> {
    log: &'a str,
    rows: Pages<Row>,
    gaps: Pages<Gap>,
}

struct Pages<T> {
    page: VecDeque<T>,
    /// Where the next page starts, if there is one.
    from: Option<i64>,
}

impl<T> Pages<T> {
    fn new() -> Self {
        Self { page: VecDeque::new(), from: Some(i64::MIN) }
    }

    fn next_page_start(&self) -> Option<i64> {
        self.from.filter(|_| self.page.is_empty())
    }

    fn fill(&mut self, page: Vec<T>, seq: impl Fn(&T) -> i64) {
        self.from = page.get(PAGE as usize - 1).and_then(|last| seq(last).checked_add(1));
        self.page = page.into();
    }
}

impl<'a> Walk<'a> {
    pub fn new(log: &'a str) -> Self {
        Self { log, rows: Pages::new(), gaps: Pages::new() }
    }

    pub async fn next(&mut self, source: &mut Source) -> Result<Option<LogItem>> {
        if let Some(from) = self.rows.next_page_start() {
            self.rows.fill(source.records(self.log, from, PAGE).await?, |row| row.seq);
        }
        if let Some(from) = self.gaps.next_page_start() {
            self.gaps.fill(source.gaps(self.log, from, PAGE).await?, |gap| gap.seq);
        }
        let row = self.rows.page.front().map(|row| row.seq);
        let gap = self.gaps.page.pop_front_if(|gap| row.is_none_or(|row| gap.seq < row));
        Ok(gap.map(LogItem::Gap).or_else(|| self.rows.page.pop_front().map(LogItem::Record)))
    }
}
