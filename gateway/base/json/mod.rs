//! JSON, read without losing digits, order or repeated keys.

mod object;

pub use object::{Json, Object, Strict, raw};
