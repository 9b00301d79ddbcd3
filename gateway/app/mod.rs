//! The root config, and the wiring that starts and stops a gateway.

mod config;
mod probes;
mod server;

pub use config::Config;
pub use server::{Core, Server};
