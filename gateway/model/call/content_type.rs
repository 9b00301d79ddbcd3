//! What a request says its body is.

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use mime::Mime;

#[derive(Clone, Copy)]
pub struct ContentType<'a>(pub &'a HeaderMap);

/// How the names of charsets start that spell ASCII's characters with ASCII's bytes.
const ASCII_SUPERSETS: [&str; 16] = [
    "utf-8",
    "utf8",
    "us-ascii",
    "ascii",
    "iso-8859-",
    "iso8859",
    "latin",
    "windows-125",
    "cp125",
    "shift_jis",
    "euc-",
    "gbk",
    "gb2312",
    "gb18030",
    "big5",
    "koi8",
];

/// How a body is laid out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Format {
    Json,
    Form,
    Multipart { boundary: String },
    Graphql,
    Other,
}

impl<'a> ContentType<'a> {
    /// The format that every server would agree on: the type is stated once, with UTF-8 text.
    pub fn format(self) -> Option<Format> {
        let media = self.single()?;
        let mut charsets = media.params().filter(|(name, _)| *name == mime::CHARSET);
        let is_utf8 = |charset: &str| {
            ["utf-8", "utf8", "us-ascii"].iter().any(|known| charset.eq_ignore_ascii_case(known))
        };
        if !charsets.all(|(_, charset)| is_utf8(charset.as_str())) {
            return None;
        }
        Some(match media.subtype().as_str() {
            "json" | "x-amz-json-1.0" | "x-amz-json-1.1" => Format::Json,
            _ if media.suffix() == Some(mime::JSON) => Format::Json,
            "x-www-form-urlencoded" => Format::Form,
            "graphql" => Format::Graphql,
            "form-data" if media.type_() == mime::MULTIPART => {
                let mut others = media.params().filter(|(name, _)| *name != mime::CHARSET);
                let only = others.next().filter(|_| others.next().is_none());
                let (_, boundary) = only.filter(|(name, _)| *name == mime::BOUNDARY)?;
                Format::Multipart { boundary: boundary.to_string() }
            }
            _ => Format::Other,
        })
    }

    /// Whether `word` is anywhere in it, in any case, which is all that a lenient server asks.
    pub fn mentions(self, word: &str) -> bool {
        let mut windows = self.values().flat_map(|value| value.windows(word.len()));
        windows.any(|window| window.eq_ignore_ascii_case(word.as_bytes()))
    }

    /// Whether each charset that some server could find in it is ASCII or a superset of it.
    pub fn extends_ascii(self) -> bool {
        let parameters = self.values().flat_map(|value| value.split(|byte| b";,".contains(byte)));
        parameters.filter_map(charset).all(|name| {
            ASCII_SUPERSETS.iter().any(|known| {
                name.get(..known.len())
                    .is_some_and(|name| name.eq_ignore_ascii_case(known.as_bytes()))
            })
        })
    }

    pub fn is_exactly(self, media_type: &str) -> bool {
        self.values().eq([media_type.as_bytes()])
    }

    /// Whether some server would find no type.
    pub fn is_missing(self) -> bool {
        let is_blank = |value: &[u8]| matches!(value.first(), None | Some(b';' | b','));
        self.values().next().is_none() || self.values().any(is_blank)
    }

    fn single(self) -> Option<Mime> {
        let mut values = self.values();
        let only = values.next().filter(|_| values.next().is_none())?;
        str::from_utf8(only).ok()?.parse().ok()
    }

    fn values(self) -> impl Iterator<Item = &'a [u8]> {
        self.0.get_all(CONTENT_TYPE).into_iter().map(|value| value.as_bytes())
    }
}

/// The value of a parameter, if a lenient server would take it for the charset.
fn charset(parameter: &[u8]) -> Option<&[u8]> {
    const NAME: &[u8] = b"charset";
    let at = parameter.windows(NAME.len()).rposition(|word| word.eq_ignore_ascii_case(NAME))?;
    let value = parameter.get(at + NAME.len()..)?.splitn(2, |byte| *byte == b'=').nth(1)?;
    let value = value.trim_ascii();
    Some(value.strip_prefix(b"\"").unwrap_or(value))
}
