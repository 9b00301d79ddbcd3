//! A sandbox's mounts, as bubblewrap's arguments. Everything appears at its usual path.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Each is a mount, and bubblewrap takes longer over each than over the last.
const MAX_LISTED_ENTRIES: usize = 200;

/// In order of precedence at one path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Scratch,
    Read,
    Write,
    /// Read-only, even inside a writable folder.
    Locked,
    /// A read-only folder of the sandbox's own, with some of the real one's entries mounted in it.
    Listed,
    Hidden,
}

/// Ordered so that a folder is mounted before what lies in it. Paths have no links in them.
#[derive(Default)]
pub struct Tree {
    mounts: BTreeMap<PathBuf, Access>,
    links: BTreeMap<PathBuf, PathBuf>,
}

impl Tree {
    /// The nearest mount at or above `path`.
    fn covering<'a>(&self, path: &'a Path) -> Option<(&'a Path, Access)> {
        path.ancestors().find_map(|above| Some((above, *self.mounts.get(above)?)))
    }

    /// How the sandbox has the host's own file at `path`, if it does.
    pub fn access(&self, path: &Path) -> Option<Access> {
        let (_, access) = self.covering(path)?;
        (!matches!(access, Access::Scratch | Access::Listed)).then_some(access)
    }

    pub fn shows(&self, path: &Path) -> bool {
        self.access(path).is_some()
    }

    pub fn set(&mut self, path: &Path, access: Access) {
        let standing = self.mounts.entry(path.to_owned()).or_insert(access);
        *standing = access.max(*standing);
    }

    /// Mounts `path`, with the links that lead to it. Returns whether it exists.
    pub fn show(&mut self, path: &Path, access: Access) -> bool {
        let Ok(real) = path.canonicalize() else { return false };
        for link in path.ancestors().filter(|step| step.is_symlink()) {
            let parent = link.parent().and_then(|parent| parent.canonicalize().ok());
            if let (Some(parent), Some(name), Ok(target)) =
                (parent, link.file_name(), link.canonicalize())
            {
                self.links.insert(parent.join(name), target);
            }
        }
        let already_written = self.mounts.get(&real) == Some(&Access::Write);
        if access == Access::Write
            || !already_written && (access == Access::Locked || !self.shows(&real))
        {
            self.set(&real, access);
        }
        true
    }

    /// Pins, locks or hides `path` if the sandbox would otherwise have it. Returns whether it did.
    pub fn protect(&mut self, path: &Path, access: Access) -> bool {
        if access == Access::Hidden {
            self.mounts.retain(|inner, _| inner == path || !inner.starts_with(path));
        }
        match self.covering(path) {
            Some((top, Access::Write)) if top == path && access == Access::Write => return false,
            // A mount point cannot be renamed, but a folder above it could, unless it is one too.
            Some((top, Access::Write)) => {
                for between in path.ancestors().skip(1).take_while(|step| step.starts_with(top)) {
                    self.set(between, Access::Write);
                }
            }
            Some((_, Access::Read | Access::Locked)) if access == Access::Hidden => {}
            _ => return false,
        }
        self.set(path, access);
        true
    }

    /// Mounts each other entry of `path`'s folder in place of the folder. Returns whether it could.
    pub fn leave_out(&mut self, path: &Path) -> bool {
        let Some(folder) = path.parent() else { return false };
        match self.access(folder) {
            None if self.mounts.get(folder) == Some(&Access::Listed) => {}
            None | Some(Access::Hidden) => return false,
            Some(access) => {
                let Ok(entries) = folder.read_dir() else { return false };
                let entries = Vec::from_iter(entries.flatten().take(MAX_LISTED_ENTRIES + 1));
                if entries.len() > MAX_LISTED_ENTRIES {
                    return false;
                }
                self.protect(folder, Access::Write);
                self.mounts.insert(folder.into(), Access::Listed);
                for entry in entries.iter().map(std::fs::DirEntry::path) {
                    match entry.read_link() {
                        Ok(target) => drop(self.links.insert(entry, target)),
                        Err(_) => drop(self.mounts.entry(entry).or_insert(access)),
                    }
                }
            }
        }
        self.mounts.retain(|inner, _| !inner.starts_with(path));
        true
    }

    pub fn arguments(&self) -> Vec<OsString> {
        let mut arguments = Vec::<OsString>::new();
        let mut add = |flags: &[&str], paths: &[&Path]| {
            arguments
                .extend(flags.iter().map(OsString::from).chain(paths.iter().map(OsString::from)));
        };
        for (path, access) in &self.mounts {
            match access {
                Access::Scratch if path.parent().is_some_and(|parent| self.shows(parent)) => {}
                Access::Scratch | Access::Listed => add(&["--tmpfs"], &[path]),
                Access::Read | Access::Locked => add(&["--ro-bind"], &[path, path]),
                Access::Write => add(&["--bind"], &[path, path]),
                Access::Hidden if path.is_dir() => {
                    add(&["--perms", "0000", "--tmpfs"], &[path]);
                    add(&["--remount-ro"], &[path]);
                }
                // Devices are off on this mount, so opening it fails rather than reads as empty.
                Access::Hidden => add(&["--ro-bind", "/dev/null"], &[path]),
            }
        }
        for (link, target) in self.links.iter().filter(|(link, _)| !self.shows(link)) {
            add(&["--symlink"], &[target, link]);
        }
        for (path, _) in self.mounts.iter().filter(|(_, access)| **access == Access::Listed) {
            add(&["--remount-ro"], &[path]);
        }
        arguments
    }
}
