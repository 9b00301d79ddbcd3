//! git's smart HTTP protocol, as far as policy and holds need it.

use crate::call::{HttpCall, Reply};
use crate::refusal::Refusal;

/// A push's ref updates in a canonical form, which stand for its body in a hold's digest.
pub fn push_identity(_call: &HttpCall) -> Option<Vec<u8>> {
    None
}

/// If `call` is a push, the refusal as a reply that git shows as rejected refs.
pub fn refusal_reply(_call: &HttpCall, _refusal: &Refusal) -> Option<Reply> {
    None
}
