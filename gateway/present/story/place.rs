//! A place in the log's order, as a URL has it.

use std::fmt;
use std::str::FromStr;

use crate::store::log::SortKey;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place(pub SortKey);

impl Place {
    /// Searches leave out the place that they start from. These two take its record in.
    pub fn just_before((time, log, seq): SortKey) -> Self {
        Self((time, log, seq.saturating_sub(1)))
    }

    pub fn just_after((time, log, seq): SortKey) -> Self {
        Self((time, log, seq.saturating_add(1)))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (time, log, seq) = &self.0;
        write!(f, "{time}.{log}.{seq}")
    }
}

impl FromStr for Place {
    type Err = String;

    /// `end` lies after every record.
    fn from_str(text: &str) -> Result<Self, String> {
        let parts = Vec::from_iter(text.split('.'));
        let key = match parts[..] {
            ["end"] => Some((i64::MAX, String::new(), 0)),
            [time, log, seq] => {
                time.parse().ok().zip(seq.parse().ok()).map(|(time, seq)| (time, log.into(), seq))
            }
            _ => None,
        };
        key.map(Self).ok_or_else(|| format!("{text:?} is not a place in the log"))
    }
}
