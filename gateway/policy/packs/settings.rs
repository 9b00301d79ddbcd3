//! `[pack.<name>]`: a pack's settings, which are written into its rules as they are read.
//!
//! So what decides, and what the log keeps, is plain Cedar.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use miette::{bail, ensure};
use regex::{Captures, Regex};
use serde::Deserialize;

use super::{PackFile, names};
use crate::policy::snapshot::FileKind;

/// The packs that have `repositories` and `branches`.
pub const FORGES: [&str; 2] = ["github", "gitlab"];
/// In `repositories`: the one that a person confirmed for the project of a `tollhouse run`.
const ORIGIN: &str = "origin";
const SHARED_BRANCHES: [&str; 6] = ["main", "master", "trunk", "develop", "gh-pages", "release/*"];

/// A test such as `context.git.ref like "refs/heads/{branches}"`.
static LIST_TEST: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"(context has [\w.]+ && |)(context[\w.]+\s+like\s+"[^"{]*)\{(repositories|branches|accounts|buckets)\}([^"]*")"#,
    )
});
static PERMIT: LazyLock<Regex> = LazyLock::new(|| regex(r"(?m)^[^/\n]*\bpermit\s*\("));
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
    accounts: Option<Vec<Account>>,
    buckets: Option<Vec<Bucket>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Repository(String);

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Branch(String);

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Account(String);

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Bucket(String);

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
            let is_for_forge = section.repositories.is_some() || section.branches.is_some();
            let is_for_aws = section.accounts.is_some() || section.buckets.is_some();
            let (is_wrong, own) = match name.as_str() {
                "aws" => (
                    is_for_forge,
                    "settings of [pack.aws] are `group`, `accounts` and `buckets`".into(),
                ),
                _ if FORGES.contains(&name.as_str()) => (
                    is_for_aws,
                    format!("settings of [pack.{name}] are `group`, `repositories` and `branches`"),
                ),
                _ => (is_for_forge || is_for_aws, format!("setting of [pack.{name}] is `group`")),
            };
            if is_wrong {
                return Err(format!("the only {own}"));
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
        match name.contains('/') && name.split('/').all(is_part) || name == ORIGIN {
            true => Ok(Self(name.into())),
            false => {
                Err(format!("{text:?} is not a repository: write \"owner/name\" or \"owner/*\""))
            }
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

impl TryFrom<String> for Account {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // AWS's console shows it in groups of four.
        let digits = text.trim().replace('-', "");
        match digits.len() == 12 && digits.bytes().all(|c| c.is_ascii_digit()) {
            true => Ok(Self(digits)),
            false => Err(format!("{text:?} is not an account: write its twelve digits")),
        }
    }
}

impl TryFrom<String> for Bucket {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name =
            text.trim().trim_start_matches("s3://").trim_end_matches('/').to_ascii_lowercase();
        match crate::model::call::github::is_name(&name) {
            true => Ok(Self(name)),
            false => Err(format!(
                "{text:?} is not one bucket's name. Anyone can make a bucket that fits a pattern"
            )),
        }
    }
}

impl PackSettings {
    pub fn has(&self, pack: &str) -> bool {
        self.0.contains_key(pack)
    }

    pub fn takes_origin(&self, forge: &str) -> bool {
        self.0.get(forge).is_some_and(|section| section.list("repositories").contains(&ORIGIN))
    }

    /// The group that a file's pack is kept to.
    pub(in crate::policy) fn group_for(&self, path: &str, text: &str) -> Option<&String> {
        self.0.get(PackFile::for_copy(path, text)?.pack)?.group.as_ref()
    }

    /// A file of rules with these settings in it, or why a setting would not do what it says.
    pub(in crate::policy) fn apply(&self, path: &str, text: String) -> miette::Result<String> {
        let kind = FileKind::of(path);
        if !matches!(kind, FileKind::Cedar | FileKind::Effects) {
            return Ok(text);
        }
        let file = PackFile::for_copy(path, &text);
        let unset = Section::default();
        // An operator's own files may use GitHub's lists too.
        let forge = file.map(|it| it.pack).filter(|it| FORGES.contains(it)).unwrap_or("github");
        let section = self.0.get(forge).unwrap_or(&unset);
        let (name, is_set) = match kind {
            FileKind::Cedar => ("repositories", section.repositories.is_some()),
            _ => (
                "branches",
                section.branches.is_some() && file.is_some_and(|it| it.is_newer_than(&text)),
            ),
        };
        if is_set
            && file.is_some_and(|it| it.pack == forge)
            && !text.contains(&format!("{{{name}}}"))
        {
            bail!(
                help = "`tollhouse policy upgrade` shows what it lacks.",
                "[pack.{forge}] sets `{name}`, which the edited {path} does not use"
            );
        }
        let text = section.fill_lists(forge, self.0.get("aws").unwrap_or(&unset), &text);
        if let Some(left) = ["{repositories}\"", "{branches}\"", "{accounts}\"", "{buckets}\""]
            .iter()
            .find(|it| text.contains(**it))
        {
            bail!(
                help = "Write it as in `context.git.ref like \"refs/heads/{{branches}}\"`.",
                "{path} has {} where no setting can be filled in",
                left.trim_end_matches('"')
            );
        }
        let group = file.and_then(|file| self.0.get(file.pack)?.group.as_ref());
        let Some(group) = group.filter(|_| kind == FileKind::Cedar) else { return Ok(text) };
        ensure!(
            PERMIT.find_iter(&text).count() <= OPEN_PERMIT.find_iter(&text).count(),
            help = "Write a bare `principal` there, or remove `group` from the config.",
            "a permit in {path} names its own principal, so `group` cannot apply to it"
        );
        let kept_to_group = |found: &Captures| {
            let (_, [start]) = found.extract();
            format!("{start} in Group::{group:?},")
        };
        Ok(OPEN_PERMIT.replace_all(&text, kept_to_group).into_owned())
    }
}

impl Section {
    fn fill_lists(&self, forge: &str, aws: &Self, text: &str) -> String {
        let filled = |found: &Captures| {
            let (_, [has, before, name, after]) = found.extract();
            let test = |one| match before.split_once(" like ") {
                Some((field, _)) if name == "repositories" && one == ORIGIN => {
                    is_origin(forge, field)
                }
                _ => format!("{before}{one}{after}"),
            };
            let section = if ["accounts", "buckets"].contains(&name) { aws } else { self };
            let tests = section.list(name).into_iter().map(test);
            // With nothing to compare, the field is not read, and so not looked up.
            let any = tests.reduce(|tests, next| format!("{tests} || {next}"));
            any.map_or("false".into(), |any| format!("{has}({any})"))
        };
        LIST_TEST.replace_all(text, filled).into_owned()
    }

    fn list(&self, name: &str) -> Vec<&str> {
        match name {
            "branches" => SHARED_BRANCHES
                .into_iter()
                .chain(self.branches.iter().flatten().map(|it| &*it.0))
                .collect(),
            "accounts" => self.accounts.iter().flatten().map(|it| &*it.0).collect(),
            "buckets" => self.buckets.iter().flatten().map(|it| &*it.0).collect(),
            _ => self.repositories.iter().flatten().map(|it| &*it.0).collect(),
        }
    }
}

/// The claim in which `tollhouse run` names its project's repository on a forge.
pub fn origin_claim(forge: &str) -> String {
    format!("{forge}_origin")
}

/// Only the built-in issuer's word counts.
fn is_origin(forge: &str, field: &str) -> String {
    let claim = origin_claim(forge);
    format!(
        "(principal.claims has iss && principal.claims.iss == \"tollhouse\" && \
         principal.claims has {claim} && {field} == principal.claims.{claim})"
    )
}
