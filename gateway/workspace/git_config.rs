//! What of a repository's config goes into a sandbox, and which changes to it come back out.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::git::{ConfigDraft, Settings};
use crate::secrets::mask_file_text;

/// Each costs two runs of git.
const MAX_CHANGED_KEYS: usize = 500;

/// The user and password in a URL, or a line that holds a secret or names a program that does.
#[expect(clippy::expect_used, reason = "the pattern is fixed, and tested")]
static SECRET: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?im-u)(https?://)[\x21\x23-\x2e\x30-\x7e]*@|(^|\])[ \t]*(?:extraheader|helper|[a-z-]*(?:pass|password|token|secret))[ \t]*=(?u:.*)"#;
    Regex::new(pattern).expect("a valid pattern")
});

pub fn without_secrets(text: &str) -> String {
    mask_file_text(&SECRET.replace_all(text, "$1$2"))
}

/// One config's surroundings.
pub struct Merge<'a> {
    /// The repository's own folder.
    pub git_folder: &'a Path,
    /// Where a checkout may lie.
    pub writable: &'a [PathBuf],
    pub drafts: &'a Path,
    /// Whether a name and address for commits are kept: in a new repository, or from the host.
    pub keeps_identity: bool,
}

pub struct Merged {
    pub text: String,
    /// The keys whose changes were left out.
    pub refused: Vec<String>,
}

impl Merge<'_> {
    /// `trusted` with those changes from `shown` to `edited` that can run nothing.
    pub fn apply(&self, trusted: &str, shown: &str, edited: &str) -> io::Result<Merged> {
        let read = |text| ConfigDraft::new(text, self.drafts)?.settings();
        let draft = ConfigDraft::new(trusted, self.drafts)?;
        let (real, shown) = (draft.settings()?, read(shown)?);
        let Some(edited) =
            read(edited).ok().filter(|it| it.len() <= shown.len() + MAX_CHANGED_KEYS)
        else {
            return Ok(Merged { text: trusted.into(), refused: vec!["all of it".into()] });
        };
        let mut refused = Vec::new();
        for key in BTreeSet::from_iter(shown.iter().chain(&edited).map(|(key, _)| key)) {
            let [real, old, new] = [&real, &shown, &edited].map(|settings| values(settings, key));
            if old == new || real == new {
                continue;
            }
            // The user's next push would go elsewhere, or a token that was hidden would be lost.
            let redirects =
                key.ends_with(".url") && !real.is_empty() && (!new.is_empty() || real != old);
            let moves_checkout = key == "core.worktree" && !trusted.is_empty();
            match self.check_for(key).filter(|_| !moves_checkout) {
                Some(is_safe) if !redirects && new.iter().all(|value| is_safe(self, value)) => {
                    draft.set(key, &new)?;
                }
                _ => refused.push(key.clone()),
            }
        }
        Ok(Merged { text: draft.text()?, refused })
    }

    /// `None` for a key that a run may neither set nor remove.
    fn check_for(&self, key: &str) -> Option<fn(&Self, &str) -> bool> {
        let (section, rest) = key.split_once('.')?;
        let (subsection, name) = rest.rsplit_once('.').unwrap_or(("", rest));
        if !subsection.is_empty() && !is_name(subsection) {
            return None;
        }
        Some(match (section, !subsection.is_empty(), name) {
            ("core", false, "worktree") => Self::is_writable_folder,
            (
                "core",
                false,
                "repositoryformatversion"
                | "filemode"
                | "bare"
                | "logallrefupdates"
                | "ignorecase"
                | "symlinks"
                | "autocrlf"
                | "sparsecheckout"
                | "sparsecheckoutcone",
            )
            | (
                "extensions",
                false,
                "objectformat" | "refstorage" | "partialclone" | "worktreeconfig"
                | "relativeworktrees",
            )
            | ("remote", true, "promisor" | "tagopt" | "gh-resolved")
            | ("branch", true, "remote" | "rebase")
            | ("submodule", _, "active") => |_, value| is_word(value),
            ("pull", false, "rebase" | "ff")
            | ("push", false, "autosetupremote")
            | ("fetch", false, "prune") => |_, value| is_word(value),
            ("user", false, "name" | "email") if self.keeps_identity => {
                |_, value| !value.contains(char::is_control)
            }
            ("remote", true, "partialclonefilter") => {
                |_, value| value.split([':', '=']).all(is_word)
            }
            ("remote" | "submodule", true, "url") => |_, value| is_plain_url(value),
            ("remote", true, "fetch") => |_, value| is_tracking_refspec(value),
            ("branch", true, "merge") => |_, value| value.starts_with("refs/") && is_name(value),
            _ => return None,
        })
    }

    fn is_writable_folder(&self, path: &str) -> bool {
        let real = self.git_folder.join(path).canonicalize();
        real.is_ok_and(|real| self.writable.iter().any(|folder| real.starts_with(folder)))
    }
}

fn values<'a>(settings: &'a Settings, key: &str) -> Vec<&'a str> {
    settings.iter().filter(|(name, _)| name == key).map(|(_, value)| value.as_str()).collect()
}

fn is_word(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// Of a branch, a remote or a submodule.
fn is_name(text: &str) -> bool {
    !text.starts_with('-') && text.chars().all(|c| c.is_alphanumeric() || "._-/+@#".contains(c))
}

/// Any other scheme, or `::`, names a program.
fn is_plain_url(url: &str) -> bool {
    let (scheme, rest) = url.split_once("://").unwrap_or(("ssh", url));
    ["https", "http", "ssh", "git", "file"].contains(&scheme)
        && !url.contains("::")
        && !rest.starts_with('-')
        && !rest.contains("@-")
        && rest.chars().all(|c| c.is_alphanumeric() || "._-/+@:~".contains(c))
}

/// One that moves none of the user's own branches.
fn is_tracking_refspec(refspec: &str) -> bool {
    let refspec = refspec.replace('*', "x");
    let (from, to) = refspec.split_once(':').unwrap_or_default();
    is_name(from)
        && is_name(to)
        && (to.starts_with("refs/remotes/") || to.starts_with("refs/tags/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_left_out() {
        let config = "[remote \"a\"]\n\turl = HTTPS://u:mark@er@a.test/x@y\n\
            [url \"https://marker@b.test/\"]\n\tinsteadOf = git@b.test:\n\
            [http]\r\n\tExtraHeader = Authorization: marker\r\n[github]\n\ttoken=marker\n\
            [http] extraheader = marker\n[remote \"b\"]\nurl = https://a.test/?access_token=marker\n";
        let shown = without_secrets(config);
        assert!(!shown.contains("mark") && !shown.contains("er@"), "{shown}");
        assert!(shown.contains("HTTPS://a.test/x@y") && shown.contains("git@b.test:"), "{shown}");
    }

    #[test]
    fn a_url_that_names_a_program_or_an_option_is_refused() {
        for url in
            ["ext::sh", "evil://x", "-oProxyCommand=x", "ssh://-oX/a", "u@-oX:a", "https://a/%0a"]
        {
            assert!(!is_plain_url(url), "{url}");
        }
        for url in ["https://a.test/b.git", "git@a.test:b/c.git", "../library", "/srv/b"] {
            assert!(is_plain_url(url), "{url}");
        }
    }
}
