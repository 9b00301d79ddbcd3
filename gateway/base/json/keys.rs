//! The keys of objects, and when a lenient parser takes two for one.

use std::borrow::Cow;

use serde::Deserialize;

/// A string that is borrowed unless it has escapes.
#[derive(Deserialize)]
pub(super) struct Key<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// Folds as Go's decoder does, for which the kelvin sign is `k` and `ſ` is `s`.
pub fn fold_case(key: &str) -> Cow<'_, str> {
    if key.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return key.into();
    }
    let capitals = key.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    capitals.map(|capital| capital.to_ascii_lowercase()).collect()
}

pub fn same_but_for_case(one: &str, other: &str) -> bool {
    if one.is_ascii() && other.is_ascii() {
        return one.eq_ignore_ascii_case(other);
    }
    fold_case(one) == fold_case(other)
}
