//! How calls, holds and records are shown to people and to other systems.

mod conversation;
pub mod hold;
pub mod lookalikes;
pub mod ocsf;
pub mod raw;
pub mod sections;
pub mod timeline;
