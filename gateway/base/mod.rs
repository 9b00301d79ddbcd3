//! Plumbing that knows nothing about calls: config values, text, JSON, codings and shutdown.

mod aws_chunked;
pub mod coding;
pub mod config;
pub mod diff;
pub mod files;
pub mod form;
pub mod heavy;
pub mod json;
pub mod limits;
pub mod random;
pub mod rates;
#[cfg(test)]
pub mod seeded;
pub mod shutdown;
pub mod text;
