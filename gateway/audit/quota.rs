//! `limits.free_disk` and `limits.content_per_hour`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::config::Size;
use crate::base::files::has_less_free;
use crate::base::limits::Limits;
use crate::model::{Code, Refusal};

const HOUR: Duration = Duration::from_hours(1);
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct StorageQuota {
    /// The embedded store's folder. A database server's disk cannot be seen from here.
    folder: Option<PathBuf>,
    free_disk: Size,
    per_hour: Size,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    /// When the disk was last looked at, and whether it was too full.
    disk: Option<(Instant, bool)>,
    /// When each actor's hour began, and the bytes stored since.
    stored: HashMap<String, (Instant, usize)>,
}

impl StorageQuota {
    pub fn new(limits: &Limits, folder: Option<PathBuf>) -> Self {
        let free_disk = limits.free_disk;
        let per_hour = limits.content_per_hour;
        Self { folder, free_disk, per_hour, usage: Mutex::default() }
    }

    pub fn check(&self, actor: &str) -> Result<(), Refusal> {
        let now = Instant::now();
        let mut usage = self.usage.lock();
        if self.look_at_disk(&mut usage, now) {
            let least = self.free_disk;
            let reason = format!("The store's disk has less than {least} free (limits.free_disk).");
            return Err(Refusal::new(Code::Unavailable, reason));
        }
        match usage.stored.get(actor) {
            Some(&(since, bytes)) if bytes >= self.per_hour.0 && now - since < HOUR => {
                let reason = format!(
                    "This actor has stored {} of content within an hour (limits.content_per_hour).",
                    self.per_hour
                );
                Err(Refusal::new(Code::Throttled, reason))
            }
            _ => Ok(()),
        }
    }

    pub fn disk_is_full(&self) -> bool {
        self.look_at_disk(&mut self.usage.lock(), Instant::now())
    }

    fn look_at_disk(&self, usage: &mut Usage, now: Instant) -> bool {
        let was_full = match usage.disk {
            Some((checked, full)) if now - checked < DISK_CHECK_INTERVAL => return full,
            earlier => earlier.is_some_and(|(_, full)| full),
        };
        let least = self.free_disk;
        let is_full = self
            .folder
            .as_ref()
            .is_some_and(|folder| has_less_free(folder, least).unwrap_or(false));
        if is_full && !was_full {
            tracing::error!(
                "refusing calls: the disk has less than {least} free (limits.free_disk)"
            );
        } else if was_full && !is_full {
            tracing::info!("the disk has room again");
        }
        usage.disk = Some((now, is_full));
        is_full
    }

    /// Counts the bytes that a commit stored for each actor.
    pub fn charge(&self, charges: &[(&str, usize)]) {
        let now = Instant::now();
        let stored = &mut self.usage.lock().stored;
        for &(actor, bytes) in charges {
            match stored.get_mut(actor) {
                Some((since, sum)) if now - *since < HOUR => *sum += bytes,
                _ => {
                    // Sweeping only when the map would grow keeps the cost constant for each call.
                    if stored.len() == stored.capacity() {
                        stored.retain(|_, (since, _)| now - *since < HOUR);
                        stored.reserve(stored.len());
                    }
                    stored.insert(actor.into(), (now, bytes));
                }
            }
        }
    }
}
