//! Files and disks.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use super::config::Size;

/// Writes a file that only its owner reads, durably and whole or not at all.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

/// Whether the disk under `folder` has less than `least` free.
pub fn has_less_free(folder: &Path, least: Size) -> io::Result<bool> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize) < least.0 as u64)
}
