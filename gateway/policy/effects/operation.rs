//! Which of an API's operations a request is.

use super::{Effects, Entry};
use crate::model::Call;
use crate::policy::facts::{Known, failed};
use crate::policy::pattern::{NEAR_MISS, PathPattern, lenient_spellings};

/// Each path of these entries' operations, the most exact first: `/users/me` before `/users/{id}`.
pub(in crate::policy) fn by_precedence<'a>(
    entries: &[&'a Entry],
) -> Vec<(&'a PathPattern, &'a str)> {
    let named = entries.iter().filter_map(|entry| Some((entry, entry.operation.as_deref()?)));
    let mut paths: Vec<_> =
        named.flat_map(|(entry, name)| entry.paths.iter().map(move |path| (path, name))).collect();
    paths.sort_by(|(one, first), (other, second)| {
        (&one.looseness, &one.text, first).cmp(&(&other.looseness, &other.text, second))
    });
    paths
}

impl Effects {
    pub fn operation_names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter_map(|entry| entry.operation.as_deref())
    }

    pub fn has_operations(&self) -> bool {
        self.has_operations
    }

    /// Empty if it is none. It fails if a lenient server would take the path for another one's.
    pub fn operation(&self, call: &Call) -> Known<&str> {
        let Some(http) = call.as_http().filter(|_| self.has_operations) else { return Ok("") };
        let (path, all) = (http.path.normal(), by_precedence(&self.candidates(call)));
        if path.contains("//") && !all.is_empty() {
            return Err(failed("path", "has an empty segment"));
        }
        let first = |fits: &dyn Fn(&PathPattern) -> bool| {
            all.iter().find(|(pattern, _)| fits(pattern)).map(|(_, name)| *name)
        };
        let own = first(&|pattern| pattern.matches(&path));
        let others = lenient_spellings(&path);
        let plainest = others.first().map_or(&*path, String::as_str);
        match first(&|pattern| pattern.plainest().matches(plainest)) {
            other if other.is_none() || other == own => Ok(own.unwrap_or_default()),
            _ => Err(failed("path", NEAR_MISS)),
        }
    }
}
