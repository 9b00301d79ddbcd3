//! A person's own page: their password and their API tokens.

use std::net::SocketAddr;

use askama::Template;
use axum::extract::{ConnectInfo, Path, Query, State};
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use serde::Deserialize;

use super::page::{Layout, Page, Secret, render};
use super::session::SignedIn;
use super::{App, show};
use crate::accounts::MIN_PASSWORD_LENGTH;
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
    layout: Layout,
    person: &'a Person,
    tokens: Vec<Token>,
    console: &'a str,
    changed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AccountForm {
    old: String,
    new: String,
    label: String,
    changed: bool,
}

async fn page(State(app): State<App>, user: SignedIn, Query(input): Query<AccountForm>) -> Page {
    render(&Account {
        layout: user.layout("Account"),
        person: &user.person,
        tokens: app.people.tokens(&user.person.name).await?,
        console: &app.url,
        changed: input.changed,
    })
}

async fn set_password(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    user: SignedIn,
    Form(AccountForm { old, new, .. }): Form<AccountForm>,
) -> Page {
    app.throttle.attempt(peer, &user.person.name)?;
    let session = app.people.set_password(&user.person, &old, &new, app.session_length()).await?;
    Ok(app.redirect_signed_in(session, "/account?changed=true"))
}

async fn new_token(State(app): State<App>, user: SignedIn, Form(input): Form<AccountForm>) -> Page {
    let name = &user.person.name;
    render(&Secret {
        layout: user.layout("Your new token"),
        advice: "It votes as you. Put it in TOLLHOUSE_API_TOKEN, out of any agent's reach.",
        secret: app.people.new_token(name, input.label.trim(), name).await?,
        back: "/account",
    })
}

async fn revoke(State(app): State<App>, user: SignedIn, Path(id): Path<String>) -> Page {
    app.people.revoke_token(&user.person.name, &id).await?;
    Ok(Redirect::to("/account").into_response())
}
