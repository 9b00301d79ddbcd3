//! JSON, read without losing digits, order or repeated keys.

mod document;
mod keys;
mod object;
mod stream;
mod strict;
mod value;

pub use document::{Document, Invalid};
pub use keys::{fold_case, same_but_for_case};
pub use object::{Json, Object, raw};
pub use stream::TopLevelKeys;
pub use strict::Strict;
pub use value::{Kind, Value};
