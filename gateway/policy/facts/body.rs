//! Request bodies as the upstream will read them.

use std::borrow::Cow;
use std::io::Read;

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use mime::Mime;

use super::node::Node;
use super::{form, json};
use crate::model::HttpCall;
use crate::policy::snapshot::Settings;

/// Undoes `Content-Encoding`, up to `most` bytes. An error, here and below, completes "the body …".
pub fn decode(call: &HttpCall, most: usize) -> Result<Cow<'_, [u8]>, String> {
    decoded(&call.headers, call.body.bytes(), most)
}

/// The same for any message.
pub fn decoded<'a>(
    headers: &HeaderMap,
    mut sent: &'a [u8],
    most: usize,
) -> Result<Cow<'a, [u8]>, String> {
    let codings = headers.get_all(CONTENT_ENCODING).into_iter();
    let codings: Vec<_> = codings
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(|coding| coding.trim_ascii().to_ascii_lowercase())
        .filter(|coding| !coding.is_empty() && coding != b"identity")
        .collect();
    let decoder: Box<dyn Read> = match codings.as_slice() {
        _ if sent.is_empty() => return Ok(sent.into()),
        [] => return Ok(sent.into()),
        [one] if one == b"gzip" || one == b"x-gzip" => {
            Box::new(flate2::bufread::GzDecoder::new(&mut sent))
        }
        [one] if one == b"deflate" => Box::new(flate2::bufread::ZlibDecoder::new(&mut sent)),
        [one] if one == b"br" => Box::new(brotli::Decompressor::new(&mut sent, 4096)),
        [one] if one == b"zstd" => {
            let decoder =
                zstd::Decoder::with_buffer(&mut sent).map_err(|error| error.to_string())?;
            Box::new(decoder.single_frame())
        }
        _ => {
            return Err(
                "has a Content-Encoding other than one of gzip, deflate, br and zstd".into()
            );
        }
    };
    let mut decoded = Vec::new();
    let read = decoder.take((most as u64).saturating_add(1)).read_to_end(&mut decoded);
    if decoded.len() > most {
        return Err(format!("is over {most} bytes once decoded (limits.body)"));
    }
    // Servers disagree on whether a second compressed stream belongs to the body.
    if read.is_err() || !sent.is_empty() {
        return Err("does not fit its Content-Encoding".into());
    }
    Ok(decoded.into())
}

/// The body's type, if it is stated once and its text is UTF-8.
pub fn media_type(call: &HttpCall) -> Option<Mime> {
    let mut values = call.headers.get_all(CONTENT_TYPE).into_iter();
    let media: Mime = values.next()?.to_str().ok()?.parse().ok()?;
    let is_utf8 = media.params().filter(|(name, _)| *name == mime::CHARSET).all(|(_, charset)| {
        ["utf-8", "utf8", "us-ascii"].iter().any(|ok| charset.as_str().eq_ignore_ascii_case(ok))
    });
    (is_utf8 && values.next().is_none()).then_some(media)
}

pub fn parse<'a>(call: &HttpCall, body: &'a [u8], settings: &Settings) -> Result<Node<'a>, String> {
    if body.is_empty() {
        return Ok(Node::Json("{}"));
    }
    let media = media_type(call).ok_or("has no single Content-Type with UTF-8 text")?;
    let text = str::from_utf8(body).map_err(|_| "is not UTF-8")?;
    let as_json = || json::checked(text.trim_start_matches('\u{feff}'));
    if media.subtype() == mime::JSON || media.suffix() == Some(mime::JSON) {
        let json = as_json().map_err(|error| format!("is not valid JSON ({error})"))?;
        return within_depth(json, settings);
    }
    if media.subtype() != mime::WWW_FORM_URLENCODED {
        return Err("is neither JSON nor a URL-encoded form, by its Content-Type".into());
    }
    // A lenient JSON parser takes more than a strict one, so the first character decides.
    if text.trim_start_matches('\u{feff}').trim_start().starts_with(['{', '[']) {
        return Err(
            "is sent as a form but looks like JSON (set Content-Type: application/json)".into()
        );
    }
    form::parse(body).map(Node::Form).map_err(|_| "has too many parameters".into())
}

pub fn within_depth<'a>(json: &'a str, settings: &Settings) -> Result<Node<'a>, String> {
    match json::is_deeper_than(json, settings.json_depth) {
        true => Err(format!("is over {} levels deep (limits.json_depth)", settings.json_depth)),
        false => Ok(Node::Json(json)),
    }
}
