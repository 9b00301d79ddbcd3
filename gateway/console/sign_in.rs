//! Signing in with a password or a one-time link, and signing out.

use std::net::SocketAddr;
use std::time::Duration;

use askama::Template;
use axum::extract::{ConnectInfo, Path, Query, State};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use axum_extra::extract::CookieJar;

use serde::Deserialize;

use super::App;
use super::page::{Page, Problem, render};
use super::session::Member;
use super::session::{SESSION, SignedIn};
use super::throttle::Browser;
use crate::accounts::{Invitation, MIN_PASSWORD_LENGTH};

const BROWSER: &str = "tollhouse-browser";
const BROWSER_LIFETIME: Duration = Duration::from_hours(365 * 24);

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
    /// The provider would otherwise send the same account again.
    was_sso_refused: bool,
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
        Self { input, has_sso: app.config.sso.is_some(), was_sso_refused: false, error }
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

/// The form again, for someone whom single sign-on did not let in.
pub(super) fn sso_refused(app: &App, next: String, problem: &Problem) -> Page {
    let input = SignInForm { next, ..SignInForm::default() };
    problem.on(&SignIn { was_sso_refused: true, ..SignIn::new(app, &input, Some(&problem.detail)) })
}

async fn form(State(app): State<App>, Query(input): Query<SignInForm>) -> Page {
    render(&SignIn::new(&app, &input, None))
}

async fn is_known_browser(app: &App, jar: &CookieJar, name: &str) -> bool {
    let Some(shown) = jar.get(&app.cookie_name(BROWSER)) else { return false };
    let mark = app.people.browser_mark(name).await;
    mark.is_some_and(|mark| {
        verify_slices_are_equal(shown.value().as_bytes(), mark.as_bytes()).is_ok()
    })
}

async fn sign_in(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    jar: CookieJar,
    Form(input): Form<SignInForm>,
) -> Page {
    let is_known = is_known_browser(&app, &jar, &input.name).await;
    let session = async {
        app.throttle.attempt(
            peer,
            &input.name,
            if is_known { Browser::Known } else { Browser::Unknown },
        )?;
        let lifetime = app.session_length();
        Ok::<_, Problem>(app.people.sign_in(&input.name, &input.password, lifetime).await?)
    };
    match session.await {
        Ok(session) => {
            app.throttle.succeeded(&input.name);
            let mark = app.people.browser_mark(&input.name).await.unwrap_or_default();
            let mark = app.cookie(BROWSER, mark, BROWSER_LIFETIME);
            Ok((mark, app.redirect_signed_in(session, &input.next)).into_response())
        }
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
