//! The operation of a request to any service but S3.

use std::sync::LazyLock;

use http::Method;

use super::in_two_ways;
use crate::model::HttpCall;
use crate::model::call::{Format, MAX_DECODED};

/// The service, the method, the path and the operation.
static REST: LazyLock<Vec<[&str; 4]>> = LazyLock::new(|| {
    let lines = include_str!("rest.txt").lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| Vec::from_iter(line.split_whitespace()).try_into().ok()).collect()
});

/// Empty if it is unknown.
pub(super) fn read(call: &HttpCall, service: &str) -> Result<String, String> {
    let path = call.path.raw();
    let in_cbor_path = match Vec::from_iter(path.split('/'))[..] {
        ["", "service", _, "operation", name] => Some(name),
        _ => None,
    };
    let mut names = names_in_parameters(call)?;
    names.extend(in_cbor_path.map(|name| ("its path", name.into())));
    let (place, name) = match names.as_slice() {
        [] => return Ok(by_path(call, service).unwrap_or_default().into()),
        [one] => one,
        [(one, _), (other, _), ..] => return Err(in_two_ways(one, other)),
    };
    // A REST service goes by the method and the path alone. Older clients of SQS post to the queue.
    let has_plain_path = path == "/" || in_cbor_path.is_some() || service == "sqs";
    let is_rest = REST.iter().any(|[own, ..]| *own == service);
    if is_rest || !has_plain_path || ![Method::GET, Method::POST].contains(&call.method) {
        return Err(in_two_ways("its method and path", place));
    }
    let is_name = name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.len() <= 128
        && name.bytes().all(|c| c.is_ascii_alphanumeric());
    is_name.then(|| name.clone()).ok_or(format!("{place} is not the name of an operation."))
}

/// Each with the place that gives it.
fn names_in_parameters(call: &HttpCall) -> Result<Vec<(&'static str, String)>, String> {
    let query = call.query.as_deref().unwrap_or_default().as_bytes();
    let mut names = Vec::from_iter(actions(query).map(|name| ("Action in the query", name)));
    if call.content_type().mentions("urlencoded") || call.content_type().is_missing() {
        let reading = call.read_body(MAX_DECODED);
        let body = reading.whole(MAX_DECODED).map_err(|why| format!("The body {why}."))?;
        let is_form = call.content_type().format() == Some(Format::Form);
        // Without the type, a server may not look there.
        names.extend(
            actions(body)
                .map(|name| ("Action in the body", if is_form { name } else { String::new() })),
        );
    }
    for target in call.headers.get_all("x-amz-target") {
        if !call.content_type().mentions("application/x-amz-") && names.is_empty() {
            return Err("X-Amz-Target needs the Content-Type of AWS's JSON protocol.".into());
        }
        let name = target.to_str().ok().and_then(|it| it.rsplit('.').next());
        names.push(("X-Amz-Target", name.unwrap_or_default().into()));
    }
    Ok(names)
}

/// The first two. Any other spelling that a server might take counts, as a name that is not valid.
fn actions(form: &[u8]) -> impl Iterator<Item = String> {
    let pairs = form.split(|byte| *byte == b';').flat_map(form_urlencoded::parse);
    let named =
        pairs.filter(|(name, _)| name == "Operation" || name.trim().eq_ignore_ascii_case("action"));
    named.take(2).map(|(name, value)| match name == "Action" && !form.contains(&b';') {
        true => value.into(),
        false => String::new(),
    })
}

fn by_path(call: &HttpCall, service: &str) -> Option<&'static str> {
    let path = call.path.raw();
    let segments = || path.strip_suffix('/').unwrap_or(path).split('/');
    let fits = |pattern: &str| {
        pattern.split('/').count() == segments().count()
            && pattern
                .split('/')
                .zip(segments())
                .all(|(it, own)| it == own || it == "*" && !own.is_empty())
    };
    let mut rows =
        REST.iter().filter(|[own, method, ..]| *own == service && call.method == *method);
    rows.find(|[_, _, pattern, _]| fits(pattern)).map(|[.., name]| *name)
}
