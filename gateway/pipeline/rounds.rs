//! Later rounds of an approved call.
