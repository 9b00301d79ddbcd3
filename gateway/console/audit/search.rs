//! Searching the log, newest first.
//!
//! A request searches for a second at most. Its link to go on names what it has found and how far it
//! came, so a search needs no state, stops when nobody asks, and comes back whole with Back.

use std::time::{Duration, Instant};

use askama::Template;
use axum::extract::{Query, State};
use serde::Deserialize;
use strum::VariantArray;

use super::form::FilterForm;
use crate::audit::{Damage, Reader};
use crate::console::page::{Layout, Page, Problem, bad_value, render_with};
use crate::console::session::{Auditor, SignedIn};
use crate::console::{App, links, reading, show};
use crate::model::{RecordId, now};
use crate::present::runs::parsed;
use crate::present::story::find::{self, Wanted};
use crate::present::story::{self, Depth, Entry, Group, Narrator, PageQuery, PartKind, Place};
use crate::store::log::{Order, SortKey};

const PAGE: usize = 50;
const TIME_LIMIT: Duration = Duration::from_secs(1);

/// What earlier requests did for this page.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SoFar {
    /// Records' ids, with commas between.
    found: String,
    reached: String,
    /// Show what was found, and search no further.
    stopped: String,
}

#[derive(Template)]
#[template(path = "audit_search.html")]
struct SearchPage<'a> {
    layout: Layout,
    form: &'a FilterForm,
    results: Option<Results>,
}

#[derive(Default)]
struct Results {
    entries: Vec<Entry>,
    damage: Damage,
    /// The queries of the pages on either side.
    newer: Option<String>,
    older: Option<String>,
    unfinished: Option<Unfinished>,
    /// The query that gives these results with no search.
    saved: String,
}

struct Unfinished {
    query: String,
    reached: jiff::Timestamp,
    percent: i64,
    is_stopped: bool,
}

/// A call, and the record at which it was found.
struct Hit {
    key: SortKey,
    id: RecordId,
    group: Group,
}

pub async fn page(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Query(form): Query<FilterForm>,
    Query(paging): Query<PageQuery>,
    Query(so_far): Query<SoFar>,
) -> Page {
    let (results, problem) = match search(&app, &user, &form, &paging, &so_far).await {
        Ok(results) => (Some(results), None),
        Err(problem) => (None, Some(problem)),
    };
    let layout = user.layout("Audit").with_problem(problem.as_ref());
    render_with(problem.as_ref(), &SearchPage { layout, form: &form, results })
}

async fn search(
    app: &App,
    user: &SignedIn<Auditor>,
    form: &FilterForm,
    paging: &PageQuery,
    so_far: &SoFar,
) -> Result<Results, Problem> {
    let mut query = form.query().map_err(bad_value)?;
    let (from, order) = match paging.check().map_err(bad_value)? {
        story::Page::First => (None, Order::NewestFirst),
        story::Page::Before(place) => (Some(place), Order::NewestFirst),
        story::Page::After(place) => (Some(place), Order::OldestFirst),
    };
    let reached = parsed(&so_far.reached, str::parse).map_err(bad_value)?.map(|Place(key)| key);
    reading::record(app, &user.person, &query.filter).await?;
    let (mut reader, _turn) = reading::counted(app).await?;
    query.resolve_hold(&mut reader).await?;

    let mut narrator = Narrator::new(Depth::Facts);
    let mut hits = Vec::new();
    for id in so_far.found.split(',').filter_map(|id| id.parse().ok()).take(PAGE + 1) {
        let stored = narrator.damage.tolerate(reader.record(&id).await)?;
        hits.extend(narrator.damage.tolerate(hit(&query, &mut reader, stored).await)?);
    }
    let is_stopped = !so_far.stopped.is_empty();
    let (mut search, began) = (query.search(reached.or(from.clone()), order), Instant::now());
    while !search.is_done() && hits.len() <= PAGE && !is_stopped && began.elapsed() < TIME_LIMIT {
        tokio::task::consume_budget().await;
        let stored = narrator.damage.tolerate(search.step(&mut reader).await)?;
        hits.extend(narrator.damage.tolerate(hit(&query, &mut reader, stored).await)?);
    }

    let with = |more: &[(&str, &str)]| links::query(form.pairs().chain(more.iter().copied()));
    let found = Vec::from_iter(hits.iter().map(|hit| hit.id.to_string())).join(",");
    let place = Place(search.reached().clone()).to_string();
    let saved = with(&[
        ("after", &paging.after),
        ("before", &paging.before),
        ("found", &found),
        ("reached", &place),
    ]);
    let mut results = Results::default();
    if !search.is_done() && hits.len() <= PAGE {
        let time = search.reached().0.min(now().as_millisecond());
        results.unfinished = Some(Unfinished {
            query: saved.clone(),
            reached: jiff::Timestamp::from_millisecond(time).unwrap_or_default(),
            percent: percent(&mut reader, &query, order, time).await?,
            is_stopped,
        });
    }
    let onward = hits.get(PAGE).and(hits.get(PAGE - 1)).map(|last| Place(last.key.clone()));
    hits.truncate(PAGE);
    let (newer, older) = match order {
        Order::NewestFirst => (from.map(Place::just_before), onward),
        Order::OldestFirst => {
            hits.reverse();
            (onward, from.map(Place::just_after))
        }
    };
    for hit in &hits {
        results.entries.push(narrator.entry(&mut reader, &hit.group).await?);
    }
    Ok(Results {
        damage: narrator.damage,
        newer: newer.map(|place| with(&[("after", &place.to_string())])),
        older: older.map(|place| with(&[("before", &place.to_string())])),
        saved,
        ..results
    })
}

async fn hit(
    query: &find::Query,
    reader: &mut Reader,
    stored: Option<crate::audit::Stored>,
) -> crate::store::Result<Option<Hit>> {
    let Some(stored) = stored else { return Ok(None) };
    let group = query.call_at(reader, &stored).await?;
    Ok(group.map(|group| Hit { key: stored.sort_key(), id: stored.record.id, group }))
}

/// How much of the period lies behind a search that has reached `time`.
async fn percent(
    reader: &mut Reader,
    query: &find::Query,
    order: Order,
    time: i64,
) -> Result<i64, Problem> {
    let oldest = reader.oldest().await?.unwrap_or(time);
    let since = query.filter.since.map_or(oldest, |since| since.as_millisecond().max(oldest));
    let until = query.filter.until.map_or(now(), |until| until.min(now())).as_millisecond();
    let behind = if order == Order::NewestFirst {
        until.saturating_sub(time)
    } else {
        time.saturating_sub(since)
    };
    Ok((behind.saturating_mul(100) / until.saturating_sub(since).max(1)).clamp(0, 99))
}
