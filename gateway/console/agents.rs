//! Every agent, and what one can reach and has used.

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::routing::get;
use axum::{Json, Router};

use super::chart::{Block, CALLS, Columns};
use super::links::Links;
use super::overview::{FiguresView, PeriodQuery};
use super::page::{Layout, Page, Problem, render};
use super::runs::RunRows;
use super::session::{Auditor, Operator, SignedIn};
use super::{App, reading, show};
use crate::policy::Rules;
use crate::present::agents::{AgentDetail, AgentList, AgentView, Directory};
use crate::present::figures::Period;
use crate::store;

pub fn routes() -> Router<App> {
    let list_json = async |State(app): State<App>, _: SignedIn, Query(query)| {
        list(&app, &query).await.map(Json)
    };
    let detail_json =
        async |State(app): State<App>, user, Path(name): Path<String>, Query(query)| {
            detail(&app, &user, &name, &query).await.map(Json)
        };
    Router::new()
        .route("/agents", get(list_page))
        .route("/agents/{name}", get(detail_page))
        .route("/api/v1/agents", get(list_json))
        .route("/api/v1/agents/{name}", get(detail_json))
}

#[derive(Template)]
#[template(path = "agents.html")]
struct AgentsPage {
    layout: Layout,
    period: Period,
    list: AgentList,
    is_first: bool,
    links: Links,
}

#[derive(Template)]
#[template(path = "agent.html")]
struct AgentPage<'a> {
    layout: Layout,
    period: Period,
    detail: &'a AgentDetail,
    figures: FiguresView<'a>,
    runs: RunRows<'a>,
    /// To its calls of all time.
    links: Links,
    may_freeze: bool,
}

async fn directory<'a>(
    app: &'a App,
    rules: &'a Rules,
    period: Period,
) -> store::Result<Directory<'a>> {
    let freezes = store::freezes::all(app.store()).await?.into_iter().map(|it| it.scope).collect();
    Ok(Directory { inventory: &app.inventory, rules, freezes, period })
}

async fn list(app: &App, query: &PeriodQuery) -> Result<AgentList, Problem> {
    let rules = app.services.rules.current();
    let directory = directory(app, &rules, query.period).await?;
    let (mut reader, _turn) = reading::counted(app).await?;
    Ok(directory.list(&mut reader, query.skip.into()).await?)
}

async fn detail(
    app: &App,
    user: &SignedIn,
    name: &str,
    query: &PeriodQuery,
) -> Result<AgentDetail, Problem> {
    let rules = app.services.rules.current();
    let directory = directory(app, &rules, query.period).await?;
    let with_tasks = reading::may_read_tasks(app, &user.person).await?;
    let (mut reader, _turn) = reading::counted(app).await?;
    let found = directory.detail(&mut reader, name, with_tasks).await?;
    found.ok_or_else(|| Problem::not_found("No agent of this name is configured or has been seen."))
}

async fn list_page(
    State(app): State<App>,
    user: SignedIn,
    Query(query): Query<PeriodQuery>,
) -> Page {
    render(&AgentsPage {
        list: list(&app, &query).await?,
        layout: user.layout("Agents"),
        period: query.period,
        is_first: query.skip == 0,
        links: Links::new(user.is::<Auditor>()),
    })
}

async fn detail_page(
    State(app): State<App>,
    user: SignedIn,
    Path(name): Path<String>,
    Query(query): Query<PeriodQuery>,
) -> Page {
    let detail = &detail(&app, &user, &name, &query).await?;
    let (period, series, is_auditor) = (query.period, &detail.agent.series, user.is::<Auditor>());
    let links = Links::new(is_auditor).with("agent", &name);
    render(&AgentPage {
        layout: user.layout(name),
        period,
        detail,
        figures: FiguresView {
            period,
            series,
            figures: &detail.figures,
            links: links.since(&series.since),
        },
        runs: RunRows { runs: &detail.newest_runs, is_auditor },
        links,
        may_freeze: user.is::<Operator>(),
    })
}

impl AgentsPage {
    fn links_of(&self, agent: &AgentView) -> Links {
        self.links.with("agent", &agent.known.name).since(&agent.series.since)
    }

    fn sparkline(&self, agent: &AgentView) -> Vec<Block> {
        let (series, period, links) = (&agent.series, self.period, Links::new(false));
        Columns { title: "", measures: CALLS, series, period, links }.blocks()
    }
}
