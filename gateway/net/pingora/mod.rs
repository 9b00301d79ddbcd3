//! The one place that knows Pingora's types.
//!
//! It uses pingora-core's sessions and HTTP/2 pool, and not its `ProxyHttp`, which cannot decide on
//! a body over 64 KiB and resends PUT and DELETE.

mod client;
mod http2;
mod idle;
mod server;
mod stream;

pub use client::{Connections, Exchange, HttpVersion};
pub use http2::{Accepted, Http2Connection};
pub use server::Downstream;
