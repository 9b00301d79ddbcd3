//! Reads an HTTP request into the one [`HttpCall`] that everything else sees.

use std::time::Duration;

use http::header::{
    CONTENT_ENCODING, COOKIE, EXPECT, HOST, SEC_WEBSOCKET_EXTENSIONS, TRAILER, TRANSFER_ENCODING,
    UPGRADE,
};
use http::request::Parts;
use http::{HeaderValue, Method, Version};
use memchr::memmem;
use tokio::time::{Instant, timeout_at};

use crate::base::config::Size;
use crate::model::call::aws;

use super::Destination;
use crate::model::call::git::is_push_path;
use crate::model::memory::Reservation;
use crate::model::{Body, Code, HttpCall, Path, Payload, Refusal};
use crate::net::headers::{content_length, is_grpc, lists, remove_hop_by_hop};
use crate::net::pingora::Downstream;

/// Headers by which frameworks let a request claim another path.
const OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];

/// How much of a body is read before judging whether to read on.
const STEP: usize = 64 << 10;
/// A body of unknown length that takes longer over a step may be waiting for the answer.
const STEP_TIME: Duration = Duration::from_secs(2);
const GRPC_STEP_TIME: Duration = Duration::from_millis(50);

/// The call, with its body still unread.
pub fn call(request: &Parts, to: &Destination) -> Result<HttpCall, Refusal> {
    let Destination { origin, route, target } = to;
    let (path, query) =
        target.split_once('?').map_or((*target, None), |(path, query)| (path, Some(query)));
    // To S3, a `.` segment is part of the key, so it cannot be dropped.
    let is_for_s3 = request.headers.contains_key(aws::CONTENT_HASH);
    let path = if is_for_s3 { path.parse() } else { Path::of_request(path) }
        .map_err(|error| malformed(format!("The URL is refused: {error}.")))?;
    let mut headers = request.headers.clone();
    let websocket = request.version == Version::HTTP_11 && lists(&headers, UPGRADE, "websocket");
    let has_body = headers.contains_key(TRANSFER_ENCODING) || content_length(&headers) > Some(0);
    if websocket && (request.method != Method::GET || has_body) {
        return Err(malformed("A WebSocket starts with a GET that has no body."));
    }
    // CGI and its heirs read `_` in a header's name as `-`.
    let is_override =
        |name: &str| name.starts_with('x') && OVERRIDES.contains(&&*name.replace('_', "-"));
    if let Some(name) = headers.keys().find(|name| is_override(name.as_str())) {
        let reason = format!("Overriding the path, as {name} does, hides what a request means.");
        return Err(malformed(reason));
    }
    remove_hop_by_hop(&mut headers);
    for name in [HOST, EXPECT, TRAILER] {
        headers.remove(name);
    }
    // Compressed frames could be neither scanned nor masked.
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    // HTTP/2 splits cookies, which HTTP/1 servers expect on one line.
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::try_from(cookies.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
    Ok(HttpCall {
        method: request.method.clone(),
        scheme: origin.scheme,
        host: origin.host.clone(),
        port: origin.port,
        path,
        query: query.map(str::to_owned),
        headers,
        body: Body::empty(),
        route: route.map(str::to_owned),
        websocket,
        repositories: Default::default(),
        reading: Default::default(),
        redacted: Default::default(),
        message: false,
        api: None,
        findings: Default::default(),
    })
}

pub fn is_git(call: &HttpCall) -> bool {
    is_push_path(call) || call.path.raw().ends_with("/info/refs")
}

/// Reads what should be seen before the decision: all of a body that may be text and is no
/// larger than `most`, and otherwise its start.
pub async fn first_bytes(
    agent: &mut Downstream,
    call: &HttpCall,
    memory: &mut Reservation,
    most: Size,
) -> Result<Body, Refusal> {
    let length = content_length(agent.headers());
    let step_time = if is_grpc(&call.headers) { GRPC_STEP_TIME } else { STEP_TIME };
    let mut body = Vec::new();
    let mut next_step = STEP;
    let mut deadline = length.is_none().then(|| Instant::now() + step_time);
    agent.invite_body().await;
    loop {
        let more = agent.read_more(memory, &mut body);
        let more = match deadline {
            Some(deadline) => timeout_at(deadline, more).await,
            None => Ok(more.await),
        };
        let Ok(more) = more else { break };
        if !more? {
            return Ok(Body::Whole(Payload(body.into())));
        } else if length == Some(body.len() as u64) {
            continue;
        }
        if body.len() > most.0 {
            break;
        }
        if body.len() >= next_step {
            let is_large = length.is_some_and(|length| length > most.0 as u64);
            let start = body.get(..STEP).unwrap_or(&body);
            let is_binary = || !call.headers.contains_key(CONTENT_ENCODING) && start.contains(&0);
            let enough = match is_push_path(call) {
                // The ref updates end where the pack begins.
                true => memmem::find(&body, b"0000PACK").is_some(),
                false => is_large || is_binary() || is_large_s3_upload(call),
            };
            if enough {
                break;
            }
            next_step = body.len() + STEP;
            deadline = deadline.map(|_| Instant::now() + step_time);
        }
    }
    Ok(Body::Streamed(Payload(body.into())))
}

/// SDKs send ten parts of 8 MiB at once, and state each one's length in a header of their own.
fn is_large_s3_upload(call: &HttpCall) -> bool {
    const LARGE: u64 = 1 << 20;
    let stated = call.headers.get("x-amz-decoded-content-length");
    let length =
        stated.and_then(|it| it.to_str().ok()?.parse().ok()).or(content_length(&call.headers));
    call.method == Method::PUT
        && call.headers.contains_key(aws::CONTENT_HASH)
        && length > Some(LARGE)
}

pub fn malformed(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::BadRequest, reason)
}
