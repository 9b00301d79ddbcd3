//! HTML forms: `application/x-www-form-urlencoded`, which queries also use, and multipart.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem;
use percent_encoding::percent_decode;
use regex::bytes::Regex;

/// The most fields that anything keeps of one form.
pub const MAX_FIELDS: usize = 10_000;

/// One `name=value` as it was sent.
#[derive(Debug, Clone, Copy)]
pub struct Pair<'a>(pub &'a [u8]);

/// One part of a multipart body.
#[derive(Debug)]
pub struct Part<'a> {
    /// `None` unless it is stated so plainly that every server reads the same.
    pub name: Option<&'a [u8]>,
    pub head: &'a [u8],
    pub content: &'a [u8],
}

#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static PLAIN_DISPOSITION: LazyLock<Regex> = LazyLock::new(|| {
    let name = r#"name=(?:"([^"\\;]*)"|([\w.-]+))"#;
    let file = r#"; *filename\*?=(?:"[^"\\;]*"|[^"\\; ]+)"#;
    Regex::new(&format!("(?i-u)^form-data; *{name}(?:{file})*$")).expect("a valid pattern")
});

pub fn pairs(form: &[u8]) -> impl Iterator<Item = Pair<'_>> {
    form.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty()).map(Pair)
}

/// Names and values are bytes, since a lossy decoding would hide what is not UTF-8.
impl<'a> Pair<'a> {
    pub fn name(self) -> Cow<'a, [u8]> {
        self.half(0)
    }

    pub fn value(self) -> Cow<'a, [u8]> {
        self.half(1)
    }

    fn half(self, which: usize) -> Cow<'a, [u8]> {
        let escaped = self.0.splitn(2, |byte| *byte == b'=').nth(which).unwrap_or_default();
        if !escaped.contains(&b'+') {
            return percent_decode(escaped).into();
        }
        let spaced: Vec<_> = escaped.iter().map(|&b| if b == b'+' { b' ' } else { b }).collect();
        percent_decode(&spaced).collect()
    }
}

/// `None` if servers could divide the body differently: it has a preamble or an epilogue, bare
/// line feeds, a stray boundary, or more than [`MAX_FIELDS`] parts.
pub fn parts<'a>(body: &'a [u8], boundary: &str) -> Option<Vec<Part<'a>>> {
    let delimiter = format!("--{boundary}");
    let finder = memmem::Finder::new(&delimiter);
    let mut rest = body.strip_prefix(delimiter.as_bytes())?;
    let mut parts = Vec::new();
    while !matches!(rest, b"--" | b"--\r\n") {
        if parts.len() == MAX_FIELDS {
            return None;
        }
        let (part, later) = rest.split_at(finder.find(rest)?);
        parts.push(Part::parse(part.strip_prefix(b"\r\n")?.strip_suffix(b"\r\n")?)?);
        rest = later.get(delimiter.len()..)?;
    }
    Some(parts)
}

impl<'a> Part<'a> {
    fn parse(part: &'a [u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let httparse::Status::Complete((length, headers)) =
            httparse::parse_headers(part, &mut headers).ok()?
        else {
            return None;
        };
        let (head, content) = part.split_at_checked(length)?;
        // httparse takes a bare line feed too, which only some servers do.
        if !head.split_inclusive(|byte| *byte == b'\n').all(|line| line.ends_with(b"\r\n")) {
            return None;
        }
        let mut dispositions =
            headers.iter().filter(|header| header.name.eq_ignore_ascii_case("content-disposition"));
        let only = dispositions.next().filter(|_| dispositions.next().is_none());
        let found = only.and_then(|header| PLAIN_DISPOSITION.captures(header.value));
        let name = found.and_then(|found| found.get(1).or(found.get(2)));
        Some(Self { name: name.map(|name| name.as_bytes()), head, content })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str = "--b\r\nContent-Disposition: form-data; name=a\r\n\r\n1\r\n\
        --b\r\ncontent-disposition: form-data; name=\"f\"; filename=\"x y\"\r\n\r\n\r\n2\r\n\
        --b\r\nContent-Disposition: form-data; name=c; name=d\r\n\r\n\r\n--b--\r\n";

    #[test]
    fn pairs_are_decoded_to_bytes() {
        let found: Vec<_> = pairs(b"a+b=%ff=+%2B&&c").flat_map(|p| [p.name(), p.value()]).collect();
        assert_eq!(found, [&b"a b"[..], b"\xff= +", b"c", b""]);
    }

    #[test]
    fn a_part_has_a_name_only_if_it_is_plain() {
        let parts = parts(BODY.as_bytes(), "b").unwrap();
        let found: Vec<_> = parts.iter().map(|part| (part.name, part.content)).collect();
        assert_eq!(found, [(Some(&b"a"[..]), &b"1"[..]), (Some(b"f"), b"\r\n2"), (None, b"")]);
    }

    #[test]
    fn a_body_that_servers_divide_differently_has_no_parts() {
        for body in [
            format!("preamble\r\n{BODY}"),
            format!("{BODY}epilogue"),
            BODY.replace("\r\n", "\n"),
            BODY.replace("Content-Disposition", "a: b\nContent-Disposition"),
            BODY.replace('1', "--b1"),
            BODY.replace("--b--\r\n", ""),
        ] {
            assert!(parts(body.as_bytes(), "b").is_none(), "{body}");
        }
    }
}
