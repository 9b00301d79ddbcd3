//! The policy author's tools. They ask the same [`super::Rules`] that live calls do.

mod cases;
mod check;
mod explain;
mod imagined;
mod learn;

pub use cases::{Outcome, TestReport, run_tests};
pub use check::{Problem, Severity};
pub use explain::{Explanation, Reach};
pub use imagined::{Imagined, Json};
pub use learn::{Draft, Lesson};
