//! After a run: takes back whatever it wrote that would run when somebody opens the folder.
//!
//! What is taken back is kept outside the folder, so no work is lost.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::changes::shown;
use super::copies::Copies;
use super::files::{self, Handle, Replacement, read_text};
use super::git::link_target;
use super::git_config::Merge;
use super::journal::Journal;
use super::names::{self, GIT_CONFIGS, GIT_CONTROLS};
use super::tree::{Folder, Node};

const MAX_KEPT_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ordinary,
    Protected,
    GitConfig,
    /// A file `.git`, which names a repository elsewhere.
    GitLink,
    /// A linked worktree's `commondir`, two levels below a repository's own folder.
    CommonFolderLink,
}

pub struct Undo<'a> {
    pub journal: &'a Journal,
    pub copies: &'a Copies,
    /// Paths that the run was granted by name, or that it could not write.
    pub exempt: &'a [PathBuf],
    /// Where the run's versions are kept.
    pub kept: &'a Path,
    pub drafts: &'a Path,
    pub undone: Vec<String>,
    pub notes: Vec<String>,
}

impl Undo<'_> {
    pub fn check(&mut self, root: &Path, before: Option<&Node>, after: &Node) {
        self.visit(root, before, after, Role::Ordinary, [false; 2]);
    }

    /// `in_git` says whether the parent, and its parent, are repositories' own folders.
    fn visit(
        &mut self,
        path: &Path,
        before: Option<&Node>,
        after: &Node,
        role: Role,
        in_git: [bool; 2],
    ) {
        if self.exempt.iter().any(|exempt| exempt == path) {
            return;
        }
        let Node::Folder(folder) = after else {
            let before = before.and_then(Node::as_leaf);
            if after.as_leaf().is_some()
                && !before.is_some_and(|before| before.has_content_of(after))
                && let Err(error) = self.check_leaf(path, before, after, role)
            {
                let path = shown(path, &self.journal.folder);
                self.notes.push(format!(
                    "Check {path} before you open the folder: it cannot be put back ({error})."
                ));
            }
            return;
        };
        let earlier = before.and_then(Node::as_folder);
        let looks_git = |folder: &Folder| folder.is_git_folder() || path.ends_with(".git");
        // Its `config` and `hooks` were ordinary files until now, and so were never checked.
        let has_turned = looks_git(folder)
            && earlier
                .is_some_and(|it| !looks_git(it) && GIT_CONTROLS.iter().any(|name| it.has(name)));
        let is_git = looks_git(folder) && !has_turned;
        for (name, node) in &folder.entries {
            let old = earlier.and_then(|folder| folder.get(name));
            let old = old.filter(|_| !(has_turned && name == "HEAD"));
            if old == Some(node) {
                continue;
            }
            let path = path.join(name);
            let role = match name.to_str().unwrap_or_default() {
                _ if role == Role::Protected || self.is_protected(&path, name, node) => {
                    Role::Protected
                }
                "HEAD" if has_turned => Role::Protected,
                "hooks" if is_git => Role::Protected,
                "commondir" if is_git && in_git[1] => Role::CommonFolderLink,
                "commondir" if is_git => Role::Protected,
                name if is_git && GIT_CONFIGS.contains(&name) => Role::GitConfig,
                name if name.eq_ignore_ascii_case(".git") => Role::GitLink,
                _ => Role::Ordinary,
            };
            self.visit(&path, old, node, role, [is_git, in_git[0]]);
        }
    }

    fn is_protected(&self, path: &Path, name: &OsStr, node: &Node) -> bool {
        // A link on the way to a referenced path would lead it somewhere else.
        let is_link = matches!(node, Node::Link(_));
        let mut referenced = self.journal.referenced.iter();
        names::is_protected(name)
            || referenced.any(|it| it == path || (is_link && it.starts_with(path)))
    }

    fn check_leaf(
        &mut self,
        path: &Path,
        before: Option<&Node>,
        after: &Node,
        role: Role,
    ) -> io::Result<()> {
        let is_file = after.as_file().is_some();
        let is_writable = |it: PathBuf| self.journal.roots.iter().any(|root| it.starts_with(root));
        let is_harmless = match role {
            Role::Ordinary => true,
            // `git init` writes these, and git never runs them.
            Role::Protected => {
                path.extension().is_some_and(|it| it == "sample")
                    && path.parent().is_some_and(|it| it.ends_with("hooks"))
            }
            Role::GitLink => link_target(path).is_some_and(is_writable),
            Role::CommonFolderLink => read_text(path).is_ok_and(|text| text == "../..\n"),
            Role::GitConfig => is_file && self.keep_safe_settings(path, before).is_ok(),
        };
        if is_harmless {
            return Ok(());
        }
        // Safety comes before the copy.
        let _ = self.keep(path, after);
        let earlier_bytes = self.bytes(before);
        let with = match (before, &earlier_bytes) {
            (Some(Node::Link(target)), _) => Replacement::Link(target.as_ref()),
            (Some(Node::File(file)), Some(bytes)) => {
                Replacement::File { bytes, mode: file.stamp.mode }
            }
            _ => Replacement::Nothing,
        };
        files::replace(path, &with)?;
        self.undone.push(shown(path, &self.journal.folder));
        Ok(())
    }

    fn bytes(&self, node: Option<&Node>) -> Option<Vec<u8>> {
        self.copies.get(&node?.as_file()?.content?)
    }

    fn keep_safe_settings(&mut self, path: &Path, before: Option<&Node>) -> io::Result<()> {
        let trusted =
            String::from_utf8(self.bytes(before).unwrap_or_default()).map_err(io::Error::other)?;
        let edited = read_text(path)?;
        if !self.merge_settings(path, &trusted, &trusted, &edited)? {
            let _ = self.keep_bytes(path, edited.as_bytes());
        }
        Ok(())
    }

    /// Writes `trusted` to `path`, with the safe changes from `shown` to `edited`. Says whether
    /// all were safe.
    pub fn merge_settings(
        &mut self,
        path: &Path,
        trusted: &str,
        shown_inside: &str,
        edited: &str,
    ) -> io::Result<bool> {
        let git_folder = path.parent().unwrap_or(path);
        let merge = Merge { git_folder, writable: &self.journal.roots, drafts: self.drafts };
        let merged = merge.apply(trusted, shown_inside, edited)?;
        let mode = path.symlink_metadata().map_or(0o600, |it| it.mode());
        files::replace(path, &Replacement::File { bytes: merged.text.as_bytes(), mode })?;
        if !merged.refused.is_empty() {
            let keys = crate::base::text::shorten(&merged.refused.join(", "), 200).into_owned();
            self.notes.push(format!("Not kept in {}: {keys}.", shown(path, &self.journal.folder)));
        }
        Ok(merged.refused.is_empty())
    }

    fn keep(&self, path: &Path, node: &Node) -> io::Result<()> {
        match node {
            Node::Link(target) => {
                self.keep_bytes(path, format!("link to {}\n", target.display()).as_bytes())
            }
            _ => self.keep_bytes(path, Handle::of(path)?.open_file()?.take(MAX_KEPT_BYTES)),
        }
    }

    /// With another ending, so that nothing runs it there either.
    fn keep_bytes(&self, path: &Path, mut bytes: impl Read) -> io::Result<()> {
        let within =
            path.strip_prefix(&self.journal.folder).or(path.strip_prefix("/")).unwrap_or(path);
        let copy = self.kept.join(within).with_added_extension("untrusted");
        std::fs::create_dir_all(copy.parent().unwrap_or(self.kept))?;
        io::copy(&mut bytes, &mut std::fs::File::create(copy)?).map(drop)
    }
}
