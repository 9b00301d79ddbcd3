//! A person's own accounts at MCP servers, and the agents that may use them.

use std::collections::BTreeSet;
use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::routing::{get, post};
use axum::{Form, Json, Router};
use miette::{IntoDiagnostic, Report};
use serde::Deserialize;
use serde_json::{Value, json};

use super::page::{Layout, Page, Problem, render};
use super::session::{Member, SignedIn};
use super::{App, notice, show};
use crate::base::text;
use crate::model::Entry;
use crate::present::hold::Tone;
use crate::upstream::mcp::{Callback, Consent, OAuth, Status};

const PAGE: &str = "/connections";
const CALLBACK: &str = "/connections/callback";
const CLIENT_DOCUMENT: &str = "/connections/client.json";
const MOST_AGENTS: usize = 100;
const LONGEST_NAME: usize = 512;

pub fn routes() -> Router<App> {
    Router::new()
        .route(PAGE, get(page))
        .route(CALLBACK, get(callback))
        .route(CLIENT_DOCUMENT, get(client_document))
        .route("/connections/{server}/connect", post(connect))
        .route("/connections/{server}/agents", post(set_agents))
        .route("/connections/{server}/disconnect", post(disconnect))
}

#[derive(Template)]
#[template(path = "connections.html")]
struct Connections<'a> {
    layout: Layout,
    servers: Vec<(&'a OAuth, Option<Status>)>,
}

/// A form may not lead to another site, and the person should see where they are going.
#[derive(Template)]
#[template(path = "consent.html")]
struct ConsentPage<'a> {
    layout: Layout,
    server: &'a str,
    consent: &'a Consent,
}

#[derive(Deserialize)]
struct AgentsForm {
    agents: String,
}

impl AgentsForm {
    fn names(&self) -> Result<BTreeSet<String>, Problem> {
        let names = self.agents.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names = BTreeSet::from_iter(names.map(str::to_owned));
        let is_plain =
            |name: &String| name.len() <= LONGEST_NAME && !name.contains(text::is_hidden);
        match (1..=MOST_AGENTS).contains(&names.len()) && names.iter().all(is_plain) {
            true => Ok(names),
            false => Err(Problem::bad_request(format!(
                "Name 1 to {MOST_AGENTS} agents, with commas between them."
            ))),
        }
    }
}

fn sign_in<'a>(app: &'a App, server: &str) -> Result<&'a Arc<OAuth>, Problem> {
    let found = app.services.sign_ins.iter().find(|it| it.server == server);
    found.ok_or_else(|| Problem::not_found("No server of that name takes people's own accounts."))
}

fn failed(app: &App, server: &str, error: &Report) -> Page {
    let help = error.help().map(|help| format!(" For the operator: {help}")).unwrap_or_default();
    let cause = text::shorten(&format!("{error:#}"), 500).trim_end_matches('.').to_owned();
    Ok(notice::redirect(
        app,
        PAGE,
        Tone::Bad,
        &format!("{server} was not connected: {cause}.{help}"),
    ))
}

async fn page(State(app): State<App>, user: SignedIn<Member>) -> Page {
    let mut servers = Vec::new();
    for oauth in &app.services.sign_ins {
        servers.push((&**oauth, oauth.status(&user.person.name).await?));
    }
    render(&Connections { layout: user.layout("Connections"), servers })
}

async fn connect(
    State(app): State<App>,
    user: SignedIn<Member>,
    Path(server): Path<String>,
    Form(form): Form<AgentsForm>,
) -> Page {
    let (oauth, person, agents) = (sign_in(&app, &server)?, &user.person.name, form.names()?);
    let begun = app
        .services
        .log
        .append(Entry::admin("connection_begun", Some(person), Some(&server)))
        .await?;
    let redirect = format!("{}{CALLBACK}", app.url).parse().into_diagnostic()?;
    match oauth.begin(begun.into(), person, agents, &redirect).await {
        Ok(consent) => {
            oauth.remember(person, &consent).await?;
            render(&ConsentPage {
                layout: user.layout(format!("Connect {server}")),
                server: &server,
                consent: &consent,
            })
        }
        Err(error) => failed(&app, &server, &error),
    }
}

/// Only the person who began a sign-in can finish it, so nobody is given another's account.
async fn callback(
    State(app): State<App>,
    user: SignedIn<Member>,
    Query(callback): Query<Callback>,
) -> Page {
    let person = &user.person.name;
    for oauth in &app.services.sign_ins {
        if let Some(consent) = oauth.recall(person, &callback).await? {
            let server = &oauth.server;
            return match oauth.finish(&app.services.log, person, consent, &callback).await {
                Ok(_) => {
                    Ok(notice::redirect(&app, PAGE, Tone::Good, &format!("{server} is connected.")))
                }
                Err(error) => failed(&app, server, &error),
            };
        }
    }
    let why = "That sign-in took too long, was already finished, or was begun by someone else.";
    Ok(notice::redirect(&app, PAGE, Tone::Bad, why))
}

async fn set_agents(
    State(app): State<App>,
    user: SignedIn<Member>,
    Path(server): Path<String>,
    Form(form): Form<AgentsForm>,
) -> Page {
    match sign_in(&app, &server)?
        .set_agents(&app.services.log, &user.person.name, &form.names()?)
        .await?
    {
        true => Ok(notice::redirect(
            &app,
            PAGE,
            Tone::Good,
            &format!("Only those agents may now use {server} as you."),
        )),
        false => Err(Problem::not_found("You have no account connected there.")),
    }
}

async fn disconnect(
    State(app): State<App>,
    user: SignedIn<Member>,
    Path(server): Path<String>,
) -> Page {
    let person = &user.person.name;
    let rest =
        match sign_in(&app, &server)?.disconnect(&app.services.log, person, Some(person)).await? {
            Some(false) => " Its provider has not confirmed that, so remove Tollhouse there too.",
            Some(true) | None => "",
        };
    Ok(notice::redirect(&app, PAGE, Tone::Good, &format!("{server} is disconnected.{rest}")))
}

/// A client ID metadata document. An authorization server fetches it, so it needs no sign-in.
async fn client_document(State(app): State<App>) -> Json<Value> {
    Json(json!({
        "client_id": format!("{}{CLIENT_DOCUMENT}", app.url),
        "client_name": "Tollhouse",
        "redirect_uris": [format!("{}{CALLBACK}", app.url), "http://127.0.0.1/callback"],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    }))
}
