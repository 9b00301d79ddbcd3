//! Values that are checked as the file is read, so that an error points at their line.

use std::borrow::Borrow;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::fmt::friendly::SpanParser;
use jiff::{Span, SpanRelativeTo, SpanRound, Unit};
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

/// 365.25 days.
const YEAR: Duration = Duration::from_secs(31_557_600);
/// 30.44 days.
const MONTH: Duration = Duration::from_secs(2_630_016);

/// Keeps sums of a time and a period far from overflow.
const LONGEST: Duration = Duration::from_hours(100 * 366 * 24);

impl TryFrom<String> for Wait {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match parse_duration(&text) {
            Some(duration) if duration <= LONGEST => Ok(Self(duration)),
            Some(_) => Err(format!("{text:?} is longer than 100 years")),
            None => Err(format!("{text:?} is not a duration such as \"30s\", \"15m\" or \"24h\"")),
        }
    }
}

/// The sum of terms such as `1.5d` and `30 min`. jiff would refuse that fraction, and terms out of
/// order, which the rules in a store's log may hold. So it is asked only for each unit's length.
fn parse_duration(text: &str) -> Option<Duration> {
    let mut rest = text.trim();
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let mut sum = Duration::ZERO;
    loop {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let after = after.trim_start();
        let (unit, after) =
            after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let seconds = number.parse::<f64>().ok()? * unit_length(unit)?.as_secs_f64();
        sum = sum.checked_add(Duration::try_from_secs_f64(seconds).ok()?)?;
        rest = after.trim_start();
        if rest.is_empty() {
            return Some(sum);
        }
    }
}

fn unit_length(unit: &str) -> Option<Duration> {
    // `18M` is 18 months. jiff has no such unit.
    let unit = if unit == "M" { "month" } else { unit };
    let span = SpanParser::new().parse_span(format!("1{unit}")).ok()?;
    // A period has no start date, so years and months have their average lengths.
    match (span.get_years(), span.get_months()) {
        (1, _) => Some(YEAR),
        (_, 1) => Some(MONTH),
        _ => span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok(),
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
        let in_days = SpanRound::new().largest(Unit::Day).days_are_24_hours();
        match Span::try_from(self.0).and_then(|span| span.round(in_days)) {
            Ok(span) => write!(f, "{span:#}"),
            Err(_) => write!(f, "{}s", self.0.as_secs()),
        }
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

/// An environment variable that must be set.
pub fn variable(name: &str) -> Result<String, String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| format!("the environment variable {name} {}", super::UNSET))
}

impl From<String> for Template {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Template {
    pub fn expand(&self) -> Result<SecretString, String> {
        self.expand_with(variable)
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

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400_000;

    fn milliseconds(text: &str) -> Result<u64, String> {
        Wait::try_from(text.to_owned()).map(|Wait(duration)| duration.as_millis() as u64)
    }

    #[test]
    fn durations_have_fixed_lengths() {
        for (text, wanted) in [
            ("0", 0),
            ("0s", 0),
            ("250ms", 250),
            ("1.5s", 1500),
            ("90s", 90_000),
            ("18m", 18 * 60_000),
            ("1h 30m", 90 * 60_000),
            ("1h30min", 90 * 60_000),
            ("30m 1h", 90 * 60_000),
            ("1.5d", 3 * DAY / 2),
            ("30 days", 30 * DAY),
            ("2w", 14 * DAY),
            ("3650d", 3650 * DAY),
            ("6months", 6 * 3044 * DAY / 100),
            ("18M", 18 * 3044 * DAY / 100),
            ("1y", 36525 * DAY / 100),
            ("1year 1day", 36625 * DAY / 100),
        ] {
            assert_eq!(milliseconds(text), Ok(wanted), "{text}");
        }
    }

    #[test]
    fn what_is_no_duration_is_refused() {
        for text in ["", "5", "soon", "-1s", "-1y", "1h ago", "1MS", "1H", "PT1H"] {
            assert!(milliseconds(text).unwrap_err().contains("is not a duration"), "{text}");
        }
        assert!(milliseconds("101y").unwrap_err().contains("longer than 100 years"));
    }

    #[test]
    fn a_period_is_shown_as_it_can_be_written() {
        for (text, shown) in [("90s", "1m 30s"), ("1500ms", "1s 500ms"), ("1y", "365d 6h")] {
            let period: Period = text.parse().unwrap();
            assert_eq!(period.to_string(), shown);
            assert_eq!(shown.parse(), Ok(period));
        }
    }
}
