//! How calls, holds and records are shown to people and to other systems.

mod conversation;
pub mod hold;
pub mod lookalikes;
pub mod ocsf;
mod reassemble;
pub mod run;
pub mod sections;
pub mod timeline;
