//! MCP as it travels: JSON-RPC messages, methods and HTTP headers.

pub mod envelope;
pub mod headers;
pub mod protocol;
