//! Pingora always asks for zlib-ng, which needs cmake. Plain zlib has the same interface.

pub use libz_sys::*;
