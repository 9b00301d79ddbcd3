//! What a body's `Content-Type` says about how to search it.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::holdback::Framing;

/// Whether a body may be text, going by its `Content-Type` or the lack of one.
pub fn is_text(headers: &HeaderMap) -> bool {
    const MARKS: [&str; 7] = ["text/", "json", "xml", "form", "yaml", "graphql", "javascript"];
    let Some(kind) = media_type(headers) else { return true };
    !kind.starts_with("application/grpc") && MARKS.iter().any(|mark| kind.contains(mark))
}

pub fn framing(headers: &HeaderMap) -> Framing {
    let kind = media_type(headers).unwrap_or_default();
    match kind.split('+').next() {
        Some("application/grpc" | "application/grpc-web" | "application/connect") => Framing::Grpc,
        _ => Framing::Lines,
    }
}

/// In lower case, without parameters.
fn media_type(headers: &HeaderMap) -> Option<String> {
    let value = String::from_utf8_lossy(headers.get(CONTENT_TYPE)?.as_bytes());
    Some(value.split(';').next()?.trim().to_ascii_lowercase())
}
