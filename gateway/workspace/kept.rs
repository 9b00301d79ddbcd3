//! The files that were taken back from a folder. A person who has read them can put them in place.
//!
//! Each is kept under its whole path, with another ending, so that nothing runs it there.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::files::{self, Handle, Replacement};
use super::git;
use super::journal::make_folder;

const FILE: &str = "untrusted";
const LINK: &str = "untrusted-link";
const MAX_BYTES: u64 = 64 << 20;

pub(super) fn folder(actor: &str) -> io::Result<PathBuf> {
    Ok(make_folder("untrusted")?.join(actor.replace('/', "_")))
}

fn create(kept: &Path, path: &Path, ending: &str) -> io::Result<File> {
    let copy = kept.join(path.strip_prefix("/").unwrap_or(path)).with_added_extension(ending);
    fs::create_dir_all(copy.parent().unwrap_or(kept))?;
    File::create(copy)
}

pub(super) fn add_file(kept: &Path, path: &Path, bytes: impl Read, mode: u32) -> io::Result<()> {
    let mut copy = create(kept, path, FILE)?;
    copy.set_permissions(PermissionsExt::from_mode(mode & 0o777 | 0o600))?;
    io::copy(&mut bytes.take(MAX_BYTES), &mut copy).map(drop)
}

pub(super) fn add_link(kept: &Path, path: &Path, target: &Path) -> io::Result<()> {
    io::copy(&mut target.as_os_str().as_encoded_bytes(), &mut create(kept, path, LINK)?).map(drop)
}

/// Puts an actor's files where they were taken from, and says how each went. What they replace is
/// kept in turn, under the actor's id with `.replaced` after it.
pub fn restore(actor: &str) -> io::Result<Vec<(PathBuf, io::Result<()>)>> {
    let (kept, replaced) = (folder(actor)?, folder(&format!("{actor}.replaced"))?);
    let mut results = Vec::new();
    let mut folders = vec![kept.clone()];
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir()? {
            let copy = entry?.path();
            if copy.is_dir() {
                folders.push(copy);
                continue;
            }
            let path =
                Path::new("/").join(copy.strip_prefix(&kept).unwrap_or(&copy)).with_extension("");
            let result = put_in_place(&copy, &path, &replaced);
            results.push((path, result));
        }
    }
    let restored = results.iter().filter(|(_, result)| result.is_ok());
    git::mark_left_out(&Vec::from_iter(restored.map(|(path, _)| path.clone())), false);
    Ok(results)
}

fn put_in_place(copy: &Path, path: &Path, replaced: &Path) -> io::Result<()> {
    if let Ok(target) = path.read_link() {
        add_link(replaced, path, &target)?;
    } else if let Ok(file) = Handle::of(path).and_then(|it| it.open_file()) {
        add_file(replaced, path, &file, file.metadata()?.mode())?;
    }
    let bytes = fs::read(copy)?;
    let with = match copy.extension().is_some_and(|it| it == LINK) {
        true => Replacement::Link(std::ffi::OsStr::from_bytes(&bytes).as_ref()),
        false => Replacement::File { bytes: &bytes, mode: copy.metadata()?.mode() },
    };
    files::replace(path, &with).and_then(|()| fs::remove_file(copy))
}
