//! Searching the log.

use std::time::{Duration, Instant};

use askama::Template;
use axum::extract::{Query, State};

use super::form::FilterForm;
use super::{Line, collect_damage, reader, record_reading};
use crate::audit::Search;
use crate::console::page::{Layout, Page, render};
use crate::console::session::{Auditor, SignedIn};
use crate::console::{App, show};
use crate::model::Event;
use crate::present::sections;

const PAGE: usize = 100;
/// After this long, a search shows what it has and offers to go on.
const TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Template)]
#[template(path = "audit_search.html")]
struct SearchPage {
    layout: Layout,
    form: FilterForm,
    error: Option<String>,
    damage: Vec<String>,
    lines: Vec<Line>,
    more: Option<String>,
}

pub async fn page(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Query(mut form): Query<FilterForm>,
) -> Page {
    if form == FilterForm::default() {
        form.since = "24h".into();
    }
    let layout = user.layout("Audit");
    let filter = form.filter();
    let (damage, lines) = Default::default();
    let mut page = SearchPage { layout, form, error: None, damage, lines, more: None };
    let filter = match filter {
        Ok(filter) => filter,
        Err(problem) => {
            return problem.on(&SearchPage { error: Some(problem.detail.clone()), ..page });
        }
    };
    record_reading(&app, &user, &filter).await?;
    let (mut reader, _permit) = reader(&app).await?;
    let began = Instant::now();
    let mut search =
        Search::new(filter, sections::mentions).after(page.form.after().unwrap_or_default());
    while !search.is_done() && page.lines.len() < PAGE && began.elapsed() < TIME_LIMIT {
        tokio::task::consume_budget().await;
        let found = collect_damage(search.step(&mut reader).await, &mut page.damage)?;
        let Some(stored) = found else { continue };
        if !matches!(stored.record.event, Event::Heartbeat { .. } | Event::Sealed) {
            let content = collect_damage(reader.content(&stored).await, &mut page.damage)?;
            page.lines.push(Line::of(&mut reader, &stored, content.as_ref()).await);
        }
    }
    page.more = (!search.is_done()).then(|| page.form.query_after(search.reached()));
    render(&page)
}
