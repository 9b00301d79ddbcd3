//! An actor and its own holds: waiting for one, asking after it, and going on with its call.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{Admitted, Basis, Caller, Gateway, Presence, Waiting};
use crate::base::heavy::{self, Turn};
use crate::identity::Actor;
use crate::model::memory::Reservation;
use crate::model::{Call, Code, Door, Hold, HoldState, RecordId, Refusal, Verdict};
use crate::policy::Decision;
use crate::{approval, store};

/// A call whose hold was pending.
pub(super) struct Held {
    pub id: String,
    pub is_decided: bool,
    /// What to tell the agent if nobody decides in time.
    pub refusal: Refusal,
}

/// An actor's own hold with its stored call, ready for [`Gateway::resume`].
pub struct Resumable {
    actor: Arc<Actor>,
    hold: Box<Hold>,
    call: Arc<Call>,
    memory: Reservation,
}

/// The one further round of an approved call, in which the server gets the input that it asked for.
pub struct Round {
    pub(super) hold: Hold,
    /// The record of the round that asked.
    pub(super) after: RecordId,
    pub(super) expires: Timestamp,
    actor: Arc<Actor>,
    first: Arc<Call>,
}

impl Resumable {
    pub fn call(&self) -> &Call {
        &self.call
    }
}

impl Round {
    /// The call that was approved.
    pub fn first(&self) -> &Call {
        &self.first
    }

    /// The hold's votes stand. A rule that they do not meet opens a new hold.
    pub(super) fn covers(&self, decision: &Decision) -> bool {
        decision.verdict != Verdict::Deny
            && decision.needs.iter().all(|need| self.hold.meets(need))
            && matches!(self.hold.state, HoldState::Running | HoldState::Done)
    }
}

impl Gateway {
    /// Says whether the hold was decided while its caller was still there to hear of it.
    pub(super) async fn wait_for_votes(&self, held: &Held, caller: &mut impl Caller) -> bool {
        let limit = match caller.waiting() {
            Waiting::Never => return false,
            Waiting::Plain => self.parts.approval.wait(),
            Waiting::WithProgress => self.parts.approval.wait_with_progress(),
        };
        held.is_decided || self.wait(&held.id, limit, caller).await
    }

    async fn wait(&self, hold: &str, limit: Duration, caller: &mut impl Caller) -> bool {
        if limit.is_zero() {
            return false;
        }
        let mut is_decided = false;
        let over = async {
            let settled = self.parts.holds.settled(hold, limit);
            is_decided =
                self.shutdown().draining().run_until_cancelled(settled).await == Some(true);
        };
        // An approval is left unspent for a caller who would not hear the result.
        caller.stay(hold, over).await == Presence::Listening && is_decided
    }

    /// One of this actor's holds. A refusal is recorded.
    ///
    /// A hold of another actor, agent or person is as good as none.
    pub async fn own_hold(&self, door: Door, actor: &Actor, id: &str) -> Result<Hold, Refusal> {
        let recording = self.parts.recording.as_ref();
        let owner = recording.map_or(actor.subject(), |recording| recording.subject());
        let refusal = match self.check_rate(actor) {
            Err(refusal) => refusal,
            Ok(()) => match self.in_time(self.parts.holds.get(id)).await? {
                Some(hold) if hold.subject == *owner => return Ok(hold),
                _ => Refusal::new(Code::NotFound, "This actor has no hold with that id."),
            },
        };
        Err(self.refuse(door, Some(actor), None, refusal).await)
    }

    /// The same, once it is settled, `limit` is up or the caller has left.
    pub async fn own_hold_once_decided(
        &self,
        door: Door,
        actor: &Actor,
        id: &str,
        limit: Duration,
        caller: &mut impl Caller,
    ) -> Result<Hold, Refusal> {
        let deadline = Instant::now() + limit;
        loop {
            let hold = self.own_hold(door, actor, id).await?;
            let left = deadline.saturating_duration_since(Instant::now());
            if !hold.is_unsettled() || !self.wait(id, left, caller).await {
                return Ok(hold);
            }
        }
    }

    /// Finds a hold that its actor names by id. A refusal is recorded.
    pub async fn resumable(
        &self,
        door: Door,
        actor: &Arc<Actor>,
        id: &str,
    ) -> Result<Resumable, Refusal> {
        let hold = self.own_hold(door, actor, id).await?;
        let is_open =
            matches!(hold.state, HoldState::Pending | HoldState::Approved | HoldState::Rejected);
        let mut refusal = ended(&hold);
        if is_open || hold.result.is_some() || self.parts.recording.is_some() {
            // Its size is known only once it is read, so an actor reads one at a time.
            let _turn = Turn::take(&actor.id, heavy::LARGE).await;
            if let Some(call) = self.in_time(self.parts.holds.call(&hold)).await? {
                let mut memory = self.reserve_memory(actor);
                match memory.grow(call.weight().min(self.limits().body.0)) {
                    Ok(()) => {
                        return Ok(Resumable {
                            actor: actor.clone(),
                            hold: hold.into(),
                            call,
                            memory,
                        });
                    }
                    Err(no_room) => refusal = no_room,
                }
            }
        }
        Err(self.refuse(door, Some(actor), None, refusal).await)
    }

    /// Like [`Self::admit`], for the stored call of a hold. It never opens a new hold.
    pub async fn resume(
        self: &Arc<Self>,
        resumable: Resumable,
        caller: &mut impl Caller,
    ) -> Result<Admitted, Refusal> {
        let Resumable { actor, hold, call, memory } = resumable;
        let mut admitted =
            self.pass(&actor, Arc::unwrap_or_clone(call), Basis::Resumed(hold), caller).await;
        if let Ok(Admitted::Forward(permit)) = &mut admitted {
            permit.memory = Some(memory);
        }
        admitted
    }

    /// What a hold's approvers wrote for its agent, who is not told their names.
    pub async fn note_for_agent(&self, hold: &Hold) -> store::Result<Option<String>> {
        let notes = approval::notes(self.parts.log.state(), hold).await?;
        let notes = Vec::from_iter(notes.into_iter().map(|(_, note)| note));
        Ok((!notes.is_empty()).then(|| notes.join("\n")))
    }

    /// How long an approval waits to be claimed, and a round to be answered.
    pub fn approval_lapse(&self) -> Duration {
        self.parts.approval.lapse.0
    }

    /// Finds the round that may follow the record `after`. A refusal is recorded.
    pub async fn round(
        &self,
        actor: &Arc<Actor>,
        hold: &str,
        after: RecordId,
        expires: Timestamp,
    ) -> Result<Round, Refusal> {
        let hold = self.own_hold(Door::Mcp, actor, hold).await?;
        if Timestamp::now() < expires
            && let Some(first) = self.in_time(self.parts.holds.call(&hold)).await?
        {
            return Ok(Round { hold, after, expires, actor: actor.clone(), first });
        }
        let reason = "The approval no longer covers another round of its call.";
        Err(self.refuse(Door::Mcp, Some(actor), None, Refusal::new(Code::Expired, reason)).await)
    }

    /// Like [`Self::admit`], for the call of a later round. It is decided again.
    pub async fn admit_round(
        self: &Arc<Self>,
        round: Round,
        call: Call,
        caller: &mut impl Caller,
    ) -> Result<Admitted, Refusal> {
        let actor = round.actor.clone();
        self.pass(&actor, call, Basis::Round(round.into()), caller).await
    }

    /// The same for a later round of a call that was not held. The caller vouches that it is one.
    pub async fn admit_paid_round(
        self: &Arc<Self>,
        actor: &Arc<Actor>,
        call: Call,
        caller: &mut impl Caller,
    ) -> Result<Admitted, Refusal> {
        self.pass(actor, call, Basis::PaidRound, caller).await
    }

    /// Two calls with the same key would share a hold.
    pub fn call_key(&self, actor: &Actor, call: &Call) -> String {
        self.parts.holds.digest(actor.subject(), call, &[])
    }

    /// Takes a hold out of the queue for its actor, unless its call has begun.
    pub async fn withdraw(&self, hold: &Hold) -> Result<(), Refusal> {
        Ok(self.in_time(self.parts.holds.withdraw(hold)).await?)
    }
}

/// Why a hold cannot be resumed.
pub(super) fn ended(hold: &Hold) -> Refusal {
    let (code, usual) = match hold.state {
        HoldState::Running => (Code::Spent, "Its call is running now."),
        HoldState::Done => (Code::Spent, "Its call has run, and there is no result to collect."),
        HoldState::Unknown => (Code::Spent, "Its call may have been sent, and no answer came."),
        _ => (Code::Expired, "Its call was not executed."),
    };
    Refusal::new(code, hold.reason.as_deref().unwrap_or(usual)).on_hold(&hold.id)
}
