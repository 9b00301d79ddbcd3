//! A gateway that answers from a past run. It decides nothing, so it can make no permit.

use async_trait::async_trait;

use super::{Admitted, Caller, Gateway};
use crate::identity::Actor;
use crate::model::{Call, Refusal, Reply, Subject};

#[async_trait]
pub trait Recording: Send + Sync {
    /// Who made the recorded calls.
    fn subject(&self) -> &Subject;

    async fn answer(&self, call: &Call) -> Played;
}

pub enum Played {
    Reply(Reply),
    NeedsBody,
    Refused(Refusal),
}

impl Gateway {
    pub(super) async fn play(
        &self,
        recording: &dyn Recording,
        actor: &Actor,
        call: Call,
        caller: &mut impl Caller,
    ) -> Result<Admitted, Refusal> {
        let mut call = self.whole_if_needed(actor, call, caller).await?;
        loop {
            // The recorded call had its placeholders and secrets removed in the same way.
            self.inspect(actor, &mut call)?;
            match recording.answer(&call).await {
                Played::Reply(reply) => return Ok(Admitted::Stored(reply)),
                Played::Refused(refusal) => return Err(refusal),
                Played::NeedsBody => call = self.read_whole(actor, &call, caller).await?,
            }
        }
    }
}
