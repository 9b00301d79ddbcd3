//! How calls, holds and records are shown to people and to other systems.

pub mod agents;
pub mod context;
mod conversation;
pub mod detail;
pub mod evidence;
pub mod figures;
pub mod grant;
pub mod hold;
pub mod layout;
pub mod lookalikes;
pub mod ocsf;
pub mod padding;
mod reassemble;
pub mod run;
pub mod runs;
pub mod sections;
pub mod story;
pub mod task;
pub mod timeline;
pub mod turns;
