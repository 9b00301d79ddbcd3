//! The form parser never panics, reads pairs as the URL standard does, and divides a multipart
//! body only where a parser that goes line by line would.

#![no_main]

#[path = "../../gateway/base/form.rs"]
mod form;

use form::Part;

const BOUNDARY: &str = "b";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check_pairs(input);
    check_parts(input);
    // Chance seldom spells the framing, so the input is also cut into parts at each `|`.
    let pieces = || input.split(|byte| *byte == b'|');
    check_parts(&multipart(pieces()));
    check_parts(&multipart(
        pieces().map(|piece| [b"Content-Disposition: form-data; name=", piece].concat()),
    ));
    check_round_trip(&Vec::from_iter(pieces()));
});

fn check_pairs(input: &[u8]) {
    let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let read = form::pairs(input).map(|pair| (lossy(&pair.name()), lossy(&pair.value())));
    assert!(read.eq(form_urlencoded::parse(input).into_owned()));
}

fn check_parts(body: &[u8]) {
    let Some(parts) = form::parts(body, BOUNDARY) else { return };
    let rebuilt = multipart(parts.iter().map(|part| [part.head, part.content].concat()));
    assert_eq!(rebuilt, body.strip_suffix(b"\r\n").unwrap_or(body));
    let lines = body.split(|byte| b"\r\n".contains(byte));
    assert_eq!(lines.filter(|line| line.starts_with(b"--b")).count(), parts.len() + 1);
    parts.iter().for_each(check_part);
}

/// A server that wants CRLF and one that takes a bare line feed both find this head and name.
fn check_part(part: &Part) {
    let mut lines = part.head.split_inclusive(|byte| *byte == b'\n');
    assert!(lines.clone().all(|line| line.ends_with(b"\r\n")));
    assert_eq!(lines.next_back(), Some(&b"\r\n"[..]));
    assert!(lines.clone().all(|line| !line[0].is_ascii_whitespace()));

    let Some(name) = part.name else { return };
    let mut dispositions =
        lines.filter(|line| line.to_ascii_lowercase().starts_with(b"content-disposition:"));
    let parameters = dispositions.next().unwrap().split(|byte| *byte == b';');
    assert_eq!(dispositions.next(), None);
    let names = parameters.filter_map(|parameter| {
        let (key, value) = parameter.trim_ascii().split_at_checked("name=".len())?;
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        key.eq_ignore_ascii_case(b"name=").then_some(unquoted.unwrap_or(value))
    });
    assert_eq!(Vec::from_iter(names), [name]);
}

/// What a client writes is read back, unless a value holds the boundary.
fn check_round_trip(values: &[&[u8]]) {
    let escaped =
        values.iter().map(|value| String::from_iter(form_urlencoded::byte_serialize(value)));
    let query = Vec::from_iter(escaped.map(|value| format!("a={value}"))).join("&");
    assert!(form::pairs(query.as_bytes()).map(|pair| pair.value()).eq(values.iter().copied()));

    let head = b"Content-Disposition: form-data; name=\"a\"\r\n\r\n";
    let body = multipart(values.iter().map(|value| [&head[..], value].concat()));
    if values.iter().all(|value| memchr::memmem::find(value, b"--b").is_none()) {
        let parts = form::parts(&body, BOUNDARY).unwrap();
        assert!(parts.iter().all(|part| part.name == Some(b"a")));
        assert!(parts.iter().map(|part| part.content).eq(values.iter().copied()));
    }
}

fn multipart(parts: impl Iterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let framed = parts.flat_map(|part| [b"--b\r\n", part.as_ref(), b"\r\n"].concat());
    framed.chain(*b"--b--").collect()
}
