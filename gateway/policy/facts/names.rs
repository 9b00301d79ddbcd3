//! When a server may take one name of a member for another.

use crate::base::json::{fold_case, same_but_for_case};
use crate::policy::rule::Source;

/// Which other spellings of a name count as that name.
#[derive(Clone, Copy)]
pub enum Spelling {
    /// Other capitals.
    Case,
    /// Also other joints between its words: `a_b`, `a-b` and `aB`.
    Words,
}

impl Spelling {
    /// An issuer may well send both `client_id` and `clientId`, and no agent chooses its claims.
    pub fn of(source: Source) -> Self {
        match source {
            Source::Args | Source::Query => Self::Words,
            _ => Self::Case,
        }
    }

    pub fn is_same(self, one: &str, other: &str) -> bool {
        match self {
            Self::Case => same_but_for_case(one, other),
            Self::Words if one.is_ascii() && other.is_ascii() => letters(one).eq(letters(other)),
            Self::Words => letters(&fold_case(one)).eq(letters(&fold_case(other))),
        }
    }
}

/// A name in lower case, without its joints. `_id` has none, and is not `id`.
fn letters(name: &str) -> impl Iterator<Item = u8> {
    let is_joint =
        move |at: usize, byte| matches!(byte, b'_' | b'-') && at > 0 && at + 1 < name.len();
    let kept = name.bytes().enumerate().filter(move |(at, byte)| !is_joint(*at, *byte));
    kept.map(|(_, byte)| byte.to_ascii_lowercase())
}
