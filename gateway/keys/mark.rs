//! Notes beside the root secret of the last commit that changed a store. A store that lacks that
//! commit has gone back in time.
//!
//! There is one for each address, since a folder may also be used with a copy of its store.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::State;
use crate::model::RecordId;

pub const MARKS_FOLDER: &str = "last-commit";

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
    pub fn of(state: &State) -> Option<Self> {
        Self::read(&state.folder.join(MARKS_FOLDER).join(state.store.address()))
    }

    /// The marks of every address that the state folder was used with.
    pub fn all(folder: &Path) -> Vec<Self> {
        let entries = fs::read_dir(folder.join(MARKS_FOLDER)).into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(&entry.path())).collect()
    }

    /// It is not synced. After a crash of the host an older mark is left, which is still true.
    pub fn write(&self, state: &State) -> io::Result<()> {
        let folder = state.folder.join(MARKS_FOLDER);
        fs::create_dir_all(&folder)?;
        let mut options = File::options();
        let file = options.write(true).create(true).open(folder.join(state.store.address()))?;
        let line = format!("{:WIDTH$}\n", format!("{} {}", self.record, self.time));
        file.write_all_at(line.as_bytes(), 0)
    }

    fn read(file: &Path) -> Option<Self> {
        let text = fs::read_to_string(file).ok()?;
        let (record, time) = text.trim().split_once(' ')?;
        Some(Self { record: record.parse().ok()?, time: time.parse().ok()? })
    }
}
