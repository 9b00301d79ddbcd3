//! What other rules would have done.

use std::sync::Arc;
use std::time::{Duration, Instant};

use askama::Template;
use axum::Form;
use axum::extract::{Query, State};
use serde::Deserialize;

use super::form::FilterForm;
use super::{reader, record_reading};
use crate::base::text::word;
use crate::console::page::{Layout, Page, Problem, render};
use crate::console::session::{Auditor, SignedIn};
use crate::console::{App, show};
use crate::policy::Rules;
use crate::replay::{Finding, Replay, Tally};

const MAX_FINDINGS: usize = 200;
const TIME_LIMIT: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReplayForm {
    #[serde(flatten)]
    filter: FilterForm,
    /// `now`, `shadow` or `then`.
    rules: String,
    /// Cedar text on top of those.
    added: String,
}

#[derive(Template)]
#[template(path = "audit_replay.html")]
struct ReplayPage {
    layout: Layout,
    input: ReplayForm,
    has_shadow: bool,
    error: Option<String>,
    tally: Option<Tally>,
    is_partial: bool,
    findings: Vec<Finding>,
}

impl ReplayPage {
    fn new(app: &App, user: &SignedIn<Auditor>, input: ReplayForm) -> Self {
        Self {
            layout: user.layout("Replay"),
            input,
            has_shadow: app.services.rules.current().shadow().is_some(),
            error: None,
            tally: None,
            is_partial: false,
            findings: Vec::new(),
        }
    }
}

pub async fn form(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Query(input): Query<ReplayForm>,
) -> Page {
    render(&ReplayPage::new(&app, &user, input))
}

pub async fn run(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Form(input): Form<ReplayForm>,
) -> Page {
    let filter = input.filter.filter();
    let candidate = candidate(&app, &input).await;
    let mut page = ReplayPage::new(&app, &user, input);
    let (filter, candidate) = match (filter, candidate) {
        (Ok(filter), Ok(candidate)) => (filter, candidate),
        (Err(problem), _) | (_, Err(problem)) => {
            return problem.on(&ReplayPage { error: Some(problem.detail.clone()), ..page });
        }
    };
    record_reading(&app, &user, &filter).await?;
    let (mut reader, _permit) = reader(&app).await?;
    let began = Instant::now();
    let mut replay = Replay::new(filter, candidate);
    while !replay.is_done() && page.findings.len() < MAX_FINDINGS && began.elapsed() < TIME_LIMIT {
        tokio::task::consume_budget().await;
        page.findings.extend(replay.step(&mut reader).await?);
    }
    page.tally = Some(replay.tally);
    page.is_partial = !replay.is_done();
    render(&page)
}

async fn candidate(app: &App, input: &ReplayForm) -> Result<Option<Arc<Rules>>, Problem> {
    let current = app.services.rules.current();
    let base = match input.rules.as_str() {
        "then" if input.added.trim().is_empty() => return Ok(None),
        "then" => return Err(Problem::bad_request("Rules can be added only to today's rules.")),
        "shadow" => current.shadow().ok_or(Problem::bad_request("There is no shadow policy."))?,
        _ => &current,
    };
    let mut snapshot = base.snapshot_without(&input.added);
    // No file has this name, so it replaces none.
    snapshot.files.insert("<added rules>.cedar".into(), input.added.replace("\r\n", "\n"));
    let compiled = tokio::task::spawn_blocking(|| Rules::load(snapshot)).await;
    let compiled = compiled.map_err(miette::Report::from_err)?.map_err(|error| {
        let plain = miette::GraphicalReportHandler::new_themed(miette::GraphicalTheme::none());
        let mut text = String::new();
        let _ = plain.render_report(&mut text, error.as_ref());
        Problem::bad_request(text)
    })?;
    Ok(Some(Arc::new(compiled)))
}
