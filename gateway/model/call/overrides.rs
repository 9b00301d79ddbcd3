//! Bodies and queries that ask a framework to treat a request as another method.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::Regex;
use serde_json::value::RawValue;

use crate::base::config::Size;
use crate::model::HttpCall;
use crate::net::headers::type_starts_with;
use crate::policy;

#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static PART: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?im-u)^content-disposition:[^\n]*;\s*name\s*=\s*["']?[_.]method["';\s]"#)
        .expect("a valid pattern")
});

/// Whether a form or a JSON object has a `_method` field. `most` bounds its decoding.
pub fn in_body(call: &HttpCall, most: Size) -> bool {
    let kind = call.headers.get(http::header::CONTENT_TYPE);
    let is_json = kind.is_some_and(|kind| {
        kind.as_bytes().windows(4).any(|word| word.eq_ignore_ascii_case(b"json"))
    });
    let claims: fn(&[u8]) -> bool = if type_starts_with(&call.headers, "multipart/form-data") {
        |body| PART.is_match(body)
    } else if type_starts_with(&call.headers, "application/x-www-form-urlencoded") {
        in_form
    } else if is_json {
        in_json
    } else {
        return false;
    };
    policy::decoded_body(call, most.0).is_ok_and(|body| claims(&body))
}

pub fn in_form(form: &[u8]) -> bool {
    // PHP reads `.` in a field's name as `_`.
    form_urlencoded::parse(form).any(|(name, _)| {
        name.strip_prefix(['_', '.']).is_some_and(|rest| rest.eq_ignore_ascii_case("method"))
    })
}

fn in_json(body: &[u8]) -> bool {
    // Most bodies cannot spell the name, and need no parsing.
    [&b"\"_method\""[..], b"\\u00"].iter().any(|hint| memmem::find(body, hint).is_some())
        && serde_json::from_slice::<BTreeMap<String, &RawValue>>(body)
            .is_ok_and(|fields| fields.contains_key("_method"))
}
