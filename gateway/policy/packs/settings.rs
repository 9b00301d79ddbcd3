//! `[pack.<name>]`: a pack's settings, which are written into its rules as they are read.
//!
//! So what decides, and what the log keeps, is plain Cedar.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Deserialize;

use super::{PackFile, names};
use crate::policy::snapshot::FileKind;

const SHARED_BRANCHES: [&str; 6] = ["main", "master", "trunk", "develop", "gh-pages", "release/*"];

/// A test such as `context.git.ref like "refs/heads/{branches}"`.
static LIST_TEST: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"(context[\w.]+ like "[^"{]*)\{(repositories|branches)\}([^"]*")"#));
static OPEN_PERMIT: LazyLock<Regex> = LazyLock::new(|| regex(r"(\bpermit\s*\(\s*principal)\s*,"));

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(try_from = "BTreeMap<String, Section>")]
pub struct PackSettings(BTreeMap<String, Section>);

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Section {
    /// Only its agents get the pack's permits.
    group: Option<String>,
    repositories: Option<Vec<Repository>>,
    branches: Option<Vec<Branch>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Repository(String);

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Branch(String);

#[expect(clippy::expect_used, reason = "the patterns are fixed, and tested")]
fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

impl TryFrom<BTreeMap<String, Section>> for PackSettings {
    type Error = String;

    fn try_from(sections: BTreeMap<String, Section>) -> Result<Self, String> {
        for (name, section) in &sections {
            if !names().contains(&name.as_str()) {
                return Err(format!("there is no pack {name:?}, only {}", names().join(", ")));
            }
            if name != "github" && (section.repositories.is_some() || section.branches.is_some()) {
                return Err(format!("the only setting of [pack.{name}] is `group`"));
            }
        }
        Ok(Self(sections))
    }
}

impl TryFrom<String> for Repository {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let name = lower.strip_suffix(".git").unwrap_or(&lower);
        let is_part = |part: &str| crate::model::call::github::is_name(&part.replace('*', "x"));
        match name.split_once('/') {
            Some((owner, rest)) if is_part(owner) && is_part(rest) => Ok(Self(name.into())),
            _ => Err(format!("{text:?} is not a repository: write \"owner/name\" or \"owner/*\"")),
        }
    }
}

impl TryFrom<String> for Branch {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.trim().trim_start_matches("refs/heads/");
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "._-+@/*".contains(c)) {
            return Err(format!("{text:?} is not a branch: write \"main\" or \"release/*\""));
        }
        Ok(Self(name.into()))
    }
}

impl PackSettings {
    /// The group that a file's pack is kept to.
    pub(in crate::policy) fn group_for(&self, path: &str, text: &str) -> Option<&String> {
        self.0.get(PackFile::for_copy(path, text)?.pack)?.group.as_ref()
    }

    /// A file of rules with these settings in it. Its lines keep their numbers.
    pub(in crate::policy) fn apply(&self, path: &str, text: String) -> String {
        let Some(file) = PackFile::for_copy(path, &text) else { return text };
        let unset = Section::default();
        let section = self.0.get(file.pack).unwrap_or(&unset);
        let text = LIST_TEST.replace_all(&text, |found: &Captures| {
            let (_, [before, name, after]) = found.extract();
            let tests = section.list(name).into_iter().map(|one| format!("{before}{one}{after}"));
            let any = tests.reduce(|tests, next| format!("{tests} || {next}"));
            format!("({})", any.as_deref().unwrap_or("false"))
        });
        let Some(group) = section.group.as_ref().filter(|_| FileKind::of(path) == FileKind::Cedar)
        else {
            return text.into_owned();
        };
        let kept_to_group = |found: &Captures| {
            let (_, [start]) = found.extract();
            format!("{start} in Group::{group:?},")
        };
        OPEN_PERMIT.replace_all(&text, kept_to_group).into_owned()
    }
}

impl Section {
    fn list(&self, name: &str) -> Vec<&str> {
        match (name, &self.branches) {
            ("branches", None) => SHARED_BRANCHES.into(),
            ("branches", Some(branches)) => branches.iter().map(|one| &*one.0).collect(),
            _ => self.repositories.iter().flatten().map(|one| &*one.0).collect(),
        }
    }
}
