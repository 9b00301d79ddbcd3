//! Message heads: where one ends, and which of its fields are for this hop alone.

use bytes::BytesMut;
use http::header::{
    AsHeaderName, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::wire::Wire;
use crate::base::config::Size;
use crate::model::{Code, Refusal};

static HOP_BY_HOP: [HeaderName; 9] = [
    CONNECTION,
    PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    HeaderName::from_static("http2-settings"),
];

/// Reads an HTTP/1 head and not a byte more. `None` if the stream ends first.
pub async fn read_head(wire: &Wire, most: Size) -> Result<Option<BytesMut>, Refusal> {
    let mut head = BytesMut::new();
    loop {
        let mut more = wire.receive().await;
        if more.is_empty() {
            return Ok(None);
        }
        if head.is_empty() {
            more = more.slice_ref(more.trim_ascii_start());
            if more.first().is_some_and(|first| !first.is_ascii_alphabetic()) {
                let reason = "This is not HTTP. Check http:// against https:// in the address.";
                return Err(Refusal::new(Code::BadRequest, reason));
            }
        }
        let before = head.len();
        let from = before.saturating_sub(2);
        head.extend_from_slice(&more);
        let end = blank_line_end(head.get(from..).unwrap_or_default()).map(|end| from + end);
        if end.unwrap_or(head.len()) > most.0 {
            let reason = format!("The headers are over {most} (limits.header_bytes).");
            return Err(Refusal::new(Code::HeadersTooLarge, reason));
        }
        if let Some(end) = end {
            wire.unread(more.slice(end - before..));
            head.truncate(end);
            return Ok(Some(head));
        }
    }
}

fn blank_line_end(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b'\n', bytes).find_map(|at| match bytes.get(at + 1..)? {
        [b'\n', ..] => Some(at + 2),
        [b'\r', b'\n', ..] => Some(at + 3),
        _ => None,
    })
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if !headers.keys().any(|name| HOP_BY_HOP.contains(name)) {
        return;
    }
    let listed: Vec<_> =
        items(headers, CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok()).collect();
    for name in listed.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
}

pub fn add_websocket_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// The members of a comma-separated field.
pub fn items(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

pub fn lists(headers: &HeaderMap, name: impl AsHeaderName, item: &str) -> bool {
    items(headers, name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
}

pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Whether the body has a transfer coding that would be lost with its framing.
pub fn has_odd_transfer_coding(headers: &HeaderMap) -> bool {
    let mut codings = items(headers, TRANSFER_ENCODING);
    codings.next().is_some_and(|first| !first.eq_ignore_ascii_case(b"chunked"))
        || codings.next().is_some()
}

pub fn type_starts_with(headers: &HeaderMap, prefix: &str) -> bool {
    let start = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(..prefix.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// gRPC-Web is not: it needs neither HTTP/2 nor trailers.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    type_starts_with(headers, "application/grpc") && !type_starts_with(headers, "application/grpc-")
}
