//! What the pipeline needs from the connection that a call came on.

use crate::model::{Call, Code, Refusal};

/// How long a caller will stay for an approval.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    /// It is told of the hold at once.
    Never,
    Plain,
    /// It expects to wait longer: it is shown progress, or can be told of no hold.
    WithProgress,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Listening,
    Gone,
}

/// A door's side of a call that is being admitted.
pub trait Caller: Send {
    fn waiting(&self) -> Waiting;

    /// Keeps the connection alive until `over` resolves, or the caller leaves.
    fn stay(
        &mut self,
        hold: &str,
        over: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = Presence> + Send;

    /// The same call with all of its body, of which the pipeline has seen only the start.
    fn read_whole(&mut self, _: &Call) -> impl Future<Output = Result<Call, Refusal>> + Send {
        async { Err(Refusal::new(Code::Denied, "The rules need more of a call that has ended.")) }
    }
}

/// For a call that the gateway makes on an actor's behalf, on which nobody waits.
pub struct NoCaller;

impl Caller for NoCaller {
    fn waiting(&self) -> Waiting {
        Waiting::Never
    }

    async fn stay(&mut self, _: &str, _: impl Future<Output = ()> + Send) -> Presence {
        Presence::Gone
    }
}
