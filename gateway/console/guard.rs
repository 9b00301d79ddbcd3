//! Middleware for every page: the check against forged requests, and the safety headers.

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::App;
use super::listener::READ_TIMEOUT;
use super::page::Problem;

const CONTENT_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// Room for a set of policies pasted into a replay.
const MAX_BODY_BYTES: usize = 1 << 20;

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", CONTENT_POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub async fn guard(State(app): State<App>, request: Request, next: Next) -> Response {
    // The API takes no cookie, so a request to it cannot be forged.
    let is_api = is_api(request.uri().path());
    let only_reads = matches!(*request.method(), Method::GET | Method::HEAD);
    let response = if !(is_api || only_reads || is_from_console(request.headers(), &app.url)) {
        let advice = "This form was not sent from the console's own pages, so nothing was done.";
        Problem::forbidden(advice).into_response()
    } else if request.uri().to_string().contains("%00") {
        // PostgreSQL's text cannot hold it, and no name has it.
        Problem::bad_request("The address has a NUL character in it.").into_response()
    } else {
        match buffer_body(request).await {
            Ok(request) => next.run(request).await,
            Err(problem) => problem.into_response(),
        }
    };
    let render = if is_api { Problem::json } else { Problem::page };
    let mut response = with_problem_body(response, render).await;
    let headers = response.headers_mut();
    let strict = app.is_https().then_some(("strict-transport-security", "max-age=31536000"));
    for (name, value) in HEADERS.into_iter().chain(strict) {
        headers.entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

async fn buffer_body(request: Request) -> Result<Request, Problem> {
    let (head, body) = request.into_parts();
    match tokio::time::timeout(READ_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await {
        Ok(Ok(body)) => Ok(Request::from_parts(head, body.into())),
        Ok(Err(_)) => {
            Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "The request is over 1 MiB."))
        }
        Err(_) => Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "The request came too slowly.")),
    }
}

pub fn is_api(path: &str) -> bool {
    path.starts_with("/api/")
}

/// Browsers set both headers themselves, and let no page change them.
fn is_from_console(headers: &HeaderMap, url: &str) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => site == "same-origin",
        // Without TLS, browsers send only `Origin`.
        (None, Some(origin)) => {
            let host = text("host").filter(|_| url.starts_with("http:"));
            origin == url || host.is_some_and(|host| origin == format!("http://{host}"))
        }
        (None, None) => false,
    }
}

/// Gives a problem its body, be it ours or one of axum's own plain refusals.
async fn with_problem_body(mut response: Response, render: fn(&Problem) -> Response) -> Response {
    let status = response.status();
    let kind = response.headers().get(header::CONTENT_TYPE);
    let is_plain = kind.is_none_or(|kind| kind.as_bytes().starts_with(b"text/plain"));
    let problem = match response.extensions_mut().remove::<Problem>() {
        Some(problem) => problem,
        None if status == StatusCode::METHOD_NOT_ALLOWED => {
            Problem::new(status, "This address does not take that method.")
        }
        None if status.is_client_error() && is_plain => {
            let text = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
            Problem::new(status, String::from_utf8_lossy(&text))
        }
        None => return response,
    };
    render(&problem)
}
