//! What other rules would have done. Each result has a URL, which holds the edits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use askama::Template;
use axum::Form;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Redirect};
use jiff::Timestamp;
use serde::Deserialize;

use super::edits::{ADDED, Edits};
use super::form::FilterForm;
use crate::audit::{Filter, Reader, Search};
use crate::base::text::word;
use crate::console::page::{Layout, Page, Problem, bad_value, render};
use crate::console::session::{Auditor, SignedIn};
use crate::console::{App, links, reading, show};
use crate::policy::Rules;
use crate::replay::{Finding, Replay, Tally};

const PAGE: usize = 100;
const TIME_LIMIT: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReplayForm {
    #[serde(flatten)]
    filter: FilterForm,
    /// `now`, `shadow` or `then`.
    rules: String,
    /// The hash of the rules that were edited, which may no longer be today's.
    base: String,
    edits: String,
    /// The number of the page of changes, from 1. With none, nothing is replayed.
    page: String,
    /// The boxes, each under `file:` and its file's name.
    #[serde(flatten)]
    typed: HashMap<String, String>,
}

#[derive(Template)]
#[template(path = "audit_replay.html")]
struct ReplayPage {
    layout: Layout,
    input: ReplayForm,
    has_shadow: bool,
    start: Option<Start>,
    edits: Edits,
    error: Option<String>,
    tally: Option<Tally>,
    is_partial: bool,
    findings: Vec<Finding>,
    number: usize,
    has_more: bool,
}

/// The rules that edits start from.
struct Start {
    /// With their candidate, if that is what was chosen.
    stored: Arc<Rules>,
    is_shadow: bool,
    /// They were today's when the address was made.
    is_outdated: bool,
    /// For those of the past: the time of the first call that matches.
    time: Option<Timestamp>,
}

struct FileBox<'a> {
    name: &'a str,
    text: &'a str,
    is_edited: bool,
}

impl Start {
    async fn find(
        app: &App,
        reader: &mut Reader,
        input: &ReplayForm,
        filter: &Filter,
    ) -> Result<Self, Problem> {
        let (mut hash, mut time) = (input.base.clone(), None);
        if input.rules == "then" {
            let decisions = Filter { kind: Some("decision".into()), text: None, ..filter.clone() };
            let first = Search::new(decisions, |_, _| false).next(reader).await?;
            let record = first.ok_or(Problem::bad_request(NO_MATCH))?.record;
            time = Some(record.time);
            hash.extend(
                record
                    .event
                    .decided()
                    .filter(|_| input.base.is_empty())
                    .map(|it| it.snapshot.as_str()),
            );
        }
        let stored = match hash.is_empty() {
            true => app.services.rules.current(),
            false => reader
                .rules(&hash)
                .await
                .map_err(|error| Problem::bad_request(show::sentence(&error)))?,
        };
        let is_shadow = input.rules == "shadow";
        if is_shadow && stored.shadow().is_none() {
            return Err(Problem::bad_request("There is no shadow policy."));
        }
        let is_outdated = time.is_none() && stored.hash() != app.services.rules.current().hash();
        Ok(Self { stored, is_shadow, is_outdated, time })
    }

    fn rules(&self) -> &Rules {
        self.stored.shadow().filter(|_| self.is_shadow).unwrap_or(&self.stored)
    }

    /// `None` for each call's own rules.
    async fn edited(&self, edits: &Edits) -> Result<Option<Arc<Rules>>, Problem> {
        if self.time.is_some() && edits.0.is_empty() {
            return Ok(None);
        }
        let (mut snapshot, mut files) = (self.rules().snapshot().clone(), edits.0.clone());
        let added = files.remove(ADDED);
        snapshot.files.extend(files);
        let compile = move || {
            let rules = Rules::load(snapshot)?;
            let Some(added) = added else { return Ok(rules) };
            let mut snapshot = rules.snapshot_without(&added);
            snapshot.files.insert(ADDED.into(), added);
            Rules::load(snapshot)
        };
        let compiled =
            tokio::task::spawn_blocking(compile).await.map_err(miette::Report::from_err)?;
        compiled.map(|rules| Some(rules.into())).map_err(|error: miette::Report| {
            let plain = miette::GraphicalReportHandler::new_themed(miette::GraphicalTheme::none());
            let mut text = String::new();
            let _ = plain.render_report(&mut text, error.as_ref());
            Problem::bad_request(text)
        })
    }
}

const NO_MATCH: &str = "No call matches: check the actor, the agent and the period.";

impl ReplayPage {
    fn new(app: &App, user: &SignedIn<Auditor>, input: ReplayForm) -> Self {
        Self {
            layout: user.layout("Replay"),
            number: input.page.parse().unwrap_or(0),
            input,
            has_shadow: app.services.rules.current().shadow().is_some(),
            start: None,
            edits: Edits::default(),
            error: None,
            tally: None,
            is_partial: false,
            findings: Vec::new(),
            has_more: false,
        }
    }

    fn show(self, problem: Option<Problem>) -> Page {
        match problem {
            Some(problem) => problem.on(&Self { error: Some(problem.detail.clone()), ..self }),
            None => render(&self),
        }
    }

    async fn fill(&mut self, app: &App, user: &SignedIn<Auditor>) -> Result<(), Problem> {
        let filter = self.input.filter.query().map_err(bad_value)?.filter;
        let (mut reader, _turn) = reading::reader(app).await?;
        let start = self.start.insert(Start::find(app, &mut reader, &self.input, &filter).await?);
        self.edits =
            Edits::decode(&self.input.edits, start.rules().snapshot()).map_err(bad_value)?;
        let Some(skipped) = self.number.checked_sub(1).map(|pages| pages.saturating_mul(PAGE))
        else {
            return Ok(());
        };
        let candidate = start.edited(&self.edits).await?;
        reading::record(app, &user.person, &filter).await?;
        let (mut replay, began, mut count) = (Replay::new(filter, candidate), Instant::now(), 0);
        while !replay.is_done() && began.elapsed() < TIME_LIMIT {
            tokio::task::consume_budget().await;
            let Some(finding) = replay.step(&mut reader).await? else { continue };
            count += 1;
            if count > skipped && self.findings.len() < PAGE {
                self.findings.push(finding);
            }
        }
        self.has_more = count > skipped.saturating_add(PAGE);
        (self.tally, self.is_partial) = (Some(replay.tally), !replay.is_done());
        Ok(())
    }

    /// Turns what was typed into the fields of a URL.
    async fn take_edits(&mut self, app: &App) -> Result<(), Problem> {
        let (mut reader, _turn) = reading::reader(app).await?;
        // What was typed is kept even if the filter is wrong.
        let filter = self.input.filter.query().map(|query| query.filter).unwrap_or_default();
        let start = self.start.insert(Start::find(app, &mut reader, &self.input, &filter).await?);
        let base = start.rules().snapshot();
        self.edits = Edits::of(base, |name| self.input.typed.get(&format!("file:{name}")).cloned());
        self.input.edits = self.edits.encode(base).map_err(bad_value)?;
        self.input.base = start.stored.hash().into();
        self.input.filter.query().map(drop).map_err(bad_value)
    }

    fn url(&self, page: usize) -> String {
        let ReplayForm { filter, rules, base, edits, .. } = &self.input;
        let own = [
            ("rules", rules.as_str()),
            ("base", base),
            ("edits", edits),
            ("page", &page.to_string()),
        ];
        format!("/audit/replay?{}", links::query(filter.pairs().chain(own)))
    }

    /// The same calls, starting afresh from other rules.
    fn starting_from(&self, rules: &str) -> String {
        format!(
            "/audit/replay?{}",
            links::query(self.input.filter.pairs().chain([("rules", rules)]))
        )
    }

    fn choices(&self) -> Vec<(&str, &str, bool)> {
        let chosen = Some(self.input.rules.as_str()).filter(|it| ["then", "shadow"].contains(it));
        let shadow = self.has_shadow.then_some(("shadow", "The shadow policy"));
        let all =
            [("now", "Today's rules"), ("then", "The rules of the time")].into_iter().chain(shadow);
        all.map(|(name, label)| (name, label, name == chosen.unwrap_or("now"))).collect()
    }

    fn added(&self) -> &str {
        self.edits
            .0
            .get(ADDED)
            .or(self.input.typed.get(&format!("file:{ADDED}")))
            .map_or("", String::as_str)
    }

    fn files(&self) -> Vec<FileBox<'_>> {
        let files = self.start.iter().flat_map(|start| start.rules().snapshot().editable_files());
        let file = |(name, text)| match self.edits.0.get(name) {
            Some(text) => FileBox { name, text, is_edited: true },
            None => FileBox { name, text, is_edited: false },
        };
        files.map(file).collect()
    }
}

pub async fn page(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Query(input): Query<ReplayForm>,
) -> Page {
    let mut page = ReplayPage::new(&app, &user, input);
    let problem = page.fill(&app, &user).await.err();
    page.show(problem)
}

pub async fn submit(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Form(input): Form<ReplayForm>,
) -> Page {
    let mut page = ReplayPage::new(&app, &user, input);
    match page.take_edits(&app).await {
        Ok(()) => Ok(Redirect::to(&(page.url(1) + "#result")).into_response()),
        Err(problem) => page.show(Some(problem)),
    }
}
