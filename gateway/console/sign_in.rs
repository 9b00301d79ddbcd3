//! Signing in with a password or a one-time link, and signing out.

use std::net::SocketAddr;
use std::time::Duration;

use askama::Template;
use axum::extract::{ConnectInfo, Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use axum_extra::extract::CookieJar;
use serde::Deserialize;

use super::App;
use super::page::{Page, Problem, render};
use super::session::Member;
use super::session::{SESSION, SignedIn};
use crate::accounts::{Invitation, MIN_PASSWORD_LENGTH};
use crate::base::rates::Rates;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/sign-in", get(form).post(sign_in))
        .route("/sign-out", post(sign_out))
        .route("/welcome/{link}", get(welcome).post(accept))
}

/// The address of a one-time link.
pub fn welcome_url(console: &str, link: &str) -> String {
    format!("{console}/welcome/{link}")
}

/// Limits on guessing passwords, kept by each gateway for itself.
pub struct Throttle {
    names: Rates,
    /// Generous, since an ingress gives everyone one address.
    addresses: Rates,
}

impl Default for Throttle {
    fn default() -> Self {
        let minute = Duration::from_secs(60);
        let second = Duration::from_secs(1);
        Self { names: Rates::new(minute, 10), addresses: Rates::new(second, 60) }
    }
}

impl Throttle {
    pub fn visit(&self, peer: SocketAddr) -> Result<(), Problem> {
        Self::take(&self.addresses, &peer.ip().to_string())
    }

    pub fn attempt(&self, peer: SocketAddr, name: &str) -> Result<(), Problem> {
        self.visit(peer)?;
        let name: String = name.trim().to_ascii_lowercase().chars().take(254).collect();
        Self::take(&self.names, &name)
    }

    fn take(rates: &Rates, key: &str) -> Result<(), Problem> {
        let refusal =
            || Problem::new(StatusCode::TOO_MANY_REQUESTS, "Too many attempts. Wait a minute.");
        rates.take(key).then_some(()).ok_or_else(refusal)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SignInForm {
    name: String,
    password: String,
    next: String,
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignIn<'a> {
    input: &'a SignInForm,
    has_sso: bool,
    error: Option<&'a str>,
}

#[derive(Template)]
#[template(path = "welcome.html")]
struct Welcome<'a> {
    is_first: bool,
    name: &'a str,
    error: Option<&'a str>,
}

impl<'a> SignIn<'a> {
    fn new(app: &App, input: &'a SignInForm, error: Option<&'a str>) -> Self {
        Self { input, has_sso: app.config.sso.is_some(), error }
    }
}

impl<'a> Welcome<'a> {
    fn new(invitation: &'a Invitation, first_name: &'a str, error: Option<&'a str>) -> Self {
        match invitation {
            Invitation::FirstAccount => Self { is_first: true, name: first_name, error },
            Invitation::Person(person) => Self { is_first: false, name: &person.name, error },
        }
    }
}

async fn form(State(app): State<App>, Query(input): Query<SignInForm>) -> Page {
    render(&SignIn::new(&app, &input, None))
}

async fn sign_in(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Form(input): Form<SignInForm>,
) -> Page {
    let session = async {
        app.throttle.attempt(peer, &input.name)?;
        let lifetime = app.session_length();
        Ok::<_, Problem>(app.people.sign_in(&input.name, &input.password, lifetime).await?)
    };
    match session.await {
        Ok(session) => Ok(app.redirect_signed_in(session, &input.next)),
        Err(problem) => problem.on(&SignIn::new(&app, &input, Some(&problem.detail))),
    }
}

async fn sign_out(State(app): State<App>, user: SignedIn<Member>, jar: CookieJar) -> Page {
    if let Some(session) = jar.get(&app.cookie_name(SESSION)) {
        app.people.sign_out(&user.person.name, session.value()).await?;
    }
    let forgotten = app.cookie(SESSION, String::new(), Duration::ZERO);
    Ok((forgotten, Redirect::to("/sign-in")).into_response())
}

/// Viewing does not use up the link, since chat programs fetch the links that are pasted into them.
async fn welcome(State(app): State<App>, Path(link): Path<String>) -> Page {
    render(&Welcome::new(&app.people.invitation(&link).await?, "admin", None))
}

async fn accept(
    State(app): State<App>,
    Path(link): Path<String>,
    Form(input): Form<SignInForm>,
) -> Page {
    let invitation = app.people.invitation(&link).await?;
    match app.people.accept(&link, &input.name, &input.password, app.session_length()).await {
        Ok(session) => Ok(app.redirect_signed_in(session, "/")),
        Err(error) => {
            let problem = Problem::from(error);
            problem.on(&Welcome::new(&invitation, &input.name, Some(&problem.detail)))
        }
    }
}
