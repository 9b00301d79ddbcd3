//! Rounds of approved calls that have been used.
