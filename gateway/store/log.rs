//! Logs, records, content and rule snapshots.
