//! Files and disks.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::config::Size;

/// Writes a file that only its owner reads, durably and whole or not at all.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    write_whole(path, bytes, Permissions::from_mode(0o600))
}

/// The same for a file that exists, which keeps its permissions and the links to it.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    write_whole(&path.canonicalize()?, bytes, path.metadata()?.permissions())
}

/// The same for a file that any user reads.
pub fn write_public(path: &Path, bytes: &[u8]) -> io::Result<()> {
    write_whole(&std::path::absolute(path)?, bytes, Permissions::from_mode(0o644))
}

fn write_whole(path: &Path, bytes: &[u8], permissions: Permissions) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(permissions)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

/// Whether the disk under `folder` has less than `least` free.
pub fn has_less_free(folder: &Path, least: Size) -> io::Result<bool> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize) < least.0 as u64)
}
