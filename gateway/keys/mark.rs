//! A note beside the root secret of the last commit that changed the store. A store that lacks
//! that commit has gone back in time.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::model::RecordId;

pub const MARK_FILE: &str = "last-commit";

/// Every mark is padded to this, so that one write replaces all of the last.
const WIDTH: usize = 79;

#[derive(Debug, PartialEq, Eq)]
pub struct Mark {
    /// The commit's last record.
    pub record: RecordId,
    /// In milliseconds since 1970.
    pub time: i64,
}

impl Mark {
    pub fn read(folder: &Path) -> Option<Self> {
        let text = std::fs::read_to_string(folder.join(MARK_FILE)).ok()?;
        let (record, time) = text.trim().split_once(' ')?;
        Some(Self { record: record.parse().ok()?, time: time.parse().ok()? })
    }

    /// It is not synced. After a crash of the host an older mark is left, which is still true.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let mut options = File::options();
        let file = options.write(true).create(true).mode(0o600).open(folder.join(MARK_FILE))?;
        let line = format!("{:WIDTH$}\n", format!("{} {}", self.record, self.time));
        file.write_all_at(line.as_bytes(), 0)
    }
}
