//! How a long job tells its caller how far it has come.

/// Counts records.
pub trait Progress: Sync {
    /// Only a job that knows its extent calls this.
    fn set_total(&self, records: u64);
    fn advance(&self, records: u64);
}

/// For a job that nobody watches.
pub struct NoProgress;

impl Progress for NoProgress {
    fn set_total(&self, _records: u64) {}
    fn advance(&self, _records: u64) {}
}
