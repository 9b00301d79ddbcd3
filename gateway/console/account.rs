//! A person's own page: their password and their API tokens.

use std::net::SocketAddr;

use askama::Template;
use axum::extract::{ConnectInfo, Path, Query, State};
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use serde::Deserialize;

use super::page::{Frame, Page, Secret, render};
use super::session::Signed;
use super::{App, show};
use crate::accounts::SHORTEST_PASSWORD;
use crate::model::{Person, Token};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/account", get(page))
        .route("/account/password", post(set_password))
        .route("/account/tokens", post(new_token))
        .route("/account/tokens/{id}/revoke", post(revoke))
}

#[derive(Template)]
#[template(path = "account.html")]
struct Account<'a> {
    frame: Frame,
    person: &'a Person,
    tokens: Vec<Token>,
    console: &'a str,
    changed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Typed {
    old: String,
    new: String,
    label: String,
    changed: bool,
}

async fn page(State(app): State<App>, who: Signed, Query(typed): Query<Typed>) -> Page {
    render(&Account {
        frame: who.frame("Account"),
        person: &who.person,
        tokens: app.people.tokens(&who.person.name).await?,
        console: &app.url,
        changed: typed.changed,
    })
}

async fn set_password(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    who: Signed,
    Form(Typed { old, new, .. }): Form<Typed>,
) -> Page {
    app.throttle.attempt(peer, &who.person.name)?;
    let session = app.people.set_password(&who.person, &old, &new, app.session_length()).await?;
    Ok(app.enter(session, "/account?changed=true"))
}

async fn new_token(State(app): State<App>, who: Signed, Form(typed): Form<Typed>) -> Page {
    let name = &who.person.name;
    render(&Secret {
        frame: who.frame("Your new token"),
        advice: "It votes as you. Put it in TOLLHOUSE_API_TOKEN, out of any agent's reach.",
        secret: app.people.new_token(name, typed.label.trim(), name).await?,
        back: "/account",
    })
}

async fn revoke(State(app): State<App>, who: Signed, Path(id): Path<String>) -> Page {
    app.people.revoke_token(&who.person.name, &id).await?;
    Ok(Redirect::to("/account").into_response())
}
