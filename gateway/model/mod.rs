//! The types that every layer passes: calls, verdicts, outcomes, holds and records.

pub mod call;
mod counts;
mod encoding;
pub mod evidence;
pub mod flow;
mod freeze;
mod grant;
mod hold;
pub mod memory;
mod outcome;
mod person;
mod principal;
mod record;
mod refusal;
pub mod run;
mod tokens;
mod verdict;

pub use call::{
    BadHost, BadPath, Body, Call, Door, Host, HttpCall, McpAction, McpCall, Path, Scheme,
    TunnelCall,
};
pub use counts::Counts;
pub use encoding::Payload;
pub use freeze::{Freeze, Scope};
pub use grant::{ActiveGrant, Grant, GrantScope, GrantTerms};
pub use hold::{Hold, HoldEvent, HoldState, Loan, Voiding, Vote};
pub use outcome::{Capture, Captured, Delivery, Ending, Outcome, Reply};
pub use person::{CredentialKind, Person, Role, Token};
pub use principal::{Claims, Principal};
pub use record::{
    Checkpoint, Content, Decided, Disposition, Engine, Entry, Erasable, Event, Record, RecordId,
    Subject, now,
};
pub use refusal::{Code, ErrorShape, Refusal};
pub use tokens::Tokens;
pub use verdict::{ApprovalRequirement, Effect, History, Per, Shadow, Verdict};
