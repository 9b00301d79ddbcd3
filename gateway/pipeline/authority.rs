//! What it takes to resolve a name, open or reuse a connection, or write to a stdio server.

use super::{Permit, ServerOutput};
use crate::audit::Committed;
use crate::identity::Actor;
use crate::model::Call;

// Parsing a command line is the only way to make one, so no agent's request can come by it.
// This is not a doc comment, because clap would show that as the command's help.
#[derive(Debug, clap::Args)]
pub struct Operator {
    #[arg(skip)]
    _private: (),
}

/// The right to send one call.
#[derive(Clone, Copy)]
pub enum Authority<'a> {
    Permit(&'a Permit),
    /// For a command that the operator runs by hand, such as `tollhouse tools`.
    Operator(&'a Operator, &'a Call),
}

impl<'a> Authority<'a> {
    /// All that may be sent.
    pub fn call(self) -> &'a Call {
        match self {
            Self::Permit(permit) => permit.call(),
            Self::Operator(_, call) => call,
        }
    }

    pub fn actor(self) -> Option<&'a Actor> {
        match self {
            Self::Permit(permit) => Some(permit.actor()),
            Self::Operator(..) => None,
        }
    }

    /// `None` for an operator, who reads it in the terminal.
    pub fn server_output(self) -> Option<ServerOutput> {
        match self {
            Self::Permit(permit) => Some(permit.server_output()),
            Self::Operator(..) => None,
        }
    }

    /// Must come before the call's first byte can leave.
    pub fn mark_sent(self) {
        if let Self::Permit(permit) = self {
            permit.mark_sent();
        }
    }
}

/// Proof that something lets the gateway look a name up: a call that may be sent, an operator's
/// command, or a person's request that is in the log.
#[derive(Clone, Copy)]
pub struct Clearance(());

impl From<Authority<'_>> for Clearance {
    fn from(_: Authority) -> Self {
        Self(())
    }
}

impl From<&Operator> for Clearance {
    fn from(_: &Operator) -> Self {
        Self(())
    }
}

impl From<Committed> for Clearance {
    fn from(_: Committed) -> Self {
        Self(())
    }
}
