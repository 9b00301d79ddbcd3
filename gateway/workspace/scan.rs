//! Reads a folder into a tree. It opens only the files whose stamps an earlier tree lacks.
//!
//! It trusts nothing that an agent could have written: no link, no git index and no git config.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder, gitconfig_excludes_path};
use rayon::prelude::*;
use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, Stat, openat, readlinkat, renameat, statat,
};

use super::copies::{Copies, MAX_FILE_BYTES};
use super::files::{Handle, read_text};
use super::names;
use super::tree::{Content, File, Folder, Node, Stamp};
use crate::base::random::random_id;
use crate::keys::ROOT_FILE;

const MAX_DEPTH: usize = 100;
/// With two more names, a path must still be short enough to open.
const MAX_PATH_BYTES: usize = 3500;
const TOO_DEEP: &str = "too-deep-";
const MAX_HASHED_BYTES: u64 = 256 << 20;
/// The coarsest clock that a file system stamps by, in nanoseconds.
const CLOCK_STEP: i64 = 2_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum When {
    BeforeRun,
    /// The earlier tree's ignore rules hold, and what the run has made unreadable is opened.
    AfterRun,
}

pub struct Scan<'a> {
    pub when: When,
    pub copies: &'a Copies,
    /// Paths that the sandbox does not see.
    pub hidden: &'a [PathBuf],
    /// In nanoseconds since 1970.
    pub began: i64,
}

/// The folder that is being read, with its ignore rules and those of the folders above it.
struct Level<'a> {
    above: Option<&'a Level<'a>>,
    path: &'a Path,
    folder: BorrowedFd<'a>,
    depth: usize,
    rules: &'a str,
    matcher: OnceLock<Option<Gitignore>>,
    is_ignored: bool,
    /// Whether the earlier tree was made under other rules.
    has_new_rules: bool,
}

impl Level<'_> {
    fn ignores(&self, name: &OsStr, is_folder: bool, earlier: Option<bool>) -> bool {
        if self.is_ignored || name == ".git" {
            return true;
        }
        earlier.filter(|_| !self.has_new_rules).unwrap_or_else(|| {
            let path = self.path.join(name);
            let levels = std::iter::successors(Some(self), |level| level.above);
            let mut verdicts =
                levels.filter_map(Level::matcher).map(|it| it.matched(&path, is_folder));
            matches!(verdicts.find(|verdict| !verdict.is_none()), Some(Match::Ignore(_)))
        })
    }

    fn matcher(&self) -> Option<&Gitignore> {
        let build = || {
            let mut builder = GitignoreBuilder::new(self.path);
            // git passes over a pattern that it cannot read, too.
            self.rules.lines().for_each(|line| drop(builder.add_line(None, line)));
            builder.build().ok()
        };
        (!self.rules.is_empty()).then(|| self.matcher.get_or_init(build).as_ref())?
    }
}

impl Scan<'_> {
    /// `root` is an absolute path with no links in it.
    pub fn read(&self, root: &Path, earlier: Option<&Node>) -> Option<Node> {
        let path = root.parent()?;
        let folder = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let level = Level {
            above: None,
            path,
            folder: folder.as_fd(),
            depth: 0,
            rules: "",
            matcher: OnceLock::new(),
            is_ignored: false,
            has_new_rules: false,
        };
        self.entry(&level, root.file_name()?, earlier)
    }

    /// `None` if it is gone, or is a pipe or a device.
    fn entry(&self, level: &Level, name: &OsStr, earlier: Option<&Node>) -> Option<Node> {
        let stat = statat(level.folder, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        let stamp = stamp(&stat);
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                Some(Node::File(self.file(level, name, stamp, earlier.and_then(Node::as_file))))
            }
            FileType::Directory if name == names::STATE && self.is_state(level, earlier) => {
                Some(Node::State)
            }
            // One that was renamed is renamed after every run, each of which could link to it.
            FileType::Directory
                if earlier == Some(&Node::Unread(stamp))
                    && !name.as_bytes().starts_with(TOO_DEEP.as_bytes()) =>
            {
                Some(Node::Unread(stamp))
            }
            FileType::Directory => {
                let folder = self.folder(level, name, stamp, earlier.and_then(Node::as_folder));
                Some(folder.map_or(Node::Unread(stamp), Node::Folder))
            }
            FileType::Symlink => {
                let target = readlinkat(level.folder, name, Vec::new()).ok()?;
                Some(Node::Link(OsString::from_vec(target.into_bytes())))
            }
            FileType::Socket => Some(Node::Socket),
            _ => None,
        }
    }

    fn is_state(&self, level: &Level, earlier: Option<&Node>) -> bool {
        let key = Path::new(names::STATE).join(ROOT_FILE);
        match self.when {
            When::BeforeRun => statat(level.folder, key, AtFlags::SYMLINK_NOFOLLOW).is_ok(),
            When::AfterRun => earlier == Some(&Node::State),
        }
    }

    fn folder(
        &self,
        above: &Level,
        name: &OsStr,
        stamp: Stamp,
        earlier: Option<&Folder>,
    ) -> io::Result<Folder> {
        let set_mode = |change: fn(u32) -> u32| match self.when {
            When::AfterRun => Handle::at(above.folder, name.as_ref())?.set_mode(change),
            When::BeforeRun => Ok(()),
        };
        if above.depth > MAX_DEPTH || above.path.as_os_str().len() > MAX_PATH_BYTES {
            if self.when == When::AfterRun {
                // Nobody has looked at what is in it, so no link may lead there any more.
                let _ = Handle::at(above.folder, ".".as_ref())?.set_mode(|mode| mode | 0o700);
                renameat(
                    above.folder,
                    name,
                    above.folder,
                    format!("{TOO_DEEP}{}", random_id::<12>()),
                )?;
            }
            return Err(io::Error::other("it lies too deep"));
        } else if stamp.mode & 0o500 != 0o500 {
            set_mode(|mode| mode | 0o500)?;
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = openat(above.folder, name, flags, Mode::empty())?;
        let path = above.path.join(name);
        let listed = self.list(folder.as_fd(), &path)?;
        let earlier_rules = earlier.map_or("", |folder| &folder.ignore_rules);
        let is_ignored = above.ignores(name, true, earlier.map(|folder| folder.is_ignored));
        let ignore_rules = match self.when {
            When::BeforeRun if !is_ignored => ignore_rules(&path, &listed, above.depth == 0),
            When::BeforeRun => String::new(),
            When::AfterRun => earlier_rules.to_owned(),
        };
        let level = Level {
            above: Some(above),
            path: &path,
            folder: folder.as_fd(),
            depth: above.depth + 1,
            rules: &ignore_rules,
            matcher: OnceLock::new(),
            is_ignored,
            has_new_rules: above.has_new_rules || ignore_rules != earlier_rules,
        };
        let entries = listed.into_par_iter().filter_map(|name| {
            let node = self.entry(&level, &name, earlier.and_then(|folder| folder.get(&name)))?;
            Some((name, node))
        });
        let entries = entries.collect();
        Ok(Folder { entries, ignore_rules, is_ignored })
    }

    fn list(&self, folder: BorrowedFd, path: &Path) -> io::Result<Vec<OsString>> {
        let hidden = self.hidden.iter().filter(|hidden| hidden.parent() == Some(path));
        let left_out = Vec::from_iter(hidden.filter_map(|hidden| hidden.file_name()));
        let mut listed = Vec::new();
        for entry in Dir::new(folder.try_clone_to_owned()?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." && !left_out.contains(&name) {
                listed.push(name.to_owned());
            }
        }
        listed.sort_unstable();
        Ok(listed)
    }

    fn file(&self, level: &Level, name: &OsStr, stamp: Stamp, earlier: Option<&File>) -> File {
        let is_ignored = level.ignores(name, false, earlier.map(|file| file.is_ignored));
        let unchanged = earlier.filter(|file| file.stamp == stamp && file.is_ignored == is_ignored);
        if let Some(file) = unchanged.filter(|file| !file.is_recent) {
            return File { ..*file };
        }
        // A protected file is put back from its copy, whatever it holds.
        let may_be_protected = names::may_be_protected(&level.path.join(name));
        let content = match (!is_ignored || may_be_protected) && stamp.size <= MAX_HASHED_BYTES {
            true => self.content(level, name, may_be_protected, earlier).ok(),
            false => None,
        };
        let is_recent = content.is_some() && stamp.changed + CLOCK_STEP > self.began;
        File { stamp, is_recent, is_ignored, content }
    }

    fn content(
        &self,
        level: &Level,
        name: &OsStr,
        copy_any: bool,
        earlier: Option<&File>,
    ) -> io::Result<Content> {
        let handle = Handle::at(level.folder, name.as_ref())?;
        if self.when == When::AfterRun {
            handle.set_mode(|mode| mode | 0o400)?;
        }
        let mut file = handle.open_file()?.take(MAX_HASHED_BYTES);
        let mut start = Vec::new();
        file.by_ref().take(MAX_FILE_BYTES + 1).read_to_end(&mut start)?;
        if start.len() as u64 > MAX_FILE_BYTES {
            let hash = blake3::Hasher::new().update(&start).update_reader(file)?.finalize().into();
            return Ok(Content { hash, copy: None });
        }
        let hash = blake3::hash(&start).into();
        let same = earlier.and_then(|file| file.content).filter(|content| content.hash == hash);
        let is_text = || !start.contains(&0) && str::from_utf8(&start).is_ok();
        let add = || (copy_any || is_text()).then(|| self.copies.add(&start))?;
        Ok(Content { hash, copy: same.and_then(|content| content.copy).or_else(add) })
    }
}

/// The user's own rules count at the top, and a repository's `exclude` beside its `.gitignore`.
fn ignore_rules(path: &Path, listed: &[OsString], is_root: bool) -> String {
    let own = is_root.then(gitconfig_excludes_path).flatten();
    let own = own.and_then(|file| std::fs::read_to_string(file).ok());
    let files = [(".git", ".git/info/exclude"), (".gitignore", ".gitignore")].into_iter();
    let present = files.filter(|(entry, _)| listed.iter().any(|name| name == entry));
    let texts = own.into_iter().chain(present.filter_map(|(_, it)| read_text(&path.join(it)).ok()));
    texts.map(|text| text.trim_start_matches('\u{feff}').to_owned() + "\n").collect()
}

fn stamp(stat: &Stat) -> Stamp {
    let nanos =
        |seconds: i64, part: u64| seconds.wrapping_mul(1_000_000_000).wrapping_add_unsigned(part);
    Stamp {
        inode: stat.st_ino,
        size: stat.st_size.cast_unsigned(),
        mode: stat.st_mode,
        modified: nanos(stat.st_mtime, stat.st_mtime_nsec),
        changed: nanos(stat.st_ctime, stat.st_ctime_nsec),
    }
}
