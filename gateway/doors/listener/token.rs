//! The ways in which an agent presents its token.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderName};

use crate::net::pingora::Downstream;

/// Where clients of routes and MCP put it: the usual places, then those of SDKs' API keys.
static PLACES: [HeaderName; 5] = [
    PROXY_AUTHORIZATION,
    AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];

/// The token of a request to the proxy. Its other headers are the upstream's business.
pub fn for_proxy(headers: &HeaderMap) -> Option<Cow<'_, str>> {
    read(headers.get(PROXY_AUTHORIZATION)?.to_str().ok()?)
}

/// The token of a request to the gateway itself. An SDK may fill other places with dummies.
pub fn for_gateway(headers: &HeaderMap) -> Option<Cow<'_, str>> {
    let found = || PLACES.iter().filter_map(|place| read(headers.get(place)?.to_str().ok()?));
    found().find(|token| token.starts_with("eyJ")).or_else(|| found().next())
}

/// Removes each header that presents this token.
pub fn remove(request: &mut Downstream, token: &str) {
    for place in &PLACES {
        let values = request.headers().get_all(place);
        if values.iter().any(|value| value.to_str().ok().and_then(read).as_deref() == Some(token)) {
            request.remove_header(place);
        }
    }
}

fn read(value: &str) -> Option<Cow<'_, str>> {
    let token: Cow<str> = match value.trim().split_once(' ') {
        Some((scheme, encoded)) if scheme.eq_ignore_ascii_case("basic") => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
            let (user, password) = pair.split_once(':').unwrap_or((&pair, ""));
            if password.is_empty() { user } else { password }.to_owned().into()
        }
        Some((_, token)) => token.trim().into(),
        None => value.trim().into(),
    };
    Some(token).filter(|token| !token.is_empty())
}
