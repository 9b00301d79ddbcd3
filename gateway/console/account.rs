//! A person's own page: their password and their API tokens.

use std::net::SocketAddr;

use askama::Template;
use axum::extract::{ConnectInfo, Path, State};
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use serde::Deserialize;

use super::page::{Layout, Page, Problem, Secret, render, render_with};
use super::session::{Member, SignedIn};
use super::throttle::Browser;
use super::{App, notice, show};
use crate::accounts::MIN_PASSWORD_LENGTH;
use crate::model::{Person, Token};
use crate::present::hold::Tone;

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
    /// What was typed into the form for a token.
    label: &'a str,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AccountForm {
    old: String,
    new: String,
    label: String,
}

async fn page(State(app): State<App>, user: SignedIn<Member>) -> Page {
    show(&app, &user, "", None).await
}

async fn show(app: &App, user: &SignedIn<Member>, label: &str, problem: Option<&Problem>) -> Page {
    let layout = user.layout("Account").with_problem(problem);
    let tokens = app.people.tokens(&user.person.name).await?;
    render_with(
        problem,
        &Account { layout, person: &user.person, tokens, console: &app.url, label },
    )
}

async fn set_password(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    user: SignedIn<Member>,
    Form(AccountForm { old, new, .. }): Form<AccountForm>,
) -> Page {
    let session = async {
        app.throttle.attempt(peer, &user.person.name, Browser::SignedIn)?;
        Ok(app.people.set_password(&user.person, &old, &new, app.session_length()).await?)
    };
    match session.await {
        Ok(session) => {
            let done = notice::cookie(
                &app,
                Tone::Good,
                "Your password is set. Your other sessions and any unused link have ended; your API tokens have not.",
            );
            Ok((done, app.redirect_signed_in(session, "/account")).into_response())
        }
        Err(problem) => show(&app, &user, "", Some(&problem)).await,
    }
}

async fn new_token(
    State(app): State<App>,
    user: SignedIn<Member>,
    Form(input): Form<AccountForm>,
) -> Page {
    let name = &user.person.name;
    match app.people.new_token(name, input.label.trim(), name).await {
        Ok(secret) => render(&Secret {
            layout: user.layout("Your new token"),
            advice: "It votes as you. Put it in TOLLHOUSE_API_TOKEN, out of any agent's reach.",
            secret,
            back: "/account",
        }),
        Err(error) => show(&app, &user, &input.label, Some(&error.into())).await,
    }
}

async fn revoke(State(app): State<App>, user: SignedIn<Member>, Path(id): Path<String>) -> Page {
    app.people.revoke_token(&user.person.name, &id).await?;
    Ok(Redirect::to("/account").into_response())
}
