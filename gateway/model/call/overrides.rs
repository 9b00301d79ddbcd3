//! Headers, queries and bodies that ask a framework to treat a request as another method.

mod detect;

use bytes::Bytes;
use http::Method;

use super::{Format, HttpCall, Reading};
use crate::base::coding::{Decoder, Encoding, Fault};
use crate::base::form;
use crate::model::{Code, Refusal};
use detect::{Detector, Syntax, is_override_field};

const HEADERS: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// Each is decided on its own, so their number is bounded.
const MAX_OVERRIDES: usize = 4;
const MAX_METHOD_LENGTH: usize = 32;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    /// The methods that the call names, other than its own.
    pub methods: Vec<Method>,
    /// It is a POST whose body could name another, and cannot be read.
    pub may_hide_more: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum BadOverride {
    #[error("The request overrides its method, and its body has not all arrived.")]
    NeedsBody,
    #[error("The request overrides its method with something that is not an HTTP method.")]
    NotAMethod,
    #[error("The request overrides its method more than {MAX_OVERRIDES} times.")]
    TooMany,
    #[error(
        "The request has what some servers take for a `_method` field. If it is only text, \
         state the body's real Content-Type, or percent-encode it."
    )]
    Ambiguous,
    #[error("The request overrides its method to make a query of a form that cannot be read.")]
    UnreadableQuery,
}

/// Decodes the body to at most `limit` bytes.
pub fn read(call: &HttpCall, limit: usize) -> Result<Overrides, BadOverride> {
    // AWS has none, and an object that is uploaded may hold any text.
    if call.aws().is_some() {
        return Ok(Overrides::default());
    }
    let mut values = Vec::new();
    for (_, value) in call.headers.iter().filter(|(name, _)| is_override_header(name.as_str())) {
        let listed = value.as_bytes().split(|byte| *byte == b',');
        values.extend(listed.take(MAX_OVERRIDES + 1).map(<[u8]>::to_vec));
    }
    if let Some(query) = call.query.as_deref().map(str::as_bytes) {
        values.extend(agreed(Syntax::Form.count(query), || Some(form_values(query)))?);
    }
    let body = body_values(call, limit)?;
    let may_hide_more = body.may_hide_more && call.method == Method::POST;
    values.extend(body.values);
    if values.len() > MAX_OVERRIDES {
        return Err(BadOverride::TooMany);
    }
    let mut methods = Vec::new();
    for value in values {
        let method = method(&value).ok_or(BadOverride::NotAMethod)?;
        if method != call.method && !methods.contains(&method) {
            methods.push(method);
        }
    }
    Ok(Overrides { methods, may_hide_more })
}

/// CGI and its heirs read `_` and `.` in a header's name as `-`.
fn is_override_header(name: &str) -> bool {
    let dashed = name.bytes().map(|byte| if matches!(byte, b'_' | b'.') { b'-' } else { byte });
    HEADERS.iter().any(|header| header.len() == name.len() && dashed.clone().eq(header.bytes()))
}

/// Frameworks put the value in capitals.
fn method(value: &[u8]) -> Option<Method> {
    let name = value.trim_ascii();
    let is_plain = name.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-');
    let name = (is_plain && name.len() <= MAX_METHOD_LENGTH).then(|| name.to_ascii_uppercase())?;
    Method::from_bytes(&name).ok().filter(|method| method != Method::CONNECT)
}

/// Whether some server would read the body as a URL-encoded form.
pub fn may_be_form(call: &HttpCall) -> bool {
    let kind = call.content_type();
    // Rack does so with a POST that has no type, and with multipart that has no boundary.
    kind.mentions("urlencoded")
        || (call.method == Method::POST && kind.is_missing())
        || (kind.mentions("multipart/") && !kind.mentions("boundary="))
}

fn syntaxes(call: &HttpCall) -> impl Iterator<Item = Syntax> + use<> {
    let kind = call.content_type();
    let possible = [
        may_be_form(call).then_some(Syntax::Form),
        kind.mentions("multipart/").then_some(Syntax::Multipart),
        kind.mentions("json").then_some(Syntax::Json),
    ];
    possible.into_iter().flatten()
}

/// The override fields of a body.
#[derive(Default)]
struct BodyValues {
    values: Vec<Vec<u8>>,
    may_hide_more: bool,
}

fn body_values(call: &HttpCall, limit: usize) -> Result<BodyValues, BadOverride> {
    let mut found = BodyValues::default();
    for syntax in syntaxes(call).filter(|_| !call.body.is_empty()) {
        let reading = call.read_body(limit);
        // A server that ignores the coding reads the bytes as they were sent.
        if reading.is_decompressed() && syntax.count(call.body.bytes()) > 0 {
            return Err(BadOverride::Ambiguous);
        }
        let count = syntax.count(reading.bytes());
        if !is_readable(call, &reading, limit) {
            if count > 0 {
                return Err(BadOverride::Ambiguous);
            }
            found.may_hide_more = true;
            continue;
        }
        if count > 0 && call.body.is_streamed() {
            return Err(BadOverride::NeedsBody);
        }
        found.values.extend(agreed(count, || parse_values(call, &reading, syntax))?);
    }
    Ok(found)
}

/// Whether the names in the body can be found in its decoded bytes.
pub fn is_readable(call: &HttpCall, reading: &Reading, limit: usize) -> bool {
    let decodes = match reading.whole(limit) {
        Ok(_) => true,
        // An `OverrideWatch` reads the rest.
        Err(Fault::Unfinished | Fault::TooLong(_)) => call.body.is_streamed(),
        Err(_) => false,
    };
    // Parsers know JSON in UTF-16 and UTF-32 by the zeros in its first bytes, whatever its charset.
    let is_wide = call.content_type().mentions("json")
        && reading.bytes().iter().take(4).any(|byte| *byte == 0);
    decodes && !is_wide && call.content_type().extends_ascii()
}

/// What a strict parser finds, if that is as many as the `count` of the most lenient.
fn agreed(
    count: usize,
    parse: impl FnOnce() -> Option<Vec<Vec<u8>>>,
) -> Result<Vec<Vec<u8>>, BadOverride> {
    match count {
        0 => Ok(Vec::new()),
        1..=MAX_OVERRIDES => parse().filter(|all| all.len() == count).ok_or(BadOverride::Ambiguous),
        _ => Err(BadOverride::TooMany),
    }
}

fn parse_values(call: &HttpCall, reading: &Reading, syntax: Syntax) -> Option<Vec<Vec<u8>>> {
    match (syntax, call.content_type().format()) {
        (Syntax::Form, _) => Some(form_values(reading.bytes())),
        (Syntax::Multipart, Some(Format::Multipart { boundary })) => {
            let parts = form::parts(reading.bytes(), &boundary)?;
            let named = parts.iter().filter(|part| part.name.is_some_and(is_override_field));
            Some(named.map(|part| part.content.to_vec()).collect())
        }
        (Syntax::Multipart, _) => None,
        (Syntax::Json, _) => {
            let members = reading.json().ok()?.root().members();
            let named = members.filter(|(key, _)| is_override_field(key.to_text().as_bytes()));
            let values = named.map(|(_, value)| value.as_str().unwrap_or_default());
            Some(values.map(|value| value.as_bytes().to_vec()).collect())
        }
    }
}

fn form_values(form: &[u8]) -> Vec<Vec<u8>> {
    let named = form::pairs(form).filter(|pair| is_override_field(&pair.name()));
    named.take(MAX_OVERRIDES + 1).map(|pair| pair.value().into_owned()).collect()
}

/// Watches a streamed body for an override that the decision did not see.
pub struct OverrideWatch {
    sent: Vec<Detector>,
    decoded: Option<(Decoder, Vec<Detector>)>,
}

impl OverrideWatch {
    /// `None` unless the body is streamed and can hold an override. Nor is there one for a body
    /// that the decision already found unreadable.
    pub fn for_call(call: &HttpCall) -> Option<Self> {
        // What is unreadable under a limit of zero was so under the decision's limit too.
        if !call.body.is_streamed()
            || call.aws().is_some()
            || body_values(call, 0).is_ok_and(|body| body.may_hide_more)
        {
            return None;
        }
        let detectors = || syntaxes(call).map(Detector::new).collect::<Vec<_>>();
        let decoded = match Encoding::of(&call.headers) {
            encoding @ Encoding::Plain(coding) if encoding.is_compressed() => {
                Some((Decoder::new(coding), detectors()))
            }
            _ => None,
        };
        Some(Self { sent: detectors(), decoded }).filter(|watch| !watch.sent.is_empty())
    }

    /// Takes each piece as sent, from the body's first byte on. A piece that fails must not leave.
    pub fn check(&mut self, raw_chunk: &[u8]) -> Result<(), Refusal> {
        check_piece(&mut self.sent, raw_chunk)?;
        let Some((decoder, detectors)) = &mut self.decoded else { return Ok(()) };
        decoder.push(Bytes::copy_from_slice(raw_chunk));
        let damaged = |_| Refusal::new(Code::BadRequest, format!("The body {}.", Fault::Damaged));
        while let Some(piece) = decoder.pull().map_err(damaged)? {
            check_piece(detectors, &piece)?;
        }
        Ok(())
    }
}

fn check_piece(detectors: &mut [Detector], piece: &[u8]) -> Result<(), Refusal> {
    if detectors.iter_mut().any(|detector| detector.feed(piece)) {
        let reason = "The body overrides the method after the request was decided. \
                      Put `_method` first, or use the method itself.";
        return Err(Refusal::new(Code::BadRequest, reason));
    }
    Ok(())
}
