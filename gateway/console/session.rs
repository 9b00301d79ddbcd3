//! Authentication. A handler that takes a [`SignedIn`] runs only for a person with that role.

use std::marker::PhantomData;

use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum_extra::extract::CookieJar;
use axum_extra::extract::cookie::{Cookie, SameSite};

use super::page::{Layout, Problem, Tab};
use super::{App, Shared, guard, notice, show};
use crate::model::{CredentialKind, Person, Role, Scope};

pub const SESSION: &str = "tollhouse";

const TABS: [(&str, &str, &[Role]); 9] = [
    ("Queue", "/", Staff::ROLES),
    ("Grants", "/grants", Staff::ROLES),
    ("Overview", "/overview", Staff::ROLES),
    ("Agents", "/agents", Staff::ROLES),
    ("Runs", "/runs", Staff::ROLES),
    ("Audit", "/audit", Auditor::ROLES),
    ("Freezes", "/freezes", Staff::ROLES),
    ("Connections", "/connections", Member::ROLES),
    ("People", "/people", Admin::ROLES),
];

pub trait Requirement {
    /// Any one of them will do.
    const ROLES: &[Role];
}

/// Anyone with an account.
pub struct Member;
/// Those who oversee agents.
pub struct Staff;
pub struct Auditor;
pub struct Admin;
/// Someone who may freeze.
pub struct Operator;

impl Requirement for Member {
    const ROLES: &[Role] = &Role::ALL;
}

impl Requirement for Staff {
    const ROLES: &[Role] = &[Role::Approver, Role::Auditor, Role::Admin];
}

impl Requirement for Auditor {
    const ROLES: &[Role] = &[Role::Auditor];
}

impl Requirement for Operator {
    const ROLES: &[Role] = &[Role::Approver, Role::Admin];
}

impl Requirement for Admin {
    const ROLES: &[Role] = &[Role::Admin];
}

/// A person with a session or, under `/api/`, with an API token.
pub struct SignedIn<R = Staff> {
    pub person: Person,
    app: App,
    path: String,
    headers: HeaderMap,
    role: PhantomData<fn() -> R>,
}

impl<R: Requirement> FromRequestParts<App> for SignedIn<R> {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let person = person(parts, app).await;
        let person = person.map_err(|error| Problem::from(error).into_response())?;
        let person = person.ok_or_else(|| unauthenticated(parts))?;
        require(&person, R::ROLES).map_err(|problem| match parts.uri.path() {
            "/" if person.has(Role::Member) => Redirect::to("/connections").into_response(),
            _ => problem.into_response(),
        })?;
        let (path, headers) = (parts.uri.path().into(), parts.headers.clone());
        Ok(Self { person, app: app.clone(), path, headers, role: PhantomData })
    }
}

impl<R> SignedIn<R> {
    pub fn is<Other: Requirement>(&self) -> bool {
        require(&self.person, Other::ROLES).is_ok()
    }

    pub fn layout(&self, title: impl Into<String>) -> Layout {
        let here = match &self.path {
            path if path.starts_with("/holds/") => "/",
            path if path.starts_with("/audit/actors/") => "/runs",
            path => path,
        };
        let tabs = TABS.iter().filter(|(.., roles)| require(&self.person, roles).is_ok());
        let has_servers = !self.app.services.sign_ins.is_empty();
        let tabs = tabs.filter(|(_, path, _)| has_servers || *path != "/connections");
        let tabs = tabs.map(|&(label, path, _)| Tab {
            label,
            path,
            is_current: here == path || path != "/" && here.starts_with(path),
        });
        let frozen = match &self.app.services.freezes.scopes()[..] {
            _ if !self.is::<Staff>() => None,
            [] => None,
            scopes if scopes.contains(&Scope::Everything) => Some("Everything is frozen.".into()),
            [scope] => Some(show::sentence(&format_args!("{scope} is frozen"))),
            scopes => Some(format!("{} freezes are in force.", scopes.len())),
        };
        Layout {
            title: title.into(),
            name: self.person.name.clone(),
            tabs: tabs.collect(),
            frozen,
            notice: notice::read(&self.app, &self.headers),
            load_error: self.app.services.rules.load_error().filter(|_| self.is::<Staff>()),
        }
    }
}

/// Whose session or token the request has.
pub async fn person(parts: &Parts, app: &App) -> crate::store::Result<Option<Person>> {
    match credential(parts, app) {
        Some((kind, secret)) => app.people.owner_of(kind, &secret).await,
        None => Ok(None),
    }
}

fn require(person: &Person, any_of: &[Role]) -> Result<(), Problem> {
    if any_of.iter().any(|role| person.has(*role)) {
        return Ok(());
    }
    let roles: Vec<_> = any_of.iter().map(|role| role.as_str()).collect();
    Err(Problem::forbidden(format!("This needs the {} role. Ask an admin.", roles.join(" or "))))
}

fn credential(parts: &Parts, app: &App) -> Option<(CredentialKind, String)> {
    if guard::is_api(parts.uri.path()) {
        let (scheme, token) = parts.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        return scheme
            .eq_ignore_ascii_case("bearer")
            .then(|| (CredentialKind::Token, token.trim().into()));
    }
    let jar = CookieJar::from_headers(&parts.headers);
    Some((CredentialKind::Session, jar.get(&app.cookie_name(SESSION))?.value().into()))
}

fn unauthenticated(parts: &Parts) -> Response {
    if guard::is_api(parts.uri.path()) {
        let advice = "Send a live personal API token as `Authorization: Bearer`. \
                      The console's Account page makes one.";
        return Problem::new(StatusCode::UNAUTHORIZED, advice).into_response();
    }
    if parts.method != Method::GET {
        let advice = "You are signed out, so nothing was done. Sign in and try again.";
        return Problem::forbidden(advice).into_response();
    }
    match parts.uri.path_and_query().map(|target| target.as_str()) {
        None | Some("/") => Redirect::to("/sign-in").into_response(),
        Some(next) => {
            Redirect::to(&format!("/sign-in?next={}", show::in_url(next))).into_response()
        }
    }
}

impl Shared {
    /// The prefix stops a sibling host from planting the cookie.
    pub(super) fn cookie_name(&self, name: &str) -> String {
        if self.is_https() { format!("__Host-{name}") } else { name.into() }
    }

    /// `Lax`, so that a link in a chat message opens signed in.
    pub(super) fn cookie(
        &self,
        name: &str,
        value: String,
        lifetime: std::time::Duration,
    ) -> CookieJar {
        let cookie = Cookie::build((self.cookie_name(name), value))
            .path("/")
            .http_only(true)
            .secure(self.is_https())
            .same_site(SameSite::Lax)
            .max_age(lifetime.try_into().unwrap_or_default());
        CookieJar::new().add(cookie)
    }

    pub(super) fn session_length(&self) -> std::time::Duration {
        self.config.session.0
    }

    /// Sets the session's cookie and goes on to `next`, if that is a page of the console.
    pub(super) fn redirect_signed_in(&self, session: String, next: &str) -> Response {
        let is_ours = next.starts_with('/')
            && !next.starts_with("//")
            && next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
        let cookie = self.cookie(SESSION, session, self.session_length());
        (cookie, Redirect::to(if is_ours { next } else { "/" })).into_response()
    }
}
