//! After a run: takes back whatever it wrote that would run when somebody opens the folder.
//!
//! What is taken back is kept outside the folder, so no work is lost.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::changes::shown;
use super::copies::Copies;
use super::files::{self, Handle, Replacement, read_text};
use super::git::{self, link_target};
use super::git_config::Merge;
use super::journal::Journal;
use super::kept;
use super::names::{self, GIT_CONFIGS, GIT_CONTROLS};
use super::tree::Node;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ordinary,
    Protected,
    GitConfig,
    /// A file `.git`, which names a repository elsewhere.
    GitLink,
    /// A linked worktree's `commondir`, two levels below a repository's own folder.
    CommonFolderLink,
    /// What `git rebase --continue` and its like go on with.
    GitPlan,
}

pub struct Undo<'a> {
    pub journal: &'a Journal,
    pub copies: &'a [&'a Copies],
    /// Paths that the run was granted by name, or that it could not write.
    pub exempt: &'a [PathBuf],
    /// Where the run's versions are kept.
    pub kept: &'a Path,
    pub drafts: &'a Path,
    pub report: UndoReport,
    /// The protected files that a person had. The run may have moved or copied them.
    pub known: HashSet<Fingerprint>,
}

#[derive(Default)]
pub struct UndoReport {
    pub undone: Vec<String>,
    /// Those that had no earlier version.
    removed: Vec<PathBuf>,
    new_checkouts: Vec<PathBuf>,
    /// What is still unsafe.
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    pub has_kept: bool,
}

/// What stays the same when a protected file moves with its folder.
#[derive(PartialEq, Eq, Hash)]
pub struct Fingerprint {
    /// From the protected name down.
    ending: PathBuf,
    hash: [u8; 32],
    is_executable: bool,
    /// Of a git hook, whose copy would be live where the first may not be.
    inode: Option<u64>,
}

impl Fingerprint {
    fn of(path: &Path, node: &Node) -> Option<Self> {
        let file = node.as_file()?;
        let named = path.ancestors().find(|it| it.file_name().is_some_and(names::is_protected));
        let top = named.or(path.parent().filter(|it| it.ends_with(".git/hooks")))?;
        Some(Self {
            ending: path.strip_prefix(top.parent()?).ok()?.into(),
            hash: file.content?.hash,
            is_executable: file.stamp.mode & 0o100 != 0,
            inode: named.is_none().then_some(file.stamp.inode),
        })
    }
}

impl UndoReport {
    /// A clone's next commit would otherwise delete what was taken from it.
    pub fn leave_out_of_new_checkouts(&mut self) {
        self.removed.retain(|file| {
            git::checkout_of(file).is_some_and(|it| self.new_checkouts.iter().any(|new| new == it))
        });
        if git::mark_left_out(&self.removed, true) {
            self.notes
                .push("In new checkouts, what was taken back is marked skip-worktree.".into());
        }
    }
}

impl Undo<'_> {
    pub fn check(&mut self, root: &Path, before: Option<&Node>, after: &Node) {
        if before != Some(after) {
            before.into_iter().for_each(|before| self.learn(root, before, false));
            self.visit(root, before, after, Role::Ordinary, [false; 2]);
        }
    }

    fn learn(&mut self, path: &Path, node: &Node, is_protected: bool) {
        let Some(folder) = node.as_folder() else { return };
        for (name, node) in &folder.entries {
            let is_hooks = name == "hooks" && folder.is_git_folder();
            let is_protected = is_protected || is_hooks || names::is_protected(name);
            if is_protected || node.as_folder().is_some() {
                let path = path.join(name);
                self.known.extend(Fingerprint::of(&path, node));
                self.learn(&path, node, is_protected);
            }
        }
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
                self.report.warnings.push(format!(
                    "Check {path} before you open the folder: it cannot be put back ({error})."
                ));
            }
            return;
        };
        let earlier = before.and_then(Node::as_folder);
        let is_git = folder.is_git_folder() || path.ends_with(".git");
        // Its `config` and `hooks` were ordinary files until now, and so were never checked.
        let has_turned =
            is_git && !path.ends_with(".git") && earlier.is_some_and(|it| !it.is_git_folder());
        for (name, node) in &folder.entries {
            let old = earlier.and_then(|folder| folder.get(name));
            let old = old.filter(|_| !(has_turned && GIT_CONTROLS.iter().any(|it| name == it)));
            if old == Some(node) {
                continue;
            }
            if name == ".git" && old.is_none() {
                self.report.new_checkouts.push(path.into());
            }
            let path = path.join(name);
            let role = match name.to_str().unwrap_or_default() {
                _ if role == Role::Protected || self.is_protected(&path, name, node) => {
                    Role::Protected
                }
                "git-rebase-todo" | "strategy" | "opts" if in_git[0] => Role::GitPlan,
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
        let may_change = self.journal.may_change.iter().any(|it| name == it.as_str());
        // No hook has a dot in its name, and source files in a folder `hooks` do.
        let hook_folder = path.parent().filter(|_| !name.as_encoded_bytes().contains(&b'.'));
        (names::is_protected(name) && !may_change)
            || referenced.any(|it| it == path || (is_link && it.starts_with(path)))
            || self.journal.endings.iter().any(|ending| {
                let mut steps = ending.ancestors().filter(|it| it.file_name().is_some());
                let is_named =
                    path.ends_with(ending) || hook_folder.is_some_and(|it| it.ends_with(ending));
                (is_named && node.as_leaf().is_some())
                    || (is_link && steps.any(|start| path.ends_with(start)))
            })
    }

    fn check_leaf(
        &mut self,
        path: &Path,
        before: Option<&Node>,
        after: &Node,
        role: Role,
    ) -> io::Result<()> {
        let is_file = after.as_file().is_some();
        let is_checked = |it: PathBuf| {
            let mut unchecked =
                self.journal.granted.iter().filter(|grant| !grant.ends_with(".git"));
            self.journal.roots.iter().any(|root| it.starts_with(root))
                && !unchecked.any(|grant| it.starts_with(grant))
                && !it.iter().any(|name| name == names::STATE)
        };
        let is_harmless = match role {
            Role::Ordinary => true,
            // `git init` writes these, and git never runs them.
            Role::Protected => {
                let is_sample = path.extension().is_some_and(|it| it == "sample")
                    && path.parent().is_some_and(|it| it.ends_with("hooks"));
                let named = Fingerprint::of(path, after);
                is_sample || (before.is_none() && named.is_some_and(|it| self.known.contains(&it)))
            }
            Role::GitPlan => read_text(path).is_ok_and(|text| runs_no_program(path, &text)),
            Role::GitLink => link_target(path).is_some_and(is_checked),
            Role::CommonFolderLink => read_text(path).is_ok_and(|text| text == "../..\n"),
            Role::GitConfig => is_file && self.keep_safe_settings(path, before).is_ok(),
        };
        if is_harmless {
            return Ok(());
        }
        let hash = |node: &Node| Some(node.as_file()?.content?.hash);
        if let Some(file) = before
            .filter(|it| hash(it).is_some() && hash(it) == hash(after))
            .and_then(Node::as_file)
        {
            return Handle::of(path)?.set_mode(|_| file.stamp.mode);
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
        self.report.undone.push(shown(path, &self.journal.folder));
        self.report.removed.extend(matches!(with, Replacement::Nothing).then(|| path.into()));
        Ok(())
    }

    fn bytes(&self, node: Option<&Node>) -> Option<Vec<u8>> {
        let content = node?.as_file()?.content?;
        self.copies.iter().find_map(|copies| copies.get(&content))
    }

    fn keep_safe_settings(&mut self, path: &Path, before: Option<&Node>) -> io::Result<()> {
        let trusted =
            String::from_utf8(self.bytes(before).unwrap_or_default()).map_err(io::Error::other)?;
        let edited = read_text(path)?;
        if !self.merge_settings(path, &trusted, &trusted, &edited, true)? {
            self.report.has_kept = true;
            let _ = kept::add_file(self.kept, path, edited.as_bytes(), 0o644);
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
        keeps_identity: bool,
    ) -> io::Result<bool> {
        let git_folder = path.parent().unwrap_or(path);
        let merge = Merge {
            git_folder,
            writable: &self.journal.roots,
            drafts: self.drafts,
            keeps_identity,
        };
        let merged = merge.apply(trusted, shown_inside, edited)?;
        let mode = path.symlink_metadata().map_or(0o600, |it| it.mode());
        files::replace(path, &Replacement::File { bytes: merged.text.as_bytes(), mode })?;
        if !merged.refused.is_empty() {
            let keys = crate::base::text::shorten(&merged.refused.join(", "), 200).into_owned();
            self.report
                .notes
                .push(format!("Not kept in {}: {keys}.", shown(path, &self.journal.folder)));
        }
        Ok(merged.refused.is_empty())
    }

    fn keep(&mut self, path: &Path, node: &Node) -> io::Result<()> {
        self.report.has_kept = true;
        match node {
            Node::Link(target) => kept::add_link(self.kept, path, target.as_ref()),
            node => {
                let mode = node.as_file().map_or(0, |file| file.stamp.mode);
                kept::add_file(self.kept, path, Handle::of(path)?.open_file()?, mode)
            }
        }
    }
}

/// A rebase's list may have `exec` lines, and a merge strategy with a slash is a path.
fn runs_no_program(path: &Path, text: &str) -> bool {
    let mut commands = text.lines().filter_map(|line| line.split_whitespace().next());
    match path.ends_with("git-rebase-todo") {
        true => !commands.any(|command| command == "x" || command == "exec"),
        false => !text.contains('/'),
    }
}
