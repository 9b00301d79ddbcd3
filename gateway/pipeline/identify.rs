//! Who is calling, and whether they still may.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;

use super::Gateway;
use crate::identity::{Actor, Identity};
use crate::model::{Call, Code, Door, Refusal};

pub enum Credential<'a> {
    Token(&'a str),
    /// A client's certificate chain.
    Certificates(&'a [CertificateDer<'static>]),
    Missing,
}

impl Gateway {
    /// Verifies a credential. A failure is recorded.
    pub async fn identify(
        &self,
        door: Door,
        credential: Credential<'_>,
    ) -> Result<Arc<Actor>, Refusal> {
        let identity = self.identity();
        let verified = match credential {
            Credential::Token(token) => identity.verify(token).await,
            Credential::Certificates(chain) => Box::pin(identity.verify_chain(chain)).await,
            Credential::Missing => {
                Err(Refusal::new(Code::Unauthenticated, "The request carries no token."))
            }
        };
        match verified {
            Ok(actor) => Ok(actor),
            Err(refusal) => Err(self.refuse(door, None, None, refusal).await),
        }
    }

    /// For what a listener must know of the issuers.
    pub fn identity(&self) -> &Identity {
        &self.parts.identity
    }

    /// For a request that reads what the gateway has kept, and makes no call. A refusal is recorded.
    pub async fn check_not_frozen(&self, door: Door, actor: &Actor) -> Result<(), Refusal> {
        match self.parts.freezes.check(actor) {
            Ok(()) => Ok(()),
            Err(refusal) => Err(self.refuse(door, Some(actor), None, refusal).await),
        }
    }

    /// For what a door answers by itself, with no call to decide. A refusal is recorded.
    pub async fn check_standing(&self, door: Door, actor: &Actor) -> Result<(), Refusal> {
        let checked = async {
            self.identity().confirm(actor).await?;
            self.parts.freezes.check(actor)?;
            self.check_rate(actor)
        };
        match checked.await {
            Ok(()) => Ok(()),
            Err(refusal) => Err(self.refuse(door, Some(actor), None, refusal).await),
        }
    }

    /// What must be true of an actor at every call, even inside a tunnel opened long ago.
    pub(super) async fn confirm_identity(&self, actor: &Actor, call: &Call) -> Result<(), Refusal> {
        let confirmed = async {
            actor.check_unexpired()?;
            self.identity().confirm(actor).await?;
            self.parts.freezes.check(actor)?;
            actor.check_reach(call)?;
            self.parts.log.has_room(&actor.id)?;
            self.check_rate(actor)
        };
        match confirmed.await {
            Ok(()) => Ok(()),
            Err(refusal) => Err(self.refuse_call(actor, call, refusal).await),
        }
    }

    pub(super) fn check_rate(&self, actor: &Actor) -> Result<(), Refusal> {
        if self.rates.take(&actor.id) {
            return Ok(());
        }
        let rate = self.limits().rate;
        let reason = format!("This actor makes more than {rate} calls a second (limits.rate).");
        Err(Refusal::new(Code::Throttled, reason))
    }
}
