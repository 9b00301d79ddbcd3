//! Request paths that policy and the upstream cannot read differently.

use std::borrow::Cow;
use std::str::FromStr;

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

/// An absolute path with no dot segment in any encoding. It is forwarded byte for byte.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Path(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPath {
    #[error("the path does not start with /")]
    Relative,
    #[error("the path has a . or .. segment, which servers resolve in different ways")]
    DotSegment,
    #[error("the path has a space, backslash, control character, ? or # that is not escaped")]
    Character,
    #[error("the path has a % that does not start an escape, or an escaped NUL")]
    Escape,
}

impl Path {
    pub fn raw(&self) -> &str {
        &self.0
    }

    /// What policy sees: unreserved escapes decoded, and the others in upper case.
    pub fn normal(&self) -> Cow<'_, str> {
        let mut parts = self.0.split('%');
        let mut normal = Cow::Borrowed(parts.next().unwrap_or_default());
        for (byte, rest) in parts.filter_map(escape) {
            let normal = normal.to_mut();
            if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
                normal.push(byte.into());
            } else {
                normal.push_str(&format!("%{byte:02X}"));
            }
            normal.push_str(rest);
        }
        normal
    }
}

/// Splits what follows a `%` into the escaped byte and the rest.
fn escape(after_percent: &str) -> Option<(u8, &str)> {
    let (digits, rest) = after_percent.split_at_checked(2)?;
    let mut byte = [0];
    hex::decode_to_slice(digits, &mut byte).ok()?;
    Some((byte[0], rest))
}

/// Some servers decode twice, split on `\` or drop `;parameters` before they resolve dots.
fn has_dot_segment(path: &str) -> bool {
    let once: Cow<[u8]> = percent_decode(path.as_bytes()).into();
    let twice: Cow<[u8]> = percent_decode(&once).into();
    twice
        .split(|byte| matches!(byte, b'/' | b'\\'))
        .any(|segment| matches!(segment.split(|byte| *byte == b';').next(), Some(b"." | b"..")))
}

impl TryFrom<String> for Path {
    type Error = BadPath;

    fn try_from(path: String) -> Result<Self, BadPath> {
        if !path.starts_with('/') {
            Err(BadPath::Relative)
        } else if path.bytes().any(|byte| byte.is_ascii_control() || b" \\?#".contains(&byte)) {
            Err(BadPath::Character)
        } else if path.split('%').skip(1).any(|part| matches!(escape(part), None | Some((0, _)))) {
            Err(BadPath::Escape)
        } else if has_dot_segment(&path) {
            Err(BadPath::DotSegment)
        } else {
            Ok(Self(path))
        }
    }
}

impl FromStr for Path {
    type Err = BadPath;

    fn from_str(path: &str) -> Result<Self, BadPath> {
        path.to_owned().try_into()
    }
}
