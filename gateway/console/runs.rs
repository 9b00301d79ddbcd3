//! The list of runs.

use askama::Template;
use axum::extract::{Query, State};
use axum::routing::get;
use axum::{Json, Router};

use super::links::{self, Links};
use super::page::{Layout, Page, Problem, bad_value, render_with};
use super::session::{Auditor, SignedIn};
use super::{App, reading, show};
use crate::present::runs::{RunList, RunQuery, RunView};
use crate::store::activity::runs::{Run, RunState};

pub fn routes() -> Router<App> {
    let json = async |State(app): State<App>, user, Query(query)| {
        list(&app, &user, &query).await.map(Json)
    };
    Router::new().route("/runs", get(page)).route("/api/v1/runs", get(json))
}

#[derive(Template)]
#[template(path = "runs.html")]
struct RunsPage<'a> {
    layout: Layout,
    query: &'a RunQuery,
    list: &'a RunList,
    rows: RunRows<'a>,
    is_refused: bool,
}

#[derive(Template)]
#[template(path = "run_rows.html")]
pub struct RunRows<'a> {
    pub runs: &'a [RunView],
    pub is_auditor: bool,
}

/// To the calls of one run.
pub fn links_of(run: &Run, is_auditor: bool) -> Links {
    Links::new(is_auditor).with("actor", &run.subject.actor).with("agent", &run.subject.agent)
}

async fn list(app: &App, user: &SignedIn, query: &RunQuery) -> Result<RunList, Problem> {
    let wanted = query.check().map_err(bad_value)?;
    let with_tasks = reading::may_read_tasks(app, &user.person).await?;
    let (mut reader, _turn) = reading::counted(app).await?;
    Ok(RunList::load(&mut reader, &wanted, with_tasks).await?)
}

async fn page(State(app): State<App>, user: SignedIn, Query(query): Query<RunQuery>) -> Page {
    let (list, problem) = match list(&app, &user, &query).await {
        Ok(list) => (list, None),
        Err(problem) => (RunList::default(), Some(problem)),
    };
    let page = RunsPage {
        layout: user.layout("Runs").with_problem(problem.as_ref()),
        query: &query,
        list: &list,
        rows: RunRows { runs: &list.runs, is_auditor: user.is::<Auditor>() },
        is_refused: problem.is_some(),
    };
    render_with(problem.as_ref(), &page)
}

impl RunsPage<'_> {
    fn with(&self, name: &str, place: &str) -> String {
        let RunQuery { agent, person, since, until, state, .. } = self.query;
        let own = [
            ("agent", agent),
            ("person", person),
            ("since", since),
            ("until", until),
            ("state", state),
        ];
        links::query(
            own.map(|(name, value)| (name, value.as_str())).into_iter().chain([(name, place)]),
        )
    }
}
