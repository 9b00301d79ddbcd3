//! The one place that knows Pingora's types.

pub mod server;
