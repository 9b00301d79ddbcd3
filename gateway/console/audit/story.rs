//! One run's story.

use askama::Template;
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};

use super::parts;
use crate::audit::Filter;
use crate::console::page::{Layout, Page, Problem, bad_value, render};
use crate::console::runs::links_of;
use crate::console::session::{Auditor, Operator, SignedIn};
use crate::console::{App, reading, show};
use crate::present::story::{self, Depth, Entry, EntryKind, PageQuery, Story};

#[derive(Template)]
#[template(path = "audit_story.html")]
struct StoryPage<'a> {
    layout: Layout,
    actor: &'a str,
    story: Story,
    version: String,
    may_freeze: bool,
}

#[derive(Deserialize)]
pub struct DepthQuery {
    #[serde(default)]
    full: bool,
}

async fn load(
    app: &App,
    user: &SignedIn<Auditor>,
    actor: &str,
    query: &PageQuery,
    depth: Depth,
) -> Result<Story, Problem> {
    let page = query.check().map_err(bad_value)?;
    reading::record(app, &user.person, &Filter::actor(actor)).await?;
    let (mut reader, _turn) = reading::counted(app).await?;
    let story = Story::load(&mut reader, actor, &page, depth).await?;
    story.ok_or_else(|| Problem::not_found("The log has no run with this id."))
}

async fn version(app: &App, actor: &str) -> Result<String, Problem> {
    let (mut reader, _turn) = reading::reader(app).await?;
    Ok(story::version(&mut reader, actor).await?)
}

pub async fn page(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Path(actor): Path<String>,
    Query(query): Query<PageQuery>,
) -> Page {
    let version = version(&app, &actor).await?;
    let story = load(&app, &user, &actor, &query, Depth::Brief).await?;
    let (layout, may_freeze) = (user.layout(&actor), user.is::<Operator>());
    render(&StoryPage { layout, actor: &actor, story, version, may_freeze })
}

pub async fn json(
    State(app): State<App>,
    user: SignedIn<Auditor>,
    Path(actor): Path<String>,
    Query(query): Query<PageQuery>,
    Query(DepthQuery { full }): Query<DepthQuery>,
) -> Result<Json<Story>, Problem> {
    load(&app, &user, &actor, &query, if full { Depth::Whole } else { Depth::Brief })
        .await
        .map(Json)
}

/// Lets an open page notice that the run has gone on.
pub async fn version_text(
    State(app): State<App>,
    _: SignedIn<Auditor>,
    Path(actor): Path<String>,
) -> Page {
    Ok(version(&app, &actor).await?.into_response())
}

pub async fn version_json(
    State(app): State<App>,
    _: SignedIn<Auditor>,
    Path(actor): Path<String>,
) -> Result<Json<Value>, Problem> {
    Ok(Json(json!({ "version": version(&app, &actor).await? })))
}

impl StoryPage<'_> {
    /// Whether its day must be named: it is the page's first, or differs from that of the entry before.
    fn begins_day(&self, entry: &Entry) -> bool {
        let day = |entry: &Entry| entry.time.as_second().div_euclid(86_400);
        self.story
            .entries
            .iter()
            .find(|it| day(it) == day(entry))
            .is_some_and(|it| it.id == entry.id)
    }
}
