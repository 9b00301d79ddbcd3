//! The encodings in which a secret is looked for.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::holdback::BASE64_LINE;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// As it is sent, in a URL, and in JSON.
pub fn common_spellings(secret: &str) -> Vec<String> {
    [secret.to_owned(), utf8_percent_encode(secret, RESERVED).collect()]
        .into_iter()
        .chain(in_json(secret))
        .collect()
}

pub fn spellings(secret: &str) -> Vec<String> {
    let hex = hex::encode(secret);
    let mut all = vec![
        secret.to_owned(),
        // As in a host name or a header's name.
        secret.to_lowercase(),
        form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
        secret.bytes().map(|byte| format!("%{byte:02X}")).collect(),
        secret.bytes().map(|byte| format!("%{byte:02x}")).collect(),
        hex.to_uppercase(),
        hex,
    ];
    for set in [RESERVED, RESERVED_IN_PATH, NON_ALPHANUMERIC] {
        let pieces = || utf8_percent_encode(secret, set);
        let lower = |piece: &str| match piece.starts_with('%') {
            true => piece.to_lowercase(),
            false => piece.to_owned(),
        };
        all.extend([pieces().collect(), pieces().map(lower).collect()]);
    }
    // ASCII in UTF-16 and UTF-32, of either byte order.
    let characters: Vec<String> = secret.chars().map(String::from).collect();
    all.extend([characters.join("\0"), characters.join("\0\0\0")]);
    let html = secret.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    all.push(html.replace('"', "&quot;").replace('\'', "&#39;"));
    all.extend(in_json(secret));
    for base64 in (0..3).map(|offset| base64_at(secret, offset)) {
        all.push(base64.replace('+', "-").replace('/', "_"));
        all.push(utf8_percent_encode(&base64, RESERVED).collect());
        all.extend(in_json(&base64));
    }
    // As the `base64` command and MIME break it into lines.
    let base64 = base64_at(secret, 0);
    let lines: Vec<_> =
        base64.as_bytes().chunks(BASE64_LINE).map(String::from_utf8_lossy).collect();
    all.extend(["\n", "\r\n", "\\n"].map(|line_break| lines.join(line_break)));
    all
}

/// As most encoders write it in a string, then as PHP's, Go's and .NET's do.
fn in_json(text: &str) -> [String; 4] {
    let quoted = serde_json::Value::from(text).to_string();
    let plain = quoted.get(1..quoted.len() - 1).unwrap_or_default();
    let go = plain.replace('&', "\\u0026").replace('<', "\\u003c").replace('>', "\\u003e");
    [plain.to_owned(), plain.replace('/', "\\/"), go, plain.replace('+', "\\u002B")]
}

/// The characters of base64 that the secret alone decides, when `offset` bytes come before it.
fn base64_at(secret: &str, offset: usize) -> String {
    let encoded = BASE64_STANDARD_NO_PAD.encode("\0".repeat(offset) + secret);
    let start = (offset * 8).div_ceil(6);
    let end = (offset + secret.len()) * 8 / 6;
    encoded.get(start..end).unwrap_or_default().to_owned()
}
