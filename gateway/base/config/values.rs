//! Values that are checked as the file is read, so that an error points at their line.

use std::borrow::Borrow;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

/// A path as written. Only [`super::ConfigFile::resolve`] turns it into one that can be opened.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "PathBuf")]
pub struct FilePath(pub(super) PathBuf);

thread_local! {
    /// The paths met while a config is parsed, so that a new key's file cannot be left uncovered
    /// to sandboxes by oversight.
    pub(super) static NAMED: std::cell::RefCell<Vec<FilePath>> = const { std::cell::RefCell::new(Vec::new()) };
}

impl From<PathBuf> for FilePath {
    fn from(path: PathBuf) -> Self {
        NAMED.with_borrow_mut(|named| named.push(Self(path.clone())));
        Self(path)
    }
}

/// A duration above zero, such as `90s` or `24h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Period(pub Duration);

/// A duration that may be zero.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Wait(pub Duration);

/// A size above zero, such as `64 MiB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "ByteSize")]
pub struct Size(pub usize);

/// The name of a route or a server. It is safe in a URL, a file name and a Cedar action.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

/// Text that may hold a secret, in which `${NAME}` stands for an environment variable.
#[derive(Debug, Clone, Deserialize)]
pub struct Template(SecretString);

/// Keeps sums of a time and a period far from overflow.
const LONGEST: Duration = Duration::from_hours(100 * 366 * 24);

impl TryFrom<String> for Wait {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(&text) {
            Ok(duration) if duration <= LONGEST => Ok(Self(duration)),
            Ok(_) => Err(format!("{text:?} is longer than 100 years")),
            Err(_) => {
                Err(format!("{text:?} is not a duration such as \"30s\", \"15m\" or \"24h\""))
            }
        }
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Wait(duration) = text.try_into()?;
        if duration.is_zero() {
            return Err("this duration must be above zero".into());
        }
        Ok(Self(duration))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
    }
}

impl Period {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl TryFrom<ByteSize> for Size {
    type Error = &'static str;

    fn try_from(size: ByteSize) -> Result<Self, Self::Error> {
        match usize::try_from(size.as_u64()) {
            Ok(0) => Err("this size must be above zero"),
            Ok(bytes) => Ok(Self(bytes)),
            Err(_) => Err("this size is too large for this machine"),
        }
    }
}

impl Size {
    pub const fn mib(mib: usize) -> Self {
        Self(mib << 20)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ByteSize::b(self.0 as u64).fmt(f)
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
            Ok(Self(name))
        } else {
            Err(format!("the name {name:?} must be 1 to 64 letters, digits, - or _"))
        }
    }
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Template {
    pub fn expand(&self) -> Result<SecretString, String> {
        self.expand_with(|name| match std::env::var(name) {
            Ok(value) if !value.is_empty() => Ok(value),
            _ => Err(format!("the environment variable {name} is unset or empty")),
        })
    }

    /// Replaces each `${NAME}` with what `lookup` gives for it.
    pub fn expand_with(
        &self,
        mut lookup: impl FnMut(&str) -> Result<String, String>,
    ) -> Result<SecretString, String> {
        let mut parts = self.0.expose_secret().split("${");
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (name, rest) = part.split_once('}').ok_or("a ${ has no closing }")?;
            expanded.push_str(&lookup(name)?);
            expanded.push_str(rest);
        }
        Ok(expanded.into())
    }
}
