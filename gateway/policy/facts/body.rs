//! Request bodies as rules read them. An error completes "the body …".

use super::form;
use super::node::Node;
use crate::base::json::{self, Document};
use crate::model::HttpCall;
use crate::model::call::overrides::is_readable;
use crate::model::call::{Format, Reading};
use crate::policy::snapshot::Settings;

pub fn parse<'a>(
    call: &HttpCall,
    reading: &'a Reading,
    settings: &Settings,
) -> Result<Node<'a>, String> {
    let body = reading.whole(settings.body);
    if call.body.is_empty() || body.is_ok_and(|body| body.is_empty()) {
        return Ok(Node::Json(json::Value::EMPTY_OBJECT));
    }
    let body = body.map_err(|fault| fault.to_string())?;
    match call.content_type().format().ok_or("has no single Content-Type with UTF-8 text")? {
        Format::Json => within_depth(reading.json().map_err(ToString::to_string)?, settings),
        Format::Form => parse_form(body),
        _ => Err("is neither JSON nor a URL-encoded form, by its Content-Type".into()),
    }
}

fn parse_form(body: &[u8]) -> Result<Node<'_>, String> {
    let text = str::from_utf8(body).map_err(|_| "is not UTF-8")?;
    // A lenient JSON parser takes more than a strict one, so the first character decides.
    if text.trim_start_matches('\u{feff}').trim_start().starts_with(['{', '[']) {
        return Err(
            "is sent as a form but looks like JSON (set Content-Type: application/json)".into()
        );
    }
    form::parse(body).map(Node::Form).map_err(|_| "has too many parameters".into())
}

pub fn is_multipart(call: &HttpCall) -> bool {
    call.content_type().mentions("multipart/form-data")
}

/// The fields that a lenient server finds in a form of either kind.
pub fn form_fields<'a>(
    call: &HttpCall,
    reading: &'a Reading,
    settings: &Settings,
) -> Result<Node<'a>, String> {
    if !is_readable(call, reading, settings.body) {
        return Err("cannot be decoded".into());
    }
    let pairs = match call.content_type().format() {
        Some(Format::Multipart { boundary }) => form::parse_multipart(reading.bytes(), &boundary),
        _ if is_multipart(call) => None,
        _ => Some(form::parse(reading.bytes()).map_err(|_| "has too many parameters")?),
    };
    pairs.map(Node::Form).ok_or("has parts that servers would read differently".into())
}

pub fn within_depth<'a>(
    json: &'a Document<impl AsRef<[u8]>>,
    settings: &Settings,
) -> Result<Node<'a>, String> {
    if json.depth() > settings.json_depth as usize {
        return Err(format!("is over {} levels deep (limits.json_depth)", settings.json_depth));
    }
    Ok(Node::Json(json.root()))
}
