//! What other rules would have done.

use std::sync::Arc;
use std::time::{Duration, Instant};

use askama::Template;
use axum::Form;
use axum::extract::{Query, State};
use serde::Deserialize;

use super::form::Asked;
use super::{reader, record_reading};
use crate::base::text::word;
use crate::console::page::{Frame, Page, Problem, render};
use crate::console::session::{Auditor, Signed};
use crate::console::{App, show};
use crate::policy::Rules;
use crate::replay::{Finding, Replay, Tally};

const MOST_FINDINGS: usize = 200;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Trial {
    #[serde(flatten)]
    asked: Asked,
    /// `now`, `shadow` or `then`.
    rules: String,
    /// Cedar text on top of those.
    added: String,
}

#[derive(Template)]
#[template(path = "audit_replay.html")]
struct Replayed {
    frame: Frame,
    trial: Trial,
    has_shadow: bool,
    mistake: Option<String>,
    tally: Option<Tally>,
    is_partial: bool,
    findings: Vec<Finding>,
}

impl Replayed {
    fn new(app: &App, who: &Signed<Auditor>, trial: Trial) -> Self {
        Self {
            frame: who.frame("Replay"),
            trial,
            has_shadow: app.services.rules.current().shadow().is_some(),
            mistake: None,
            tally: None,
            is_partial: false,
            findings: Vec::new(),
        }
    }
}

pub async fn form(
    State(app): State<App>,
    who: Signed<Auditor>,
    Query(trial): Query<Trial>,
) -> Page {
    render(&Replayed::new(&app, &who, trial))
}

pub async fn run(State(app): State<App>, who: Signed<Auditor>, Form(trial): Form<Trial>) -> Page {
    let (filter, candidate) = (trial.asked.filter(), candidate(&app, &trial).await);
    let mut page = Replayed::new(&app, &who, trial);
    let (filter, candidate) = match (filter, candidate) {
        (Ok(filter), Ok(candidate)) => (filter, candidate),
        (Err(problem), _) | (_, Err(problem)) => {
            return problem.on(&Replayed { mistake: Some(problem.detail.clone()), ..page });
        }
    };
    record_reading(&app, &who, &filter).await?;
    let ((mut reader, _turn), began) = (reader(&app).await?, Instant::now());
    let mut replay = Replay::new(filter, candidate);
    while !replay.is_done() && page.findings.len() < MOST_FINDINGS && began.elapsed() < PATIENCE {
        tokio::task::consume_budget().await;
        page.findings.extend(replay.step(&mut reader).await?);
    }
    (page.tally, page.is_partial) = (Some(replay.tally), !replay.is_done());
    render(&page)
}

async fn candidate(app: &App, trial: &Trial) -> Result<Option<Arc<Rules>>, Problem> {
    let current = app.services.rules.current();
    let base = match trial.rules.as_str() {
        "then" if trial.added.trim().is_empty() => return Ok(None),
        "then" => return Err(Problem::bad_request("Rules can be added only to today's rules.")),
        "shadow" => current.shadow().ok_or(Problem::bad_request("There is no shadow policy."))?,
        _ => &current,
    };
    let mut snapshot = base.snapshot().clone();
    // No file has this name, so it replaces none.
    snapshot.files.insert("<added rules>.cedar".into(), trial.added.replace("\r\n", "\n"));
    let compiled = tokio::task::spawn_blocking(|| Rules::compile(snapshot)).await;
    let compiled = compiled.map_err(miette::Report::from_err)?.map_err(|mistake| {
        let plain = miette::GraphicalReportHandler::new_themed(miette::GraphicalTheme::none());
        let mut text = String::new();
        let _ = plain.render_report(&mut text, mistake.as_ref());
        Problem::bad_request(text)
    })?;
    Ok(Some(Arc::new(compiled)))
}
