//! The policy author's tools. They ask the same [`super::Rules`] that live calls do.

mod allow;
mod basis;
mod cases;
mod check;
mod explain;
mod learn;
mod simulator;
mod test_case;
mod unused;

pub use allow::{Allowance, Denied};
pub use cases::{Outcome, TestReport, run_tests};
pub use explain::{Explanation, Reach};
pub use learn::{Draft, Learner};
pub use simulator::{Simulated, Simulator};
pub use test_case::{Json, Reading, TestCase};
pub use unused::Needs;
