//! Addresses, TLS, and the wire formats of HTTP and MCP. Nothing here decides anything.

pub mod accept;
pub mod activity;
pub mod address;
pub mod body_writer;
pub mod capture;
mod client;
pub mod cluster;
pub mod config;
mod grant;
pub mod headers;
pub mod hello;
pub mod mcp;
pub mod messages;
pub mod pingora;
pub mod tcp;
pub mod tls;
pub mod trust_stores;
pub mod wire;

pub use client::{USER_AGENT, is_secure};
pub use config::{Config, KeyFiles, RouteConfig, Settings};
pub use grant::HostGrant;
