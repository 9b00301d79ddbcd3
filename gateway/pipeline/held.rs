//! The part of the pipeline that only held calls reach.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::{Admission, Gateway, Judged, Permit};
use crate::approval::{Holds, Submission, Submitted};
use crate::base::text;
use crate::identity::Actor;
use crate::model::{Call, Code, Disposition, Door, Hold, HoldState, Refusal, Verdict};
use crate::store;

/// A call whose hold is pending.
pub struct Held {
    holds: Arc<Holds>,
    stopping: CancellationToken,
    actor: Arc<Actor>,
    call: Arc<Call>,
    hold: Box<Hold>,
    resumed: bool,
    settled: bool,
    refusal: Refusal,
}

/// An actor's own hold with its stored call, ready for [`Gateway::resume`].
pub struct Resumable {
    actor: Arc<Actor>,
    hold: Box<Hold>,
    call: Arc<Call>,
}

impl Held {
    pub fn id(&self) -> &str {
        &self.hold.id
    }

    /// What to tell the agent if nobody decides in time.
    pub fn refusal(&self) -> &Refusal {
        &self.refusal
    }

    /// Waits until the hold is decided, `patience` is up or the gateway stops. Safe to cancel.
    pub async fn settled(&mut self, patience: Duration) {
        if !self.settled {
            let settled = self.holds.settled(&self.hold.id, patience);
            self.settled = self.stopping.run_until_cancelled(settled).await == Some(true);
        }
    }
}

impl Resumable {
    pub fn call(&self) -> &Call {
        &self.call
    }
}

impl Gateway {
    /// The answer to a held call after its wait. It is never `Held` again.
    pub async fn after_wait(&self, held: Held) -> Admission {
        let Held { actor, call, hold, resumed, settled, refusal, .. } = held;
        let admission = if !settled {
            Admission::Refused(refusal)
        } else if resumed {
            self.resume(Resumable { actor, hold, call }).await
        } else if let Err(refusal) = self.screen(&actor, &call).await {
            self.refuse_call(&actor, &call, refusal).await
        } else {
            self.pass(&actor, call).await
        };
        match admission {
            Admission::Held(held) => Admission::Refused(held.refusal),
            other => other,
        }
    }

    /// One of this actor's holds. Another actor's is as good as none. A refusal is recorded.
    pub async fn own_hold(&self, door: Door, actor: &Actor, id: &str) -> Result<Hold, Refusal> {
        let owner = self.playback.get().map_or(&actor.id, |playback| &playback.actor.id);
        if let Err(refusal) = self.pace(actor) {
            return Err(self.refuse(door, Some(actor), None, refusal).await);
        }
        match self.in_time(self.holds.get(id)).await? {
            Some(hold) if hold.subject.actor == *owner => Ok(hold),
            _ => {
                let refusal = Refusal::new(Code::NotFound, "This actor has no hold with that id.");
                Err(self.refuse(door, Some(actor), None, refusal).await)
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
        let open =
            matches!(hold.state, HoldState::Pending | HoldState::Approved | HoldState::Rejected);
        if (open || hold.result.is_some() || self.playback.get().is_some())
            && let Some(call) = self.in_time(self.holds.call(&hold)).await?
        {
            return Ok(Resumable { actor: actor.clone(), hold: hold.into(), call });
        }
        Err(self.refuse(door, Some(actor), None, ended(&hold)).await)
    }

    /// Like [`Self::admit`], for the stored call of a hold. It never opens a new hold.
    pub async fn resume(&self, resumable: Resumable) -> Admission {
        let Resumable { actor, hold, call } = resumable;
        if let Some(played) = self.played(&call).await {
            return played;
        }
        if let Err(refusal) = self.screen(&actor, &call).await {
            return self.refuse_call(&actor, &call, refusal).await;
        }
        let resumed =
            self.in_time(self.submit_stored(&actor, &hold, call, Instant::now(), true)).await;
        resumed.unwrap_or_else(|error| Admission::Refused(error.into()))
    }

    pub(super) async fn hold(&self, judged: Judged) -> store::Result<Admission> {
        let Judged { actor, call, rules, .. } = &judged;
        let digest = self.holds.digest(actor.subject(), call, &rules.headers_read(actor, call));
        // A retry only claims an approval. What is decided and sent is what the approver saw.
        if let Some(hold) = self.holds.approved(&actor.id, &digest).await?
            && let Some(stored) = self.holds.call(&hold).await?
        {
            return self.submit_stored(actor, &hold, stored, judged.began, false).await;
        }
        self.submit(judged, &digest, None, false).await
    }

    async fn submit_stored(
        &self,
        actor: &Arc<Actor>,
        hold: &Hold,
        call: Arc<Call>,
        began: Instant,
        resumed: bool,
    ) -> store::Result<Admission> {
        let judged = match self.judge(actor, call).await {
            Ok(judged) => Judged { began, ..judged },
            Err(Admission::NeedsBody) => {
                return Err(store::Error::Unreadable("a held call has no body".into()));
            }
            Err(answer) => return Ok(answer),
        };
        match judged.decision.verdict {
            Verdict::Deny => self.deny(judged).await,
            // Even if no rule holds it any more, it claims its hold and so runs once.
            Verdict::Hold | Verdict::Allow => {
                self.submit(judged, &hold.digest, Some(&hold.id), resumed).await
            }
        }
    }

    async fn submit(
        &self,
        judged: Judged,
        digest: &str,
        stored: Option<&str>,
        resumed: bool,
    ) -> store::Result<Admission> {
        let submission = Submission {
            subject: judged.actor.subject().clone(),
            digest,
            needs: &judged.decision.needs,
            summary: text::shorten(&judged.rules.summary(&judged.call), 300).into_owned(),
            stored,
            may_open: !resumed && judged.decision.verdict == Verdict::Hold,
        };
        let entry = |disposition, hold: Option<&str>| judged.entry(disposition, hold);
        let (record, submitted) = self.holds.submit(submission, entry).await?;
        let observe =
            |did, hold: Option<&str>| drop(self.observe(&judged, &record, did, hold, None));
        let refusal = match submitted {
            Submitted::Claimed(claim, committed) => {
                let permit = Permit::new(self, committed, &judged, Some(claim));
                return self.mark_claimed(permit, judged).await;
            }
            Submitted::Collected(reply) => {
                observe(Disposition::StoredResult, None);
                return Ok(Admission::Stored(reply));
            }
            Submitted::Pending { hold, ran_before } => {
                observe(Disposition::Pending, Some(&hold.id));
                let mut reason = judged.decision.reason.clone();
                if let Some(time) = ran_before {
                    reason += &format!(" An identical call already ran, at {time:.0}.");
                }
                let refusal = judged.refusal_because(Code::Pending, &reason);
                return Ok(Admission::Held(Held {
                    holds: self.holds.clone(),
                    stopping: self.stopping.clone(),
                    refusal: refusal.on_hold(&hold.id).recorded(record),
                    settled: hold.state != HoldState::Pending,
                    actor: judged.actor,
                    call: judged.call,
                    hold: hold.into(),
                    resumed,
                }));
            }
            Submitted::Rejected(hold) => {
                observe(Disposition::Rejected, Some(&hold.id));
                let reason = hold.reason.as_deref().unwrap_or("No reason was given.");
                judged.refusal_because(Code::Rejected, reason).on_hold(hold.id)
            }
            Submitted::Gone => match self.holds.get(stored.unwrap_or_default()).await? {
                Some(hold) => ended(&hold),
                None => Refusal::new(Code::NotFound, "The hold was erased."),
            },
            Submitted::Full(refusal) => {
                observe(Disposition::Refused, None);
                refusal
            }
        };
        Ok(Admission::Refused(refusal.recorded(record)))
    }
}

/// Why a hold cannot be resumed.
fn ended(hold: &Hold) -> Refusal {
    let (code, usual) = match hold.state {
        HoldState::Running => (Code::Spent, "Its call is running now."),
        HoldState::Done => (Code::Spent, "Its call has run, and there is no result to collect."),
        HoldState::Unknown => (Code::Spent, "Its call was sent, and the outcome is unknown."),
        _ => (Code::Expired, "Its call was not executed."),
    };
    Refusal::new(code, hold.reason.as_deref().unwrap_or(usual)).on_hold(&hold.id)
}
