//! What pages share: the layout around them, and the page that says what went wrong.

use askama::Template;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::response::{AppendHeaders, Html, IntoResponse, Response};

use super::notice::Notice;
use super::show;
use crate::accounts::AccountError;
use crate::approval::VoteError;
use crate::approval::grants::RevokeError;
use crate::freeze::FreezeError;
use crate::present::hold::Tone;
use crate::store;

pub type Page = Result<Response, Problem>;

/// What `layout.html` shows around a page.
pub struct Layout {
    pub title: String,
    pub name: String,
    pub tabs: Vec<Tab>,
    /// What is frozen, in a few words.
    pub frozen: Option<String>,
    pub load_error: Option<String>,
    pub notice: Option<Notice>,
}

pub struct Tab {
    pub label: &'static str,
    pub path: &'static str,
    pub is_current: bool,
}

/// A request that failed. The guard turns it into a page or into JSON.
#[derive(Debug, Clone, Template)]
#[template(path = "problem.html")]
pub struct Problem {
    pub status: StatusCode,
    pub detail: String,
}

/// A link or a token, shown this once.
#[derive(Template)]
#[template(path = "secret.html")]
pub struct Secret {
    pub layout: Layout,
    pub advice: &'static str,
    pub secret: String,
    pub back: &'static str,
}

pub fn render(page: &impl Template) -> Page {
    let html = page.render().map_err(|error| miette::miette!("cannot render a page: {error}"))?;
    Ok(Html(html).into_response())
}

impl Layout {
    /// For a form that is shown again, to be corrected.
    pub fn with_problem(self, problem: Option<&Problem>) -> Self {
        let notice =
            problem.map(|problem| Notice { tone: Tone::Bad, text: problem.detail.clone() });
        Self { notice: notice.or(self.notice), ..self }
    }
}

/// A page, under the status of the problem that it shows.
pub fn render_with(problem: Option<&Problem>, page: &impl Template) -> Page {
    problem.map_or_else(|| render(page), |problem| problem.on(page))
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into() }
    }

    pub fn bad_request(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, detail)
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    /// Shows a page that has this problem written on it, such as a form to correct.
    pub fn on(&self, page: &impl Template) -> Page {
        Ok((self.status, render(page)?).into_response())
    }

    fn title(&self) -> &'static str {
        match self.status.as_u16() {
            401 | 403 => "Not allowed",
            404 => "Not found",
            409 => "Too late",
            410 => "Gone",
            429 => "Too many attempts",
            500.. => "Something failed",
            _ => "That did not work",
        }
    }

    pub(super) fn page(&self) -> Response {
        self.on(self).unwrap_or_else(|_| self.status.into_response())
    }

    pub(super) fn json(&self) -> Response {
        let body = serde_json::json!({
            "title": self.status.canonical_reason(),
            "status": self.status.as_u16(),
            "detail": self.detail,
        });
        let challenge = (self.status == 401).then_some((WWW_AUTHENTICATE, "Bearer"));
        let kind = [(CONTENT_TYPE, "application/problem+json")];
        (self.status, kind, AppendHeaders(challenge), body.to_string()).into_response()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

impl From<store::Error> for Problem {
    fn from(error: store::Error) -> Self {
        if matches!(error, store::Error::Overtaken) {
            return Self::new(StatusCode::CONFLICT, show::sentence(&error));
        }
        tracing::warn!("a console request failed: {error}");
        let advice = "The store did not answer. Reload in a moment to see how things stand.";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, advice)
    }
}

/// A value in an address or a form that cannot be read.
pub fn bad_value(why: String) -> Problem {
    Problem::bad_request(show::sentence(&why))
}

impl From<miette::Report> for Problem {
    fn from(error: miette::Report) -> Self {
        tracing::warn!("a console request failed: {error:#}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, show::sentence(&error))
    }
}

impl From<VoteError> for Problem {
    fn from(error: VoteError) -> Self {
        let status = match error {
            VoteError::Store(error) => return error.into(),
            VoteError::NoSuchHold => StatusCode::NOT_FOUND,
            VoteError::Outsider(_) | VoteError::OwnAgent => StatusCode::FORBIDDEN,
            VoteError::ReasonTooLong | VoteError::NoGrant(_) => StatusCode::BAD_REQUEST,
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, show::sentence(&error))
    }
}

impl From<RevokeError> for Problem {
    fn from(error: RevokeError) -> Self {
        match error {
            RevokeError::Store(error) => error.into(),
            RevokeError::NoSuchGrant => Self::not_found(show::sentence(&error)),
        }
    }
}

impl From<FreezeError> for Problem {
    fn from(error: FreezeError) -> Self {
        match error {
            FreezeError::Store(error) => error.into(),
            FreezeError::BadName => Self::bad_request(show::sentence(&error)),
            FreezeError::NotFrozen(_) => Self::not_found(show::sentence(&error)),
        }
    }
}

impl From<AccountError> for Problem {
    fn from(error: AccountError) -> Self {
        let status = match error {
            AccountError::Store(error) => return error.into(),
            AccountError::Invalid(_) => StatusCode::BAD_REQUEST,
            AccountError::Conflict => StatusCode::CONFLICT,
            AccountError::NoSuchAccount => StatusCode::NOT_FOUND,
            AccountError::WrongPassword => StatusCode::FORBIDDEN,
            AccountError::DeadLink => {
                let advice = "This link has been used or has expired. Ask an admin for a new one, \
                              or run `tollhouse users link NAME` on the gateway's host.";
                return Self::new(StatusCode::GONE, advice);
            }
        };
        Self::new(status, show::sentence(&error))
    }
}
