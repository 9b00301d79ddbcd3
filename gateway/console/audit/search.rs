//! Searching the log.

use std::time::{Duration, Instant};

use askama::Template;
use axum::extract::{Query, State};

use super::form::Asked;
use super::{Line, reader, record_reading, tolerate};
use crate::audit::Search;
use crate::console::page::{Frame, Page, render};
use crate::console::session::{Auditor, Signed};
use crate::console::{App, show};
use crate::model::Event;
use crate::present::sections;

const PAGE: usize = 100;
/// After this long, a search shows what it has and offers to go on.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Template)]
#[template(path = "audit_search.html")]
struct Results {
    frame: Frame,
    asked: Asked,
    mistake: Option<String>,
    damage: Vec<String>,
    lines: Vec<Line>,
    more: Option<String>,
}

pub async fn page(
    State(app): State<App>,
    who: Signed<Auditor>,
    Query(mut asked): Query<Asked>,
) -> Page {
    if asked == Asked::default() {
        asked.since = "24h".into();
    }
    let (frame, filter) = (who.frame("Audit"), asked.filter());
    let (damage, lines) = Default::default();
    let mut page = Results { frame, asked, mistake: None, damage, lines, more: None };
    let filter = match filter {
        Ok(filter) => filter,
        Err(problem) => {
            return problem.on(&Results { mistake: Some(problem.detail.clone()), ..page });
        }
    };
    record_reading(&app, &who, &filter).await?;
    let ((mut reader, _turn), began) = (reader(&app).await?, Instant::now());
    let mut search =
        Search::new(filter, sections::mentions).after(page.asked.after().unwrap_or_default());
    while !search.is_done() && page.lines.len() < PAGE && began.elapsed() < PATIENCE {
        tokio::task::consume_budget().await;
        let found = tolerate(search.step(&mut reader).await, &mut page.damage)?;
        let Some(stored) = found else { continue };
        if !matches!(stored.record.event, Event::Heartbeat { .. } | Event::Sealed) {
            let content = tolerate(reader.content(&stored).await, &mut page.damage)?;
            page.lines.push(Line::of(&mut reader, &stored, content.as_ref()).await);
        }
    }
    page.more = (!search.is_done()).then(|| page.asked.onward(search.reached()));
    render(&page)
}
