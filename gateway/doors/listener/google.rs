//! Google's SDKs fetch a token before any call. This gives them a placeholder, as a metadata server would.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::json;

use crate::net::pingora::Downstream;

const FLAVOR: HeaderName = HeaderName::from_static("metadata-flavor");
const GOOGLE: HeaderValue = HeaderValue::from_static("Google");

pub(super) fn is_for_metadata(agent: &Downstream) -> bool {
    agent.headers().get(FLAVOR) == Some(&GOOGLE)
}

pub(super) async fn serve_metadata(agent: &mut Downstream, target: &str) {
    let path = target.split('?').next().unwrap_or_default().trim_end_matches('/');
    let below = path.strip_prefix("/computeMetadata/v1/").unwrap_or(path);
    let body = match Vec::from_iter(below.split('/'))[..] {
        [""] | ["", "computeMetadata", "v1"] | ["instance"] => Some(json!({})),
        ["instance", "service-accounts", _] => Some(json!({ "email": "default", "scopes": [] })),
        ["instance", "service-accounts", _, "token"] => Some(
            json!({ "access_token": "placeholder", "expires_in": 3600, "token_type": "Bearer" }),
        ),
        _ => None,
    };
    let status = if body.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let headers = HeaderMap::from_iter([
        (FLAVOR, GOOGLE),
        (CONTENT_TYPE, HeaderValue::from_static("application/json")),
    ]);
    agent.reply(status, headers, body.map(|it| it.to_string()).unwrap_or_default().into()).await;
}
