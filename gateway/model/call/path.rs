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
    /// A request's path without its plain `.` segments, which apt sends and every server drops.
    pub fn of_request(path: &str) -> Result<Self, BadPath> {
        match path.contains("/./") {
            true => Vec::from_iter(path.split_inclusive('/').filter(|it| *it != "./"))
                .concat()
                .try_into(),
            false => path.parse(),
        }
    }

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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PATHS: &str = r"(/(a|B|\.|\.|;|%2e|%2E|%2f|%5c|%25|%41|2e|%|\\|é){0,3}){1,4}";

    fn decoded(text: &str) -> Vec<u8> {
        percent_decode(text.as_bytes()).collect()
    }

    proptest! {
        #![proptest_config(crate::base::seeded::cases(2000))]

        #[test]
        fn resolving_an_accepted_path_changes_nothing(text in PATHS) {
            if let Ok(path) = text.parse::<Path>() {
                prop_assert_eq!(path.raw(), &text);
                let resolved = url::Url::parse(&format!("https://a.test{text}")).unwrap();
                prop_assert_eq!(decoded(resolved.path()), decoded(&text));
            }
        }

        #[test]
        fn policy_sees_the_same_path_in_one_spelling(text in PATHS) {
            if let Ok(path) = text.parse::<Path>() {
                let normal: Path = path.normal().parse().unwrap();
                prop_assert_eq!(decoded(normal.raw()), decoded(&text));
                prop_assert_eq!(normal.normal(), normal.raw());
            }
        }

        #[test]
        fn a_dot_segment_is_refused_in_any_spelling(
            text in r"/a(/|%2f|%5C|%252F)(\.|%2e|%2E|%252e){1,2}(;x|%3bx)?((/|%2F|%5c)b)?"
        ) {
            prop_assert_eq!(text.parse::<Path>(), Err(BadPath::DotSegment));
        }
    }
}
